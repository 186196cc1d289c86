"""Saved records as tables: the starting point of summary, compare, report, trace and export.

`every_rank` has a row for each selected forward, `forwards` those of the selected rank, and
`regions` a row for each region of those. `warm` is `forwards` without the cold ones, and
`steps` joins the tensor-parallel ranks of each step. `timeline` is `forwards` with `steady_us`,
the start time from which durations and order must come (see clocks.py).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.blocks import Damage, counting, read_blocks
from vllm_probe.analysis.read.clocks import Clocks, align_clocks
from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.errors import STDIN, InputError, NoRecordsError
from vllm_probe.analysis.read.failures import Failure, find_failures
from vllm_probe.analysis.read.identity import drop_copies_and_name_runs
from vllm_probe.analysis.read.ingest import Ingest
from vllm_probe.analysis.read.losses import Lost, describe_losses, find_losses, kept_seconds
from vllm_probe.analysis.read.paths import Inputs, newer_format, read_launch, resolve
from vllm_probe.analysis.read.records import RecordFinder, torn_lines_if_plain
from vllm_probe.analysis.read.selection import Period, Selection, Window
from vllm_probe.analysis.read.spans import Spans, ends_before
from vllm_probe.formats import layout
from vllm_probe.formats.capture import MAX_SECONDS, CaptureAnswer
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.launch import Launch, Visibility
from vllm_probe.formats.reading import NewerFormatError, UnreadableError, parse_saved, read_matching
from vllm_probe.formats.slo import Slo
from vllm_probe.formats.stall import Stall
from vllm_probe.wording import iso_time

# Told the bytes read so far, and the total if it is known.
Progress = Callable[[int, int | None], None]
Timed = TypeVar("Timed", Stall, GpuSample)

_LENGTH_US = "(1000 * step_ms(coalesce(forward_ms, 0), sample_gap_ms))::BIGINT"
# The probe counts forwards from 0, and older tools from 1.
_FIRST_STEP = 1
_CAPTURE_US = MAX_SECONDS * 1_000_000

# A step takes as long as its slowest rank. `counted` marks one pipeline stage of each engine,
# because every stage reports the same tokens.
_STEPS = """
CREATE TABLE stage_steps AS
SELECT run, dp_rank, pp_rank, step, phase, detail, min(time_unix_us) AS time_unix_us,
    max(tokens) AS tokens, max(decode_tokens) AS decode_tokens, max(requests) AS requests,
    coalesce(max(prefill_tokens), 0) AS prefill_tokens, max(decode_context) AS decode_context,
    max(prefill_attention) AS prefill_attention, min(graph) AS graph,
    max(context_len) AS context_len, max(padded_tokens) AS padded_tokens,
    max(peer_tokens) AS peer_tokens,
    max(forward_ms) AS forward_ms, max(gc_ms) AS gc_ms, bool_and(batch_unread) AS batch_unread
