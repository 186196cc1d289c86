"""Predicts what a change will do, with a range, once the recording itself has been reproduced."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from msgspec import structs

from vllm_probe.analysis.simulate.costs import EXPECTED, Lean
from vllm_probe.analysis.simulate.outcome import Outcome
from vllm_probe.analysis.simulate.recorded import Recorded
from vllm_probe.analysis.simulate.scheduler import Limits, Replay
from vllm_probe.analysis.simulate.server import CannotReplayError, Changes
from vllm_probe.analysis.simulate.traffic import Traffic
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.prediction import TIME_NAMES, Figures, Prediction
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.slo import Slo
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.counting import count_steps
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.wording import duration

# The share by which steps may cost more or less after a restart; and with another limit on their
# size, since a GPU's kernels suit some exact sizes better than their neighbours.
_DOUBT, _DOUBT_OF_OTHER_SIZE = 0.05, 0.1
# No two runs of one load agree better than this, for each of a `Figures`' values.
_LEAST_RATIOS = (1.15, 1.15, 1.05, 1.15, 1.3, 1.05, 1.02)
# Among few requests, one step's noise decides a figure. Each is then off by this share, over the
# square root of their number.
_CHANCES = (1.5, 1.5, 0.6, 1.5, 1.5, 0.6, 0.6)
# The figures that a replay must reproduce, and within which ratio beyond its range.
_CHECKED, _MAX_RATIO = ("first-token p50", "mean time between tokens"), 1.3
# A difference of under this many ms does not make a replay wrong.
_NEGLIGIBLE_MS = 20
# A replay of more steps than this takes over ten seconds.
_MAX_STEPS = 5_000_000


@dataclass(frozen=True)
class Scenario:
    changes: Changes = field(default_factory=dict)
    # Times the recorded rate, which these replicas share.
    rate: float = 1
    replicas: int = 1


@dataclass(frozen=True)
class ReplayReader:
    """A `Reader` of a replay, so that the rules that judge a server judge it too."""

    flags: Flags
    totals: Totals

    def write_time(self, unix_us: int) -> str:
        return f"After {duration(unix_us / 1000)}"


class Planner:
    """Its methods raise CannotReplayError. `on_replay` is called after each replay."""

    def __init__(
        self, recorded: Recorded, slo: Slo | None, on_replay: Callable[[], object] = bool
    ) -> None:
        self.recorded, self.slo, self._on_replay = recorded, slo, on_replay
        self.limits = recorded.server.limits({})

    def limits_with(self, changes: Changes) -> Limits:
        limits = self.recorded.server.limits(changes)
        if limits.blocks != self.limits.blocks and not self.recorded.knows_prefixes:
            raise CannotReplayError(
                "these requests share prefixes, and release 0.1.0 did not save which. Record again"
            )
        return limits

    def replay(
        self,
        traffic: Traffic,
        limits: Limits,
        lean: Lean = EXPECTED,
        rows: list[SchedulerStep] | None = None,
    ) -> Outcome:
        requests, chunk = traffic.requests, limits.prefill_threshold or limits.step_tokens
        lengths = (each.prompt_tokens + each.output_tokens - 1 for each in requests)
        if max(lengths) > (limits.blocks - 1) * limits.block_tokens:
            raise CannotReplayError("the longest request does not fit in that KV cache")
        if not limits.chunked_prefill and max(r.prompt_tokens for r in requests) > chunk:
            raise CannotReplayError("the longest prompt does not fit in a step")
        chunks = sum(each.prompt_tokens for each in requests) / min(chunk, limits.step_tokens)
        outputs = [each.output_tokens for each in requests]
        if chunks + max(sum(outputs) / limits.seqs, *outputs) > _MAX_STEPS:
            raise CannotReplayError(f"that would take over {_MAX_STEPS:,} steps")
        outcome = Replay(traffic, limits, self.recorded.costs, lean, rows).run()
        self._on_replay()
        return outcome

    def outcome(self, scenario: Scenario, lean: Lean = EXPECTED) -> Outcome:
        whole, limits = Outcome(), self.limits_with(scenario.changes)
        for traffic in self.recorded.traffic.at_rate(scenario.rate).among(scenario.replicas):
            whole.add(self.replay(traffic, limits, lean))
        return whole

    def leans(self, limits: Limits) -> list[Lean]:
        """The least and the most that steps may take under some limits."""
        own = self.limits.step_tokens, self.limits.prefill_threshold
        is_same = (limits.step_tokens, limits.prefill_threshold) == own
        decode = math.hypot(self.recorded.doubt, _DOUBT)
        prefill = decode if is_same else math.hypot(self.recorded.doubt, _DOUBT_OF_OTHER_SIZE)
        return [Lean(side, decode, prefill) for side in (-1, 1)]

    @cached_property
    def as_recorded(self) -> Outcome:
        """The replay of the recorded settings."""
        return self.outcome(Scenario())

    @cached_property
    def figures(self) -> Figures:
        """The recording's own."""
        return self.recorded.outcome.figures(self.slo)

    @cached_property
    def replayed(self) -> Figures:
        return self.as_recorded.figures(self.slo, self.recorded.noise)

    def check(self) -> None:
        """Refuse a recording that its own replay does not reproduce."""
        for number in map(TIME_NAMES.index, _CHECKED):
            real, replayed = self.figures.values[number], self.replayed.values[number]
            if _agree(real, replayed, replayed, _NEGLIGIBLE_MS * (number == 0)):
                continue
            ends = [figures.values[number] for figures in self._ends(Scenario())]
            if not _agree(real, min(ends), max(ends), 0):
                raise CannotReplayError(
                    f"a replay of the recorded settings gives {duration(replayed)} as the "
                    f"{TIME_NAMES[number]}, and the server took {duration(real)}. Something "
                    "that it does not model held requests up"
                )

    def predict(self, scenario: Scenario) -> Prediction:
        """The range is that of cheaper and costlier steps, widened by the replay's own error."""
        is_same = scenario == Scenario()
        outcome = self.as_recorded if is_same else self.outcome(scenario)
        middle = outcome.figures(self.slo, self.recorded.noise)
        ends = [middle, *self._ends(scenario)]
        root = math.sqrt(len(outcome.requests))
        ratios = [max(a, 1 + b / root) for a, b in zip(_LEAST_RATIOS, _CHANCES, strict=True)]
        lows, highs = [], []
        for real, replayed, ratio, *values in zip(
            self.figures.values, self.replayed.values, ratios, *(f.values for f in ends),
            strict=True,
        ):  # fmt: skip
            error = real / replayed if real and replayed else 1
            lows.append(min(*values, values[0] / ratio) * min(1, error))
            highs.append(max(*values, values[0] * ratio) * max(1, error))
        # A request may just miss a step, or just catch one.
        step_ms = middle.inter_token.mean_ms * _CHANCES[0] / root
        for number in (0, 1):
            lows[number] = max(lows[number] / 2, lows[number] - step_ms)
            highs[number] += step_ms
        low_share = high_share = None
        if shares := [each.met_share for each in ends if each.met_share is not None]:
            error = (self.figures.met_share or 0) - (self.replayed.met_share or 0)
            chance = math.sqrt(shares[0] * (1 - shares[0]) + 1 / root**2) / root
            low_share = max(0, min(*shares, shares[0] - chance) + min(0, error))
            high_share = min(1, max(*shares, shares[0] + chance) + max(0, error))
        low, high = Figures.of(lows, low_share), Figures.of(highs, high_share)
        return Prediction(**structs.asdict(middle), low=low, high=high)

    def _ends(self, scenario: Scenario) -> list[Figures]:
        return [
            self.outcome(scenario, lean).figures(self.slo, self.recorded.noise)
            for lean in self.leans(self.limits_with(scenario.changes))
        ]

    def steps(self, scenario: Scenario) -> list[SchedulerStep]:
        """Those of the first replica, timed from its first request."""
        traffic = self.recorded.traffic.at_rate(scenario.rate).among(scenario.replicas)[0]
        first_us, rows = traffic.requests[0].sent_us, list[SchedulerStep]()
        requests = [each._replace(sent_us=each.sent_us - first_us) for each in traffic.requests]
        limits = self.limits_with(scenario.changes)
        self.replay(replace(traffic, requests=requests), limits, rows=rows)
        return rows

    def reader(self, scenario: Scenario, rows: list[SchedulerStep]) -> ReplayReader:
        # No step of a replay runs cold.
        ledger = Ledger(lambda _: None, first_step=-len(rows))
        ledger.add_steps(rows)
        flags = Flags.of(structs.asdict(self.recorded.server.flags), scenario.changes)
        return ReplayReader(flags, count_steps(Totals(), ledger.settle()))


def _agree(real: float, low: float, high: float, slack: float) -> bool:
    return low / _MAX_RATIO - slack <= real <= high * _MAX_RATIO + slack
