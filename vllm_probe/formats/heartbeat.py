"""Whether a launch is running, was stopped, or has ended without a stop.

A heartbeat that stops changing proves nothing: the folder may be a copy, the disk may be full, or
the clock may have been set. So the heartbeat's writer also holds a lock on the folder, which the
kernel frees when the process ends. A free lock is evidence only on the folder that was locked,
and only until the machine restarts.
"""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns, sleep, time, time_ns
from typing import Literal

from vllm_probe.formats import layout
from vllm_probe.formats.base import Process, Saved
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.launch import Stopping
from vllm_probe.formats.reading import read_or_none
from vllm_probe.formats.state import InFlight

HEARTBEAT_S = 10
# When the monitor dies, a peer takes the lock within this time.
_TAKEOVER_S = 2
# Where the lock cannot tell, a launch counts as running for this long after its last write.
QUIET_S = 3 * HEARTBEAT_S
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_FS_IOC_GETVERSION = 0x80087601

Liveness = Literal["running", "ended", "unknown"]


class Waiting(Saved):
    """A worker or engine that is suspended, or whose work has not moved on for a while."""

    process: Process
    # By SIGSTOP or a debugger.
    suspended: bool = False
    # A worker's unfinished forward.
    in_flight: InFlight | None = None
    # For an engine with requests running: the time since a step last ended, or since work began.
    no_step_seconds: float | None = None


class Heartbeat(Saved):
    format_version: Literal[1] = 1
    run: str
    host: str
    pid: int
    time_unix_us: int
    # The same moment on the host's monotonic clock. Release 0.1 did not save it.
    monotonic_us: int | None = None
    # The kernel's boot id, and the locked folder's device, inode and inode generation.
    # None if the writer could not take the lock.
    lock_id: str | None = None
    # A later launch found that every process had gone. Copies made after that show it too.
    ended: bool = False
    # While there are any, the heartbeat is written every few seconds.
    waiting: list[Waiting] = []  # noqa: RUF012


