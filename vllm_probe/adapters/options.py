"""Reads a request's costly options from its SamplingParams. It takes no value of theirs."""

from collections import Counter
from typing import Any

from vllm_probe.formats import options

_PROCESSORS = ("min_p", "logit_bias", "allowed_token_ids", "bad_words")


def options_of(request: Any) -> int:
    """vLLM has already turned top-p, top-k and min-p off for a greedy request."""
    params = request.sampling_params
    if params is None:
        return 0
    penalties = (
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
    return int(
        options.TOP_P * (params.top_p < 1)
        + options.TOP_K * (params.top_k > 0)
        + options.PENALTIES * bool(penalties)
        + options.LOGPROBS * (params.logprobs is not None)
        + options.PROMPT_LOGPROBS * (params.prompt_logprobs is not None)
        + options.LOGITS_PROCESSORS * any(getattr(params, name) for name in _PROCESSORS)
        + options.GRAMMAR * bool(request.use_structured_output)
    )


class RunningOptions:
    """The options of the requests that have begun and not ended, kept with no loop over them."""

    def __init__(self) -> None:
        # Prompt logprobs cost only in a prefill, and are left out.
        self.bits = 0
        self._requests = Counter[int]()

    def change(self, own: int, by: int) -> None:
        for bit in options.OPTIONS.values():
            if own & bit and bit != options.PROMPT_LOGPROBS:
                self._requests[bit] += by
        self.bits = sum(+self._requests)
