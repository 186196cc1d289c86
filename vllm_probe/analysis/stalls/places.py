"""Stalls grouped by the place in the code where they happened."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats.stall import Stall


class Found(NamedTuple):
    """One stall, from the probe's files or from a log."""

    kind: str
    coroutine: str
    where: str
    seconds: Decimal
    stack: tuple[str, ...] = ()
    # A log gives none of these. `forward` is a slow forward's run, DP rank and step.
    run: str | None = None
    period: Period | None = None
    forward: tuple[str, int, int | None] | None = None
    explanation: str | None = None

    @classmethod
    def of(cls, saved: Stall) -> "Found":
        forward = saved.run, saved.process.dp_rank or 0, saved.step
        return cls(
            saved.kind,
            saved.coroutine,
            saved.where,
            Decimal(repr(saved.seconds)),
            tuple(saved.stack),
            saved.run,
            Period(saved.time_unix_us, saved.time_unix_us + round(1e6 * saved.seconds)),
            forward if saved.kind == "slow_forward" else None,
        )


@dataclass
class Place:
    kind: str
    coroutine: str
    where: str
    count: int = 0
    total_seconds: float = 0.0
    max_seconds: float = 0.0
    # Of the longest stall, outermost first. Only the probe's own files have one.
    stack: list[str] = field(default_factory=list)
    offending: bool = False
    # Why it fails the gate.
    reason: str | None = None
    # What the longest was, if the batch explains it.
    explanation: str | None = None


def group(stalls: Iterable[Found]) -> list[Place]:
    """One row per name and place, worst total first."""
    rows: dict[tuple[str, str], Place] = {}
    totals: dict[tuple[str, str], Decimal] = {}
    for stall in stalls:
        key = stall.coroutine, stall.where
        # A stall made of several short collections shares its row with the long ones.
        row = rows.setdefault(key, Place("gc" if stall.where[:4] == "gen=" else stall.kind, *key))
        totals[key] = totals.get(key, 0) + stall.seconds
        row.count += 1
        row.total_seconds = float(totals[key])
        if float(stall.seconds) > row.max_seconds:
            row.max_seconds, row.stack = float(stall.seconds), list(stall.stack)
            row.explanation = stall.explanation
    return sorted(rows.values(), key=lambda row: (-row.total_seconds, row.coroutine, row.where))