FROM forwards GROUP BY ALL;
CREATE TABLE first_stages AS
SELECT run, dp_rank, min(pp_rank) AS stage FROM stage_steps GROUP BY ALL;
CREATE VIEW steps AS
SELECT s.*, coalesce(pp_rank = stage, true) AS counted
FROM stage_steps s LEFT JOIN first_stages USING (run, dp_rank)
"""


class _Extent(Struct):
    """Of all the records read, selected or not. Timer lines have none of it."""

    first_us: int | None
    last_us: int | None
    phases: list[str] | None
    ranks: list[int] | None
    hand_flushed: bool | None
    coverage: float | None


@dataclass
class Recording:
    database: Database
    inputs: Inputs
    # Those of `inputs.files` that are a server's log.
    logs: list[Path]
    launches: list[Launch]
    skipped: int
    duplicates: int
    # Whether the input has `[BI100_PROFILE] name ms` lines, or says that it is from `sync` mode.
    synchronized: bool
    # Whether it has timer lines or hand-flushed records.
    hand_placed: bool
    # The share of each process's steps, from its first to its last, that the input holds.
    coverage: float | None
    selection: Selection
    window: Window
    # The wall-clock period of all the input's records, selected or not. None if they have no time.
    held: Period | None
    clocks: Clocks
    notes: list[str]
    logged_failures: list[Failure]
    # raw_reader.py keeps its result here.
    reader: object = None
    # The targets that its requests are judged by. Set them before anything reads it.
    slo: Slo | None = None

    @property
    def sampled(self) -> bool:
        return self.coverage is not None and self.coverage < 0.95

    @property
    def flags(self) -> dict[str, Any]:
        """vLLM's settings, where all the launches that were read agree."""
        first, *others = [launch.flags for launch in self.launches] or [{}]
        return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}

    @property
    def visibility(self) -> Visibility | None:
        return next((each.visibility for each in self.launches if each.visibility), None)

    @cached_property
    def losses(self) -> list[Lost]:
        return find_losses(self.inputs.folders, self.window.period)

    @cached_property
    def failures(self) -> list[Failure]:
        return find_failures(self.inputs, self.window.period) or self.logged_failures

    def kept_seconds(self, last_us: int | None, seconds: float | None) -> float | None:
        """The time to divide by for a rate: of the period that ends then, what was not lost."""
        if not (self.losses and last_us and seconds):
            return seconds
        whole = Period(last_us - round(seconds * 1e6), last_us)
        return kept_seconds(whole, (lost.period for lost in self.losses))

    def series(self, name: str, model: type[Timed]) -> Iterator[Timed]:
        """The whole entries of one of the folders' series that overlap the selected period."""
        # A file may have been given together with a copy of it.
        seen: set[int] = set()
        for path in self.inputs.series(name):
            for block in read_blocks(path, Damage()):
                for line in block.split(b"\n")[:-1]:
                    if hash(line) in seen:
                        continue
                    seen.add(hash(line))
                    try:
                        entry = parse_saved(model, line)
                    except NewerFormatError:
                        if (note := newer_format(f"lines of {name}")) not in self.notes:
                            self.notes.append(note)
                        continue
                    except UnreadableError:
                        continue
                    if self.selects(entry):
                        yield entry

    def selects(self, entry: Stall | GpuSample) -> bool:
        seconds = entry.seconds if isinstance(entry, Stall) else 0
        return 0 <= seconds < 1e9 and self.window.overlaps(
            entry.time_unix_us, self.steady_us(entry), round(1e6 * seconds)
        )

    def steady_us(self, entry: Stall | GpuSample) -> int:
        if isinstance(entry, GpuSample):
            return self.clocks.steady_us(entry.time_unix_us, entry.run, entry.host)
        return self.clocks.steady_us(entry.time_unix_us, entry.run, entry.process.host, entry.step)

    @cached_property
    def stalls(self) -> list[Stall]:
        return list(self.series(layout.STALLS, Stall))


