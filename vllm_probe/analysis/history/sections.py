"""A summary's sections from rollups. They have the keys and the wording of those from raw rows."""

from collections import defaultdict
from dataclasses import replace

import msgspec

from vllm_probe.analysis.history import worst
from vllm_probe.analysis.history.causes import latest_rank
from vllm_probe.analysis.history.sums import RollupSums, all_batches, quantiles
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import Part
from vllm_probe.analysis.read.reader import Reader
from vllm_probe.analysis.summary import (
    Summary,
    batch_sizes,
    delays,
    gpus,
    groups,
    latency,
    phases,
    ranks,
    regions,
    runs,
    scheduler,
    scope,
)
from vllm_probe.analysis.summary.batch_sizes import SizeBand
from vllm_probe.analysis.summary.section import Section
from vllm_probe.formats import layout
from vllm_probe.formats.launch import Visibility
from vllm_probe.formats.rollup import Batches, Phase, Source
from vllm_probe.rollups.forwards import NOT_SERVING
from vllm_probe.rollups.merging import merge
from vllm_probe.wording import iso_time

Workers = dict[Source, dict[str, Phase]]


class _RegionQuantiles(regions.RegionTime):
    self_p50_ms: float | None
    self_p99_ms: float | None
    self_max_ms: float | None


def from_rollups(
    recent: Summary,
    part: Part,
    reader: Reader,
    said: Visibility | None,
    notes: list[str],
) -> Summary:
    """Put the whole period's figures in the place of those of its latest raw records."""
    totals = RollupSums(part.rollups, losses=part.losses)
    workers = _selected(totals, part)
    pooled: dict[str, Phase] = defaultdict(Phase)
    for own in workers.values():
        for name, phase in own.items():
            # A copy, as merging keeps parts of what it is given.
            merge(pooled[name], msgspec.convert(msgspec.to_builtins(phase), Phase))
    by_phase = _phases(pooled, workers)
    rank_rows = _ranks(totals, workers)
    run_rows = _runs(workers, by_phase.main)
    engines = {(s.run, s.dp_rank) for s in totals.by_source(layout.SCHEDULER)}
    return replace(
        recent,
        scope=scope.describe(measure_scope(totals, part, notes)),
        runs=runs.describe(run_rows, len(run_rows)),
        latency=latency.describe(totals.latency(reader.flags.is_pooling)),
        delays=delays.section(reader),
        groups=groups.section(reader),
        scheduler=scheduler.describe(totals.steps, len(engines), reader.flags),
        phases=phases.describe(by_phase, recent.limits.data.bound),
        batch_sizes=batch_sizes.describe(_batch_sizes(pooled, by_phase)),
        regions=_regions(pooled, by_phase, said),
        ranks=_with_late_rank(
            ranks.describe(rank_rows, recent.ranks.data.lateness, totals.gpus), totals
        ),
        gpus=gpus.describe(totals.gpus),
        slow_steps=worst.section(totals, list(workers), part.selection.phase),
    )


def _selected(totals: RollupSums, part: Part) -> Workers:
    phase, rank = part.selection.phase, part.selection.rank
    workers = {
        source: {name: own for name, own in forwards.phases.items() if phase in (None, name)}
        for source, forwards in totals.forwards.items()
        if rank in (None, source.tp_rank)
    }
    if not any(workers.values()):
        given = part.selection.describe()
        raise InputError(
            f"No record matches {given}." if given else "An input has no automatic record."
        )
    return {source: own for source, own in workers.items() if own}


def _whole(own: dict[str, Phase]) -> Batches:
    return all_batches(batches for phase in own.values() for batches in phase.sizes.values())


def _ratio(amount: float, whole: float) -> float | None:
    return round(amount / whole, 6) if whole else None


def _rate(batches: Batches) -> float | None:
    tokens = batches.prefill_tokens + batches.decode_tokens
    return _ratio(1000 * tokens, batches.times.total_ms) or None


def _first_workers(workers: Workers) -> list[dict[str, Phase]]:
    """One of each engine, since all of an engine's workers report the same steps and tokens."""
    return list({(s.run, s.dp_rank): own for s, own in reversed(workers.items())}.values())


