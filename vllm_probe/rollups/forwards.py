"""Rolls up a worker's records."""

from collections.abc import Callable
from math import log

import msgspec

from vllm_probe.formats import layout
from vllm_probe.formats.names import EXECUTE, MODEL, SAMPLE, SERVING_PHASES
from vllm_probe.formats.record import Metadata, Record, Region, is_per_layer
from vllm_probe.formats.rollup import (
    SCALE,
    Batches,
    Forwards,
    Phase,
    RegionTimes,
    Rollup,
    Shape,
    Source,
    Worst,
)
from vllm_probe.formats.sketch import Sketch
from vllm_probe.ledger.slow_rule import (
    MIN_ALIKE,
    REPORT_THRESHOLD_S,
    SIZE_BAND_SPREAD,
    slow_from_s,
)
from vllm_probe.rollups.merging import worst_of
from vllm_probe.rollups.roller import WORST_A_MINUTE, Roller
from vllm_probe.rollups.shapes import CONTEXT_FLOOR, KEY_STEPS, context_band, size_of

Forward = tuple[Metadata, Record]

# Hand-flushed records name their own phases and regions.
_MAX_PHASES, _MAX_REGIONS = 16, 64
NOT_SERVING = ("startup", "dummy")


def forward_ms(regions: dict[str, Region]) -> float | None:
    execute, sample = regions.get(EXECUTE), regions.get(SAMPLE)
    if execute and sample:
        return execute.total_ms + sample.total_ms
    whole = execute or sample or regions.get(MODEL)
    return whole.total_ms if whole else None


def with_facts(record: Record, source: Source, unix_us: int) -> Forward:
    """A hand-flushed record, with the facts that its caller gave. It has no time of its own."""
    given = record.metadata
    phase = str(given.get("phase", "unknown"))[:64]
    process = source.run, source.host, source.pid, source.pp_rank, source.dp_rank
    facts = Metadata(*process, record.forward_index, unix_us, phase, "", True)
    for name in ("requests", "prefill_tokens", "decode_tokens", "context_len"):
        if type(value := given.get(name)) is int and 0 <= value < 2**32:
            setattr(facts, name, value)
    return facts, record


class ForwardRoller(Roller[Forward]):
    series = layout.RECORDS
    _totals: Forwards

    def __init__(self, keep: Callable[[Rollup], None], pid: int = 0, after: int = -1) -> None:
        super().__init__(keep, pid, after)
        # The phases whose first forward, which runs cold, is still to come.
        self._cold = set(SERVING_PHASES) if after < 0 else set()
        # By phase and size band: the period's longest forward, and the latest known median.
        self._longest: dict[tuple[str, int], tuple[Forward, bool]] = {}
        self._usual_ms: dict[tuple[str, int], float] = {}

    @staticmethod
    def position(row: Forward) -> int:
        return row[1].forward_index

    @staticmethod
    def began_us(row: Forward) -> int:
        return row[0].time_unix_us

    @staticmethod
    def length_us(row: Forward) -> int:
        return round(1000 * (forward_ms(row[1].regions) or 0))

    def source(self, row: Forward) -> Source:
        facts, record = row
        return Source(
            facts.run, facts.dp_rank, facts.pp_rank, record.tp_rank, facts.host, facts.pid
        )

    def _count(self, rows: list[Forward]) -> None:
        """This runs for every forward of every rank."""
        totals, cold = self._totals, self._cold
        phases, has_shapes = totals.phases, not self._source.tp_rank
        for row in rows:
            facts, record = row
            name = facts.phase
            phase = phases.get(name) or self._new_phase(name)
            prefill_tokens, decode_tokens = facts.prefill_tokens or 0, facts.decode_tokens or 0
            tokens = prefill_tokens + decode_tokens
            band = tokens and 1 << (tokens - 1).bit_length()
            batches = phase.sizes.get(band) or phase.sizes.setdefault(band, Batches())
            batches.forwards += 1
            batches.prefill_tokens += prefill_tokens
            batches.decode_tokens += decode_tokens
            if facts.gc_us:
                totals.gc_us += facts.gc_us
            if ms := forward_ms(record.regions):
                if ms > batches.times.max_ms:
                    self._longest[name, band] = row, name in cold
                batches.times.add(ms)
            if name in cold:
                cold.remove(name)
                continue
            if facts.detail:
                _count_regions(phase, record, ms)
            if has_shapes and tokens and ms and name not in NOT_SERVING:
                _count_shape(phase, facts, record, tokens, ms)

    def _new_phase(self, name: str) -> Phase:
        phases = self._totals.phases
        return phases.setdefault(name if len(phases) < _MAX_PHASES else "unknown", Phase())

    def _finish(self) -> None:
        totals, longest, self._longest = self._totals, self._longest, {}
        worst = []
        for (name, band), (row, cold) in longest.items():
            if name in NOT_SERVING or name not in totals.phases:
                continue
            times = totals.phases[name].sizes[band].times
            # A batch that is not known has no others like it.
            if band and times.count >= MIN_ALIKE and name in SERVING_PHASES:
                self._usual_ms[name, band] = times.quantile_ms(0.5) or 0
            usual_ms = self._usual_ms.get((name, band))
            if usual_ms is not None:
                self._count_slow(times, usual_ms)
            worst.append(_judge(row, times.max_ms, usual_ms, cold))
        totals.worst = worst_of(worst, WORST_A_MINUTE)

    def _count_slow(self, times: Sketch, usual_ms: float) -> None:
        if times.max_ms >= (limit_ms := _slow_from_ms(usual_ms)):
            for ms, count in times.values():
                if ms >= limit_ms:
                    self._totals.slow += count
                    self._totals.slow_ms += count * (ms - usual_ms)


