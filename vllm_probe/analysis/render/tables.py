"""Saved files as four tables, in Parquet or CSV. Their columns are public: add, never rename."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from duckdb import DuckDBPyRelation

from vllm_probe.analysis.history.summary import load_part
from vllm_probe.analysis.read.columns import METADATA_COLUMNS, REGION_TYPES
from vllm_probe.analysis.read.costs import fit_costs
from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.engine import make_requests, make_scheduler
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import History, Part
from vllm_probe.analysis.read.losses import describe_losses
from vllm_probe.analysis.read.recording import Progress, Recording, load
from vllm_probe.analysis.read.selection import Selection, Window
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.analysis.render.ledger_tables import make_ledger_tables
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.analysis.summary.estimate import measure_estimates
from vllm_probe.formats import layout
from vllm_probe.formats.slo import Slo

NAMES = ("forwards", "regions", "requests", "steps")
# Released columns keep their places. Fields added to the record since then follow them.
_RELEASED = (
    "id", "run", "host", "pid", "dp_rank", "pp_rank", "tp_rank", "step", "time_unix_us", "phase",
    "requests", "prefill_tokens", "decode_tokens", "context_len", "padded_tokens", "graph", "clock",
    "detail", "forward_ms", "gc_ms", "device_gap_ms", "host_model_start_to_flush_ms",
    "host_gap_since_previous_flush_ms", "metadata", "counters", "monotonic_us", "sample_gap_ms",
    "engine_step", "running", "waiting", "kv_usage", "preemptions",
)  # fmt: skip
_ESTIMATE = ("estimate_fixed_ms", "estimate_tokens_ms", "estimate_context_ms")
_FORWARDS = list(dict.fromkeys([*_RELEASED, *METADATA_COLUMNS, *_ESTIMATE]))
# Rows of both tables join on `id`. A timer line is no forward, and has only a row of regions.
_REGIONS = ["id", "run", "dp_rank", "pp_rank", "tp_rank", "step", "phase", "detail", "region"]
_REGIONS += REGION_TYPES
# Not every reader of Parquet has these types.
_PORTABLE = {"UINTEGER": "BIGINT", "JSON": "VARCHAR"}
# A spreadsheet runs text that begins so as a formula, unless an apostrophe comes first. Text that
# begins with an apostrophe gets one too, so that taking one off always gives the text back.
_NOT_TEXT = r"^([\s\pZ\pC]*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}]|[\t\r\n''])"
# It also turns these into a number, a date or a truth value. A hex id can look like 12e45.
_NOT_TEXT += r"|(?i)^ *([$€£(]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?[%)]?"
_NOT_TEXT += r"|\d+([-/:]\d+){1,2}|true|false) *$"
_ONLY_IN_FOLDERS = "Logs, V0 engines and folders of release e09092b have none."
# A scheduler's row that is in its file twice must not double a forward.
_JOINED = """
forwards LEFT JOIN (
    SELECT DISTINCT ON (run, dp_rank, step)
        run, dp_rank, step AS engine_step, running, waiting, kv_usage, preemptions
    FROM all_scheduler
) USING (run, dp_rank, engine_step) LEFT JOIN (
    SELECT DISTINCT ON (run, dp_rank, pp_rank, step) run, dp_rank, pp_rank, step,
        fixed_ms AS estimate_fixed_ms, tokens_ms AS estimate_tokens_ms,
        context_ms AS estimate_context_ms
    FROM estimated_steps SEMI JOIN phase_estimates USING (phase)
) USING (run, dp_rank, pp_rank, step)
WHERE kind = 'record' ORDER BY id
"""


def read_tables(
    database: Database,
    paths: Sequence[str],
    selection: Selection,
    slo: Slo | None = None,
    progress: Progress | None = None,
) -> tuple[dict[str, DuckDBPyRelation], list[str]]:
    """A table for each of NAMES, which lasts as long as the database, and notes about them."""
    part = History(paths).select(selection)
    recording = _load(database, part, progress)
    recording.notes += describe_losses(recording.losses)
    tables = _of_forwards(recording)
    whole = recording if selection == Selection() else _around(database, part, recording)
    whole.slo = slo_of(part.inputs, slo)
    make_ledger_tables(whole, recording.window.period)
    tables["requests"] = whole.database.connection.sql("FROM request_rows")
    tables["steps"] = whole.database.connection.sql("FROM step_rows")
    notes = recording.notes + whole.notes + _what_is_absent(whole.database, part)
    return tables, list(dict.fromkeys(notes))


def write_table(table: DuckDBPyRelation, path: Path, *, as_csv: bool = False) -> None:
    if as_csv:
        cells = map(_csv_cell, table.columns, map(str, table.types))
        table.project(", ".join(cells)).write_csv(str(path), header=True)
    else:
        table.write_parquet(str(path), compression="zstd")


def _load(database: Database, part: Part, progress: Progress | None) -> Recording:
    """Requests are kept for longer than records, so a period may have only those."""
    try:
        return load_part(database, part, progress, verbatim=True)
    except InputError:
        selection, inputs = part.selection, replace(part.inputs, files=[])
        if (selection.phase, selection.rank) != (None, None) or not inputs.series(layout.REQUESTS):
            raise
        recording = load(
            database, inputs, selection, may_be_empty=True, schema="pruned", verbatim=True
        )
        recording.window = Window(part.period)
        if _first_arrival_us(recording) is None:
            raise
    recording.notes.append("No raw record is held of this period, so it has no forwards.")
    return recording


def _first_arrival_us(recording: Recording) -> int | None:
    """Of the requests that ended in the selected period."""
    make_requests(recording)
    first_us: int | None = recording.database.value(
        "SELECT min(time_unix_us) FROM saved_requests "
        "WHERE time_unix_us + end_us BETWEEN $first_us AND $last_us",
        **recording.window.period._asdict(),
    )
    return first_us


def _around(database: Database, part: Part, selected: Recording) -> Recording:
    """A request's parts need every forward since it arrived, whatever was selected."""
    period = selected.window.period
    if (first_us := _first_arrival_us(selected)) is not None:
        period = period._replace(first_us=min(period.first_us, first_us))
    inputs = Spans(replace(part.inputs, files=[])).keeping(lambda span: span.overlaps(period))
    return load(database, inputs, may_be_empty=True, schema="around")


