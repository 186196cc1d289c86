"""One process's JSONL file of one series, gzipped as it fills unless it holds rollups."""

import contextlib
import errno
import gzip
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vllm_probe.formats import layout
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.request_index import RequestIndex


class Rows(NamedTuple):
    """How many rows some lines hold, and the wall-clock period that they are about."""

    number: int
    first_us: int
    last_us: int

    @classmethod
    def since(cls, first_us: int, number: int = 1) -> "Rows":
        return cls(number, first_us, max(first_us, time.time_ns() // 1000))


class SeriesFile:
    """For the writer's thread only. `deleted` is told of the rows in a file that was deleted."""

    def __init__(self, path: Path, full_bytes: int, deleted: Callable[[Rows], None]) -> None:
        self.path = path
        self._full_bytes = full_bytes
        self._deleted = deleted
        self._fd: int | None = None
        self._held: Rows | None = None
        self._bytes = 0
        self._packed = 0
        self._index: RequestIndex | None = None

    def write(self, data: bytes, rows: Rows) -> None:
        """Append whole lines in one write. May raise OSError, and then none of them is saved."""
        try:
            fd = self._open()
            if os.write(fd, data) < len(data):
                # A torn line in mid-file would spoil the next one too.
                os.ftruncate(fd, self._bytes)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self._close_if_broken()
            raise
        held = self._held or rows._replace(number=0)
        self._held = Rows(held.number + rows.number, held.first_us, rows.last_us)
        self._bytes += len(data)
        if self._index is not None and not self._index.add(data):
            self._index = None

    def pack(self) -> bool:
        """Close and gzip the file if it is full. A kill at any point loses nothing."""
        if self._bytes < self._full_bytes:
            return False
        self._packed += 1
        index = self._index
        full = self.path.with_suffix(f".{self._packed:06d}.jsonl")
        try:
            self.path.rename(full)
        except FileNotFoundError:
            self._note_deleted()
            raise
        finally:
            self.close()
        if self.path.name.startswith(f"{layout.ROLLUPS}-"):
            return True
        # In one call, which lets go of the GIL once and does not ask for it again until the end.
        packed = gzip.compress(full.read_bytes(), compresslevel=1)
        write_whole(Path(f"{full}.gz"), index.put_into(packed) if index else packed)
        full.unlink()
        return True

    def close(self) -> None:
        fd, self._fd = self._fd, None
        self._held, self._bytes = None, 0
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _open(self) -> int:
        if self._fd is not None and os.fstat(self._fd).st_nlink == 0:
            # Somebody deleted it, and writes would succeed into nothing.
            self._note_deleted()
            self.close()
        if self._fd is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
            self._bytes = os.fstat(self._fd).st_size
            # An index must cover the whole file, so one that already has lines gets none.
            indexed = self.path.name.startswith(f"{layout.REQUESTS}-") and not self._bytes
            self._index = RequestIndex.for_file_of(self._full_bytes) if indexed else None
        return self._fd

    def _note_deleted(self) -> None:
        if self._held:
            self._deleted(self._held)

    def _close_if_broken(self) -> None:
        """A network disk's handle can go stale for good, where opening the file again works."""
        if self._fd is not None:
            try:
                os.fstat(self._fd)
            except OSError:
                self.close()
