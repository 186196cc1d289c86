"""Finds what holds an event loop, without asyncio's debug mode, on uvloop too.

While the loop has work, a timer on it beats a few times per threshold. A thread sleeps until a beat
is well overdue, then samples the loop's stack until the beat comes. A hold's length is how late the
beat was, so it reads low by at most one period. With no work there is no timer, and the thread
waits.
"""

import asyncio
import contextvars
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from itertools import dropwhile
from queue import SimpleQueue
from typing import NamedTuple

from vllm_probe import stacks
from vllm_probe.formats.stall import SUSPENDED_SERVER
from vllm_probe.stalls import suspension
from vllm_probe.stalls.garbage import GcLog
from vllm_probe.stalls.pause import GARBAGE_COLLECTION, Pause

_MAX_SAMPLES = 200
_OTHER_THREAD = stacks.Blame("another thread", "holding the GIL", [])
_NO_PYTHON = stacks.Blame("no Python code", "event loop", [])


class _Beat(NamedTuple):
    due_ns: int


class _Late(NamedTuple):
    beat: _Beat
    came_ns: int
    # The frames that run the loop, which every sample begins with.
    base: stacks.Stack


class _Sample(NamedTuple):
    # Tells one long callback from many short ones that run the same code.
    task_id: int
    stack: stacks.Stack


class _Usage(NamedTuple):
    """What the sampler reads each time it wakes."""

    now_ns: int
    process_cpu_ns: int
    loop_cpu_ns: int
    sleeps: int


class _Evidence:
    """Where the time went while one beat was overdue, in nanoseconds."""

    def __init__(self) -> None:
        self.samples: Counter[_Sample] = Counter()
        self.other_thread_ns = 0
        # No code is to blame for a loop that was stopped.
        self.stopped_ns = 0


