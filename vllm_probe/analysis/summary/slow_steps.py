"""The steps that took far longer than others of their shape, and why.

ledger/slow_rule.py says which are slow. Only those are counted, or make a finding. The table of
the worst also takes steps from half of that limit, so that a 40 ms pause in a 30 ms step shows.
"""

from statistics import fmean

import msgspec

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.stall import Stall
from vllm_probe.ledger.slow_rule import MIN_ALIKE, SIZE_BAND_SPREAD
from vllm_probe.ledger.step import compiler_frame
from vllm_probe.wording import (
    STEP_CAUSES,
    counted,
    describe_prefill,
    duration,
    milliseconds,
    time_of_day,
    whole,
)

_SHOWN = 10
# A cause must account for this much of the extra time.
_EXPLAINED_SHARE = 0.5
# A cold start is expected, and delays.py has the findings for the others.
_TOLD_ELSEWHERE = ("cold", "prefill", "host", "suspended")
_KEYS = ("run", "dp_rank", "pp_rank", "step")
_SHOWN_KEYS = (
    "phase",
    "time_unix_us",
    "tokens",
    "requests",
    "context_len",
    "forward_ms",
    "typical_ms",
)
_STEP = ", ".join(_KEYS)

# A shape too rare to have a typical time is judged by a wider one. A batch that could not be read
# has no shape.
_JUDGED = f"""
CREATE OR REPLACE TABLE judged AS
WITH shaped AS (
    SELECT *, hash(run, pp_rank, phase, detail, shape(tokens, NULL, NULL, 1, 1)) AS wide,
        hash(wide, shape(tokens, requests, context_len, 0.25, 1)) AS narrow
    FROM stage_steps WHERE is_serving(phase) AND forward_ms IS NOT NULL AND step IS NOT NULL
), by_narrow AS (
    SELECT narrow, median(forward_ms) AS narrow_ms FROM shaped WHERE NOT batch_unread
    GROUP BY ALL HAVING count(*) >= {MIN_ALIKE}
), by_wide AS (
    SELECT wide, median(forward_ms) AS wide_ms FROM shaped WHERE NOT batch_unread
    GROUP BY ALL HAVING count(*) >= {MIN_ALIKE}
)
SELECT *, coalesce(narrow_ms, wide_ms) AS usual_ms,
    forward_ms >= slow_from_ms(coalesce(narrow_ms, {SIZE_BAND_SPREAD} * wide_ms)) AS slow,
    slow OR forward_ms >= slow_from_ms(narrow_ms) / 2 AS notable
FROM shaped LEFT JOIN by_narrow USING (narrow) LEFT JOIN by_wide USING (wide)
"""

# The first step of a shape has nothing to be compared with, but the server saw that it was slow.
_WORST = f"""
CREATE OR REPLACE TABLE worst AS
WITH chosen AS (
    SELECT *, coalesce(usual_ms, if(batch_unread, NULL, seen_ms)) AS typical_ms,
        forward_ms - typical_ms AS excess_ms,
        coalesce(forward_ms >= slow_from_ms(typical_ms), true) AS is_slow
    FROM judged LEFT JOIN (
        SELECT {_STEP}, arg_max(seen_ms, rowid) AS seen_ms, true AS seen
        FROM slow_forwards GROUP BY ALL
    ) USING ({_STEP})
    WHERE notable OR (seen AND coalesce(forward_ms >= slow_from_ms(typical_ms) / 2, true))
)
SELECT *, row_number() OVER (ORDER BY coalesce(excess_ms, forward_ms) DESC, {_STEP}) AS place
FROM chosen QUALIFY place <= {_SHOWN}
"""

_WITH_CAUSES = f"""
FROM worst LEFT JOIN (
    SELECT run, dp_rank, forward_step AS step, cause, held_tokens, streams, host_ms, suspended_ms
    FROM all_step_times
) USING (run, dp_rank, step) LEFT JOIN (SELECT *, true AS cold FROM cold_steps) USING ({_STEP})
ORDER BY place
"""

