"""The serving thread's side of automatic records: open a forward, run its halves, queue it."""

from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns, time_ns
from typing import Any, NamedTuple, Protocol

from vllm_probe.timing.clocks import Clock
from vllm_probe.timing.tape import Tape, Timer, Value, current

DETAILED_AT_FIRST = 16
MAX_UNREAD = 2048


class Batch(NamedTuple):
    phase: str
    requests: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    context_len: int = 0


class Forward(Tape):
    """One engine step on one rank."""

    __slots__ = (
        "batch",
        "detail",
        "end_ns",
        "extra",
        "gc_ns",
        "graph",
        "overhead_ns",
        "padded_tokens",
        "start_ns",
        "step",
        "thread",
        "time_unix_us",
    )

    def __init__(self, clock: Clock, step: int, batch: Batch, detail: bool) -> None:
        Tape.__init__(self, clock)
        self.step = step
        self.batch = batch
        self.detail = detail
        self.thread = get_ident()
        self.time_unix_us = time_ns() // 1000
        self.start_ns = self.end_ns = perf_counter_ns()
        self.gc_ns = self.overhead_ns = 0
        self.graph: str | None = None
        self.padded_tokens: int | None = None
        # What bi100_profile_flush added.
        self.extra: dict[str, Value] | None = None


class Marker(Protocol):
    """Tells other processes what is in flight, since this one may die or hold the GIL."""

    def enter(self, step: int, time_unix_us: int, start_ns: int, batch: Batch) -> None: ...

    def leave(self) -> None: ...


class GcCounter(Protocol):
    total_ns: int
    step: int | None


class Wrappers(Protocol):
    names: set[str]

    def install(self) -> None: ...

    def remove(self) -> None: ...


class Steps:
    def __init__(
        self,
        clock: Clock,
        marker: Marker,
        gc: GcCounter,
        detail_every: int,
        fault: Callable[[Exception], None],
    ) -> None:
        self.fault = fault
        self.clock = clock
        self.marker = marker
        self.gc = gc
        self.detail_every = detail_every
        # Put in place for detail forwards only, so that the others pay nothing for them.
        self.layers: Wrappers | None = None
        self.unread: deque[Forward] = deque()
        self.unrecorded = 0
        # While False, forwards are only marked as in flight, for bundles and the watchdog.
        self.recording = True
        # The forward whose half the host is inside just now.
        self.running: Forward | None = None
        self.next_step = 0
        self._seen: dict[str, int] = {}

    def begin(self, batch: Batch, entered_ns: int) -> Forward:
        # Every rank sees the same phases in the same order, so all pick the same forwards.
        seen = self._seen[batch.phase] = self._seen.get(batch.phase, 0) + 1
        every = self.detail_every
        detail = self.recording and every > 0 and (seen <= DETAILED_AT_FIRST or seen % every == 0)
        forward = Forward(self.clock, self.next_step, batch, detail)
        if not self.recording:
            forward.close()
        forward.overhead_ns = forward.start_ns - entered_ns
        self.next_step += 1
        return forward

    def run(
        self,
        forward: Forward,
        timer: Timer,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """One half of a step. Between the halves nothing is in flight: the second may not come."""
        entered_ns = perf_counter_ns()
        gc = self.gc
        layers = self.layers if forward.detail else None
        self.marker.enter(forward.step, forward.time_unix_us, forward.start_ns, forward.batch)
        self.running, gc.step = forward, forward.step
        gc_before_ns = gc.total_ns
        token = current.set(forward)
        inside_ns = 0
        try:
            if layers:
                self._install(layers)
            with timer:
                called_ns = perf_counter_ns()
                result = call(*args, **kwargs)
                inside_ns = perf_counter_ns() - called_ns
            return result
        finally:
            if layers:
                layers.remove()
            current.reset(token)
            forward.gc_ns += gc.total_ns - gc_before_ns
            self.running = gc.step = None
            self.marker.leave()
            forward.end_ns = perf_counter_ns()
            forward.overhead_ns += forward.end_ns - entered_ns - inside_ns

    def _install(self, layers: Wrappers) -> None:
        try:
            layers.install()
        except Exception as error:
            # Half of the layers would read as a model of half the size.
            layers.remove()
            self.layers = None
            self.fault(error)

    def finish(self, forward: Forward) -> None:
        recorded = forward.open
        forward.close()
        if recorded and len(self.unread) < MAX_UNREAD:
            self.unread.append(forward)
        else:
            self.unrecorded += 1
