"""Finds the forwards that take far longer than their batch should, and where they waited."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from vllm_probe import stacks
from vllm_probe.formats.names import GRAPH_MODES, PHASES, SERVING_PHASES
from vllm_probe.formats.record import Metadata
from vllm_probe.ledger.cost import RunningCosts, Work
from vllm_probe.ledger.slow_rule import slow_from_s
from vllm_probe.stalls.pause import Pause
from vllm_probe.timing.ring import DETAIL, Row

_MAX_SAMPLED_FORWARDS = 16
_MAX_STACKS = 100
_ON_DEVICE = stacks.Blame("forward", "device", [])
_NOT_SAMPLED = stacks.Blame("forward", "not sampled", [])


class SlowForwards:
    """For one thread, which calls `sample` while a forward runs and `judge` when it is read."""

    def __init__(self, threshold_s: float, report: Callable[[Pause], None]) -> None:
        self.threshold_s = threshold_s
        self._report = report
        self._costs: defaultdict[Hashable, RunningCosts] = defaultdict(RunningCosts)
        self._samples: dict[int, Counter[stacks.Stack]] = {}

    def learn(self, facts: Metadata, seconds: float) -> None:
        costs, work = self._price(facts, facts.phase, facts.detail, facts.graph)
        costs.learn(work, seconds)

    def sample(self, row: Row, age_s: float, thread_id: int) -> None:
        """Note where the host is in a forward, if that may turn out slow."""
        limit_s = self.threshold_s
        # The graph mode and the padding are known once the model has been called.
        if row.model_start_ns:
            how = PHASES[row.phase], row.timing == DETAIL, GRAPH_MODES[row.graph]
            costs, work = self._price(row, *how)
            limit_s = slow_from_s(costs.model.at_most(work), limit_s)
        # From half the limit, or a forward just over it could end between two calls.
        if age_s < limit_s / 2 or PHASES[row.phase] == "startup":
            return
        samples = self._samples.setdefault(row.step, Counter())
        if len(self._samples) > _MAX_SAMPLED_FORWARDS:
            del self._samples[next(iter(self._samples))]
        stack = stacks.sample(thread_id)
        if stack in samples or len(samples) < _MAX_STACKS:
            # Weighed by time: a call that keeps the GIL is seen only once, as it returns.
            samples[stack] += max(1, int(age_s * 1e6) - samples.total())

    def judge(self, facts: Metadata, seconds: float, host_s: float) -> None:
        """Report a forward if its measured time is slow, and garbage collection is not why."""
        samples, own_s = self._samples.pop(facts.step, None), seconds - (facts.gc_us or 0) / 1e6
        if own_s < self.threshold_s or facts.phase == "startup":
            return
        costs, work = self._price(facts, facts.phase, facts.detail, facts.graph)
        model = costs.model
        if own_s < slow_from_s(model.at_most(work), self.threshold_s):
            return
        if host_s < seconds / 2:
            blame = _ON_DEVICE
        else:
            blame = (samples and stacks.blame(samples)) or _NOT_SAMPLED
        usual_s = model.expected(work) if model.covers(work) else None
        self._report(
            Pause("slow_forward", facts.time_unix_us, seconds, *blame, facts.step, usual_s)
        )

    def _price(
        self, batch: Metadata | Row, phase: str, detail: bool, graph: str | None
    ) -> tuple[RunningCosts, Work]:
        """The cost model of forwards that run the same way as this one, and this one's work.

        Timing the layers, or running with no graph, can make the same batch far slower.
        """
        if phase not in SERVING_PHASES:
            return self._costs[phase, detail, graph], Work(1)
        decode, prefill = batch.decode_tokens or 0, batch.prefill_tokens or 0
        padding = max(0, (batch.padded_tokens or 0) - decode - prefill)
        decode, prefill = (decode, prefill + padding) if prefill else (decode + padding, 0)
        context, attention = max(0, batch.decode_context or 0), batch.prefill_attention or 0
        return self._costs[detail, graph], Work(decode, context, prefill, attention)