# Every rank's record of each of the worst steps, and of the nearest steps of its shape.
_NEARBY = f"""
CREATE OR REPLACE TABLE nearby AS
WITH near AS (
    SELECT place, w.run, w.dp_rank, w.pp_rank, j.step, j.step = w.step AS itself
    FROM worst w JOIN judged j ON j.wide = w.wide AND j.dp_rank = w.dp_rank
    WHERE w.narrow_ms IS NULL OR j.narrow = w.narrow
    QUALIFY row_number() OVER (PARTITION BY place ORDER BY abs(j.step - w.step), j.step) <= 41
)
SELECT place, itself, id, tp_rank, host, coalesce(monotonic_us, time_unix_us) AS entered_us, clock,
    device_gap_ms, gc_ms, regions
FROM every_rank JOIN near USING ({_STEP})
"""

_EXTRA_BY_REGION = """
SELECT place, tp_rank, region, is_collective(region) AS collective,
    bool_and(self_ms IS NULL) AND region = 'model.forward' AS whole,
    max(coalesce(self_ms, total_ms)) FILTER (itself)
        - coalesce(median(coalesce(self_ms, total_ms)) FILTER (NOT itself), 0) AS extra_ms
FROM regions_of(nearby)
WHERE NOT is_per_layer(region) AND place IN (SELECT place FROM worst WHERE usual_ms IS NOT NULL)
GROUP BY place, tp_rank, region HAVING extra_ms IS NOT NULL
ORDER BY extra_ms DESC, tp_rank, region
"""


class SlowForward(msgspec.Struct, frozen=True):
    """A forward that the server found slow."""

    run: str
    dp_rank: int
    pp_rank: int
    step: int | None
    # What the server took for typical of its shape.
    seen_ms: float | None

    @classmethod
    def of(cls, stall: Stall) -> "SlowForward":
        ranks = stall.process.dp_rank or 0, stall.process.pp_rank or 0
        return cls(
            stall.run, *ranks, stall.step, stall.typical_seconds and 1000 * stall.typical_seconds
        )


def judge_steps(database: Database) -> None:
    """Make the table `judged`: each step, with the usual time of its shape."""
    database.run(_JUDGED)


def section(recording: Recording, several_runs: bool) -> Section:
    """`judge_steps` must have run first."""
    rows, totals = _query(recording)
    found = _findings(rows, totals)
    return Section({"slowest": rows, "slow_steps": totals}, found, _table(rows, several_runs))


def _query(recording: Recording) -> tuple[list[Row], Row]:
    """The worst few steps, and how many were slow and what they cost in all."""
    raw_reader(recording)
    database = recording.database
    totals = database.row("""
        SELECT count(*) FILTER (slow) AS count,
            coalesce(sum(forward_ms - usual_ms) FILTER (slow), 0) AS excess_ms,
            excess_ms / nullif(sum(forward_ms), 0) AS time_share,
            bool_or(notable) AS notable
        FROM judged""")
    stalls = [s for s in recording.stalls if s.kind == "slow_forward" and s.step is not None]
    database.create_from("slow_forwards", SlowForward, list(map(SlowForward.of, stalls)))
    if not totals.pop("notable") and not stalls:
        return [], totals
    database.run(_WORST)
    database.run(_NEARBY)
    ranks = database.rows("""
        SELECT place, tp_rank, host, entered_us, clock, device_gap_ms, gc_ms
        FROM nearby WHERE itself ORDER BY tp_rank""")
    extras = database.rows(_EXTRA_BY_REGION)
    return [
        {key: step[key] for key in (*_KEYS, *_SHOWN_KEYS)}
        | {"slow": step["is_slow"]}
        | _cause(
            step,
            [row for row in ranks if row["place"] == step["place"]],
            [row for row in extras if row["place"] == step["place"]],
            stalls,
        )
        for step in database.rows(_WITH_CAUSES)
    ], totals


def _started_late_ms(rank: Row, ranks: list[Row]) -> float:
    """How long after the others of its host a rank began. On a GPU its device must have waited."""
    others = [other for other in ranks if other["host"] == rank["host"] and other is not rank]

    def excess(key: str) -> float:
        known = [other[key] for other in others if other[key] is not None]
        return rank[key] - fmean(known) if known and rank[key] is not None else 0.0

    late_ms = excess("entered_us") / 1000
    return min(late_ms, excess("device_gap_ms")) if rank["clock"] == "cuda" else late_ms


