"""A process's shared memory: its stamps, its ring of forwards, and its latest state.

Others read it without tearing, also after a SIGKILL. The state has two slots: the writer fills the
older, and a checksum tells a reader which are whole. Touching a mapped page that the disk has no
room for raises SIGBUS, so the file lives in /dev/shm with its space reserved.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from vllm_probe.ledger.added import FIGURES, Figure
from vllm_probe.ledger.request_parts import SUMS
from vllm_probe.ledger.step import Interruption
from vllm_probe.timing.ring import RING_BYTES, Ring


class Stamp(IntEnum):
    """When a process last did each of these. They go through memory, as the disk may be full."""

    # It began to answer requests, or ran its first forward that was no warm-up.
    BEGAN_SERVING = 0
    BEGAN_STOP = 1
    REPORTED_FAILURE = 2
    REPORTED_HANG = 3
    ASKED_TO_SAVE = 4
    SAVED = 5
    SENT_STACKS = 6
    BECAME_WORKER = 7
    BECAME_ENGINE = 8


class Level(IntEnum):
    """Numbers that other processes need at once, and also while this one does not run."""

    # Since when an engine's running requests have waited for a step to end; 0 if none do.
    STEP_AWAITED_US = 0
    # 1 from an engine's first step until its exporter goes back to sleep.
    ENGINE_BUSY = 1
    ENGINE_DP_RANK = 2
    # When an engine had the tokens ready that this API server handed on last.
    HANDED_ON_US = 3
    # 1 in an API server that adds requests' parts to vLLM's traces.
    WANTS_PARTS = 4


# A sequence number, the length, and the checksum.
_SLOT_HEADER = struct.Struct("<qII")
_SLOT_BYTES = 192 * 1024
_LEVELS_AT = RING_BYTES + 8 * len(Stamp)
# An interruption's three numbers, and its part. A step's number, a figure's, and its value.
_INTERRUPTION, _FIGURE = struct.Struct("<qqq40s"), struct.Struct("<qif")
_INTERRUPTIONS_AT = _LEVELS_AT + 8 * len(Level)
_FIGURES_AT = _INTERRUPTIONS_AT + 8 + 64 * _INTERRUPTION.size
# A forward's time is read up to four seconds later. Both sizes are primes.
_FORWARDS_AT = _FIGURES_AT + 8 + 4096 * _FIGURE.size
_API_AT = _FORWARDS_AT + 8 * 8191
# A request's time of arrival, its route and its group. An engine, when it had a step's tokens
# ready, and their wait in the API server.
MAX_NAME_BYTES = 48
_NAMES, _LATE = struct.Struct(f"<d{MAX_NAME_BYTES}s{MAX_NAME_BYTES}s"), struct.Struct("<qqq")
_NAMES_AT = _API_AT + 8 * 16_381
_LATE_AT = _NAMES_AT + 8 + 1024 * _NAMES.size
# A finished request, as agent/posted_parts.py has it.
_PARTS = struct.Struct(f"<qqibb24s24s{len(SUMS)}q")
_PARTS_AT = _LATE_AT + 8 + 1024 * _LATE.size
_SLOTS_AT = _PARTS_AT + 8 + 2048 * _PARTS.size
MAX_STATE_BYTES = _SLOT_BYTES - _SLOT_HEADER.size
SEGMENT_BYTES = _SLOTS_AT + 2 * _SLOT_BYTES


class Times:
    """Times in µs by a whole number, for other processes. A later one may take an earlier's place.

    A key and its time share one word, so no reader sees half of an entry.
    """

    def __init__(self, words: memoryview) -> None:
        self._words = words

    def put(self, key: int, us: float) -> None:
        self._words[key % len(self._words)] = (key % 2**31 << 32) + min(1 + int(us), 2**32 - 1)

    def get(self, key: int) -> int | None:
        word = self._words[key % len(self._words)]
        return word % 2**32 - 1 if word and word >> 32 == key % 2**31 else None


class Posts:
    """The latest entries that one thread has posted, for another process."""

    def __init__(self, memory: memoryview, entry: struct.Struct) -> None:
        self._count, self._memory, self._entry = memory[:8].cast("q"), memory[8:], entry
        self._room = len(self._memory) // entry.size

    def post(self, *values: object) -> None:
        self._entry.pack_into(self._memory, self._place(self._count[0]), *values)
        self._count[0] += 1

    def after(self, read: int) -> tuple[int, list[tuple[Any, ...]]]:
        """How many have been posted, and the latest of those after the first `read`."""
        count = self._count[0]
        # Not the oldest few, which may be overwritten meanwhile.
        numbers = range(max(read, count - self._room * 7 // 8), count)
        return count, [self._entry.unpack_from(self._memory, self._place(n)) for n in numbers]

    def _place(self, number: int) -> int:
        return number % self._room * self._entry.size


class Segment:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.ring = Ring(memory)
        # CLOCK_MONOTONIC by `Stamp`, or 0 for never.
        self.stamps_ns = memoryview(memory)[RING_BYTES:_LEVELS_AT].cast("q")
        self.levels = memoryview(memory)[_LEVELS_AT:_INTERRUPTIONS_AT].cast("q")
        # A worker's time for each of the engine's steps, and what agent/api_times.py posts.
        self.forward_us = Times(memoryview(memory)[_FORWARDS_AT:_API_AT].cast("q"))
        self.api_us = Times(memoryview(memory)[_API_AT:_NAMES_AT].cast("q"))
        # An API server's event loop posts these, for the engines.
        self.names = Posts(memoryview(memory)[_NAMES_AT:_LATE_AT], _NAMES)
        self.late = Posts(memoryview(memory)[_LATE_AT:_PARTS_AT], _LATE)
        # An engine posts these, for the API servers.
        self.parts = Posts(memoryview(memory)[_PARTS_AT:_SLOTS_AT], _PARTS)
        self._interruptions = Posts(
            memoryview(memory)[_INTERRUPTIONS_AT:_FIGURES_AT], _INTERRUPTION
        )
        self._figures = Posts(memoryview(memory)[_FIGURES_AT:_FORWARDS_AT], _FIGURE)
        self._sequence = 0

    @classmethod
    def private(cls) -> "Segment":
        return cls(mmap.mmap(-1, SEGMENT_BYTES))

    @classmethod
    def create(cls, path: Path) -> "Segment":
        """Raises OSError if there is no room."""
        draft = path.with_suffix(".draft")
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(fd, 0, SEGMENT_BYTES)
            segment = cls(mmap.mmap(fd, SEGMENT_BYTES))
            draft.rename(path)
            return segment
        finally:
            os.close(fd)
            draft.unlink(missing_ok=True)

    @classmethod
    def open(cls, path: Path) -> "Segment":
        """Another process's, for reading. Raises OSError, or ValueError if it is too short."""
        with path.open("rb") as file:
            return cls(mmap.mmap(file.fileno(), SEGMENT_BYTES, access=mmap.ACCESS_READ))

    def stamp(self, stamp: Stamp) -> None:
        self.stamps_ns[stamp] = perf_counter_ns()

    def post(self, interruptions: list[Interruption]) -> None:
        """For one thread only. The engine's ledger reads them."""
        for *times_us, part in interruptions:
            self._interruptions.post(*times_us, part.encode())

    def interruptions_after(self, read: int) -> tuple[int, list[Interruption]]:
        count, found = self._interruptions.after(read)
        return count, [
            Interruption(a, b, us, part.rstrip(b"\0").decode()) for a, b, us, part in found
        ]

    def post_figures(self, figures: Iterable[Figure]) -> None:
        for step, name, value in figures:
            self._figures.post(step, FIGURES.index(name), value)

    def figures_after(self, read: int) -> tuple[int, list[Figure]]:
        count, found = self._figures.after(read)
        return count, [(step, FIGURES[number], value) for step, number, value in found]

    def publish(self, state: bytes) -> None:
        """For one thread only."""
        if len(state) > MAX_STATE_BYTES:
            raise ValueError(f"a state of {len(state)} bytes does not fit its segment")
        self._sequence += 1
        at = _SLOTS_AT + self._sequence % 2 * _SLOT_BYTES
        slot = _SLOT_HEADER.pack(self._sequence, len(state), zlib.crc32(state)) + state
        self._memory[at : at + len(slot)] = slot

    def latest_state(self) -> bytes | None:
        """The newest state that is whole, as JSON; None before the first."""
        # A reader that is slow enough can be overtaken in both slots, and then tries again.
        for _ in range(3):
            slots = [
                (*_SLOT_HEADER.unpack_from(self._memory, at), at + _SLOT_HEADER.size)
                for at in (_SLOTS_AT, _SLOTS_AT + _SLOT_BYTES)
            ]
            for _sequence, length, checksum, at in sorted(slots, reverse=True):
                state = self._memory[at : at + length]
                if length and zlib.crc32(state) == checksum:
                    return state
        return None
