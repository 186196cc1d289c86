"""Each side of a comparison by itself: what users felt, what caused it, and what is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from vllm_probe.analysis.history import sections
from vllm_probe.analysis.history.summary import met_in_rollups
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.failures import Failure, find_failures
from vllm_probe.analysis.read.history import Part
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.reader import findings_of, flags_of
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.simulate.advice import tested, worst_moment_us
from vllm_probe.analysis.summary.latency import Latency, measure_latency
from vllm_probe.analysis.summary.scheduler import hit_share, measure_steps
from vllm_probe.analysis.summary.scope import Scope, measure_scope
from vllm_probe.analysis.summary.startup import StartupTimes, measure_startup
from vllm_probe.analysis.summary.targets import Met, measure, with_targets
from vllm_probe.causes import CAUSES
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.slo import Slo

# The new host is busy if its workers waited for a CPU for this much more of their time.
_BUSIER_SHARE = 0.1


@dataclass(frozen=True)
class Side:
    scope: Scope
    latency: Latency
    # None if the input does not have the waits.
    cpu_wait_share: float | None
    findings: Sequence[Finding]
    failures: list[Failure]
    not_recorded: list[str]
    prefix_hit_share: float | None
    startup: StartupTimes | None
    slo: Met | None

    @classmethod
    def of_records(cls, part: Part, recording: Recording) -> "Side":
        reader = raw_reader(recording)
        return cls(
            measure_scope(recording),
            measure_latency(recording),
            reader.totals.cpu_wait_share,
            findings_of(reader),
            [failure for failure in recording.failures if not failure.restarted],
            _not_recorded(part),
            hit_share(measure_steps(recording)),
            measure_startup(part.inputs),
            measure(part.inputs, part.period, recording.slo, reader.totals),
        )

    @classmethod
    def of_rollups(cls, part: Part, slo: Slo | None) -> "Side":
        totals = RollupSums(part.rollups, losses=part.losses)
        reader = RollupReader(part.rollups, flags_of(part.inputs))
        return cls(
            sections.measure_scope(totals, part, part.notes),
            totals.latency(reader.flags.is_pooling),
            reader.totals.cpu_wait_share,
            findings_of(reader),
            # A run is not judged by the launches that came before it.
            find_failures(replace(part.inputs, directories=[]), part.period),
            _not_recorded(part),
            hit_share(totals.steps),
            measure_startup(part.inputs),
            met_in_rollups(part, slo),
        )

    def with_tested_advice(self, part: Part, recording: Recording) -> "Side":
        if self.slo and self.slo.are_met:
            return self
        around_us = worst_moment_us(raw_reader(recording).totals)
        found = tested(self.findings, part.inputs, part.period, recording.slo, around_us)
        return replace(self, findings=found)

    def with_targets(self) -> "Side":
        return replace(self, findings=with_targets(self.findings, self.slo))

    def is_busier_than(self, other: "Side") -> bool:
        least = max(CAUSES["host_contention"].share, (other.cpu_wait_share or 0) + _BUSIER_SHARE)
        return (self.cpu_wait_share or 0) >= least

    def as_json(self) -> Row:
        own: Row = msgspec.to_builtins(self)
        return {**own.pop("scope"), **own.pop("latency"), **own}


def _not_recorded(part: Part) -> list[str]:
    return [spot.text for spot in find_blind_spots(part.inputs.folders) if spot.no_records]
