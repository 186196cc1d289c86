"""The agent's own thread, which sleeps until a message, a job or a task's deadline wakes it."""

import math
import select
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from vllm_probe.agent.features import Feature
from vllm_probe.agent.gil import begin_turns, give_way
from vllm_probe.agent.inbox import WAKE, Inbox
from vllm_probe.agent.jobs import Job, JobQueue, Threads
from vllm_probe.stalls import suspension

Result = TypeVar("Result")
# Runs at every wake-up. Returns the seconds until it needs the next, or None if it needs none.
Task = Callable[[], float | None]

_MAX_QUEUED = 2048
# Longer than a crash bundle can take, with every deadline inside it used up.
_CALL_S = 5.0
_RETRY_S = 1.0


class AgentThread:
    """Nothing that runs here may touch a disk or the log directly: those go to a `Writer`."""

    def __init__(self, inbox: Inbox) -> None:
        # Time in which the process did not run, while this thread had a deadline to see it by.
        self.suspended_s = 0.0
        self._inbox = inbox
        self._jobs = JobQueue(_MAX_QUEUED)
        self._tasks: list[tuple[Feature, Task]] = []
        self._pacing: Task | None = None
        self._quick_task: tuple[Feature, Task] | None = None
        self._poll = select.poll()
        self._handlers: dict[int, tuple[Feature, Callable[[], object]]] = {}
        self._thread: threading.Thread | None = None
        self._ident: int | None = None
        self._stopped = False

    def start(
        self, threads: Threads, on_messages: Callable[[bytes], None], *tasks: tuple[Feature, Task]
    ) -> None:
        self._tasks = [*self._tasks, *tasks]
        self._poll.register(self._inbox.fd, select.POLLIN)
        self._thread = threads.start("agent", lambda: self._run(on_messages))

    def add_first_task(self, feature: Feature, task: Task) -> None:
        self._tasks = [(feature, task), *self._tasks]

    def set_pace(self, feature: Feature, task: Task, quick_task: tuple[Feature, Task]) -> None:
        """Add a first task that, while it asks for wake-ups, makes the others wait for those.

        Each wake-up starts on cold caches and takes the GIL from the serving thread, so they are
        shared. `quick_task` cannot wait, and has wake-ups that run nothing else.
        """
        self._pacing, self._quick_task = task, quick_task
        self.add_first_task(feature, task)

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        if self._thread:
            self._thread.join(1)

    def wake(self) -> None:
        """From any thread. On this one it does nothing, as the last task is still to run."""
        if threading.get_ident() != self._ident:
            self._inbox.send(WAKE)

    def put(self, feature: Feature, call: Callable[[], object]) -> bool:
        """Queue a job, from any thread, without blocking. False if there is no room."""
        queued = self._jobs.add(Job(feature, call), urgent=False)
        self.wake()
        return queued

    def call(self, feature: Feature, call: Callable[[], Result]) -> Result | None:
        """Run a job here and wait for its result, for a few seconds at most."""
        if threading.get_ident() == self._ident:
            return feature.run(call)
        job = Job(feature, call)
        if self._stopped or not self._jobs.add(job, urgent=True):
            return None
        self.wake()
        return job.wait(_CALL_S)

    def watch(self, fd: int, feature: Feature, handler: Callable[[], object]) -> None:
        """Call `handler` whenever `fd` is readable or in error. Only from this thread."""
        self._handlers[fd] = feature, handler
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def _run(self, on_messages: Callable[[bytes], None]) -> None:
        self._ident = threading.get_ident()
        while not self._stopped:
            for job in self._jobs.take():
                job.result = job.feature.run(job.call)
                job.finish()
            sleep_s = self._run_tasks()
            for fd, _ in self._sleep(0 if self._jobs else sleep_s):
                if fd == self._inbox.fd:
                    on_messages(self._inbox.take())
                elif fd in self._handlers:
                    feature, handler = self._handlers[fd]
                    feature.run(handler)
                    if not feature.on:
                        self.unwatch(fd)

    def _sleep(self, timeout_s: float | None) -> list[tuple[int, int]]:
        """Until a descriptor is ready or the time is up. Only the quick task runs meanwhile."""
        due_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while self._quick_task and (quick_s := self._quick_task[0].run(self._quick_task[1])):
            if time.monotonic() + quick_s >= due_s:
                break
            if ready := self._wait(quick_s):
                return ready
        return self._wait(None if timeout_s is None else max(0.0, due_s - time.monotonic()))

    def _wait(self, timeout_s: float | None) -> list[tuple[int, int]]:
        if timeout_s is None:
            return self._poll.poll()
        due_s, sleeps = time.monotonic() + timeout_s, suspension.sleeps()
        ready = self._poll.poll(math.ceil(timeout_s * 1000))
        late_s = time.monotonic() - due_s
        if late_s >= suspension.SUSPENDED_FROM_S and not suspension.waited_for_gil(
            suspension.sleeps() - sleeps, late_s
        ):
            self.suspended_s += late_s
        return ready

    def _run_tasks(self) -> float | None:
        delays_s: dict[Task | None, float] = {}
        begin_turns()
        for feature, task in self._tasks:
            give_way()
            try:
                delay_s = task() if feature.on else None
            except Exception as error:
                feature.fail(error)
                delay_s = _RETRY_S
            if delay_s is not None:
                delays_s[task] = max(0.0, delay_s)
        return delays_s.get(self._pacing, min(delays_s.values(), default=None))
