"""A comparison of two periods for which raw records are gone, or are too many."""

import math
from dataclasses import asdict
from itertools import pairwise
from statistics import variance

from vllm_probe.analysis.compare.matching import BLOCKS
from vllm_probe.analysis.compare.statistics import MIN_STEPS, WHOLE_FORWARD, t99
from vllm_probe.analysis.history import sections
from vllm_probe.analysis.history.like_shaped import Change, Reference, Shapes
from vllm_probe.analysis.history.totals import Totals
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import Part
from vllm_probe.analysis.summary.scope import describe
from vllm_probe.formats import layout
from vllm_probe.wording import percent_change

_MIN_BLOCKS = 3

_Group = tuple[str, bool]


def measure_side(part: Part, totals: Totals) -> Row:
    """What compare/latency.py gives for raw records, and the scope."""
    launch = part.launches[-1].launch if part.launches else None
    found = sections.delays(totals, launch.flags if launch else {}).findings
    return (
        describe(sections.measure_scope(totals, part, part.notes)).as_json()
        | totals.latency()
        | {"cpu_wait_share": totals.cpu_wait_share, "findings": list(map(asdict, found))}
    )


def measure_changes(base: Totals, new: Totals) -> tuple[list[Row], float | None]:
    """As statistics.py's `changes`, of means alone; and the share of new forwards with a match."""
    before, after = _blocks(base), _blocks(new)
    shapes = Shapes.pooled(before), Shapes.pooled(after)
    references = [Reference(each) for each in shapes]
    changes = _by_group(references[0], shapes[1])
    # How each side's stretches scatter around that side's own level.
    scatter = [
        [_by_group(reference, block) for block in blocks]
        for reference, blocks in zip(references, (before, after), strict=True)
    ]
    rows = []
    for group, change in sorted(changes.items()):
        if min(change.base_forwards, change.new_forwards) < MIN_STEPS:
            continue
        sides = [[_times_ms(block[group]) for block in side if group in block] for side in scatter]
        for region, (base_ms, new_ms) in _times_ms(change).items():
            # Rollups know only the whole forward's spread. One region could have all of it.
            margin = change.margin * change.base_ms / base_ms
            if (from_blocks := _margin(region, sides)) is not None:
                alone = change.margin if region == WHOLE_FORWARD else change.unexplained
                margin = max(from_blocks + change.unexplained, alone)
            rows.append(
                {
                    "phase": group[0],
                    "detail": group[1],
                    "region": region,
                    "base_steps": change.base_forwards,
                    "new_steps": change.new_forwards,
                    "statistic": "mean",
                    "base_ms": round(base_ms, 6),
                    "new_ms": round(new_ms, 6),
                    "change_percent": percent_change(new_ms, base_ms),
                    "low_percent": percent_change(new_ms * math.exp(-min(margin, 20)), base_ms),
                    "high_percent": percent_change(new_ms * math.exp(min(margin, 20)), base_ms),
                    "recurring": True,
                }
            )
    matched = sum(change.new_forwards for change in changes.values())
    return rows, round(matched / shapes[1].forwards, 6) if shapes[1].forwards else None


def check_apart(base: Part, new: Part) -> None:
    """Two periods of one launch that lie in the same rollup would be compared with themselves."""
    shared = set(map(id, base.rollups)) & set(map(id, new.rollups))
    if not base.period.overlaps(new.period.first_us + 1, new.period.last_us - 1) and any(
        id(rollup) in shared and rollup.series == layout.RECORDS for rollup in new.rollups
    ):
        raise InputError(
            "Both periods lie in one rollup, and their raw records are gone. Give periods that are "
            "further apart: rollups hold whole minutes, and after some hours whole hours."
        )


def _blocks(totals: Totals) -> list[Shapes]:
    rollups = [r for r in totals.rollups if r.series == layout.RECORDS and not r.source.tp_rank]
    rollups.sort(key=lambda rollup: rollup.first_us)
    ends = [len(rollups) * number // BLOCKS for number in range(BLOCKS + 1)]
    return [Totals(rollups[first:end]).shapes for first, end in pairwise(ends)]


def _by_group(reference: Reference, shapes: Shapes) -> dict[_Group, Change]:
    groups: dict[_Group, list[Change]] = {}
    for kind, change in reference.changes(shapes).items():
        groups.setdefault((kind.phase, kind.detail), []).append(change)
    return {group: Change.of(changes) for group, changes in groups.items()}


def _times_ms(change: Change) -> dict[str, tuple[float, float]]:
    return {WHOLE_FORWARD: (change.base_ms, change.base_ms * change.ratio)} | change.regions_ms()


def _margin(region: str, sides: list[list[dict[str, tuple[float, float]]]]) -> float | None:
    """Half of a 99% interval, in logarithms. None with too few stretches."""
    logs = [[math.log(b[region][1] / b[region][0]) for b in side if region in b] for side in sides]
    if (blocks := min(map(len, logs))) < _MIN_BLOCKS:
        return None
    return t99(blocks - 1) * math.sqrt(sum(variance(side) / len(side) for side in logs))
