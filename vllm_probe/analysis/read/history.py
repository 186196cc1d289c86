"""Which launches hold a period, and whether raw records or rollups should answer for it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from vllm_probe.analysis.read.archive_names import with_archive_names
from vllm_probe.analysis.read.losses import Lost, find_losses
from vllm_probe.analysis.read.paths import Inputs, launches, read_launch, resolve
from vllm_probe.analysis.read.rollups import (
    Saved,
    completed,
    raw_positions,
    read_saved_rollups,
    rollups_of_log,
)
from vllm_probe.analysis.read.selection import ALL_TIME, Period, Selection
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.formats import layout
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.rollup import DAY_S, HOUR_S, MINUTE_S, Rollup
from vllm_probe.rollups.merging import counted_once
from vllm_probe.wording import iso_time

# More raw records than this take over ten seconds to read, so rollups answer where there are any.
MAX_RAW_RECORDS = 1_000_000
# About what a record takes, plain and gzipped.
_RECORD_BYTES = (700, 90)
_PERIOD_NAMES = {MINUTE_S: "minutes", HOUR_S: "hours", DAY_S: "days"}
_REASONS = {
    "pruned": "some of the raw records have been pruned",
    "long": f"there are over {MAX_RAW_RECORDS:,} raw records",
    "other": "the other input needs them",
}


def extent(rollups: Iterable[Rollup]) -> Period | None:
    """The wall-clock period of the forwards in some rollups."""
    periods = [(r.first_us, r.last_us) for r in rollups if r.series == layout.RECORDS]
    return Period(min(periods)[0], max(last for _, last in periods)) if periods else None


def within(rollups: Iterable[Rollup], period: Period) -> list[Rollup]:
    """Those mostly in a period, so that two periods share none; or else those that it touches."""
    touched = [r for r in rollups if period.overlaps(r.first_us, r.last_us)]
    mostly = [r for r in touched if period.overlaps(*[(r.first_us + r.last_us) // 2] * 2)]
    # Ranks must agree on a period, although their first and last forwards differ by a little.
    periods = {_period_of(r) for r in mostly if r.series == layout.RECORDS}
    if not periods:
        return touched
    taken = set(map(id, mostly))
    return [r for r in touched if id(r) in taken or _period_of(r) in periods]


def _period_of(rollup: Rollup) -> tuple[str, int, int]:
    return rollup.source.run, rollup.period_s, rollup.first_us // (rollup.period_s * 10**6)


def model_and_layout(launch: Launch | None) -> tuple[object, ...]:
    """Launches that differ in this do unlike work, and are never pooled."""
    names = ("model", "tensor_parallel_size", "pipeline_parallel_size")
    return tuple(str(launch.flags.get(name)) if launch else None for name in names)


class SavedLaunch:
    """One launch, with a folder for each of its nodes. Its files are read when first needed."""

    def __init__(self, folders: list[Path]) -> None:
        self.folders = folders
        self.notes: list[str] = []
        self._completed: list[Rollup] | None = None

    @cached_property
    def launch(self) -> Launch | None:
        return next(filter(None, map(read_launch, self.folders)), None)

    @cached_property
    def _saved(self) -> dict[Path, Saved]:
        return {folder: read_saved_rollups(folder, self.notes) for folder in self.folders}

    @cached_property
    def saved(self) -> list[Rollup]:
        """The rollups in its files. They may lack its last minute."""
        return [r for saved in self._saved.values() for own in saved.values() for r in own]

    @cached_property
    def held(self) -> Period | None:
        if extent(self.saved):
            return extent(self.rollups())
        return Spans(Inputs(self.folders)).held(layout.RECORDS)

    def overlaps(self, period: Period) -> bool:
        """Most launches of a directory can be ruled out without reading their raw records."""
        saved = extent(self.saved)
        if saved and period.last_us < saved.first_us and not self.notes:
            return False
        return bool(self.held and period.overlaps(*self.held))

    def rollups(self, period: Period = ALL_TIME) -> list[Rollup]:
        """All its rollups, or at least those of a period."""
        if self._completed is not None:
            return self._completed
        inputs = Inputs(self.folders)
        if not self.saved and period != ALL_TIME:
            inputs = Spans(inputs).keeping(lambda span: span.overlaps(period))
        rollups = [
            rollup
            for folder, saved in self._saved.items()
            for rollup in completed(inputs, folder, saved)
        ]
        if not inputs.left_out:
            self._completed = rollups
        return rollups

    def is_pruned(self, period: Period) -> bool:
        """Whether a saved rollup of this period counts rows that no raw file has."""
        for folder, saved in self._saved.items():
            positions = raw_positions(Inputs(self.folders), folder) if saved else {}
            for (process, series), rollups in saved.items():
                first, last = positions.get((process, series), (0, -1))
                if series in (layout.RECORDS, layout.SCHEDULER) and any(
                    period.overlaps(r.first_us, r.last_us)
                    and not first <= r.after + 1 <= r.last <= last
                    for r in rollups
                ):
                    return True
        return False

    def saved_forwards(self, period: Period) -> float:
        """About how many forwards its saved rollups count in a period."""
        return sum(
            (r.last - r.after)
            * (1 + min(r.last_us, period.last_us) - max(r.first_us, period.first_us))
            / (1 + r.last_us - r.first_us)
            for r in self.saved
            if r.series == layout.RECORDS and period.overlaps(r.first_us, r.last_us)
        )


class Coarseness(Struct):
    """Why an answer comes from rollups, and what that does to it."""

    reason: str
    longest_period_s: int
    text: str


@dataclass
class Part:
    """The launches and logs that hold what a command was asked about."""

    inputs: Inputs
    # The PATHs as they were given, if they stand for just these launches.
    paths: Sequence[str] | None
    launches: list[SavedLaunch]
    selection: Selection
    period: Period

    @cached_property
    def reason(self) -> str | None:
        """Why raw records cannot answer, or None if they can."""
        if any(launch.is_pruned(self.period) for launch in self.launches):
            return "pruned"
        forwards = sum(launch.saved_forwards(self.period) for launch in self.launches)
        return "long" if forwards > MAX_RAW_RECORDS else None

    @cached_property
    def has_many_raw_records(self) -> bool:
        """By the size of the files, for launches that have no rollups to count them."""
        folders = [f for launch in self.launches if not launch.saved for f in launch.folders]
        inputs = Inputs(folders)
        if self.period != ALL_TIME:
            inputs = Spans(inputs).keeping(lambda span: span.overlaps(self.period))
        records = 0.0
        for path in inputs.series(layout.RECORDS):
            with suppress(OSError):
                records += path.stat().st_size / _RECORD_BYTES[path.suffix == ".gz"]
        return records > MAX_RAW_RECORDS

    @cached_property
    def rollups(self) -> list[Rollup]:
        found = [rollup for launch in self.launches for rollup in launch.rollups(self.period)]
        # A log repeats some of its folder's records.
        runs = {rollup.source.run for rollup in found}
        for path in self.inputs.files:
            found += [
                r for r in rollups_of_log(path, self.inputs.notes) if r.source.run not in runs
            ]
        return within(counted_once(found), self.period)

    @cached_property
    def losses(self) -> list[Lost]:
        """For an answer from rollups."""
        return find_losses(
            self.inputs.folders, self.period, [] if self.inputs.files else self.rollups
        )

    @property
    def notes(self) -> list[str]:
        own = [note for each in self.launches for note in each.notes]
        return self.inputs.chosen + self.inputs.notes + own

    def coarseness(self) -> Coarseness:
        reason = self.reason or ("long" if self.has_many_raw_records else "other")
        held = extent(self.rollups)
        assert held is not None
        text = (
            f"These figures come from rollups, as {_REASONS[reason]}. Counts are exact, quantiles "
            "are within 2%, and causes are estimates."
        )
        edges = [
            rollup.period_s
            for launch in self.launches
            for rollup in launch.rollups(self.period)
            if any(rollup.first_us < edge_us < rollup.last_us for edge_us in self.period)
        ]
        if edges:
            unit = _PERIOD_NAMES.get(max(edges), "periods")
            text += f" Rollups hold whole {unit} there, so the period runs {held.describe()}."
        return Coarseness(reason, max(rollup.period_s for rollup in self.rollups), text)


class History:
    """Every launch that some PATHs hold. A directory of launches usually stands for its newest."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self.inputs = resolve(paths)
        # Each server's launches, oldest first.
        self.servers: list[list[SavedLaunch]] = []
        named = list(self.inputs.folders)
        for directory in self.inputs.directories:
            self.servers.append([SavedLaunch(folders) for folders in launches(directory)])
            named = [folder for folder in named if folder.parent != directory]
        self.servers += [[SavedLaunch([folder])] for folder in named]

    def period(
        self, selection: Selection, notes: list[str], logged: Period | None = None
    ) -> Period:
        """A duration counts back from the last record of all. `logged` is that of any logs."""
        selection.check()
        if not selection.has_times or not (held := self.held(logged)):
            return ALL_TIME
        return selection.window(held, held.last_us, notes).period

    def held(self, logged: Period | None = None) -> Period | None:
        """From each server's first launch that has records, to its last."""
        ends = (
            next(filter(None, (each.held for each in order)), None)
            for server in self.servers
            for order in (server, server[::-1])
        )
        periods = list(filter(None, (*ends, logged)))
        if not periods:
            return None
        return Period(min(periods).first_us, max(period.last_us for period in periods))

    def select(self, selection: Selection) -> Part:
        """With a period, each server's launches in it; otherwise those that `resolve` chose."""
        period, chosen, notes = self.period(selection, []), [], []
        for server in self.servers:
            inside = [e for e in server if e.overlaps(period)] if period != ALL_TIME else []
            present = [each for each in server if each.folders[0] in self.inputs.folders]
            inside = inside if len(server) > 1 and inside else present
            like = like_the_newest(inside)
            alike = [each for each in inside if each in like or each in present]
            chosen += alike
            if alike != present:
                notes.append(_describe_choice(alike, len(inside), server))
        if not notes:
            return Part(self.inputs, self._paths, chosen, selection, period)
        folders = [folder for each in chosen for folder in each.folders]
        inputs = replace(self.inputs, folders=folders, chosen=notes, notes=[*self.inputs.notes])
        return Part(inputs, None, chosen, selection, period)


def like_the_newest(launches: list[SavedLaunch]) -> list[SavedLaunch]:
    newest = model_and_layout(launches[-1].launch)
    return [each for each in launches if model_and_layout(each.launch) == newest]


def _describe_choice(chosen: list[SavedLaunch], inside: int, server: list[SavedLaunch]) -> str:
    names = [each.folders[0].name for each in chosen]
    which = names[0] if len(names) == 1 else f"{len(names)} launches, {names[0]} to {names[-1]}"
    where = with_archive_names(str(server[0].folders[0].parent))
    text = f"Read {which}, of the {len(server)} in {where}."
    if inside > len(chosen):
        text += f" Left out, for another model or parallel layout: {inside - len(chosen)}."
    return text


def as_selection(period: Period) -> Selection:
    """A period as --since and --until would give it."""
    ends = (
        None if us == open_us else iso_time(us)
        for us, open_us in zip(period, ALL_TIME, strict=True)
    )
    return Selection(None, None, *ends)
