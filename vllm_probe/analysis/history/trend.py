"""A server's speed on like-shaped work over days, across restarts; and its lasting changes."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import accumulate, groupby, pairwise

from vllm_probe.analysis.history.captures import Captured, captures_of
from vllm_probe.analysis.history.causes import changed_region, describe_differences, find_causes
from vllm_probe.analysis.history.change_points import MIN_HOURS, change_points
from vllm_probe.analysis.history.like_shaped import Change, Reference, Shapes
from vllm_probe.analysis.history.totals import Totals
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.differences import differences, facts_of, that_may_matter
from vllm_probe.analysis.read.history import (
    History,
    Part,
    SavedLaunch,
    extent,
    like_the_newest,
    within,
)
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.launch import Launch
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
_FORWARD = ""
# An hour with fewer matched forwards has no figure.
_MIN_FORWARDS = 10
# A change must be this much of a forward; or of a region, and then the last of a forward too.
_LEAST_CHANGE, _LEAST_REGION_CHANGE, _LEAST_REGION_SHARE = 0.02, 0.03, 0.01
_REFERENCE_HOURS, _REFERENCE_SHARE = 24, 0.1
_MAX_ROWS_SHOWN = 31
NO_TREND = Section({"trend": None})


@dataclass
class _Hour:
    """One launch's work in one hour, or in one day where only that is kept."""

    saved: SavedLaunch
    totals: Totals
    period: Period
    # Against the latest hours together.
    whole: Change
    detail: Change

    @property
    def launch(self) -> Launch | None:
        return self.saved.launch


