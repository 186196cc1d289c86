"""Turns an engine's ever-growing counters into those of the latest period."""

from collections import deque
from dataclasses import dataclass

from vllm_probe.analysis.read.probe_metrics import Counts

# A state file that is read twice gives the same time, but for the clocks' jitter.
_SAME_MOMENT_S = 0.05


@dataclass(frozen=True)
class Period:
    counts: Counts
    # None if it reaches back to the server's start.
    seconds: float | None = None


class History:
    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._readings: deque[tuple[float, Counts]] = deque()

    def add(self, time_s: float, counts: Counts) -> Period | None:
        """The period that ends with this reading. None for a first one, also after a restart."""
        readings = self._readings
        if readings and counts.was_reset_since(readings[-1][1]):
            readings.clear()
        while readings and time_s - readings[-1][0] < _SAME_MOMENT_S:
            readings.pop()
        while len(readings) > 1 and time_s - readings[1][0] >= self._window_s:
            readings.popleft()
        readings.append((time_s, counts))
        start_s, first = readings[0]
        return Period(counts.since(first), time_s - start_s) if len(readings) > 1 else None
