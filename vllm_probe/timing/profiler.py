"""One session of torch's profiler. It must be started and stopped on the thread that it traces."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Nsight sets these in what it launches. It and torch's profiler cannot both have CUPTI.
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")
# rocprofv3 loads its library through these. The first may also name torch's own tracer.
_ROCPROF_VARIABLES, _ROCPROF_LIBRARY = ("ROCP_TOOL_LIBRARIES", "LD_PRELOAD"), "rocprofiler-sdk-tool"
# From real traces: a step that replays a graph has about 750 events, and a region that Python
# runs has 8 to 30.
_EVENTS_A_STEP, _EVENTS_A_REGION = 750, 25


def other_profiler() -> str | None:
    """The name of a profiler that is on in this process, if any."""
    import torch

    # The first is true for any thread's profiler, but only newer releases have it.
    if getattr(torch.autograd.profiler, "_is_profiler_enabled", False):
        return "torch's profiler"
    if torch.autograd._profiler_enabled():
        return "torch's profiler"
    if any(_ROCPROF_LIBRARY in os.environ.get(name, "") for name in _ROCPROF_VARIABLES):
        return "rocprofv3"
    variable = next((name for name in _NSIGHT_VARIABLES if os.environ.get(name)), None)
    return variable and f"Nsight, or a tool like it ({variable} is set)"


class Session:
    """Making one starts it. It records no shapes, since with them come operators' arguments."""

    def __init__(self, on_gpu: bool) -> None:
        from torch.profiler import ProfilerActivity, profile

        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        self._profile = profile(activities=activities, record_shapes=False, with_stack=False)
        self._entered_before = Annotation.entered
        self._profile.start()

    def estimate_events(self, steps: int) -> int:
        """About how many events these steps have made. torch tells only once it has stopped."""
        regions = Annotation.entered - self._entered_before
        return steps * _EVENTS_A_STEP + regions * _EVENTS_A_REGION

    def stop(self) -> None:
        """It waits for the device."""
        self._profile.stop()

    def export(self, path: Path) -> None:
        """From any thread, once stopped. torch keeps the GIL meanwhile, so give a local path."""
        self._profile.export_chrome_trace(str(path))

    def free(self) -> None:
        """Free the events, and give their pages back to the system. From any thread, once stopped.

        torch's profile is in a reference cycle, and a server's full collections are rare. glibc
        keeps freed pages until it is asked for them.
        """
        self._profile.profiler = None
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(ctypes.c_size_t(0))


class Annotation:
    """A named span in the trace. It nests, and passes its own faults to `fault`."""

    # How many spans this process has entered.
    entered = 0

    def __init__(self, name: str, fault: Callable[[Exception], None]) -> None:
        self._name = name
        self._fault = fault
        self._open: list[Any] = []

    def __enter__(self) -> None:
        from torch.profiler import record_function

        Annotation.entered += 1
        try:
            span = record_function(self._name)
            span.__enter__()
        except Exception as error:
            span = None
            self._fault(error)
        self._open.append(span)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if span := self._open.pop():
                span.__exit__(None, None, None)
        except Exception as own_error:
            self._fault(own_error)
