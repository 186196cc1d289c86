"""Says why a prompt's known text missed the prefix cache, as counts of tokens.

Nothing that is kept here of a prompt leaves this process's memory.
"""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vllm_probe.agent.prefixes import Hashes, SharedPrefixes
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine
from vllm_probe.ledger.evidence import LARGER_CACHES

# Less text than this is not worth moving within a prompt, and no more of one is looked at.
_LEAST_TOKENS, _MOST_TOKENS = 256, 32_768
# Shared text is looked for this long after the block that missed, by a piece of this length, which
# may have moved by so much.
_AFTER_TOKENS, _PIECE_TOKENS, _MOVED_TOKENS = 96, 48, 256
_TEXTS_KEPT = 32
# Of the prompts that hit, one in so many is kept.
_HITS_KEPT_EVERY = 8
# The size of a block where vLLM makes none, because its cache is off.
_OWN_BLOCK_TOKENS = 64


class Prompt(NamedTuple):
    blocks: Hashes
    # Empty for a prompt with media, whose placeholders are alike whatever they stand for.
    tokens: Sequence[int]
    # Prompts with different salts or adapters share nothing.
    salt: int
    # The request's options forbid a hit.
    skips_cache: bool


class _Text(NamedTuple):
    # One byte of each token.
    data: bytes
    salt: int
    # This text has been found in the cache.
    used_to_hit: bool


class PrefixMisses:
    """For the agent's thread. `ended` has the starts of the requests that have ended."""

    def __init__(self, engine: Engine, ended: SharedPrefixes) -> None:
        self._block_tokens = engine.kv_block_tokens
        self._ended = ended
        self._without_cache = SharedPrefixes(_OWN_BLOCK_TOKENS, engine.kv_tokens or 0, (1,))
        self._texts: deque[_Text] = deque(maxlen=_TEXTS_KEPT)
        self._hits = 0

    def count(self, row: RequestRow, prompt: Prompt) -> dict[str, int]:
        """For a request that has just begun. The keys are those of a scheduler row's `counts`."""
        if not prompt.blocks:
            return self._count_without_cache(row, prompt)
        found = row.cached_tokens + row.external_tokens
        if row.prompt_tokens - found < _LEAST_TOKENS / 2:
            self._keep_hit(prompt, found)
            return {}
        # vLLM computes a prompt's last token in any case.
        blocks = prompt.blocks[: (row.prompt_tokens - 1) // self._block_tokens]
        known, by_size = self._ended.look_up(blocks)
        # A drafter may need a hit's last block computed again.
        if known - found > self._block_tokens:
            if prompt.skips_cache:
                return {"cache_skipped_tokens": known - found}
            kept = {name: max(0, by_size[times] - found) for times, name in LARGER_CACHES.items()}
            return {"evicted_tokens": known - found, **kept}
        if row.prompt_tokens - found < _LEAST_TOKENS or prompt.skips_cache:
            self._keep_hit(prompt, found)
            return {}
        return {"shifted_tokens": self._shifted_tokens(prompt, found)}

    def _count_without_cache(self, row: RequestRow, prompt: Prompt) -> dict[str, int]:
        if len(prompt.tokens) < _LEAST_TOKENS or prompt.skips_cache:
            return {}
        data, size = array("i", prompt.tokens[:_MOST_TOKENS]).tobytes(), 4 * _OWN_BLOCK_TOKENS
        pieces = (data[at : at + size] for at in range(0, len(data) - size, size))
        blocks = list(
            accumulate(pieces, lambda before, own: hash((before, own)), initial=prompt.salt)
        )[1:]
        tokens = self._without_cache.look_up(blocks)[1][1]
        self._without_cache.add(blocks)
        return {"cache_off_tokens": max(0, tokens - row.external_tokens)}

    def _keep_hit(self, prompt: Prompt, found: int) -> None:
        if found >= _LEAST_TOKENS:
            if not self._hits % _HITS_KEPT_EVERY:
                self._texts.append(_Text(_bytes_of(prompt), prompt.salt, True))
            self._hits += 1

    def _shifted_tokens(self, prompt: Prompt, found: int) -> int:
        """The length of text that a recent prompt has too, shortly after the two differ."""
        own, at = _bytes_of(prompt), found + self._block_tokens + _AFTER_TOKENS
        piece, tokens, used_to_hit = own[at : at + _PIECE_TOKENS], 0, False
        # A few words repeated are a load test's filler, whose start differs on purpose.
        is_filler = own.find(piece, at + 1, at + _MOVED_TOKENS) >= 0
        for other in reversed(self._texts) if len(piece) == _PIECE_TOKENS else ():
            there = other.data.find(piece, max(0, at - _MOVED_TOKENS), at + _MOVED_TOKENS)
            if there < 0 or other.salt != prompt.salt or (is_filler and not other.used_to_hit):
                continue
            if own[:at] != other.data[:at]:
                before = _in_common(own[found:at][::-1], other.data[:there][::-1])
                tokens = before + _in_common(own[at:], other.data[there:])
                used_to_hit = other.used_to_hit
                break
        self._texts.append(_Text(own, prompt.salt, used_to_hit))
        return tokens if tokens >= _LEAST_TOKENS else 0


def _bytes_of(prompt: Prompt) -> bytes:
    return array("i", prompt.tokens[:_MOST_TOKENS]).tobytes()[::4]


def _in_common(one: bytes, other: bytes) -> int:
    lengths = range(1, 1 + min(len(one), len(other)))
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
