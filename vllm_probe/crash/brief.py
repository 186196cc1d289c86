"""A bundle in a few lines, for the log, /dev/termination-log and a bug report."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_probe.crash.chain import innermost_frames
from vllm_probe.crash.classify import telling_line
from vllm_probe.crash.cures import advice_for
from vllm_probe.crash.diagnosis import diagnose_bundle
from vllm_probe.crash.origin import origin_of, spelled
from vllm_probe.redact.redactor import redact_secrets
from vllm_probe.stacks import shorten
from vllm_probe.wording import counted

# It comes before JSON in the log. `explain` reads that, so that the sentences are free to change.
FAILURE_TAG = "[VLLM_PROBE_FAILURE] "
_ROLES = {"api_server": "the API server", "engine": "the engine", "launcher": "the launcher"}
_FLAGS = (
    "model",
    "dtype",
    "quantization",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "max_model_len",
    "gpu_memory_utilization",
    "enforce_eager",
)
# No bundle fills more than twelve lines. They stay under the 4,096 bytes that Kubernetes keeps.
_LINE_BYTES = 330
_THREADS_SHOWN = 3


def process_name(process: Mapping[str, Any]) -> str:
    if process.get("tp_rank") is None:
        return _ROLES.get(process.get("role", ""), f"a {process.get('role') or 'process'}")
    others = [f"{n} {process[f'{n}_rank']}" for n in ("pp", "dp") if process.get(f"{n}_rank")]
    return f"rank {process['tp_rank']}" + (f" ({', '.join(others)})" if others else "")


def sentence(process: Mapping[str, Any] | None, predicate: str) -> str:
    name = process_name(process or {})
    return f"{name[0].upper()}{name[1:]} {predicate}"


def one_line(text: str, limit_bytes: int) -> str:
    """Printable and on one line, so that an error's text cannot forge a line or move a cursor."""
    text = "".join(c if c.isprintable() else " " for c in text[: 4 * limit_bytes]).strip()
    data = text.encode()
    if len(data) <= limit_bytes:
        return text
    return data[: limit_bytes - 3].decode(errors="ignore") + "..."


def error_line(error: Mapping[str, Any], *, raised: bool) -> str:
    """The one line of a bundle's error that shows its kind."""
    if not raised:
        return str(error["message"])
    own = f"{error['type']}: {error['message']}"
    for text in (own, "\n".join(error.get("traceback") or [])):
        if line := telling_line(text, error["kind"]):
            return line
    return own.strip().partition("\n")[0]


def describe_threads(threads: list[dict[str, Any]]) -> str:
    """The first few of the threads that /proc showed."""
    return ", ".join(
        f"{thread['id']} {thread['name']} (state {thread['state']}"
        + (f" in {thread['wchan']}" if thread["wchan"] else "")
        + f", {thread['cpu_seconds']:.1f} s of CPU)"
        for thread in threads[:_THREADS_SHOWN]
    )


def brief(bundle: dict[str, Any], path: Path | None) -> str:
    """At most 15 lines and under 4,096 bytes. What the bundle lacks is left out."""
    error = bundle.get("error") or {}
    kind = error.get("kind", "other")
    raised = bundle.get("event", "error") == "error"
    rows: list[tuple[str, Callable[[], str]]] = [
        ("error", lambda: error_line(error, raised=raised)),
        ("at", lambda: _place(error["traceback"])),
        ("batch", lambda: describe_batch(bundle["in_flight"])),
        ("stacks", lambda: _unread(bundle)["problem"]),
        ("threads", lambda: describe_threads(_unread(bundle)["threads"])),
        ("gpu", lambda: _gpu(bundle["gpu_state"])),
        ("config", lambda: _pairs(bundle["config"], _FLAGS, "=")),
        ("versions", lambda: _versions(bundle)),
        ("snapshot", lambda: bundle["memory_snapshot"] or ""),
        ("try", lambda: _first_advice(bundle)),
        ("bundle", lambda: _shown(path) if path else "could not be written"),
        ("more", lambda: f"vllm-probe explain {_shown(path.parent)}" if path else ""),
    ]
    lines = [f"failure of kind {kind}{_who(bundle)}"]
    for label, read in rows:
        with suppress(LookupError, TypeError, AttributeError):
            if text := read():
                lines.append(f"{label + ':':10}{text}")
    first, *rest = (one_line(line, _LINE_BYTES) for line in lines)
    return "\n  ".join([first, *rest])


