"""Every metric the probe exports. Names and labels are public: add, never rename."""

from dataclasses import dataclass
from typing import Literal

from vllm_probe.causes import CAUSES

PREFIX = "vllm_probe_"
# On every series. The ranks are empty for a process that is not a worker.
PROCESS_LABELS = ("model_name", "tp_rank", "pp_rank", "dp_rank")

# The most series on one /metrics for up to eight ranks.
MAX_SERIES = 3000

# The edges that the server counts into, from 1 ms to 60 s. Each is at most 1.25 times the one
# before, which bounds the error of a quantile.
_DECADE = (100, 125, 150, 175, 200, 250, 300, 350, 400, 500, 600, 700, 800)
FORWARD_BUCKETS = tuple(
    edge for scale in (100_000, 10_000, 1000, 100, 10) for n in _DECADE if (edge := n / scale) <= 60
)
# The edges that every rank exports on a node of any size. The first release saved only these.
COARSE_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 2.0, 10.0)
SIZE_BANDS = ((8, "1-8"), (64, "9-64"), (512, "65-512"))
LARGEST_SIZE = "513+"
# Only an engine's first rank counts decode shapes.
_SHAPES = 160
MAX_ROUTES, MAX_ADAPTERS, MAX_VALUES = 12, 32, 32
# Each kind also has a name for all further ones, and a route may be unknown.
_GROUPS = MAX_ROUTES + MAX_ADAPTERS + MAX_VALUES + 4
SHAPE_METRICS = tuple(f"decode_shape_{unit}_total" for unit in ("seconds", "forwards", "context"))


@dataclass(frozen=True)
class Metric:
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    # A sample leaves out `role`. It is filled in at the scrape, because a process's role changes.
    labels: tuple[str, ...] = ()
    # The most label combinations that one process keeps.
    max_rows: int = 1
    # One process may write this for every rank of its node, and `max_rows` is then for each rank.
    per_rank: bool = False


def _gpu_metric(
    kind: Literal["counter", "gauge"], help: str, *labels: str, max_rows: int = 1
) -> Metric:
    return Metric(kind, help, ("uuid", *labels), max_rows, per_rank=True)


