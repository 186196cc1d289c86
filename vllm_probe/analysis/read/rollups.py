"""A launch's rollups: those that it saved, and new ones of the raw rows that they do not count.

Those rows are its last minute, and the periods of damaged rollups. A log, or a folder of the first
release, has only such rows.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import Inputs, newer_format, read_launch
from vllm_probe.analysis.read.records import RecordFinder
from vllm_probe.analysis.read.unsaved_steps import Files, settle
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.reading import UnreadableError, parse_saved
from vllm_probe.formats.record import SCHEMA, Metadata, Record, Region
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.rollup import DAMAGED, NEWER, Rollup, Source, decode_lines
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.slo import Slo
from vllm_probe.formats.stall import Stall
from vllm_probe.rollups.forwards import Forward, ForwardRoller, with_facts
from vllm_probe.rollups.merging import counted_once
from vllm_probe.rollups.roller import Roller
from vllm_probe.rollups.samples import DeliveryRoller, GpuRoller, HostRoller
from vllm_probe.rollups.steps import StepRoller

# A process's saved rollups, by the `<host>-<pid>` of its files' names and the series.
Saved = dict[tuple[str, str], list[Rollup]]

_ROLLERS: dict[str, type[Roller[Any]]] = {
    kind.series: kind for kind in (ForwardRoller, StepRoller, HostRoller, GpuRoller, DeliveryRoller)
}
# Their positions count up by one.
_NUMBERED = (layout.RECORDS, layout.SCHEDULER)
_FILE_NUMBER = re.compile(r"\.(\d{6,9})\b[^.]*\.jsonl")
_PROCESS = re.compile(r"[\w-]*-\d+")
_MAX_TIME_US, _MAX_MS = 10**17, 1e12
_ATTEMPTS = 3
_LINES_AT_ONCE = 1024


class _Automatic(Record, forbid_unknown_fields=False, gc=False):
    metadata: Metadata  # type: ignore[assignment]


_AUTOMATIC, _ANY_RECORD = msgspec.json.Decoder(_Automatic), msgspec.json.Decoder(Record)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    layout.SCHEDULER: msgspec.json.Decoder(SchedulerStep),
    layout.HOST: msgspec.json.Decoder(HostSample),
    layout.REQUESTS: msgspec.json.Decoder(RequestRow),
    layout.DELIVERIES: msgspec.json.Decoder(Delivery),
}


def read_saved_rollups(folder: Path, notes: list[str]) -> Saved:
    found, lost = _read_files(folder)
    if lost.count(DAMAGED):
        notes.append(
            f"Torn or damaged rollups in {folder.name}, skipped: {lost.count(DAMAGED):,}. Raw "
            "records stand in for them where those are still held."
        )
    if NEWER in lost:
        notes.append(newer_format(f"rollups in {folder.name}"))
    return {key: counted_once(rollups) for key, rollups in found.items()}


def _read_files(folder: Path) -> tuple[Saved, list[str]]:
    for _ in range(_ATTEMPTS):
        found: Saved = defaultdict(list)
        lost: list[str] = []
        try:
            for path in layout.series_files(folder, layout.ROLLUPS):
                for block in read_blocks(path, Damage()):
                    for line in decode_lines(block):
                        if isinstance(line, Rollup):
                            found[_process(path), line.series].append(line)
                        else:
                            lost.append(line)
        except InputError:
            # Since the listing, a running server may have merged that file into a new one.
            if path.exists():
                raise
        else:
            return found, lost
    raise InputError(f"The rollups in {folder} keep changing while they are read. Try again.")


def completed(inputs: Inputs, folder: Path, saved: Saved) -> list[Rollup]:
    """The saved rollups, and those of the raw rows that they leave out."""
    rollups = [rollup for own in saved.values() for rollup in own]
    raw, slo = raw_files(inputs, folder), Flags.of_launch(read_launch(folder)).targets
    for process, series in sorted(key for key in raw.keys() | saved.keys() if key[1] in _ROLLERS):
        own = saved.get((process, series), [])
        edges = [-1, *(edge for rollup in own for edge in (rollup.after, rollup.last)), math.inf]
        for number, (after, last) in enumerate(zip(edges[::2], edges[1::2], strict=True)):
            if after == last:
                continue
            rollups += _roll_files(series, process, raw, int(after), last, own[:number][-1:], slo)
    return rollups


def raw_positions(inputs: Inputs, folder: Path) -> dict[tuple[str, str], tuple[int, int]]:
    """The first and last position of the unbroken run of raw rows that each process ends with."""
    positions = {}
    for (process, series), files in raw_files(inputs, folder).items():
        if series in _NUMBERED:
            numbers = [int(m[1]) for path in files if (m := _FILE_NUMBER.search(path.name))]
            start = max(
                (n for n in range(1, len(numbers)) if numbers[n] > numbers[n - 1] + 1), default=0
            )
            firsts = (_first_position(series, path) for path in files[start:])
            lasts = (_last_position(series, path) for path in reversed(files))
            first, last = (
                next((n for n in each if n is not None), None) for each in (firsts, lasts)
            )
            if first is not None and last is not None:
                positions[process, series] = first, last
    return positions


def _process(path: Path) -> str:
    """A copy's name, such as `records-node-7 (1).jsonl`, gives the same."""
    name = path.name.partition(".")[0].partition("-")[2]
    return match[0] if (match := _PROCESS.match(name)) else name


