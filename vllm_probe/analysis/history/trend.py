"""A server's speed on batches of the same size over days, and its lasting changes."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import msgspec

from vllm_probe.analysis.history.baseline import WHOLE_FORWARD, Baseline, Groups
from vllm_probe.analysis.history.captures import Captured, captures_of
from vllm_probe.analysis.history.causes import (
    Cause,
    changed_region,
    describe_differences,
    find_causes,
)
from vllm_probe.analysis.history.change_points import MIN_HOURS, change_points
from vllm_probe.analysis.history.hits import fall_in_hits
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.differences import Difference, differences, facts_of, that_may_matter
from vllm_probe.analysis.read.history import (
    History,
    Part,
    SavedLaunch,
    extent,
    like_the_newest,
    within,
)
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.summary.latency import Waits
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.scheduler import hit_share
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.rollup import DAY_S, HOUR_S, Rollup
from vllm_probe.wording import (
    date_and_time,
    iso_time,
    milliseconds,
    percent_change,
    signed_percent,
    whole,
)

_HOUR_US, _DAY_US = HOUR_S * 10**6, DAY_S * 10**6
# An hour with fewer matched forwards has no figure.
_MIN_FORWARDS = 10
# A change must be this much of a forward; or of a region, and then the last of a forward too.
_LEAST_CHANGE, _LEAST_REGION_CHANGE, _LEAST_REGION_SHARE = 0.02, 0.03, 0.01
_BASELINE_HOURS, _BASELINE_SHARE = 24, 0.1
_MAX_ROWS_SHOWN = 31


class LastingChange(msgspec.Struct):
    began: str | None
    began_unix_us: int
    slower: bool
    lasts: bool
    change_percent: float
    restarted: bool
    differences: list[Difference]
    causes: list[Cause]
    region: str | None = None
    region_change_percent: float | None = None
    region_base_ms: float | None = None
    region_new_ms: float | None = None


class HourSpeed(msgspec.Struct):
    start: str | None
    like_shaped_percent: float | None


class PeriodRow(HourSpeed):
    output_tokens: int | None
    inter_token: Waits | None
    first_token: Waits | None
    preemptions: int | None
    prefix_hit_share: float | None


class Trend(msgspec.Struct):
    period_s: int
    periods: list[PeriodRow]
    hours: list[HourSpeed]
    changes: list[LastingChange]


class TrendData(msgspec.Struct):
    trend: Trend | None = None


@dataclass
class _Hour:
    """One launch's work in one hour, or in one day where only that is kept."""

    saved: SavedLaunch
    totals: RollupSums
    period: Period
    # Against the latest hours together, and how many forwards could be judged.
    ratio: float = 1
    forwards: int = 0


