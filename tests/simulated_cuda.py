"""A strict stand-in for `torch.cuda`, for machines with no GPU.

Work is queued and finishes only when a test lets it. Calls raise where CUDA's do.
"""

import contextlib
import threading
from collections import deque

NODE_MS = 0.002


class SimulatedCuda:
    def __init__(self, *, external_events=True):
        self.now_ms = 0.0
        self.waits = 0
        self.events_made = 0
        self.fault = None
        self.external_events = external_events
        self._queue = deque()
        self._capture = None
        self._selected = {threading.get_ident()}
        self.Event = type("Event", (_Event,), {"cuda": self})
        self.CUDAGraph = type("CUDAGraph", (_Graph,), {"cuda": self})

    def kernel(self, ms):
        self.launch(ms)

    def run(self, items=None):
        """Let the device do its queued work, or only that many items of it."""
        for _ in range(len(self._queue) if items is None else items):
            item = self._queue.popleft()
            if isinstance(item, _Event):
                item.pending -= 1
                item.at_ms = self.now_ms
            else:
                self.now_ms += item

    def launch(self, item):
        self.check()
        if self.is_current_stream_capturing():
            self._capture.nodes.append(item)
            return
        if isinstance(item, _Event):
            item.pending += 1
        self._queue.append(item)

    def check(self):
        if self.fault:
            raise RuntimeError(f"CUDA error: {self.fault}")
        if threading.get_ident() not in self._selected:
            raise AssertionError("this thread would make a context on device 0")

    def check_outside_capture(self):
        self.check()
        if self._capture:
            self._capture.invalidated = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def wait_until(self, finished):
        self.check_outside_capture()
        self.waits += 1
        while not finished():
            self.run(1)

    def synchronize(self):
        self.wait_until(lambda: not self._queue)

    def is_current_stream_capturing(self):
        return self._capture is not None and self._capture.thread == threading.get_ident()

    def set_device(self, index):
        self._selected.add(threading.get_ident())

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    @contextlib.contextmanager
    def graph(self, graph, pool=None, stream=None):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


class _Event:
    def __init__(self, enable_timing=False, external=False):
        self.timing = enable_timing
        # As on XPU, where the argument is dropped without a word.
        self.external = external and self.cuda.external_events
        self.pending, self.at_ms, self.captured = 0, None, False
        self.cuda.events_made += 1

    def record(self):
        self.captured = self.cuda.is_current_stream_capturing() and not self.external
        if not self.captured:
            self.cuda.launch(self)

    def query(self):
        self.cuda.check_outside_capture()
        return not self.pending

    def synchronize(self):
        self.cuda.wait_until(lambda: not self.pending)

    def elapsed_time(self, end):
        self.cuda.check_outside_capture()
        for event in (self, end):
            if not event.timing or event.captured or (event.at_ms is None and not event.pending):
                raise RuntimeError("CUDA error: invalid resource handle")
            if event.pending:
                raise RuntimeError("CUDA error: device not ready")
        return end.at_ms - self.at_ms


class _Graph:
    def capture_begin(self, pool=None):
        self.nodes, self.invalidated, self.thread = [], False, threading.get_ident()
        self.cuda._capture = self

    def capture_end(self):
        self.cuda._capture = None
        if self.invalidated:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def replay(self):
        for node in self.nodes:
            self.cuda.launch(node)
            if isinstance(node, _Event):
                self.cuda.launch(NODE_MS)

    def reset(self):
        self.nodes = []
