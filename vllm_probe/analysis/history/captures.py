"""A launch's captures, and whether a slowdown began at one of them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from vllm_probe.analysis.history.baseline import Baseline, Change, Groups
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats import layout
from vllm_probe.formats.capture import MAX_SECONDS, CaptureAnswer
from vllm_probe.formats.reading import read_matching
from vllm_probe.formats.rollup import HOUR_S, MINUTE_S, Rollup

# Each side of a capture is the fewest periods that have this many forwards, and then a few more.
_MIN_FORWARDS, _MORE_PERIODS = 100, 4
# The step at a capture must be this much of the slowdown.
_EXPLAINED_SHARE = 0.5
# The capture's own hour must be as slow as if the step had come within this part of it.
_HOUR_TOLERANCE = 0.15


def captures_of(folders: Iterable[Path], dp_rank: int | None = None) -> list[Period]:
    """When each capture ran that started a profiler, oldest first."""
    times_us: dict[str, list[int]] = defaultdict(list)
    for folder in folders:
        for answer in read_matching(CaptureAnswer, folder, layout.CAPTURE_ANSWERS).values():
            began_us = answer.began_unix_us
            if began_us and dp_rank in (None, answer.process.dp_rank or 0):
                # Older answers do not have the end.
                ended_us = answer.ended_unix_us or began_us + MAX_SECONDS * 10**6
                times_us[answer.id] += began_us, ended_us
    return sorted(Period(min(own), max(own)) for own in times_us.values())


@dataclass(frozen=True)
class Captured:
    """Some captures, and the rollups of the launch in which they were taken."""

    captures: list[Period]
    rollups: list[Rollup]

    def began_at(self, slow: Groups, slowdown: Change) -> tuple[Period, Change] | None:
        """The capture at which `slow` work became so, and the step there; or None.

        People take a capture because a server is slow. So being near the slowdown is not enough:
        the work just before it must have been at the old speed, and that just after at the new.
        """
        if not self.captures or slowdown.ratio <= 1:
            return None
        periods, least = self._periods(), _EXPLAINED_SHARE * math.log(slowdown.ratio)
        for capture in self.captures:
            if step := _step_at(capture, periods, slow, least):
                return capture, step
        return None

    def _periods(self) -> list[tuple[Period, RollupSums]]:
        """Each minute, hour or day that has forwards, in order."""
        groups = defaultdict(list)
        for rollup in self.rollups:
            if rollup.series == layout.RECORDS and not rollup.source.tp_rank:
                groups[rollup.period_s, rollup.first_us // (rollup.period_s * 10**6)].append(rollup)
        totals = map(RollupSums, groups.values())
        return sorted(((t.period, t) for t in totals if t.period), key=lambda pair: pair[0])


def _step_at(
    capture: Period, periods: list[tuple[Period, RollupSums]], slow: Groups, least: float
) -> Change | None:
    """The change across a capture, if its logarithm is `least` or more and it lasted to `slow`."""
    before = [totals for period, totals in reversed(periods) if period.last_us < capture.first_us]
    after = [totals for period, totals in periods if period.first_us > capture.last_us]
    for more in (0, _MORE_PERIODS):
        baseline = Baseline(_nearest(before, more))
        step, lasting = map(baseline.change, (_nearest(after, more), slow))
        if not all(c and math.log(c.ratio) > max(least, c.margin) for c in (step, lasting)):
            return None
    for period, totals in periods:
        period_s = totals.rollups[0].period_s
        if period_s > MINUTE_S and period.overlaps(*capture):
            own = baseline.change(totals.groups)
            if period_s > HOUR_S or not own:
                return None
            later = (period.last_us - capture.first_us) / max(1, period.last_us - period.first_us)
            if abs(math.log(own.ratio) / math.log(step.ratio) - later) > _HOUR_TOLERANCE:
                return None
    return step


def _nearest(periods: list[RollupSums], more: int) -> Groups:
    """The first of these periods that have enough forwards together, and some `more`."""
    forwards = accumulate(totals.groups.forwards for totals in periods)
    enough = next((n for n, count in enumerate(forwards, 1) if count >= _MIN_FORWARDS), 0)
    return Groups.pooled(totals.groups for totals in periods[: enough and enough + more])
