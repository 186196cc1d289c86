"""Picks the first cause from the evidence that a launch folder or a log gives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from vllm_probe.crash.classify import is_echo
from vllm_probe.crash.finding import Finding, Status, Verdict

_LOST_PEER = re.compile(
    r"reset by|closed by|broken pipe|remote process exited|ncclRemoteError|failed to recv",
    re.IGNORECASE,
)
_ENDED_BY_PARENT = re.compile(r"exit code: (?:-15|0)\b")

# A peer can report an effect before anyone reports its cause. So evidence that is usually an
# effect is ranked as if it had come this many seconds later.
_DELAY_BY_KIND_S = {"hang": 2, "nccl": 10, "timeout": 10}
_ECHO_DELAY_S = 20
# The engine and the API server repeat their workers' errors.
_RELAY_DELAY_S = 3
# A process that exits with a code of its own has usually seen something else fail.
_OWN_EXIT_DELAY_S = 5


class Weight(IntEnum):
    """How directly a piece of evidence names a cause. The lowest is the most direct."""

    CAUSE = 0
    DEATH = 1
    LOST_PEER = 2
    UNNAMED_DEATH = 3
    # An error with no traceback, of a kind that a single request can have.
    LONE_LINE = 4
    # It only says that something else failed.
    ECHO = 5


@dataclass(frozen=True)
class Evidence:
    finding: Finding
    weight: Weight
    # When it was saved. None for a log, whose times are too coarse and often missing.
    unix_s: float | None = None
    # Breaks ties: a log's line order, or a NaN's step, pipeline stage and place in the forward.
    order: tuple[int, ...] = ()
    # The host and pid, where known.
    process: tuple[str, int] | None = None
    # It says that this process ended, and not that it raised an error or hung.
    death: bool = False
    exit_code: int | None = None


@dataclass(frozen=True)
class Outcome:
    """The verdict on one launch, or on one start in a log, and how directly it names a cause."""

    name: str
    verdict: Verdict
    weight: Weight = Weight.CAUSE


_Evidence = TypeVar("_Evidence", bound=Evidence)


def weigh(finding: Finding, text: str, *, death: bool, lone_line: bool = False) -> Weight:
    """`text` is the whole message, and `death` says that its writer saw the process end."""
    if death and _ENDED_BY_PARENT.search(text):
        return Weight.ECHO
    if finding.kind == "worker_died":
        if death and finding.signal:
            return Weight.CAUSE
        if death and finding.rank is not None:
            return Weight.DEATH
        return Weight.ECHO if "EngineDeadError" in text else Weight.UNNAMED_DEATH
    if finding.kind == "nccl" and _LOST_PEER.search(text):
        return Weight.LOST_PEER
    if finding.kind == "other" and is_echo(text):
        return Weight.ECHO
    if lone_line and finding.kind in ("other", "timeout", "nan"):
        return Weight.LONE_LINE
    return Weight.CAUSE


def may_follow_a_stop(evidence: Evidence) -> bool:
    """Whether an orderly stop can cause this. vLLM kills its processes, and the rest complain."""
    if evidence.finding.kind == "other":
        return evidence.weight is not Weight.CAUSE
    return evidence.finding.kind in ("worker_died", "nccl", "timeout")


def first_cause(fatal: Sequence[_Evidence]) -> _Evidence:
    """Timed evidence is ranked by its time plus a delay, and a log's by weight and then by line."""

    def rank(evidence: Evidence) -> tuple[bool, float, tuple[int, ...]]:
        if evidence.unix_s is None:
            return False, evidence.weight, evidence.order
        # A process that reported an error and then died did not die first.
        explained = evidence.death and any(
            not other.death
            and other.process == evidence.process
            and (other.unix_s or 0) <= evidence.unix_s
            for other in fatal
        )
        return explained, evidence.unix_s + _delay_s(evidence), evidence.order

    return min(fatal, key=rank)


def conclude(
    fatal: Sequence[Evidence], survived: Sequence[Evidence], status: Status, notes: list[str]
) -> Verdict:
    """`survived` is what serving went on after. `status` is the verdict if there is no evidence."""
    # A NaN reaches the other ranks through the next all-reduce, and any may report it first.
    lesser = [each.finding for each in sorted(survived, key=lambda e: (e.order, e.unix_s or 0))]
    if fatal:
        first = first_cause(fatal)
        in_order = sorted(fatal, key=lambda each: (each.unix_s or 0, each.order))
        went_on = [f"Serving went on after {finding.describe()}" for finding in lesser[:3]]
        later = [each.finding for each in in_order if each is not first]
        unix_us = round(first.unix_s * 1e6) if first.unix_s and 0 < first.unix_s < 1e11 else None
        return Verdict("failed", first.finding, later, [*notes, *went_on], unix_us=unix_us)
    if lesser:
        return Verdict("degraded", lesser[0], lesser[1:], [*notes, "This did not end the server."])
    return Verdict(status, notes=notes)


def _delay_s(evidence: Evidence) -> float:
    finding = evidence.finding
    if evidence.death:
        return _OWN_EXIT_DELAY_S if (evidence.exit_code or 0) > 0 else 0
    if evidence.weight >= Weight.UNNAMED_DEATH:
        return _ECHO_DELAY_S
    relayed = finding.rank is None and finding.kind != "hang"
    return _DELAY_BY_KIND_S.get(finding.kind, 0) + (_RELAY_DELAY_S if relayed else 0)
