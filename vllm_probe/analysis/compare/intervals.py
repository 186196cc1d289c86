"""The interval between decoding steps, and what its change is made of."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from vllm_probe.analysis.compare.changes import Sums
from vllm_probe.analysis.compare.records import SIDES, read_steps
from vllm_probe.analysis.history.baseline import Baseline, Groups, Kind
from vllm_probe.analysis.read.database import Database
from vllm_probe.formats.rollup import SCALE
from vllm_probe.ledger.slow_rule import REPORT_THRESHOLD_S, slow_from_s
from vllm_probe.rollups.groups import count_forwards, work_of


@dataclass(frozen=True)
class Interval:
    count: int
    p50_ms: float
    p99_ms: float
    mean_ms: float
    # The part of the mean that is the wait before sampling.
    sample_gap_ms: float | None


@dataclass(frozen=True)
class Intervals:
    base: Interval
    new: Interval
    change_ms: float
    # Parts that add up to it.
    split_ms: dict[str, float | None]


class _Steady(NamedTuple):
    """A side's means, with each stall at its usual time."""

    forward_ms: float
    gap_ms: float
    groups: Groups


def _of_side(side: str, sample_gaps: bool) -> str:
    """From the end of the step before to the end of each step that decodes, on one rank.

    Such a step had a request waiting on it, so idle time is never counted. A record has the gap
    before it, so a sampled log serves too.
    """
    return f"""
    SELECT '{side}' AS side, run, dp_rank, pp_rank, step, phase, interval_ms, wait_ms
    FROM (
        SELECT run, dp_rank, pp_rank, step, phase, decode_tokens,
            {"sample_gap_ms" if sample_gaps else "NULL::DOUBLE"} AS wait_ms, coalesce(
            device_gap_ms + step_ms(forward_ms, wait_ms),
            CASE WHEN step = lag(step) OVER steps + 1
                THEN (steady_us - lag(steady_us) OVER steps) / 1000 + step_ms(forward_ms, wait_ms)
                    - lag(step_ms(forward_ms, wait_ms)) OVER steps END,
            host_gap_since_previous_flush_ms + host_model_start_to_flush_ms) AS interval_ms
        FROM {side}.timeline SEMI JOIN (
            SELECT run, dp_rank, min(pp_rank) AS pp_rank,
                arg_min(tp_rank, [pp_rank, tp_rank]) AS tp_rank
            FROM {side}.firsts GROUP BY run, dp_rank
        ) USING (run, dp_rank, pp_rank, tp_rank)
        WINDOW steps AS (PARTITION BY run, dp_rank ORDER BY step)
    )
    WHERE coalesce(decode_tokens > 0, phase IN ('decode', 'mixed', 'unknown')) AND interval_ms >= 0
    """


def _sample_gaps_comparable(database: Database, notes: list[str]) -> bool:
    """Older records have the wait before sampling in no figure, which is not the same as none."""
    sides = [
        database.row(f"""
            SELECT count(sample_gap_ms) > 0 AS known, count(regions['step.sample']) > 0 AS samples
            FROM {side}.forwards""")
        for side in SIDES
    ]
    if any(s["known"] for s in sides) and any(s["samples"] and not s["known"] for s in sides):
        notes.append(
            "Only one input records the wait between the model and sampling, so both intervals "
            "leave it out."
        )
        return False
    return True


def measure_intervals(database: Database, sums: list[Sums], notes: list[str]) -> Intervals | None:
    """None unless both sides have decoding steps. The wait before sampling counts with the gap."""
    sample_gaps = _sample_gaps_comparable(database, notes)
    both = " UNION ALL ".join(_of_side(side, sample_gaps) for side in SIDES)
    database.run(f"""
        CREATE TABLE intervals AS
        SELECT *, interval_ms - forward_ms AS gap_ms FROM ({both})
        JOIN compared_steps USING (side, run, dp_rank, pp_rank, step, phase)
        WHERE forward_ms > 0""")
    sides = database.read(
        Interval,
        """SELECT count(*) AS count, median(interval_ms) AS p50_ms,
            quantile_cont(interval_ms, 0.99) AS p99_ms, avg(interval_ms) AS mean_ms,
            avg(wait_ms) AS sample_gap_ms
        FROM intervals GROUP BY side ORDER BY side""",
    )
    if len(sides) < len(SIDES):
        return None
    base, new = (_steady(database, s, own.baseline) for s, own in zip(SIDES, sums, strict=True))
    change_ms = sides[1].mean_ms - sides[0].mean_ms
    forwards_ms, gaps_ms = new.forward_ms - base.forward_ms, new.gap_ms - base.gap_ms
    # What the new traffic took, beyond what it would have at the base's speed.
    speed = Baseline(base.groups).change(new.groups)
    slower_ms = new.forward_ms * (1 - 1 / speed.ratio) if speed else None
    split = {
        "same_shape": slower_ms,
        "batch_mix": None if slower_ms is None else forwards_ms - slower_ms,
        # With no batches in common the two cannot be told apart.
        "same_shape_or_mix": forwards_ms if slower_ms is None else None,
        "gaps": gaps_ms,
        "stalls": change_ms - forwards_ms - gaps_ms,
    }
    rounded = {key: None if ms is None else round(ms, 4) + 0.0 for key, ms in split.items()}
    return Intervals(sides[0], sides[1], round(change_ms, 4) + 0.0, rounded)


def _steady(database: Database, side: str, own: Baseline) -> _Steady:
    """A forward or a gap is a stall if it alone would make a usual forward a slow one."""
    usual_gap_ms = database.value(f"SELECT median(gap_ms) FROM intervals WHERE side = '{side}'")
    groups, gaps_ms, totals_ms = Groups(), 0.0, defaultdict[tuple[Kind, int], float](float)
    for kind, facts, (ms, gap_ms) in read_steps(database, "intervals", side, "forward_ms, gap_ms"):
        usual_ms = own.model(kind).at_most(work_of(facts)) or ms
        slow_ms = 1000 * slow_from_s(usual_ms / 1000, REPORT_THRESHOLD_S)
        ms = ms if ms < slow_ms else usual_ms
        gaps_ms += gap_ms if usual_ms + gap_ms - usual_gap_ms < slow_ms else usual_gap_ms
        totals_ms[kind, count_forwards(groups.setdefault(kind, {}), facts, [ms])] += ms
    for (kind, key), ms in totals_ms.items():
        # The parts must add up, which means of logarithms do not.
        group = groups[kind][key]
        group.log_ms = SCALE * group.count * math.log(ms / group.count)
    return _Steady(sum(totals_ms.values()) / groups.forwards, gaps_ms / groups.forwards, groups)
