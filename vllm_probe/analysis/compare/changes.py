"""The change in time of the forward and of each region, at the mean and in the tail.

Raw records and rollups come here as the same sums. Each change has a 99% confidence interval.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import variance
from typing import NamedTuple

from vllm_probe.analysis.history.baseline import (
    WHOLE_FORWARD,
    Z99,
    Baseline,
    Change,
    Groups,
    RegionChange,
    percent_range,
    t99,
)
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import Rollup
from vllm_probe.formats.sketch import GROWTH
from vllm_probe.wording import percent_change

# A side is cut into this many blocks of time, which are taken as independent where steps are not.
BLOCKS = 10
_MIN_BLOCKS = 3
_MIN_STEPS = 5
_TAILS = {"p95": 0.05, "p98": 0.02, "p99": 0.01, "p99.5": 0.005, "p99.9": 0.001}
# A percentile is judged only if this many steps are slower.
_MIN_BEYOND = 4


class Series(NamedTuple):
    phase: str
    detail: bool
    region: str


class Spread(NamedTuple):
    """As a rollup's `Group.spread`, in one block."""

    block: int
    # The pipeline stage, and the group's key.
    group: tuple[int, int]
    counts: dict[int, int]


@dataclass
class Sums:
    """One side's forwards."""

    blocks: list[Groups]
    spreads: defaultdict[Series, list[Spread]]

    @classmethod
    def of_rollups(cls, rollups: list[Rollup]) -> "Sums":
        own = [r for r in rollups if r.series == layout.RECORDS and not r.source.tp_rank]
        own.sort(key=lambda rollup: rollup.first_us)
        ends = [len(own) * number // BLOCKS for number in range(BLOCKS + 1)]
        sums = cls([Groups.of_rollups(own[a:b]) for a, b in pairwise(ends)], defaultdict(list))
        for number, block in enumerate(sums.blocks):
            for kind, groups in block.items():
                sums.spreads[Series(kind.phase, kind.detail, WHOLE_FORWARD)] += (
                    Spread(number, (kind.pp_rank, key), group.spread)
                    for key, group in groups.items()
                    if group.spread
                )
        return sums

    @cached_property
    def groups(self) -> Groups:
        return Groups.pooled(self.blocks)

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.groups)


@dataclass(frozen=True)
class Measured:
    """An entry of `compare --json`'s `changes`."""

    phase: str
    detail: bool
    region: str
    base_steps: int
    new_steps: int
    statistic: str
    base_ms: float
    new_ms: float
    change_percent: float
    low_percent: float
    high_percent: float
    # One burst of slow steps is an incident, and no property of the new build.
    recurring: bool = True

    @property
    def added_ms(self) -> float:
        return self.new_ms - self.base_ms


def measure_changes(base: Sums, new: Sums) -> tuple[list[Measured], float | None]:
    """Those that have enough steps; and the share of the new forwards that could be judged."""
    found, matched = [], 0
    for whole in sorted({Series(kind.phase, kind.detail, kind.timed) for kind in new.groups}):
        change = _change(base, new.groups, whole)
        matched += change.new_forwards
        if min(steps := (change.base_forwards, change.new_forwards)) < _MIN_STEPS:
            continue
        # How each side's blocks scatter around that side's own level.
        blocks = [[_times(_change(s, b, whole), whole) for b in s.blocks] for s in (base, new)]
        for region, (base_ms, new_ms, doubt) in _times(change, whole).items():
            if (scatter := _scatter(region, blocks)) is None:
                # Only the whole forward's spread is known, and one region could have all of it.
                margin = max(doubt, change.margin * max(1, change.base_ms / base_ms))
            else:
                margin = max(scatter + doubt, change.margin * (region == whole.region))
            series = whole._replace(region=region)
            times = round(base_ms, 6), round(new_ms, 6)
            mean = Measured(
                *series, *steps, "mean", *times, *percent_range(new_ms / base_ms, margin)
            )
            found += [mean, *_tails(mean, margin, base.spreads[series], new.spreads[series])]
    forwards = new.groups.forwards
    return found, round(matched / forwards, 6) if forwards else None