def load(
    database: Database,
    paths: Sequence[Path | str] | Inputs,
    selection: Selection | None = None,
    *,
    may_be_empty: bool = False,
    schema: str = "recording",
    verbatim: bool = False,
    progress: Progress | None = None,
    unread_before_us: int = 0,
) -> Recording:
    """Read PATHs into a schema of the database. Raises InputError if no record is selected.

    Records from before `unread_before_us` may be passed over, even as a selected step's context.
    """
    selection = selection or Selection()
    selection.check()
    inputs = paths if isinstance(paths, Inputs) else resolve(paths)
    held = None
    if selection.has_times and not inputs.files:
        spans = Spans(inputs)
        if held := spans.held(layout.RECORDS):
            inputs = spans.selected(selection, held)
    database = database.within(schema)
    with closing(Ingest(database, schema, verbatim)) as ingest:

        def add(lines: bytes, writer: int) -> None:
            if not (unread_before_us and ends_before(lines, unread_before_us)):
                ingest.add(lines, writer)

        finder = RecordFinder(add)
        read_bytes = _read_files(inputs, finder, ingest, progress)
        ingest.finish()

    counted = database.rows("SELECT kind, count(*) AS n FROM parsed GROUP BY ALL")
    kinds = {"record": 0, "timer": 0, "newer": 0, "invalid": 0}
    kinds |= {row["kind"]: row["n"] for row in counted}
    invalid = kinds["invalid"] + finder.torn
    notes = finder.damage.notes()
    if invalid:
        notes.append(f"Torn or invalid lines, skipped: {invalid:,}.")
        if not kinds["record"]:
            notes.append("Each record must be whole on one line, neither wrapped nor indented.")
    if kinds["newer"]:
        notes.append(newer_format(f"{kinds['newer']:,} of the records"))
    if not (kinds["record"] or kinds["timer"] or may_be_empty or held):
        given = [*inputs.folders, *inputs.files] if isinstance(paths, Inputs) else paths
        names = ", ".join("standard input" if str(p) == STDIN else str(p) for p in given)
        failures = [each.text for each in find_failures(inputs) or finder.logged.failures]
        why = describe_losses(find_losses(inputs.folders)) or notes
        raise NoRecordsError(
            " ".join(
                [
                    *failures[:1],
                    f"No records in {names}.",
                    *(why or [_why_empty(inputs, read_bytes)]),
                ]
            )
        )
    if kinds["timer"] and kinds["record"]:
        notes.append(
            f"Left out the {kinds['timer']:,} `[BI100_PROFILE] name ms` lines: "
            "the records hold the same times."
        )
    database.run(
        "DELETE FROM parsed WHERE kind <> $kind", kind="record" if kinds["record"] else "timer"
    )
    duplicates = drop_copies_and_name_runs(database, list(finder.writers))
    if duplicates:
        notes.append(f"Records given more than once, counted once: {duplicates:,}.")

    clocks = align_clocks(database)
    extent = _extent(database)
    if held is None and extent.first_us is not None and extent.last_us is not None:
        held = Period(extent.first_us, extent.last_us)
    window = Window()
    if selection.has_times and held:
        last_steady_us = database.value("SELECT max(steady_us) FROM timed")
        window = selection.window(held, last_steady_us or held.last_us, notes)
    elif selection.has_times and not may_be_empty:
        raise InputError("These records have no time, so --since and --until cannot apply.")
    _select(database, selection, window)
    if not may_be_empty and not database.rows("SELECT 1 FROM forwards LIMIT 1"):
        lost = describe_losses(find_losses(inputs.folders, window.period))
        raise InputError(
            " ".join([_why_no_match(selection, window, held, extent, bool(lost)), *lost])
        )
    notes += clocks.notes
    if unread := database.value("SELECT count(*) FROM forwards WHERE batch_unread"):
        notes.append(
            f"Forwards whose batch the probe could not read: {unread:,}. They are in the phase "
            "`unknown`, have no token counts, and are not compared with other forwards."
        )
    notes += _capture_notes(inputs, window)
    launches = [launch for folder in inputs.folders if (launch := read_launch(folder))]
    modes = {str(launch.settings.get("BI100_PROFILE_MODE")).lower() for launch in launches}
    return Recording(
        database,
        inputs,
        finder.logs,
        launches,
        skipped=invalid + kinds["newer"] + finder.damage.overlong_lines,
        duplicates=duplicates,
        synchronized=bool(kinds["timer"]) or "sync" in modes,
        hand_placed=bool(kinds["timer"] or extent.hand_flushed),
        coverage=extent.coverage,
        selection=selection,
        window=window,
        held=held,
        clocks=clocks,
        notes=inputs.chosen + inputs.notes + notes,
        logged_failures=finder.logged.failures,
    )


def _capture_notes(inputs: Inputs, window: Window) -> list[str]:
    """A capture pauses the server, and that must not be taken for a fault of its own."""
    began_us = {
        answer.id: answer.began_unix_us
        for folder in inputs.folders
        for answer in read_matching(CaptureAnswer, folder, layout.CAPTURE_ANSWERS).values()
        if answer.began_unix_us
        and window.unix_us.overlaps(answer.began_unix_us, answer.began_unix_us + _CAPTURE_US)
    }
    times = ", ".join(filter(None, map(iso_time, sorted(began_us.values())[-5:])))
    return [f"`vllm-probe capture` paused and slowed the server at {times}."] if times else []


def _read_files(
    inputs: Inputs, finder: RecordFinder, ingest: Ingest, progress: Progress | None
) -> int:
    files: list[tuple[Path, str | None]] = [
        (path, path.parent.resolve().name.encode(errors="replace").decode())
        for path in inputs.series(layout.RECORDS)
    ]
    files += [(path, None) for path in inputs.files]
    done = 0
    tell = counting([path for path, _ in files], progress)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        tell(count)

    for number, (path, folder) in enumerate(files):
        if folder is not None and not path.exists():
            # Since the listing, a running server has packed it, or deleted it to keep to its cap.
            path = Path(f"{path}.gz")
            if not path.exists():
                continue
        torn = torn_lines_if_plain(path)
        if torn is None or not ingest.add_file(
            path, finder.file_writer(number, folder), torn, advance
        ):
            finder.read(path, number, folder, advance)
    return done


