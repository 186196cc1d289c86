"""The periods for which a launch's data is missing, from the probe's own counts of its drops."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.selection import ALL_TIME, LAST_US, Period
from vllm_probe.formats import layout
from vllm_probe.formats.loss import JOIN_US, Loss, Losses
from vllm_probe.formats.reading import read_matching, read_or_none
from vllm_probe.formats.rollup import Rollup
from vllm_probe.formats.state import State
from vllm_probe.wording import iso_time

_MOST_DESCRIBED = 3
_NO_PERIOD, _NOT_KEPT = "unknown", "not_kept"
_FULL_AT_START, _UNREADABLE = "full_at_start", "unreadable"
_REASONS = {
    "disk_full": "the volume was full",
    "disk_error": "the directory could not be written",
    "disk_slow": "the directory did not answer",
    "deleted": "its files were deleted while they were being written",
    "overload": "the probe could not keep up, or had a fault",
    _NOT_KEPT: "no rollup or raw row of it is left",
}
_ROWS = {
    layout.RECORDS: "records",
    layout.SCHEDULER: "engine steps",
    layout.REQUESTS: "requests",
    layout.STALLS: "stalls",
    layout.HOST: "host samples",
    layout.GPU: "GPU readings",
    layout.DELIVERIES: "late deliveries",
}


@dataclass(frozen=True)
class Lost:
    period: Period
    # By series.
    rows: dict[str, int]
    reason: str

    def describe(self) -> str:
        counts = ", ".join(f"{name}: {n:,}" for s, name in _ROWS.items() if (n := self.rows.get(s)))
        if self.reason == _FULL_AT_START:
            return "Data was lost, because the volume was full from the start."
        if self.reason == _UNREADABLE:
            return "Data may have been lost: a lost-*.json file, which would say, cannot be read."
        if self.reason == _NO_PERIOD:
            return f"Data was lost at some time {self.period.describe()} ({counts})."
        seconds = (self.period.last_us - self.period.first_us) / 1e6
        because = _REASONS.get(self.reason, "of a fault")
        when = f"for {seconds:,.1f} s, {self.period.describe()}"
        return f"Data was lost {when}, because {because} ({counts})."

    def as_json(self) -> Row:
        start, end = (None, None) if self.period == ALL_TIME else map(iso_time, self.period)
        facts = {"start": start, "end": end, "rows": self.rows, "reason": self.reason}
        return facts | {"text": self.describe()}


def find_losses(
    folders: Sequence[Path], period: Period = ALL_TIME, rollups: Iterable[Rollup] = ()
) -> list[Lost]:
    """Those that overlap a period, in order. `rollups` adds the rows that they skip.

    A file of losses that cannot be read comes first, and covers all time. The rest are apart.
    """
    paths = [path for folder in folders for path in sorted(folder.glob(layout.LOSSES))]
    files = {path: read_or_none(Losses, path) for path in paths}
    # Such a file is empty if the volume never had room for it.
    uncounted = [
        Lost(ALL_TIME, {}, _UNREADABLE if path.stat().st_size else _FULL_AT_START)
        for path, file in files.items()
        if file is None
    ]
    losses = [*_timed(files), *_untimed(folders, files), *_skipped(rollups)]
    joined: list[Lost] = []
    for loss in sorted(losses, key=lambda loss: loss.first_us):
        own = Lost(Period(loss.first_us, loss.last_us), {loss.series: loss.rows}, loss.reason)
        is_valid = 0 <= loss.first_us <= loss.last_us < LAST_US and loss.rows > 0
        # A lost rollup is made again from the raw rows, and shows in `_skipped` if those are gone.
        if not (is_valid and loss.series in _ROWS and period.overlaps(*own.period)):
            continue
        if joined and loss.first_us - (last := joined[-1]).period.last_us <= JOIN_US:
            whole = Period(last.period.first_us, max(last.period.last_us, loss.last_us))
            # Rows that a rollup skips are counted already, if their process counted them.
            rows = Counter(last.rows) + Counter(own.rows)
            if _NOT_KEPT in (last.reason, own.reason):
                rows = Counter(last.rows) | Counter(own.rows)
            joined[-1] = Lost(whole, rows, own.reason if last.reason == _NOT_KEPT else last.reason)
        else:
            joined.append(own)
    return uncounted[:1] + joined


def describe_losses(losses: Sequence[Lost]) -> list[str]:
    """The longest few, a sentence each."""
    longest = sorted(losses, key=lambda lost: lost.period.first_us - lost.period.last_us)
    more = len(losses) - _MOST_DESCRIBED
    sentences = [lost.describe() for lost in longest[:_MOST_DESCRIBED]]
    return sentences + [f"Shorter periods were lost too: {more:,}."] * (more > 0)


def kept_seconds(whole: Period, lost: Iterable[Period]) -> float:
    """The time in a period that lies in none of `lost`."""
    kept_us, at_us = 0, whole.first_us
    for first_us, last_us in sorted(lost):
        kept_us += max(0, min(first_us, whole.last_us) - at_us)
        at_us = max(at_us, last_us)
    return (kept_us + max(0, whole.last_us - at_us)) / 1e6


def is_kept_sql(unix_us: str, losses: Iterable[Lost]) -> str:
    """A condition that a column's moment lies in no lost period."""
    inside = [f"{unix_us} BETWEEN {a:d} AND {b:d}" for a, b in (lost.period for lost in losses)]
    return f"NOT list_contains([{', '.join(['false', *inside])}], true)"


def _timed(files: dict[Path, Losses | None]) -> Iterable[Loss]:
    """Each loss once, since a file may lie beside a copy of itself."""
    found = ((path, loss) for path, file in files.items() if file for loss in file.losses)
    return {(path.parent, loss.model_dump_json()): loss for path, loss in found}.values()


def _untimed(folders: Sequence[Path], files: dict[Path, Losses | None]) -> Iterator[Loss]:
    """The drops that a state counts beyond its process's file. Release 0.1 wrote no such file."""
    states = read_matching(State, folders, layout.STATES).items()
    for (folder, pid), state in {(p.parent, s.process.pid): s for p, s in states}.items():
        own = files.get(layout.losses_file(folder, state.process.host, pid), Losses())
        # An unreadable file is reported already. Its count would cover, and hide, timed periods.
        if own is None:
            continue
        for sample in state.metrics:
            if sample.name == "dropped_total" and isinstance(sample.value, float):
                series = "".join(sample.labels)
                timed = sum(loss.rows for loss in own.losses if loss.series == series)
                yield Loss(
                    series=series,
                    rows=int(min(sample.value, 1e15)) - timed,
                    reason=_NO_PERIOD,
                    first_us=state.process.started_unix_us or state.time_unix_us,
                    last_us=state.time_unix_us,
                )


def _skipped(rollups: Iterable[Rollup]) -> list[Loss]:
    """Records and steps are numbered, so a gap between two rollups shows."""
    numbered = (r for r in rollups if r.series in (layout.RECORDS, layout.SCHEDULER))
    in_order = sorted(numbered, key=lambda r: (r.series, r.source, r.after))
    return [
        Loss(
            series=after.series,
            rows=after.after - before.last,
            reason=_NOT_KEPT,
            first_us=min(before.last_us, after.first_us),
            last_us=after.first_us,
        )
        for _, own in groupby(in_order, lambda r: (r.series, r.source))
        for before, after in pairwise(own)
        if after.after > before.last
    ]