def raw_files(inputs: Inputs, folder: Path) -> Files:
    own = Inputs([folder], left_out=inputs.left_out)
    return {
        (process, series): list(paths)
        for series in (*_ROLLERS, layout.REQUESTS, layout.STALLS)
        for process, paths in groupby(sorted(own.series(series), key=_written), _process)
    }


def _written(path: Path) -> tuple[str, float]:
    """Sorts files by process, and then in the order written."""
    number = _FILE_NUMBER.search(path.name)
    return _process(path), int(number[1]) if number else math.inf


def _roll_files(
    series: str,
    process: str,
    raw: Files,
    after: int,
    last: float,
    before: list[Rollup],
    slo: Slo | None,
) -> list[Rollup]:
    """Roll up the rows above `after`, up to `last`. `before` has the rollup that ends there."""
    needed: list[Path] = []
    for path in reversed(raw.get((process, series), [])):
        first = _first_position(series, path) if after >= 0 or last < math.inf else 0
        if first is not None and first <= last:
            needed.append(path)
            if after >= 0 and first <= after + 1:
                break
    digits = process.rpartition("-")[2]
    rolling = _Rolling(series, int(digits) if digits.isdecimal() else 0, after, last)
    if before:
        rolling.source, rolling.time_us = before[0].source, before[0].last_us
    rows: list[Any] = []
    for path in reversed(needed):
        for block in read_saved_blocks(path, Damage()):
            # Most of the first file is counted already.
            position = _position(series, block[block.rfind(b"\n", 0, -1) + 1 :])
            if position is None or position > after:
                rows += rolling.rows(block.splitlines())
            if series != layout.SCHEDULER:
                rolling.add(rows)
                rows = []
    # A folder may hold a copy of a file.
    if rows := sorted({row.step: row for row in rows}.values(), key=attrgetter("step")):
        rolling.add(settle(rows, raw, parse_row, slo))
    return rolling.finish()


