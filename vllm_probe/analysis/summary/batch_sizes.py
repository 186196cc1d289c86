"""The time of a forward by the tokens in its batch, in bands that double."""

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import milliseconds, whole


def section(database: Database, phases: list[str]) -> Section:
    return describe(_query(database, phases))


def describe(rows: list[Row]) -> Section:
    return Section({"batch_sizes": rows}, table=_table(rows))


def _query(database: Database, phases: list[str]) -> list[Row]:
    return database.rows(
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


def _table(rows: list[Row]) -> Table:
    return Table(
        "Batch sizes",
        ("phase", "tokens", "forwards", "p50 ms", "p99 ms", "tokens/busy s"),
        [
            (
                row["phase"],
                "-".join(dict.fromkeys(str(row[key]) for key in ("min_tokens", "max_tokens"))),
                whole(row["count"]),
                milliseconds(row["p50_ms"]),
                milliseconds(row["p99_ms"]),
                whole(row["tokens_per_second"]),
            )
            for row in rows
        ],
    )
