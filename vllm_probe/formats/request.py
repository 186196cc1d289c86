"""One request, as the engine saw it. It is written when the request ends."""

import hashlib
import re

import msgspec

from vllm_probe.formats.record import Count

# The API puts these before an X-Request-Id. `3_` marks one of a request's several samples.
_ID_PREFIX = re.compile(
    r"^(?:\d+_)?(?:(?:cmpl|chatcmpl|embd|classify|pooling|score|rerank|generate-tokens)-)?"
)
# What an API server does with a request. Each includes the wait for a thread to do it on.
API_STAGES = ("reading", "template", "tokenizing", "media")


class RequestRow(msgspec.Struct, omit_defaults=True, gc=False):
    """Moments are microseconds after its arrival. One that it never reached is left out."""

    run: str
    dp_rank: Count
    # From `hash_id`. A request with several prompts or samples has a row for each, with one id.
    id: str
    # When the API server got it, on the wall clock and on the engine's monotonic one.
    time_unix_us: int
    monotonic_us: int
    # The engine takes new requests only between steps.
    queued_us: Count
    end_us: Count
    prompt_tokens: Count
    output_tokens: Count
    # vLLM's reason, such as `stop`, `length` or `abort`. A stop string ends it with `abort` too.
    finish: str
    scheduled_us: Count | None = None
    # When the API server sent it to the engine. Known only where the two share a host.
    sent_us: Count | None = None
    first_token_us: Count | None = None
    # The first step that had it, and the one that gave its first token.
    first_step: int | None = None
    first_token_step: int | None = None
    # Prompt tokens that were found in the prefix cache.
    cached_tokens: Count = 0
    preemptions: Count = 0
    # The start and end of each wait that a preemption caused: from its last token, or from the
    # preemption if it had none, to its next token or its end.
    preempted_us: tuple[tuple[Count, Count], ...] = ()
    # Its place among the engine's ended requests, from 1. Left out if the prefix cache is off.
    number: int | None = None
    # The earlier request that first had its longest known start, and the length of that start.
    # It says so whether or not the cache still held those tokens.
    shares_with: int | None = None
    shared_tokens: Count = 0
    # Prompt tokens that a KV connector brought.
    external_tokens: Count = 0
    # The key of a scheduler row's `blocked` under which it last waited.
    blocked_by: str | None = None
    # True for each of a request's samples or inputs but the first.
    is_sibling: bool = False
    # If `sent_us` is long, its parts in the order of API_STAGES.
    api_us: tuple[Count, ...] = ()
    # The URL's path, the LoRA adapter, and the value of BI100_PROFILE_GROUP_HEADER. Of a request's
    # rows, only the first has the path and the value.
    route: str | None = None
    adapter: str | None = None
    group: str | None = None

    @property
    def computed_tokens(self) -> int:
        """Those of its prompt that no cache had."""
        return max(0, self.prompt_tokens - self.cached_tokens - self.external_tokens)


def without_prefix(request_id: str) -> str:
    """What a response's `id` and its X-Request-Id have in common."""
    return _ID_PREFIX.sub("", request_id, count=1)


def hash_id(bare_id: str, key: bytes) -> str:
    """A client chooses the id, and may put anything in it. So only this is saved."""
    return hashlib.blake2b(bare_id.encode(errors="replace"), key=key, digest_size=8).hexdigest()
