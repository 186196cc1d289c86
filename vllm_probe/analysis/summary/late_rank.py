"""Which tensor-parallel rank the others wait for.

Collectives make all ranks finish together, so a forward's time says nothing. The late rank is the
one that waits least in them, or that launches the model last. On a GPU the host runs ahead of the
device, so a late launch costs only as much as that rank's device then sits idle.
"""

import msgspec

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.placement import Placement
from vllm_probe.analysis.summary.region_names import region_name

# In every report and in deploy/alerts.yaml, a rank is late from this share of a forward and this
# time. Healthy GPUs of one node differ by up to some 5%.
LATE_SHARE, MIN_LATE_MS = 0.1, 0.2
# Ranks on CPUs share cores, and rank 0 has more to do there, so they need a wider margin.
_MIN_LATE_MS_ON_CPU = 2.5
# Where single steps are known, it must also be late by half of that in this share of them.
_CONSISTENT_SHARE = 0.8
_MIN_STEPS = 5
# Lateness that begins or ends during a run is looked for in each of several parts of it.
# In a short part it must be twice as large.
_MAX_PARTS = 8
_MIN_PART_STEPS, _LONG_PART_STEPS = 20, 256
# A median needs no more records than this, so a longer run is thinned to whole steps.
_MAX_ARRIVALS = 40_000

NO_PEERS = "Cannot tell whether a rank is late: the input has no two ranks of one engine."

_GROUP = "run, dp_rank, pp_rank"
# How early each rank is, by each basis. A scaled-up all-reduce leaves out the first collective,
# where the wait lands. Clocks of different hosts cannot be compared. A device waits for its host
# between steps, and while the host prepares the batch. That takes the same kernels on every rank.
BASES = {
    "collective_wait": f"""
        SELECT {_GROUP}, '' AS node, step, tp_rank, any_value(clock) AS clock,
            any_value(forward_ms) AS forward_ms, NULL::DOUBLE AS idle_ms, 0 AS preparing_ms,
            coalesce(sum(total_ms) FILTER (region = 'tp.all_reduce'), sum(total_ms)) AS early_ms
        FROM regions_of(eager) WHERE is_collective(region)
        GROUP BY ALL HAVING count(timed_count) = 0""",
    "arrival": f"""
        SELECT {_GROUP}, host AS node, step, tp_rank, clock, forward_ms,
            if(clock = 'cuda', device_gap_ms
                + coalesce(prepare_ms, regions['step.execute'].self_ms, 0), NULL) AS idle_ms,
            if(clock = 'cuda', coalesce(
                regions['step.execute'].host_ms - regions['model.forward'].host_ms, 0), 0
            ) AS preparing_ms,
            (min(coalesce(monotonic_us, time_unix_us)) OVER (PARTITION BY {_GROUP}, host, step)
                - coalesce(monotonic_us, time_unix_us)) / 1000 AS early_ms
        FROM every_rank WHERE automatic AND time_unix_us IS NOT NULL AND is_serving(phase)
            AND (clock IS DISTINCT FROM 'cuda' OR device_gap_ms IS NOT NULL)
            AND hash(step) % (SELECT 1 + sum(n) // {_MAX_ARRIVALS} FROM firsts)::UBIGINT = 0""",
}

# Beside a graph replay only the few collectives outside the graph are timed, and the wait may
# land in any of the others. CPUs and older tools have no graphs, and do not say so.
_EAGER = """
CREATE OR REPLACE VIEW eager AS FROM every_rank
WHERE kind = 'record' AND layered AND is_serving(phase)
    AND coalesce(graph = 'none', clock IS DISTINCT FROM 'cuda')
"""


# Ranks on CPUs that all wait for one do so unevenly, for seconds at a time, and the all-reduce
# shows the difference. So lateness there must exceed the wait of the rank that waited least.
_SHARED_CPU_WAIT = f"""
SELECT {_GROUP}, min(share) AS wait_share FROM (
    SELECT {_GROUP}, sum(cpu_wait_us) / sum(period_us) AS share
    FROM host_samples WHERE role = 'worker' GROUP BY {_GROUP}, tp_rank
) GROUP BY ALL"""


class RankLateness(Placement):
    basis: str
    steps: int
    # What the basis measured, at the median.
    late_ms: float


class Lateness(msgspec.Struct):
    """`tp_rank` is None if no rank is late, and `basis` if nothing can tell."""

    explanation: str
    ranks: list[RankLateness]
    basis: str | None
    run: str | None = None
    dp_rank: int | None = None
    pp_rank: int | None = None
    tp_rank: int | None = None
    cost_ms: float | None = None
    cost_share: float | None = None
    region: str | None = None
    layer: str | None = None
    # Whether it loses the time before the step's model is launched.
    on_host: bool = False


