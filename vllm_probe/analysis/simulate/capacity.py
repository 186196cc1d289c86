"""How many requests a second one replica can take, and whether more came than any flags serve."""

import math
from dataclasses import replace
from typing import NamedTuple

from vllm_probe.analysis.simulate.costs import EXPECTED, Lean
from vllm_probe.analysis.simulate.planner import Planner
from vllm_probe.analysis.simulate.scheduler import Limits
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import MET_SHARE

# At its very limit a queue never drains, so only this share of that can be sustained.
_SUSTAINABLE_SHARE = 0.95
# A short recording is repeated up to so many requests.
STEADY_REQUESTS = 600
_MAX_WARM_UP = 1024
# The sustainable rate is sought down to this share of the limit, to within this share of itself.
_LEAST_SHARE, _PRECISION = 1 / 32, 0.04
# The limits that stand for the best flags, and how much larger a capped KV cache is taken to get.
_LARGE_SEQS, _LARGE_STEP_TOKENS, _TIMES_LARGER = 256, 8192, 16
# An overload lasts this long, and leaves more requests behind than this and than chance would.
_MIN_OVERLOAD_US, MIN_BACKLOG, _DEVIATIONS = 5_000_000, 15, 2.5
OVERLOADED = "The server is overloaded: more work arrives than any flags can serve."


class Overload(NamedTuple):
    first: RequestRow
    seconds: float
    arrivals_per_s: float
    most_per_s: float


def most_per_s(planner: Planner, limits: Limits, lean: Lean = EXPECTED) -> float:
    """The rate at which requests are served while the queue is never empty."""
    warm_up = min(2 * limits.seqs, _MAX_WARM_UP)
    traffic = planner.recorded.traffic.steady(warm_up + STEADY_REQUESTS).at_rate(math.inf)
    served = planner.replay(traffic, limits, lean).requests
    begun_us = sorted(each.arrival_us + each.first_token_us for each in served)
    # Whole copies of the recording are counted, where there are several.
    count, size = len(served) - warm_up, len(planner.recorded.traffic.requests)
    count = count // size * size or count
    calls = count * len(planner.recorded.traffic.calls) / size
    return 1e6 * calls / max(1, begun_us[-1] - begun_us[-1 - count])


def sustainable_per_s(planner: Planner, limits: Limits, lean: Lean = EXPECTED) -> float:
    """The highest steady rate within the targets, if there are any. 0 if none is."""
    high = _SUSTAINABLE_SHARE * most_per_s(planner, limits, lean)
    traffic, least = planner.recorded.traffic.steady(STEADY_REQUESTS), _LEAST_SHARE * high

    def holds(per_s: float) -> bool:
        outcome = planner.replay(traffic.at_rate(per_s), limits, lean)
        return (outcome.met_share(planner.slo) or 0) >= MET_SHARE

    if planner.slo is None or holds(high):
        return high
    low = 0.0
    while high > max(least, low * (1 + _PRECISION)):
        per_s = (low + high) / 2
        low, high = (per_s, high) if holds(per_s) else (low, per_s)
    return low


def replicas_for(arrivals_per_s: float, sustainable: float) -> int | None:
    return max(1, math.ceil(arrivals_per_s / sustainable)) if sustainable else None


def find_overload(planner: Planner, rows: list[RequestRow]) -> Overload | None:
    """The time in which requests would pile up under any flags, if most waiting came of that."""
    limits = planner.limits
    # Clients that wait for their answers cannot outrun a server.
    if planner.recorded.traffic.clients or not _longest_backlog(rows, most_per_s(planner, limits)):
        return None
    larger = replace(
        limits,
        seqs=max(limits.seqs, _LARGE_SEQS),
        step_tokens=max(limits.step_tokens, _LARGE_STEP_TOKENS),
        prefill_threshold=0,
    )
    # A cache that was made small on purpose can be many times larger. Otherwise FP8 doubles it.
    flags = planner.recorded.server.flags
    is_capped = flags.num_gpu_blocks_override or flags.kv_cache_memory_bytes
    larger = replace(larger, blocks=limits.blocks * (_TIMES_LARGER if is_capped else 2))
    smaller_steps = replace(larger, step_tokens=max(limits.step_tokens, larger.seqs))
    most = max(most_per_s(planner, each) for each in {limits, larger, smaller_steps})
    # A server that would keep up with enough CPU needs that, and no replica.
    return _longest_backlog(rows, most / (1 - planner.recorded.cpu_wait_share))


def _longest_backlog(rows: list[RequestRow], per_s: float) -> Overload | None:
    """Of a server that finishes `per_s` requests a second, whatever their lengths."""
    # For each request: the backlog once it has come, and the first request of that backlog.
    backlogs = [(1.0, 0)]
    for number in range(1, len(rows)):
        served = per_s * (rows[number].monotonic_us - rows[number - 1].monotonic_us) / 1e6
        backlog, first = backlogs[-1]
        backlogs.append((backlog - served + 1, first) if backlog > served else (1, number))
    peak = max(range(len(rows)), key=backlogs.__getitem__)
    backlog, first = backlogs[peak]
    span_us, count = rows[peak].monotonic_us - rows[first].monotonic_us, peak - first
    waits_us = [row.first_token_us or row.end_us for row in rows]
    own_us = sum(us for us, (_, own) in zip(waits_us, backlogs, strict=True) if own == first)
    if span_us < _MIN_OVERLOAD_US or backlog < max(MIN_BACKLOG, _DEVIATIONS * math.sqrt(count)):
        return None
    overload = Overload(rows[first], span_us / 1e6, 1e6 * count / span_us, per_s)
    return overload if 2 * own_us >= sum(waits_us) else None
