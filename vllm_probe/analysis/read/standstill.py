"""Whether a launch was standing still when its heartbeat was last written."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import Heartbeat, Waiting, is_locked, is_overdue
from vllm_probe.formats.reading import UnreadableError, read_matching, read_saved
from vllm_probe.formats.state import State
from vllm_probe.stalls.suspension import SUSPENDED_STATUSES

# With no step for this long, and requests running, an engine is stuck.
STUCK_S = 10.0


@dataclass(frozen=True)
class Standstill:
    time_unix_us: int
    waiting: list[Waiting]

    @property
    def suspended(self) -> Waiting | None:
        return next((each for each in self.waiting if each.suspended), None)

    @property
    def no_step_s(self) -> float:
        return max(each.no_step_seconds or 0 for each in self.waiting)

    @property
    def in_flight_s(self) -> float:
        return max((each.in_flight and each.in_flight.seconds) or 0 for each in self.waiting)

    def describe(self) -> str:
        sentences = []
        if self.no_step_s:
            sentences.append(
                f"The last step ended {self.no_step_s:,.0f} s ago, and one is in flight."
            )
        elif self.in_flight_s:
            sentences.append(f"A forward has been in flight for {self.in_flight_s:,.0f} s.")
        if self.suspended:
            process = self.suspended.process
            rank = "" if process.tp_rank is None else f" of rank {process.tp_rank}"
            role = process.role.replace("api_server", "API server")
            sentences.append(
                f"The {role}{rank} (pid {process.pid} on {process.host}) is suspended."
            )
        return " ".join(sentences)


def _suspended_monitor(folder: Path) -> Standstill | None:
    """The process that writes the heartbeat cannot say this of itself, so only its host can."""
    if (folder / layout.STOPPING).exists() or not is_locked(folder):
        return None
    with suppress(psutil.Error, OSError, UnreadableError):
        beat = read_saved(Heartbeat, folder / layout.HEARTBEAT)
        process = read_saved(State, layout.state_file(folder, beat.host, beat.pid)).process
        # `docker pause` changes no status, and in another container that pid is another process's.
        if is_overdue(folder, beat) or (
            beat.host == socket.gethostname()
            and psutil.Process(beat.pid).status() in SUSPENDED_STATUSES
        ):
            return Standstill(time.time_ns() // 1000, [Waiting(process=process, suspended=True)])
    return None


def find_standstill(folders: list[Path]) -> Standstill | None:
    """None if its steps were moving on, or if it has since been stopped or found dead."""
    if stopped := next(filter(None, map(_suspended_monitor, folders)), None):
        return stopped
    beats = [
        beat
        for folder in folders
        if not (folder / layout.STOPPING).exists()
        for beat in read_matching(Heartbeat, folder, layout.HEARTBEAT).values()
        if beat.waiting and not beat.ended and 0 <= beat.time_unix_us < 10**17
    ]
    if not beats:
        return None
    found = Standstill(
        max(beat.time_unix_us for beat in beats), [each for beat in beats for each in beat.waiting]
    )
    return found if found.suspended or max(found.no_step_s, found.in_flight_s) >= STUCK_S else None