def _slow_from_ms(usual_ms: float | None) -> float:
    return 1000 * slow_from_s(usual_ms and SIZE_BAND_SPREAD * usual_ms / 1000, REPORT_THRESHOLD_S)


def _self_ms(region: Region) -> float:
    return region.total_ms if region.self_ms is None else region.self_ms


def _count_regions(phase: Phase, record: Record, ms: float | None) -> None:
    if ms:
        phase.detail_times.add(ms)
    for name, region in record.regions.items():
        if not (times := phase.regions.get(name)):
            if is_per_layer(name) or len(phase.regions) >= _MAX_REGIONS:
                continue
            times = phase.regions[name] = RegionTimes()
        times.self_times.add(_self_ms(region))
        times.calls += region.count
        times.total_ms += region.total_ms
        times.host_ms += region.host_ms or 0
        times.scaled += region.timed_count is not None


def _count_shape(phase: Phase, facts: Metadata, record: Record, tokens: int, ms: float) -> None:
    context_len = facts.context_len or 0
    key, log_tokens, log_requests = size_of(facts.phase == "decode", tokens, facts.requests or 0)
    key += KEY_STEPS[1] * context_band(context_len)
    shapes = phase.detail_shapes if facts.detail else phase.shapes
    shape = shapes.get(key) or shapes.setdefault(key, Shape())
    log_ms = log(ms)
    shape.count += 1
    shape.log_ms += round(SCALE * log_ms)
    shape.log_ms_squared += round(SCALE * log_ms * log_ms)
    shape.log_tokens += round(SCALE * log_tokens)
    shape.log_context += round(SCALE * log(context_len + CONTEXT_FLOOR))
    if log_requests:
        shape.log_requests += round(SCALE * log_requests)
    if facts.detail:
        for name, region in record.regions.items():
            if name in phase.regions:
                share = round(SCALE * _self_ms(region) / ms)
                shape.shares[name] = shape.shares.get(name, 0) + share


def _judge(row: Forward, ms: float, usual_ms: float | None, cold: bool) -> Worst:
    facts, record = row
    worst = Worst(facts.time_unix_us, ms, "unknown", msgspec.Raw(msgspec.json.encode(record)))
    worst.usual_ms = usual_ms and round(usual_ms, 4)
    # A slow forward is mostly excess, so only one region can hold half of that and more.
    longest = max(
        (name for name in record.regions if not is_per_layer(name)),
        key=lambda name: _self_ms(record.regions[name]),
    )
    if ms < _slow_from_ms(usual_ms):
        worst.cause = "none"
    elif (facts.gc_us or 0) / 1000 >= worst.excess_ms / 2:
        worst.cause = "gc"
    elif cold:
        worst.cause = "cold"
    elif usual_ms and _self_ms(record.regions[longest]) >= usual_ms + worst.excess_ms / 2:
        worst.cause, worst.region = "region", longest
    return worst
