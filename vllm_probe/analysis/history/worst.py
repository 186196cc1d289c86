"""The worst steps that rollups keep whole, and their causes in words."""

import msgspec

from vllm_probe.analysis.history.totals import Totals
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.formats import layout
from vllm_probe.formats.record import Record
from vllm_probe.formats.rollup import HostTimes, Source, Worst
from vllm_probe.wording import (
    STEP_CAUSES,
    date_and_time,
    milliseconds,
    whole,
)

_SHOWN = 10


def section(totals: Totals, workers: list[Source], phase: str | None) -> Section:
    rows = [row for row in slow_forwards(totals, workers) if phase in (None, row["phase"])][:_SHOWN]
    # A step is slow on all of its ranks together, so one of each stage counts them.
    stages = {(s.run, s.dp_rank, s.pp_rank): totals.forwards[s] for s in reversed(workers)}.values()
    excess_ms = sum(forwards.slow_ms for forwards in stages)
    total_ms = sum(
        b.times.total_ms for f in stages for p in f.phases.values() for b in p.sizes.values()
    )
    counts: Row = {
        "count": sum(forwards.slow for forwards in stages),
        "excess_ms": round(excess_ms, 6),
        "time_share": round(excess_ms / total_ms, 6) if total_ms else None,
    }
    table = Table(
        "Slowest steps, against others of their size",
        ("began (UTC)", "phase", "tokens", "ms", "usual ms", "likely cause"),
        [
            (
                date_and_time(row["time_unix_us"], seconds=True),
                row["phase"],
                whole(row["tokens"]),
                milliseconds(row["forward_ms"]),
                milliseconds(row["typical_ms"]),
                row["explanation"],
            )
            for row in rows
        ],
    )
    # Rollups do not count slow steps by phase.
    return Section({"slowest": rows, "slow_steps": None if phase else counts}, table=table)


def slow_forwards(totals: Totals, workers: list[Source]) -> list[Row]:
    """The slowest first, with each step once. A rank that knows the cause speaks for it."""
    steps: dict[tuple[object, ...], Row] = {}
    found = [(source, worst) for source in workers for worst in totals.forwards[source].worst]
    found.sort(key=lambda pair: (pair[1].cause != "gc", _is_wait(pair[1]), -pair[1].excess_ms))
    for source, worst in found:
        if worst.cause != "none":
            row = _describe(totals, source, worst)
            steps.setdefault((source.run, source.dp_rank, source.pp_rank, row["step"]), row)
    return sorted(steps.values(), key=lambda row: (row["typical_ms"] or 0) - row["forward_ms"])


def _is_wait(worst: Worst) -> bool:
    return worst.cause == "unknown" or (worst.region or "").endswith("all_reduce")


def _describe(totals: Totals, source: Source, worst: Worst) -> Row:
    record = msgspec.json.decode(worst.row, type=Record)
    facts, cause, rank = record.metadata, worst.cause, source.tp_rank
    counts = [facts.get(name) for name in ("prefill_tokens", "decode_tokens")]
    if cause != "gc" and _was_suspended(totals, source, worst):
        cause, text = "suspended", STEP_CAUSES["suspended"]
    elif cause == "gc":
        text = f"garbage collection took {int(facts['gc_us']) / 1000:.1f} ms on rank {rank}"
    elif cause == "region" and worst.region:
        text = f"most of it was in {region_name(worst.region)}"
    else:
        text = STEP_CAUSES.get(cause, "no one cause stands out")
    return {
        "run": source.run,
        "dp_rank": source.dp_rank,
        "pp_rank": source.pp_rank,
        "step": facts.get("step", record.forward_index),
        "phase": facts.get("phase", "unknown"),
        "time_unix_us": worst.time_unix_us,
        "tokens": sum(count for count in counts if type(count) is int) or None,
        "requests": facts.get("requests"),
        "context_len": facts.get("context_len"),
        "forward_ms": round(worst.ms, 6),
        "typical_ms": worst.usual_ms,
        "slow": True,
        "cause": cause,
        "tp_rank": rank if cause == "gc" else None,
        "region": worst.region if cause == "region" else None,
        "explanation": text,
    }


def _was_suspended(totals: Totals, source: Source, worst: Worst) -> bool:
    """Whether one of its engine's processes was suspended, in that period, for about so long."""
    return any(
        0.5 <= rollup.read(HostTimes).suspended_us / 1000 / worst.excess_ms <= 2
        for rollup in totals.rollups
        if rollup.first_us <= worst.time_unix_us <= rollup.last_us
        and (rollup.series, rollup.source.run) == (layout.HOST, source.run)
    )
