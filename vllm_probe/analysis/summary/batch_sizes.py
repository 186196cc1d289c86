"""The time of a forward by the tokens in its batch, in bands that double."""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import milliseconds, whole


class SizeBand(Struct):
    phase: str
    min_tokens: int
    max_tokens: int
    count: int
    p50_ms: float | None
    p99_ms: float | None
    tokens_per_second: float | None


class BatchSizes(Struct):
    batch_sizes: list[SizeBand]


def section(database: Database, phases: list[str]) -> Section[BatchSizes]:
    rows = database.read(
        SizeBand,
        """
        WITH bands AS (
            SELECT phase, pow(2, ceil(octaves(tokens)))::BIGINT AS max_tokens, count(*) AS count,
                quantile_cont(forward_ms, [0.5, 0.99]) AS q,
                1000 * sum(tokens) / nullif(sum(forward_ms), 0) AS rate
            FROM forwards WHERE tokens > 0 AND forward_ms IS NOT NULL GROUP BY ALL
        )
        SELECT phase, max_tokens // 2 + 1 AS min_tokens, max_tokens, count, q[1] AS p50_ms,
            q[2] AS p99_ms, rate AS tokens_per_second
        FROM bands WHERE list_contains($phases::VARCHAR[], phase)
        ORDER BY list_position($phases::VARCHAR[], phase), max_tokens""",
        phases=phases,
    )
    return describe(rows)


def describe(rows: list[SizeBand]) -> Section[BatchSizes]:
    headers = ("phase", "tokens", "forwards", "p50 ms", "p99 ms", "tokens/busy s")
    cells = [
        (
            row.phase,
            f"{row.min_tokens}-" * (row.min_tokens < row.max_tokens) + str(row.max_tokens),
            whole(row.count),
            milliseconds(row.p50_ms),
            milliseconds(row.p99_ms),
            whole(row.tokens_per_second),
        )
        for row in rows
    ]
    return Section(BatchSizes(rows), table=Table("Batch sizes", headers, cells))