def section(history: History, part: Part) -> Section:
    """It follows one server, so several servers' folders give none."""
    if len(history.servers) != 1 or part.selection.phase or part.selection.rank is not None:
        return NO_TREND
    hours = _hours(history, part)
    if len(hours) < MIN_HOURS:
        return NO_TREND
    reference = Reference(_pooled(_latest(hours)))
    for hour in hours:
        hour.whole, hour.detail = reference.whole_and_detail(hour.totals.shapes)
    series, least = _series(hours)
    edges = [0, *change_points(series, least), len(hours)]
    stretches = [hours[first:end] for first, end in pairwise(edges)]
    changes = list(filter(None, (_measure(*pair, stretches[-1]) for pair in pairwise(stretches))))
    length_us = (
        _DAY_US if hours[-1].period.last_us - hours[0].period.first_us > _DAY_US else _HOUR_US
    )
    periods = [list(own) for _, own in groupby(hours, lambda h: h.period.first_us // length_us)]
    first = next(filter(None, map(_like_shaped, periods)), None)
    data = {
        "period_s": length_us // 10**6,
        "periods": [_period(own, length_us, first) for own in periods],
        "hours": [
            {
                "start": iso_time(hour.period.first_us),
                "like_shaped_percent": percent_change(ratio, first),
            }
            for hour in hours
            if first and (ratio := _like_shaped([hour]))
        ],
        "changes": changes,
    }
    lines = [
        "Like-shaped is the time of the same batches against the first row's, so a change of "
        "traffic does not move it."
    ]
    if (launches := len({hour.launch.run for hour in hours if hour.launch})) > 1:
        lines.append(f"The trend covers {launches:,} launches of this model.")
    if not changes and len(hours) >= 2 * MIN_HOURS:
        lines.append("No lasting change shows in it, or in any region.")
    return Section({"trend": data}, list(map(_finding, changes)), _table(data), lines)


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
        totals = (Totals(rollups) for _, rollups in sorted(by_hour.items()))
        hours[:0] = [_Hour(each, t, t.period, Change(), Change()) for t in totals if t.period]
    return hours


def _latest(hours: list[_Hour]) -> list[_Hour]:
    """The last day of work, and more if that had little.

    All hours together would hide a slowdown that came with new traffic: those shapes would be
    compared mostly with themselves.
    """
    forwards = list(accumulate(hour.totals.shapes.forwards for hour in reversed(hours)))
    enough = 1 + bisect_left(forwards, _REFERENCE_SHARE * forwards[-1])
    return hours[-max(enough, min(_REFERENCE_HOURS, len(hours) // 2)) :]


def _series(hours: list[_Hour]) -> tuple[dict[str, list[float | None]], dict[str, float]]:
    """The logarithm of each hour's time against the usual, and the least change that counts."""
    series: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(hours))
    least = {_FORWARD: _LEAST_CHANGE}
    for number, hour in enumerate(hours):
        if hour.whole.new_forwards >= _MIN_FORWARDS:
            series[_FORWARD][number] = math.log(hour.whole.ratio)
        if hour.detail.new_forwards >= _MIN_FORWARDS:
            for region, (base_ms, new_ms) in hour.detail.regions_ms().items():
                series[region][number] = math.log(new_ms / base_ms)
                share = base_ms / hour.detail.base_ms
                least[region] = max(_LEAST_REGION_CHANGE, math.log1p(_LEAST_REGION_SHARE / share))
    # The noise of a small region must not place a cut.
    return {name: own for name, own in series.items() if least[name] < 0.5}, least


def _pooled(hours: list[_Hour]) -> Shapes:
    return Shapes.pooled(hour.totals.shapes for hour in hours)


def _day_of(hours: list[_Hour]) -> Totals:
    return Totals([rollup for hour in hours[:_REFERENCE_HOURS] for rollup in hour.totals.rollups])


def _captured_between(last: _Hour, first: _Hour) -> Captured:
    """The captures in the hours on either side of a change. None can explain one at a restart."""
    if last.saved is not first.saved:
        return Captured([], [])
    around = Period(last.period.first_us, first.period.last_us)
    captures = [each for each in captures_of(first.saved.folders) if around.overlaps(*each)]
    return Captured(captures, first.saved.saved)


def _measure(before: list[_Hour], after: list[_Hour], latest: list[_Hour]) -> Row | None:
    """None if the two stretches, set against each other, do not bear the change out."""
    reference = Reference(_pooled(before))
    change, detail = reference.whole_and_detail(_pooled(after))
    if not change:
        return None
    region, size = changed_region(detail), abs(math.log(change.ratio))
    if size - change.unexplained < _LEAST_CHANGE / 2 and not (
        region
        and abs(region[2] - region[1]) / detail.base_ms - detail.unexplained
        >= _LEAST_REGION_SHARE / 2
    ):
        return None
    old, new = before[-1].launch, after[0].launch
    restarted = bool(old and new and old.run != new.run)
    differing = differences(facts_of(old), facts_of(new)) if old and new and restarted else []
    slower = region[2] > region[1] if region and size < _LEAST_CHANGE else change.ratio > 1
    causes = []
    if slower:
        usual, captured = [_day_of(before[::-1])], _captured_between(before[-1], after[0])
        causes = find_causes(_day_of(after), usual, change, detail, [], captured)
    now = change if after is latest else reference.whole_and_detail(_pooled(latest))[0]
    return {
        "began": iso_time(after[0].period.first_us),
        "began_unix_us": after[0].period.first_us,
        "slower": slower,
        "lasts": after is latest
        or bool(now and math.log(now.ratio) / math.log(change.ratio) > 0.5),
        "change_percent": percent_change(change.ratio),
        "region": region and region[0],
        "region_change_percent": region and percent_change(region[2] / region[1]),
        "region_base_ms": region and round(region[1], 6),
        "region_new_ms": region and round(region[2], 6),
        "restarted": restarted,
        "differences": that_may_matter(differing),
        "causes": [asdict(cause) for cause in causes if cause.kind != "region"],
    }


def _finding(change: Row) -> Finding:
    when = date_and_time(change["began_unix_us"])
    word = "slower" if change["change_percent"] > 0 else "faster"
    text = (
        f"{'Since' if change['lasts'] else 'For a while from'} about {when}, like-shaped forwards "
        f"{'are' if change['lasts'] else 'were'} {abs(change['change_percent']):.1f}% {word}."
    )
    if change["region"]:
        text += (
            f" The change is in {region_name(change['region'])}: "
            f"{change['region_change_percent']:+.1f}%, from "
            f"{milliseconds(change['region_base_ms'])} to "
            f"{milliseconds(change['region_new_ms'])} ms a forward."
        )
    evidence = [cause["text"] for cause in change["causes"]]
    advice = [cause["advice"] for cause in change["causes"][:1]]
    if change["differences"]:
        evidence.append(f"A restart then changed {describe_differences(change['differences'])}.")
        advice.append("Undo what that restart changed, one thing at a time.")
    elif change["restarted"]:
        evidence.append("It was restarted then, and no saved version, flag or GPU differs.")
    if not (change["slower"] and change["lasts"]):
        return Finding("trend", " ".join([text, *evidence]), problem=False)
    moment = change["began"][:16]
    advice.append(
        f"`vllm-probe compare PATH --base-until {moment} --since {moment}` has the figures."
    )
    return Finding("trend", text, evidence=evidence, advice=" ".join(advice))


def _like_shaped(hours: list[_Hour]) -> float | None:
    change = Change.of(hour.whole for hour in hours)
    return change.ratio if change.new_forwards >= _MIN_FORWARDS else None


def _period(hours: list[_Hour], length_us: int, first_ratio: float | None) -> Row:
    totals = Totals([rollup for hour in hours for rollup in hour.totals.rollups])
    ratio, latency, has_steps = _like_shaped(hours), totals.latency(), totals.steps.steps
    return {
        "start": iso_time(hours[0].period.first_us // length_us * length_us),
        "output_tokens": totals.output_tokens if has_steps else None,
        "inter_token": latency["inter_token"],
        "first_token": latency["first_token"],
        "preemptions": totals.steps.preemptions if has_steps else None,
        "like_shaped_percent": ratio and first_ratio and percent_change(ratio, first_ratio),
    }


def _table(data: Row) -> Table:
    daily = data["period_s"] == DAY_S
    cut = f", the last {_MAX_ROWS_SHOWN}" * (len(data["periods"]) > _MAX_ROWS_SHOWN)
    return Table(
        f"Trend by {'day' if daily else 'hour'} (UTC{cut})",
        (
            "day" if daily else "hour",
            "output tokens",
            "token gap p50 ms",
            "p99 ms",
            "first token p99 ms",
            "like-shaped",
        ),
        [
            (
                row["start"][:10] if daily else row["start"][11:16],
                whole(row["output_tokens"]),
                *(milliseconds((row["inter_token"] or {}).get(q)) for q in ("p50_ms", "p99_ms")),
                milliseconds((row["first_token"] or {}).get("p99_ms")),
                signed_percent(row["like_shaped_percent"]),
            )
            for row in data["periods"][-_MAX_ROWS_SHOWN:]
        ],
    )
