"""The KV cache of a replay: its free blocks, and the shared starts that it still holds."""

from collections import OrderedDict

from vllm_probe.analysis.simulate.traffic import Segment


class Holder:
    """A running request's part of the cache."""

    __slots__ = ("covered", "held", "segments")

    def __init__(self, segments: tuple[int, ...]) -> None:
        self.segments = segments
        # How many of those it holds, and how many of its blocks lie in them.
        self.held = self.covered = 0


class Cache:
    """Callers take blocks by lowering `free`. As in vLLM, a free block keeps its content until it
    is needed: the empty ones go first, and then those freed longest ago, last block first."""

    def __init__(self, blocks: int, segments: list[Segment]) -> None:
        self.free = blocks
        self._sizes = [each.blocks for each in segments]
        self._unmet = {number for number, each in enumerate(segments) if each.is_cached}
        # For each segment: its blocks that have been computed and are still there, and its holders.
        self._filled, self._holders = [0] * len(segments), [0] * len(segments)
        # The segments that no request holds, and the sum of their blocks.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_blocks = 0

    def find(self, holder: Holder, most: int) -> tuple[int, int]:
        """How many of a request's first blocks are there, and how many of those are free."""
        self._evict()
        found = taken = 0
        for segment in holder.segments:
            if found >= most:
                break
            if segment in self._unmet:
                self._unmet.remove(segment)
                self._filled[segment] = self._sizes[segment]
                self._make_idle(segment)
            found += self._filled[segment]
            taken += 0 if self._holders[segment] else self._filled[segment]
            if self._filled[segment] < self._sizes[segment]:
                break
        return min(found, most), taken

    def share(self, holder: Holder, blocks: int) -> None:
        """Let others find a request's first blocks, which it has taken already."""
        filled, covered = self._filled, 0
        for number, segment in enumerate(holder.segments):
            if covered >= blocks:
                break
            if number == holder.held:
                holder.held += 1
                self._holders[segment] += 1
                self._unmet.discard(segment)
                if segment in self._idle:
                    del self._idle[segment]
                    self._idle_blocks -= filled[segment]
                    self.free -= filled[segment]
            own = min(self._sizes[segment], blocks - covered)
            if own > filled[segment]:
                self.free -= own - filled[segment]
                filled[segment] = own
            covered += own
        self.free += covered - holder.covered
        holder.covered = covered

    def release(self, holder: Holder, full_blocks: int, blocks: int) -> None:
        self._evict()
        self.share(holder, full_blocks)
        self.free += blocks - holder.covered
        for segment in reversed(holder.segments[: holder.held]):
            self._holders[segment] -= 1
            if not self._holders[segment]:
                self.free += self._filled[segment]
                self._make_idle(segment)
        holder.held = holder.covered = 0

    def _make_idle(self, segment: int) -> None:
        self._idle[segment] = None
        self._idle_blocks += self._filled[segment]

    def _evict(self) -> None:
        """Drop the content of the blocks that have been taken since the last call."""
        while self._idle and self._idle_blocks > self.free:
            segment = next(iter(self._idle))
            blocks = min(self._filled[segment], self._idle_blocks - self.free)
            self._filled[segment] -= blocks
            self._idle_blocks -= blocks
            if not self._filled[segment]:
                del self._idle[segment]
