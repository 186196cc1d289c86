"""Whether a launch was stuck or suspended when its heartbeat was last written."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_probe.analysis.read.selection import LAST_US
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import Heartbeat, Waiting, is_locked, is_overdue
from vllm_probe.formats.reading import UnreadableError, read_matching, read_saved
from vllm_probe.formats.state import State
from vllm_probe.stalls.suspension import SUSPENDED_STATUSES

# With no step for this long, and requests running, an engine is stuck.
STUCK_S = 10.0


@dataclass(frozen=True)
class Stuck:
    time_unix_us: int
    # The longest time without a finished step, and the age of the oldest unfinished forward.
    no_step_s: float = 0
    in_flight_s: float = 0
    suspended: Waiting | None = None

    def describe(self) -> str:
        sentences = []
        if self.no_step_s:
            sentences.append(
                f"No step has finished for {self.no_step_s:,.0f} s, although requests are running."
            )
        elif self.in_flight_s:
            sentences.append(f"A forward began {self.in_flight_s:,.0f} s ago and has not finished.")
        if self.suspended:
            process = self.suspended.process
            rank = "" if process.tp_rank is None else f" of rank {process.tp_rank}"
            role = process.role.replace("api_server", "API server")
            sentences.append(
                f"The {role}{rank} (pid {process.pid} on {process.host}) is suspended."
            )
        return " ".join(sentences)


def find_stuck(folders: list[Path]) -> Stuck | None:
    """None if its steps were finishing, or if it has since been stopped or found dead."""
    folders = [folder for folder in folders if not (folder / layout.STOPPING).exists()]
    if monitor := next(filter(None, map(_suspended_monitor, folders)), None):
        return Stuck(time.time_ns() // 1000, suspended=monitor)
    beats = [
        beat
        for beat in read_matching(Heartbeat, folders, layout.HEARTBEAT).values()
        if beat.waiting and not beat.ended and 0 <= beat.time_unix_us < LAST_US
    ]
    if not (waiting := [each for beat in beats for each in beat.waiting]):
        return None
    found = Stuck(
        max(beat.time_unix_us for beat in beats),
        max(each.no_step_seconds or 0 for each in waiting),
        max((each.in_flight and each.in_flight.seconds) or 0 for each in waiting),
        next((each for each in waiting if each.suspended), None),
    )
    return found if found.suspended or max(found.no_step_s, found.in_flight_s) >= STUCK_S else None


def _suspended_monitor(folder: Path) -> Waiting | None:
    """The process that writes the heartbeat cannot say this of itself, so only its host can."""
    if not is_locked(folder):
        return None
    with suppress(psutil.Error, OSError, UnreadableError):
        beat = read_saved(Heartbeat, folder / layout.HEARTBEAT)
        process = read_saved(State, layout.state_file(folder, beat.host, beat.pid)).process
        # `docker pause` changes no status, and in another container that pid is another process's.
        if is_overdue(folder, beat) or (
            beat.host == socket.gethostname()
            and psutil.Process(beat.pid).status() in SUSPENDED_STATUSES
        ):
            return Waiting(process=process, suspended=True)
    return None
