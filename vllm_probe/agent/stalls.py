"""Counts and saves a process's pauses, and finds the long ones among the collector's passes."""

import time
from dataclasses import asdict
from functools import partial

from vllm_probe.agent.features import Feature
from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.peers import Peers
from vllm_probe.agent.segment import Stamp
from vllm_probe.agent.series import Rows
from vllm_probe.agent.thread import AgentThread
from vllm_probe.formats import layout
from vllm_probe.formats.stall import Stall
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.counting import count_stalls
from vllm_probe.ledger.step import of_stall
from vllm_probe.redact.redactor import redact_value
from vllm_probe.settings import Settings
from vllm_probe.stalls.garbage import PASSES_KEPT, GcLog
from vllm_probe.stalls.pause import GARBAGE_COLLECTION, Pause

SAVED_A_MINUTE = 120
_READ_PASSES_EVERY_S = 0.8


class Stalls:
    def __init__(
        self,
        settings: Settings,
        identity: Identity,
        peers: Peers,
        folder: LaunchFolder,
        counters: Counters,
        thread: AgentThread,
        feature: Feature,
    ) -> None:
        self.gc = GcLog()
        self.threshold_s = settings.stall_ms / 1000
        self._include_startup = settings.include_startup
        self._identity = identity
        self._peers = peers
        self._folder = folder
        self._counters = counters
        self._thread = thread
        self._feature = feature
        self._passes_read = self._read_until_ns = 0
        self._next_read_s: float | None = None
        self._minute = self._saved_this_minute = 0

    def report(self, pause: Pause) -> None:
        """From any of the probe's threads."""
        if not self._thread.put(self._feature, partial(self._keep, pause)):
            self._folder.lose(layout.STALLS, Rows.since(pause.time_unix_us))

    def run(self) -> float | None:
        """A task of the agent's. With no pass to read it sleeps, and the next pass wakes it."""
        now_s = time.monotonic()
        if self._next_read_s is not None and now_s >= self._next_read_s:
            # After one pass the next is likely, and need not wake this thread.
            had_passes = self.gc.count != self._passes_read
            self._next_read_s = now_s + _READ_PASSES_EVERY_S if had_passes else None
            self.read_passes()
        if self._next_read_s is None:
            self.gc.after_next_pass(self._peers.inbox.wake_builtin)
            if self.gc.count == self._passes_read:
                return None
            self._next_read_s = now_s + _READ_PASSES_EVERY_S
        return self._next_read_s - now_s

    def read_passes(self) -> None:
        count = self.gc.count
        passes = self.gc.newest_first(self._read_until_ns)
        self._counters.drop("gc", max(0, count - self._passes_read - PASSES_KEPT + 1))
        self._passes_read = count
        if not passes:
            return
        self._read_until_ns = passes[0].end_ns
        total_ns = sum(end_ns - start_ns for start_ns, end_ns, _ in passes)
        self._counters.add("gc_seconds_total", (), total_ns / 1e9)
        for start_ns, end_ns, generation in reversed(passes):
            if (seconds := (end_ns - start_ns) / 1e9) >= self.threshold_s:
                unix_us = (time.time_ns() - time.perf_counter_ns() + start_ns) // 1000
                step = self._peers.own.segment.ring.step_at(start_ns)
                place = GARBAGE_COLLECTION, f"gen={generation}"
                self._keep(Pause("gc", unix_us, seconds, *place, step=step))

    def _keep(self, pause: Pause) -> None:
        if not (self._include_startup or self._was_serving(pause)):
            return
        self._counters.add("stalls_total", (pause.kind,))
        self._counters.add("stall_seconds_total", (pause.kind,), pause.seconds)
        process = self._identity.process.model_dump()
        stall = Stall(run=self._identity.run, **redact_value(asdict(pause) | {"process": process}))
        self._peers.own.segment.post(of_stall(stall, _began_ns(pause) // 1000))
        if (held := count_stalls(Totals(), [stall]).held_loop).waits:
            # The first engine's series exists from the start, so Prometheus sees this increase.
            self._counters.add("freezes_total", ("stalls",), held.freezes, (None, None, 0))
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._saved_this_minute = minute, 0
        rows = Rows.since(pause.time_unix_us)
        if self._saved_this_minute >= SAVED_A_MINUTE:
            self._folder.lose(layout.STALLS, rows)
            return
        self._saved_this_minute += 1
        self._folder.append(layout.STALLS, stall.model_dump_json().encode() + b"\n", rows)

    def _was_serving(self, pause: Pause) -> bool:
        """vLLM collects its whole heap on purpose as it starts, and nobody waits for that."""
        stamps_ns = (member.stamp_ns(Stamp.BEGAN_SERVING) for member in self._peers.members())
        # The margin is for the first forward, which begins just before it is stamped.
        return any(0 < stamp_ns < _began_ns(pause) + 10_000_000 for stamp_ns in stamps_ns)


def _began_ns(pause: Pause) -> int:
    return time.perf_counter_ns() - time.time_ns() + pause.time_unix_us * 1000
