"""The CUDA allocator's history, saved for PyTorch's memory viewer."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from vllm_probe.crash.bundle import replace_file

logger = logging.getLogger(__name__)


class AllocatorHistory:
    """One user of the process's single recording. No method raises."""

    _lock = threading.Lock()
    _users: ClassVar[set["AllocatorHistory"]] = set()
    # False when the program had switched recording on itself: then it is not ours to end.
    _owned = False

    def __init__(self, max_entries: int = 100_000) -> None:
        self._max_entries = max_entries
        self._memory: Any = None

    def start(self) -> bool:
        """Whether history is being kept. Call it once the process has selected its device."""
        try:
            import torch

            memory = torch.cuda.memory
            if not (torch.cuda.is_available() and hasattr(memory, "_dump_snapshot")):
                return False
            with self._lock:
                if not self._users:
                    AllocatorHistory._owned = not _recording(torch)
                    if self._owned:
                        # C++ frames would be symbolised during the dump, which can take minutes.
                        memory._record_memory_history(
                            max_entries=self._max_entries, stacks="python"
                        )
                self._users.add(self)
        except Exception as error:
            logger.debug("No allocator history: %s", error)
            return False
        self._memory = memory
        return True

    def dump(self, path: Path) -> bool:
        if self._memory is None:
            return False
        draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Made first, so that it is private before anything is in it.
            replace_file(draft, b"")
            self._memory._dump_snapshot(str(draft))
            draft.replace(path)
        except Exception as error:
            logger.warning("Could not write the memory snapshot %s: %s", path, error)
            with suppress(OSError):
                draft.unlink()
            return False
        return True

    def stop(self) -> None:
        with self._lock, suppress(Exception):
            self._users.remove(self)
            if not self._users and self._owned:
                self._memory._record_memory_history(enabled=None)
        self._memory = None


def memory_snapshot_context(
    run_id: str, *, base_dir: str | os.PathLike[str] = "profiles", max_entries: int = 100_000
) -> AbstractContextManager[Path | None]:
    """Record allocator history, and on exit write `<base_dir>/<run_id>.snapshot.pickle`.

    Yields the path, or None without torch, CUDA or the API. In a distributed job every rank but
    the first writes `<run_id>.rank<N>.snapshot.pickle`.
    """
    if type(max_entries) is not int or not 1 <= max_entries <= 10_000_000:
        raise ValueError(f"max_entries must be an integer in 1..10,000,000, not {max_entries!r}")
    folder = _inside(Path.cwd().resolve(), base_dir, "base_dir")
    if _inside(folder, run_id, "run_id") == folder:
        raise ValueError(f"run_id must name a file, not {run_id!r}")
    return _snapshot(folder, run_id, AllocatorHistory(max_entries))


@contextmanager
def _snapshot(folder: Path, run_id: str, history: AllocatorHistory) -> Iterator[Path | None]:
    if not history.start():
        yield None
        return
    rank = _rank()
    path = folder / f"{run_id}{f'.rank{rank}' if rank else ''}.snapshot.pickle"
    try:
        yield path
    finally:
        history.dump(path)
        history.stop()


def _inside(parent: Path, given: object, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not text.strip() or os.path.isabs(text):
        raise ValueError(f"{what} must be a relative path that is not empty, not {given!r}")
    path = (parent / text).resolve()
    if not path.is_relative_to(parent):
        raise ValueError(f"{what} must stay inside {parent}, but {given!r} leads to {path}")
    return path


def _recording(torch: Any) -> bool:
    try:
        return torch._C._cuda_isHistoryEnabled() is True
    except Exception:
        return False


def _rank() -> int:
    with suppress(Exception):
        distributed = sys.modules["torch"].distributed
        if distributed.is_initialized():
            return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
