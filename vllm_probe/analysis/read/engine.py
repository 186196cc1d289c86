"""The scheduler's steps, requests, host samples and late deliveries of folders, as tables.

Each table has the columns of its format, and `steady_us`: the row's `monotonic_us` on the steady
timeline. `scheduler`, `requests` and `host_samples` hold the rows that overlap the selected period,
and the same names after `all_` hold every row read. They are empty if the input has no such series.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.columns import field_types
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.formats import layout
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.reading import read_matching
from vllm_probe.formats.record import MAX_SUM, Sum
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine, SchedulerStep

_BATCH_BYTES = 128 * 1024 * 1024
# These limits keep sums from overflowing. The second is 11 days.
_MAX_CLOCK_US, _MAX_DURATION_US = 10**17, 10**12
_CLOCKS = ("time_unix_us", "monotonic_us")
# Two readings of the distance between the clocks that agree this well are of the same host.
_SAME_CLOCK_US = 1_000_000


@dataclass(frozen=True)
class _Series:
    name: str
    table: str
    format: type[msgspec.Struct]
    # The columns that tell one monotonic clock from another, and then one row from another.
    clock: str
    identity: str
    # The column with the row's length.
    length_us: str


_SCHEDULER = _Series(layout.SCHEDULER, "scheduler", SchedulerStep, "dp_rank", "step", "elapsed_us")
_REQUESTS = _Series(layout.REQUESTS, "requests", RequestRow, "dp_rank", "id, queued_us", "end_us")
_HOST = _Series(layout.HOST, "host_samples", HostSample, "host", "pid, role", "period_us")
_DELIVERIES = _Series(layout.DELIVERIES, "deliveries", Delivery, "dp_rank", "late_us", "late_us")

# The engine stamps its outputs while it handles a step's, so the step is the next to end. Several
# API servers may each have had some of them. Then the one that was latest speaks for its streams,
# and `late_ms` is left at 0, as the rows do not say which of them a request used.
_LATE_STEPS = """
CREATE TABLE late_steps AS
WITH steps AS (SELECT *, monotonic_us + elapsed_us AS end_us FROM saved_scheduler)
SELECT s.run, s.dp_rank, step, end_us, d.time_unix_us, detokenize_us,
    least(outputs, streams) AS late_streams,
    greatest(0, d.monotonic_us + late_us - end_us) / 1000 AS waited_ms,
    waited_ms - previous_late_us / 1000 AS added_ms,
    if(outputs >= streams + len(first_tokens_us) + more_first_tokens, waited_ms, 0) AS late_ms
FROM saved_deliveries d ASOF JOIN steps s
    ON d.run = s.run AND d.dp_rank = s.dp_rank AND d.monotonic_us <= end_us
WHERE end_us - d.monotonic_us <= update_us + 1
QUALIFY row_number() OVER (PARTITION BY s.run, s.dp_rank, step ORDER BY late_us DESC) = 1
"""


class _Offset(msgspec.Struct):
    run: str
    clock: str
    offset_us: int


def make_scheduler(recording: Recording) -> None:
    _make(recording, _SCHEDULER)


def make_requests(recording: Recording) -> None:
    _make(recording, _REQUESTS)


def make_host_samples(recording: Recording) -> None:
    _make(recording, _HOST)


def make_deliveries(recording: Recording) -> None:
    """Also make `late_steps`: the scheduler's steps whose tokens waited in the API server."""
    if not has_table(recording, "late_steps"):
        make_scheduler(recording)
        _make(recording, _DELIVERIES)
        recording.database.run(_LATE_STEPS)


def engines(inputs: Inputs) -> list[Engine]:
    """What each engine's scheduler was started with."""
    return [
        engine
        for folder in inputs.folders
        for engine in read_matching(Engine, folder, layout.ENGINES).values()
    ]


def has_table(recording: Recording, name: str) -> bool:
    return bool(
        recording.database.rows(
            "SELECT 1 FROM duckdb_tables() WHERE schema_name = current_schema() "
            "AND table_name = $name",
            name=name,
        )
    )


def _make(recording: Recording, series: _Series) -> None:
    database, saved = recording.database, f"saved_{series.table}"
    if has_table(recording, saved):
        return
    types = _types(series.format)
    database.run(
        f"CREATE TABLE {saved} ({', '.join(f'{_quoted(n)} {t}' for n, t in types.items())})"
    )
    damage, lines = Damage(), 0
    for batch, count in _batches(recording, series.name, damage):
        database.run(f"INSERT INTO {saved} {_select(series.format, types)}", path=str(batch))
        lines += count
    if lines and (skipped := lines - database.row(f"SELECT count(*) AS n FROM {saved}")["n"]) > 0:
        recording.notes.append(
            f"Torn or invalid lines in {series.name} files, skipped: {skipped:,}."
        )
    recording.notes.extend(note for note in damage.notes() if note not in recording.notes)
    # A folder or a file may have been given together with a copy of it.
    database.run(f"""
        DELETE FROM {saved} WHERE rowid NOT IN (SELECT min(rowid) FROM {saved}
            GROUP BY run, {series.clock}, monotonic_us, {series.identity})""")
    database.create_from(f"{saved}_offsets", _Offset, _offsets(recording, saved, series.clock))
    database.run(f"""
        CREATE VIEW all_{series.table} AS
        SELECT s.*, monotonic_us + offset_us AS steady_us FROM {saved} s JOIN {saved}_offsets o
            ON s.run = o.run AND s.{series.clock} = o.clock::{types[series.clock]};
        CREATE VIEW {series.table} AS FROM all_{series.table}
        WHERE {recording.window.sql("time_unix_us", "steady_us", series.length_us)}""")