class _Measured(RankLateness):
    """Over the whole run, where `part` is None, or over one part of it."""

    part: int | None
    first_step: int
    last_step: int
    # The same for the ranks that were compared with each other.
    peers: int
    # What held the others up, and from how much that counts.
    cost_ms: float
    limit_ms: float
    typical_ms: float | None
    late: bool


def is_late(cost_ms: float, forward_ms: float) -> bool:
    return cost_ms >= max(MIN_LATE_MS, LATE_SHARE * forward_ms)


def late_rank(database: Database) -> Lateness:
    """It needs the table `host_samples`."""
    database.run(_EAGER)
    sizes = database.value(f"""SELECT list(ranks) FROM (SELECT count(DISTINCT tp_rank) AS ranks
        FROM firsts GROUP BY {_GROUP} HAVING ranks > 1)""")
    if not sizes:
        return Lateness(NO_PEERS, [], None)
    rows = [row for basis in BASES for row in _measure(database, basis)]
    whole = [row for row in rows if row.part is None]
    ranks = msgspec.convert(msgspec.to_builtins(whole), list[RankLateness])
    for basis in BASES:
        if late := [row for row in rows if row.late and row.basis == basis]:
            return _name_the_latest(database, late, rows, ranks)
    return Lateness(_why_none(whole, sizes), ranks, whole[0].basis if whole else None)


def _measure(database: Database, basis: str) -> list[_Measured]:
    def above_peers(column: str) -> str:
        return f"({column} - (sum_{column} - {column}) / (ranks - 1))"

    database.run(f"""
        CREATE OR REPLACE TABLE lateness AS
        WITH early AS ({BASES[basis]}),
        together AS (
            SELECT {_GROUP}, node, step, count(*) AS ranks, sum(early_ms) AS sum_early_ms,
                sum(idle_ms) AS sum_idle_ms, sum(preparing_ms) AS sum_preparing_ms
            FROM early GROUP BY ALL HAVING count(*) > 1
        ), groups AS (
            SELECT {_GROUP}, node, row_number() OVER (ORDER BY {_GROUP}, node) AS peers,
                min(step) AS first, max(step) + 1 - min(step) AS span,
                least({_MAX_PARTS}, greatest(1, count(*) // 24)) AS parts
            FROM together GROUP BY {_GROUP}, node
        )
        SELECT {_GROUP}, peers, tp_rank, step, (step - first) * parts // span AS part, forward_ms,
            0 - {above_peers("early_ms")} AS late_ms, coalesce(clock = 'host', false) AS on_cpu,
            least(late_ms + {above_peers("preparing_ms")}, {above_peers("idle_ms")}) AS cost_ms
        FROM early JOIN together USING ({_GROUP}, node, step) JOIN groups USING ({_GROUP}, node)""")
    query = f"""
        WITH limits AS (
            SELECT {_GROUP}, peers, median(forward_ms) AS typical_ms,
                greatest({LATE_SHARE} * typical_ms, if(bool_or(on_cpu),
                    greatest({_MIN_LATE_MS_ON_CPU}, any_value(wait_share) * typical_ms),
                    {MIN_LATE_MS})) AS limit_ms
            FROM lateness LEFT JOIN ({_SHARED_CPU_WAIT}) USING ({_GROUP}) GROUP BY {_GROUP}, peers
        ), measured AS (
            SELECT peers, tp_rank, part, count(*) AS steps, median(late_ms) AS late_ms,
                median(cost_ms) AS cost_ms, avg((cost_ms >= limit_ms / 2)::INTEGER) AS consistency,
                min(step) AS first_step, max(step) AS last_step
            FROM lateness JOIN limits USING (peers)
            GROUP BY GROUPING SETS ((peers, tp_rank), (peers, tp_rank, part))
        )
        SELECT *, $basis AS basis, consistency >= {_CONSISTENT_SHARE} AND cost_ms >= limit_ms
            * if(part IS NOT NULL AND steps < {_LONG_PART_STEPS}, 2, 1) AS late
        FROM measured JOIN limits USING (peers)
        WHERE steps >= if(part IS NULL, {_MIN_STEPS}, {_MIN_PART_STEPS})
        ORDER BY peers, tp_rank, part"""
    return database.read(_Measured, query, basis=basis)