def _cause(step: Row, ranks: list[Row], extras: list[Row], stalls: list[Stall]) -> Row:
    def because(cause: str, text: str, rank: int | None = None, region: str | None = None) -> Row:
        return {"cause": cause, "tp_rank": rank, "region": region, "explanation": text}

    enough_ms = _EXPLAINED_SHARE * (step["excess_ms"] or step["forward_ms"])
    paused = max(ranks, key=lambda rank: rank["gc_ms"] or 0)
    if (paused["gc_ms"] or 0) >= enough_ms > 0:
        text = f"garbage collection took {paused['gc_ms']:.1f} ms on rank {paused['tp_rank']}"
        return because("gc", text, paused["tp_rank"])

    sampled = [
        stall
        for stall in stalls
        if all(getattr(SlowForward.of(stall), key) == step[key] for key in _KEYS)
    ]
    for stall in sampled:
        if frame := compiler_frame(stall):
            return because("compile", f"a compile, in {frame}", stall.process.tp_rank)
    if step["cause"] in ("host", "suspended") and step[f"{step['cause']}_ms"] >= enough_ms:
        return because(step["cause"], STEP_CAUSES[step["cause"]])

    for rank in ranks:
        if (late_ms := _started_late_ms(rank, ranks)) >= enough_ms > 0:
            text = f"a wait for rank {rank['tp_rank']}, which started {late_ms:.1f} ms late"
            return because("rank_wait", text, rank["tp_rank"])

    grown = [row for row in extras if row["extra_ms"] >= enough_ms and not row["whole"]]
    waits = [row for row in extras if row["collective"]]
    waits = [row for row in waits if row["region"] == waits[0]["region"]]
    if waits and waits[0]["extra_ms"] - max(waits[-1]["extra_ms"], 0) >= enough_ms:
        number = waits[-1]["tp_rank"]
        region = next(
            (row["region"] for row in grown if row["tp_rank"] == number and not row["collective"]),
            None,
        )
        text = f"a wait for rank {number}"
        text += f", which was slow in {region_name(region)}" if region else ""
        return because("rank_wait", text, number, region)

    place = f"; its stack was at {sampled[0].where}" if sampled else ""
    # With others of its shape to go by, a prefill is slow for some further reason.
    held_up = step["cause"] == "prefill" and step["usual_ms"] is None
    if held_up and step["streams"]:
        waiting = counted(step["streams"], "decoding request")
        return because("prefill", f"{describe_prefill(step['held_tokens'])} held up {waiting}")
    if step["cold"] and not step["batch_unread"]:
        return because("cold", f"the first {step['phase']} forward, which runs cold{place}")
    if held_up:
        return because("prefill", describe_prefill(step["held_tokens"]))
    if grown:
        top = grown[0]
        alone = len(ranks) > 1 and sum(row["region"] == top["region"] for row in grown) == 1
        text = f"{region_name(top['region'])} took {top['extra_ms']:.1f} ms more than usual"
        text += f" on rank {top['tp_rank']}" if alone else ""
        return because("region", text + place, top["tp_rank"] if alone else None, top["region"])
    return because("unknown", f"no one cause stands out{place}")


def _findings(rows: list[Row], totals: Row) -> list[Finding]:
    steps = [step for step in rows if step["slow"] and step["cause"] not in _TOLD_ELSEWHERE]
    if not steps:
        return []
    worst = steps[0]
    text = f"Step {worst['step']:,} ({worst['phase']}) took {duration(worst['forward_ms'])}"
    if worst["typical_ms"]:
        text += f" where such a batch takes {duration(worst['typical_ms'])}"
    text += f": {worst['explanation']}."
    if totals["count"] > 1:
        text += (
            f" In all, {totals['count']:,} steps were slow for their batch, by "
            f"{duration(totals['excess_ms'])} together."
        )
    return [Finding("slow_forward", text, problem=False)]


def _table(rows: list[Row], several_runs: bool) -> Table:
    return Table(
        "Slowest steps, against others of their shape",
        ("began (UTC)", "step", "phase", "tokens", "ms", "usual ms", "likely cause"),
        [
            (
                time_of_day(row["time_unix_us"]),
                f"{row['run']} {row['step']}" if several_runs else row["step"],
                row["phase"],
                whole(row["tokens"]),
                milliseconds(row["forward_ms"]),
                milliseconds(row["typical_ms"]),
                row["explanation"],
            )
            for row in rows
        ],
    )
