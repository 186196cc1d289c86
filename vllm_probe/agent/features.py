"""The probe's features, each of which can fail without the server or the others noticing."""

from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

Result = TypeVar("Result")


class Feature:
    """Guards one feature's code, as `with feature:` or `feature.run(...)`.

    An exception is reported and goes no further, and it turns the feature off. An OSError leaves
    it on, because a full disk or a shortage of file descriptors may pass.
    """

    def __init__(self, name: str, report: Callable[["Feature", Exception], None]) -> None:
        self.name = name
        self.on = True
        self._report = report

    def run(self, call: Callable[[], Result]) -> Result | None:
        """Return what `call` returns; None if it fails or the feature is off."""
        if self.on:
            try:
                return call()
            except Exception as error:
                self.fail(error)
        return None

    def fail(self, error: Exception) -> None:
        """It never blocks, so the serving thread may call it."""
        self.on = self.on and isinstance(error, OSError)
        self._report(self, error)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        self.fail(error)
        return True


class Features:
    """The names are the values of the `feature` label of `vllm_probe_errors_total`."""

    def __init__(self, report: Callable[[Feature, Exception], None]) -> None:
        self.records = Feature("records", report)
        self.exporter = Feature("exporter", report)
        self.scheduler = Feature("scheduler", report)
        self.ledger = Feature("ledger", report)
        self.prefixes = Feature("prefixes", report)
        self.rollups = Feature("rollups", report)
        self.host = Feature("host", report)
        self.batch = Feature("batch", report)
        self.model = Feature("model", report)
        self.padding = Feature("padding", report)
        self.added = Feature("added", report)
        self.startup = Feature("startup", report)
        self.layers = Feature("layers", report)
        self.marks = Feature("marks", report)
        self.estimates = Feature("estimates", report)
        self.capture = Feature("capture", report)
        self.graphs = Feature("graphs", report)
        self.nan_check = Feature("nan_check", report)
        self.all_reduce_check = Feature("all_reduce_check", report)
        self.ranks = Feature("ranks", report)
        self.attendance = Feature("attendance", report)
        self.crash = Feature("crash", report)
        self.async_output = Feature("async_output", report)
        self.monitor = Feature("monitor", report)
        self.watchdog = Feature("watchdog", report)
        self.stalls = Feature("stalls", report)
        self.event_loop = Feature("event_loop", report)
        self.deliveries = Feature("deliveries", report)
        self.traces = Feature("traces", report)
        self.slow_forward = Feature("slow_forward", report)
        self.gpu = Feature("gpu", report)
        self.allocator = Feature("allocator", report)
        self.state = Feature("state", report)
        self.metrics = Feature("metrics", report)
        self.files = Feature("files", report)
        self.manifest = Feature("manifest", report)
        self.pruning = Feature("pruning", report)
        self.log = Feature("log", report)
