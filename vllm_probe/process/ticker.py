"""A background thread that runs a few periodic tasks."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

Fault = Callable[[str, Exception], None]


@dataclass
class _Task:
    feature: str
    period_s: float
    run: Callable[[], object]
    due_s: float = 0.0


class Ticker:
    """A task that raises is ended, except by OSError: a full disk may be emptied."""

    def __init__(self, name: str, fault: Fault) -> None:
        self._fault = fault
        self._tasks: list[_Task] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"vllm-probe-{name}", daemon=True)
        self.cpu_s = 0.0

    def every(self, period_s: float, feature: str, run: Callable[[], object]) -> None:
        self._tasks = [*self._tasks, _Task(feature, period_s, run)]
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """Returns after one last round, or after a second if that is stuck."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def _run(self) -> None:
        while self._tasks:
            last_round = self._stopped.is_set()
            now_s = time.monotonic()
            for task in self._tasks:
                if last_round or task.due_s <= now_s:
                    # Due a little early, so that tasks share the quickest one's wake-ups.
                    task.due_s = now_s + 0.9 * task.period_s
                    self._attempt(task)
            self.cpu_s = time.thread_time()
            if last_round:
                return
            self._stopped.wait(min(task.period_s for task in self._tasks))

    def _attempt(self, task: _Task) -> None:
        try:
            task.run()
        except Exception as error:
            if not isinstance(error, OSError):
                task.run = bool
            self._fault(task.feature, error)
