"""The forwards that took far longer than others of their shape, and why."""

import re
from statistics import fmean

from vllm_probe.analysis.database import Database, Row
from vllm_probe.analysis.recording import Recording
from vllm_probe.schema.stall import Stall

SHOWN = 10
_SLOW_RATIO = 1.5
_MIN_EXCESS_MS = 1.0
_MIN_ALIKE = 5
# A cause must account for this much of the extra time.
_EXPLAINED_SHARE = 0.5
_COMPILER = re.compile(
    r"triton/(?:compiler|backends|runtime/(?:autotuner|build))|torch/_(?:dynamo|inductor)/"
    r"(?!eval_frame|output_code|utils|runtime/triton_heuristics.* in run$)|cpp_extension"
    r"|flashinfer/jit|deep_gemm.*jit| in _?(?:do_|jit_|pre)?compile\w*$"
)
_STAGE = "run = $run AND dp_rank = $dp_rank AND pp_rank = $pp_rank"
_KEYS = ("run", "dp_rank", "pp_rank", "step")


def slowest(recording: Recording) -> tuple[list[Row], Row]:
    """The worst few steps, and how many were slow and what they cost in all."""
    database = recording.database
    # A shape too rare to have a typical time is judged by a wider one, and by a wider margin.
    database.run(f"""
        CREATE OR REPLACE VIEW shaped AS
        SELECT *, shape(tokens, requests, context_len, 0.25, 1) AS shape,
            shape(tokens, NULL, NULL, 1, 1) AS wide_shape
        FROM stage_steps WHERE is_serving(phase) AND forward_ms IS NOT NULL AND step IS NOT NULL;
        CREATE OR REPLACE TABLE slow AS
        WITH narrow AS (
            SELECT run, pp_rank, phase, detail, shape, median(forward_ms) AS narrow_ms
            FROM shaped GROUP BY ALL HAVING count(*) >= {_MIN_ALIKE}
        ), wide AS (
            SELECT run, pp_rank, phase, detail, wide_shape, median(forward_ms) AS wide_ms
            FROM shaped GROUP BY ALL HAVING count(*) >= {_MIN_ALIKE}
        )
        SELECT *, coalesce(narrow_ms, wide_ms) AS typical_ms, forward_ms - typical_ms AS excess_ms
        FROM shaped LEFT JOIN narrow USING (run, pp_rank, phase, detail, shape)
            JOIN wide USING (run, pp_rank, phase, detail, wide_shape)
        WHERE forward_ms >= coalesce({_SLOW_RATIO} * narrow_ms, {3 * _SLOW_RATIO} * wide_ms)
            AND excess_ms >= {_MIN_EXCESS_MS}""")
    steps = database.rows(
        f"FROM slow ORDER BY excess_ms DESC, run, dp_rank, pp_rank, step LIMIT {SHOWN}"
    )
    totals = database.row("""
        SELECT count(*) AS count, sum(excess_ms) AS excess_ms,
            sum(excess_ms) / (SELECT nullif(sum(forward_ms), 0) FROM shaped) AS time_share
        FROM slow""")
    stalls = [stall for stall in recording.stalls if stall.step is not None]
    steps += _first_of_their_shape(database, stalls, steps)
    steps.sort(key=lambda step: -(step["excess_ms"] or step["forward_ms"]))
    shown = (
        "phase",
        "time_unix_us",
        "tokens",
        "requests",
        "context_len",
        "forward_ms",
        "typical_ms",
    )
    return [
        {key: step[key] for key in (*_KEYS, *shown)} | _cause(database, step, stalls)
        for step in steps[:SHOWN]
    ], totals


def _stall_key(stall: Stall) -> tuple[object, ...]:
    return stall.run, stall.process.dp_rank or 0, stall.process.pp_rank or 0, stall.step


def _first_of_their_shape(database: Database, stalls: list[Stall], known: list[Row]) -> list[Row]:
    """Steps with nothing to be compared with, whose stack the server sampled as they were slow."""
    seen = {tuple(step[key] for key in _KEYS) for step in known}
    found = []
    sampled = (s for s in stalls if s.kind == "slow_forward" and 0 <= (s.step or 0) < 10**15)
    for stall in sorted(sampled, key=lambda stall: -stall.seconds)[: 4 * SHOWN]:
        if (key := _stall_key(stall)) not in seen:
            seen.add(key)
            typical_ms = stall.typical_seconds * 1000 if stall.typical_seconds else None
            found += database.rows(
                f"""SELECT *, $typical::DOUBLE AS typical_ms, forward_ms - typical_ms AS excess_ms
                FROM shaped WHERE {_STAGE} AND step = $step AND coalesce(excess_ms > 0, true)""",
                typical=typical_ms,
                **dict(zip(_KEYS, key, strict=True)),
            )
    return found


