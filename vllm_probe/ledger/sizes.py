"""Adds settled steps up by the size of their batch, so that their costs outlive their rows."""

from collections.abc import Iterable
from math import log2

from vllm_probe.formats.rollup import StepSums
from vllm_probe.ledger.step import Step


def count_sizes(sums: dict[int, StepSums], steps: Iterable[Step]) -> dict[int, StepSums]:
    """A stalled step is left out. A wait for a CPU is not: it is part of this host's speed."""
    for step in steps:
        row = step.row
        tokens = row.prefill_tokens + row.decode_tokens
        if step.stalls or not (tokens and step.own_us):
            continue
        context, attention = row.decode_context or 0, row.prefill_attention or 0
        key = int(4 * log2(tokens)) + 1000 * (context >> 8).bit_length()
        if row.prefill_tokens:
            key += 100_000 * (1 + (attention // tokens >> 8).bit_length() // 2)
        own = sums.get(key) or sums.setdefault(key, StepSums())
        own.count += 1
        own.us += round(step.own_us)
        own.decode_tokens += row.decode_tokens
        own.decode_context += context
        own.prefill_tokens += row.prefill_tokens
        own.prefill_attention += attention
    return sums
