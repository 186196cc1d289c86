"""What the serving thread writes during a forward, and the timer that writes it."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any, NamedTuple

from vllm_probe.timing.clocks import Clock

EXECUTE = "step.execute"
SAMPLE = "step.sample"
MODEL = "model.forward"
ALWAYS_TIMED = (EXECUTE, SAMPLE, MODEL)

MAX_REGIONS = 16_384
MAX_COUNTS = 16_384

OPEN, CLOSE, UNTIMED, NODE_COST = range(4)

Value = bool | int | str


class Edge(NamedTuple):
    """One end of a region, or a call of it that a graph holds no events for."""

    kind: int
    name: str
    # A second name for the same time, such as `L3.mlp`.
    alias: str | None = None
    in_graph: bool = False


class Tape:
    """A flat list of marks, three items each: an edge, the host's time and an event."""

    __slots__ = (
        "capturing",
        "clock",
        "counts",
        "dropped",
        "error",
        "events",
        "flushed",
        "marks",
        "open",
        "skipped",
    )

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.capturing: Callable[[], bool] = clock.capturing
        self.open = True
        self.flushed = False
        self.rewind()

    def rewind(self) -> None:
        self.marks: list[Any] = []
        self.counts: list[tuple[str, dict[str, Value]]] = []
        self.events: Iterator[Any] = self.clock.supply(2 * MAX_REGIONS)
        self.error: Exception | None = None
        self.dropped = 0
        # Regions now open that began after the tape was full.
        self.skipped = 0

    def mark(self, edge: Any) -> None:
        try:
            if self.capturing():
                return
            event = next(self.events)
            event.record()
        except Exception as obstacle:
            self.mark_despite(obstacle, edge)
        else:
            self.marks += (edge, perf_counter_ns(), event)

    def mark_despite(self, obstacle: Exception, edge: Any) -> None:
        """The rare cases: an empty pool, a full tape, a failed device. Never raises."""
        if isinstance(obstacle, StopIteration):
            if getattr(edge, "kind", None) != CLOSE:
                self.skipped += isinstance(edge, Edge)
                self.dropped += 1
                return
            if self.skipped:
                self.skipped -= 1
                return
        elif not isinstance(obstacle, IndexError):
            self.error = obstacle
            return
        try:
            event = self.clock.new_event()
            event.record()
        except Exception as error:
            self.error = error
        else:
            self.marks += (edge, perf_counter_ns(), event)

    def count(self, name: str, metadata: dict[str, Value]) -> None:
        if len(self.counts) < MAX_COUNTS:
            self.counts.append((name, metadata))
        else:
            self.dropped += 1


current: ContextVar[Tape | None] = ContextVar("vllm_probe_tape", default=None)
_current = current.get


class Timer:
    """Times one name on the current tape. It keeps no state, so it nests and is shared."""

    __slots__ = ("closing", "opening", "outside")

    def __init__(
        self, name: str, alias: str | None = None, outside: Callable[[Edge], None] | None = None
    ) -> None:
        self.opening = Edge(OPEN, name, alias)
        self.closing = Edge(CLOSE, name, alias)
        self.outside = outside

    # Tape.mark is written out in both methods: the call would add a quarter to a region's cost.
    def __enter__(self) -> None:
        tape = _current()
        if tape is None or not tape.open:
            if self.outside:
                self.outside(self.opening)
            return
        try:
            if not tape.capturing():
                event = next(tape.events)
                event.record()
                tape.marks += (self.opening, perf_counter_ns(), event)
        except Exception as obstacle:
            tape.mark_despite(obstacle, self.opening)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        tape = _current()
        if tape is None or not tape.open:
            if self.outside:
                self.outside(self.closing)
            return
        try:
            if not tape.capturing():
                event = next(tape.events)
                event.record()
                tape.marks += (self.closing, perf_counter_ns(), event)
        except Exception as obstacle:
            tape.mark_despite(obstacle, self.closing)
