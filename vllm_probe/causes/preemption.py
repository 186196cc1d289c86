"""The KV cache is full, so requests are kept waiting or are put back in the queue."""

import math
import re

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.releases import release_of
from vllm_probe.formats.totals import Cost, Totals
from vllm_probe.wording import counted, duration

_AIM = "so that more requests fit in the KV cache"
_LEAST_PREEMPTIONS = 3
# From the old default of 0.9 or 0.92, more adds only a few percent.
_LOW_MEMORY_SHARE, _MAX_MEMORY_SHARE = 0.9, 0.95
# From this release on, vLLM takes all the memory that is free unless it is told otherwise.
_TAKES_ALL_MEMORY = (0, 34)
# No attention backend has an FP8 cache for cards before Ampere.
# A log may show that much, and not the card's name.
BEFORE_AMPERE = "a card from before Ampere"
_OLD_CARDS = re.compile(
    rf"\b(?:T4G?|V100S?|P100|P40|GTX|TITAN|RTX 20\d\d|Quadro RTX|{BEFORE_AMPERE})\b"
)


def explain(totals: Totals, flags: Flags) -> Explanation:
    cost, text = totals.of(CAUSE.kind), "Requests waited for room in the KV cache."
    if totals.preemptions:
        text = (
            f"The KV cache was full: {counted(totals.preemptions, 'preemption')} put a running "
            "request back in the queue, to be computed again."
        )
    frozen = [
        (wait.time_unix_us, f"a preempted request's stream froze for {duration(wait.us / 1000)}.")
        for wait in cost.longest[:1]
    ]
    running, waiting = cost.mean("running"), cost.mean("waiting")
    times = (running + waiting) / running if running and waiting else 2
    return Explanation(text, more_kv_cache(flags, times), [*frozen, *describe_queue(cost)])


def describe_queue(cost: Cost) -> list[tuple[None, str]]:
    running, waiting, usage = map(cost.mean, ("running", "waiting", "kv_usage"))
    if running is None or waiting is None or usage is None:
        return []
    state = f"{running:,.1f} requests were running and {waiting:,.1f} waiting"
    return [(None, f"Meanwhile {state} on average, with the KV cache {usage:.0%} full.")]


def more_kv_cache(flags: Flags, times: float = 2, aim: str = _AIM) -> Advice:
    """The first of these settings that is given decides the cache's size."""
    for name in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
        if size := getattr(flags, name):
            return _larger_size(flags, name, size, times, aim)
    share = flags.gpu_memory_utilization
    if share and share < _LOW_MEMORY_SHARE and flags.on_gpu:
        takes_all = release_of(flags.vllm_version) >= _TAKES_ALL_MEMORY
        value, price = False if takes_all else _MAX_MEMORY_SHARE, "less memory to spare on the GPU"
        return Advice.to_try(aim, flags.change("gpu_memory_utilization", value, price))
    if not flags.on_gpu:
        return Advice(f"Raise VLLM_CPU_KVCACHE_SPACE, {aim}. The price: more memory.")
    has_fp8 = not _OLD_CARDS.search(flags.gpu_name or "")
    if has_fp8 and flags.cache_dtype in (None, "auto", "float16", "bfloat16"):
        halved = flags.change("cache_dtype", "fp8", "a little accuracy")
        return Advice.to_try("which halves each token's room in the KV cache", halved)
    return _more_gpus(flags, aim)


def _larger_size(flags: Flags, name: str, size: int, times: float, aim: str) -> Advice:
    """vLLM takes a size as given, whether or not the card has that much."""
    if flags.on_gpu:
        aim = "so that vLLM gives the KV cache all the memory that it may use"
        return Advice.to_try(aim, flags.change(name, False, "less memory to spare on the GPU"))
    if name == "kv_cache_memory_bytes":
        aim = f"with VLLM_CPU_KVCACHE_SPACE unset, {aim}"
        return Advice.to_try(aim, flags.change(name, 2 * size, "more of the host's memory"))
    blocks = min(max(2, math.ceil(times)), 16) * size
    return Advice.to_try(aim, flags.change(name, blocks, "more memory"))


def _more_gpus(flags: Flags, aim: str) -> Advice:
    """Ranks beyond the model's KV heads hold copies of the cache, and add no room."""
    ranks, heads = flags.tensor_parallel_size or 1, flags.model_kv_heads
    name = "decode_context_parallel_size"
    if heads and ranks >= 2 * heads and flags.has(name) and getattr(flags, name) in (None, 1):
        aim = "so that the ranks share the KV cache and do not each hold a copy"
        return Advice.to_try(aim, flags.change(name, ranks // heads, "more traffic between GPUs"))
    if heads and heads % (2 * ranks) == 0:
        return Advice.to_try(aim, flags.change("tensor_parallel_size", 2 * ranks, "more GPUs"))
    return Advice("No flag gives the KV cache much more room. Add a replica. The price: more GPUs.")


def _preempts_often(totals: Totals) -> bool:
    requests = totals.counts.get("requests", 0)
    return requests > 0 and totals.preemptions >= max(_LEAST_PREEMPTIONS, CAUSE.share * requests)


CAUSE = Cause(
    kind="preemption",
    headline="The KV cache is too small for this load, so requests wait or freeze.",
    name="waiting for room in the KV cache",
    share=0.05,
    explain=explain,
    alert="VllmKvCacheTooSmall",
    meaning="The KV cache was full, so requests were kept waiting or put back",
    cure="Change the flag that sets the size of this server's KV cache",
    without_cost=_preempts_often,
)
