"""Samples how long a serving thread waits for a CPU, and what the cgroup's limit holds back.

It reads only the kernel's own files, which do not block, and only while the process has work.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vllm_probe.agent.launch import Identity
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.segment import Level, Segment, Stamp
from vllm_probe.agent.series import Rows
from vllm_probe.agent.thread import AgentThread
from vllm_probe.crash.environment import cgroup_path
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.host import HostSample
from vllm_probe.ledger.step import of_host_sample

# Twice the time between a worker's batches, so that the two share their wake-ups.
SAMPLE_EVERY_S = 0.8
# cgroup v2 counts microseconds, and v1 nanoseconds.
_THROTTLED = re.compile(rb"throttled_(?:usec (\d+)|time (\d+))")


class _Totals(NamedTuple):
    monotonic_us: int
    cpu_us: int | None
    cpu_wait_us: int | None
    throttled_us: int | None
    suspended_us: int
    process_us: int


def host_sample(
    run: str, process: Process, dp_rank: int, start_us: int, period_us: int
) -> HostSample:
    """A sample of a period that began at a monotonic time, with nothing measured yet."""
    unix_us = (time.time_ns() - time.perf_counter_ns()) // 1000 + start_us
    return HostSample(
        run, process.host, process.pid, process.role, dp_rank, unix_us, start_us, period_us,
        process.tp_rank, process.pp_rank,
    )  # fmt: skip


class HostSampler:
    """For the agent's thread only. `busy_thread` gives the serving thread while it has work."""

    def __init__(
        self,
        identity: Identity,
        segment: Segment,
        outputs: Outputs,
        agent_thread: AgentThread,
        busy_thread: Callable[[], int | None],
    ) -> None:
        self._identity = identity
        self._segment = segment
        self._outputs = outputs
        self._agent_thread = agent_thread
        self._busy_thread = busy_thread
        self._thread: int | None = None
        self._thread_stat: Path | None = None
        self._cgroup_stat = cgroup_path("cpu", "cpu.stat", "cpu.stat", holding="throttled_")
        self._before: _Totals | None = None

    def run(self) -> float | None:
        """A task of the agent's. It runs whenever an exporter wakes, and needs no timer."""
        thread, before = self._busy_thread(), self._before
        if before is None:
            if thread is not None:
                self._follow(thread)
                self._before = self._totals()
        elif thread is None:
            self._before = None
            self._keep(before, self._totals())
        elif time.perf_counter_ns() // 1000 - before.monotonic_us >= SAMPLE_EVERY_S * 7 / 8 * 1e6:
            self.sample()
        return None

    def sample(self) -> None:
        """End the present period, if there is one, and begin the next."""
        if before := self._before:
            self._before = self._totals()
            self._keep(before, self._before)

    def _follow(self, thread: int) -> None:
        if thread != self._thread:
            ids = [each.native_id for each in threading.enumerate() if each.ident == thread]
            self._thread = thread
            self._thread_stat = Path(f"/proc/self/task/{ids[0]}/schedstat") if ids else None

    def _totals(self) -> _Totals:
        cpu_us = wait_us = throttled_us = None
        # gVisor has no such file, and a kernel that does not count gives zeros.
        if (counts := _read(self._thread_stat).split()) and counts[2] != b"0":
            cpu_us, wait_us = int(counts[0]) // 1000, int(counts[1]) // 1000
        if throttled := _THROTTLED.search(_read(self._cgroup_stat)):
            throttled_us = int(throttled[1]) if throttled[1] else int(throttled[2]) // 1000
        suspended_us = round(self._agent_thread.suspended_s * 1e6)
        times_us = cpu_us, wait_us, throttled_us, suspended_us, time.process_time_ns() // 1000
        return _Totals(time.perf_counter_ns() // 1000, *times_us)

    def _keep(self, before: _Totals, now: _Totals) -> None:
        period_us = now.monotonic_us - before.monotonic_us
        if period_us <= 0:
            return
        run, process, segment = self._identity.run, self._identity.process, self._segment
        is_engine, counters = segment.stamps_ns[Stamp.BECAME_ENGINE], self._outputs.counters
        dp_rank = segment.levels[Level.ENGINE_DP_RANK] if is_engine else process.dp_rank or 0
        sample = host_sample(run, process, dp_rank, before.monotonic_us, period_us)
        sample.cpu_us, sample.cpu_wait_us, sample.throttled_us = (
            None if old is None or new is None else max(0, new - old)
            for old, new in zip(before[1:4], now[1:4], strict=True)
        )
        sample.suspended_us = min(now.suspended_us - before.suspended_us, period_us)
        if sample.throttled_us and sample.cpu_us is not None:
            sample.other_threads_us = max(0, now.process_us - before.process_us - sample.cpu_us)
        self._outputs.save(layout.HOST, [sample], Rows.since(sample.time_unix_us))
        segment.post(of_host_sample(sample, sample.monotonic_us))
        ranks = None if segment.stamps_ns[Stamp.BECAME_WORKER] else (None, None, dp_rank)
        counters.add("busy_seconds_total", (), period_us / 1e6, ranks)
        if sample.throttled_us is not None:
            counters.add("cpu_throttled_seconds_total", (), sample.throttled_us / 1e6, ranks)
        if sample.cpu_wait_us is not None:
            counters.add("cpu_wait_seconds_total", (), sample.cpu_wait_us / 1e6, ranks)


def _read(path: Path | None) -> bytes:
    """Empty if it cannot be read. Path.read_bytes would let go of the GIL twice as often."""
    if path is not None:
        with suppress(OSError):
            fd = os.open(path, os.O_RDONLY)
            try:
                return os.read(fd, 1024)
            finally:
                os.close(fd)
    return b""