class HeartbeatWriter:
    """Holds the lock on a launch folder, and writes its heartbeat."""

    def __init__(self) -> None:
        self._fd: int | None = None

    def beat(self, folder: Path, run: str, host: str, waiting: Sequence[Waiting] = ()) -> None:
        """Write the heartbeat, and make the folder again if it has gone. May raise OSError."""
        lock_id = self._lock(folder)
        path, now_us = folder / layout.HEARTBEAT, time_ns() // 1000
        heartbeat = Heartbeat(
            run=run,
            host=host,
            pid=os.getpid(),
            time_unix_us=now_us,
            monotonic_us=monotonic_ns() // 1000,
            lock_id=lock_id,
            waiting=list(waiting),
        )
        # This works on a full disk too, and keeps other nodes from pruning the folder.
        with suppress(OSError):
            os.utime(path)
        write_whole(path, heartbeat.model_dump_json().encode())

    def close(self) -> None:
        """Give up this process's share of the lock. In a forked child, the parent keeps its own."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _lock(self, folder: Path) -> str | None:
        folder.mkdir(parents=True, exist_ok=True)
        fd = self._fd
        if fd is not None and not os.path.samestat(os.fstat(fd), folder.stat()):
            # The old folder was deleted or moved. A moved one must not be read as killed.
            with suppress(OSError):
                os.unlink(layout.HEARTBEAT, dir_fd=fd)
            self.close()
            fd = None
        if fd is None:
            fd = self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return _lock_id(fd)
        except OSError:
            return None


def mark_stopping(folder: Path, stopping: Stopping) -> None:
    """Save that an orderly stop has begun, even on a full disk. May raise OSError."""
    path, data = folder / layout.STOPPING, stopping.model_dump_json().encode()
    try:
        write_whole(path, data)
    except OSError:
        # Reuse the heartbeat's inode and block. Without them, even an empty file marks a stop.
        with suppress(FileNotFoundError):
            (folder / layout.HEARTBEAT).replace(path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            file.write(data.ljust(os.fstat(file.fileno()).st_size))


def is_running(folder: Path) -> bool:
    """Whether the launch may still be running. It does not wait, and in doubt it says True."""
    found = _test_lock(folder)
    if found == "unknown":
        return _seconds_since_last_write(folder) < QUIET_S
    return found == "running" or _may_be_in_takeover(folder)


def is_locked(folder: Path) -> bool:
    """Whether the lock proves that a process of the launch is alive."""
    return _test_lock(folder) == "running"


def is_overdue(folder: Path, beat: Heartbeat) -> bool:
    """Whether a heartbeat of this host has missed several beats. May raise OSError.

    Both clocks must agree: the wall clock can be set, and a full disk changes only the file's time.
    """
    if beat.monotonic_us is None or not (beat.lock_id or "").startswith(
        _BOOT_ID.read_text().strip()
    ):
        return False
    since_s = (monotonic_ns() // 1000 - beat.monotonic_us) / 1e6
    return min(since_s, _seconds_since_last_write(folder)) > QUIET_S


def has_ended(folder: Path) -> bool:
    """Whether the lock proves that all of its processes have gone. It does not wait."""
    return _test_lock(folder) == "ended" and not _may_be_in_takeover(folder)


def liveness(folder: Path) -> Liveness:
    """What the lock proves. Just after a launch has ended, this waits for a possible takeover."""
    found = _test_lock(folder)
    if found == "ended" and _may_be_in_takeover(folder):
        sleep(_TAKEOVER_S)
        return _test_lock(folder)
    return found


def mark_ended(folder: Path) -> None:
    """Save that `liveness` said `ended`, if the folder can be written."""
    path = folder / layout.HEARTBEAT
    with suppress(OSError):
        heartbeat, before = read_heartbeat(folder), path.stat()
        if heartbeat and not heartbeat.ended:
            heartbeat.ended = True
            write_whole(path, heartbeat.model_dump_json().encode())
            # Pruning takes the newest file's time for the time of the failure.
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_heartbeat(folder: Path) -> Heartbeat | None:
    return read_or_none(Heartbeat, folder / layout.HEARTBEAT)


def _lock_id(fd: int) -> str:
    stat, generation = os.fstat(fd), bytes(8)
    # A copy can get the inode number of a deleted original, but not its generation.
    with suppress(OSError):
        generation = fcntl.ioctl(fd, _FS_IOC_GETVERSION, generation)
    return f"{_BOOT_ID.read_text().strip()}:{stat.st_dev}:{stat.st_ino}:{generation.hex()}"


def _test_lock(folder: Path) -> Liveness:
    heartbeat = read_heartbeat(folder)
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing would not free the lock if this process had forked in the meantime.
            fcntl.flock(fd, fcntl.LOCK_UN)
            same_lock = heartbeat is not None and heartbeat.lock_id == _lock_id(fd)
        finally:
            os.close(fd)
    except BlockingIOError:
        return "running"
    except OSError:
        same_lock = False
    return "ended" if same_lock or (heartbeat and heartbeat.ended) else "unknown"


def _may_be_in_takeover(folder: Path) -> bool:
    heartbeat = read_heartbeat(folder)
    if (heartbeat and heartbeat.ended) or (folder / layout.STOPPING).exists():
        return False
    return _seconds_since_last_write(folder) < HEARTBEAT_S + _TAKEOVER_S


def _seconds_since_last_write(folder: Path) -> float:
    """The heartbeat's age. Older releases wrote none, so then the newest file's."""
    with suppress(OSError):
        return time() - (folder / layout.HEARTBEAT).stat().st_mtime
    try:
        return time() - max((p.lstat().st_mtime for p in folder.iterdir()), default=0)
    except OSError:
        # A file that has gone since the listing shows that somebody is writing.
        return 0 if os.path.isdir(folder) else float("inf")
