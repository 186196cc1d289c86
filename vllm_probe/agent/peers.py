"""The processes of one launch on this host, which find each other in a folder in /dev/shm.

Each has an inbox and a segment there, named by when it joined and its pid.
"""

import os
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter_ns, sleep

import psutil

from vllm_probe.agent import inbox
from vllm_probe.agent.inbox import Inbox
from vllm_probe.agent.metrics.exposition import Reading
from vllm_probe.agent.segment import Level, Segment, Stamp
from vllm_probe.formats.names import PHASES
from vllm_probe.formats.reading import parse_saved
from vllm_probe.formats.state import InFlight, State
from vllm_probe.stalls.suspension import SUSPENDED_STATUSES
from vllm_probe.timing.ring import Unfinished

SHM = Path("/dev/shm")
# Not `vllm-probe-`: the first release opens every name like that, and would block on a pipe.
_PREFIX = "vllm-probe."
_INBOX = re.compile(r"(\d+)-(\d+)\.inbox")
# The exporter reads a finished row well within this time of the host leaving it.
_ON_DEVICE_AFTER_NS = 1_000_000_000
# What follows a failure within this time, such as vLLM's 300 s RPC timeout, is put down to it.
_AFTERMATH_NS = 900 * 10**9
_SAVE_NS = 900_000_000


