"""Rolls up a worker's records."""

from collections.abc import Callable, Hashable
from itertools import groupby

import msgspec

from vllm_probe.formats import layout
from vllm_probe.formats.names import EXECUTE, MODEL, SAMPLE, SERVING_PHASES
from vllm_probe.formats.record import Metadata, Record, Region, is_per_layer
from vllm_probe.formats.rollup import (
    SCALE,
    Batches,
    Forwards,
    Group,
    Phase,
    RegionTimes,
    Rollup,
    Source,
    Worst,
    add_by_key,
)
from vllm_probe.ledger.cost import CostModel, RunningCosts
from vllm_probe.ledger.slow_rule import REPORT_THRESHOLD_S, TIMES_TYPICAL, slow_from_s
from vllm_probe.rollups.groups import Spreads, count_forwards, work_of
from vllm_probe.rollups.merging import worst_of
from vllm_probe.rollups.roller import WORST_A_MINUTE, Roller

Forward = tuple[Metadata, Record]

# Hand-flushed records name their own phases and regions.
_MAX_PHASES, _MAX_REGIONS = 16, 64
NOT_SERVING = ("startup", "dummy")
# The cost model is shown a size band's first forwards in each minute, and then one in so many.
_LEARN_FIRST, _LEARN_EVERY = 12, 16
_MAX_SUSPECTS = 256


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


def _batch(row: Forward) -> Hashable:
    """The same for consecutive decode steps, until a request comes or goes or contexts grow."""
    facts = row[0]
    if facts.prefill_tokens:
        return id(row)
    grown = facts.decode_context >> 10 if facts.decode_context else (facts.context_len or 0) >> 6
    return facts.phase, facts.detail, facts.decode_tokens, facts.padded_tokens, grown


