"""An engine's exporter: its steps and ended requests go to files and metrics, in batches."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from vllm_probe.agent.api_times import PostedTimes
from vllm_probe.agent.blind_spots import BlindSpots
from vllm_probe.agent.features import Features
from vllm_probe.agent.gil import give_way
from vllm_probe.agent.groups import PostedGroups
from vllm_probe.agent.host import SAMPLE_EVERY_S
from vllm_probe.agent.inbox import WORK_BEGAN
from vllm_probe.agent.ledger import LiveLedger
from vllm_probe.agent.metrics.engine import EngineMetrics
from vllm_probe.agent.outputs import Outputs, encode_lines
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.posted_parts import PartsPoster
from vllm_probe.agent.prefix_misses import PrefixMisses, Prompt
from vllm_probe.agent.prefixes import Hashes, SharedPrefixes
from vllm_probe.agent.segment import Level, Stamp
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.options import names_of
from vllm_probe.formats.request import RequestRow, hash_id
from vllm_probe.formats.scheduler import Engine, SchedulerStep
from vllm_probe.formats.slo import Slo
from vllm_probe.ledger.evidence import LARGER_CACHES

Item = TypeVar("Item")

_MAX_QUEUED = 16_384
# Between these the engine's thread gets the GIL back.
_ROWS_AT_ONCE = 128
_AWAITED, _BUSY = int(Level.STEP_AWAITED_US), int(Level.ENGINE_BUSY)


class Began(NamedTuple):
    step: SchedulerStep
    row: RequestRow
    options: int
    prompt: Prompt | None


class Ended(NamedTuple):
    engine_id: str
    row: RequestRow
    blocks: Hashes


class EngineExporter:
    """`await_step` and the `keep_` methods are for the engine's thread, and only append.

    `bare_id` turns the engine's id for a request into the part that its client knows.
    `blind_spots` is told of workers that make no records; None if none are expected to.
    """

    def __init__(
        self,
        engine: Engine,
        bare_id: Callable[[str], str],
        workers: list[Member],
        peers: Peers,
        outputs: Outputs,
        features: Features,
        wake: Callable[[], None],
        blind_spots: BlindSpots | None,
        slo: Slo | None,
    ) -> None:
        self._workers = workers
        self.engine = engine
        self.next_step = 0
        # Requests are present and no step has tokens, as in a jam or a pause. That is not idleness.
        self.in_wait = False
        self.thread: int | None = None
        self.bare_id = bare_id
        self.posted = PostedTimes(peers)
        self._key = bytes.fromhex(engine.id_key)
        self._levels = peers.own.segment.levels
        self._features = features
        self._outputs = outputs
        self._folder = outputs.folder
        self._wake = wake
        self._monitor_inbox = peers.monitor_inbox
        self._metrics = EngineMetrics(outputs.counters, engine)
        self._ledger = LiveLedger(engine, workers, peers, outputs, self.posted.members, slo)
        self._groups = PostedGroups(self.posted.members)
        self._parts = PartsPoster(peers.own.segment.parts, outputs.counters)
        # Whether an API server on this host traces requests. None until the first has come.
        self._is_traced: bool | None = None
        self._arrivals: deque[tuple[RequestRow, float, int]] = deque(maxlen=_MAX_QUEUED)
        self._steps: deque[SchedulerStep] = deque()
        # In the order in which they happened. None is a reset of the prefix cache.
        self._requests: deque[Began | Ended | None] = deque()
        self._prefixes = SharedPrefixes(
            engine.kv_block_tokens, engine.kv_tokens or 0, LARGER_CACHES
        )
        self._misses = PrefixMisses(engine, self._prefixes)
        self._dropped = {layout.SCHEDULER: 0, layout.REQUESTS: 0}
        self._next_batch_s: float | None = None
        # Rows that were dropped are from after this moment.
        self._exported_us = self._last_end_us = 0
        # None once the first step has been checked.
        self._blind_spots = blind_spots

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

    def keep_wait(self, wait: SchedulerStep) -> None:
        """A row with no tokens, which does not show that the engine is making progress."""
        self.keep_step(wait, self._levels[_AWAITED])
        self._note_work()

    def keep_arrival(self, row: RequestRow, arrival_s: float, stamp_us: int) -> None:
        """`arrival_s` is exactly as vLLM stamped it, `stamp_us` after the row's arrival."""
        self._arrivals.append((row, arrival_s, stamp_us))

    def keep_event(self, event: Began | Ended | None) -> None:
        if len(self._requests) < _MAX_QUEUED:
            self._requests.append(event)
        elif isinstance(event, Ended):
            self._dropped[layout.REQUESTS] += 1
        self._note_work()

    def run(self) -> float | None:
        """A task of the agent's."""
        if not self.busy:
            return self.settle()
        now_s = time.monotonic()
        if self._next_batch_s is None:
            self._next_batch_s, self._exported_us = now_s + SAMPLE_EVERY_S, time.time_ns() // 1000
        # A little early is better than one more wake-up.
        if now_s >= self._next_batch_s - SAMPLE_EVERY_S / 8:
            self._next_batch_s, had_work = now_s + SAMPLE_EVERY_S, self._has_work()
            self._folder.put(self._features.manifest, self.ensure_saved)
            self._folder.put(self._features.manifest, self._ledger.read_flags)
            self.export()
            next_s = self.settle()
            if not had_work and self._go_to_sleep():
                return next_s
        return self._next_batch_s - now_s

    def settle(self, everything: bool = False) -> float | None:
        """Count the steps whose causes are known by now. Returns when to come back for the rest."""
        feature = self._features.ledger
        # While a step is under way, the ledger waits for it.
        now_us = self._last_end_us if self._levels[_AWAITED] else time.perf_counter_ns() // 1000
        finished = feature.run(partial(self._ledger.settle, math.inf if everything else now_us))
        if finished and self._is_traced:
            self._features.traces.run(partial(self._parts.post, finished))
        if not feature.on:
            # Without it no reader takes the engine for healthy.
            self._outputs.counters.set("request_seconds_total", (), None, self._metrics.ranks)
        return SAMPLE_EVERY_S if feature.on and not self._ledger.is_empty else None

    def export(self) -> None:
        metrics, ledger = self._features.metrics, self._features.ledger
        # Counted first, so that each one's requests have been looked at before it is saved.
        ready_steps, ready_events = len(self._steps), len(self._requests)
        for arrivals in _take(self._arrivals, len(self._arrivals)):
            ledger.run(partial(self._add_arrivals, arrivals))
        if self._blind_spots and self._steps and self._steps[-1].requests:
            check, self._blind_spots = partial(self._check_workers_record, self._blind_spots), None
            self._features.attendance.run(check)
        for events in _take(self._requests, ready_events):
            if rows := [row for event in events if (row := self._look_at(event))]:
                ends = Rows.since(rows[0].time_unix_us + rows[0].end_us, len(rows))
                self._folder.append(layout.REQUESTS, encode_lines(rows), ends)
                ledger.run(partial(self._ledger.await_deliveries, rows))
        for steps in _take(self._steps, ready_steps):
            self._folder.append(layout.SCHEDULER, encode_lines(steps), _rows(steps))
            ledger.run(partial(self._ledger.add_steps, steps))
            self._last_end_us = steps[-1].monotonic_us + steps[-1].elapsed_us
            metrics.run(partial(self._metrics.count_steps, steps))
        if not (self._levels[_AWAITED] or self.in_wait):
            metrics.run(self._metrics.go_idle)
        for series, dropped in self._dropped.items():
            self._dropped[series] -= dropped
            self._folder.lose(series, Rows.since(self._exported_us, dropped))
        self._exported_us = time.time_ns() // 1000

    def _add_arrivals(self, arrivals: list[tuple[RequestRow, float, int]]) -> None:
        if self._is_traced is None:
            members = self.posted.members()
            self._is_traced = any(each.segment.levels[Level.WANTS_PARTS] for each in members)
            if self._is_traced:
                self._ledger.divide_all()
        if self._is_traced:
            self._features.traces.run(partial(self._parts.expect, (each[:2] for each in arrivals)))
        self._groups.read()
        for row, arrival_s, stamp_us in arrivals:
            self.posted.fill_in(row, arrival_s, stamp_us)
            self._groups.fill_in(row, arrival_s)
        self._ledger.add_requests(row for row, _, _ in arrivals)

    def _look_at(self, event: Began | Ended | None) -> RequestRow | None:
        """Returns the row of a request that has ended."""
        prefixes = self._features.prefixes
        # With several groups, vLLM's hashes may be of smaller blocks than the scheduler's.
        has_prefixes = self.engine.kv_groups == 1
        give_way()
        if event is None:
            self._prefixes.keep_at_most(0)
        elif isinstance(event, Began):
            counts = Counter(() if event.row.is_sibling else names_of(event.options))
            if has_prefixes and event.prompt:
                counts.update(prefixes.run(partial(self._misses.count, event.row, event.prompt)))
            counts.update(event.step.counts)
            event.step.counts = dict(+counts) or None
        else:
            event.row.id = hash_id(self.bare_id(event.engine_id), self._key)
            # The cache never held the prompt of a request that gave up in the queue.
            if has_prefixes and event.row.first_token_us is not None:
                prefixes.run(partial(self._prefixes.describe, event.row, event.blocks))
            return event.row
        return None

    def _check_workers_record(self, blind_spots: BlindSpots) -> None:
        """A step has ended, so every worker has begun a forward."""
        workers = self._workers
        if blind := sum(each.alive and not each.stamp_ns(Stamp.BEGAN_SERVING) for each in workers):
            blind_spots.report(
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


def _take(queue: deque[Item], count: int) -> Iterator[list[Item]]:
    """Take a queue's oldest items, a part at a time."""
    for left in range(count, 0, -_ROWS_AT_ONCE):
        yield [queue.popleft() for _ in range(min(left, _ROWS_AT_ONCE))]
        give_way()
