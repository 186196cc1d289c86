"""The parts that the ledger gives time to. causes/ has a file for each name before the slash."""

# Work that was asked for, and waits too short or too expected to be anyone's fault.
DECODE, PREFILL = "ordinary/decode", "ordinary/prefill"
HANDOVER, COLD, PAUSED = "ordinary/handover", "ordinary/cold", "ordinary/paused"

OTHERS_PREFILL = "prefill_interference/prefill"
KV_CACHE = "preemption/kv_cache"
BUSY_HOST, THROTTLED, THREAD_POOLS = CPU_WAITS = (
    "host_contention/busy",
    "host_contention/throttled",
    "host_contention/thread_pools",
)
SUSPENDED, GC_BETWEEN_FORWARDS, NO_FORWARD = "gap/suspended", "gap/gc", "gap/no_forward"
COMPILE, GC_IN_FORWARD, SLOW_FORWARD = (
    "slow_forward/compile",
    "slow_forward/gc",
    "slow_forward/other",
)
API_INPUT, API_OUTPUT = "api_server/input", "api_server/output"
DETOKENIZING = "api_server/detokenizing"
SLOW_STEP, NO_STEP = "unexplained/slow_step", "unexplained/no_step"
# Only vLLM's own statistics give these.
OUTSIDE_ENGINE, LONG_GAPS = "unexplained/outside_engine", "unexplained/long_gaps"
HITS_FELL = "prefix_cache/fell"

SAMPLING, PROMPT_LOGPROBS = "sampling/options", "sampling/prompt_logprobs"
DRAFTS, GRAMMAR_MASKS = "speculation/drafts", "grammar/masks"
LORA_READ, LORA_COPY = "lora/read", "lora/copy"
KV_IN_STEP, PEER = "kv_transfer/in_step", "data_parallel/peer"
ENCODING, ENCODER_BUDGET = "encoder/forward", "encoder/budget"
# By the keys of a scheduler row's `counts`.
MISSED_PREFIXES = {
    "evicted_tokens": "prefix_cache/evicted",
    "shifted_tokens": "prefix_cache/shifted",
    "cache_off_tokens": "prefix_cache/off",
    "cache_skipped_tokens": PROMPT_LOGPROBS,
}
# By the keys of its `blocked`.
BLOCKED = {
    "lora": "lora/slots",
    "grammar": "grammar/compile",
    "kv_fetch": "kv_transfer/fetch",
    "kv_held": "kv_transfer/held",
    "encoder_budget": ENCODER_BUDGET,
    "encoder_cache": "encoder/cache",
    "bulk": "queueing/bulk",
}


def queued_for(limit: str | None) -> str:
    """The part for a wait in the queue, given what the scheduler lacked."""
    return {"kv_cache": KV_CACHE, "paused": PAUSED}.get(
        limit or ""
    ) or f"queueing/{limit or 'other'}"


def is_prefill(part: str) -> bool:
    """Whether the engine spends this part on prompts."""
    return part in (PREFILL, OTHERS_PREFILL, ENCODING, *MISSED_PREFIXES.values())


def cause_of(part: str) -> str:
    return part.partition("/")[0]