class ForwardRoller(Roller[Forward]):
    series = layout.RECORDS
    _totals: Forwards

    def __init__(self, keep: Callable[[Rollup], None], pid: int = 0, after: int = -1) -> None:
        super().__init__(keep, pid, after)
        # The phases whose first forward, which runs cold, is still to come.
        self._cold = set(SERVING_PHASES) if after < 0 else set()
        self._costs = RunningCosts()
        # As it was when the minute began, so that one minute's forwards have one measure.
        self._model = CostModel()
        self._spreads = Spreads[tuple[str, int]]()
        # By size band. A forward that is not several times as long as this cannot be slow.
        self._fastest_ms: dict[int, float] = {}
        # Forwards that may be slow or the longest, with their time and whether they ran cold.
        self._suspects: list[tuple[Forward, float, bool]] = []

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
        """This runs for every forward of every rank, so those of one batch are counted together."""
        for _, run in groupby(rows, _batch):
            alike = list(run)
            if (name := alike[0][0].phase) in self._cold:
                self._cold.remove(name)
                self._count_alike([alike.pop(0)], cold=True)
            if alike:
                self._count_alike(alike, cold=False)

    def _count_alike(self, rows: list[Forward], cold: bool) -> None:
        # Contexts grow evenly, so the middle forward's are the mean.
        facts, totals = rows[len(rows) // 2][0], self._totals
        phase = totals.phases.get(facts.phase) or self._new_phase(facts.phase)
        prefill_tokens, decode_tokens = facts.prefill_tokens or 0, facts.decode_tokens or 0
        tokens = prefill_tokens + decode_tokens
        band = tokens and 1 << (tokens - 1).bit_length()
        batches = phase.sizes.get(band) or phase.sizes.setdefault(band, Batches())
        earlier, sketch, times_ms = batches.forwards, batches.times, []
        batches.forwards += len(rows)
        batches.prefill_tokens += len(rows) * prefill_tokens
        batches.decode_tokens += len(rows) * decode_tokens
        suspect_ms = TIMES_TYPICAL * self._fastest_ms.get(band, 0)
        for row in rows:
            if row[0].gc_us:
                totals.gc_us += row[0].gc_us
            if ms := forward_ms(row[1].regions):
                if ms >= suspect_ms or ms > sketch.max_ms:
                    self._suspect(row, ms, cold)
                sketch.add(ms)
                times_ms.append(ms)
        for _, record in rows if facts.detail and not cold else ():
            _count_regions(phase, record)
        if cold or not (tokens and times_ms) or facts.phase in NOT_SERVING:
            return
        every = 1 if earlier < _LEARN_FIRST else _LEARN_EVERY
        for ms in times_ms[-earlier % every :: every]:
            self._fastest_ms[band] = min(ms, self._fastest_ms.get(band, ms))
            self._costs.learn(work_of(facts), ms)
        if self._source.tp_rank:
            return
        groups = phase.detail_shapes if facts.detail else phase.shapes
        key = count_forwards(groups, facts, times_ms)
        if facts.detail:
            for _, record in rows:
                _count_shares(groups[key], phase, record)
        elif usual_ms := self._model.expected(work_of(facts)):
            self._spreads.add((facts.phase, key), facts, times_ms, usual_ms)

    def _new_phase(self, name: str) -> Phase:
        phases = self._totals.phases
        return phases.setdefault(name if len(phases) < _MAX_PHASES else "unknown", Phase())

    def _suspect(self, row: Forward, ms: float, cold: bool) -> None:
        """It is judged later, as a batch of a new size has nothing to be set against yet."""
        if row[0].phase not in NOT_SERVING:
            self._suspects.append((row, ms, cold))
            if len(self._suspects) >= _MAX_SUSPECTS:
                self._judge_suspects()

    def _judge_suspects(self) -> None:
        totals, model, suspects, self._suspects = (
            self._totals,
            self._costs.model,
            self._suspects,
            [],
        )
        judged = []
        for row, ms, cold in suspects:
            facts, usual_ms, most_ms = row[0], None, None
            # A batch that is not known has no others like it.
            if facts.phase in SERVING_PHASES and (facts.decode_tokens or facts.prefill_tokens):
                most_ms = model.at_most(work := work_of(facts))
                usual_ms = model.expected(work) if model.covers(work) else most_ms
            slow = ms >= 1000 * slow_from_s(most_ms and most_ms / 1000, REPORT_THRESHOLD_S)
            if slow and usual_ms:
                totals.slow += 1
                totals.slow_ms += ms - usual_ms
            judged.append((slow, row, ms, usual_ms, cold))
        # As `worst_of` orders them. Describing one takes long.
        judged.sort(key=lambda each: (not each[0], (each[3] or 0) - each[2]))
        worst = [_describe(*each) for each in judged[:WORST_A_MINUTE]]
        totals.worst = worst_of(totals.worst + worst, WORST_A_MINUTE)

    def _finish(self) -> None:
        self._judge_suspects()
        phases = self._totals.phases
        for (name, key), spread in self._spreads.around_medians():
            add_by_key((phases.get(name) or phases["unknown"]).shapes[key].spread, spread)
        self._model, self._spreads = self._costs.model, Spreads()
        for phase in phases.values():
            for group in (*phase.shapes.values(), *phase.detail_shapes.values()):
                _round(group)


def _self_ms(region: Region) -> float:
    return region.total_ms if region.self_ms is None else region.self_ms


def _count_regions(phase: Phase, record: Record) -> None:
    if ms := forward_ms(record.regions):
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


def _count_shares(group: Group, phase: Phase, record: Record) -> None:
    ms = forward_ms(record.regions)
    for name, region in record.regions.items():
        if ms and name in phase.regions:
            group.shares[name] = group.shares.get(name, 0) + SCALE * _self_ms(region) / ms


def _round(group: Group) -> None:
    for name in ("log_ms", "log_ms_squared", "log_tokens", "log_context", "log_requests"):
        setattr(group, name, round(getattr(group, name)))
    group.shares = {name: round(share) for name, share in group.shares.items()}


def _describe(slow: bool, row: Forward, ms: float, usual_ms: float | None, cold: bool) -> Worst:
    facts, record = row
    worst = Worst(facts.time_unix_us, ms, "unknown", msgspec.Raw(msgspec.json.encode(record)))
    worst.usual_ms = usual_ms and round(usual_ms, 4)
    # A slow forward is mostly excess, so only one region can hold half of that and more.
    longest = max(
        (name for name in record.regions if not is_per_layer(name)),
        key=lambda name: _self_ms(record.regions[name]),
    )
    if not slow:
        worst.cause = "none"
    elif (facts.gc_us or 0) / 1000 >= worst.excess_ms / 2:
        worst.cause = "gc"
    elif cold:
        worst.cause = "cold"
    elif usual_ms and _self_ms(record.regions[longest]) >= usual_ms + worst.excess_ms / 2:
        worst.cause, worst.region = "region", longest
    return worst
