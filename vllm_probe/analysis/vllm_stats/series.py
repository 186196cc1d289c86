"""vLLM's metrics, under every name that they have had, as readings of each engine."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_probe.analysis.vllm_stats.limits import Queue
from vllm_probe.analysis.vllm_stats.load import Reading, Sums
from vllm_probe.causes.flags import Flags

# Ray and OpenTelemetry's collector rename `vllm:`.
PREFIX = "(?:ray_)?vllm[:_]"
SETTINGS = "cache_config_info"
RUNNING = "num_requests_running"
# Our name for each series, with the label that splits it. Of two names, a release may have both.
GAUGES = {
    RUNNING: "running",
    "num_requests_waiting": "waiting",
    "num_requests_waiting_by_reason": "waiting_{reason}",
    "num_requests_swapped": "swapped",
    "kv_cache_usage_perc": "kv_usage",
    "gpu_cache_usage_perc": "kv_usage",
    "gpu_prefix_cache_hit_rate": "hit_share",
}
COUNTERS = {
    "num_preemptions_total": "preemptions",
    "prompt_tokens_total": "prompt_tokens",
    "generation_tokens_total": "output_tokens",
    "request_success_total": "ended_{finished_reason}",
    "prefix_cache_queries_total": "cache_queries",
    "gpu_prefix_cache_queries_total": "cache_queries",
    "prefix_cache_hits_total": "cache_hits",
    "gpu_prefix_cache_hits_total": "cache_hits",
    "spec_decode_num_drafts_total": "drafts",
    "spec_decode_num_draft_tokens_total": "drafted_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "spec_decode_num_accepted_tokens_per_pos_total": "accepted_at_{position}",
    "request_queue_time_seconds_sum": "queue_s",
    "request_prefill_time_seconds_sum": "prefill_s",
    "request_inference_time_seconds_sum": "inference_s",
    "e2e_request_latency_seconds_sum": "request_s",
    "e2e_request_latency_seconds_count": "requests",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "first_token",
    "inter_token_latency_seconds": "inter_token",
    "time_per_output_token_seconds": "inter_token",
}
COUNTERS |= {f"{series}_sum": f"{name}_s" for series, name in HISTOGRAMS.items()}
COUNTERS |= {f"{series}_count": f"{name}s" for series, name in HISTOGRAMS.items()}
BUCKETS = {f"{series}_bucket": f"{name}/{{le}}" for series, name in HISTOGRAMS.items()}
_NAMES = GAUGES | COUNTERS | BUCKETS
_SPLITTING = ("__name__", "le", "position", "finished_reason", "reason")
_NAMING = ("pod", "kubernetes_pod_name", "pod_name", "instance")

# The labels that tell one engine from another.
EngineKey = tuple[tuple[str, str], ...]


@dataclass
class Scrape:
    """One engine's series at one time."""

    gauges: Sums = field(default_factory=dict)
    counters: Sums = field(default_factory=dict)

    def reading(self, earlier: "Scrape | None", time_s: float | None, seconds: float) -> Reading:
        """After a restart the counters began again at 0."""
        counts = dict(self.counters)
        if earlier and not self.was_reset_since(earlier):
            counts = {k: v - earlier.counters.get(k, v) for k, v in counts.items()}
        return Reading(time_s, seconds, counts, self.queue, self.gauges.get("hit_share"))

    def was_reset_since(self, earlier: "Scrape") -> bool:
        return any(self.counters.get(k, v) < v for k, v in earlier.counters.items())

    @property
    def queue(self) -> Queue | None:
        if not {"running", "waiting"} <= self.gauges.keys():
            return None
        gauge, swapped = self.gauges.get, self.gauges.get("swapped", 0)
        waiting = self.gauges["waiting"] + swapped
        usage, deferred = gauge("kv_usage"), min(waiting, gauge("waiting_deferred", 0))
        return Queue(self.gauges["running"], waiting, usage and min(1, usage), deferred, swapped)


def engine_key(labels: Mapping[str, str]) -> EngineKey:
    return tuple(sorted((k, v) for k, v in labels.items() if k not in _SPLITTING))


def short_name(series: str) -> str:
    return re.sub(PREFIX, "", series, count=1)


def figure_of(series: str, labels: Mapping[str, str]) -> tuple[str, bool] | None:
    """Our name for a series, and whether it is a gauge. None for one that is not used."""
    name = short_name(series)
    try:
        edge = {"le": float(labels["le"])} if name in BUCKETS else {}
        return _NAMES[name].format_map({**labels, **edge}), name in GAUGES
    except (KeyError, ValueError):
        return None


def put(scrape: Scrape, figure: tuple[str, bool], value: float) -> None:
    """A value that no counter can have is left out. 0.6.3 gives -1 for a cache that is off."""
    if 0 <= value < 1e18 and not math.isnan(value):
        (scrape.gauges if figure[1] else scrape.counters)[figure[0]] = value


def flags_for(key: EngineKey, settings: list[Mapping[str, str]], scrape: Scrape) -> Flags:
    """`settings` has the labels of each `cache_config_info`. That series lacks the model's name."""
    own = {k: v for k, v in key if k != "model_name"}
    labels = [each for each in settings if all(each.get(k, v) == v for k, v in own.items())]
    positions = sum(name.startswith("accepted_at_") for name in scrape.counters)
    return Flags.of(*labels[-1:], {"speculative_num_speculative_tokens": positions or None})


def name_engines(keys: list[EngineKey], default: str) -> list[str]:
    """Each one's pod or address, and as many other labels as it takes to tell them apart."""
    tables = list(map(dict, keys))
    names = [next((each[k] for k in _NAMING if k in each), default) for each in tables]
    for label in ("engine", "instance", *sorted({k for each in tables for k in each})):
        values: dict[str, set[str | None]] = {}
        for name, each in zip(names, tables, strict=True):
            values.setdefault(name, set()).add(each.get(label))
        names = [
            f"{name} {label}={each.get(label, '')}" if len(values[name]) > 1 else name
            for name, each in zip(names, tables, strict=True)
        ]
    return names
