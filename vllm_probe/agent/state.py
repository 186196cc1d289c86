"""Publishes a process's state when it changes: in shared memory at once, and soon in the folder."""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from vllm_probe import stacks
from vllm_probe.agent.features import Feature
from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.peers import Member, Peers, describe_in_flight
from vllm_probe.agent.segment import MAX_STATE_BYTES, Stamp
from vllm_probe.crash.environment import cgroup_oom_kills
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.reading import parse_saved
from vllm_probe.formats.state import BlindSpot, StartupNotes
from vllm_probe.redact.redactor import redact_secrets

FORWARDS_KEPT = 50
_PUBLISH_EVERY_S = 0.3
_SAVE_EVERY_S = 10.0
# With no shared memory, a scrape has only the file.
_SAVE_UNSHARED_EVERY_S = 1.0
_STACKS_KEPT_S = 10.0
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(eq=False)
class StatePublisher:
    """For the agent's thread only."""

    _identity: Identity
    _counters: Counters
    _peers: Peers
    _folder: LaunchFolder
    _threads: Threads
    _feature: Feature

    def __post_init__(self) -> None:
        self.blind_spots: list[BlindSpot] = []
        self.startup = StartupNotes()
        self._forwards: deque[bytes] = deque(maxlen=FORWARDS_KEPT)
        self._own = self._peers.own
        self._save_every_s = _SAVE_EVERY_S if self._peers.shared else _SAVE_UNSHARED_EVERY_S
        self._oom_kills = cgroup_oom_kills()
        self._stacks: str | None = None
        self._stacks_until_s = self._next_publish_s = self._next_save_s = 0.0
        self._unsaved = False

    def keep_forwards(self, lines: bytes) -> None:
        """Take records as they went to their file, so that none is encoded twice."""
        self._forwards.extend(lines.rsplit(b"\n", FORWARDS_KEPT + 1)[-FORWARDS_KEPT - 1 : -1])

    def run(self) -> float | None:
        """The agent's last task."""
        now_s = time.monotonic()
        if self._counters.changed and now_s >= self._next_publish_s:
            self.publish()
        if self._unsaved and now_s >= self._next_save_s:
            self._save()
        if self._counters.changed:
            return self._next_publish_s - now_s
        return self._next_save_s - now_s if self._unsaved else None

    def publish(self) -> None:
        now_s = time.monotonic()
        self._counters.set("overhead_seconds_total", ("background",), self._threads.cpu_s())
        forwards = list(map(msgspec.Raw, self._forwards))
        # The fields of a formats.state.State. Making one would keep the GIL ten times as long.
        state = {
            "format_version": 1,
            "run": self._identity.run,
            "time_unix_us": time.time_ns() // 1000,
            "process": vars(self._identity.process),
            "forwards": forwards,
            "metrics": self._counters.samples(),
            "stacks": self._stacks if now_s < self._stacks_until_s else None,
            "oom_kills_at_start": self._oom_kills,
            "blind_spots": list(map(vars, self.blind_spots)),
            "startup": vars(self.startup),
        }
        # Only per-layer records of a deep model are ever too large for all 50 to fit.
        while len(encoded := msgspec.json.encode(state)) > MAX_STATE_BYTES and forwards:
            del forwards[: len(forwards) // 4 + 1]
        self._own.segment.publish(encoded)
        self._next_publish_s, self._unsaved = now_s + _PUBLISH_EVERY_S, True

    def publish_and_save(self) -> None:
        self.publish()
        self._save()

    def publish_stacks(self, serving_thread: int | None) -> None:
        self._stacks = redact_secrets(stacks.all_threads(serving_thread))
        self._stacks_until_s = time.monotonic() + _STACKS_KEPT_S
        self.publish()
        self._own.segment.stamp(Stamp.SENT_STACKS)

    def _save(self) -> None:
        self._next_save_s, self._unsaved = time.monotonic() + self._save_every_s, False
        self._folder.put(self._feature, partial(save_states, [self._own]))


def save_states(members: list[Member], folder: Path) -> None:
    """Copy processes' states to their files. A peer does this for one that is dead or stuck."""
    for member in members:
        if published := member.segment.latest_state():
            state, forward = _decode_keys(published), member.in_flight()
            in_flight = describe_in_flight(forward).model_dump() if forward else None
            process = parse_saved(Process, bytes(state["process"]))
            path = layout.state_file(folder, process.host, process.pid)
            write_whole(path, msgspec.json.encode(state | {"in_flight": in_flight}))