def _of_forwards(recording: Recording) -> dict[str, DuckDBPyRelation]:
    database = recording.database
    make_scheduler(recording)
    fit_costs(database)
    estimates = measure_estimates(database)
    recording.notes += [row.withheld for row in estimates if row.withheld]
    given = [row.phase for row in estimates if not row.withheld]
    database.run("CREATE TABLE phase_estimates AS SELECT unnest($a::VARCHAR[]) AS phase", a=given)
    tables = {}
    for name, source, columns in (
        ("forwards", _JOINED, _FORWARDS),
        ("regions", "regions", _REGIONS),
    ):
        table = database.connection.sql(f"FROM {source}")
        types = dict(zip(table.columns, map(str, table.types), strict=True))
        casts = (f'"{c}"::{_PORTABLE.get(types[c], types[c])} AS "{c}"' for c in columns)
        tables[name] = table.project(", ".join(casts))
    return tables


def _what_is_absent(database: Database, part: Part) -> list[str]:
    notes = []
    counts = {n: database.value(f"SELECT count(*) FROM {n}_rows") for n in ("request", "step")}
    if empty := [name for name, count in counts.items() if not count]:
        which = "that table is" if len(empty) == 1 else "those tables are"
        why = "" if part.inputs.series(layout.SCHEDULER) else f" {_ONLY_IN_FOLDERS}"
        notes.append(f"No {'s or '.join(empty)}s are held, so {which} empty.{why}")
    if bare := database.value("SELECT count(*) FROM request_rows WHERE engine_ms IS NULL"):
        notes.append(f"Requests whose parts are empty, as their steps are not all held: {bare:,}.")
    return notes


def _csv_cell(column: str, sql_type: str) -> str:
    name = f'"{column}"'
    if sql_type != "VARCHAR":
        return name
    return f"if(regexp_matches({name}, '{_NOT_TEXT}'), chr(39) || {name}, {name}) AS {name}"
