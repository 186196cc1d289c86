"""The steps that took far longer than the cost model expects of their batch, and why.

ledger/slow_rule.py says which are slow. Only those are counted, or make a finding. The table of
the worst also takes steps from half of that limit, so that a 40 ms pause in a 30 ms step shows.
"""

import math
from collections.abc import Callable
from statistics import fmean

from msgspec import Struct

from vllm_probe.analysis.read.costs import WORK
from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.stall import Stall
from vllm_probe.ledger.cost import CostModel, Work
from vllm_probe.ledger.slow_rule import is_slow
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

SHOWN = 10
# A cause must account for this much of the extra time.
_EXPLAINED_SHARE = 0.5
# A cold start is expected, and causes/ has the findings for the others.
_TOLD_ELSEWHERE = ("cold", "prefill", "host", "suspended")
_STEP = "run, dp_rank, pp_rank, step"
# The slow forwards that the server saved, by those four.
_Stalls = dict[tuple[object, ...], list[Stall]]

# No bound of the model's is below `expected_ms`, so the other steps cannot be listed.
_SUSPECTS = f"""
SELECT {_STEP}, phase, time_unix_us, tokens, requests, context_len, forward_ms, model, {WORK}
FROM priced_steps WHERE step IN (SELECT unnest($stalled::BIGINT[]))
    OR coalesce(forward_ms >= slow_from_ms(expected_ms) / 2, model IN (SELECT model FROM prices))
"""

_IN_ENGINE = f"""
SELECT cause, held_tokens, streams, host_ms, suspended_ms, cold, began_unix_us
FROM worst LEFT JOIN (
    SELECT run, dp_rank, forward_step AS step, cause, held_tokens, streams, host_ms, suspended_ms,
        end_unix_us - (end_us - start_us) AS began_unix_us
    FROM all_step_times WHERE forward_step IN (SELECT step FROM worst)
) USING (run, dp_rank, step) LEFT JOIN (SELECT *, true AS cold FROM cold_steps) USING ({_STEP})
QUALIFY row_number() OVER (PARTITION BY place) = 1 ORDER BY place
"""

# Every rank's record of each of the worst steps, and of the nearest steps that should take as long.
_NEARBY = f"""
CREATE VIEW worst AS SELECT rowid AS place, * FROM listed;
CREATE TABLE nearby AS
WITH near AS (
    SELECT place, {_STEP}, true AS itself FROM worst
    UNION ALL
    SELECT place, w.run, w.dp_rank, w.pp_rank,
        unnest(arg_min(p.step, abs(p.step - w.step - 0.25), 40)), false
    FROM worst w JOIN priced_steps p USING (model, dp_rank, phase)
    WHERE p.step <> w.step AND expected_ms BETWEEN usual_ms / 1.2 AND usual_ms * 1.2
    GROUP BY place, w.run, w.dp_rank, w.pp_rank
)
SELECT place, itself, tp_rank, host, coalesce(monotonic_us, time_unix_us) AS entered_us, clock,
    device_gap_ms, coalesce(gc_ms, 0) AS gc_ms, regions
FROM every_rank JOIN near USING ({_STEP})
"""

_EXTRA_BY_REGION = """
SELECT place, tp_rank, region, is_collective(region) AS collective,
    bool_and(self_ms IS NULL) AND region = 'model.forward' AS whole,
    max(coalesce(self_ms, total_ms)) FILTER (itself)
        - coalesce(median(coalesce(self_ms, total_ms)) FILTER (NOT itself), 0) AS extra_ms
FROM regions_of(nearby)
WHERE NOT is_per_layer(region) AND place IN (SELECT place FROM nearby WHERE NOT itself)
GROUP BY place, tp_rank, region HAVING extra_ms IS NOT NULL
ORDER BY extra_ms DESC, tp_rank, region
"""


class _Step(Struct, kw_only=True):
    run: str
    dp_rank: int
    pp_rank: int
    step: int
    phase: str
    time_unix_us: int | None
    tokens: int | None
    requests: int | None
    context_len: int | None
    forward_ms: float
    typical_ms: float | None = None
    slow: bool = True

    @property
    def excess_ms(self) -> float:
        return self.forward_ms - (self.typical_ms or 0)


class SlowStep(_Step):
    cause: str
    explanation: str
    tp_rank: int | None = None
    region: str | None = None
    # When the engine's step began, which is the time that every finding gives for it.
    began_unix_us: int | None = None


class SlowCount(Struct):
    count: int
    excess_ms: float
    time_share: float | None

    @classmethod
    def of(cls, count: int, excess_ms: float, total_ms: float | None) -> "SlowCount":
        return cls(count, round(excess_ms, 6), round(excess_ms / total_ms, 6) if total_ms else None)


