"""Estimates, for a worker's record, what options, drafts, grammars and peers added to its step."""

import msgspec

from vllm_probe.formats.names import EXECUTE, LOGITS, SAMPLE
from vllm_probe.formats.options import GRAMMAR, PROMPT_LOGPROBS
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.ledger.cost import RunningCosts, Work

# A peer's batch is far larger from so many times this one's tokens, and so many more.
_PEER_TIMES, _PEER_TOKENS = 2, 32


class StepExtras:
    """It learns what is usual from detail forwards, and needs to see no other plain forward.

    `step.sample` can hold the output head and the drafter, which are timed only in those.
    """

    def __init__(self) -> None:
        self._head_and_drafter = RunningCosts()
        self._plain_sampling = RunningCosts()
        self._plain_gap = RunningCosts()
        self._peer_wait_us: int | None = None

    def describe(self, facts: Metadata, record: Record, options: int, largest_tokens: int) -> None:
        """Fill in the facts. `largest_tokens` is 0 unless the engine steps together with others."""
        if largest_tokens:
            self._describe_peers(facts, record, largest_tokens)
        self._describe_sampling(facts, record, options)
        if isinstance(record.metadata, dict):
            record.metadata |= msgspec.to_builtins(facts)

    def _describe_peers(self, facts: Metadata, record: Record, largest_tokens: int) -> None:
        own = (facts.prefill_tokens or 0) + (facts.decode_tokens or 0)
        if largest_tokens >= _PEER_TIMES * own + _PEER_TOKENS:
            facts.peer_tokens = largest_tokens
        before_us, self._peer_wait_us = self._peer_wait_us, None
        if facts.phase != "dummy":
            facts.peer_wait_us = before_us
        elif facts.peer_tokens and (whole := record.regions.get(EXECUTE)):
            self._peer_wait_us = round(1000 * whole.total_ms)

    def _describe_sampling(self, facts: Metadata, record: Record, options: int) -> None:
        if not (sample := record.regions.get(SAMPLE)) or not facts.requests:
            return
        work, whole_us, gap_us = Work(facts.requests), 1000 * sample.total_ms, facts.sample_gap_us
        has_drafts = (facts.decode_tokens or 0) > facts.requests
        if facts.detail and LOGITS in record.regions and not options & PROMPT_LOGPROBS:
            own_us = 1000 * (sample.self_ms or 0)
            # A fit leaves out a time of 0.
            self._head_and_drafter.learn(work, max(1, whole_us - own_us))
            if not (options or has_drafts):
                self._plain_sampling.learn(work, own_us)
                self._plain_gap.learn(work, gap_us or 1)
        if options & GRAMMAR and gap_us:
            facts.masks_us = round(max(0, gap_us - (_usual_us(self._plain_gap, work) or 0)))
        if options & ~GRAMMAR or has_drafts:
            inside_us = _usual_us(self._head_and_drafter, work)
            # Beside a prompt's logprobs the head's usual time is small.
            if inside_us is not None or options & PROMPT_LOGPROBS:
                usual_us = (inside_us or 0) + (_usual_us(self._plain_sampling, work) or 0)
                facts.sampling_us = round(max(0, whole_us - usual_us))


def _usual_us(costs: RunningCosts, work: Work) -> float | None:
    return costs.model.decoding_alone(work)
