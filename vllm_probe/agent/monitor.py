"""The node's monitor: one process watches all for deaths and hangs, and looks after the folder.

It is the oldest living process of the launch on this host, normally the API server. The others
wait only for its death, at which the next oldest takes over.
"""

import math
import os
import time
from dataclasses import dataclass
from functools import partial

from vllm_probe.agent import inbox
from vllm_probe.agent.failures import Failures
from vllm_probe.agent.features import Features
from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.gpus import GpuSampler
from vllm_probe.agent.hangs import HangWatch
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.manifest import Manifest
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.retention import Retention, pruned_size
from vllm_probe.agent.thread import AgentThread
from vllm_probe.agent.waiting import WAITING_FROM_S, WaitingWatch, is_overdue
from vllm_probe.agent.writer import Writer
from vllm_probe.formats.heartbeat import HEARTBEAT_S, HeartbeatWriter, Waiting

# Time for a dead process's parent, which knows the exit code, to report it first.
_PARENT_FIRST_S = 2.0
# A rank reports its own hang this long after the limit, in case the monitor is stuck too.
_BACKUP_AFTER_S = 8.0
_SAMPLE_GPUS_EVERY_S = 1.0


@dataclass(eq=False)
class Monitor:
    """Every process has one, on the agent's thread. `leading` says whether it is the node's."""

    _identity: Identity
    _peers: Peers
    _folder: LaunchFolder
    _manifest: Manifest
    _failures: Failures
    _hangs: HangWatch
    _gpus: GpuSampler
    _thread: AgentThread
    _threads: Threads
    _features: Features
    _reports_deaths: bool

    def __post_init__(self) -> None:
        self.leading = False
        self._heartbeat = HeartbeatWriter()
        self._waiting_watch = WaitingWatch(self._peers, self._folder)
        self._waiting: list[Waiting] = []
        # Listing a large directory is slow, and must not hold up the records.
        self._pruner = Writer("prune", self._features.files, self._threads)
        self._retention = Retention(self._folder.path.parent, pruned_size(self._folder.max_bytes))
        self._prune_queued = False
        self._death_watches: list[int] = []
        self._members_changed = True
        self._next_look_s = self._next_beat_s = self._beat_s = self._next_gpus_s = 0.0
        self._next_deaths_s = math.inf

    def run(self) -> float | None:
        """A task of the agent's."""
        now_s = time.monotonic()
        if self._members_changed:
            self._follow_members(now_s)
        if not self.leading:
            self._watch_own_forward(now_s)
            return None
        if now_s >= self._next_deaths_s:
            self._next_deaths_s = math.inf
            self._features.crash.run(self._failures.report_unexplained_deaths)
        if now_s >= self._next_look_s:
            self._look(now_s)
        if now_s >= self._next_beat_s:
            self._beat(now_s)
        return min(self._next_deaths_s, self._next_look_s, self._next_beat_s) - now_s

    def save_heartbeat(self) -> None:
        """From any thread. It does nothing in a process that is not leading."""
        if self.leading:
            run, host = self._identity.run, self._identity.process.host
            beat = partial(self._heartbeat.beat, run=run, host=host, waiting=self._waiting)
            self._folder.put(self._features.files, beat)

    def close(self) -> None:
        """Close its descriptors. A forked child must, or it would keep the folder's lock."""
        self._heartbeat.close()
        while self._death_watches:
            os.close(self._death_watches.pop())

    def _follow_members(self, now_s: float) -> None:
        """Find who is alive, take over if that falls to this process, and wait for a death."""
        peers = self._peers
        while self._death_watches:
            self._thread.unwatch(self._death_watches[-1])
            os.close(self._death_watches.pop())
        living = []
        for member in peers.members():
            if member is peers.own or self._watch_for_death(member):
                living.append(member)
                if living[0] is not peers.own:
                    break
        self._members_changed = False
        if living[0] is not peers.own:
            return
        if not self.leading:
            self.leading = True
            self._thread.watch(peers.monitor_inbox.fd, self._features.monitor, self._read_messages)
            self._next_look_s = now_s
            self._prune()
        self._features.crash.run(self._failures.follow_exits)
        if peers.dead() and self._reports_deaths:
            self._next_deaths_s = min(self._next_deaths_s, now_s + _PARENT_FIRST_S)
        self._features.gpu.run(partial(self._gpus.follow, living))

    def _watch_for_death(self, member: Member) -> bool:
        """False if it has died already."""
        try:
            fd = inbox.open_death_watch(member.inbox_path)
        except FileNotFoundError:  # /dev/shm was emptied, which is no evidence of a death.
            return True
        if fd is not None:
            self._death_watches.append(fd)
            self._thread.watch(fd, self._features.monitor, self._note_change)
        return fd is not None

    def _note_change(self) -> None:
        self._members_changed = True

    def _read_messages(self) -> None:
        messages = self._peers.monitor_inbox.take()
        if inbox.MEMBERS_CHANGED in messages:
            self._members_changed = True
        if inbox.WORK_BEGAN in messages:
            self._next_look_s = min(self._next_look_s, time.monotonic() + self._hangs.look_every_s)
        if inbox.FOLDER_GREW in messages:
            self._prune()

    def _look(self, now_s: float) -> None:
        """Look at the rings, and go on doing so for as long as a rank or an engine is busy."""
        working = [member for member in self._peers.members() if member.busy and member.alive]
        self._next_look_s = now_s + self._hangs.look_every_s if working else math.inf
        if any(map(is_overdue, working)) != bool(self._waiting):
            self._next_beat_s = min(self._next_beat_s, self._beat_s + WAITING_FROM_S)
        busy = [member for member in working if member.segment.ring.busy]
        self._features.watchdog.run(partial(self._hangs.look, busy, self._hangs.limit_s))
        if busy and now_s >= self._next_gpus_s:
            self._next_gpus_s = now_s + 0.9 * _SAMPLE_GPUS_EVERY_S
            self._gpus.sample(save=True)

    def _watch_own_forward(self, now_s: float) -> None:
        """It needs no wake-ups of its own: while this rank is busy, the exporter's serve."""
        own, hangs = self._peers.own, self._hangs
        if own.segment.ring.busy and now_s >= self._next_look_s:
            self._next_look_s = now_s + hangs.look_every_s / 2
            self._features.watchdog.run(partial(hangs.look, [own], hangs.limit_s + _BACKUP_AFTER_S))

    def _beat(self, now_s: float) -> None:
        self._waiting = self._features.watchdog.run(self._waiting_watch.look) or []
        self._beat_s = now_s
        self._next_beat_s = now_s + (WAITING_FROM_S if self._waiting else HEARTBEAT_S)
        self.save_heartbeat()
        self._folder.put(self._features.manifest, self._manifest.ensure_saved)
        self._folder.put(self._features.files, self._folder.tend)
        # An idle GPU's readings keep the gauges true, and are not worth saving.
        self._gpus.sample(save=False)

    def _prune(self) -> None:
        def prune() -> None:
            self._prune_queued = False
            self._retention.prune(self._folder.path)

        if not self._prune_queued:
            # Set first, as the job may run before `put` returns.
            self._prune_queued = True
            if not self._pruner.put(self._features.pruning, prune):
                self._prune_queued = False
