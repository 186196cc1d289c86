"""The figures on an engine's line, from the probe's metrics or from vLLM's own."""

from typing import NamedTuple

from vllm_probe.analysis.read.probe_metrics import quantile
from vllm_probe.analysis.top.history import Period
from vllm_probe.analysis.vllm_stats.load import hit_share, ratio
from vllm_probe.analysis.vllm_stats.reader import buckets
from vllm_probe.analysis.vllm_stats.replica import Replica

_QUANTILES = (("inter_token", 0.5), ("inter_token", 0.99), ("first_token", 0.99))


class Row(NamedTuple):
    """What is not known is None. `seconds` is None if the counts reach back to the start."""

    running: float | None
    waiting: float | None
    kv_usage: float | None
    hit_share: float | None
    tokens_per_s: float | None
    # The p50 and p99 between tokens, and the p99 to the first.
    waits_s: list[float | None]
    preemptions: float | None
    seconds: float | None
    had_work: bool

    @classmethod
    def of_probe(cls, period: Period, is_pooling: bool) -> "Row":
        counts, seconds = period.counts, period.seconds
        tokens = counts.value("output_tokens_total")
        prompts, hits = (
            counts.value("evidence_total", f"{n}_tokens") for n in ("prompt", "cached")
        )
        if is_pooling:
            tokens, prompts = prompts, hits and prompts
        return cls(
            counts.value("requests", "running"),
            counts.value("requests", "waiting"),
            counts.value("kv_cache_usage_ratio"),
            (hits or 0) / prompts if prompts else None,
            tokens / seconds if tokens is not None and seconds else None,
            [counts.quantile(f"{name}_seconds", share) for name, share in _QUANTILES],
            counts.value("preemptions_total"),
            seconds,
            any(counts.totals.values()),
        )

    @classmethod
    def of_vllm(cls, replica: Replica) -> "Row":
        queue, seconds = replica.load.last.queue, replica.load.seconds
        sums = (replica.load if seconds else replica.counted or replica.load).sums
        return cls(
            queue and queue.running,
            queue and queue.waiting,
            queue and queue.kv_usage,
            hit_share(sums),
            ratio(sums, "output_tokens", "seconds"),
            [quantile(buckets(sums, name), share) for name, share in _QUANTILES],
            sums.get("preemptions"),
            seconds or None,
            any(sums.get(name) for name in ("prompt_tokens", "output_tokens")) or any(queue or ()),
        )