def _quoted(name: str) -> str:
    return f'"{name}"'


def _types(format: type[msgspec.Struct]) -> dict[str, str]:
    """Counts are signed here, so that a difference may be negative."""
    types = field_types(format).items()
    return {name: re.sub("UBIGINT|UINTEGER", "BIGINT", sql_type) for name, sql_type in types}


def _select(format: type[msgspec.Struct], types: dict[str, str]) -> str:
    """The query that parses a file, fills in the defaults and leaves out invalid rows."""
    values, checks = [], []
    for field in msgspec.structs.fields(format):
        name = value = _quoted(field.name)
        check = f"{name} IS NOT NULL" if field.required else "true"
        if types[field.name].endswith("[]"):
            numbers = name if types[field.name] == "BIGINT[]" else f"flatten({name})"
            check = f"list_min({numbers}) >= 0 AND list_max({numbers}) <= {_MAX_DURATION_US}"
            value = f"coalesce({name}, [])"
        elif types[field.name].startswith("MAP"):
            each = f"[coalesce(n BETWEEN 0 AND {2**31 - 1}, false) FOR n IN map_values({name})]"
            check = f"NOT list_contains({each}, false)"
        elif types[field.name] == "BOOLEAN":
            value = f"coalesce({name}, false)"
        elif types[field.name] == "DOUBLE":
            check = f"{name} BETWEEN 0 AND 1"
        elif types[field.name] == "BIGINT":
            most = _MAX_DURATION_US if field.name.endswith(("_us", "step")) else 2**31 - 1
            most = MAX_SUM if field.type == Sum | None else most
            check = f"{name} BETWEEN 0 AND {_MAX_CLOCK_US if field.name in _CLOCKS else most}"
            value = f"coalesce({name}, 0)" if field.default == 0 else name
        values.append(value)
        checks.append(f"({check})" if field.required else f"coalesce({check}, true)")
    columns = ", ".join(f"{_quoted(name)}: '{sql_type}'" for name, sql_type in types.items())
    return f"""
        SELECT {", ".join(values)}
        FROM read_json($path, format = 'newline_delimited', ignore_errors = true,
            hive_partitioning = false, maximum_object_size = 17000000, columns = {{{columns}}})
        WHERE {" AND ".join(checks)}"""


def read_saved_blocks(path: Path, damage: Damage) -> Iterator[bytes]:
    """`read_blocks`, for a file of a folder that a server may still be writing to."""
    try:
        yield from read_blocks(path, damage)
    except InputError:
        if path.exists():
            raise
        # Since the listing, the server has packed it, or deleted it to keep to its cap.
        with suppress(InputError):
            yield from read_blocks(f"{path}.gz", damage)


def _batches(recording: Recording, name: str, damage: Damage) -> Iterator[tuple[Path, int]]:
    """A scratch file of a series' whole lines, refilled each time, and how many lines were met."""
    path, files = recording.database.scratch / f"{name}.jsonl", recording.inputs.series(name)
    blocks = (block for each in files for block in read_saved_blocks(each, damage))
    while True:
        count = 0
        with path.open("wb") as file:
            for block in blocks:
                lines = block.count(b"\n")
                if block.count(b"}\n") != lines:
                    # DuckDB before 2.0 loses the line after a torn one.
                    found = [line for line in map(bytes.strip, block.split(b"\n")) if line]
                    block = b"".join(line + b"\n" for line in found if line.endswith(b"}"))
                    lines = len(found)
                count += lines
                file.write(block)
                if count and file.tell() > _BATCH_BYTES:
                    break
        if not count:
            path.unlink()
            return
        yield path, count


def _offsets(recording: Recording, table: str, clock: str) -> list[_Offset]:
    """What turns each clock's readings into steady time: the same as for its host's records."""
    offsets = []
    for row in recording.database.rows(f"""
        SELECT run, {clock}::VARCHAR AS clock,
            arg_min(time_unix_us - monotonic_us, monotonic_us) AS offset_us
        FROM {table} GROUP BY ALL"""):
        distance_us, offset_us = min(
            (
                (abs(stretch.offset_us + stretch.ahead_us - row["offset_us"]), stretch.offset_us)
                for stretch in recording.clocks.by_run.get(row["run"], ())
                if stretch.monotonic
            ),
            default=(0, row["offset_us"]),
        )
        same_host = distance_us < _SAME_CLOCK_US
        offsets.append(
            _Offset(row["run"], row["clock"], offset_us if same_host else row["offset_us"])
        )
    return offsets
