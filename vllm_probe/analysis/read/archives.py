"""Unpacks a tar or zip archive into a temporary folder, which lasts until the command ends."""

import atexit
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from typing import IO, NamedTuple

from vllm_probe.analysis.read.archive_names import ARCHIVES
from vllm_probe.analysis.read.blocks import archive_kind, first_bytes
from vllm_probe.analysis.read.errors import STDIN, InputError

MAX_BYTES = 4 * 1024**3
MAX_FILES = 100_000
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)
# A file's name in the archive, its stated size, its time if known, and its content.
_Member = tuple[str, int, float | None, IO[bytes]]


class Unpacked(NamedTuple):
    folder: Path
    notes: list[str]


def unpack(path: Path) -> Unpacked | None:
    """None if the path is no archive. Each is unpacked once, however often it is asked for."""
    if str(path) == STDIN or not path.is_file():
        return None
    status = path.stat()
    return _unpack(path, status.st_ino, status.st_size, status.st_mtime_ns)


@cache
def _unpack(path: Path, *identity: int) -> Unpacked | None:
    kind = archive_kind(first_bytes(path))
    if kind is None:
        return None
    unpacked = Unpacked(Path(mkdtemp(prefix="vllm-probe-")), [])
    atexit.register(shutil.rmtree, unpacked.folder, ignore_errors=True)
    try:
        _extract(_in_zip(path) if kind == "zip" else _in_tar(path), path, unpacked.folder)
    except _DAMAGED as error:
        if not any(unpacked.folder.iterdir()):
            raise InputError(
                f"The {kind} archive {path} is cut short or damaged: {error}."
            ) from None
        unpacked.notes.append(f"{path} is cut short or damaged, and was read up to that point.")
    # zipfile raises RuntimeError for a password, or for a method that it lacks.
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot unpack {path}: {error}.") from None
    ARCHIVES[str(unpacked.folder)] = str(path)
    return unpacked


def _extract(members: Iterator[_Member], archive: Path, folder: Path) -> None:
    """Only plain files are made, only inside the folder, and none over its stated size."""
    total = 0
    for count, (name, size, time_s, content) in enumerate(members, 1):
        total += size
        if total > MAX_BYTES or count > MAX_FILES:
            raise InputError(
                f"{archive} holds over {MAX_BYTES // 1024**3} GiB or {MAX_FILES:,} files. "
                "Unpack it yourself, and give the folder."
            )
        parts = [p for p in PurePosixPath(name.replace("\\", "/")).parts if p.strip("/.")]
        # macOS adds a hidden file of attributes beside each file.
        if not parts or "__MACOSX" in parts or parts[-1].startswith(("._", ".DS_Store")):
            continue
        target = folder.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)
        if time_s is not None and 0 <= time_s < 2**33:
            os.utime(target, (time_s, time_s))


def _in_tar(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isreg() and (content := archive.extractfile(member)):
                yield member.name, member.size, member.mtime, content


def _in_zip(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                # Its time has no zone.
                yield member.filename, member.file_size, None, archive.open(member)
