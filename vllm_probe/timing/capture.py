"""Knows when a CUDA graph is being captured."""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.patches import Patches

# How long a capture waits for the reader to put down one forward.
HANDOVER_S = 5.0


class CaptureGate:
    """Querying an event from any thread invalidates a capture, so readers hold `lock` and
    stay away while `graph` is set."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.graph: Any = None

    def install(self, clock: CudaClock, patches: Patches) -> None:
        patches.wrap(clock.cuda.CUDAGraph, "capture_begin", partial(self._wrap_begin, clock))
        patches.wrap(clock.cuda.CUDAGraph, "capture_end", self._wrap_end)
        clock.told_of_captures = True

    def _wrap_begin(self, clock: CudaClock, begin: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            outer, self.graph = self.graph, graph
            if self.lock.acquire(timeout=HANDOVER_S):
                self.lock.release()
            clock.capture_begins()
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                self.graph = outer
                raise

        return capture_begin

    def _wrap_end(self, end: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                self.graph = None

        return capture_end
