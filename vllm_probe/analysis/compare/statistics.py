"""The change in same-shape time of each region, with 99% confidence intervals.

Each time is divided by its cell's usual time, and each cell has the same weight on both sides,
so the mix of shapes cancels out.
"""

import math

from vllm_probe.analysis.history.like_shaped import Z99
from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.wording import percent_change

WHOLE_FORWARD = "forward"
MIN_STEPS = 5
_TAILS = {"p95": 0.95, "p98": 0.98, "p99": 0.99, "p99.5": 0.995, "p99.9": 0.999}
# A quantile is judged only with this many steps beyond it.
_MIN_BEYOND = 4

_GROUP = "phase, detail, region"

# Self times are comparable only if both sides have them and time the same children. A step is as
# slow as its slowest rank, but a collective's own cost shows on the rank that waited least.
_SAMPLES = f"""
CREATE TABLE samples AS
WITH times AS NOT MATERIALIZED (
    SELECT side, run, dp_rank, pp_rank, step, phase, detail, unnest(map_keys(regions)) AS region,
        unnest(map_values(regions), recursive := true)
    FROM compared
), names AS (
    SELECT {_GROUP}, count(DISTINCT side) = 2 AND count(self_ms) = count(*) AS on_both
    FROM times WHERE NOT is_per_layer(region) GROUP BY ALL
), alike AS (
    SELECT phase, detail, bool_and(on_both) AS by_self FROM names GROUP BY ALL
), by_step AS (
    SELECT side, run, dp_rank, pp_rank, step, {_GROUP},
        min(if(by_self, self_ms, total_ms)) AS least_ms,
        max(if(by_self, self_ms, total_ms)) AS most_ms
    FROM times JOIN alike USING (phase, detail) GROUP BY ALL
), samples AS (
    SELECT side, {_GROUP}, cell, block, if(is_collective(region), least_ms, most_ms) AS ms
    FROM by_step JOIN units USING (side, run, dp_rank, pp_rank, step, phase, detail)
    UNION ALL SELECT side, phase, detail, '', cell, block, forward_ms FROM units
)
FROM samples WHERE ms IS NOT NULL;

CREATE TABLE ratios AS
WITH cells AS (
    SELECT {_GROUP}, cell, count(*) FILTER (side = 'base') AS base,
        count(*) FILTER (side = 'new') AS new,
        (median(ms) FILTER (side = 'base') + median(ms) FILTER (side = 'new')) / 2 AS usual_ms
    FROM samples GROUP BY ALL HAVING usual_ms > 1e-6
), weighted AS (
    SELECT *, base * new / (base + new) AS harmonic,
        harmonic / sum(harmonic) OVER (PARTITION BY {_GROUP}) AS cell_weight
    FROM cells
)
SELECT side, dense_rank AS series, block, usual_ms, ms / usual_ms AS ratio,
    cell_weight / if(side = 'base', base, new) AS weight, least(base, new) >= 3 AS dense,
    -- The usual time came from these same steps, which understates their spread.
    sqrt((base + new) / (base + new - 1)) AS widen, {_GROUP}
FROM samples JOIN (SELECT *, dense_rank() OVER (ORDER BY {_GROUP}) AS dense_rank FROM weighted)
    USING ({_GROUP}, cell)
"""

# The mean, with the extreme 5% at each end clamped. The tail quantiles judge those.
_MEANS = f"""
WITH limits AS (
    SELECT series, side, quantile_disc(ratio, [0.05, 0.95]) AS q FROM ratios GROUP BY ALL
), clipped AS NOT MATERIALIZED (
    SELECT *, greatest(q[1], least(q[2], ratio)) AS clipped
    FROM ratios JOIN limits USING (series, side)
), levels AS (
    SELECT series, side, {_GROUP}, count(*) AS steps, sum(weight * usual_ms * clipped) AS ms,
        ms / sum(weight * usual_ms) AS level
    FROM clipped GROUP BY series, side, {_GROUP}
), blocks AS (
    SELECT series, side, block, sum(weight * usual_ms * (clipped - level) * widen) AS pull,
        sum(pow(weight * usual_ms * (clipped - level) * widen, 2)) AS squares
    FROM clipped JOIN levels USING (series, side) GROUP BY ALL
), spreads AS (
    SELECT series, side, count(*) AS blocks,
        -- Clamping 10% of the steps hides as much of the mean's error.
        sqrt(greatest(sum(pull * pull) * count(*) / nullif(count(*) - 1, 0), sum(squares))) / 0.9
            AS error_ms
    FROM blocks GROUP BY ALL
)
SELECT * EXCLUDE (error_ms), 100 * error_ms / nullif(ms, 0) AS error_percent
FROM levels JOIN spreads USING (series, side) ORDER BY series, side
"""

