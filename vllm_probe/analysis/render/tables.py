"""A recording as two tables, in Parquet or CSV. Their columns are public: add, never rename."""

from pathlib import Path

from vllm_probe.analysis.read.columns import METADATA_COLUMNS, REGION_TYPES
from vllm_probe.analysis.read.costs import fit_costs
from vllm_probe.analysis.read.engine import make_scheduler
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.estimate import measure_estimates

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


def write_tables(recording: Recording, forwards: Path, regions: Path, *, as_csv: bool) -> None:
    """The recording must have been loaded `verbatim`."""
    database = recording.database
    make_scheduler(recording)
    fit_costs(database)
    estimates = measure_estimates(database)
    recording.notes += [row.withheld for row in estimates if row.withheld]
    given = [row.phase for row in estimates if not row.withheld]
    database.run("CREATE TABLE phase_estimates AS SELECT unnest($a::VARCHAR[]) AS phase", a=given)
    for source, columns, path in (
        (_JOINED, _FORWARDS, forwards),
        ("regions", _REGIONS, regions),
    ):
        table = database.connection.sql(f"FROM {source}")
        types = dict(zip(table.columns, map(str, table.types), strict=True))
        casts = (f'"{c}"::{_PORTABLE.get(types[c], types[c])} AS "{c}"' for c in columns)
        table = table.project(", ".join(casts))
        if as_csv:
            cells = map(_csv_cell, table.columns, map(str, table.types))
            table.project(", ".join(cells)).write_csv(str(path), header=True)
        else:
            table.write_parquet(str(path), compression="zstd")


def _csv_cell(column: str, sql_type: str) -> str:
    name = f'"{column}"'
    if sql_type != "VARCHAR":
        return name
    return f"if(regexp_matches({name}, '{_NOT_TEXT}'), chr(39) || {name}, {name}) AS {name}"