def _extra_by_region(database: Database, step: Row) -> list[Row]:
    """How much longer than in nearby steps of its shape each region took, on each rank."""
    shape = "shape" if step.get("narrow_ms") else "wide_shape"
    alike = database.row(
        f"""SELECT min_by(step, abs(step - $step), 41) AS steps FROM shaped
        WHERE {_STAGE} AND phase = $phase AND detail = $detail AND {shape} = $shape""",
        shape=step[shape],
        **{key: step[key] for key in (*_KEYS, "phase", "detail")},
    )["steps"]
    return database.rows(
        f"""
        WITH near AS (
            SELECT step, tp_rank, unnest(map_keys(regions)) AS region,
                unnest(map_values(regions), recursive := true)
            FROM every_rank WHERE {_STAGE} AND step BETWEEN $first AND $last
                AND list_contains($alike, step)
        )
        SELECT tp_rank, region, is_collective(region) AS collective,
            bool_and(self_ms IS NULL) AND region = 'model.forward' AS whole,
            max(coalesce(self_ms, total_ms)) FILTER (step = $step)
                - coalesce(median(coalesce(self_ms, total_ms)) FILTER (step <> $step), 0)
                AS extra_ms
        FROM near WHERE NOT is_per_layer(region) GROUP BY tp_rank, region
        HAVING extra_ms IS NOT NULL ORDER BY extra_ms DESC, tp_rank, region""",
        alike=alike,
        first=min(alike),
        last=max(alike),
        **{key: step[key] for key in _KEYS},
    )


def _cause(database: Database, step: Row, stalls: list[Stall]) -> Row:
    def because(cause: str, text: str, rank: int | None = None, region: str | None = None) -> Row:
        return {"cause": cause, "tp_rank": rank, "region": region, "explanation": text}

    enough_ms = _EXPLAINED_SHARE * (step["excess_ms"] or step["forward_ms"])
    ranks = database.rows(
        f"""SELECT tp_rank, host, time_unix_us, gc_ms, id IN (SELECT id FROM firsts) AS cold
        FROM every_rank WHERE {_STAGE} AND step = $step ORDER BY tp_rank""",
        **{key: step[key] for key in _KEYS},
    )
    paused = max(ranks, key=lambda rank: rank["gc_ms"] or 0)
    if (paused["gc_ms"] or 0) >= enough_ms > 0:
        text = f"garbage collection took {paused['gc_ms']:.1f} ms on rank {paused['tp_rank']}"
        return because("gc", text, paused["tp_rank"])

    key = tuple(step[name] for name in _KEYS)
    sampled = [s for s in stalls if s.kind == "slow_forward" and _stall_key(s) == key]
    for stall in sampled:
        if frame := next((f for f in reversed(stall.stack) if _COMPILER.search(f)), None):
            return because("compile", f"a compile, in {frame}", stall.process.tp_rank)

    timed = [rank for rank in ranks if rank["time_unix_us"] is not None]
    for rank in timed:
        others = [r["time_unix_us"] for r in timed if r["host"] == rank["host"] and r is not rank]
        if others and (late_ms := (rank["time_unix_us"] - fmean(others)) / 1000) >= enough_ms > 0:
            text = f"a wait for rank {rank['tp_rank']}, which started {late_ms:.1f} ms late"
            return because("rank_wait", text, rank["tp_rank"])

    extras = _extra_by_region(database, step) if step["typical_ms"] else []
    grown = [row for row in extras if row["extra_ms"] >= enough_ms and not row["whole"]]
    waiting = {row["tp_rank"] for row in grown if row["collective"]}
    late = [r for r in extras if r["collective"] and r["tp_rank"] not in waiting] if waiting else []
    if late:
        number = late[-1]["tp_rank"]
        region = next((row["region"] for row in grown if row["tp_rank"] == number), None)
        text = f"a wait for rank {number}" + (f", which was slow in {region}" if region else "")
        return because("rank_wait", text, number, region)

    place = f"; its stack was at {sampled[0].where}" if sampled else ""
    if ranks[0]["cold"]:
        return because("cold", f"the first {step['phase']} forward, which runs cold{place}")
    if grown:
        top = grown[0]
        alone = len(ranks) > 1 and sum(row["region"] == top["region"] for row in grown) == 1
        text = f"{top['region']} took {top['extra_ms']:.1f} ms more than usual"
        text += f" on rank {top['tp_rank']}" if alone else ""
        return because("region", text + place, top["tp_rank"] if alone else None, top["region"])
    return because("unknown", f"no one cause stands out{place}")