def section(history: History, part: Part) -> Section[TrendData]:
    """It follows one server, so several servers' folders give none."""
    if len(history.servers) != 1 or part.selection.phase or part.selection.rank is not None:
        return Section(TrendData())
    hours = _hours(history, part)
    if len(hours) < MIN_HOURS:
        return Section(TrendData())
    baseline = Baseline(_pooled(_latest(hours)))
    for hour in hours:
        change = baseline.change(hour.totals.groups)
        hour.ratio, hour.forwards = change.ratio if change else 1, change.new_forwards
    edges = [0, *change_points(*_series(baseline, hours)), len(hours)]
    stretches = [hours[first:end] for first, end in pairwise(edges)]
    changes = list(filter(None, (_measure(*pair, stretches[-1]) for pair in pairwise(stretches))))
    length_us = (
        _DAY_US if hours[-1].period.last_us - hours[0].period.first_us > _DAY_US else _HOUR_US
    )
    periods = [list(own) for _, own in groupby(hours, lambda h: h.period.first_us // length_us)]
    ratios = list(map(_ratio, periods))
    first = next(filter(None, ratios), None)
    trend = Trend(
        length_us // 10**6,
        [
            _period(own, length_us, first and ratio and percent_change(ratio, first))
            for own, ratio in zip(periods, ratios, strict=True)
        ],
        [
            HourSpeed(iso_time(hour.period.first_us), percent_change(ratio, first))
            for hour in hours
            if first and (ratio := _ratio([hour]))
        ],
        changes,
    )
    lines = [
        "Same batches is the time of batches of the same size against the first row's, so a change "
        "of traffic does not move it."
    ]
    if (launches := len({hour.saved.launch.run for hour in hours if hour.saved.launch})) > 1:
        lines.append(f"The trend covers {launches:,} launches of this model.")
    if not changes and len(hours) >= 2 * MIN_HOURS:
        lines.append("No lasting change shows in it, or in any region.")
    found = [*map(_finding, changes), fall_in_hits([hour.totals for hour in hours])]
    return Section(TrendData(trend), list(filter(None, found)), _table(trend), lines)


def _hours(history: History, part: Part) -> list[_Hour]:
    """Of the launch that was read and those before it, but not of replicas that ran beside it."""
    server = history.servers[0]
    earlier = like_the_newest(server[: server.index(part.launches[-1]) + 1])
    hours: list[_Hour] = []
    for each in reversed(earlier):
        held = extent(each.saved)
        if not held or (hours and held.last_us > hours[0].period.first_us):
            continue
        by_hour: dict[int, list[Rollup]] = defaultdict(list)
        for rollup in within(
            each.rollups() if each in part.launches and part.reason else each.saved, part.period
        ):
            length_us = max(_HOUR_US, rollup.period_s * 10**6)
            by_hour[rollup.first_us // length_us * length_us].append(rollup)
        totals = (RollupSums(rollups) for _, rollups in sorted(by_hour.items()))
        hours[:0] = [_Hour(each, t, t.period) for t in totals if t.period]
    return hours


def _latest(hours: list[_Hour]) -> list[_Hour]:
    """The last day of work, and more if that had little.

    All hours together would hide a slowdown that came with new traffic: those batches would be
    compared mostly with themselves.
    """
    forwards = list(accumulate(hour.totals.groups.forwards for hour in reversed(hours)))
    enough = 1 + bisect_left(forwards, _BASELINE_SHARE * forwards[-1])
    return hours[-max(enough, min(_BASELINE_HOURS, len(hours) // 2)) :]


def _ratio(hours: list[_Hour]) -> float | None:
    forwards = sum(hour.forwards for hour in hours)
    log_ratio = sum(hour.forwards * math.log(hour.ratio) for hour in hours)
    return math.exp(log_ratio / forwards) if forwards >= _MIN_FORWARDS else None


def _series(
    baseline: Baseline, hours: list[_Hour]
) -> tuple[dict[str, list[float | None]], dict[str, float]]:
    """The logarithm of each hour's time against the usual, and the least change that counts."""
    series: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(hours))
    least = {WHOLE_FORWARD: _LEAST_CHANGE}
    for number, hour in enumerate(hours):
        if ratio := _ratio([hour]):
            series[WHOLE_FORWARD][number] = math.log(ratio)
        detail = baseline.change_by_region(hour.totals.groups)
        for name, region in detail.regions.items() if detail.new_forwards >= _MIN_FORWARDS else ():
            series[name][number] = math.log(region.ratio)
            share = region.base_ms / detail.base_ms
            least[name] = max(_LEAST_REGION_CHANGE, math.log1p(_LEAST_REGION_SHARE / share))
    # The noise of a small region must not place a cut.
    return {name: own for name, own in series.items() if least[name] < 0.5}, least


def _pooled(hours: list[_Hour]) -> Groups:
    return Groups.pooled(hour.totals.groups for hour in hours)


def _day_of(hours: list[_Hour]) -> RollupSums:
    return RollupSums(
        [rollup for hour in hours[:_BASELINE_HOURS] for rollup in hour.totals.rollups]
    )


def _captured_between(last: _Hour, first: _Hour) -> Captured:
    """The captures in the hours on either side of a change. None can explain one at a restart."""
    if last.saved is not first.saved:
        return Captured([], [])
    around = Period(last.period.first_us, first.period.last_us)
    captures = [each for each in captures_of(first.saved.folders) if around.overlaps(*each)]
    return Captured(captures, first.saved.saved)


def _measure(before: list[_Hour], after: list[_Hour], latest: list[_Hour]) -> LastingChange | None:
    """None if the two stretches, set against each other, do not bear the change out."""
    baseline, later = Baseline(_pooled(before)), _pooled(after)
    if not (change := baseline.change(later)):
        return None
    detail, size = baseline.change_by_region(later), abs(math.log(change.ratio))
    name, region = changed_region(detail) or (None, None)
    in_region = abs(region.added_ms) / detail.base_ms - detail.doubt if region else 0
    if size - change.doubt < _LEAST_CHANGE / 2 and in_region < _LEAST_REGION_SHARE / 2:
        return None
    old, new = before[-1].saved.launch, after[0].saved.launch
    restarted = bool(old and new and old.run != new.run)
    differing = differences(facts_of(old), facts_of(new)) if old and new and restarted else []
    slower = (region if region and size < _LEAST_CHANGE else change).ratio > 1
    causes = []
    if slower:
        usual, captured = [_day_of(before[::-1])], _captured_between(before[-1], after[0])
        causes = find_causes(_day_of(after), usual, change, detail, [], captured)
    now = change if after is latest else baseline.change(_pooled(latest))
    found = LastingChange(
        iso_time(after[0].period.first_us),
        after[0].period.first_us,
        slower,
        after is latest or bool(now and math.log(now.ratio) / math.log(change.ratio) > 0.5),
        percent_change(change.ratio),
        restarted,
        that_may_matter(differing),
        [cause for cause in causes if cause.kind != "region"],
    )
    if region:
        found.region, found.region_change_percent = name, percent_change(region.ratio)
        found.region_base_ms, found.region_new_ms = (round(ms, 6) for ms in region[:2])
    return found


def _finding(change: LastingChange) -> Finding:
    when = date_and_time(change.began_unix_us)
    word = "slower" if change.change_percent > 0 else "faster"
    text = (
        f"{'Since' if change.lasts else 'For a while from'} about {when}, the same batches "
        f"{'are' if change.lasts else 'were'} {abs(change.change_percent):.1f}% {word}."
    )
    if change.region:
        text += (
            f" The change is in {region_name(change.region)}: "
            f"{change.region_change_percent:+.1f}%, from "
            f"{milliseconds(change.region_base_ms)} to "
            f"{milliseconds(change.region_new_ms)} ms a forward."
        )
    evidence = [cause.text for cause in change.causes]
    advice = [cause.advice for cause in change.causes[:1]]
    if change.differences:
        evidence.append(f"A restart then changed {describe_differences(change.differences)}.")
        advice.append("Undo what that restart changed, one thing at a time.")
    elif change.restarted:
        evidence.append("It was restarted then, and no saved version, flag or GPU differs.")
    if not (change.slower and change.lasts):
        return Finding("trend", " ".join([text, *evidence]), problem=False)
    moment = str(change.began)[:16]
    advice.append(
        f"`vllm-probe compare PATH --base-until {moment} --since {moment}` has the figures."
    )
    return Finding("trend", text, evidence=evidence, advice=" ".join(advice))


def _period(hours: list[_Hour], length_us: int, percent: float | None) -> PeriodRow:
    totals = RollupSums([rollup for hour in hours for rollup in hour.totals.rollups])
    latency, has_steps = totals.latency(), totals.steps.steps
    return PeriodRow(
        iso_time(hours[0].period.first_us // length_us * length_us),
        percent,
        totals.output_tokens if has_steps else None,
        latency.inter_token,
        latency.first_token,
        totals.steps.preemptions if has_steps else None,
        hit_share(totals.steps),
    )


def _table(data: Trend) -> Table:
    daily = data.period_s == DAY_S
    cut = f", the last {_MAX_ROWS_SHOWN}" * (len(data.periods) > _MAX_ROWS_SHOWN)
    return Table(
        f"Trend by {'day' if daily else 'hour'} (UTC{cut})",
        (
            "day" if daily else "hour",
            "output tokens",
            "token gap p50 ms",
            "p99 ms",
            "first token p99 ms",
            "cache hits",
            "same batches",
        ),
        [
            (
                str(row.start)[slice(10) if daily else slice(11, 16)],
                whole(row.output_tokens),
                *(milliseconds(getattr(row.inter_token, q, None)) for q in ("p50_ms", "p99_ms")),
                milliseconds(row.first_token.p99_ms if row.first_token else None),
                None if row.prefix_hit_share is None else f"{row.prefix_hit_share:.0%}",
                signed_percent(row.like_shaped_percent),
            )
            for row in data.periods[-_MAX_ROWS_SHOWN:]
        ],
    )
