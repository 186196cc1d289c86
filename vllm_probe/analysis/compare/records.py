"""Reduces two inputs' raw records to the sums that rollups hold."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vllm_probe.analysis.compare.changes import BLOCKS, Series, Spread, Sums
from vllm_probe.analysis.history.baseline import WHOLE_FORWARD, Groups, Kind
from vllm_probe.analysis.read.database import Database
from vllm_probe.formats.record import Metadata
from vllm_probe.formats.rollup import SCALE, add_by_key
from vllm_probe.rollups.groups import Spreads, count_forwards, work_of

SIDES = ("base", "new")
# Of more steps of one kind, about so many are taken at random. More would take long and add little.
_MAX_STEPS = 50_000
_BATCH = (
    "requests", "prefill_tokens", "decode_tokens", "context_len", "padded_tokens",
    "decode_context", "prefill_attention",
)  # fmt: skip
_STEP = "side, run, dp_rank, pp_rank, step, phase, detail"

# Self times are comparable only if both sides have them and time the same children. A step is as
# slow as its slowest rank, but a collective's own cost shows on the rank that waited least.
_TAKEN_STEPS = f"""
CREATE TABLE taken_steps AS
WITH taken AS (
    SELECT *, ntile({BLOCKS}) OVER (kind ORDER BY run, step, dp_rank, pp_rank) - 1 AS block
    FROM compared_steps WINDOW kind AS (PARTITION BY side, phase, detail)
    QUALIFY hash(step) % ceil(count(*) OVER kind / {_MAX_STEPS})::UBIGINT = 0
), times AS (
    SELECT {_STEP}, unnest(map_keys(regions)) AS region,
        unnest(map_values(regions), recursive := true)
    FROM compared SEMI JOIN taken USING ({_STEP})
), names AS (
    SELECT phase, detail, region, count(DISTINCT side) = 2 AS on_both,
        bool_and(is_per_layer(region) OR (on_both AND count(self_ms) = count(*)))
            OVER (PARTITION BY phase, detail) AS by_self
    FROM times GROUP BY phase, detail, region
), ranks AS (
    SELECT {_STEP}, region, if(is_collective(region), min(ms), max(ms)) AS ms FROM (
        SELECT *, if(by_self, self_ms, total_ms) AS ms
        FROM times JOIN names USING (phase, detail, region) WHERE on_both
    ) WHERE ms > 0 GROUP BY {_STEP}, region
)
FROM taken LEFT JOIN (
    SELECT {_STEP}, list(region) AS names, list(ms) AS times FROM ranks GROUP BY ALL
) USING ({_STEP})
"""


def find_steps(database: Database) -> list[str]:
    """Make the table `compared_steps`, with the facts that both sides have. Returns caveats."""

    def sides_with(condition: str) -> int:
        queries = (f"SELECT bool_or({condition}) FROM {side}.forwards" for side in SIDES)
        return sum(bool(database.value(query)) for query in queries)

    notes, known, time = [], set(_BATCH), "forward_ms"
    if sides_with("tokens IS NOT NULL OR batch_unread") < len(SIDES):
        known.clear()
        notes.append(
            "An input has no token counts, so forwards are matched by phase alone, and a change "
            "of traffic can look like a regression."
        )
    if sides_with("decode_context IS NOT NULL") < len(SIDES):
        known -= {"decode_context", "prefill_attention"}
    if sides_with("forward_ms IS NOT NULL") < len(SIDES):
        time = "NULL::DOUBLE"
    elif sides_with("regions['step.execute'] IS NOT NULL") == 1:
        time = "regions['model.forward'].total_ms"
        notes.append("Only one input times whole steps, so model.forward stands for the forward.")
    sides = " UNION ALL ".join(
        f"""SELECT '{side}' AS side, run, dp_rank, pp_rank, coalesce(step, id) AS step, phase,
            detail OR (layered AND kind = 'record' AND NOT automatic) AS detail,
            {", ".join(_BATCH)}, {time} AS forward_ms, regions
        FROM {side}.warm WHERE is_serving(phase) AND NOT batch_unread"""
        for side in SIDES
    )
    batch = (f"max({name if name in known else 'NULL::BIGINT'}) AS {name}" for name in _BATCH)
    database.run(f"""
        CREATE VIEW compared AS {sides};
        CREATE TABLE compared_steps AS
        SELECT {_STEP}, {", ".join(batch)}, max(forward_ms) AS forward_ms
        FROM compared GROUP BY {_STEP};
        {_TAKEN_STEPS}""")
    return notes


def read_steps(
    database: Database, table: str, side: str, columns: str
) -> Iterator[tuple[Kind, Metadata, tuple[Any, ...]]]:
    """Each step of a table that has the columns of `compared_steps`, with some more of its own."""
    result = database.connection.execute(f"""
        SELECT phase, detail, pp_rank, {", ".join(_BATCH)}, {columns} FROM {table}
        WHERE side = '{side}' ORDER BY run, step, dp_rank, pp_rank""")
    while rows := result.fetchmany(2048):
        for row in rows:
            kind, batch = Kind(*row[:3]), dict(zip(_BATCH, row[3:], strict=False))
            facts = Metadata("", "", 0, kind.pp_rank, 0, 0, 0, kind.phase, "", kind.detail, **batch)
            yield kind, facts, row[3 + len(_BATCH) :]


def sum_records(database: Database, side: str) -> Sums:
    blocks, counted = [Groups() for _ in range(BLOCKS)], []
    steps = read_steps(database, "taken_steps", side, "block, forward_ms, names, times")
    for whole, facts, (block, forward_ms, names, times) in steps:
        regions = dict(zip(names or (), times or (), strict=True))
        timed = {WHOLE_FORWARD: forward_ms} if forward_ms else regions
        for name, ms in timed.items():
            kind, parts = whole._replace(timed=name), regions if forward_ms else {}
            groups = blocks[block].setdefault(kind, {})
            key = count_forwards(groups, facts, [ms])
            add_by_key(groups[key].shares, parts, SCALE / ms)
            counted.append((block, kind, key, facts, parts | {WHOLE_FORWARD: ms}))
    sums = Sums(blocks, defaultdict(list))
    # A forward's usual time is known only once they have all been counted.
    spreads = Spreads[tuple[int, Kind, int, str]]()
    for block, kind, key, facts, times in counted:
        work = work_of(facts)
        for region, ms in times.items():
            if expected_ms := sums.baseline.model(kind, region).expected(work):
                spreads.add((block, kind, key, region), facts, [ms], expected_ms)
    for (block, kind, key, region), counts in spreads.around_medians():
        series = Series(kind.phase, kind.detail, kind.timed if region == WHOLE_FORWARD else region)
        sums.spreads[series].append(Spread(block, (kind.pp_rank, key), counts))
    return sums
