"""What an engine's steps add to the metrics. The delays are running estimates."""

from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.formats.scheduler import QUEUE_LIMITS, Engine, SchedulerStep
from vllm_probe.stalls.token_gaps import LongGap, TokenGaps


class EngineMetrics:
    """For the agent's thread, once it has been made."""

    def __init__(self, counters: Counters, engine: Engine) -> None:
        self._counters = counters
        self._ranks = None, None, engine.dp_rank
        self._gaps = TokenGaps()
        self._busy = False
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_tokens"):
            counters.set("scheduler_limit", (name,), getattr(engine, name), self._ranks)
        # A scrape puts the present value in its place.
        counters.set("no_step_seconds", (), 0, self._ranks)
        # Prometheus sees no increase in a series that begins above 0.
        self.count_steps([], 0)
        self._set_state(0, 0, 0)
        # The API server adds to this one.
        self._add_us("delay_seconds_total", ("stalls",), 0)

    def count_steps(self, steps: list[SchedulerStep], cpu_wait_share: float) -> None:
        """`cpu_wait_share` is how much of the time the workers have lately waited for a CPU."""
        running_us = scheduler_us = preemptions = accepted = 0
        queued_us = dict.fromkeys(QUEUE_LIMITS, 0)
        gaps_s, streams, first_tokens_s = [], [], []
        for step in steps:
            running_us += step.interval_us * step.running
            scheduler_us += step.schedule_us + step.update_us
            gaps_s.append(step.token_gap_us / 1e6)
            streams.append(step.streams)
            accepted += step.accepted_drafts
            if step.first_tokens_us:
                first_tokens_s += [waited_us / 1e6 for waited_us in step.first_tokens_us]
            if step.limit in queued_us:
                queued_us[step.limit] += step.interval_us * step.waiting
            if step.preemptions or step.resumed_gaps_us:
                preemptions += step.preemptions
                gaps_s += [gap_us / 1e6 for gap_us in step.resumed_gaps_us]
                streams += [1] * len(step.resumed_gaps_us)
        self._counters.observe("inter_token_seconds", (), gaps_s, streams, self._ranks)
        self._counters.observe("first_token_seconds", (), first_tokens_s, ranks=self._ranks)
        tokens = len(first_tokens_s) + sum(streams) + accepted
        self._counters.add("output_tokens_total", (), tokens, self._ranks)
        self._counters.add("preemptions_total", (), preemptions, self._ranks)
        self._add_us("scheduler_seconds_total", (), scheduler_us)
        self._add_us("request_seconds_total", (), running_us + sum(queued_us.values()))
        for limit, waited_us in queued_us.items():
            self._add_us("queued_seconds_total", (limit,), waited_us)
        # A preempted request waits in the queue, for the KV cache.
        self._add_us("delay_seconds_total", ("preemption",), queued_us.pop("kv_cache"))
        self._add_us("delay_seconds_total", ("queueing",), sum(queued_us.values()))
        self._add_us("delay_seconds_total", ("host_contention",), running_us * cpu_wait_share)
        self._count_long_gaps(self._gaps.judge(steps))
        if steps:
            self._busy = True
            self._set_state(steps[-1].running, steps[-1].waiting, steps[-1].kv_usage)

    def go_idle(self) -> None:
        if self._busy:
            self._busy = False
            self._count_long_gaps(self._gaps.judge_last())
            self._set_state(0, 0, 0)

    def _count_long_gaps(self, gaps: list[LongGap]) -> None:
        for cause, label in (("prefill", "prefill_interference"), ("gap", "gap")):
            waited_us = sum(gap.step.streams * gap.extra_us for gap in gaps if gap.cause == cause)
            self._add_us("delay_seconds_total", (label,), waited_us)

    def _add_us(self, name: str, labels: tuple[str, ...], amount_us: float) -> None:
        self._counters.add(name, labels, amount_us / 1e6, self._ranks)

    def _set_state(self, running: int, waiting: int, kv_usage: float) -> None:
        self._counters.set("requests", ("running",), running, self._ranks)
        self._counters.set("requests", ("waiting",), waiting, self._ranks)
        self._counters.set("kv_cache_usage_ratio", (), kv_usage, self._ranks)
