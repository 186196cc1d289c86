"""What an engine's steps add to the metrics."""

from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.formats.scheduler import QUEUE_LIMITS, Engine, SchedulerStep


class EngineMetrics:
    """For the agent's thread, once it has been made."""

    def __init__(self, counters: Counters, engine: Engine) -> None:
        self._counters = counters
        self.ranks = None, None, engine.dp_rank
        self._busy = False
        self._generates = not engine.is_pooling
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_tokens"):
            counters.set("scheduler_limit", (name,), getattr(engine, name), self.ranks)
        # A scrape puts the present value in its place.
        counters.set("no_step_seconds", (), 0, self.ranks)
        # Prometheus sees no increase in a series that begins above 0.
        self.count_steps([])
        self._set_state(0, 0, 0)

    def count_steps(self, steps: list[SchedulerStep]) -> None:
        scheduler_us = preemptions = further = 0
        queued_us = dict.fromkeys(QUEUE_LIMITS, 0)
        gaps_s, streams, first_tokens_s = [], [], []
        for step in steps:
            scheduler_us += step.schedule_us + step.update_us
            gaps_s.append(step.token_gap_us / 1e6)
            streams.append(step.streams)
            further += step.accepted_drafts + step.more_first_tokens
            if step.first_tokens_us:
                first_tokens_s += [waited_us / 1e6 for waited_us in step.first_tokens_us]
            if step.limit in queued_us:
                queued_us[step.limit] += step.interval_us * step.waiting
            if step.preemptions or step.resumed_gaps_us:
                preemptions += step.preemptions
                gaps_s += [gap_us / 1e6 for gap_us in step.resumed_gaps_us]
                streams += [1] * len(step.resumed_gaps_us)
        self._counters.observe("inter_token_seconds", (), gaps_s, streams, self.ranks)
        self._counters.observe("first_token_seconds", (), first_tokens_s, ranks=self.ranks)
        tokens = len(first_tokens_s) + sum(streams) + further
        self._counters.add("output_tokens_total", (), tokens * self._generates, self.ranks)
        self._counters.add("preemptions_total", (), preemptions, self.ranks)
        self._add_us("scheduler_seconds_total", (), scheduler_us)
        for limit, waited_us in queued_us.items():
            self._add_us("queued_seconds_total", (limit,), waited_us)
        if steps:
            self._busy = True
            self._set_state(steps[-1].running, steps[-1].waiting, steps[-1].kv_usage)
            self._counters.set("requests", ("held",), steps[-1].held or None, self.ranks)

    def go_idle(self) -> None:
        if self._busy:
            self._busy = False
            self._set_state(0, 0, 0)
            self._counters.set("requests", ("held",), None, self.ranks)

    def _add_us(self, name: str, labels: tuple[str, ...], amount_us: float) -> None:
        self._counters.add(name, labels, amount_us / 1e6, self.ranks)

    def _set_state(self, running: int, waiting: int, kv_usage: float) -> None:
        self._counters.set("requests", ("running",), running, self.ranks)
        self._counters.set("requests", ("waiting",), waiting, self.ranks)
        self._counters.set("kv_cache_usage_ratio", (), kv_usage, self.ranks)
