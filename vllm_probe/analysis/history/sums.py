"""Some rollups, added up in the ways that the reports need."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from vllm_probe.analysis.history.baseline import Groups
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.history import extent
from vllm_probe.analysis.read.losses import Lost, kept_seconds
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.summary import gpus
from vllm_probe.analysis.summary.latency import Latency, Waits
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import (
    ApiDelays,
    Batches,
    Forwards,
    Gpus,
    HostTimes,
    Rollup,
    Source,
    Steps,
)
from vllm_probe.formats.sketch import Sketch
from vllm_probe.ledger.step import is_throttled
from vllm_probe.rollups.merging import merge, total

# A host sample's own length is in its rollup's end, so a smaller change cannot be told.
_CLOCK_SET_S, _CLOCK_SET_SHARE = 30, 0.02


def quantiles(sketch: Sketch) -> Row:
    """`p50_ms`, `p99_ms` and `max_ms`; None for an empty sketch."""
    values = sketch.quantile_ms(0.5), sketch.quantile_ms(0.99), sketch.max_ms
    rounded = (round(ms, 6) if sketch.count and ms is not None else None for ms in values)
    return dict(zip(("p50_ms", "p99_ms", "max_ms"), rounded, strict=True))


def all_batches(parts: Iterable[Batches]) -> Batches:
    batches = Batches()
    for part in parts:
        merge(batches, part)
    return batches


class RollupSums:
    """Each figure is worked out when it is first asked for.

    A node's GPUs share their rollups, and `dp_rank` picks one engine's.
    """

    def __init__(
        self, rollups: list[Rollup], dp_rank: int | None = None, losses: Sequence[Lost] = ()
    ) -> None:
        self.losses = losses
        self._dp_rank = dp_rank
        self.rollups = rollups
        self.period = extent(rollups)

    def by_source(self, series: str) -> dict[Source, list[Rollup]]:
        found = defaultdict(list)
        for rollup in self.rollups:
            if rollup.series == series:
                found[rollup.source].append(rollup)
        return dict(sorted(found.items()))

    @cached_property
    def forwards(self) -> dict[Source, Forwards]:
        """Each worker's, without their shapes."""
        found = {}
        for source, rollups in self.by_source(layout.RECORDS).items():
            found[source] = totals = Forwards()
            for rollup in rollups:
                part = rollup.read(Forwards)
                for phase in part.phases.values():
                    phase.shapes, phase.detail_shapes = {}, {}
                merge(totals, part)
        return found

    @cached_property
    def first_ranks(self) -> list[Source]:
        """One worker of each engine. All of an engine's workers report the same tokens."""
        firsts: dict[tuple[str, int], Source] = {}
        for source in self.by_source(layout.RECORDS):
            firsts.setdefault((source.run, source.dp_rank), source)
        return list(firsts.values())

    @cached_property
    def groups(self) -> Groups:
        return Groups.of_rollups(self.rollups)

    @cached_property
    def steps(self) -> Steps:
        return total(Steps, (r for r in self.rollups if r.series == layout.SCHEDULER))

    @cached_property
    def host(self) -> HostTimes | None:
        """The host's treatment of each engine's worker that lost most. None if not measured."""
        by_engine = defaultdict(list)
        for source, rollups in self.by_source(layout.HOST).items():
            times = total(HostTimes, rollups)
            # The engine's own process spins while it waits for its workers.
            if times.role == "worker" and times.measured_us:
                by_engine[source.run, source.dp_rank].append(times)
        worst = HostTimes()
        for workers in by_engine.values():
            merge(worst, max(workers, key=lambda times: times.lost_us))
        return worst if by_engine else None

    @property
    def cpu_wait_share(self) -> float | None:
        host = self.host
        return round(min(1, host.lost_us / host.measured_us), 6) if host else None

    @property
    def is_throttled(self) -> bool:
        """Whether the cgroup's limit, and not other work, caused most of the waits for a CPU."""
        return bool(self.host and is_throttled(self.host.throttled_us, self.host.cpu_wait_us))

    @cached_property
    def gpus(self) -> list[gpus.Gpu]:
        """As `summary` lists them."""
        by_node: dict[tuple[str, str], Gpus] = defaultdict(Gpus)
        for source, rollups in self.by_source(layout.GPU).items():
            merge(by_node[source.run, source.host], total(Gpus, rollups))
        return [gpu for gpu in gpus.health(by_node) if self._dp_rank in (None, gpu.dp_rank)]

    @cached_property
    def api_delays(self) -> ApiDelays:
        return total(ApiDelays, (r for r in self.rollups if r.series == layout.DELIVERIES))

    @cached_property
    def kept(self) -> tuple["RollupSums", float]:
        """For a rate: the rollups of the periods that lost nothing, and their seconds.

        The seconds are 0 if they cannot be known, because the wall clock was set.
        """
        lost = [each.period for each in self.losses]
        counted = [r for r in self.rollups if r.series in (layout.RECORDS, layout.SCHEDULER)]
        # Its ends are the rows on either side of a gap, which are not lost.
        lost += [
            Period(r.first_us, r.last_us)
            for r in counted
            if any(each.overlaps(r.first_us + 1, r.last_us - 1) for each in lost)
        ]
        middles = ((r, (r.first_us + r.last_us) // 2) for r in counted)
        whole = [r for r, us in middles if not any(each.overlaps(us, us) for each in lost)]
        seconds = kept_seconds(self.period, lost) if self.period else 0
        seconds *= self._clock_set_s() <= max(_CLOCK_SET_S, _CLOCK_SET_SHARE * seconds)
        return RollupSums(whole, self._dp_rank) if lost else self, seconds

    def _clock_set_s(self) -> float:
        """By how much the wall clock was set. A host rollup ends on the monotonic one too."""
        offsets_us = (
            [r.last_us - r.last for r in own] for own in self.by_source(layout.HOST).values()
        )
        return max(((max(own) - min(own)) / 1e6 for own in offsets_us), default=0)

    def latency(self, is_pooling: bool = False) -> Latency:
        steps, gaps = self.steps, Sketch()
        for part in (steps.token_gaps, self.api_delays.added):
            gaps.merge(part)
        between, first = (
            msgspec.convert(quantiles(felt) | {"count": own.count}, Waits) if own.count else None
            for felt, own in ((gaps, steps.token_gaps), (steps.first_tokens, steps.first_tokens))
        )
        rate, runs = None, {source.run for source in self.by_source(layout.SCHEDULER)}
        if is_pooling:
            kept, seconds = self.kept
            is_whole = len(runs) == 1 and kept is self
            return Latency.of_pooling(first, steps.prompt_tokens, seconds if is_whole else None)
        # The time between two runs is no part of either.
        if len(runs) == 1 and steps.token_gaps.count:
            kept, seconds = self.kept
            rate = (
                round(kept.output_tokens / seconds, 6) if seconds and kept.output_tokens else None
            )
        return Latency(between, first, rate)

    @property
    def output_tokens(self) -> int:
        steps = self.steps
        firsts = steps.first_tokens.count + steps.more_first_tokens
        return steps.token_gaps.count + firsts + steps.accepted_drafts