def _name_the_latest(
    database: Database, late: list[_Measured], rows: list[_Measured], ranks: list[RankLateness]
) -> Lateness:
    worst = max(late, key=lambda row: (row.part is None, row.cost_ms))
    text = f"Rank {worst.tp_rank} is late"
    if worst.part is not None:
        own = [row for row in late if row.place == worst.place]
        worst.first_step, worst.last_step = own[0].first_step, own[-1].last_step
        text += f" from about step {worst.first_step:,} to {worst.last_step:,}"
    how = "it starts after the others by" if worst.basis == "arrival" else "the others wait"
    share = round(worst.cost_ms / worst.typical_ms, 6) if worst.typical_ms else None
    text += f": {how} {worst.cost_ms:.2f} ms a forward"
    text += "." if share is None else f" ({share:.0%} of one)."
    on_host = any(
        (row.basis, row.place, row.part is None) == ("arrival", worst.place, worst.part is None)
        and row.cost_ms >= worst.cost_ms / 2
        for row in rows
    )
    region, layer = (None, None) if on_host else _slowest_regions(database, worst)
    if on_host:
        text += " It loses the time on the host, before the step's model is launched."
    elif region:
        text += f" It loses the time in {region_name(region)}"
        text += f", most of all `{layer}`." if layer else "."
    else:
        text += " No one timed region accounts for it."
    if others := {row.place for row in late} - {worst.place}:
        text += f" Other ranks late for some or all of the run: {len(others)}."
    place = worst.run, worst.dp_rank, worst.pp_rank, worst.tp_rank
    return Lateness(text, ranks, worst.basis, *place, worst.cost_ms, share, region, layer, on_host)


def _slowest_regions(database: Database, late: _Measured) -> tuple[str | None, str | None]:
    """The region, and the single layer's, in which the late rank loses the most against its peers.

    Neither is named for less than a quarter of the lateness.
    """
    keys = ("run", "dp_rank", "pp_rank", "tp_rank", "first_step", "last_step", "cost_ms")
    region, layer = database.value(
        """
        WITH times AS (
            SELECT step, region, tp_rank = $tp_rank AS is_late, coalesce(self_ms, total_ms) AS ms
            FROM regions_of(every_rank)
            WHERE run = $run AND dp_rank = $dp_rank AND pp_rank = $pp_rank
                AND step BETWEEN $first_step AND $last_step AND NOT is_collective(region)
                AND step IN (SELECT step FROM eager WHERE run = $run)
        ), paired AS (
            SELECT region, avg(ms) FILTER (is_late) - avg(ms) FILTER (NOT is_late) AS extra_ms
            FROM times GROUP BY region, step
        )
        SELECT [first(region ORDER BY ms DESC, region) FILTER (NOT is_per_layer(region)),
            first(region ORDER BY ms DESC, region) FILTER (is_per_layer(region))]
        FROM (SELECT region, median(extra_ms) AS ms FROM paired GROUP BY region)
        WHERE ms >= $cost_ms / 4""",
        **{key: getattr(late, key) for key in keys},
    )
    return region, layer


def _why_none(whole: list[_Measured], group_sizes: list[int]) -> str:
    if not whole:
        return (
            f"Cannot tell whether a rank is late: fewer than {_MIN_STEPS} steps have, for two "
            "ranks, either a fully timed tp.all_reduce or start times from one host. Keep "
            "tp.all_reduce in BI100_PROFILE_FILTER. Inside CUDA graphs, `vllm-probe capture` shows "
            "each rank's wait."
        )
    judged = len({row.group for row in whole})
    rows = [row for row in whole if row.basis == whole[0].basis]
    steps = max(row.steps for row in rows)
    if rows[0].basis == "collective_wait":
        text = f"No rank is consistently late, by the waits in all-reduce over {steps:,} steps."
    else:
        last = max(rows, key=lambda row: row.late_ms)
        text = f"No rank starts its steps consistently late, over {steps:,} steps."
        if last.late_ms >= last.limit_ms > 2 * last.cost_ms:
            text = (
                f"Rank {last.tp_rank} enters its steps {last.late_ms:.2f} ms after the others, but "
                "its device does not wait for that, so it holds nobody up."
            )
        text += (
            " A rank that is slow inside the forward cannot be seen, because tp.all_reduce is not "
            "fully timed. `vllm-probe capture` shows each rank's wait."
        )
        if len(rows) < sum(group_sizes) or len({row.peers for row in rows}) > judged:
            text += " Ranks on different hosts were not compared."
    if judged < len(group_sizes):
        text += f" Only {judged} of the {len(group_sizes)} tensor-parallel groups could be judged."
    return text
