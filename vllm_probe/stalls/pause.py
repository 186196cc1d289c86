"""What a monitor found, and the queue in which it waits for the background thread."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

GARBAGE_COLLECTION = "garbage collection"
_MAX_WAITING = 256


@dataclass(frozen=True, slots=True)
class Pause:
    """The fields of a saved stall that a monitor can know."""

    kind: Literal["event_loop", "gc", "slow_forward"]
    time_unix_us: int
    seconds: float
    coroutine: str
    where: str
    stack: list[str] = field(default_factory=list)
    step: int | None = None
    typical_seconds: float | None = None


class Monitor:
    """One thread reports and another takes. Neither locks."""

    def __init__(self) -> None:
        self._waiting: deque[Pause] = deque()
        # Cumulative: pauses that found the queue full.
        self.dropped = 0

    def take(self) -> list[Pause]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _report(self, pause: Pause) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(pause)
        else:
            self.dropped += 1
