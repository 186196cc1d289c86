"""Counts a step's drafts as vLLM's statistics do, with no Python loop over a steady batch."""

from bisect import bisect_right
from collections.abc import Container, Iterable
from typing import Any

from vllm_probe.formats.scheduler import SchedulerStep


def count_drafts(
    step: SchedulerStep, output: Any, sampled: Any, open_ids: Container[str] | None
) -> None:
    """Call it before the update, which cuts off the tokens after a request's last.

    `open_ids` is None if none of the step's requests has ended since. A slot need not hold a draft.
    """
    slots, tokens = output.scheduled_spec_decode_tokens, sampled.sampled_token_ids
    made = getattr(sampled, "num_drafted_tokens_per_req", None)
    unused = getattr(output, "num_invalid_spec_tokens", None) or {}
    if open_ids is None and not (unused or step.prefill_tokens):
        made = made or map(len, slots.values())
    else:
        ids = sampled.req_ids
        places = [
            place
            for place, (key, own) in enumerate(zip(ids, tokens, strict=False))
            if own and key in slots and (open_ids is None or key in open_ids)
        ]
        made = [made[n] if made else len(slots[ids[n]]) - unused.get(ids[n], 0) for n in places]
        tokens = [tokens[place] for place in places]
    # One of each request's tokens was no draft.
    step.accepted_by_position = _more_than(1, map(len, tokens))
    step.drafted_by_position = _more_than(0, made)
    step.drafts = sum(step.drafted_by_position)
    step.accepted_drafts = sum(step.accepted_by_position)


def _more_than(first: int, values: Iterable[int]) -> tuple[int, ...]:
    """How many of the values are more than `first`, more than one above that, and so on."""
    ordered = sorted(values)
    limits = range(first, ordered[-1] if ordered else 0)
    return tuple([len(ordered) - bisect_right(ordered, limit) for limit in limits])
