"""Finds which earlier request each one shares its start with, so that a replay can model the cache.

Only numbers are saved. What is known of the blocks stays in this process's memory.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from vllm_probe.formats.request import RequestRow

# vLLM's hash of each full block of a request. Each depends on all the blocks before it.
Hashes = Sequence[Hashable]

# Each takes about 300 bytes, and two for each of its blocks. So the table stays under 20 MB.
_MAX_REQUESTS, _MAX_BLOCKS = 40_000, 4_000_000


class SharedPrefixes:
    """For the agent's thread. It forgets the starts that were used longest ago."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._requests = self._blocks = 0
        # By the hash of the first block that a request shared with none before it: its number,
        # and 16 bits of the hash of each block from there on.
        self._first_with: OrderedDict[int, tuple[int, array[int]]] = OrderedDict()

    def describe(self, row: RequestRow, blocks: Hashes) -> None:
        """Fill in the row's `number`, `shares_with` and `shared_tokens`."""
        if not blocks:
            return
        self._requests += 1
        row.number, shared = self._requests, 0
        own = array("H", array("q", map(hash, blocks)).tobytes())[::4]
        while shared < len(own) and (key := hash(blocks[shared])) in self._first_with:
            self._first_with.move_to_end(key)
            row.shares_with, theirs = self._first_with[key]
            shared += _in_common(own[shared:], theirs)
        row.shared_tokens = shared * self._block_tokens
        if shared < len(own):
            self._first_with[key] = row.number, own[shared:]
            self._blocks += len(own) - shared
        while len(self._first_with) > _MAX_REQUESTS or self._blocks > _MAX_BLOCKS:
            self._blocks -= len(self._first_with.popitem(last=False)[1][1])


def _in_common(one: Sequence[int], other: Sequence[int]) -> int:
    """After the first block that differs, every hash does."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda n: one[n] != other[n])
