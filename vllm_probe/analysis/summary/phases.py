"""The time of a forward in each phase."""

from msgspec import Struct, convert

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.limits import Bound
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import milliseconds, percent, whole

# Hand-flushed metadata is free text, and could hold another phase in every record.
_MAX_PHASES = 32
# A shorter wait before sampling, as a share of the forward, is only in the JSON.
_SAMPLE_GAP_SHARE = 0.01


class PhaseTimes(Struct):
    count: int
    p50_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    mean_ms: float | None
    time_share: float | None
    steps: int | None
    tokens: int | None
    tokens_per_second: float | None
    sample_gap_ms: float | None = None


class Phases(Struct):
    # The one with the most time first.
    phases: dict[str, PhaseTimes]

    @property
    def main(self) -> str | None:
        """The serving phase with the most time, or else any phase."""
        serving = (name for name in self.phases if name not in ("startup", "dummy"))
        return next(serving, next(iter(self.phases), None))


def section(database: Database, bound: Bound) -> Section[Phases]:
    rows = database.rows(f"""
        WITH times AS (
            SELECT phase, count(*) AS count, quantile_cont(forward_ms, [0.5, 0.99]) AS q,
                avg(forward_ms) AS mean_ms, max(forward_ms) AS max_ms, sum(forward_ms) AS total_ms,
                avg(sample_gap_ms) AS sample_gap_ms
            FROM forwards WHERE kind = 'record' OR forward_ms IS NOT NULL GROUP BY phase
        ), work AS (
            SELECT phase, count(*) AS steps, sum(tokens) AS tokens,
                1000 * sum(tokens) FILTER (forward_ms IS NOT NULL)
                    / nullif(sum(forward_ms) FILTER (tokens IS NOT NULL), 0) AS tokens_per_second
            FROM steps WHERE counted AND step IS NOT NULL GROUP BY phase
        )
        SELECT phase, count, q[1] AS p50_ms, q[2] AS p99_ms, mean_ms, max_ms,
            total_ms / nullif(sum(total_ms) OVER (), 0) AS time_share,
            steps, tokens, tokens_per_second, sample_gap_ms
        FROM times LEFT JOIN work USING (phase)
        ORDER BY total_ms DESC NULLS LAST, phase LIMIT {_MAX_PHASES}""")
    return describe(Phases({row["phase"]: convert(row, PhaseTimes) for row in rows}), bound)


def describe(data: Phases, bound: Bound) -> Section[Phases]:
    return Section(data, _findings(data, bound), _table(data.phases), _lines(data.phases))


def _findings(data: Phases, bound: Bound) -> list[Finding]:
    name, rows = data.main, data.phases
    if name is None or (phase := rows[name]).p50_ms is None:
        return []
    text = f"A {name} forward"
    if name == "unknown":
        text = "A forward of unknown phase" if len(rows) > 1 else "A forward"
    text += f" takes {milliseconds(phase.p50_ms)} ms (p99 {milliseconds(phase.p99_ms)})."
    if len(rows) > 1 and phase.time_share is not None:
        text += f" That phase has {phase.time_share:.0%} of the time."
    if bound.verdict == "device":
        text += f" Device-bound: {bound.explanation}"
    return [Finding("time", text, problem=False)]


def _table(rows: dict[str, PhaseTimes]) -> Table:
    return Table(
        "Phases",
        ("phase", "forwards", "p50 ms", "p99 ms", "max ms", "time", "tokens", "tokens/busy s"),
        [
            (
                name,
                whole(row.count),
                *map(milliseconds, (row.p50_ms, row.p99_ms, row.max_ms)),
                percent(row.time_share),
                whole(row.tokens),
                whole(row.tokens_per_second),
            )
            for name, row in rows.items()
        ],
    )


def _lines(rows: dict[str, PhaseTimes]) -> list[str]:
    waits = [
        f"{milliseconds(row.sample_gap_ms)} ms in {name}"
        for name, row in rows.items()
        if (row.sample_gap_ms or 0) > _SAMPLE_GAP_SHARE * (row.mean_ms or 0)
    ]
    text = (
        f"Not in these times is the mean wait between the model and sampling: {', '.join(waits)}."
    )
    return [text] if waits else []
