"""What users felt get worse, whatever the reason: the server's speed, its cache or the traffic."""

from msgspec import Struct

from vllm_probe.analysis.summary.latency import Latency
from vllm_probe.wording import LATENCY_NAMES, percent_change

# A quantile of fewer waits than this moves by chance.
_LEAST_COUNTS = {"p50": 10, "p99": 300}


class Felt(Struct):
    # A key of `summary --json`, such as `first_token`.
    wait: str
    statistic: str
    base_ms: float
    new_ms: float
    change_percent: float


def felt_changes(base: Latency, new: Latency) -> list[Felt]:
    """Each figure that both sides have from enough waits, the largest rise first."""
    found = []
    for wait in LATENCY_NAMES:
        before, after = getattr(base, wait), getattr(new, wait)
        for statistic, least in _LEAST_COUNTS.items() if before and after else ():
            base_ms, new_ms = (getattr(each, f"{statistic}_ms") for each in (before, after))
            if min(before.count, after.count) >= least and base_ms > 0:
                found.append(
                    Felt(wait, statistic, base_ms, new_ms, percent_change(new_ms, base_ms))
                )
    return sorted(found, key=lambda each: -each.change_percent)
