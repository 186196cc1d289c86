"""The bundles of a running server: an error, a death, a hang and a NaN.

No builder raises, enters torch's allocator, or touches the launch folder, which may hang.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

from vllm_probe.crash.brief import process_name, sentence
from vllm_probe.crash.bundle import assemble
from vllm_probe.crash.death import diagnose
from vllm_probe.crash.devices import gpu_state
from vllm_probe.crash.environment import cgroup_oom_kills
from vllm_probe.crash.request_text import known_cause
from vllm_probe.crash.size import encode
from vllm_probe.crash.stacks import RankStacks, activity, innermost, stuck_rank
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.state import State
from vllm_probe.redact.messages import safe_message
from vllm_probe.redact.redactor import text_of

# A forward that is older than this at a stop, and never finishes, is a hang.
HUNG_AT_STOP_S = 10

_P = ParamSpec("_P")
_Bundle = dict[str, Any]
# Shared by all ranks, so that every one of them keeps its serving thread.
_STACK_CHARACTERS = 400_000


@dataclass(frozen=True)
class Origin:
    """The launch that a bundle is about."""

    run: str
    folder: Path
    config: dict[str, Any]
    # The all-reduce checks, as JSON data.
    checks: Sequence[Any] = ()


def _never_raises(kind: str) -> Callable[[Callable[_P, _Bundle]], Callable[_P, _Bundle]]:
    def decorate(build: Callable[_P, _Bundle]) -> Callable[_P, _Bundle]:
        @wraps(build)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _Bundle:
            try:
                return build(*args, **kwargs)
            except Exception as fault:
                given = [a for a in (*args, *kwargs.values()) if isinstance(a, BaseException)]
                if given:
                    bundle = assemble(given[0], message_of=safe_message)
                else:
                    bundle = assemble(f"A failure ({kind})", stated={"kind": kind})
                note = f"Incomplete: {type(fault).__name__} while the process was being described."
                return {**bundle, "_truncated": True, "_note": note}

        return guarded

    return decorate


@_never_raises("other")
def error_bundle(
    origin: Origin,
    state: State,
    error: BaseException,
    snapshot: Path | None = None,
    own_device: dict[str, Any] | None = None,
) -> _Bundle:
    """This process raised `error`. `own_device` is the failing thread's `read_own_device()`.

    No request exists during start-up, so only such an error keeps its whole message.
    """
    name = snapshot.name if snapshot else None
    stated = None if state.process.startup_phase else known_cause(error)
    return _bundle(origin, state, error, stated, own_device, event="error", memory_snapshot=name)


@_never_raises("nan")
def nan_bundle(
    origin: Origin,
    state: State,
    module: str,
    position: int = 0,
    own_device: dict[str, Any] | None = None,
) -> _Bundle:
    """`module`, the `position`-th to run in the forward, gave a NaN or an infinity."""
    message = f"The first output that is not finite came from module {module}"
    stated = {"type": "NonFiniteOutput", "kind": "nan"}
    place: dict[str, Any] = {"module": module, "module_position": position}
    return _bundle(origin, state, message, stated, own_device, event="nan", **place)


@_never_raises("worker_died")
def death_bundle(origin: Origin, state: State, exit_code: int | None, fatal_stack: str) -> _Bundle:
    """Another process, whose last state this is, has died. A negative exit code is a signal."""
    victim = state.process
    before, now = state.oom_kills_at_start, cgroup_oom_kills()
    oom_killed = before is not None and now is not None and now > before
    death = diagnose(exit_code, fatal_stack, oom_killed=oom_killed)
    return _bundle(
        origin,
        state,
        sentence(victim.model_dump(), death.account),
        {"type": "ProcessDied", "kind": death.kind},
        event="death",
        exit_code=exit_code,
        exit_signal=death.signal,
        stacks=[_stacks(state, fatal_stack, _STACK_CHARACTERS)] if fatal_stack else [],
    )


@_never_raises("hang")
def hang_bundle(
    origin: Origin, ranks: list[RankStacks], *, seconds: float, ended_by_stop: bool
) -> _Bundle:
    """A forward has been unfinished for `seconds`. `ranks` holds every worker on this node."""
    stuck = stuck_rank(ranks, alone=len(ranks) >= _world_size(origin.config))
    busy = next((rank for rank in ranks if rank.state.in_flight), ranks[0])
    state = (stuck or busy).state
    in_flight = state.in_flight or busy.state.in_flight
    process = state.process
    if stuck is None:
        unknown = dict.fromkeys(("tp_rank", "pp_rank", "dp_rank", "gpu_uuid", "started_unix_us"))
        process = process.model_copy(update={**unknown, "pid": os.getpid()})

    subject = f"The forward of step {in_flight.step}" if in_flight else "A forward"
    if in_flight and in_flight.phase == "all_reduce_check":
        subject = "The start-up all-reduce check"
    message = f"{subject} had not finished after {seconds:.0f} s"
    if ended_by_stop:
        message += ", when the server was told to stop"
    return _bundle(
        origin,
        state.model_copy(update={"process": process, "in_flight": in_flight}),
        f"{message}: {_blame(stuck, ranks)}",
        {"type": "Hang", "kind": "hang"},
        event="hang",
        hang={"seconds": seconds, "ended_by_stop": ended_by_stop, "finished_after_seconds": None},
        stacks=[
            _stacks(rank.state, rank.stacks, _STACK_CHARACTERS // len(ranks))
            | {"activity": activity(rank), "holds_gil": rank.holds_gil}
            | {"problem": rank.problem, "threads": list(rank.threads)}
            for rank in ranks
        ],
    )


def note_finished(path: Path, seconds: float) -> None:
    """Add to a hang bundle that its forward ended after `seconds`. The file may be gone by now."""
    with suppress(OSError, ValueError):
        bundle = json.loads(path.read_bytes())
        bundle["hang"] = {**(bundle.get("hang") or {}), "finished_after_seconds": seconds}
        write_whole(path, encode(bundle), private=True)


def _world_size(config: dict[str, Any]) -> int:
    degrees = (config.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "data"))
    return math.prod(degree for degree in degrees if isinstance(degree, int))


def _blame(stuck: RankStacks | None, ranks: list[RankStacks]) -> str:
    if stuck is None:
        if all(activity(rank) in ("collective", "device", "idle") for rank in ranks):
            return "every rank seen is waiting, for its device or for a peer"
        return "the stacks do not single out one rank"
    name, doing = process_name(stuck.state.process.model_dump()), activity(stuck)
    if doing == "idle":
        return f"{name} is not in it, and its peers are waiting"
    if doing == "device":
        return f"{name} is waiting for its device"
    frame = innermost(stuck.stacks)
    return (
        f"{name} is stuck"
        + (f" at {frame}" if frame else "")
        + (", holding the GIL" if stuck.holds_gil else "")
    )


def _stacks(state: State, text: str | None, limit: int) -> dict[str, Any]:
    text = text or ""
    if len(text) > limit:
        # The main thread is first in some dumps and last in others.
        text = f"{text[: limit // 2]}\n[... cut ...]\n{text[-limit // 2 :]}"
    return {
        **state.process.model_dump(include={"host", "pid", "tp_rank", "pp_rank", "dp_rank"}),
        "step": state.in_flight.step if state.in_flight else None,
        "lines": text.splitlines(),
    }


def _bundle(
    origin: Origin,
    state: State,
    error: object,
    stated: dict[str, Any] | None,
    own_device: dict[str, Any] | None = None,
    *,
    event: str,
    **more: Any,
) -> _Bundle:
    return assemble(
        error,
        config=origin.config,
        metrics=state.forwards,
        run_id=origin.run,
        output_dir=origin.folder,
        read_gpus=partial(gpu_state, own_device=own_device, own_uuid=state.process.gpu_uuid),
        stated=stated,
        message_of=text_of if state.process.startup_phase else safe_message,
        serving={
            "event": event,
            "process": state.process.model_dump(),
            "in_flight": state.in_flight.model_dump() if state.in_flight else None,
            "exit_signal": None,
            "stacks": [],
            **more,
            "all_reduce_checks": list(origin.checks)[:16],
        },
    )