class LoopWatch:
    """Watches one loop. Make it on that loop's thread, and give `run` a thread of its own."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        threshold_s: float,
        gc: GcLog,
        report: Callable[[Pause], None],
    ) -> None:
        self._loop = weakref.ref(loop)
        self._gc = gc
        self._report = report
        self._thread_id = threading.get_ident()
        self._loop_clock = time.pthread_getcpuclockid(self._thread_id)
        # Empty, or the timer would keep the caller's context variables alive for ever.
        self._context = contextvars.Context()
        self._threshold_ns = int(threshold_s * 1e9)
        self._period_ns = min(max(self._threshold_ns // 5, 2_000_000), 100_000_000)
        self._work = 0
        # The next beat; None while the timer is not set.
        self._beat: _Beat | None = None
        self._late: deque[_Late] = deque(maxlen=64)
        self._evidence: dict[_Beat, _Evidence] = {}
        # When the process did not run. It is no beat's evidence, since a suspension can begin just
        # after the sampler has found that none is overdue.
        self._suspensions: deque[tuple[int, int]] = deque(maxlen=64)
        self._armed: SimpleQueue[None] = SimpleQueue()
        self._stopped = False

    @property
    def is_watching(self) -> bool:
        return self._beat is not None

    def work_begins(self) -> None:
        """Call it on the loop, and `work_ends` when that piece of work is over."""
        self._work += 1
        if self._beat is None and not self._stopped:
            self._schedule(time.monotonic_ns())
            self._armed.put(None)

    def work_ends(self) -> None:
        self._work -= 1

    def stop(self) -> None:
        """From any thread. It waits for nothing: the timer and the sampler lapse."""
        self._stopped = True
        self._armed.put(None)

    def run(self) -> None:
        """Sample whenever there is work, until `stop` is called or the loop is closed."""
        try:
            while not self._stopped and self._loop_running() is not None:
                self._armed.get()
                self._sample_while_beating()
        finally:
            self._stopped = True

    def _schedule(self, now_ns: int) -> None:
        self._beat = _Beat(now_ns + self._period_ns)
        if (loop := self._loop()) is not None:
            loop.call_later(self._period_ns / 1e9, self._on_beat, self._beat, context=self._context)

    def _on_beat(self, beat: _Beat) -> None:
        now_ns = time.monotonic_ns()
        if now_ns - beat.due_ns >= self._threshold_ns:
            self._late.append(_Late(beat, now_ns, stacks.walk(sys._getframe().f_back)))
        if self._work and not self._stopped:
            self._schedule(now_ns)
        else:
            self._beat = None

    def _sample_while_beating(self) -> None:
        before = self._usage()
        while not self._stopped and (running := self._loop_running()) is not None:
            beat = self._beat
            if beat is None and not self._late:
                return
            overdue_ns = before.now_ns - beat.due_ns if beat else 0
            sleep_ns = max(self._threshold_ns // 2 - overdue_ns, self._period_ns)
            if not running or overdue_ns > 20 * self._threshold_ns:
                sleep_ns = max(sleep_ns, self._threshold_ns // 2)
            time.sleep(sleep_ns / 1e9)
            # The stack first: after a call that kept the GIL, this is the moment it returns.
            beat = self._beat
            overdue = beat if beat and time.monotonic_ns() > beat.due_ns else None
            sample = self._sample() if overdue else None
            now = self._usage()
            if not self._note_suspension(before, now, sleep_ns):
                for late in self._late.copy():
                    if late.beat is not overdue:
                        self._weigh(late.beat, None, before, now, sleep_ns)
                if overdue:
                    sample = sample if self._beat is overdue else None
                    self._weigh(overdue, sample, before, now, sleep_ns)
            before = now
            self._settle(now.now_ns)

    def _loop_running(self) -> bool | None:
        """None once it is closed or gone."""
        loop = self._loop()
        return None if loop is None or loop.is_closed() else loop.is_running()

    def _sample(self) -> _Sample:
        stack, loop = stacks.sample(self._thread_id), self._loop()
        return _Sample(id(loop and asyncio.current_task(loop)), stack)

    def _usage(self) -> _Usage:
        now_ns = time.monotonic_ns()
        try:
            loop_cpu_ns = time.clock_gettime_ns(self._loop_clock)
        except OSError:  # The loop's thread has ended.
            loop_cpu_ns = 0
        return _Usage(now_ns, time.process_time_ns(), loop_cpu_ns, suspension.sleeps())

    def _note_suspension(self, before: _Usage, now: _Usage, asked_ns: int) -> bool:
        """Whether the process did not run for some of the time since the sampler last woke."""
        wall_ns, cpu_ns, _, sleeps = (a - b for a, b in zip(now, before, strict=True))
        if wall_ns - asked_ns <= self._threshold_ns // 4 or not self._loop_running():
            return False
        gc_ns = self._gc.time_in_ns(before.now_ns, now.now_ns)
        overslept_ns = wall_ns - asked_ns - gc_ns
        if (
            overslept_ns <= self._threshold_ns // 4
            or suspension.waited_for_gil(sleeps, overslept_ns / 1e9)
            or cpu_ns - gc_ns > asked_ns + overslept_ns // 4
        ):
            return False
        self._suspensions.append((before.now_ns + gc_ns, now.now_ns))
        return True

    def _weigh(
        self, beat: _Beat, sample: _Sample | None, before: _Usage, now: _Usage, asked_ns: int
    ) -> None:
        """Gives the time since the sampler last woke to what it sees now."""
        evidence = self._evidence.setdefault(beat, _Evidence())
        wall_ns, cpu_ns, loop_cpu_ns, _ = (a - b for a, b in zip(now, before, strict=True))
        gc_ns = self._gc.time_in_ns(before.now_ns, now.now_ns)
        span_ns = max(1, now.now_ns - max(before.now_ns, beat.due_ns) - gc_ns)
        overslept_ns = wall_ns - asked_ns - gc_ns
        starved = overslept_ns > self._threshold_ns // 4
        if not self._loop_running():
            evidence.stopped_ns += span_ns
        elif starved and cpu_ns - gc_ns > overslept_ns // 4 and loop_cpu_ns < cpu_ns // 10:
            evidence.other_thread_ns += span_ns
        elif sample and (sample in evidence.samples or len(evidence.samples) < _MAX_SAMPLES):
            evidence.samples[sample] += span_ns

    def _settle(self, weighed_until_ns: int) -> None:
        # Until a pass has ended, its length and generation are not known.
        while self._late and self._late[0].came_ns <= weighed_until_ns and not self._gc.collecting:
            late = self._late.popleft()
            self._judge(late, self._evidence.pop(late.beat, _Evidence()))
        beat = self._beat
        if not self._late:
            self._evidence = {b: e for b, e in self._evidence.items() if b is beat}

    def _judge(self, late: _Late, evidence: _Evidence) -> None:
        due_ns = late.beat.due_ns
        start_us = (time.time_ns() - time.monotonic_ns() + due_ns) // 1000
        suspended_ns = sum(
            max(0, min(last_ns, late.came_ns) - max(first_ns, due_ns))
            for first_ns, last_ns in self._suspensions
        )
        if (suspended_s := suspended_ns / 1e9) >= suspension.SUSPENDED_FROM_S:
            self._report(Pause("event_loop", start_us, suspended_s, SUSPENDED_SERVER, "the host"))
        held_ns = late.came_ns - due_ns - evidence.stopped_ns - suspended_ns
        passes = [p for p in self._gc.newest_first(due_ns) if p.start_ns < late.came_ns]
        gc_ns = sum(p.overlap_ns(due_ns, late.came_ns) for p in passes)
        # A pass this long is reported as a pause of its own.
        counted_ns = sum(
            p.overlap_ns(due_ns, late.came_ns)
            for p in passes
            if p.end_ns - p.start_ns >= self._threshold_ns
        )
        if held_ns - counted_ns < self._threshold_ns:
            return
        if held_ns - gc_ns < self._threshold_ns and passes:
            generation = max(passes, key=lambda p: p.end_ns - p.start_ns).generation
            shares = [(stacks.Blame(GARBAGE_COLLECTION, f"gen={generation}", []), 1)]
        else:
            shares = self._culprits(evidence, late.base)
        total = sum(weight for _, weight in shares)
        for blame, weight in shares:
            seconds = (held_ns - counted_ns) * weight / total / 1e9
            self._report(Pause("event_loop", start_us, seconds, *blame))
            start_us += int(seconds * 1e6)

    def _culprits(self, evidence: _Evidence, base: stacks.Stack) -> list[tuple[stacks.Blame, int]]:
        """Usually one. Callbacks that each held the loop, back to back, share the hold."""
        if evidence.other_thread_ns > sum(evidence.samples.values()):
            return [(_OTHER_THREAD, 1)]
        callbacks: dict[tuple[int, str, str], Counter[stacks.Stack]] = {}
        for (task_id, stack), weight in evidence.samples.items():
            if own := _without_base(stack, base):
                callback = task_id, own[0].file, own[0].function
                callbacks.setdefault(callback, Counter())[own] += weight
        if not callbacks:
            return [(_NO_PYTHON, 1)]
        together: Counter[stacks.Stack] = sum(callbacks.values(), Counter())
        shares = [
            (blame, samples.total())
            for samples in callbacks.values()
            if samples.total() >= self._threshold_ns or 2 * samples.total() > together.total()
            if (blame := stacks.blame(samples))
        ]
        if shares:
            return shares
        common = stacks.blame(together) or _NO_PYTHON
        return [(common._replace(coroutine="many short callbacks"), 1)]


def _without_base(stack: stacks.Stack, base: stacks.Stack) -> stacks.Stack:
    """The callback's own frames; none if the loop was waiting for something to do."""
    shared = 0
    for frame, runner in zip(stack, base, strict=False):
        if (frame.file, frame.function) != (runner.file, runner.function):
            break
        shared += 1
    own = stack[shared:]
    if own and own[-1].file.endswith("selectors.py") and all(map(stacks.in_standard_library, own)):
        return ()
    return tuple(dropwhile(stacks.in_standard_library, own)) or own
