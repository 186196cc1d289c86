"""Batch facts from a V1 SchedulerOutput. It holds prompts and request ids: take only numbers."""

from typing import Any

from vllm_probe.timing.ring import Batch

# The attribute in which the engine sends the workers a step's `Batch`. It is a plain tuple, which a
# worker that has no probe can unpickle.
ENGINE_BATCH = "vllm_probe_batch"
_MAX_LENGTHS = 1024

# For each request: its tokens in this step, and those computed before it.
Lengths = list[tuple[int, int]]


def batch_fields(
    tokens: int, contexts: list[int], prefills: Lengths, step: int = -1, options: int = 0
) -> Any:
    """A `Batch` as a plain tuple. `tokens` and `contexts` include those of the prefills."""
    phase, prefill_tokens, twice_attention, decode_context = "decode", 0, 0, sum(contexts)
    for length, context in prefills:
        prefill_tokens += length
        twice_attention += length * (2 * context + length)
        decode_context -= context
        phase = "mixed" if prefill_tokens < tokens else "prefill"
    return (
        phase, len(contexts), prefill_tokens, tokens - prefill_tokens,
        max(contexts) if contexts else 0, step, decode_context, twice_attention // 2, options,
    )  # fmt: skip


def contexts_of(output: Any) -> list[int]:
    contexts: list[int] = output.scheduled_cached_reqs.num_computed_tokens
    if new := output.scheduled_new_reqs:
        return contexts + [request.num_computed_tokens for request in new]
    return contexts


def describe(output: Any) -> Batch | None:
    """What the engine's probe says of the batch, or else what the batch itself shows."""
    if told := getattr(output, ENGINE_BATCH, None):
        return Batch._make(told)
    total = output.total_num_scheduled_tokens
    if not total:
        return None
    scheduled, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
    prefills = [(scheduled[r.req_id], r.num_computed_tokens) for r in output.scheduled_new_reqs]
    # Before 0.11.1 vLLM does not say, and a prompt's last chunk of one token counts as decode.
    produced = getattr(cached, "num_output_tokens", None) or [1] * len(cached.req_ids)
    # Most steps are one token for each running request, and need no loop.
    if total > len(scheduled) or 0 in produced:
        drafts = output.scheduled_spec_decode_tokens
        running = zip(cached.req_ids, cached.num_computed_tokens, produced, strict=True)
        for request_id, context, outputs in running:
            tokens = scheduled[request_id]
            # The second test finds a preempted request that is computing its context again.
            if not outputs or tokens - len(drafts.get(request_id, ())) > 1:
                prefills.append((tokens, context))
    return Batch._make(batch_fields(total, contexts_of(output), prefills))


def has_prompt(output: Any) -> bool:
    told = getattr(output, ENGINE_BATCH, None)
    return bool(getattr(output, "scheduled_new_reqs", None) or (told and told[0] != "decode"))


def is_last_before_idle(output: Any) -> bool:
    """The engine ends its work with an empty batch, to say which requests have finished."""
    return not output.total_num_scheduled_tokens and bool(output.finished_req_ids)


def lengths(output: Any) -> Lengths:
    ids = output.scheduled_cached_reqs.req_ids + [new.req_id for new in output.scheduled_new_reqs]
    return list(zip(map(output.num_scheduled_tokens.get, ids), contexts_of(output), strict=True))


def particulars(output: Any, runner: Any = None) -> dict[str, Any]:
    new, requests = output.scheduled_new_reqs, lengths(output)[:_MAX_LENGTHS]
    return {
        "scheduled_tokens": [tokens for tokens, _ in requests],
        "context_lens": [context for _, context in requests],
        "features": {
            "speculative": bool(output.scheduled_spec_decode_tokens),
            "multimodal": bool(output.scheduled_encoder_inputs),
            **_structured_output(output, runner),
            "kv_connector": getattr(output, "kv_connector_metadata", None) is not None,
            "new_lora_request": any(request.lora_request is not None for request in new),
        },
    }


def _structured_output(output: Any, runner: Any) -> dict[str, bool]:
    """From vLLM 0.11.1 to 0.13 a batch does not say, and only the V1 runner keeps the requests."""
    for name in ("has_structured_output_requests", "structured_output_request_ids"):
        if hasattr(output, name):
            return {"structured_output": bool(getattr(output, name))}
    if not hasattr(runner, "requests"):
        return {}
    known = map(runner.requests.get, output.scheduled_cached_reqs.req_ids)
    options = [each.sampling_params for each in (*output.scheduled_new_reqs, *known) if each]
    return {"structured_output": any(getattr(o, "structured_outputs", None) for o in options)}
