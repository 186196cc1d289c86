"""Tells why a thread overslept: its process was suspended, or another thread kept the GIL."""

import resource
import sys

# Waking this late is more than a busy host or a CPU limit would explain.
SUSPENDED_FROM_S = 1.0
# As psutil names them.
SUSPENDED_STATUSES = "stopped", "tracing-stop"


def sleeps() -> int:
    """How often the calling thread has gone to sleep."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def waited_for_gil(new_sleeps: int, overslept_s: float) -> bool:
    """A thread that waits for the GIL wakes every switch interval; a suspended one never does."""
    return new_sleeps > 3 + overslept_s / sys.getswitchinterval() / 10
