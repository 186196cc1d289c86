"""Finds a lasting fall in the prefix cache's hits, and whether prompts became more work by it."""

from itertools import accumulate

from vllm_probe.analysis.summary.scheduler import FALL_IN_HITS
from vllm_probe.analysis.vllm_stats.load import (
    Load,
    Slice,
    Sums,
    add_to,
    hit_share,
    ratio,
    summed,
)
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger import parts

_LEAST_REQUESTS = 8
# Prompts that differ in length by more than this are other traffic.
_ALIKE_TIMES = 1.5
# In a log, prompts matter from so many computed tokens for each output token.
_LEAST_PROMPT_RATIO = 5


def count_fall(totals: Totals, load: Load) -> None:
    is_counted = "cache_queries" in load.sums
    slices = [Slice(None, load.before), *load.slices]
    slices = [each for each in slices if hit_share(each.sums) is not None or is_counted]
    if not (found := _cut_counters(slices) if is_counted else _cut_rates(slices)):
        return
    before, after = (summed(each.sums for each in own) for own in found)
    earlier, later = hit_share(before) or 0, hit_share(after) or 0
    if not is_counted:
        # The logged rate is of the latest 1,000 requests, so it follows a change slowly.
        earlier, later = (hit_share(own[-1].sums) or 0 for own in found)
    if earlier - later < FALL_IN_HITS:
        return
    totals[parts.HITS_FELL].since_us = round(1e6 * (found[1][0].time_s or 0))
    totals.counts |= {"hits_before": earlier, "hits_after": later}
    if is_counted:
        _count_prefill_time(totals, before, after)
    else:
        _count_prompt_work(totals, before, after, earlier)


def _cut_counters(slices: list[Slice]) -> tuple[list[Slice], list[Slice]] | None:
    """Where the hits before and after differ most surely."""
    names = ("cache_hits", "cache_queries", "first_tokens")
    own = ({name: each.sums.get(name, 0) for name in names} for each in slices)
    *firsts, whole = accumulate(own, lambda a, b: add_to(dict(a), b))

    def evidence(cut: int) -> float:
        before = firsts[cut - 1]
        after = {name: whole[name] - before[name] for name in names}
        if min(before["first_tokens"], after["first_tokens"]) < _LEAST_REQUESTS:
            return 0
        fall = (hit_share(before) or 0) - (hit_share(after) or 0)
        return fall * abs(fall) * before["cache_queries"] * after["cache_queries"]

    cut = max(range(1, len(slices)), key=evidence, default=0)
    return (slices[:cut], slices[cut:]) if cut and evidence(cut) > 0 else None


def _cut_rates(slices: list[Slice]) -> tuple[list[Slice], list[Slice]] | None:
    """After the highest rate that two readings held. One alone may be of a few requests."""
    shares = [hit_share(each.sums) or 0 for each in slices]
    cut = max(range(2, len(shares)), key=lambda n: (min(shares[n - 2 : n]), n), default=0)
    return (slices[:cut], slices[cut:]) if cut else None


def _count_prefill_time(totals: Totals, before: Sums, after: Sums) -> None:
    lengths = [ratio(each, "cache_queries", "first_tokens") or 0 for each in (before, after)]
    was_s, is_s = (ratio(each, "prefill_s", "requests") for each in (before, after))
    if was_s and is_s and max(lengths) <= _ALIKE_TIMES * min(lengths):
        totals.counts["prompt_work_times"] = is_s / was_s
        # Waits in the queue grow with it, so they are no part of the whole.
        whole_s = ratio(after, "inference_s", "requests") or is_s
        totals.counts["prompt_work_share"] = (is_s - was_s) / whole_s


def _count_prompt_work(totals: Totals, before: Sums, after: Sums, hits: float) -> None:
    """Newer releases log the prompt tokens that were computed. Older ones count the hits too."""
    was, now = (ratio(each, "prompt_tokens", "output_tokens") for each in (before, after))
    if was and now and now >= _LEAST_PROMPT_RATIO and now * (1 - hits) <= _ALIKE_TIMES * was:
        totals.counts["prompt_work_times"] = now / was