class _Rolling:
    """Rolls up the lines of one series, which may be from several processes."""

    def __init__(self, series: str, pid: int = 0, after: int = -1, last: float = math.inf) -> None:
        # A hand-flushed record does not say whose it is or when. It takes these.
        self.source: Source | None = None
        self.time_us = 0
        self._series, self._pid, self._after, self._last = series, pid, after, last
        self._kind = _ROLLERS[series]
        self._reached = after
        self._rollers: dict[object, Roller[Any]] = {}
        self._made: list[Rollup] = []

    def add(self, given: Iterable[Any]) -> None:
        position, after, last = self._kind.position, self._after, self._last
        rows = defaultdict(list)
        for row in given:
            owner = self._owner(row)
            # A folder may hold a copy of a file. A log's rows have no such order.
            if max(after, self._reached if self._pid else after) < position(row) <= last:
                rows[owner].append(row)
                self._reached = position(row)
        for owner, own in rows.items():
            if owner not in self._rollers:
                # Pruning may have taken the rows just above `after`.
                start = position(own[0]) - 1 if self._series in _NUMBERED or after < 0 else after
                self._rollers[owner] = self._kind(self._made.append, self._pid, start)
            self._rollers[owner].add(own)

    def finish(self) -> list[Rollup]:
        for roller in self._rollers.values():
            roller.flush()
        return self._made

    def _owner(self, row: Any) -> object:
        if self._series == layout.RECORDS:
            return row[0].run, row[0].host, row[0].pid, row[1].tp_rank
        return None

    def rows(self, lines: list[bytes]) -> Iterator[Any]:
        for line in lines:
            row = parse_row(self._series, line)
            if isinstance(row, Record):
                row = self._forward(row)
            # The monitor saves another process's suspension in its own file.
            elif isinstance(row, HostSample) and row.pid != self._pid:
                continue
            facts = row[0] if isinstance(row, tuple) else row
            if row is not None and 0 <= facts.time_unix_us < _MAX_TIME_US:
                yield row

    def _forward(self, record: Record) -> Forward | None:
        if record.schema != SCHEMA or not _are_valid(record.regions):
            return None
        if isinstance(record, _Automatic):
            facts = record.metadata
            self.time_us = facts.time_unix_us
            return facts, record
        return with_facts(record, self.source, self.time_us) if self.source else None


def _are_valid(regions: dict[str, Region]) -> bool:
    for region in regions.values():
        if region.total_ms > _MAX_MS or (region.self_ms or 0) > _MAX_MS:
            return False
    return bool(regions)


def parse_row(series: str, line: bytes) -> Any:
    """None for a line that is torn or invalid."""
    try:
        if series == layout.RECORDS:
            try:
                return _AUTOMATIC.decode(line)
            except msgspec.ValidationError:
                return _ANY_RECORD.decode(line)
        if series in (layout.GPU, layout.STALLS):
            return parse_saved(GpuSample if series == layout.GPU else Stall, line)
        return _DECODERS[series].decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError, UnreadableError):
        return None


def _position(series: str, line: bytes) -> int | None:
    row = parse_row(series, line)
    if isinstance(row, Record):
        return row.forward_index
    if isinstance(row, SchedulerStep):
        return row.step
    return None if row is None else _ROLLERS[series].position(row)


def _first_position(series: str, path: Path) -> int | None:
    lines = (line for block in read_saved_blocks(path, Damage()) for line in BytesIO(block))
    return next((n for line in lines if (n := _position(series, line)) is not None), None)


def _last_position(series: str, path: Path) -> int | None:
    blocks = deque(read_saved_blocks(path, Damage()), maxlen=2)
    lines = reversed(b"".join(blocks).splitlines())
    return next((n for line in lines if (n := _position(series, line)) is not None), None)


def rollups_of_log(path: Path, notes: list[str]) -> list[Rollup]:
    """Those of a log's automatic records, or of a file of records."""
    rolling, lines = _Rolling(layout.RECORDS), list[bytes]()

    def add(found: bytes, _writer: int) -> None:
        lines.extend(found.splitlines())
        if len(lines) >= _LINES_AT_ONCE:
            rolling.add(rolling.rows(lines))
            lines.clear()

    finder = RecordFinder(add)
    finder.read(path, 0, None, lambda _: None)
    rolling.add(rolling.rows(lines))
    notes += finder.damage.notes()
    return rolling.finish()