def _why_empty(inputs: Inputs, read_bytes: int) -> str:
    if reasons := [spot.text for spot in find_blind_spots(inputs.folders) if spot.no_records]:
        return " ".join(reasons)
    if inputs.folders and not read_bytes:
        return (
            "The launch served no forward. If it failed to start, run `vllm-probe explain` on it."
        )
    if not read_bytes:
        return (
            "The input is empty. When saving a server's log, keep both of its streams (2>&1); "
            "for a pod that has restarted, use `kubectl logs --previous`."
        )
    return (
        "There is no [BI100_PROFILE_EVENT] line. Without those, `summary` needs vLLM's lines of "
        "statistics, each whole on one line, or the vllm: series of its /metrics. Or start the "
        "server with BI100_PROFILE=1, and give its launch folder or its log. If it is on and "
        "records nothing, a `vllm-probe:` warning in the log says why. Nor is it a trace "
        "of torch's profiler, which `summary`, `compare` and `report` read from a file or from -."
    )


def _extent(database: Database) -> _Extent:
    """This also makes `firsts`, with a row for each process and phase, before any is deselected.

    Its `id` is the phase's first forward, which runs cold; or -1 if the input lacks the launch's
    start, as a pruned folder or the tail of a log does.
    """
    database.run(f"""
        CREATE TABLE firsts AS
        SELECT * REPLACE (if(min(first_step) OVER process <= {_FIRST_STEP}, id, -1) AS id) FROM (
            SELECT run, dp_rank, pp_rank, tp_rank, phase, arg_min(rowid, step) AS id, count(*) AS n,
                min(step) AS first_step, max(step) AS last_step, bool_or(automatic) AS automatic,
                min(time_unix_us) AS first_us, max(time_unix_us + {_LENGTH_US}) AS last_us
            FROM parsed WHERE kind = 'record' GROUP BY ALL
        ) WINDOW process AS (PARTITION BY run, dp_rank, pp_rank, tp_rank)""")
    query = """
        WITH processes AS (
            SELECT sum(n) AS n, max(last_step) - min(first_step) + 1 AS span FROM firsts
            WHERE automatic AND phase <> 'startup' GROUP BY run, dp_rank, pp_rank, tp_rank
        )
        SELECT min(first_us) AS first_us, max(last_us) AS last_us,
            list_sort(list(DISTINCT phase)) AS phases, list_sort(list(DISTINCT tp_rank)) AS ranks,
            bool_or(NOT automatic) AS hand_flushed,
            (SELECT sum(least(n, span)) / sum(span) FROM processes) AS coverage
        FROM firsts"""
    return database.read_one(_Extent, query)


def _select(database: Database, selection: Selection, window: Window) -> None:
    if window != Window():
        overlaps = window.sql("time_unix_us", "steady_us", _LENGTH_US)
        database.run(f"""
            DELETE FROM parsed
            WHERE rowid IN (SELECT id FROM timed WHERE NOT coalesce({overlaps}, false))""")
    if selection.phase is not None:
        database.run("DELETE FROM parsed WHERE phase <> $phase", phase=selection.phase)
    of_rank = "" if selection.rank is None else f"WHERE tp_rank = {selection.rank:d}"
    database.run(f"""
        CREATE VIEW every_rank AS SELECT rowid AS id, * FROM parsed;
        CREATE VIEW forwards AS FROM every_rank {of_rank};
        CREATE VIEW timeline AS FROM timed {of_rank};
        CREATE MACRO regions_of(source) AS TABLE
            SELECT * EXCLUDE (regions), unnest(map_keys(regions)) AS region,
                unnest(map_values(regions), recursive := true)
            FROM query_table(source);
        CREATE VIEW regions AS FROM regions_of(forwards);
        CREATE VIEW warm AS FROM forwards ANTI JOIN firsts USING (id)""")
    database.run(_STEPS)


def _why_no_match(
    selection: Selection, window: Window, held: Period | None, extent: _Extent, lost: bool
) -> str:
    text = f"No record matches {selection.describe()}."
    if selection.phase is not None or selection.rank is not None:
        phases, ranks = (extent.phases or [])[:10], extent.ranks or []
        text += f" The records have phases {phases} and ranks {ranks}."
    elif held and window.unix_us.overlaps(*held) and not lost:
        text += " No forward ran then; `vllm-probe why --at TIME` shows what was waiting."
    return f"{text} The input runs {held.describe()} (UTC)." if held else text
