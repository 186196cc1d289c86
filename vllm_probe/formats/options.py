"""The options of a request that make its whole batch's sampling slower, as bits of one number."""

TOP_P, TOP_K, PENALTIES, LOGPROBS, PROMPT_LOGPROBS, LOGITS_PROCESSORS, GRAMMAR = (
    1 << n for n in range(7)
)
# By their names in saved counts. A grammar is a cause of its own.
SAMPLING_OPTIONS = {
    "top_p": TOP_P,
    "top_k": TOP_K,
    "penalties": PENALTIES,
    "logprobs": LOGPROBS,
    "prompt_logprobs": PROMPT_LOGPROBS,
    "logits_processors": LOGITS_PROCESSORS,
}
OPTIONS = SAMPLING_OPTIONS | {"grammar": GRAMMAR}


def names_of(options: int) -> list[str]:
    return [name for name, bit in OPTIONS.items() if options & bit]
