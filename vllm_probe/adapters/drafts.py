"""Counts a step's drafts as vLLM's statistics do, with no Python loop over a steady batch."""

from collections import Counter
from collections.abc import Iterable, KeysView
from itertools import accumulate, compress, repeat
from operator import sub
from typing import Any

from vllm_probe.formats.scheduler import SchedulerStep


def count_drafts(step: SchedulerStep, output: Any, sampled: Any, open_ids: KeysView[str]) -> None:
    """Call it before the update, which cuts off the tokens after a request's last.

    A slot need not hold a draft, and a step can have a request that has since ended.
    """
    slots, ids = output.scheduled_spec_decode_tokens, sampled.req_ids
    lengths = list(map(len, sampled.sampled_token_ids))
    made = getattr(sampled, "num_drafted_tokens_per_req", None)
    if not made:
        unused = getattr(output, "num_invalid_spec_tokens", None) or {}
        made = map(sub, map(len, map(slots.get, ids, repeat(()))), map(unused.get, ids, repeat(0)))
    counted = list(
        map(all, zip(lengths, map((slots.keys() & open_ids).__contains__, ids), strict=False))
    )
    step.drafted_by_position = _at_least(compress(made, counted))
    # One of each request's tokens was no draft.
    step.accepted_by_position = _at_least(compress(lengths, counted))[1:]
    step.drafts = sum(step.drafted_by_position)
    step.accepted_drafts = sum(step.accepted_by_position)


def _at_least(values: Iterable[int]) -> tuple[int, ...]:
    """How many of the values are at least 1, at least 2, and so on."""
    counts = Counter(values)
    return tuple(accumulate(map(counts.get, range(max(counts, default=0), 0, -1), repeat(0))))[::-1]