class SlowSteps(Struct):
    slowest: list[SlowStep]
    slow_steps: SlowCount | None


class _Suspect(_Step, kw_only=True):
    model: int | None
    decode_tokens: float
    decode_context: float
    prefill_tokens: float
    prefill_attention: float
    # What the cost model expects, if it was fitted to batches of this size.
    usual_ms: float | None = None

    @property
    def key(self) -> tuple[object, ...]:
        return self.run, self.dp_rank, self.pp_rank, self.step


class _InEngine(Struct):
    """What the ledger made of the engine's step."""

    cause: str | None
    held_tokens: int | None
    streams: int | None
    host_ms: float | None
    suspended_ms: float | None
    cold: bool | None
    began_unix_us: int | None


class _Rank(Struct):
    place: int
    tp_rank: int
    host: str | None
    entered_us: int | None
    clock: str | None
    device_gap_ms: float | None
    gc_ms: float


class _Extra(Struct):
    """How much longer than in the steps nearby a region took on one rank."""

    place: int
    tp_rank: int
    region: str
    collective: bool
    whole: bool
    extra_ms: float


def section(
    recording: Recording, models: dict[int, CostModel], several_runs: bool
) -> Section[SlowSteps]:
    """`models` is what `fit_costs` gave. The ledger must have run."""
    database = recording.database
    stalls: _Stalls = {}
    for stall in recording.stalls:
        if stall.kind == "slow_forward" and stall.step is not None and abs(stall.step) < 2**63:
            key = stall.run, stall.process.dp_rank or 0, stall.process.pp_rank or 0, stall.step
            stalls.setdefault(key, []).append(stall)
    listed, excesses_ms = [], []
    for step in database.read(_Suspect, _SUSPECTS, stalled=[key[-1] for key in stalls]):
        model = models.get(step.model or 0, CostModel())
        work, seen = Work(*(getattr(step, name) for name in Work._fields)), stalls.get(step.key)
        if model.covers(work):
            step.usual_ms = step.typical_ms = round(model.expected(work) or 0, 6)
        # The first step of its size has nothing to be compared with, but the server saw it be slow.
        elif seen and step.model and seen[-1].typical_seconds:
            step.typical_ms = round(1000 * seen[-1].typical_seconds, 6)
        bound_ms = model.at_most(work) or math.inf
        if slow := _is_slow(step.forward_ms, bound_ms):
            excesses_ms.append(step.forward_ms - (step.usual_ms or bound_ms))
        if slow or (_is_slow(2 * step.forward_ms, step.typical_ms) if step.typical_ms else seen):
            step.slow = not step.typical_ms or _is_slow(step.forward_ms, step.typical_ms)
            listed.append(step)
    listed.sort(key=lambda step: (-step.excess_ms, step.key))
    total_ms = database.value("SELECT sum(forward_ms) FROM batches")
    counts = SlowCount.of(len(excesses_ms), sum(excesses_ms), total_ms)
    rows = _with_causes(database, listed[:SHOWN], stalls) if listed else []
    return Section(SlowSteps(rows, counts), _findings(rows, counts), table(rows, several_runs))


def describe_collection(gc_ms: float, tp_rank: int) -> str:
    return f"garbage collection took {gc_ms:.1f} ms on rank {tp_rank}"


def _is_slow(ms: float, typical_ms: float) -> bool:
    return is_slow(1000 * ms, 1000 * typical_ms)


def _with_causes(database: Database, worst: list[_Suspect], stalls: _Stalls) -> list[SlowStep]:
    database.create_from("listed", _Suspect, worst)
    database.run(_NEARBY)
    ranks = database.read(_Rank, "FROM nearby WHERE itself ORDER BY tp_rank")
    extras = database.read(_Extra, _EXTRA_BY_REGION)
    return [
        _explain(
            step,
            engine,
            [row for row in ranks if row.place == place],
            [row for row in extras if row.place == place],
            stalls.get(step.key, []),
        )
        for place, (step, engine) in enumerate(
            zip(worst, database.read(_InEngine, _IN_ENGINE), strict=True)
        )
    ]


def _started_late_ms(rank: _Rank, ranks: list[_Rank]) -> float:
    """How long after the others of its host a rank began. On a GPU its device must have waited."""
    others = [other for other in ranks if other.host == rank.host and other is not rank]

    def excess(own: float | None, theirs: list[float | None]) -> float:
        known = [each for each in theirs if each is not None]
        return own - fmean(known) if known and own is not None else 0.0

    late_ms = excess(rank.entered_us, [other.entered_us for other in others]) / 1000
    idle_ms = excess(rank.device_gap_ms, [other.device_gap_ms for other in others])
    return min(late_ms, idle_ms) if rank.clock == "cuda" else late_ms


