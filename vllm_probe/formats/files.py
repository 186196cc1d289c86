"""The one atomic write. It needs only the standard library, as `vllm_probe.crash` does."""

import os
import threading
from contextlib import suppress
from pathlib import Path

DRAFT_SUFFIX = ".tmp"


def draft_of(path: Path) -> Path:
    """The name under which this thread writes a file until it is whole."""
    return path.with_name(f"{path.name}.{os.getpid()}-{threading.get_native_id()}{DRAFT_SUFFIX}")


def write_whole(path: Path, data: bytes, *, private: bool = False) -> Path:
    """Write a file so that readers see the old content or the new, never a part.

    A private file has mode 0600 from its first byte.
    """
    draft = draft_of(path)
    mode = 0o600 if private else 0o666
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Removed first and made exclusively, so that a link planted at this name is not followed.
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        return draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
