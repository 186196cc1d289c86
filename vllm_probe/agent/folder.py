"""The launch folder, which only its writer's thread touches."""

import ctypes
import errno
import faulthandler
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_probe.agent.features import Feature
from vllm_probe.agent.jobs import Job, Threads
from vllm_probe.agent.losses import LossLog
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.series import Rows, SeriesFile
from vllm_probe.agent.volume import volume_of
from vllm_probe.agent.writer import PATIENCE_S, Writer
from vllm_probe.crash.reserve import reserve_room
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.loss import LossReason

Result = TypeVar("Result")

_MOST_FILE_BYTES = 8_000_000
# About an hour of a busy rank's rollups. Only a full file is merged into longer periods.
_MOST_ROLLUP_FILE_BYTES = 1_000_000
# So many files fit under the cap that the open ones, which cannot be pruned, are a small part.
_FILES_UNDER_CAP = 128
# While the volume is low on space, pruning is asked for this often.
_PRUNE_EVERY_S = 3.0
_FATAL_STACK_BYTES = 32_768
_FALLOC_FL_KEEP_SIZE = 1


def full_file_bytes(series: str, max_bytes: int) -> int:
    most_bytes = _MOST_ROLLUP_FILE_BYTES if series == layout.ROLLUPS else _MOST_FILE_BYTES
    return min(most_bytes, max_bytes // _FILES_UNDER_CAP)


class UnwritableError(OSError):
    """The chosen directory cannot be written. The message is a whole warning."""


class LaunchFolder:
    """Each job is given the folder's path, and runs on the writer's thread.

    `grew` is called there when a file has filled or the volume is low on space, so that the
    directory can be pruned. `make_room` prunes it at once, before there is a monitor to ask.
    """

    def __init__(
        self,
        wanted: Path,
        max_bytes: int,
        process: Process,
        files: Feature,
        counters: Counters,
        threads: Threads,
        grew: Callable[[], None],
        make_room: Callable[[Path], None],
    ) -> None:
        # The first job changes these, if the directory cannot be written or its volume is small.
        self.path = wanted
        self.max_bytes = max_bytes
        self.grew = grew
        self._process = process
        self._files = files
        self._counters = counters
        # Permanent, as the last records and the stop's mark come when no thread may start.
        self._writer = Writer("files", files, threads, permanent=True)
        self._series: dict[str, SeriesFile] = {}
        self._losses = LossLog(counters)
        self._dumps_fatal_signals = False
        self._next_prune_s = 0.0
        self.call(files, partial(self._make, make_room))
        self.put(files, self._save_losses)

    def start_fatal_dumps(self) -> None:
        """Have a fatal signal's stacks written to the folder."""
        # Whoever enabled it first expects to find its output where they sent it.
        if not faulthandler.is_enabled():
            fd = self.call(self._files, self._open_fatal_stack_file).result
            if fd is not None:
                # On the caller's thread, which then has a spare stack for a stack overflow.
                faulthandler.enable(fd, all_threads=True)
                self._dumps_fatal_signals = True

    def stop_fatal_dumps(self) -> None:
        """A forked child must, or its fault would be taken for its parent's."""
        if self._dumps_fatal_signals:
            faulthandler.disable()

    def close(self) -> None:
        for series in self._series.values():
            self._writer.put(self._files, series.close)
        self._writer.close()

    def put(self, feature: Feature, job: Callable[[Path], object]) -> None:
        if not self._writer.put(feature, lambda: job(self.path)):
            self._counters.drop("files")

    def call(
        self, feature: Feature, job: Callable[[Path], Result], patience_s: float = PATIENCE_S
    ) -> Job[Result]:
        """Like `put`, but wait for the job unless the directory has stopped answering."""
        return self._writer.call(feature, lambda: job(self.path), patience_s)

    def append(self, series: str, data: bytes, rows: Rows) -> None:
        """Add whole lines to this process's file of a series."""
        job = partial(self._append, series, data, rows)
        if not (self._files.on and self._writer.put(self._files, job)):
            self._note_loss(series, "disk_slow" if self._files.on else "disk_error", rows)

    def lose(self, series: str, rows: Rows) -> None:
        """Save that these rows were dropped before they got here."""
        if rows.number:
            self._note_loss(series, "overload", rows)
            self._writer.put(self._files, lambda: self._save_losses(self.path))

    def tend(self, folder: Path) -> None:
        """A job that the monitor repeats, so that an idle server too recovers from a full disk."""
        self._has_room(0)
        reserve_room(self.max_bytes, folder)
        self._save_losses(folder)

    def _has_room(self, size: int) -> bool:
        volume = volume_of(self.path)
        if volume.is_low and (now_s := time.monotonic()) >= self._next_prune_s:
            self._next_prune_s = now_s + _PRUNE_EVERY_S
            self.grew()
        return volume.has_room(size)

    def _note_loss(self, series: str, reason: LossReason, rows: Rows) -> None:
        self._losses.add(series, rows.number, reason, rows.first_us, rows.last_us)

    def _save_losses(self, folder: Path) -> None:
        if self._losses.unsaved:
            # The fault that lost the rows has been reported, and the next job tries again.
            with suppress(OSError):
                self._losses.save(layout.losses_file(folder, self._process.host, self._process.pid))

    def _append(self, name: str, data: bytes, rows: Rows) -> None:
        try:
            if not self._has_room(len(data)):
                raise UnwritableError(
                    f"The volume of {str(self.path.parent)!r} is nearly full, so records are "
                    "dropped until it has room. Room for a crash bundle is set aside."
                )
            series = self._series_file(name)
            series.write(data, rows)
        except OSError as error:
            full = isinstance(error, UnwritableError) or error.errno in (errno.ENOSPC, errno.EDQUOT)
            self._note_loss(name, "disk_full" if full else "disk_error", rows)
            raise
        finally:
            self._save_losses(self.path)
        if series.pack():
            self.grew()

    def _series_file(self, name: str) -> SeriesFile:
        if name not in self._series:
            process = self._process
            self._series[name] = SeriesFile(
                layout.process_file(self.path, name, process.host, process.pid, ".jsonl"),
                full_file_bytes(name, self.max_bytes),
                partial(self._note_loss, name, "deleted"),
            )
        return self._series[name]

    def _make(self, make_room: Callable[[Path], None], wanted: Path) -> None:
        if volume_of(wanted).is_low:
            make_room(wanted)
        self.path, warning = make_launch_folder(wanted.parent, wanted.name)
        volume = volume_of(self.path)
        self.max_bytes = int(min(self.max_bytes, volume.total_bytes - volume.margin_bytes))
        if warning:
            raise UnwritableError(warning)

    def _open_fatal_stack_file(self, folder: Path) -> int:
        path = layout.fatal_stack_file(folder, self._process.host, self._process.pid)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Room for the stacks on a full disk. Python's own fallocate would change the file's size.
        offset, size = ctypes.c_int64(0), ctypes.c_int64(_FATAL_STACK_BYTES)
        ctypes.CDLL(None).fallocate(fd, _FALLOC_FL_KEEP_SIZE, offset, size)
        return fd


def make_launch_folder(directory: Path, launch: str) -> tuple[Path, str | None]:
    """The folder, and a warning if it is not where it was wanted. Never raises."""
    wanted = directory / launch
    try:
        return _writable(wanted), None
    except OSError as error:
        problem = f"Cannot write to {str(directory)!r} ({error.strerror})"
    try:
        spare = Path(tempfile.gettempdir()) / f"vllm-probe-{os.getuid()}"
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        return _writable(spare / launch), (
            f"{problem}. Using {spare} instead, so records and crash bundles will be lost with "
            "the container or at a reboot. Set BI100_PROFILE_DIR to a volume."
        )
    except OSError:
        return wanted, (
            f"{problem}, nor to the temporary directory. Records and crash bundles will not be "
            "saved; the log and the metrics still work. Set BI100_PROFILE_DIR to a volume."
        )


def _writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return folder
