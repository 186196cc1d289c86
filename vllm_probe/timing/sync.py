"""`sync` mode: wait for the device at both ends of a region, and print its time at once."""

from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter_ns

from vllm_probe.timing.tape import make_timer

# The open regions' names and start times. None is for one that is not being timed.
_starts: ContextVar[tuple[tuple[str, int | None], ...]] = ContextVar("vllm_probe_sync", default=())


class SyncTimer:
    """`settle` waits for the device, or returns False where nothing may be timed."""

    def __init__(
        self,
        name: str,
        alias: str | None,
        settle: Callable[[], bool],
        report: Callable[[str, float], None],
    ) -> None:
        self.name = name
        self.shown = alias or name
        self.timer = make_timer(name, alias)
        self.settle = settle
        self.report = report

    def __enter__(self) -> None:
        start_ns = None
        outer = _starts.get()
        repeated = any(name == self.name and began for name, began in outer)
        if not repeated and self.settle():
            self.timer.__enter__()
            start_ns = perf_counter_ns()
        _starts.set((*outer, (self.name, start_ns)))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        *outer, (_, start_ns) = _starts.get() or (("", None),)
        _starts.set(tuple(outer))
        if start_ns is None:
            return
        try:
            if not self.settle():
                return
        except Exception:
            # The device's error is news only when the body has none of its own.
            if error is None:
                raise
            return
        elapsed_ms = (perf_counter_ns() - start_ns) / 1e6
        self.timer.__exit__(None, None, None)
        self.report(self.shown, elapsed_ms)
