"""Times Python's garbage collector."""

import gc
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from vllm_probe.stalls.pause import GARBAGE_COLLECTION, Monitor, Pause

# Young passes come by the thousand and take microseconds; they only add to the total.
_NOTABLE_NS = 1_000_000


class Pass(NamedTuple):
    start_ns: int
    duration_ns: int
    generation: int
    # Long enough to be a pause by itself.
    reported: bool


class GcMonitor(Monitor):
    def __init__(self, threshold_s: float, clock: Callable[[], int] = time.monotonic_ns) -> None:
        super().__init__()
        self.total_ns = 0
        self.step: int | None = None
        self._threshold_ns = int(threshold_s * 1e9)
        self._notable_ns = min(_NOTABLE_NS, self._threshold_ns)
        self._clock = clock
        self._start_ns = 0
        self._recent: deque[Pass] = deque(maxlen=128)

    def install(self) -> None:
        if self._on_pass not in gc.callbacks:
            gc.callbacks.append(self._on_pass)

    def remove(self) -> None:
        if self._on_pass in gc.callbacks:
            gc.callbacks.remove(self._on_pass)
        self._start_ns = 0

    def spent_ns(self, now_ns: int) -> int:
        """`total_ns` with the pass under way.

        A thread that a pass kept waiting gets the GIL as the closing callback begins, before
        that callback has counted anything.
        """
        total_ns, start_ns = self.total_ns, self._start_ns
        return total_ns + max(0, now_ns - start_ns) if start_ns else total_ns

    @property
    def collecting(self) -> bool:
        return self._start_ns != 0

    def passes(self, start_ns: int, end_ns: int) -> list[Pass]:
        """The recent notable passes that overlap a period."""
        # Iterating the deque itself fails if a pass starts meanwhile; one index cannot.
        recent = {self._recent[i] for i in range(len(self._recent))}
        return [p for p in recent if start_ns - p.duration_ns < p.start_ns < end_ns]

    def _on_pass(self, phase: str, info: dict[str, int]) -> None:
        # This runs on any thread, inside any allocation, under whatever locks that code holds.
        now_ns = self._clock()
        if phase == "start":
            self._start_ns = now_ns
            return
        start_ns = self._start_ns
        if not start_ns:  # Installed in the middle of a pass.
            return
        duration_ns = now_ns - start_ns
        if duration_ns >= self._notable_ns:
            self._note(
                Pass(start_ns, duration_ns, info["generation"], duration_ns >= self._threshold_ns)
            )
        self._start_ns = 0
        self.total_ns += duration_ns

    def _note(self, ended: Pass) -> None:
        self._recent.append(ended)
        if ended.reported:
            self._report(
                Pause(
                    "gc",
                    (time.time_ns() - ended.duration_ns) // 1000,
                    ended.duration_ns / 1e9,
                    GARBAGE_COLLECTION,
                    f"gen={ended.generation}",
                    step=self.step,
                )
            )
