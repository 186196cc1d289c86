"""A pause, as the watch that found it knows it."""

from dataclasses import dataclass, field
from typing import Literal

GARBAGE_COLLECTION = "garbage collection"


@dataclass(frozen=True, slots=True)
class Pause:
    """It becomes a saved stall once the run and the process are added."""

    kind: Literal["event_loop", "gc", "slow_forward"]
    time_unix_us: int
    seconds: float
    coroutine: str
    where: str
    stack: list[str] = field(default_factory=list)
    step: int | None = None
    typical_seconds: float | None = None