@dataclass(frozen=True, eq=False)
class Member:
    pid: int
    joined_ns: int
    segment: Segment
    inbox_path: Path

    @property
    def alive(self) -> bool:
        return inbox.owner_is_alive(self.inbox_path)

    @property
    def busy(self) -> bool:
        return self.segment.ring.busy or bool(self.segment.levels[Level.ENGINE_BUSY])

    @property
    def suspended(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in SUSPENDED_STATUSES
        except psutil.Error:
            return False

    @property
    def no_step_s(self) -> float | None:
        """For an engine with requests running, the time since a step ended or since work began."""
        since_us = self.segment.levels[Level.STEP_AWAITED_US]
        return perf_counter_ns() / 1e9 - since_us / 1e6 if since_us else None

    def stamp_ns(self, stamp: Stamp) -> int:
        return self.segment.stamps_ns[stamp]

    def in_flight(self) -> Unfinished | None:
        """The forward that the host is in, or else one that the device is taking long over."""
        found = self.segment.ring.unfinished()
        if not found:
            return None
        late = perf_counter_ns() - found[-1].row.left_ns > _ON_DEVICE_AFTER_NS
        return found[-1] if found[-1].waiting_on == "host" or late else None

    def state(self) -> State | None:
        """Its latest state, with what is in flight now."""
        published = self.segment.latest_state()
        if published is None:
            return None
        state, forward = parse_saved(State, published), self.in_flight()
        state.in_flight = describe_in_flight(forward) if forward else None
        return state

    def reading(self) -> Reading | None:
        """What a scrape needs. It leaves the state as JSON, which is far quicker."""
        published = self.segment.latest_state()
        if published is None:
            return None
        forward = self.in_flight()
        idle_s = 0.0 if self.stamp_ns(Stamp.BECAME_WORKER) else None
        in_flight_s = forward.age_s if forward else idle_s
        return Reading(published, self.alive, in_flight_s, self.no_step_s or 0.0)


def describe_in_flight(forward: Unfinished) -> InFlight:
    row, phase = forward.row, PHASES[forward.row.phase]
    described = InFlight(
        step=row.step,
        time_unix_us=row.time_unix_ns // 1000,
        phase=phase,
        seconds=round(forward.age_s, 3),
        waiting_on=forward.waiting_on,
    )
    if phase != "unknown":
        described.requests, described.context_len = row.requests, row.context_len
        described.prefill_tokens, described.decode_tokens = row.prefill_tokens, row.decode_tokens
    return described


class LaunchMemory:
    """Reads a launch's folder in /dev/shm."""

    def __init__(self, launch: str) -> None:
        self.folder = SHM / f"{_PREFIX}{launch}"
        # Whether the last listing had a process that found no room for its segment.
        self.some_have_no_segment = False
        self._members: dict[str, Member] = {}

    def members(self) -> list[Member]:
        """Every process that has a segment, living or dead, oldest first."""
        members, incomplete = dict(self._members), False
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if name not in members and (match := _INBOX.fullmatch(name)):
                    path = self.folder / name
                    try:
                        segment = Segment.open(path.with_suffix(".memory"))
                        members[name] = Member(int(match[2]), int(match[1]), segment, path)
                    except (OSError, ValueError):
                        incomplete = True
        # Replaced whole, because a scrape calls this on another thread.
        self._members, self.some_have_no_segment = members, incomplete
        return sorted(members.values(), key=lambda member: member.joined_ns)

    def readings(self) -> dict[int, Reading]:
        return {member.pid: reading for member in self.members() if (reading := member.reading())}


def shared_readings(launch: str) -> dict[int, Reading]:
    """The latest state of each process of a launch on this host, by pid."""
    return LaunchMemory(launch).readings()


def tell_to_look_for_capture(folder: Path) -> None:
    """Wake a launch's processes on this host. It does nothing for another user or container."""
    for member in LaunchMemory(folder.resolve().name).members():
        inbox.send_to(member.inbox_path, inbox.LOOK_FOR_CAPTURE)


class Peers(LaunchMemory):
    """A launch's processes as one of them sees them. Making it joins this process to them.

    With no room in /dev/shm, `shared` is False and this process sees only itself.
    """

    def __init__(self, launch: str) -> None:
        super().__init__(launch)
        joined_ns, pid = perf_counter_ns(), os.getpid()
        path = self.folder / f"{joined_ns}-{pid}.inbox"
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            segment, self.shared = Segment.create(path.with_suffix(".memory")), True
        except OSError:
            segment, self.shared = Segment.private(), False
        self.inbox = Inbox(path)
        self.shared &= self.inbox.shared
        # Every process writes to this one, and only the node's monitor reads it.
        self.monitor_inbox = Inbox(self.folder / ("monitor" if self.shared else f"monitor-{pid}"))
        self.own = self._members[path.name] = Member(pid, joined_ns, segment, path)
        self._said: set[str] = set()

    def members(self) -> list[Member]:
        return super().members() if self.shared else [self.own]

    def close(self) -> None:
        self.inbox.close()
        self.monitor_inbox.close()

    def send(self, member: Member, message: bytes) -> None:
        if member is self.own:
            self.inbox.send(message)
        else:
            inbox.send_to(member.inbox_path, message)

    def is_first_to_say(self, text: str) -> bool:
        """True for one of the launch's processes on this host, and only once."""
        name = f"said-{zlib.crc32(text.encode(errors='replace')):08x}"
        if name in self._said:
            return False
        self._said.add(name)
        # With no room in /dev/shm, each process says it.
        with suppress(OSError):
            try:
                (self.folder / name).touch(exist_ok=False)
            except FileExistsError:
                return False
        return True

    def workers_of(self, dp_rank: int) -> list[Member]:
        """The workers on this host of an engine that runs in this process, oldest first."""
        if self.own.stamp_ns(Stamp.BECAME_WORKER):
            return [self.own]
        return [
            member
            for member in self.members()
            if member.joined_ns > self.own.joined_ns
            and (state := member.state())
            and (state.process.role, state.process.dp_rank) == ("worker", dp_rank)
        ]

    def wait_until_saved(self, members: list[Member]) -> None:
        """Ask processes to save what they hold, and wait for that, for under a second.

        vLLM stops in several stages, each of which gets here. If a process has not answered an
        earlier stage, the time already spent on it counts.
        """
        now_ns, asked_ns = perf_counter_ns(), self.latest_ns(Stamp.ASKED_TO_SAVE)

        def unsaved(since_ns: int) -> bool:
            return any(
                m.stamp_ns(Stamp.SAVED) < since_ns and m.joined_ns < since_ns and m.alive
                for m in members
            )

        if not unsaved(asked_ns):
            asked_ns = now_ns
            self.own.segment.stamp(Stamp.ASKED_TO_SAVE)
        for member in members:
            self.send(member, inbox.SAVE_NOW)
        while unsaved(now_ns) and perf_counter_ns() < asked_ns + _SAVE_NS:
            sleep(0.005)

    def latest_ns(self, stamp: Stamp) -> int:
        return max(member.stamp_ns(stamp) for member in self.members())

    def not_stopped(self) -> list[Member]:
        """A script may stop one engine and start another, so a stop covers only what it found."""
        stop_ns = self.latest_ns(Stamp.BEGAN_STOP)
        return [member for member in self.members() if member.joined_ns > stop_ns]

    def stopping(self) -> bool:
        return not self.not_stopped()

    def dead(self) -> list[Member]:
        """Those that have died with no stop to explain it."""
        return [member for member in self.not_stopped() if not member.alive]

    def failure_reported(self) -> bool:
        reported_ns = self.latest_ns(Stamp.REPORTED_FAILURE)
        return reported_ns > 0 and perf_counter_ns() - reported_ns < _AFTERMATH_NS


def remove_dead_launches() -> None:
    """A launch with one process left keeps all its segments: that one may yet report a death."""
    for folder in SHM.glob(f"{_PREFIX}*"):
        inboxes = list(folder.glob("*.inbox"))
        if inboxes and not any(map(inbox.owner_is_alive, inboxes)):
            shutil.rmtree(folder, ignore_errors=True)
