"""An estimate of what a forward's time goes to: fixed cost, tokens, and context.

It comes from how the times vary with the batch, so it needs no timer inside a CUDA graph.
"""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.names import ATTENTION, ATTENTION_KERNEL
from vllm_probe.wording import counted, duration, milliseconds, whole

# The context's part may exceed the timed attention by this share of a forward, as both have errors.
_TOLERANCE = 0.03
_MEANING = (
    "These parts are not measured, but fitted from how the time varies with the batch. Fixed is "
    "what any batch costs, such as reading the weights. Context is attention over earlier tokens."
)
_QUERY = f"""
WITH timed AS (
    SELECT run, dp_rank, pp_rank, step, avg(coalesce(
        regions['{ATTENTION}'].total_ms, regions['{ATTENTION_KERNEL}'].total_ms)) AS attention_ms
    FROM warm WHERE detail GROUP BY ALL
)
SELECT phase, count(*) AS steps, avg(fixed_ms) AS fixed_ms, avg(tokens_ms) AS tokens_ms,
    avg(context_ms) AS context_ms,
    CASE WHEN count(attention_ms) > 0 THEN {{
        steps: count(attention_ms), attention_ms: round(avg(attention_ms), 6),
        context_ms: round(avg(context_ms) FILTER (attention_ms IS NOT NULL), 6)}} END AS timed
FROM estimated_steps LEFT JOIN timed USING (run, dp_rank, pp_rank, step)
GROUP BY phase ORDER BY sum(forward_ms) DESC, phase
"""


class Timed(Struct):
    """Means over the steps whose attention layers were timed."""

    steps: int
    attention_ms: float
    context_ms: float


class PhaseEstimate(Struct):
    """Means over a phase's steps. They are None if the estimate is withheld."""

    phase: str
    steps: int
    timed: Timed | None
    fixed_ms: float | None = None
    tokens_ms: float | None = None
    context_ms: float | None = None
    withheld: str | None = None

    @property
    def parts_ms(self) -> list[float]:
        return [ms for ms in (self.fixed_ms, self.tokens_ms, self.context_ms) if ms is not None]


class Estimates(Struct):
    estimate: list[PhaseEstimate]


def measure_estimates(database: Database) -> list[PhaseEstimate]:
    """The phase with the most time first. `fit_costs` must have run."""
    if not database.value("SELECT bool_or(separable) FROM prices"):
        return []
    return [_checked(row) for row in database.read(PhaseEstimate, _QUERY)]


def section(database: Database) -> Section[Estimates]:
    rows = measure_estimates(database)
    shown = [row for row in rows if not row.withheld]
    table = Table(
        "Estimate of a forward's time, mean",
        ("phase", "steps", "fixed ms", "tokens ms", "context ms"),
        [(row.phase, whole(row.steps), *map(milliseconds, row.parts_ms)) for row in shown],
    )
    lines = [row.withheld or _beside_timed(row.phase, row.timed) for row in rows if row.timed]
    found = list(map(_finding, shown[:1]))
    return Section(Estimates(rows), found, table, [_MEANING] * bool(shown) + lines)


def _checked(row: PhaseEstimate) -> PhaseEstimate:
    """Context is read only in the attention layers, so it cannot cost more than they take."""
    timed = row.timed
    if not timed or timed.context_ms <= timed.attention_ms + _TOLERANCE * sum(row.parts_ms):
        return row
    reason = f"{_beside_timed(row.phase, timed)} That cannot be, so the estimate is withheld."
    return PhaseEstimate(row.phase, row.steps, timed, withheld=reason)


def _beside_timed(phase: str, timed: Timed) -> str:
    return (
        f"In {counted(timed.steps, f'{phase} step')} whose layers were timed, attention took "
        f"{duration(timed.attention_ms)}, and the estimate gives {duration(timed.context_ms)} to "
        "context."
    )


def _finding(row: PhaseEstimate) -> Finding:
    fixed, tokens, context = (f"{ms / sum(row.parts_ms):.0%}" for ms in row.parts_ms)
    parts = f"{fixed} fixed cost, {tokens} tokens, {context} context (attention)"
    return Finding("estimate", f"Estimate for {row.phase}: {parts}.", problem=False)