_QUANTILES = f"""
WITH ranked AS (
    SELECT series, side, block, ratio, sum(weight) OVER (
        PARTITION BY series, side ORDER BY ratio DESC ROWS UNBOUNDED PRECEDING) - weight AS above
    FROM ratios WHERE dense
), sizes AS (
    SELECT series, side, sum(weight) AS total, total * total / sum(weight * weight) AS n,
        sum(weight * usual_ms) / total AS usual_ms
    FROM ratios WHERE dense GROUP BY series, side
), tails AS (
    SELECT *, {Z99} * sqrt(beyond * (1 - beyond) / n) AS margin
    FROM sizes, (SELECT 1 - unnest({list(_TAILS.values())}) AS beyond)
    WHERE n * beyond >= {_MIN_BEYOND} - 1e-6
)
SELECT series, side, (1 - beyond)::DOUBLE AS quantile,
    usual_ms * min(ratio) FILTER (above <= total * beyond) AS ms,
    usual_ms * min(ratio) AS low_ms,
    usual_ms * min(ratio) FILTER (above <= total * greatest(beyond - margin, 1e-12)) AS high_ms,
    count(DISTINCT block) AS blocks
FROM ranked JOIN tails USING (series, side) WHERE above <= total * (beyond + margin)
GROUP BY series, side, beyond, usual_ms
"""


def t99(freedom: float) -> float:
    """Student's t, to within a few percent from four degrees of freedom up."""
    return Z99 * (1 + 2 / freedom + 4 / freedom**2)


def _mean_change(base: Row, new: Row) -> Row:
    variances = [(side["error_percent"] / 100) ** 2 for side in (base, new)]
    margin = 0.0
    if sum(variances):
        freedom = sum(variances) ** 2 / sum(
            variance**2 / (side["blocks"] - 1)
            for variance, side in zip(variances, (base, new), strict=True)
        )
        margin = t99(freedom) * math.sqrt(sum(variances))
    return {
        "statistic": "mean",
        "base_ms": base["ms"],
        "new_ms": new["ms"],
        "change_percent": percent_change(new["ms"], base["ms"]),
        "low_percent": percent_change(new["ms"] * math.exp(-min(margin, 20)), base["ms"]),
        "high_percent": percent_change(new["ms"] * math.exp(min(margin, 20)), base["ms"]),
        "recurring": True,
    }


def _tail_change(name: str, base: Row, new: Row) -> Row:
    return {
        "statistic": name,
        "base_ms": base["ms"],
        "new_ms": new["ms"],
        "change_percent": percent_change(new["ms"], base["ms"]),
        "low_percent": percent_change(new["low_ms"], base["high_ms"]),
        "high_percent": percent_change(new["high_ms"], base["low_ms"]),
        # One burst of slow steps is an incident, and no property of the new build.
        "recurring": new["blocks"] >= 3,
    }


def changes(database: Database) -> list[Row]:
    """A row for each phase, kind of forward, region and statistic that has enough steps."""
    database.run(_SAMPLES)
    means = database.rows(_MEANS)
    tails = {(r["series"], r["side"], r["quantile"]): r for r in database.rows(_QUANTILES)}
    rows = []
    for base, new in zip(means[::2], means[1::2], strict=True):
        if any(s["steps"] < MIN_STEPS or s["blocks"] < 2 or not s["ms"] for s in (base, new)):
            continue
        what = {
            "phase": base["phase"],
            "detail": base["detail"],
            "region": base["region"] or WHOLE_FORWARD,
            "base_steps": base["steps"],
            "new_steps": new["steps"],
        }
        rows.append(what | _mean_change(base, new))
        for name, quantile in _TAILS.items():
            before, after = (tails.get((base["series"], s, quantile)) for s in ("base", "new"))
            if before and after and before["low_ms"]:
                rows.append(what | _tail_change(name, before, after))
    return rows
