"""Why inter-token latency changed between two runs or periods, and whether anything got slower."""

from dataclasses import dataclass, replace

import msgspec

from vllm_probe.analysis.compare.changes import Measured, Sums, measure_changes
from vllm_probe.analysis.compare.felt import Felt, felt_changes
from vllm_probe.analysis.compare.intervals import Intervals, measure_intervals
from vllm_probe.analysis.compare.prediction import Checked, check_prediction
from vllm_probe.analysis.compare.records import SIDES, find_steps, sum_records
from vllm_probe.analysis.compare.regressions import regressions, slowed_alike
from vllm_probe.analysis.compare.sides import Side
from vllm_probe.analysis.history.baseline import WITHOUT_SUMS
from vllm_probe.analysis.history.summary import load_part
from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.differences import (
    Difference,
    Facts,
    all_values,
    differences,
    gpu_uuids,
)
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import History, Part, as_selection
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.selection import ALL_TIME, Period, Selection
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.formats import layout
from vllm_probe.formats.slo import Slo

DEFAULT_THRESHOLD_PERCENT = 5.0


@dataclass(frozen=True)
class Comparison:
    """Its fields are the keys of `compare --json`."""

    interval: Intervals | None
    regressions: list[Measured]
    busy_host: bool
    slowed_alike: bool
    threshold_percent: float
    comparable: bool
    matched_share: float | None
    changes: list[Measured]
    differences: list[Difference] | None
    prediction: Checked | None
    felt: list[Felt]
    base: Side
    new: Side
    notes: list[str]

    def as_json(self) -> Row:
        sides = {"base": self.base.as_json(), "new": self.new.as_json()}
        return {**msgspec.to_builtins(self), **sides}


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
    slo: Slo | None = None,
) -> Comparison:
    """Both sides are judged by `slo`, or else by the new run's targets, or else by the base's."""
    parts, slo = (base, new), slo_of(new.inputs, slo) or slo_of(base.inputs, None)
    if any(part.reason or part.has_many_raw_records for part in parts):
        _check_apart(base, new)
        before, after = (Side.of_rollups(part, slo) for part in parts)
        sums, interval = [Sums.of_rollups(part.rollups) for part in parts], None
        notes = [
            "From rollups, tails are judged only for the whole forward, and only where listed."
        ]
    else:
        recordings = [
            load_part(database, part, progress, schema=side)
            for side, part in zip(SIDES, parts, strict=True)
        ]
        for recording in recordings:
            recording.slo = slo
        before, after = map(Side.of_records, parts, recordings)
        after = after.with_tested_advice(new, recordings[1])
        notes = find_steps(database)
        sums = [sum_records(database, side) for side in SIDES]
        interval = measure_intervals(database, sums, notes)
    measured, matched_share = measure_changes(*sums)
    if not measured:
        notes.append(
            "Too few batches are of a size that the other input has, so the gate cannot judge. "
            "Send both servers similar traffic, with the same BI100_PROFILE_DETAIL_EVERY, or "
            "record for longer."
        )
    elif (matched_share or 0) < 0.5:
        notes.append(
            "Most of the new batches are unlike any of the base's, and a regression in those "
            "cannot be seen."
        )
    if not all(each.groups.have_sums for each in sums):
        notes.append(WITHOUT_SUMS)
    if before.is_busier_than(after):
        notes.append("The base run's host was busy, which can hide a regression.")
    busy_host = after.is_busier_than(before)
    # On a busy host every region takes longer, and none of them is the cause.
    slower = [] if busy_host else regressions(measured, threshold_percent)
    facts = _facts(base), _facts(new)
    return Comparison(
        interval,
        slower,
        busy_host,
        slowed_alike(slower),
        threshold_percent,
        bool(measured),
        matched_share,
        measured,
        differences(*facts) if all(facts) else None,
        check_prediction(base, new),
        felt_changes(before.latency, after.latency),
        before.with_targets(),
        after.with_targets(),
        notes,
    )


def _check_apart(base: Part, new: Part) -> None:
    """Two periods of one launch that lie in the same rollup would be compared with themselves."""
    shared = set(map(id, base.rollups)) & set(map(id, new.rollups))
    if not base.period.overlaps(new.period.first_us + 1, new.period.last_us - 1) and any(
        id(rollup) in shared and rollup.series == layout.RECORDS for rollup in new.rollups
    ):
        raise InputError(
            "Both periods lie in one rollup, and their raw records are gone. Give periods that are "
            "further apart: rollups hold whole minutes, and after some hours whole hours."
        )


def _facts(part: Part) -> Facts:
    """Empty without a launch.json."""
    launches = [each.launch for each in part.launches if each.launch]
    return all_values(launches) | gpu_uuids(part.launches[-1].folders) if launches else {}
