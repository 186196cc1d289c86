"""The stalls whose cause lies outside the code that any stack shows.

During a long prefill, or a wait for a CPU, the stack is wherever the model happened to be. And a
process that is suspended between two forwards has no slow forward at all.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.step_times import make_step_times
from vllm_probe.analysis.stalls.places import Hold
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.stall import Stall
from vllm_probe.wording import counted, describe_prefill, time_of_day

# The name and the place that stand for each cause.
_NAMES = {
    "prefill": ("a long prefill", "the batch"),
    "host": ("a wait for a CPU", "the host"),
    "suspended": ("a suspended process", "the host"),
}
_SUSPENDED = b'"suspended_us"'
_CAUSES = """
SELECT run, dp_rank, forward_step, cause, held_tokens, streams FROM all_step_times
WHERE cause IN $causes AND (run, dp_rank, forward_step) IN (
    SELECT (run, dp_rank, step) FROM slow_forwards WHERE NOT compiling)
"""


def rename_by_cause(holds: list[Hold], recording: Recording) -> list[Hold]:
    make_step_times(recording)
    steps = {
        (row["run"], row["dp_rank"], row["forward_step"]): row
        for row in recording.database.rows(_CAUSES, causes=list(_NAMES))
    }
    return [_renamed(hold, steps) for hold in holds]


def suspensions(inputs: Inputs) -> Iterator[Hold]:
    """Those that the workers' and the engines' host rows show."""
    blocks = (b for path in inputs.series(layout.HOST) for b in read_saved_blocks(path, Damage()))
    for block in (block for block in blocks if _SUSPENDED in block):
        for line in (line for line in block.splitlines() if _SUSPENDED in line):
            with suppress(msgspec.DecodeError, ValueError):
                row = msgspec.json.decode(line, type=HostSample)
                name, place = _NAMES["suspended"]
                process = Process.model_validate(
                    {"role": row.role, "host": row.host, "pid": row.pid}
                )
                yield Hold.of(
                    Stall(
                        kind="slow_forward",
                        run=row.run,
                        process=process,
                        time_unix_us=row.time_unix_us,
                        seconds=row.suspended_us / 1e6,
                        coroutine=name,
                        where=place,
                    )
                )._replace(kind="suspended")


def each_suspension_once(holds: list[Hold]) -> list[Hold]:
    """Leave out a host row's suspension if a slow forward or another process shows it too."""
    kept: list[Hold] = []
    known: list[Stall] = []
    for hold in sorted(holds, key=lambda hold: hold.kind == "suspended"):
        if (own := hold.stall) and (hold.coroutine, hold.where) == _NAMES["suspended"]:
            # A host row begins up to a second before its suspension does.
            apart_us = (abs(o.time_unix_us - own.time_unix_us) for o in known if o.run == own.run)
            if hold.kind == "suspended" and min(apart_us, default=math.inf) < 1e6 * own.seconds:
                continue
            known.append(own)
        kept.append(hold)
    return kept


def _renamed(hold: Hold, steps: dict[tuple[str, int, int | None], Row]) -> Hold:
    stall = hold.stall
    if stall is None or stall.kind != "slow_forward":
        return hold
    step = steps.get((stall.run, stall.process.dp_rank or 0, stall.step))
    if step is None:
        return hold
    name, place = _NAMES[step["cause"]]
    explanation = None
    if step["cause"] == "prefill" and step["streams"]:
        explanation = (
            f"At {time_of_day(stall.time_unix_us)} UTC, {describe_prefill(step['held_tokens'])} "
            f"held up {counted(step['streams'], 'decoding request')}."
        )
    return hold._replace(coroutine=name, where=place, stack=(), explanation=explanation)
