"""A worker's exporter: finished forwards go to the file, the log and the metrics, in batches."""

import re
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from vllm_probe.agent.features import Features
from vllm_probe.agent.gil import give_way
from vllm_probe.agent.inbox import WORK_BEGAN
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.metrics.forwards import count_automatic, count_manual, forward_seconds
from vllm_probe.agent.outputs import Outputs, encode_lines
from vllm_probe.agent.peers import Peers
from vllm_probe.agent.records import Finished, RowReader
from vllm_probe.agent.series import Rows
from vllm_probe.agent.stalls import Stalls
from vllm_probe.agent.state import StatePublisher
from vllm_probe.agent.thread import AgentThread
from vllm_probe.crash.classify import classify_crash
from vllm_probe.formats import layout
from vllm_probe.formats.names import MODEL
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.formats.rollup import Source
from vllm_probe.ledger.added import figures_of, has_figures
from vllm_probe.rollups.forwards import with_facts
from vllm_probe.settings import Settings
from vllm_probe.stalls.slow_forward import SlowForwards
from vllm_probe.timing.ring import BUSY, HEAD, RUNNING, TAIL
from vllm_probe.timing.steps import DETAILED_AT_FIRST, Steps

BATCH_EVERY_S = 0.4
# After this long without a forward, it sleeps until the serving thread wakes it.
_IDLE_AFTER_S = 1.0
_READ_MEMORY_EVERY_S = 5.0
_ROWS_AT_ONCE = 48
# The cost model keeps only a sample, so it need not see every quick forward.
_LEARNT_OF_A_GROUP = 8
# CUDA errors that are about how an event was used, and not about the device.
_MISUSED_EVENT = re.compile(r"captur|invalid resource handle|must be", re.IGNORECASE)
_NOT_READY = re.compile(r"not ready|must be completed", re.IGNORECASE)


class _Group(NamedTuple):
    """Forwards that ran the same way on about as many tokens, and are counted together."""

    facts: list[Metadata]
    records: list[Record]
    seconds: list[float]


def _groups(finished: list[Finished]) -> list[_Group]:
    groups: dict[Hashable, _Group] = {}
    for facts, record in finished:
        tokens = (facts.prefill_tokens or 0) + (facts.decode_tokens or 0)
        key = facts.phase, (tokens - 1).bit_length(), facts.detail, facts.graph, *record.regions
        group = groups.get(key) or groups.setdefault(key, _Group([], [], []))
        group.facts.append(facts)
        group.records.append(record)
    for group in groups.values():
        group.seconds.extend(forward_seconds(group.records))
    return list(groups.values())


