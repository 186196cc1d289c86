"""Each rank's time in each region, from `[BI100_PROFILE] name ms` lines.

Such a line belongs to no forward, and has no phase. A region's few far slower calls are taken for
prefills and set apart. Forwards are counted by `model.forward`'s lines, or from the model's layers.
"""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import milliseconds, percent, whole

_MAX_ROWS = 2000
_FORWARD = "region = 'model.forward'"
_TIMES_THE_MEDIAN = 4
_QUERY = f"""
WITH calls AS (
    SELECT run, tp_rank, pid, region, total_ms, total_ms > {_TIMES_THE_MEDIAN}
        * median(total_ms) OVER (PARTITION BY run, tp_rank, pid, region) AS slow
    FROM regions WHERE kind = 'timer'
), sums AS (
    SELECT run, tp_rank, pid, region, count(*) AS calls, count(*) FILTER (slow) AS slow_calls,
        sum(total_ms) AS total_ms, median(calls.total_ms) AS p50_ms,
        count(*) * avg(calls.total_ms) FILTER (NOT slow) AS usual_ms
    FROM calls GROUP BY ALL
)
SELECT * EXCLUDE (usual_ms), usual_ms / coalesce(
        max(calls) FILTER ({_FORWARD}) OVER process,
        max(calls) FILTER (region IN ('layer.input_norm', 'layer.post_attn_norm')) OVER process
            / $layers::DOUBLE) AS per_forward_ms,
    if(is_per_layer(region) OR starts_with(region, 'step.'), NULL, usual_ms / nullif(coalesce(
        max(usual_ms) FILTER ({_FORWARD}) OVER process,
        sum(usual_ms) FILTER (NOT (is_per_layer(region) OR starts_with(region, 'step.')))
            OVER process), 0)) AS share
FROM sums WINDOW process AS (PARTITION BY run, tp_rank, pid)
ORDER BY run, tp_rank, pid NULLS FIRST, usual_ms DESC, region LIMIT {_MAX_ROWS}
"""


class Timer(Struct):
    run: str
    tp_rank: int | None
    pid: int | None
    region: str
    calls: int
    slow_calls: int
    total_ms: float
    p50_ms: float
    per_forward_ms: float | None
    share: float | None


class Timers(Struct):
    timers: list[Timer]


def section(database: Database, has_lines: bool, layers: int | None) -> Section[Timers]:
    rows = database.read(Timer, _QUERY, layers=layers) if has_lines else []
    if not rows:
        return Section(Timers([]))
    of_forward = any(row.region == "model.forward" for row in rows)
    lines = ["A share is of model.forward. Regions that are nested overlap."]
    if not of_forward:
        lines = ["A share is of all the time in these lines, in which nested regions count twice."]
    if all(row.per_forward_ms is None for row in rows):
        lines.append(
            "For times per forward, add model.forward to BI100_PROFILE_FILTER. With "
            "layer.input_norm's lines, --layers N gives them too."
        )
    if slow := sum(row.slow_calls for row in rows):
        lines.append(
            f"Calls that took over {_TIMES_THE_MEDIAN} times their region's median are taken for "
            f"prefills, and left out of the shares and the times per forward: {slow:,}."
        )
    ranks = {(row.tp_rank, row.pid) for row in rows}
    if len(ranks) > 1 and rows[0].run == rows[-1].run:
        lines.append(f"The lines are from {len(ranks)} ranks of one run.")
    parts = [row for row in rows if row.share and row.region != "model.forward"]
    found = []
    if top := max(parts, key=lambda row: row.share or 0, default=None):
        text = (
            f"The largest part is {region_name(top.region)}, with {top.share:.0%} of "
            f"{'a forward' if of_forward else 'the timed work'} in {_rank(top, rows)}."
        )
        found.append(Finding("regions", text, problem=False))
    return Section(Timers(rows), found, _table(rows), lines)


def _rank(row: Timer, rows: list[Timer]) -> str:
    name = "the main process" if row.pid is None else f"pid {row.pid}"
    name = name if row.tp_rank is None else f"rank {row.tp_rank}"
    return f"{name} of {row.run}" if rows[0].run != rows[-1].run else name


def _table(rows: list[Timer]) -> Table:
    return Table(
        "Timers",
        ("in", "region", "share", "ms a forward", "p50 ms a call", "calls"),
        [
            (
                _rank(row, rows),
                row.region,
                percent(row.share),
                milliseconds(row.per_forward_ms),
                milliseconds(row.p50_ms),
                whole(row.calls),
            )
            for row in rows
        ],
    )
