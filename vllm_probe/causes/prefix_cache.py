"""Text that an earlier prompt had is computed again, where the prefix cache could have had it."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.preemption import more_kv_cache
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.evidence import LARGER_CACHES

# A larger cache is advised if it would have kept this much of what was evicted.
_WORTH_SHARE = 0.5
_MORE_WORK_TIMES = 2
_ROUTE = "send the requests that share a prefix to the same replica"


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    if reason == "evicted":
        return _evicted(totals, flags)
    if reason == "fell":
        return _fell(totals, cost.since_us)
    if reason == "off":
        text = "The prefix cache is off, and prompts share their starts."
        change = flags.change("enable_prefix_caching", True, "a little CPU for each prompt")
        advice = Advice.to_try("so that a shared start is computed once", change)
        return Explanation(text, advice, _would_hit(totals, "With it", "cache_off_tokens"))
    text = (
        "Prompts share a long text, but something before it differs, such as a timestamp or an "
        "id. So the prefix cache cannot find that text."
    )
    advice = Advice(
        "Have the client put what changes after the shared text. That needs no restart, and no "
        "vLLM flag helps."
    )
    began = [(cost.since_us, "the first such prompt in this period.")] if cost.since_us else []
    would_hit = _would_hit(totals, "With the shared text first", "shifted_tokens")
    return Explanation(text, advice, [*began, *would_hit])


def _would_hit(totals: Totals, condition: str, name: str) -> list[tuple[int | None, str]]:
    hits, more = (totals.ratio(each, "prompt_tokens") for each in ("cached_tokens", name))
    if hits is None or more is None:
        return []
    return [(None, f"{condition}, about {min(1, hits + more):.0%} of the prompt tokens would hit.")]


def _evicted(totals: Totals, flags: Flags) -> Explanation:
    text = "Prefixes were evicted from the cache before they were used again."
    hits = totals.ratio("cached_tokens", "prompt_tokens")
    if hits is None:
        return Explanation(text, more_kv_cache(flags, 2, _aim(2)))
    twice, four_times = (
        min(1, hits + (totals.ratio(name, "prompt_tokens") or 0)) for name in LARGER_CACHES.values()
    )
    evidence = (
        f"{hits:.0%} of the prompt tokens hit. A cache twice as large would hit about {twice:.0%}, "
        f"and one four times as large {four_times:.0%}."
    )
    kept = {
        times: totals.ratio(name, "evicted_tokens") or 0 for times, name in LARGER_CACHES.items()
    }
    if enough := [times for times, share in kept.items() if share >= _WORTH_SHARE]:
        advice = more_kv_cache(flags, enough[0], _aim(enough[0]))
    elif flags.on_gpu and flags.has("kv_offloading_size") and not flags.kv_transfer_kv_connector:
        change = flags.change("kv_offloading_size", None, "that many GiB of the host's memory")
        advice = Advice.to_try("to keep evicted prefixes on the host", change)
    else:
        advice = Advice(f"A larger cache would hardly help. Add replicas, and {_ROUTE}.")
    return Explanation(text, advice, [(None, evidence)])


def _fell(totals: Totals, since_us: int) -> Explanation:
    times = totals.counts.get("prompt_work_times", 1)
    advice = Advice(
        "Look for what changed then: text before the shared part of the prompts, such as a "
        "timestamp; the routing; or more prefixes than the cache holds. The probe tells which."
    )
    began = [(since_us, "the first reading with fewer hits.")] if since_us else []
    text = f"{note(totals, Flags())} A prompt now takes about {times:,.0f} times the work."
    return Explanation(text, advice, began, "The prefix cache hits less, so prompts take longer.")


def note(totals: Totals, flags: Flags) -> str | None:
    if "hits_before" not in totals.counts:
        return None
    before, after = (totals.counts[f"hits_{when}"] for when in ("before", "after"))
    return f"The prefix cache's hits fell from {before:.0%} of the prompt tokens to {after:.0%}."


def _fell_and_costs(totals: Totals) -> bool:
    """Other traffic hits less too, so prompts of the same length must have become more work."""
    times, share = (totals.counts.get(f"prompt_work_{name}") for name in ("times", "share"))
    return (times or 0) >= _MORE_WORK_TIMES and (share is None or share >= CAUSE.share)


def _aim(times: int) -> str:
    return f"toward a cache {'twice' if times == 2 else 'four times'} as large"


CAUSE = Cause(
    kind="prefix_cache",
    headline="Prompts miss the prefix cache, so the same text is computed again.",
    name="computing known prefixes again",
    share=0.1,
    explain=explain,
    alert="VllmPrefixCacheMisses",
    meaning="The cache was off, a prefix was evicted, or shared text came after text that differs",
    cure="Turn the cache on or enlarge it, or put the shared text first",
    note=note,
    needs_hook=True,
    without_cost=_fell_and_costs,
)
