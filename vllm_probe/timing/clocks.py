"""The two clocks. Each hands out events to record now and to read later."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from math import floor
from typing import Any, Protocol

# Each pooled event holds a driver handle, so a burst must not keep its peak for ever.
MAX_POOLED_EVENTS = 32_768


class Clock(Protocol):
    name: str
    capturing: Callable[[], bool]
    new_event: Callable[[], Any]

    def supply(self, limit: int) -> Callable[[], Any]:
        """The quick way to an unused event. It raises IndexError or StopIteration when it has
        none: during a capture, and at the latest after about `limit` events."""

    def wait(self, events: Sequence[Any]) -> None: ...

    def times_ns(self, events: Sequence[Any], host_ns: Sequence[int]) -> Sequence[int]:
        """When each finished event passed, from any origin."""

    def select_device(self) -> None:
        """Call it on a thread before that thread reads events."""

    def recycle(self, events: Sequence[Any]) -> None: ...


class _NoEvent:
    # A builtin, since this runs twice a region and a method would cost a Python frame.
    record = staticmethod(bool)
    query = staticmethod(object)


NO_EVENT = _NoEvent()


class HostClock:
    """On a CPU the work is done when the call returns, so the host's times are the device's."""

    name = "host"

    def __init__(self) -> None:
        self.capturing: Callable[[], bool] = bool
        self.new_event: Callable[[], Any] = repeat(NO_EVENT).__next__

    def supply(self, limit: int) -> Callable[[], Any]:
        return repeat(NO_EVENT, limit).__next__

    def wait(self, events: Sequence[Any]) -> None:
        pass

    def times_ns(self, events: Sequence[Any], host_ns: Sequence[int]) -> Sequence[int]:
        return host_ns

    def select_device(self) -> None:
        pass

    def recycle(self, events: Sequence[Any]) -> None:
        pass


class CudaClock:
    """Pooled CUDA events. `cuda` is `torch.cuda`, or a simulation of it.

    `new_event` makes a timing event; by default, a `cuda.Event`.
    """

    name = "cuda"

    def __init__(self, cuda: Any, device: int, new_event: Callable[[], Any] | None = None) -> None:
        self.cuda = cuda
        self.device = device
        self.capturing: Callable[[], bool] = cuda.is_current_stream_capturing
        self.new_event: Callable[[], Any] = new_event or partial(cuda.Event, enable_timing=True)
        self._pool: deque[Any] = deque(maxlen=MAX_POOLED_EVENTS)
        self.told_of_captures = False
        self._thread = threading.local()

    def select_device(self) -> None:
        """A thread that skips this makes a context, of some hundred MB, on device 0."""
        if not hasattr(self._thread, "selected"):
            self.cuda.set_device(self.device)
            self._thread.selected = True

    def supply(self, limit: int) -> Callable[[], Any]:
        return self._pool.pop if self.told_of_captures else self._pop_outside_capture

    def _pop_outside_capture(self) -> Any:
        if self.capturing():
            raise IndexError
        return self._pool.pop()

    def capture_begins(self) -> None:
        """With the pool empty every mark takes the slow way, which asks about the capture."""
        self._pool.clear()

    def wait(self, events: Sequence[Any]) -> None:
        for event in reversed(events):
            if not event.query():
                event.synchronize()

    def times_ns(self, events: Sequence[Any], host_ns: Sequence[int]) -> Sequence[int]:
        ms_since_first = events[0].elapsed_time
        return [0] + [floor(ms * 1e6 + 0.5) for ms in map(ms_since_first, events[1:])]

    def recycle(self, events: Sequence[Any]) -> None:
        self._pool.extend(events)


def cuda_clock(torch: Any, device: int) -> CudaClock:
    """The clock of one of torch's CUDA or ROCm devices, with the cheapest events that it has.

    `torch.Event.record` finds the current stream in C++. `torch.cuda.Event.record` runs about 30
    Python frames for that, which would be most of a forward's cost.
    """
    # `torch.Event` can time since the release that added `torch.accelerator`.
    if hasattr(torch, "accelerator"):
        return CudaClock(torch.cuda, device, partial(torch.Event, "cuda", enable_timing=True))
    return CudaClock(torch.cuda, device)