def _phases(pooled: dict[str, Phase], workers: Workers) -> phases.Phases:
    firsts = _first_workers(workers)
    every = {name: _whole({name: phase}) for name, phase in pooled.items()}
    total_ms, rows = sum(batches.times.total_ms for batches in every.values()), {}
    for name, batches in sorted(every.items(), key=lambda pair: (-pair[1].times.total_ms, pair[0])):
        times = batches.times
        work = all_batches(_whole({name: own[name]}) for own in firsts if name in own)
        rows[name] = phases.PhaseTimes(
            count=batches.forwards,
            **quantiles(times),
            mean_ms=_ratio(times.total_ms, times.count),
            time_share=_ratio(times.total_ms, total_ms),
            steps=work.forwards,
            tokens=work.prefill_tokens + work.decode_tokens or None,
            tokens_per_second=_rate(work),
        )
    return phases.Phases(rows)


def _batch_sizes(pooled: dict[str, Phase], by_phase: phases.Phases) -> list[SizeBand]:
    return [
        SizeBand(name, most // 2 + 1, most, count, ms["p50_ms"], ms["p99_ms"], _rate(batches))
        for name in by_phase.phases
        for most, batches in sorted(pooled[name].sizes.items())
        if most and (count := batches.times.count) and (ms := quantiles(batches.times))
    ]


def _regions(
    pooled: dict[str, Phase], by_phase: phases.Phases, said: Visibility | None
) -> Section[regions.Regions]:
    rows: list[regions.RegionTime] = []
    for name in by_phase.phases:
        own = [
            _RegionQuantiles(
                name,
                region,
                forwards=(count := times.self_times.count),
                calls=round(times.calls / count, 6),
                total_ms=round(times.total_ms / count, 6),
                self_ms=_ratio(times.self_times.total_ms, count),
                host_ms=_ratio(times.host_ms, count),
                share=_ratio(times.self_times.total_ms, pooled[name].detail_times.total_ms),
                scaled=times.scaled > 0,
                per_layer=False,
                **{f"self_{key}": ms for key, ms in quantiles(times.self_times).items()},
            )
            for region, times in sorted(pooled[name].regions.items())
        ]
        rows += sorted(own, key=lambda row: -(row.self_ms or 0))
    basis = None
    if (main := by_phase.main) is not None:
        times = pooled[main].detail_times
        basis = regions.Basis(times.count > 0, times.count, quantiles(times)["p50_ms"])
    return regions.describe(rows, said, main, basis)


def _ranks(totals: RollupSums, workers: Workers) -> list[ranks.Rank]:
    return [
        ranks.Rank(
            **msgspec.structs.asdict(source),
            count=(batches := _whole(own)).forwards,
            p50_ms=quantiles(batches.times)["p50_ms"],
            gc_ms=totals.forwards[source].gc_us / 1000,
        )
        for source, own in workers.items()
    ]


def _with_late_rank(section: Section[ranks.Ranks], totals: RollupSums) -> Section[ranks.Ranks]:
    """A rank may have been late for most of the period, and not in the latest raw records."""
    late = None if section.findings else latest_rank(totals)
    if late is None:
        return section
    text = (
        f"Over the whole period, the other ranks waited for rank {late[1]} for {late[0]:.0%} of "
        "the median forward."
    )
    return replace(section, findings=[ranks.finding(text)])


def _runs(workers: Workers, phase: str | None) -> list[runs.RunTime]:
    by_run: dict[str, list[Batches]] = defaultdict(list)
    for source, own in workers.items():
        by_run[source.run] += own[phase].sizes.values() if phase and phase in own else []
    return [
        runs.RunTime(run, phase, times.count, quantiles(times)["p50_ms"])
        for run, parts in by_run.items()
        if phase and (times := all_batches(parts).times).count
    ]


def measure_scope(totals: RollupSums, part: Part, notes: list[str]) -> scope.Scope:
    workers, coarse = _selected(totals, part), part.coarseness()
    assert totals.period is not None
    first_us, last_us = totals.period
    kept, kept_s = totals.kept
    served = [
        _whole({name: phase for name, phase in own.items() if name not in NOT_SERVING})
        for own in _first_workers(_selected(kept, part) if kept.forwards else {})
    ]
    tokens = sum(batches.prefill_tokens + batches.decode_tokens for batches in served)
    unread = any("unknown" in own for own in workers.values())
    complete = kept_s and tokens and not (unread or part.inputs.files)
    return scope.Scope(
        records=sum(_whole(own).forwards for own in workers.values()),
        runs=len({source.run for source in workers}),
        period=scope.Covered(iso_time(first_us), iso_time(last_us), (last_us - first_us) / 1e6),
        tokens_per_second=round(tokens / kept_s, 6) if complete else None,
        rollups=coarse,
        lost=[lost.as_json() for lost in totals.losses],
        notes=[coarse.text, *notes],
    )