METRICS = {
    "forward_seconds": Metric("histogram", "Time of one forward.", ("phase", "size"), 15),
    "forward_in_flight_seconds": Metric("gauge", "Age of the unfinished forward; 0 when idle."),
    "tokens_total": Metric(
        "counter", "Tokens computed. Every TP and PP rank counts the same tokens.", ("phase",), 2
    ),
    "region_seconds_total": Metric(
        "counter", "Time in a region without its children.", ("phase", "region"), 54
    ),
    "region_forwards_total": Metric(
        "counter", "Forwards that timed a region.", ("phase", "region"), 54
    ),
    "decode_shape_seconds_total": Metric(
        "counter", "Time in decode forwards of one shape.", ("tokens", "context"), _SHAPES
    ),
    "decode_shape_forwards_total": Metric(
        "counter", "Decode forwards of one shape.", ("tokens", "context"), _SHAPES
    ),
    "decode_shape_context_total": Metric(
        "counter", "Tokens of context that those forwards read.", ("tokens", "context"), _SHAPES
    ),
    "host_seconds_total": Metric("counter", "Host time inside forwards.", ("phase",), 7),
    "host_gap_seconds_total": Metric("counter", "Host time between forwards."),
    "device_gap_seconds_total": Metric("counter", "Device time between forwards."),
    "sample_gap_seconds_total": Metric(
        "counter", "Device time between a step's model run and its sampling."
    ),
    "first_token_seconds": Metric("histogram", "From a request's arrival to its first token."),
    "inter_token_seconds": Metric("histogram", "Time between two tokens of a request."),
    "output_tokens_total": Metric("counter", "Tokens generated, without rejected drafts."),
    "request_seconds_total": Metric("counter", "Time that requests have spent in the server."),
    "delay_seconds_total": Metric(
        "counter", "The part of that time that a cause cost.", ("cause",), len(CAUSES)
    ),
    "delay_reason_seconds_total": Metric(
        "counter", "The same, by the cause's reason.", ("cause", "reason"), 3 * len(CAUSES)
    ),
    "delay_state_total": Metric(
        "counter",
        "The same, times a figure of the engine's state meanwhile.",
        ("cause", "reason", "figure"),
        2 * len(CAUSES),
    ),
    "evidence_total": Metric(
        "counter", "Sums that causes give as evidence, such as cached_tokens.", ("figure",), 64
    ),
    "slo_requests_total": Metric("counter", "Finished requests that were judged by the targets."),
    "slo_missed_total": Metric(
        "counter", "Those that missed a target, by the cause.", ("cause",), len(CAUSES) + 2
    ),
    "group_requests_total": Metric(
        "counter", "Finished requests, by route, adapter or header.", ("by", "group"), _GROUPS
    ),
    "group_tokens_total": Metric(
        "counter", "Their input and output tokens.", ("by", "group", "side"), 2 * _GROUPS
    ),
    "group_seconds_total": Metric(
        "counter", "Their share of the steps' time.", ("by", "group", "side"), 2 * _GROUPS
    ),
    "startup_seconds": Metric("gauge", "The length of a phase of start-up.", ("phase",), 12),
    "freezes_total": Metric(
        "counter", "Times that a cause stopped a stream for a second.", ("cause",), len(CAUSES)
    ),
    "advice_info": Metric(
        "gauge", "The flag to change against a cause, lately.", ("cause", "flag"), len(CAUSES)
    ),
    "flags_info": Metric("gauge", "The settings that advice depends on, as JSON.", ("flags",)),
    "step_seconds_total": Metric("counter", "Time in which the engine had requests."),
    "queued_seconds_total": Metric(
        "counter", "Time that requests waited in the queue, by what kept them out.", ("limit",), 4
    ),
    "requests": Metric("gauge", "Requests that are running, waiting or held.", ("state",), 3),
    "kv_cache_usage_ratio": Metric("gauge", "The share of the KV cache in use."),
    "preemptions_total": Metric("counter", "Requests put back in the queue for lack of KV cache."),
    "scheduler_seconds_total": Metric("counter", "The scheduler's own time."),
    "scheduler_limit": Metric("gauge", "What the scheduler was started with.", ("limit",), 3),
    "no_step_seconds": Metric("gauge", "Time since a step ended, with requests running; else 0."),
    "busy_seconds_total": Metric("counter", "Time in which a process had work.", ("role",)),
    "cpu_wait_seconds_total": Metric(
        "counter", "The part of that time that its serving thread waited for a CPU.", ("role",)
    ),
    "cpu_throttled_seconds_total": Metric(
        "counter", "Time that its cgroup's CPU limit held back, over all CPUs.", ("role",)
    ),
    "events_total": Metric("counter", "Calls of bi100_profile_count.", ("counter",), 12),
    "dropped_total": Metric("counter", "Items that the probe could not keep.", ("what",), 14),
    "errors_total": Metric("counter", "Faults inside the probe.", ("feature",), 16),
    "not_recording": Metric("gauge", "1 if records or a feature are missing.", ("reason",), 6),
    "omitted_series": Metric("gauge", "Series left out of this scrape to stay under the cap."),
    "overhead_seconds_total": Metric(
        "counter", "The probe's own time, on the serving thread or on its own.", ("thread",), 2
    ),
    "device_memory_bytes": Metric(
        "gauge",
        "Device memory, as torch's allocator or NVML sees it.",
        ("state",),
        3,
        per_rank=True,
    ),
    "crashes_total": Metric("counter", "Failures seen by this process.", ("kind",), 4),
    "hangs_total": Metric("counter", "Hangs reported by this process."),
    "stalls_total": Metric("counter", "Pauses of at least the threshold.", ("role", "kind"), 3),
    "stall_seconds_total": Metric("counter", "Time in those pauses.", ("role", "kind"), 3),
    "gc_seconds_total": Metric("counter", "Time in garbage collection.", ("role",)),
    "all_reduce_latency_seconds": Metric("gauge", "Start-up check: a decode-sized all-reduce."),
    "all_reduce_bus_bytes_per_second": Metric("gauge", "Start-up check: the largest all-reduce."),
    "all_reduce_status": Metric("gauge", "Start-up check: 1 for its grade.", ("status",)),
    "gpu_clock_hertz": _gpu_metric("gauge", "SM clock."),
    "gpu_throttled": _gpu_metric("gauge", "1 while a reason slows the GPU.", "reason", max_rows=5),
    "gpu_temperature_celsius": _gpu_metric("gauge", "GPU temperature."),
    "gpu_power_watts": _gpu_metric("gauge", "Power draw."),
    "gpu_ecc_errors_total": _gpu_metric(
        "counter", "ECC errors since driver load.", "kind", max_rows=2
    ),
    "gpu_lost": _gpu_metric("gauge", "1 after NVML reports that the GPU is lost."),
}
