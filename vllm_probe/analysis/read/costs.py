"""Cost models fitted to the times of a recording's forwards.

The view `priced_steps` has the serving rows of `stage_steps`, each with its `model`, the fields of
its `Work`, and `expected_ms`. The view `estimated_steps` has those whose time can be split, with
`fixed_ms`, `tokens_ms` and `context_ms`.
"""

from collections import defaultdict

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.formats.names import SERVING_PHASES
from vllm_probe.ledger.cost import CostModel, Sample, Work, can_split
from vllm_probe.ledger.slow_rule import MIN_ALIKE

# A model is fitted to about so many steps, and to a few more of each rare size.
_SAMPLE, _OF_A_SIZE = 300, 4
WORK = ", ".join(Work._fields)

# Timing the layers, or running with no graph, can make the same batch far slower, so each way has
# a model of its own. So has a phase that a user named. Without the sums, the other contexts may
# grow with the longest or not, so a decode step is given it both for each request and once.
_BATCHES = f"""
CREATE VIEW batches AS
SELECT * REPLACE (
        coalesce(decode_tokens, (tokens IS NULL)::INTEGER) AS decode_tokens,
        coalesce(decode_context, decode_tokens::DOUBLE * context_len, 0) AS decode_context,
        coalesce(prefill_attention,
            greatest(prefill_tokens, 1) * (context_len + prefill_tokens / 2), 0)
            AS prefill_attention),
    coalesce(tokens > 0 AND decode_context + prefill_attention >= 0, false) AS has_sums,
    if(tokens > 0 AND phase IN {SERVING_PHASES}, '', phase) AS own_phase,
    (hash(run, pp_rank, has_sums, own_phase) >> 1)::BIGINT AS stage,
    if(batch_unread, NULL, (hash(stage, detail, graph) >> 1)::BIGINT) AS model
FROM stage_steps WHERE is_serving(phase) AND forward_ms IS NOT NULL AND step IS NOT NULL
"""

# The commonest kind of step comes last.
_SAMPLES = f"""
WITH sized AS NOT MATERIALIZED (
    SELECT *, prefill_tokens > 0 AS has_prefill, hash(floor(2 * octaves(tokens)),
        floor(2 * octaves(128 + decode_context + prefill_attention))) AS size
    FROM batches
), sizes AS (
    SELECT model, has_prefill, size, count(*) AS n,
        sum(n) OVER (PARTITION BY model, has_prefill) AS alike
    FROM sized GROUP BY model, has_prefill, size
)
SELECT model, stage, [{WORK}]::DOUBLE[], forward_ms
FROM sized JOIN sizes USING (model, has_prefill, size)
WHERE alike >= {MIN_ALIKE}
    AND hash(dp_rank, step) % 1000000 < 1000000 * greatest({_SAMPLE} / alike, {_OF_A_SIZE} / n)
ORDER BY alike, model, dp_rank, step
"""

_PARTS = """decode_ms * decode_tokens + prefill_ms * prefill_tokens AS tokens_ms,
    read_ms * decode_context + attention_ms * prefill_attention AS context_ms"""
# Steps that were timed in detail are too few to split, so they take the commonest prices.
_VIEWS = f"""
CREATE VIEW priced_steps AS
SELECT b.*, {_PARTS}, fixed_ms + tokens_ms + context_ms AS expected_ms
FROM batches b LEFT JOIN prices p ON b.model = p.model AND of_prefills = (prefill_tokens > 0);
CREATE VIEW estimated_steps AS
SELECT b.*, fixed_ms, {_PARTS}
FROM batches b JOIN prices p ON b.stage = p.stage AND of_prefills = (prefill_tokens > 0)
WHERE has_sums AND separable AND if(detail, commonest, b.model = p.model)
"""


class _Prices(Struct):
    model: int
    of_prefills: bool
    stage: int
    # Whether no other prices of its stage, for such steps, were fitted to more of them.
    commonest: bool
    separable: bool
    fixed_ms: float
    decode_ms: float
    read_ms: float
    prefill_ms: float
    attention_ms: float


def fit_costs(database: Database) -> dict[int, CostModel]:
    """Make the views. Returns the cost model for each value of their column `model`."""
    database.run(_BATCHES)
    samples: dict[int, list[Sample]] = defaultdict(list)
    stages, commonest = {}, {}
    for model, stage, work, ms in database.connection.execute(_SAMPLES).fetchall():
        samples[model].append((work := Work(*work), ms, 1))
        stages[model], commonest[stage, work.prefill_tokens > 0] = stage, model
    models = {model: CostModel.fit(own) for model, own in samples.items()}
    rows = [
        _Prices(
            key,
            kind,
            stage,
            commonest[stage, kind] == key,
            can_split(own, (each for each in samples[key] if (each[0].prefill_tokens > 0) == kind)),
            own.fixed,
            *own.of_work,
        )
        for key, stage in stages.items()
        for kind, own in ((False, models[key].decode), (True, models[key].prefill))
        if own
    ]
    database.create_from("prices", _Prices, rows)
    database.run(_VIEWS)
    return models