@dataclass(eq=False)
class Exporter:
    """Runs on the agent's thread. `device_failed` gets an error that the device raised here."""

    _steps: Steps
    _settings: Settings
    _identity: Identity
    _peers: Peers
    _outputs: Outputs
    _state: StatePublisher
    _stalls: Stalls
    _thread: AgentThread
    _features: Features
    _device_failed: Callable[[Exception], None]

    def __post_init__(self) -> None:
        self._cells = self._steps.ring.cells
        self._counters = self._outputs.counters
        self._folder = self._outputs.folder
        self._segment = self._peers.own.segment
        row_regions = self._settings.mode != "sync"
        self._reader = RowReader(
            self._steps, self._identity, self._stalls.gc, row_regions=row_regions
        )
        self._slow = SlowForwards(self._stalls.threshold_s, self._stalls.report)
        self._look_every_s = min(max(self._stalls.threshold_s, 0.02), BATCH_EVERY_S)
        self._flushed_by_hand: list[Record] = []
        self._next_index = self._dropped = self._detailed_decodes = self._last_step = 0
        self._next_batch_s: float | None = None
        self._last_work_s = self._next_memory_s = 0.0
        # Forwards that were dropped are from after this moment.
        self._exported_us = time.time_ns() // 1000

    def run(self) -> float | None:
        """The agent's first task."""
        steps, cells, now_s = self._steps, self._cells, time.monotonic()
        if not (cells[BUSY] or self._flushed_by_hand):
            return None
        if self._next_batch_s is None:
            self._next_batch_s, self._last_work_s = now_s + BATCH_EVERY_S, now_s
            self._exported_us = time.time_ns() // 1000
        # A little early is better than one more wake-up.
        if now_s >= self._next_batch_s - BATCH_EVERY_S / 16:
            self._next_batch_s = now_s + BATCH_EVERY_S
            self.export()
            if self._has_work() or steps.next_step != self._last_step:
                self._last_step, self._last_work_s = steps.next_step, now_s
            elif now_s - self._last_work_s >= _IDLE_AFTER_S and self._go_to_sleep():
                return None
            if now_s >= self._next_memory_s:
                self._next_memory_s = now_s + _READ_MEMORY_EVERY_S
                steps.ask_before_work = True
        return self._next_batch_s - now_s

    def watch_forward(self) -> float | None:
        """The agent's quick task: take the stack of a forward that is lasting long."""
        steps, cells = self._steps, self._cells
        age_s = (time.perf_counter_ns() - steps.entered_ns) / 1e9
        if age_s >= self._slow.threshold_s / 2 and cells[RUNNING] and steps.serving_thread:
            row = steps.ring.row(cells[HEAD])
            # Another forward may have begun meanwhile.
            self._slow.sample(
                row, (time.perf_counter_ns() - row.entered_ns) / 1e9, steps.serving_thread
            )
        return self._look_every_s if cells[BUSY] else None

    def export(self) -> None:
        """Deliver every forward that the device has finished."""
        steps, counters, features = self._steps, self._counters, self._features
        began_us, self._exported_us = self._exported_us, time.time_ns() // 1000
        finished = self._read()
        records = [record for _, record in finished]
        by_hand, self._flushed_by_hand = self._flushed_by_hand, []
        if records or by_hand:
            first_us = finished[0][0].time_unix_us if finished else began_us
            features.records.run(partial(self._save, records + by_hand, first_us))
            if features.records.on:
                forwards = chain(finished, map(self._with_facts, by_hand))
                self._outputs.rollups.add(layout.RECORDS, forwards)
        for record in by_hand:
            features.metrics.run(partial(count_manual, counters, record))
        for group in features.records.run(partial(_groups, finished)) or ():
            features.metrics.run(partial(count_automatic, counters, *group))
            features.ledger.run(partial(self._post_times, group))
            features.slow_forward.run(partial(self._judge, group))
            features.log.run(partial(self._log_unattributed, group))
        if records:
            steps_read = [facts.step for facts, _ in finished]
            features.log.run(partial(self._outputs.log.records, steps_read, records))
        lost, self._reader.lost = self._reader.lost + steps.dropped - self._dropped, 0
        self._dropped = steps.dropped
        self._folder.lose(layout.RECORDS, Rows.since(began_us, lost if self._settings.auto else 0))
        counters.set("overhead_seconds_total", ("serving",), steps.overhead_ns / 1e9)

    def keep_flushed(self, record: Record, dropped_regions: int) -> None:
        """Save and count a record that bi100_profile_flush made. From any thread."""
        self._counters.drop("regions", dropped_regions)
        job = partial(self._keep_flushed, record)
        if not self._thread.put(self._features.records, job):
            self._folder.lose(layout.RECORDS, Rows.since(time.time_ns() // 1000))

    def _keep_flushed(self, record: Record) -> None:
        self._flushed_by_hand.append(record)

    def _with_facts(self, record: Record) -> Finished:
        process = self._identity.process
        ranks = process.dp_rank or 0, process.pp_rank or 0, record.tp_rank
        source = Source(self._identity.run, *ranks, process.host, process.pid)
        return with_facts(record, source, time.time_ns() // 1000)

    def _has_work(self) -> bool:
        return bool(self._cells[RUNNING] or self._cells[TAIL] < self._cells[HEAD])

    def _go_to_sleep(self) -> bool:
        self._cells[BUSY], self._next_batch_s = 0, None
        self._steps.ask_before_work = True
        # A forward that began before that line has not told anyone.
        if self._has_work() or self._steps.next_step != self._last_step:
            self._cells[BUSY], self._next_batch_s = 1, time.monotonic() + BATCH_EVERY_S
            self._peers.monitor_inbox.send(WORK_BEGAN)
            return False
        return True

    def _read(self) -> list[Finished]:
        steps, finished = self._steps, list[Finished]()
        steps.timing = steps.timing and self._features.records.on
        head = self._cells[HEAD]
        try:
            # Only as far as `head`, so that this ends however fast forwards come.
            while steps.timing and self._cells[TAIL] < head:
                if not self._reader.read(finished, self._rows_before_a_tape()):
                    break
                give_way()
        except Exception as error:
            message = str(error).partition("\n")[0]
            # A row's last event vouches only for its own stream. The next batch tries again.
            if _NOT_READY.search(message):
                return finished
            steps.timing = False
            if not _MISUSED_EVENT.search(message) and classify_crash(error) in ("cuda", "hardware"):
                self._device_failed(error)
            else:
                self._features.records.fail(error)
        if not steps.timing:
            self._reader.skip_all()
        return finished

    def _rows_before_a_tape(self) -> int:
        """How many rows to read at once. One with a tape takes as long as dozens without."""
        tail, tapes = self._cells[TAIL], self._steps.tapes
        return next((n for n in range(_ROWS_AT_ONCE) if tail + n in tapes), _ROWS_AT_ONCE) or 1

    def _save(self, records: list[Record], first_us: int) -> None:
        for index, record in enumerate(records, self._next_index):
            record.forward_index = index
        self._next_index += len(records)
        rows = Rows.since(first_us, len(records))
        lines = encode_lines(records)
        self._folder.append(layout.RECORDS, lines, rows)
        self._state.keep_forwards(lines)

    def _post_times(self, group: _Group) -> None:
        """By these the engine's ledger tells a slow forward from a pause, and prices features."""
        if not group.records[0].tp_rank:
            for facts, seconds in zip(group.facts, group.seconds, strict=False):
                if seconds and facts.engine_step is not None:
                    self._segment.forward_us.put(
                        facts.engine_step, 1e6 * seconds + (facts.sample_gap_us or 0)
                    )
            for facts, record in zip(group.facts, group.records, strict=True):
                if has_figures(facts, record.regions):
                    self._segment.post_figures(figures_of(facts, record.regions))

    def _judge(self, group: _Group) -> None:
        slow, times_s = self._slow, group.seconds
        if max(times_s, default=0) < slow.threshold_s:
            for at in range(0, len(times_s), 1 + len(times_s) // _LEARNT_OF_A_GROUP):
                slow.learn(group.facts[at], times_s[at])
            return
        all_host_s = forward_seconds(group.records, "host_ms")
        for facts, seconds, host_s in zip(group.facts, times_s, all_host_s, strict=True):
            slow.judge(facts, seconds, host_s)
            slow.learn(facts, seconds)

    def _log_unattributed(self, group: _Group) -> None:
        """The line at start-up cannot know this figure, and the first forwards are cold."""
        if not (group.facts[0].detail and group.facts[0].phase == "decode"):
            return
        before, records = self._detailed_decodes, group.records
        self._detailed_decodes += len(records)
        model = records[-1].regions.get(MODEL)
        if (
            before < DETAILED_AT_FIRST <= self._detailed_decodes
            and model
            and not records[0].tp_rank
        ):
            share = (model.self_ms or 0) / (model.total_ms or 1)
            text = f"In a decode step, {share:.0%} of model.forward is unattributed."
            self._outputs.log.info(text)
