"""Latency as users felt it: the time between a request's tokens, and the wait for its first.

The quantiles are those of `vllm bench serve`: over every gap of every stream, interpolated. They
include the time for which tokens waited in the API server.
"""

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.losses import is_kept_sql
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import LATENCY_NAMES, milliseconds, whole

# Each row of `{gaps}` stands for `n` equal values.
_QUANTILES = """
WITH placed AS (
    SELECT ms, sum(n) OVER (ORDER BY ms) AS upto, sum(n) OVER () AS total
    FROM (SELECT ms, sum(n)::BIGINT AS n FROM ({gaps}) WHERE n > 0 AND ms >= 0 GROUP BY ms)
)
SELECT {p50} AS p50_ms, {p99} AS p99_ms, max(ms) AS max_ms, max(total) AS count FROM placed
"""
_QUANTILE = """min(ms) FILTER (upto > floor({q} * (total - 1))) * (1 - {q} * (max(total) - 1) % 1)
    + min(ms) FILTER (upto > ceil({q} * (total - 1))) * ({q} * (max(total) - 1) % 1)"""


_LATE = "JOIN late_steps USING (run, dp_rank, step)"


def section(recording: Recording) -> Section:
    return describe(measure_latency(recording))


def describe(data: Row) -> Section:
    return Section(data, table=_table(data), lines=_lines(data))


def measure_latency(recording: Recording) -> Row:
    """`inter_token`, `first_token` and `output_tokens_per_second`; each None if not known.

    The first two have `p50_ms`, `p99_ms`, `max_ms`, `count` and `estimated`.
    """
    raw_reader(recording)
    database = recording.database
    is_kept = is_kept_sql("end_unix_us", recording.losses)
    steps = database.row(f"""
        SELECT coalesce(bool_or(NOT from_scheduler), false) AS estimated,
            bool_and(streams IS NOT NULL) AS all_read,
            sum(streams + coalesce(resumed, 0)) FILTER ({is_kept}) AS tokens,
            arg_max(end_unix_us, end_us) AS last_us,
            count(DISTINCT run) AS runs, (max(end_us) - min(start_us)) / 1e6 AS seconds
        FROM step_times""")
    estimated = steps["estimated"]
    # Some of the workers' steps say nothing of the gaps between all of them.
    if estimated and (recording.sampled or recording.selection.phase is not None):
        return dict.fromkeys(("inter_token", "first_token", "output_tokens_per_second"))
    between = _quantiles(
        database,
        f"""SELECT token_gap_ms AS ms, streams - coalesce(late_streams, 0) AS n
        FROM step_times LEFT {_LATE}
        UNION ALL SELECT greatest(0, token_gap_ms + added_ms), late_streams FROM step_times {_LATE}
        UNION ALL SELECT unnest(resumed_gaps_us) / 1000, 1 FROM scheduler""",
    )
    first = _quantiles(
        database,
        f"""SELECT unnest(first_tokens_us) / 1000 + coalesce(late_ms, 0) AS ms, 1 AS n
        FROM scheduler LEFT {_LATE}""",
    )
    rate, seconds = None, recording.kept_seconds(steps["last_us"], steps["seconds"])
    # The time between two runs is no part of either.
    if steps["all_read"] and steps["runs"] == 1 and seconds and steps["tokens"] and between:
        more = database.row(f"""
            SELECT sum(len(first_tokens_us) + accepted_drafts) AS n FROM scheduler
            WHERE {is_kept_sql("time_unix_us + elapsed_us", recording.losses)}""")
        rate = round((steps["tokens"] + (more["n"] or 0)) / seconds, 6)
    return {
        "inter_token": between and between | {"estimated": estimated},
        "first_token": first and first | {"estimated": False},
        "output_tokens_per_second": rate,
    }


def _quantiles(database: Database, gaps: str) -> Row | None:
    p50, p99 = _QUANTILE.format(q=0.5), _QUANTILE.format(q=0.99)
    row = database.row(_QUANTILES.format(gaps=gaps, p50=p50, p99=p99))
    return row if row["count"] else None


def _table(data: Row) -> Table:
    return Table(
        "Latency as users felt it",
        ("wait", "p50 ms", "p99 ms", "max ms", "count"),
        [
            (
                name + (" (estimate)" if row["estimated"] else ""),
                *(milliseconds(row[key]) for key in ("p50_ms", "p99_ms", "max_ms")),
                whole(row["count"]),
            )
            for key, name in LATENCY_NAMES.items()
            if (row := data[key])
        ],
    )


def _lines(data: Row) -> list[str]:
    lines = []
    if rate := data["output_tokens_per_second"]:
        lines.append(f"{rate:,.1f} output tokens/s.")
    if data["inter_token"] and data["inter_token"]["estimated"]:
        lines.append(
            "Estimated from the workers' steps. This input has no scheduler rows, so it cannot "
            "show first tokens or a preempted request's wait."
        )
    return lines
