"""Finds which earlier request each one shares its start with, so that a replay can model the cache.

Only numbers are saved. What is known of the blocks stays in this process's memory.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from vllm_probe.formats.request import RequestRow

# vLLM's hash of each full block of a request. Each depends on all the blocks before it.
Hashes = Sequence[Hashable]

# Each takes about 500 bytes, and two for each of its blocks.
_MAX_REQUESTS, _MAX_BLOCKS = 40_000, 4_000_000


class _Cache:
    """Which of the table's entries a cache of some size would still hold."""

    def __init__(self, blocks: int) -> None:
        self.entries: OrderedDict[int, int] = OrderedDict()
        self._free_blocks = blocks

    def use(self, key: int, blocks: int) -> None:
        self._free_blocks += self.entries.pop(key, 0) - blocks
        self.entries[key] = blocks
        while self._free_blocks < 0:
            self._free_blocks += self.entries.popitem(last=False)[1]

    def forget(self, key: int) -> None:
        self._free_blocks += self.entries.pop(key, 0)


class SharedPrefixes:
    """For the agent's thread. It forgets the starts that were used longest ago.

    It also follows what caches of `cache_tokens` times each of `sizes` would hold.
    """

    def __init__(self, block_tokens: int, cache_tokens: int = 0, sizes: Iterable[int] = ()) -> None:
        self._block_tokens = block_tokens
        self._caches = {times: _Cache(times * cache_tokens // block_tokens) for times in sizes}
        self._requests = self._blocks = 0
        # By the hash of the first block that a request shared with none before it: its number,
        # and 16 bits of the hash of each block from there on.
        self._first_with: OrderedDict[int, tuple[int, array[int]]] = OrderedDict()

    def describe(self, row: RequestRow, blocks: Hashes) -> None:
        """Add an ended request, and fill in its `number`, `shares_with` and `shared_tokens`."""
        if blocks:
            row.shares_with, row.shared_tokens = self.add(blocks)
            row.number = self._requests

    def add(self, blocks: Hashes) -> tuple[int | None, int]:
        """Returns the first request that had its longest known start, and that start's tokens."""
        self._requests += 1
        own, shares_with, shared = _short_hashes(blocks), None, 0
        for key, until in self._known(blocks, own):
            self._first_with.move_to_end(key)
            shares_with, shared = self._use(key), until
        if shared < len(own):
            self._first_with[key := hash(blocks[shared])] = self._requests, own[shared:]
            self._blocks += len(own) - shared
            self._use(key)
        self.keep_at_most(_MAX_REQUESTS)
        return shares_with, shared * self._block_tokens

    def look_up(self, blocks: Hashes) -> tuple[int, dict[int, int]]:
        """The tokens of its longest known start, and of the part that each cache would hold."""
        tokens, by_size = 0, dict.fromkeys(self._caches, 0)
        for key, shared in self._known(blocks, _short_hashes(blocks)):
            before, tokens = tokens, shared * self._block_tokens
            for times, cache in self._caches.items():
                if by_size[times] == before and key in cache.entries:
                    by_size[times] = tokens
        return tokens, by_size

    def keep_at_most(self, entries: int) -> None:
        while len(self._first_with) > entries or self._blocks > _MAX_BLOCKS:
            key, (_, hashes) = self._first_with.popitem(last=False)
            self._blocks -= len(hashes)
            for cache in self._caches.values():
                cache.forget(key)

    def _known(self, blocks: Hashes, own: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Each entry along a request's start, and how many blocks are shared by its end."""
        shared = 0
        while shared < len(own) and (key := hash(blocks[shared])) in self._first_with:
            shared += _in_common(own[shared:], self._first_with[key][1])
            yield key, shared

    def _use(self, key: int) -> int:
        number, hashes = self._first_with[key]
        for cache in self._caches.values():
            cache.use(key, len(hashes))
        return number


def _short_hashes(blocks: Hashes) -> "array[int]":
    return array("H", array("q", map(hash, blocks)).tobytes())[::4]


def _in_common(one: Sequence[int], other: Sequence[int]) -> int:
    """After the first block that differs, every hash does."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda n: one[n] != other[n])