def tagged(bundle: Mapping[str, Any]) -> str:
    """The line that tells `explain` of a bundle."""
    error, event = bundle["error"], bundle.get("event") or "error"
    fields = {
        "event": event,
        "kind": error["kind"],
        "rank": (bundle.get("process") or {}).get("tp_rank"),
        "error": one_line(error_line(error, raised=event == "error"), _LINE_BYTES),
    }
    return FAILURE_TAG + json.dumps(fields)


def _first_advice(bundle: Mapping[str, Any]) -> str:
    diagnosis, _, settings = diagnose_bundle(bundle)
    error = bundle["error"]
    message = f"{error['type']}: {error['message']}"
    frames = spelled(frame for frame, _ in innermost_frames(error.get("traceback") or []))
    advice = advice_for(diagnosis, error["kind"], message, origin_of(frames, message), settings)
    return next(iter(advice), "")


def _unread(bundle: dict[str, Any]) -> Any:
    """The first process whose stacks could not be read. Empty if there is none."""
    return next((each for each in bundle["stacks"] if each.get("problem")), {})


def _shown(path: Path) -> str:
    # The shell and the reader both understand this spelling of the home directory.
    with suppress(ValueError, RuntimeError):
        if Path.home() != Path("/"):
            path = "~" / path.relative_to(Path.home())
    return redact_secrets(str(path))


def _who(bundle: dict[str, Any]) -> str:
    process = bundle.get("process")
    if not isinstance(process, dict):
        return ""
    if bundle.get("event") == "hang" and process.get("tp_rank") is None:
        return f" on {process.get('host')}"
    phase = f" during {process['startup_phase']}" if process.get("startup_phase") else ""
    return f" in {process_name(process)}, pid {process.get('pid')} on {process.get('host')}{phase}"


def _place(traceback: list[str]) -> str:
    """The last three frames of the innermost cause."""
    last = [frame for frame, _ in innermost_frames(traceback)[-3:]]
    return " < ".join(str(each._replace(file=shorten(each.file)[-70:])) for each in reversed(last))


def describe_batch(batch: dict[str, Any]) -> str:
    """A bundle's `in_flight`, in one line. Empty if it was no forward."""
    if batch["phase"] == "all_reduce_check":
        return ""
    parts = [f"step {batch['step']}", batch["phase"]]
    # The counts are None if the batch could not be read.
    if batch.get("requests") is not None:
        parts.append(counted(batch["requests"], "request"))
    prefill, decode = batch.get("prefill_tokens"), batch.get("decode_tokens")
    if prefill is not None and decode is not None:
        parts.append(f"{prefill} prefill and {decode} decode tokens")
    if batch.get("context_len") is not None:
        parts.append(f"longest context {batch['context_len']}")
    parts += [name for name, used in (batch.get("features") or {}).items() if used]
    if batch.get("waiting_on") == "device":
        parts.append("unfinished on the device")
    return ", ".join(parts)


def _gpu(state: dict[str, Any]) -> str:
    device = next((d for d in state["devices"] if d.get("own")), None)
    if device is None:
        return f"{state['device_count']} x {state['devices'][0]['name']}"
    parts = [f"{device['name']} (index {device['index']})"]
    for word in ("total_memory", "free_memory", "allocated", "reserved"):
        if (size := device.get(f"{word}_bytes")) is not None:
            parts.append(f"{size / 2**30:.2f} GiB {word.removesuffix('_memory')}")
    if device.get("ecc_uncorrected"):
        parts.append(f"{device['ecc_uncorrected']} uncorrected ECC errors")
    return ", ".join(parts + (device.get("throttle_reasons") or []))


def _versions(bundle: dict[str, Any]) -> str:
    environment = bundle["environment"]
    known = {
        **environment["libs"],
        "python": environment["python"],
        "driver": bundle["gpu_state"].get("driver_version"),
    }
    return _pairs(known, ("vllm", "torch", "triton", "nccl", "driver", "python", "vllm-probe"), " ")


def _pairs(values: dict[str, Any], names: tuple[str, ...], between: str) -> str:
    return ", ".join(f"{n}{between}{values[n]}" for n in names if values.get(n) is not None)
