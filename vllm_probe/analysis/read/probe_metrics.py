"""The probe's own part of a /metrics text, for each engine."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout

_PROBE = "vllm_probe_"
# Each metric, with the labels that tell its rows apart.
_TOTALS = {
    "inter_token_seconds_bucket": "le",
    "first_token_seconds_bucket": "le",
    "forward_seconds_count": "phase",
    "request_seconds_total": "",
    "step_seconds_total": "",
    "delay_seconds_total": "cause",
    "delay_reason_seconds_total": "cause/reason",
    "delay_state_total": "cause/reason/figure",
    "evidence_total": "figure",
    "freezes_total": "cause",
    "slo_requests_total": "",
    "slo_missed_total": "cause",
    "queued_seconds_total": "limit",
    "preemptions_total": "",
    "output_tokens_total": "",
    "tokens_total": "phase",
    "busy_seconds_total": "role",
    "cpu_wait_seconds_total": "role",
    "cpu_throttled_seconds_total": "role",
    "crashes_total": "kind",
    "dropped_total": "what",
    "stall_seconds_total": "kind",
    "stalls_total": "kind",
}
_GAUGES = {
    "requests": "state",
    "kv_cache_usage_ratio": "",
    "scheduler_limit": "limit",
    "no_step_seconds": "",
    "forward_in_flight_seconds": "",
    "all_reduce_status": "status",
    "not_recording": "reason",
}
_LABELS = _TOTALS | _GAUGES
# The parser takes a tenth of a second over a whole scrape, so it is given only these lines.
_WANTED = re.compile("\n((?:{})[{{ ].*)".format("|".join(_PROBE + name for name in _LABELS)))
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")
# vLLM and the probe each give settings in one series' labels.
_SETTINGS = [
    re.compile(rf"\n({name}\{{.*)") for name in ("vllm:cache_config_info", f"{_PROBE}flags_info")
]

# A metric's name without the probe's prefix, and the value of its label.
Key = tuple[str, str]


@dataclass(frozen=True)
class Counts:
    """One engine's counters over some period, and its gauges at the period's end."""

    totals: dict[Key, float] = field(default_factory=dict)
    gauges: dict[Key, float] = field(default_factory=dict)

    def value(self, name: str, label: str = "") -> float | None:
        return self.totals.get((name, label), self.gauges.get((name, label)))

    def by_label(self, name: str) -> dict[str, float]:
        rows = self.totals if name in _TOTALS else self.gauges
        return {label: value for (metric, label), value in rows.items() if metric == name}

    def since(self, earlier: "Counts") -> "Counts":
        gained = {key: value - earlier.totals.get(key, 0) for key, value in self.totals.items()}
        return Counts(gained, self.gauges)

    def was_reset_since(self, earlier: "Counts") -> bool:
        return any(self.totals.get(key, 0) < value for key, value in earlier.totals.items())

    def largest(self, histogram: str) -> float:
        """The highest edge that some value was above."""
        buckets = self.by_label(f"{histogram}_bucket")
        count = max(buckets.values(), default=0)
        return max((float(le) for le, below in buckets.items() if below < count), default=0)

    def quantile(self, histogram: str, share: float) -> float | None:
        edges = self.by_label(f"{histogram}_bucket")
        return quantile(sorted((float(le), n) for le, n in edges.items()), share)


def quantile(buckets: list[tuple[float, float]], share: float) -> float | None:
    """As Prometheus estimates it, but infinite if it is past the last edge."""
    if not buckets or buckets[-1][1] <= 0:
        return None
    rank, low_edge, low_count = share * buckets[-1][1], 0.0, 0.0
    for edge, count in buckets:
        if count >= rank:
            return low_edge + (edge - low_edge) * (rank - low_count) / (count - low_count)
        low_edge, low_count = edge, count
    return None


def dropped(counts: Counts) -> bool:
    """Whether rows were lost that reports are made from."""
    return any(counts.value("dropped_total", series) for series in layout.SERIES)


@dataclass(frozen=True)
class Metrics:
    # By DP rank. What has none, such as the API server, is under None.
    engines: dict[int | None, Counts]
    has_probe: bool
    # It changes when another process answers. Some servers do not give it.
    process_start: str | None
    flags: dict[str, object]

    def flags_of(self, counts: Counts, *more: dict[str, object]) -> Flags:
        limits = {k: round(v) for k, v in counts.by_label("scheduler_limit").items()}
        return Flags.of(limits, self.flags, *more)


def parse(body: bytes) -> Metrics:
    """Raises ValueError for a line that is not in Prometheus's text format."""
    text = "\n" + body.decode("utf-8-sig", errors="replace")
    by_rank: defaultdict[tuple[str, str, str, Key], float] = defaultdict(float)
    for family in text_string_to_metric_families("\n".join(_WANTED.findall(text))):
        for sample in family.samples:
            name, labels = sample.name.removeprefix(_PROBE), sample.labels
            label = "/".join(labels.get(each, "") for each in _LABELS[name].split("/"))
            if _LABELS[name] == "le" and not float(label) >= 0:
                raise ValueError("a bucket's edge is not a time")
            if 0 <= sample.value < math.inf:
                engine = labels.get("dp_rank", "")
                rank = labels.get("tp_rank", ""), labels.get("pp_rank", "")
                by_rank[(engine, *rank, (name, label))] += sample.value
    engines: defaultdict[int | None, Counts] = defaultdict(Counts)
    for (engine, _, _, key), value in by_rank.items():
        counts = engines[int(engine) if engine else None]
        rows = counts.totals if key[0] in _TOTALS else counts.gauges
        # An engine's ranks all count the same forwards, and any one of them can hold it up.
        rows[key] = max(rows.get(key, 0), value)
    started = _STARTED.search(text)
    return Metrics(
        dict(engines),
        f"\n{_PROBE}" in text,
        started[1] if started else None,
        _flags(text),
    )


def _flags(text: str) -> dict[str, object]:
    lines = "\n".join(match[1] for pattern in _SETTINGS if (match := pattern.search(text)))
    samples = (each for family in text_string_to_metric_families(lines) for each in family.samples)
    labels = {name: value for each in samples for name, value in each.labels.items()}
    return {**labels, **msgspec.json.decode(labels.get("flags", "{}"), type=dict[str, object])}