def _explain(
    step: _Suspect, engine: _InEngine, ranks: list[_Rank], extras: list[_Extra], stalls: list[Stall]
) -> SlowStep:
    def because(
        cause: str, text: str, rank: int | None = None, region: str | None = None
    ) -> SlowStep:
        facts = {name: getattr(step, name) for name in _Step.__struct_fields__}
        return SlowStep(cause, text, rank, region, engine.began_unix_us, **facts)

    enough_ms = _EXPLAINED_SHARE * step.excess_ms
    paused = max(ranks, key=lambda rank: rank.gc_ms)
    if paused.gc_ms >= enough_ms > 0:
        return because("gc", describe_collection(paused.gc_ms, paused.tp_rank), paused.tp_rank)

    for stall in stalls:
        if frame := compiler_frame(stall):
            return because("compile", f"a compile, in {frame}", stall.process.tp_rank)
    for cause, lost_ms in (("host", engine.host_ms), ("suspended", engine.suspended_ms)):
        if engine.cause == cause and (lost_ms or 0) >= enough_ms:
            return because(cause, STEP_CAUSES[cause])

    for rank in ranks:
        if (late_ms := _started_late_ms(rank, ranks)) >= enough_ms > 0:
            text = f"a wait for rank {rank.tp_rank}, which started {late_ms:.1f} ms late"
            return because("rank_wait", text, rank.tp_rank)

    grown = [row for row in extras if row.extra_ms >= enough_ms and not row.whole]
    waits = [row for row in extras if row.collective]
    waits = [row for row in waits if row.region == waits[0].region]
    if waits and waits[0].extra_ms - max(waits[-1].extra_ms, 0) >= enough_ms:
        number = waits[-1].tp_rank
        region = next(
            (row.region for row in grown if row.tp_rank == number and not row.collective),
            None,
        )
        text = f"a wait for rank {number}"
        text += f", which was slow in {region_name(region)}" if region else ""
        return because("rank_wait", text, number, region)

    place = f"; its stack was at {stalls[0].where}" if stalls else ""
    # With others of its size to go by, a prefill is slow for some further reason.
    prefill = describe_prefill(engine.held_tokens or 0)
    held_up = engine.cause == "prefill" and step.usual_ms is None
    if held_up and engine.streams:
        return because(
            "prefill", f"{prefill} held up {counted(engine.streams, 'decoding request')}"
        )
    if engine.cold and step.model:
        return because("cold", f"the first {step.phase} forward, which runs cold{place}")
    if held_up:
        return because("prefill", prefill)
    if grown:
        top = grown[0]
        alone = len(ranks) > 1 and sum(row.region == top.region for row in grown) == 1
        text = f"{region_name(top.region)} took {top.extra_ms:.1f} ms more than usual"
        text += f" on rank {top.tp_rank}" if alone else ""
        return because("region", text + place, top.tp_rank if alone else None, top.region)
    return because("unknown", f"no one cause stands out{place}")


def _findings(rows: list[SlowStep], totals: SlowCount) -> list[Finding]:
    steps = [step for step in rows if step.slow and step.cause not in _TOLD_ELSEWHERE]
    if not steps:
        return []
    worst = steps[0]
    text = f"Step {worst.step:,} ({worst.phase}) took {duration(worst.forward_ms)}"
    if worst.typical_ms:
        text += f" where such a batch takes {duration(worst.typical_ms)}"
    text += f": {worst.explanation}."
    if began_us := worst.began_unix_us or worst.time_unix_us:
        text += f" It began at {time_of_day(began_us)}."
    if totals.count > 1:
        text += (
            f" In all, {totals.count:,} steps were slow for their batch, by "
            f"{duration(totals.excess_ms)} together."
        )
    return [Finding("slow_forward", text, problem=False)]


def table(
    rows: list[SlowStep], several_runs: bool, write_time: Callable[[int], str | None] = time_of_day
) -> Table:
    return Table(
        "Slowest steps, against others of their size",
        ("began (UTC)", "step", "phase", "tokens", "ms", "usual ms", "likely cause"),
        [
            (
                row.time_unix_us and write_time(row.began_unix_us or row.time_unix_us),
                f"{row.run} {row.step}" if several_runs else row.step,
                row.phase,
                whole(row.tokens),
                milliseconds(row.forward_ms),
                milliseconds(row.typical_ms),
                row.explanation,
            )
            for row in rows
        ],
    )