def _change(base: Sums, groups: Groups, whole: Series) -> Change:
    own = {k: each for k, each in groups.items() if (k.phase, k.detail, k.timed) == whole}
    return base.baseline.change(Groups(own), regions=True)


def _times(change: Change, whole: Series) -> dict[str, RegionChange]:
    if not change:
        return {}
    own = RegionChange(change.base_ms, change.base_ms * change.ratio, change.doubt)
    return {whole.region: own} | change.regions


def _scatter(region: str, sides: list[list[dict[str, RegionChange]]]) -> float | None:
    """Half of a 99% interval, in logarithms. None with too few blocks."""
    logs = [[math.log(b[region].ratio) for b in side if region in b] for side in sides]
    if (blocks := min(map(len, logs))) < _MIN_BLOCKS:
        return None
    return t99(blocks - 1) * math.sqrt(sum(variance(side) / len(side) for side in logs))


class _Tail:
    """One side's forwards, by how much slower than usual they were. The slowest come first."""

    def __init__(self, spreads: list[Spread], weights: dict[tuple[int, int], float]) -> None:
        self._buckets = sorted(
            (
                (bucket, count, weights[group], block)
                for block, group, counts in spreads
                if group in weights
                for bucket, count in counts.items()
            ),
            reverse=True,
        )
        self._above = list(accumulate(count * weight for _, count, weight, _ in self._buckets))
        squares = sum(count * weight**2 for _, count, weight, _ in self._buckets)
        # As many equal steps would tell as much.
        self.steps = self._above[-1] ** 2 / squares

    def at(self, beyond: float) -> int:
        """The bucket beyond which this share of the forwards lies."""
        return self._buckets[bisect_right(self._above, beyond * self._above[-1])][0]

    def factors(self, beyond: float) -> tuple[float, float, float]:
        """That percentile as a factor on the usual time, and the ends of its interval."""
        error = Z99 * math.sqrt(beyond * (1 - beyond) / self.steps)
        low, high = self.at(beyond + error) - 0.5, self.at(beyond - error) + 0.5
        return GROWTH ** self.at(beyond), GROWTH**low, GROWTH**high

    def recurs(self, beyond: float) -> bool:
        least = self.at(beyond)
        return len({block for bucket, *_, block in self._buckets if bucket >= least}) >= _MIN_BLOCKS


def _tails(
    mean: Measured, margin: float, base: list[Spread], new: list[Spread]
) -> Iterator[Measured]:
    """Each group has the same weight on both sides, so the mix of batches cancels out."""
    forwards = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for own, spreads in zip(forwards, (base, new), strict=True):
        for spread in spreads:
            own[spread.group] += sum(spread.counts.values())
    if not (fewer := forwards[0] & forwards[1]):
        return
    before, after = (
        _Tail(spreads, {group: count / own[group] for group, count in fewer.items()})
        for own, spreads in zip(forwards, (base, new), strict=True)
    )
    ratio, slack = 1 + mean.change_percent / 100, math.exp(min(margin, 20))
    for name, beyond in _TAILS.items():
        if min(before.steps, after.steps) * beyond >= _MIN_BEYOND - 1e-6:
            (was, was_low, was_high), (now, low, high) = (
                t.factors(beyond) for t in (before, after)
            )
            yield replace(
                mean,
                statistic=name,
                base_ms=round(mean.base_ms * was, 6),
                new_ms=round(mean.new_ms * now, 6),
                change_percent=percent_change(ratio * now, was),
                low_percent=percent_change(ratio / slack * low, was_high),
                high_percent=percent_change(ratio * slack * high, was_low),
                recurring=after.recurs(beyond),
            )
