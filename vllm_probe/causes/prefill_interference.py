"""Decoding requests share a step with a prefill, and wait for it."""

import math

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Cost, Totals
from vllm_probe.wording import counted, describe_prefill, duration

# A GPU takes about as long for any step below some hundred tokens.
_MIN_CHUNK_ON_GPU, _MIN_CHUNK_ON_CPU = 512, 64
_LIMITS = ("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold")
_PRICE = "a long prompt's first token comes later, and more steps carry a prefill"


def explain(totals: Totals, flags: Flags) -> Explanation:
    if flags.is_pooling:
        text = "Requests waited for steps that were full of bulk requests' inputs."
        return Explanation(text, _smaller_batches(totals.of(CAUSE.kind), flags))
    cost, text = totals.of(CAUSE.kind), "Decoding requests waited for other requests' prefills."
    for wait in cost.longest[:1]:
        text = (
            f"{describe_prefill(wait.tokens).capitalize()} held up "
            f"{counted(wait.requests, 'decoding request')} for "
            f"{duration((wait.us + wait.usual_us) / 1000)}"
        )
        text += f", where a step takes {duration(wait.usual_us / 1000)} without it."
        text += f" {cost.waits:,} steps were held up." * (cost.waits > 1)
    evidence = [
        (
            wait.time_unix_us,
            f"{counted(wait.requests, 'request')} waited "
            f"{duration((wait.us + wait.usual_us) / 1000)} beside {describe_prefill(wait.tokens)}.",
        )
        for wait in cost.longest
    ]
    return Explanation(text, smaller_chunks(cost, flags), evidence)


def _smaller_batches(cost: Cost, flags: Flags) -> Advice:
    """A pooling model's step must have room for its longest input."""
    tokens = cost.mean("tokens") or 0
    floor = max(smallest_chunk(flags), flags.max_model_len or tokens, flags.max_num_seqs or 0)
    budget = math.ceil(max(floor, 2 ** int(math.log2(max(tokens / 4, 1)))))
    if 1.5 * budget > tokens:
        return Advice(
            "No flag makes these steps much shorter. Give bulk work a replica of its own."
        )
    change = flags.change("max_num_batched_tokens", budget, "bulk requests take somewhat longer")
    return Advice.to_try("to make those steps shorter", change)


def smaller_chunks(cost: Cost, flags: Flags) -> Advice:
    limits = [value for name in _LIMITS if (value := getattr(flags, name))]
    tokens = min(*limits, cost.mean("tokens") or math.inf, math.inf)
    if tokens == math.inf:
        return Advice(f"Lower --max-num-batched-tokens. The price: {_PRICE}.")
    floor = max(
        smallest_chunk(flags),
        cost.mean("floor_tokens") or 0,
        # The decoding requests take their share of a step first.
        2 * (cost.mean("running") or 0),
        (flags.kv_block_tokens or 0) * (flags.mamba_cache_mode == "align"),
    )
    chunk = 2 ** max(math.ceil(math.log2(floor)), int(math.log2(max(tokens / 4, 1))))
    name = flag_for(chunk, flags)
    chunk = max(chunk, (flags.max_num_seqs or 0) * (name == "max_num_batched_tokens"))
    if 1.5 * chunk > tokens:
        return Advice(
            "No flag helps: shorter prefills than these would hardly shorten a step. Add a "
            "replica, so that each computes fewer prompts. The price: more hardware."
        )
    changes = [flags.change(name, chunk, _PRICE)]
    if flags.enable_chunked_prefill is False:
        changes.append(flags.change("enable_chunked_prefill", True, _PRICE))
    return Advice.to_try("to cut long prompts into shorter steps", *changes)


def smallest_chunk(flags: Flags) -> int:
    return _MIN_CHUNK_ON_GPU if flags.on_gpu else _MIN_CHUNK_ON_CPU


def flag_for(chunk: int, flags: Flags) -> str:
    """vLLM refuses a budget below --max-num-seqs. Drafts and images need room in it too."""
    budget, in_a_step = flags.max_num_batched_tokens or 0, flags.max_num_scheduled_tokens
    needs_room = flags.is_multimodal_model or flags.speculative_method
    if chunk >= (flags.max_num_seqs or 0) and not needs_room and (in_a_step or budget) >= budget:
        return "max_num_batched_tokens"
    # The threshold caps each request and not the step, so it does little when prompts share one.
    if flags.has("max_num_scheduled_tokens") and not flags.is_multimodal_model:
        return "max_num_scheduled_tokens"
    has_threshold = flags.has("long_prefill_token_threshold")
    return "long_prefill_token_threshold" if has_threshold else "max_num_batched_tokens"


CAUSE = Cause(
    kind="prefill_interference",
    headline="New prompts hold up other requests' tokens.",
    pooling_headline="Bulk requests hold up the others.",
    name="other requests' prefills",
    share=0.05,
    explain=explain,
    alert="VllmPrefillInterference",
    meaning="Decoding requests shared a step with a prefill, which made it slow",
    cure="Cut prompts into shorter steps, if shorter steps are faster on this hardware",
)
