"""The all-reduce check that the server ran at start-up, if it was asked to."""

import msgspec

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.formats import layout
from vllm_probe.formats.check import Check
from vllm_probe.formats.reading import read_matching

_WORST_FIRST = ("MAJOR", "MINOR", "UNKNOWN", "OK")
_MAX_SHOWN = 16


class Grade(msgspec.Struct):
    run: str | None
    dp_rank: int | None
    pp_rank: int | None
    status: str
    reason: str
    likely_causes: list[str]


class Grades(msgspec.Struct):
    all_reduce: list[Grade]


def section(recording: Recording) -> Section[Grades]:
    checks = read_checks(recording)
    lines = [
        f"All-reduce at start-up{_group(check, checks)}: {check.status}. {check.reason}"
        for check in checks[:_MAX_SHOWN]
    ]
    data = Grades(msgspec.convert(checks, list[Grade], from_attributes=True))
    return Section(data, _findings(checks), lines=lines)


def read_checks(recording: Recording) -> list[Check]:
    """A check for each tensor-parallel group, the worst first. An unreadable one makes a note."""
    notes: list[str] = []
    checks = [
        check
        for folder in recording.inputs.folders
        for check in read_matching(Check, folder, layout.CHECKS, notes).values()
    ]
    recording.notes.extend(note for note in notes if note not in recording.notes)
    return sorted(checks, key=lambda check: _WORST_FIRST.index(check.status))


def _group(check: Check, checks: list[Check]) -> str:
    return f" (DP{check.dp_rank} PP{check.pp_rank})" if len(checks) > 1 else ""


def _findings(checks: list[Check]) -> list[Finding]:
    poor = [check for check in checks if check.status in ("MAJOR", "MINOR")]
    if not poor:
        return []
    worst = poor[0]
    if any(size.sums_correct is False for size in worst.sizes):
        fault = "give wrong sums, so the model's output cannot be trusted"
    else:
        fault = "are slow, and every token waits for them"
    text = (
        f"The links between the GPUs{_group(worst, checks)} {fault}: the all-reduce check at "
        f"start-up gave {worst.status}. {worst.reason}"
    )
    if len(poor) > 1:
        text += f" Other tensor-parallel groups with a poor grade: {len(poor) - 1}."
    advice = (
        "Stop the server and run `vllm-probe nccl-check --devices A,B` on pairs of its GPUs to "
        "find the bad link. Until it is mended, use another node, or lower --tensor-parallel-size "
        f"(now {worst.world_size}) to leave that GPU out, if the model then fits. That leaves less "
        "room for the KV cache."
    )
    evidence = [f"Possible cause: {cause}" for cause in worst.likely_causes]
    headline = "The links between the GPUs failed their check."
    return [Finding("all_reduce", text, advice=advice, evidence=evidence, headline=headline)]
