"""The list of region edges that the serving thread appends to, and the timer that appends."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from vllm_probe.timing.clocks import Clock, HostClock

MAX_REGIONS = 16_384
MAX_COUNTS = 16_384

OPEN, CLOSE, UNTIMED, NODE_COST = range(4)
# The one edge of a region that begins with the model's call, or that ends with it.
SINCE_MODEL_BEGAN, UNTIL_MODEL_ENDS = 4, 5

Value = bool | int | str


# Compared by identity, which makes a forward's edges quick to look up.
@dataclass(frozen=True, slots=True, eq=False)
class Edge:
    """One end of a region, or a call of it that a graph holds no events for."""

    kind: int
    name: str
    # A second name for the same time, such as `L3.mlp`.
    alias: str | None = None
    in_graph: bool = False
    # In a graph, an untimed call is scaled only from timed calls in layers of the same kind.
    layer_kind: int = 0


# An edge, the host's time and the device's, in ns.
Mark = tuple[Edge, int, int]

_NO_EVENTS: Callable[[], Any] = deque[Any]().pop


class Tape:
    """A flat list of marks, three items each: an edge, the host's time and an event."""

    __slots__ = (
        "clock",
        "counts",
        "dropped",
        "error",
        "flushed",
        "marks",
        "open",
        "skipped",
        "take",
    )

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.open = True
        self.flushed = False
        self.rewind()

    def rewind(self) -> None:
        self.marks: list[Any] = []
        self.counts: list[tuple[str, dict[str, Value]]] = []
        self.take = self.clock.supply(2 * MAX_REGIONS)
        self.error: Exception | None = None
        self.dropped = 0
        # Regions now open that began after the tape was full.
        self.skipped = 0

    def close(self) -> None:
        self.open = False
        self.take = _NO_EVENTS

    def mark(self, edge: Any) -> None:
        """Never raises: the device's error is for the model's own next call to report."""
        try:
            try:
                event = self.take()
            except (IndexError, StopIteration):
                if self.clock.capturing() or not self._has_room_for(edge):
                    return
                event = self.clock.new_event()
            event.record()
        except Exception as error:
            self.error = error
        else:
            self.marks += (edge, perf_counter_ns(), event)

    def _has_room_for(self, edge: Any) -> bool:
        """On a full tape, only the regions that began in time may still end."""
        if len(self.marks) < 3 * 2 * MAX_REGIONS:
            return True
        self.take = _NO_EVENTS
        if getattr(edge, "kind", None) != CLOSE:
            self.skipped += isinstance(edge, Edge)
            self.dropped += 1
            return False
        if self.skipped:
            self.skipped -= 1
            return False
        return True

    def count(self, name: str, metadata: dict[str, Value]) -> None:
        if len(self.counts) < MAX_COUNTS:
            self.counts.append((name, metadata))
        else:
            self.dropped += 1


# Outside any forward there is a closed tape, which spares the timers a test for None.
_NO_FORWARD = Tape(HostClock())
_NO_FORWARD.close()
current: ContextVar[Tape] = ContextVar("vllm_probe_tape", default=_NO_FORWARD)
_current = current.get


Outside = Callable[[Edge], None]
Timer = AbstractContextManager[None]


def make_timer(name: str, alias: str | None = None, outside: Outside | None = None) -> Timer:
    """Times one name on the current tape. It keeps no state, so it nests and is shared.

    It has a class of its own because `with` on two closures costs a quarter less than on two
    methods. `outside` gets the marks that are made when no tape is open.
    """
    ends = {
        "__enter__": staticmethod(_marker(Edge(OPEN, name, alias), outside)),
        "__exit__": staticmethod(_marker(Edge(CLOSE, name, alias), outside)),
    }
    timer: Timer = type("Timer", (), ends)()
    return timer


def _marker(edge: Edge, outside: Outside | None) -> Callable[..., None]:
    # `with` passes up to three arguments, and ExitStack the timer as well.
    def mark(a: object = None, b: object = None, c: object = None, d: object = None) -> None:
        tape = _current()
        try:
            event = tape.take()
            event.record()
        except Exception:
            if tape.open:
                tape.mark(edge)
            elif outside:
                outside(edge)
        else:
            # The usual case of Tape.mark, written out in its cheapest form.
            now_ns = perf_counter_ns()
            marks = tape.marks
            marks.append(edge)
            marks.append(now_ns)
            marks.append(event)

    return mark
