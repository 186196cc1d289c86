"""What an engine's scheduler did in one step. docs/formats.md explains each key.

A worker's record of the same step has this `step` as its `metadata.engine_step`.
"""

from typing import Literal

import msgspec

from vllm_probe.formats.base import Saved
from vllm_probe.formats.record import Count, Sum

# What kept waiting requests out of a step. `other` is a wait for a grammar, a LoRA slot, a remote
# KV cache or the encoder, which a row's `blocked` names, or for the running requests to end.
QUEUE_LIMITS = ("max_num_seqs", "kv_cache", "token_budget", "other")
# The `limit` of a time in which the scheduler was told to run nothing.
PAUSED = "paused"


class SchedulerStep(msgspec.Struct, omit_defaults=True, gc=False):
    """A key that is left out has its default.

    A row whose `requests` is 0 covers a time in which requests were present and none was computed.
    It has no record, and its `schedule_us` and `update_us` are not measured.
    """

    run: str
    dp_rank: Count
    step: int
    # When scheduling began, on the wall clock and on one that is never set.
    time_unix_us: int
    monotonic_us: int
    # From then until its tokens were handed on. Steps overlap under async scheduling and PP.
    elapsed_us: Count
    # The part of the engine's time that ends with this step. It begins at the previous row's end
    # if requests were running then, and otherwise at this step's start. These never overlap.
    interval_us: Count
    # The scheduler's own time: choosing the batch, and handling its output.
    schedule_us: Count
    update_us: Count
    # These three are read just after scheduling.
    running: Count
    waiting: Count
    kv_usage: float
    # The batch. Context that a preempted request computes again counts as prefill.
    requests: Count
    prefill_tokens: Count
    decode_tokens: Count
    # How many requests got a further token, and how long that was after their previous one.
    # First tokens are not among them, nor the first after a preemption. A pause is left out.
    streams: Count
    token_gap_us: Count
    # The same time for each request that got its first token after a preemption.
    resumed_gaps_us: tuple[Count, ...] = ()
    # The time since its arrival, for each request that got its first token, or from a pooling
    # model all its results.
    first_tokens_us: tuple[Count, ...] = ()
    # One of QUEUE_LIMITS, if any request was waiting; or PAUSED.
    limit: str | None = None
    # For lack of KV cache. Those that a reset of the cache causes are not counted.
    preemptions: Count = 0
    # The prompt tokens of the requests that began in this step, and those in the prefix cache.
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    drafts: Count = 0
    accepted_drafts: Count = 0
    # Time in building structured output's token masks. It overlaps the forward.
    grammar_us: Count = 0
    # The summed context of the decoding requests, before this step. None where it was not
    # recorded, and then the next three are not known either.
    decode_context: Sum | None = None
    # A step with no prefill leaves these out. They are the number of prefill chunks, the summed
    # context before them, and the sum of each one's length * (context + length / 2).
    prefills: Count | None = None
    prefill_context: Sum | None = None
    prefill_attention: Sum | None = None
    # The requests that began in this step, and their prompts' tokens that a KV connector brought.
    began: Count = 0
    external_tokens: Count = 0
    # Of those requests: how many asked for each option, and their missed prefixes' tokens.
    counts: dict[str, Count] | None = None
    # The bits of formats/options.py that some request in the batch has.
    options: Count = 0
    # For each position, the requests with a draft there, and those whose draft was accepted.
    drafted_by_position: tuple[Count, ...] = ()
    accepted_by_position: tuple[Count, ...] = ()
    # Those among `waiting` that had a reason of their own to wait, such as `lora`.
    blocked: dict[str, Count] | None = None
    # Those among `running` that the encoder had no room for.
    unencoded: Count = 0
    # Ended requests whose KV cache is kept until another server fetches it.
    held: Count = 0
    # How many LoRA adapters the latest requests asked for.
    adapters: Count = 0
    # `running` and `waiting` count each sample or input. These count its request once, and are
    # there only while some request has several. The first tokens of its others are counted apart.
    running_requests: Count | None = None
    waiting_requests: Count | None = None
    more_first_tokens: Count = 0
    # Where most of a pooling model's batch is of requests with many inputs: those with only one.
    beside_bulk: Count | None = None

    @property
    def request_counts(self) -> tuple[int, int]:
        """The requests that are running and waiting, each counted once."""
        if self.running_requests is None:
            return self.running, self.waiting
        return self.running_requests, self.waiting_requests or 0


class Engine(Saved):
    """What one engine's scheduler was given to work with. It is written once, at start-up."""

    format_version: Literal[1] = 1
    run: str
    host: str
    pid: int
    dp_rank: int
    # The key of this engine's request ids, in hex.
    id_key: str
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_blocks: int
    kv_block_tokens: int
    # About how many tokens of context the KV cache holds. None for a model that has no cache.
    kv_tokens: int | None = None
    # Where --max-num-active-seqs admits fewer than `max_num_seqs`, and so is what that limit means.
    max_num_active_seqs: int | None = None
    # Above 1 for a model whose layers keep different amounts of context.
    kv_groups: int | None = None
    # The KV cache's size on one rank.
    kv_bytes: int | None = None
    # Of the causes that need a hook of their own in vLLM, those that this release has it for.
    sees: tuple[str, ...] = ()
    # The model embeds, classifies or scores, and generates no tokens.
    is_pooling: bool = False
