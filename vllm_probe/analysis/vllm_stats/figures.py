"""Latency, throughput and the scheduler's state, from vLLM's own statistics."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from vllm_probe.analysis.read.probe_metrics import quantile
from vllm_probe.analysis.summary.section import Table
from vllm_probe.analysis.vllm_stats.findings import Judged
from vllm_probe.analysis.vllm_stats.load import Sums, hit_share, ratio, summed
from vllm_probe.analysis.vllm_stats.reader import buckets
from vllm_probe.analysis.vllm_stats.replica import Replica
from vllm_probe.wording import whole

# With fewer first tokens than this while it was watched, the figures are since its start.
_LEAST_FIRST_TOKENS = 10
_BUCKETS_OFF_SHARE = 0.25


class Estimate(Struct):
    """The quantiles are interpolated in vLLM's buckets, and are None where those do not reach."""

    mean_ms: float
    count: int
    p50_ms: float | None = None
    p99_ms: float | None = None
    # The edges that each of those lies between.
    buckets_ms: dict[str, tuple[float, float]] = {}
    estimated: bool = True


class Figures(Struct):
    """What the source lacks is None. The means are for one engine, over its readings."""

    inter_token: Estimate | None
    first_token: Estimate | None
    output_tokens_per_second: float | None
    prefix_hit_share: float | None


class Scheduler(Struct):
    engines: int
    limit: str | None
    # Of the time in which it had requests.
    limit_share: float | None
    mean_running: float | None
    max_running: float | None
    mean_waiting: float | None
    max_waiting: float | None
    mean_kv_usage: float | None
    max_kv_usage: float | None
    preemptions: int | None
    drafts: int | None
    accepted_drafts: int | None


def main_sums(replica: Replica) -> Sums:
    """The counts that latency and hits are taken from."""
    sums = replica.load.sums
    is_enough = sums.get("first_tokens", 0) >= _LEAST_FIRST_TOKENS
    return sums if is_enough or not replica.counted else replica.counted.sums


def measure(replicas: Sequence[Replica]) -> Figures:
    sums = summed(map(main_sums, replicas))
    if (hits := hit_share(sums)) is None:
        hits = hit_share(summed(each.load.sums for each in replicas))
    timed = [r.load for r in replicas if r.load.seconds and "output_tokens" in r.load.sums]
    per_s = None
    if timed:
        # Engines serve side by side, and a log's starts one after another.
        span_s = max(e.last_s or e.seconds for e in timed) - min(e.first_s or 0 for e in timed)
        seconds = min(span_s, sum(load.seconds for load in timed))
        seconds = max(seconds, *(load.seconds for load in timed))
        per_s = round(sum(load.sums["output_tokens"] for load in timed) / seconds, 3)
    between, first = estimate(sums, "inter_token"), estimate(sums, "first_token")
    return Figures(between, first, per_s, hits and round(hits, 6))


def estimate(sums: Sums, name: str) -> Estimate | None:
    if (mean_s := ratio(sums, f"{name}_s", f"{name}s")) is None:
        return None
    count, edges = sums[f"{name}s"], buckets(sums, name)
    waits = Estimate(round(1000 * mean_s, 3), round(count))
    # Prometheus gives one histogram for all of a server's starts.
    if edges and abs(edges[-1][1] - count) <= _BUCKETS_OFF_SHARE * count:
        for key, share in (("p50", 0.5), ("p99", 0.99)):
            if math.isfinite(seconds := quantile(edges, share) or math.inf):
                low_s = max((edge for edge, _ in edges if edge < seconds), default=0)
                high_s = min(edge for edge, _ in edges if edge >= seconds - 1e-9)
                setattr(waits, f"{key}_ms", round(1000 * seconds, 3))
                waits.buckets_ms[key] = 1000 * low_s, 1000 * high_s
    return waits


def measure_scheduler(judged: Sequence[Judged]) -> Scheduler:
    loads = [each.replica.load for each in judged]
    state = summed(load.sums for load in loads)
    counts = summed((each.replica.counted or each.replica.load).sums for each in judged)
    queued_s, limited_s = summed(e.queued_s for e in judged), summed(e.limited_s for e in judged)
    limit, share = max(queued_s, key=queued_s.__getitem__, default=None), None
    if limit in limited_s and state.get("seconds") and state.get("busy_s"):
        share = round(min(1, limited_s[limit] / state["busy_s"]), 6)
    means_and_peaks: list[Any] = []
    for name in ("running", "waiting", "kv_usage"):
        mean = ratio(state, name, "weight_s")
        peak = max((load.most[name] for load in loads), default=0)
        means_and_peaks += [None, None] if mean is None else [round(mean, 6), peak]
    totals: list[Any] = [
        round(counts[name]) if name in counts else None
        for name in ("preemptions", "drafted_tokens", "accepted_tokens")
    ]
    return Scheduler(len(judged), limit, share, *means_and_peaks, *totals)


def engines_table(judged: Sequence[Judged], most: int | None = None) -> Table:
    rows = []
    for each in judged[:most]:
        sums, figures = each.replica.load.sums, measure([each.replica])
        running, waiting, usage = (
            ratio(sums, n, "weight_s") for n in ("running", "waiting", "kv_usage")
        )
        rows.append(
            (
                each.replica.name,
                *(None if mean is None else f"{mean:,.1f}" for mean in (running, waiting)),
                *(None if s is None else f"{s:.0%}" for s in (usage, figures.prefix_hit_share)),
                whole(figures.output_tokens_per_second),
                *(w and f"{w.mean_ms:,.1f}" for w in (figures.inter_token, figures.first_token)),
                each.limit,
            )
        )
    cut = f"; the first {most}" * (len(judged) > len(rows))
    headers = ("engine", "running", "waiting", "KV", "hits", "tokens/s", "between ms", "first ms")
    return Table(f"Each engine's means{cut}", (*headers, "limit"), rows)
