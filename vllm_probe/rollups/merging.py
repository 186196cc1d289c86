"""Adds rollups together, and finds those that would be counted twice."""

import time
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from vllm_probe.formats.rollup import TOTALS, Rollup, Summed, Worst

WORST_KEPT = 5


def merge(into: Any, other: Any) -> None:
    """Add one struct of totals to another, which may keep parts of it.

    Numbers add up, except in a field named `max_...`. Names and ranks stay as they are.
    """
    # A long history has hundreds of thousands of the small structs, so they have code of their own.
    if hasattr(into, "merge"):
        into.merge(other)
        return
    for name in into.__struct_fields__:
        mine, theirs = getattr(into, name), getattr(other, name)
        if isinstance(mine, msgspec.Struct):
            merge(mine, theirs)
        elif isinstance(mine, dict):
            _merge_by_key(mine, theirs)
        elif name == "worst":
            into.worst = worst_of(mine + theirs)
        elif name.startswith("max_"):
            setattr(into, name, max({mine, theirs} - {None}, default=None))
        elif isinstance(mine, int | float):
            setattr(into, name, mine + theirs)
        else:
            setattr(into, name, mine or theirs)


def _merge_by_key(into: dict[Any, Any], other: dict[Any, Any]) -> None:
    for key, value in other.items():
        if key not in into:
            into[key] = value
        elif isinstance(value, msgspec.Struct):
            merge(into[key], value)
        else:
            into[key] += value


def worst_of(steps: Iterable[Worst], count: int = WORST_KEPT) -> list[Worst]:
    """Those that were slow first, and then by the time beyond the usual."""
    return sorted(steps, key=lambda step: (step.cause == "none", -step.excess_ms))[:count]


def total(format: type[Summed], rollups: Iterable[Rollup]) -> Summed:
    totals = format()
    for rollup in rollups:
        merge(totals, rollup.read(format))
    return totals


def counted_once(rollups: Iterable[Rollup]) -> list[Rollup]:
    """Each process's rollups in order, without those whose rows another one counts too.

    A kill in the middle of coarsening leaves both the minutes and their hour, and a user may give
    a folder together with a copy of it.
    """
    kept: list[Rollup] = []
    for rollup in sorted(rollups, key=lambda r: (r.series, r.source, r.after, -r.last)):
        if not (kept and _same_process(kept[-1], rollup) and rollup.after < kept[-1].last):
            kept.append(rollup)
    return kept


def coarsen(rollups: Iterable[Rollup], period_s: int) -> Iterator[Rollup]:
    """Merge the rollups that follow each other within one period of this length."""
    group: list[Rollup] = []
    for rollup in counted_once(rollups):
        if group and not (
            _same_process(group[-1], rollup)
            and group[-1].last == rollup.after
            and group[-1].first_us // (period_s * 10**6) == rollup.first_us // (period_s * 10**6)
        ):
            yield _merged(group, period_s)
            group = []
        group.append(rollup)
    if group:
        yield _merged(group, period_s)


def _same_process(one: Rollup, other: Rollup) -> bool:
    return (one.series, one.source) == (other.series, other.source)


def _merged(group: list[Rollup], period_s: int) -> Rollup:
    first = group[0]
    if len(group) == 1:
        return first
    return msgspec.structs.replace(
        first,
        last=group[-1].last,
        period_s=max(period_s, *map(attrgetter("period_s"), group)),
        first_us=min(rollup.first_us for rollup in group),
        last_us=max(rollup.last_us for rollup in group),
        totals=msgspec.Raw(msgspec.json.encode(total(TOTALS[first.series], _sharing_gil(group)))),
    )


def _sharing_gil(rollups: list[Rollup]) -> Iterator[Rollup]:
    """In a server this runs beside the event loop, which Python would keep waiting for 5 ms."""
    for rollup in rollups:
        time.sleep(0)
        yield rollup
