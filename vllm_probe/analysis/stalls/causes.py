"""The stalls whose cause lies outside the code that any stack shows.

During a long prefill, or a wait for a CPU, the stack is wherever the model happened to be. And a
process that is suspended between two forwards has no slow forward at all.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

import msgspec

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.stalls.places import Found
from vllm_probe.formats import layout
from vllm_probe.formats.host import HostSample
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
WHERE cause IN $causes
"""


class _Step(msgspec.Struct):
    run: str
    dp_rank: int
    forward_step: int | None
    cause: str
    held_tokens: int | None
    streams: int | None


def rename_by_cause(stalls: list[Found], recording: Recording) -> list[Found]:
    raw_reader(recording)
    steps = recording.database.read(_Step, _CAUSES, causes=list(_NAMES))
    by_forward = {(step.run, step.dp_rank, step.forward_step): step for step in steps}
    return [_renamed(stall, stall.forward and by_forward.get(stall.forward)) for stall in stalls]


def suspensions(inputs: Inputs) -> Iterator[Found]:
    """Those that the workers' and the engines' host rows show."""
    blocks = (b for path in inputs.series(layout.HOST) for b in read_saved_blocks(path, Damage()))
    for block in (block for block in blocks if _SUSPENDED in block):
        for line in (line for line in block.splitlines() if _SUSPENDED in line):
            with suppress(msgspec.DecodeError, ValueError):
                row = msgspec.json.decode(line, type=HostSample)
                seconds = Decimal(row.suspended_us) / 10**6
                period = Period(row.time_unix_us, row.time_unix_us + row.suspended_us)
                yield Found("suspended", *_NAMES["suspended"], seconds, run=row.run, period=period)


def each_suspension_once(stalls: list[Found]) -> list[Found]:
    """Leave out a host row's suspension if a slow forward or another process shows it too."""
    kept: list[Found] = []
    starts_us: defaultdict[str | None, list[int]] = defaultdict(list)
    for stall in sorted(stalls, key=lambda stall: stall.kind == "suspended"):
        if stall.period and (stall.coroutine, stall.where) == _NAMES["suspended"]:
            first_us, last_us = stall.period
            # A host row begins up to a second before its suspension does.
            known = any(abs(us - first_us) < last_us - first_us for us in starts_us[stall.run])
            if stall.kind == "suspended" and known:
                continue
            starts_us[stall.run].append(first_us)
        kept.append(stall)
    return kept


def _renamed(stall: Found, step: _Step | None) -> Found:
    if step is None:
        return stall
    name, place = _NAMES[step.cause]
    explanation = None
    if step.cause == "prefill" and step.held_tokens and step.streams and stall.period:
        explanation = (
            f"At {time_of_day(stall.period.first_us)} UTC, {describe_prefill(step.held_tokens)} "
            f"held up {counted(step.streams, 'decoding request')}."
        )
    return stall._replace(coroutine=name, where=place, stack=(), explanation=explanation)
