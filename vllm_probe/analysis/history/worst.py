"""The worst steps that rollups keep whole, and their causes in words."""

from functools import partial

import msgspec

from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section
from vllm_probe.analysis.summary.slow_steps import SHOWN, SlowCount, SlowStep, SlowSteps, table
from vllm_probe.formats import layout
from vllm_probe.formats.record import Record
from vllm_probe.formats.rollup import HostTimes, Source, Worst
from vllm_probe.wording import (
    STEP_CAUSES,
    date_and_time,
)


def section(totals: RollupSums, workers: list[Source], phase: str | None) -> Section[SlowSteps]:
    rows = [row for row in slow_forwards(totals, workers) if phase in (None, row.phase)][:SHOWN]
    # A step is slow on all of its ranks together, so one of each stage counts them.
    stages = {(s.run, s.dp_rank, s.pp_rank): totals.forwards[s] for s in reversed(workers)}.values()
    counts = SlowCount.of(
        sum(forwards.slow for forwards in stages),
        sum(forwards.slow_ms for forwards in stages),
        sum(b.times.total_ms for f in stages for p in f.phases.values() for b in p.sizes.values()),
    )
    several_runs = len({source.run for source in workers}) > 1
    shown = table(rows, several_runs, partial(date_and_time, seconds=True))
    # Rollups do not count slow steps by phase.
    return Section(SlowSteps(rows, None if phase else counts), table=shown)


def slow_forwards(totals: RollupSums, workers: list[Source]) -> list[SlowStep]:
    """The slowest first, with each step once. A rank that knows the cause speaks for it."""
    steps: dict[tuple[object, ...], SlowStep] = {}
    found = [(source, worst) for source in workers for worst in totals.forwards[source].worst]
    found.sort(key=lambda pair: (pair[1].cause != "gc", _is_wait(pair[1]), -pair[1].excess_ms))
    for source, worst in found:
        if worst.cause != "none":
            row = _describe(totals, source, worst)
            steps.setdefault((source.run, source.dp_rank, source.pp_rank, row.step), row)
    return sorted(steps.values(), key=lambda row: -row.excess_ms)


def _is_wait(worst: Worst) -> bool:
    return worst.cause == "unknown" or (worst.region or "").endswith("all_reduce")


def _describe(totals: RollupSums, source: Source, worst: Worst) -> SlowStep:
    record = msgspec.json.decode(worst.row, type=Record)
    facts, cause, rank = record.metadata, worst.cause, source.tp_rank
    counts = {name: value for name, value in facts.items() if type(value) is int}
    if cause != "gc" and _was_suspended(totals, source, worst):
        cause, text = "suspended", STEP_CAUSES["suspended"]
    elif cause == "gc":
        text = f"garbage collection took {counts['gc_us'] / 1000:.1f} ms on rank {rank}"
    elif cause == "region" and worst.region:
        text = f"most of it was in {region_name(worst.region)}"
    else:
        text = STEP_CAUSES.get(cause, "no one cause stands out")
    return SlowStep(
        run=source.run,
        dp_rank=source.dp_rank,
        pp_rank=source.pp_rank,
        step=counts.get("step", record.forward_index),
        phase=str(facts.get("phase", "unknown")),
        time_unix_us=worst.time_unix_us,
        tokens=counts.get("prefill_tokens", 0) + counts.get("decode_tokens", 0) or None,
        requests=counts.get("requests"),
        context_len=counts.get("context_len"),
        forward_ms=round(worst.ms, 6),
        typical_ms=worst.usual_ms,
        cause=cause,
        tp_rank=rank if cause == "gc" else None,
        region=worst.region if cause == "region" else None,
        explanation=text,
    )


def _was_suspended(totals: RollupSums, source: Source, worst: Worst) -> bool:
    """Whether one of its engine's processes was suspended, in that period, for about so long."""
    return any(
        0.5 <= rollup.read(HostTimes).suspended_us / 1000 / worst.excess_ms <= 2
        for rollup in totals.rollups
        if rollup.first_us <= worst.time_unix_us <= rollup.last_us
        and (rollup.series, rollup.source.run) == (layout.HOST, source.run)
    )
