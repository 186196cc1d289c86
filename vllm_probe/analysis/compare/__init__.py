"""Why inter-token latency changed between two runs or periods, and whether anything got slower."""

from dataclasses import replace

from vllm_probe.analysis.compare import from_rollups
from vllm_probe.analysis.compare.intervals import intervals
from vllm_probe.analysis.compare.latency import is_busier, measure_side, slowed_alike
from vllm_probe.analysis.compare.matching import match_shapes
from vllm_probe.analysis.compare.regressions import regressions
from vllm_probe.analysis.compare.statistics import changes
from vllm_probe.analysis.history.summary import load_part
from vllm_probe.analysis.history.totals import Totals
from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.differences import Facts, all_values, differences, gpu_uuids
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.failures import find_failures
from vllm_probe.analysis.read.history import History, Part, as_selection
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.selection import ALL_TIME, Period, Selection
from vllm_probe.analysis.summary.scope import describe, measure_scope

DEFAULT_THRESHOLD_PERCENT = 5.0


def select_sides(base: str, new: str, before: Selection, after: Selection) -> tuple[Part, Part]:
    """Within one PATH, a period that lacks its inner end reaches to the other period."""
    earlier = History([base])
    if new == base and earlier.inputs.files and (before.has_times or after.has_times):
        before = before if before.has_times else replace(before, until=after.since)
        after = after if after.has_times else replace(after, since=before.until)
    later = earlier if new == base else History([new])
    notes: tuple[list[str], list[str]] = [], []
    first = _period(earlier, before, "--base-", notes[0])
    second = _period(later, after, "--", notes[1])
    if new == base and before.until is None and first.first_us < second.first_us:
        first = first._replace(last_us=second.first_us)
    if new == base and after.since is None and first.last_us < second.last_us:
        second = second._replace(first_us=first.last_us)
    return _select(earlier, first, before, notes[0]), _select(later, second, after, notes[1])


def _period(history: History, selection: Selection, prefix: str, notes: list[str]) -> Period:
    """`prefix` is how this side's options begin."""
    try:
        period = history.period(selection, notes)
    except InputError as error:
        raise InputError(str(error).replace("--", prefix)) from None
    if period != ALL_TIME and (held := history.held()) and not period.overlaps(*held):
        given = str(selection.describe()).replace("--", prefix)
        raise InputError(f"No record matches {given}. The input runs {held.describe()} (UTC).")
    return period


def _select(history: History, period: Period, given: Selection, notes: list[str]) -> Part:
    """Times are made absolute, so that both sides count back from the same last record.

    A log's period is not known until it is read, so its times stay as they were given.
    """
    part = history.select(given if period == ALL_TIME else as_selection(period))
    part.inputs = replace(part.inputs, notes=part.inputs.notes + notes)
    return part


def compare(
    database: Database,
    base: Part,
    new: Part,
    threshold_percent: float,
    progress: Progress | None = None,
) -> Row:
    if any(part.reason or part.has_many_raw_records for part in (base, new)):
        from_rollups.check_apart(base, new)
        totals = Totals(base.rollups, losses=base.losses), Totals(new.rollups, losses=new.losses)
        before, after = map(from_rollups.measure_side, (base, new), totals)
        measured, matched_share = from_rollups.measure_changes(*totals)
        interval = None
        failures = [find_failures(_launches_alone(part), part.period) for part in (base, new)]
        notes = ["Rollups give like-shaped means. Tails are judged only between raw records."]
    else:
        recordings = [
            load_part(database, part, progress, schema=side)
            for side, part in (("base", base), ("new", new))
        ]
        matched_share, notes = match_shapes(database)
        measured = changes(database)
        before, after = (
            measure_side(each) | describe(measure_scope(each)).as_json() for each in recordings
        )
        interval = intervals(database, notes)
        failures = [[f for f in each.failures if not f.restarted] for each in recordings]
    if not measured:
        notes.append(
            "Too few forwards have a like-shaped one in the other input, so the gate cannot "
            "judge, and any same-shape time above rests on very few. Send both servers similar "
            "traffic, with the same BI100_PROFILE_DETAIL_EVERY, or record for longer."
        )
    elif (matched_share or 0) < 0.5:
        notes.append(
            "Most of the new steps have no like-shaped base step, and a regression in those "
            "cannot be seen."
        )
    busy_host = is_busier(after, before)
    # On a busy host every region takes longer, and none of them is the cause.
    slower = [] if busy_host else regressions(measured, threshold_percent)
    if is_busier(before, after):
        notes.append("The base run's host was busy, which can hide a regression.")
    for side, part, own in zip((before, after), (base, new), failures, strict=True):
        side["failures"] = [failure.as_json() for failure in own]
        side["not_recorded"] = [
            s.text for s in find_blind_spots(part.inputs.folders) if s.no_records
        ]
    facts = _facts(base), _facts(new)
    return {
        "interval": interval,
        "regressions": slower,
        "busy_host": busy_host,
        "slowed_alike": slowed_alike(slower),
        "threshold_percent": threshold_percent,
        "comparable": bool(measured),
        "matched_share": matched_share,
        "changes": measured,
        "differences": differences(*facts) if all(facts) else None,
        "base": before,
        "new": after,
        "notes": notes,
    }


def _launches_alone(part: Part) -> Inputs:
    """A run is not judged by the launches that came before it."""
    return replace(part.inputs, directories=[])


def _facts(part: Part) -> Facts:
    """Empty without a launch.json."""
    launches = [each.launch for each in part.launches if each.launch]
    return all_values(launches) | gpu_uuids(part.launches[-1].folders) if launches else {}
