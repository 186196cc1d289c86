"""Room that a launch sets aside at its start, so that a full disk cannot lose its crash."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vllm_probe.formats import layout
from vllm_probe.formats.files import draft_of

# Several processes report one failure, and a hang or a NaN may come before it.
_FILES = 4
_MOST_FILE_BYTES = 256_000
_SHARE_OF_CAP = 1 / 16


def reserve_room(max_bytes: int, folder: Path) -> None:
    """Make the reserve's files that are missing, as far as there is room."""
    size = min(_MOST_FILE_BYTES, int(max_bytes * _SHARE_OF_CAP / _FILES))
    for path in (layout.reserve_file(folder, number) for number in range(_FILES)):
        if not path.exists():
            draft = draft_of(path)
            with suppress(OSError):
                with open(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
                ) as file:
                    os.posix_fallocate(file.fileno(), 0, size)
                draft.replace(path)
            draft.unlink(missing_ok=True)


def release_room(folder: Path) -> None:
    for path in folder.glob(layout.RESERVES):
        with suppress(OSError):
            path.unlink()


def write_into_reserve(path: Path, content_within: Callable[[int], bytes]) -> Path | None:
    """Turn a file of the reserve into `path`, or return None. `content_within` gets its size.

    The file is overwritten and not deleted, since whatever filled the disk would take its room.
    """
    draft = draft_of(path)
    for reserved in sorted(path.parent.glob(layout.RESERVES)):
        with suppress(OSError):
            # Of two processes that try this at once, only one succeeds.
            reserved.rename(draft)
            with open(os.open(draft, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
                file.write(content_within(os.fstat(file.fileno()).st_size))
                file.truncate()
            return draft.replace(path)
    return None
