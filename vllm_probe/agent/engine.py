"""An engine's exporter: its steps and ended requests go to files and metrics, in batches."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from vllm_probe.agent.host import SAMPLE_EVERY_S
from vllm_probe.agent.inbox import WORK_BEGAN
from vllm_probe.agent.metrics.engine import EngineMetrics
from vllm_probe.agent.peers import Member
from vllm_probe.agent.segment import Level, Stamp
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.request import RequestRow, hash_id
from vllm_probe.formats.scheduler import Engine, SchedulerStep

if TYPE_CHECKING:
    from vllm_probe.agent.agent import Agent

Item = TypeVar("Item")

_MAX_QUEUED = 16_384
# Between these the engine's thread gets the GIL back.
_ROWS_AT_ONCE = 128
_AWAITED, _BUSY = int(Level.STEP_AWAITED_US), int(Level.ENGINE_BUSY)


class EngineExporter:
    """`await_step` and the `keep_` methods are for the engine's thread, and only append.

    `bare_id` turns the engine's id for a request into the part that its client knows.
    """

    def __init__(self, agent: "Agent", engine: Engine, bare_id: Callable[[str], str]) -> None:
        self._workers = workers_of(agent, engine.dp_rank)
        # The workers have agreed on a run, and it need not be this process's.
        if self._workers and not agent.recorder and (state := self._workers[-1].state()):
            agent.identity.run = engine.run = state.run
        self.engine = engine
        self.next_step = 0
        self.thread: int | None = None
        self._bare_id = bare_id
        self._key = bytes.fromhex(engine.id_key)
        self._levels = agent.peers.own.segment.levels
        self._features = agent.features
        self._folder = agent.folder
        self._rollups = agent.rollups
        self._wake = agent.thread.wake
        self._monitor_inbox = agent.peers.monitor_inbox
        self._metrics = EngineMetrics(agent.counters, engine)
        self._encoder = msgspec.json.Encoder()
        self._steps: deque[SchedulerStep] = deque()
        self._requests: deque[tuple[str, RequestRow]] = deque()
        self._dropped = {layout.SCHEDULER: 0, layout.REQUESTS: 0}
        self._next_batch_s: float | None = None
        # Rows that were dropped are from after this moment.
        self._exported_us = 0
        self._blind_spots = agent.blind_spots
        # The workers whose first forward is still to be seen.
        self._unseen = self._workers if agent.settings.auto else []

    @property
    def busy(self) -> bool:
        return bool(self._levels[_BUSY])

    def ensure_saved(self, folder: Path) -> None:
        """A job for the folder's writer. Without this file no request can be found by its id."""
        path = layout.engine_file(folder, self.engine.host, self.engine.pid)
        if not path.exists():
            write_whole(path, self.engine.model_dump_json(indent=2).encode())

    def await_step(self, since_us: int) -> None:
        """Tell the monitor since when requests have waited for a step to end; 0 if none do."""
        self._levels[_AWAITED] = since_us
        if since_us:
            self._note_work()

    def keep_step(self, step: SchedulerStep, next_awaited_us: int) -> None:
        if len(self._steps) < _MAX_QUEUED:
            self._steps.append(step)
        else:
            self._dropped[layout.SCHEDULER] += 1
        self._levels[_AWAITED] = next_awaited_us

    def keep_request(self, engine_id: str, row: RequestRow) -> None:
        if len(self._requests) < _MAX_QUEUED:
            self._requests.append((engine_id, row))
        else:
            self._dropped[layout.REQUESTS] += 1
        self._note_work()

    def run(self) -> float | None:
        """A task of the agent's."""
        if not self.busy:
            return None
        now_s = time.monotonic()
        if self._next_batch_s is None:
            self._next_batch_s, self._exported_us = now_s + SAMPLE_EVERY_S, time.time_ns() // 1000
        # A little early is better than one more wake-up.
        if now_s >= self._next_batch_s - SAMPLE_EVERY_S / 8:
            self._next_batch_s, had_work = now_s + SAMPLE_EVERY_S, self._has_work()
            self._folder.put(self._features.manifest, self.ensure_saved)
            self.export()
            if not had_work and self._go_to_sleep():
                return None
        return self._next_batch_s - now_s

    def export(self) -> None:
        metrics = self._features.metrics
        cpu_wait_ppm = max((w.segment.levels[Level.CPU_WAIT_PPM] for w in self._workers), default=0)
        if self._unseen and self._steps:
            self._features.attendance.run(self._check_workers_record)
        for steps in _take(self._steps):
            self._folder.append(layout.SCHEDULER, self._encoder.encode_lines(steps), _rows(steps))
            self._rollups.add(layout.SCHEDULER, steps)
            metrics.run(partial(self._metrics.count_steps, steps, cpu_wait_ppm / 1e6))
        for ended in _take(self._requests):
            rows = [row for _, row in ended]
            for engine_id, row in ended:
                row.id = hash_id(self._bare_id(engine_id), self._key)
            ends = Rows.since(rows[0].time_unix_us + rows[0].end_us, len(rows))
            self._folder.append(layout.REQUESTS, self._encoder.encode_lines(rows), ends)
        if not self._levels[_AWAITED]:
            metrics.run(self._metrics.go_idle)
        for series, dropped in self._dropped.items():
            self._dropped[series] -= dropped
            self._folder.lose(series, Rows.since(self._exported_us, dropped))
        self._exported_us = time.time_ns() // 1000

    def _check_workers_record(self) -> None:
        """A step has ended, so every worker has begun a forward."""
        workers, self._unseen = self._unseen, []
        if blind := sum(each.alive and not each.stamp_ns(Stamp.BEGAN_SERVING) for each in workers):
            self._blind_spots.report(
                "no_records",
                f"Requests are being served, but no record has come from {blind} of this engine's "
                f"{len(workers)} workers on {self.engine.host}: their steps do not go through the "
                "methods that the probe wraps, or BI100_IN_STARTUP_PROFILE has stayed at 1.",
            )

    def _note_work(self) -> None:
        if not self._levels[_BUSY]:
            self._levels[_BUSY], self.thread = 1, threading.get_ident()
            self._wake()
            self._monitor_inbox.send(WORK_BEGAN)

    def _has_work(self) -> bool:
        return bool(self._levels[_AWAITED] or self._steps or self._requests)

    def _go_to_sleep(self) -> bool:
        self._levels[_BUSY] = 0
        # Work that began before that line has not told anyone.
        if self._has_work():
            self._levels[_BUSY] = 1
            self._monitor_inbox.send(WORK_BEGAN)
            return False
        self._next_batch_s = None
        return True


def _rows(steps: list[SchedulerStep]) -> Rows:
    first, last = steps[0], steps[-1]
    began_us = first.time_unix_us + first.elapsed_us - first.interval_us
    return Rows(len(steps), began_us, last.time_unix_us + last.elapsed_us)


def _take(queue: deque[Item]) -> Iterator[list[Item]]:
    """Empty a queue of what it holds now, a part at a time."""
    left = len(queue)
    while left:
        count = min(left, _ROWS_AT_ONCE)
        yield [queue.popleft() for _ in range(count)]
        if left := left - count:
            time.sleep(0)


def workers_of(agent: "Agent", dp_rank: int) -> list[Member]:
    """An engine's workers on this host, oldest first."""
    if agent.recorder:
        return [agent.peers.own]
    return [
        member
        for member in agent.peers.members()
        if member.joined_ns > agent.peers.own.joined_ns
        and (state := member.state())
        and (state.process.role, state.process.dp_rank) == ("worker", dp_rank)
    ]
