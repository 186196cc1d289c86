"""A file's bytes, unpacked, as pieces or as blocks of whole lines, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_probe.analysis.read.errors import STDIN, InputError

MAX_LINE_BYTES = 16 * 1024 * 1024
_BLOCK_BYTES = 128 * 1024
# By a file's first bytes.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_UNREADABLE = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf": "7z",
    b"Rar!\x1a": "RAR",
    b"\x04\x22\x4d\x18": "lz4",
}


@dataclass
class Damage:
    """What was lost before, or while, a log was read."""

    overlong_lines: int = 0
    hidden_by_journal: int = 0
    repeated_by_ray: int = 0
    cut_archives: int = 0

    def notes(self) -> list[str]:
        counted = {
            "Lines over 16 MiB, skipped: {:,}.": self.overlong_lines,
            "Lines that journalctl hid as 'blob data' or null: {:,}. "
            "Save the log again with `journalctl --all`.": self.hidden_by_journal,
            "Lines that Ray marked '[repeated Nx across cluster]': {:,}. Each counts once, and "
            "the lines that Ray dropped are missing. Read the launch folder instead, or start Ray "
            "with RAY_DEDUP_LOGS=0.": self.repeated_by_ray,
            "Compressed files that are cut short or damaged, and were read up to there: {:,}.": (
                self.cut_archives
            ),
        }
        return [note.format(count) for note, count in counted.items() if count]


@contextmanager
def _opened(path: Path | str) -> Iterator[Any]:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == STDIN else open(path, "rb") as raw:
            yield raw if hasattr(raw, "peek") else io.BufferedReader(raw)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _unpacked(raw: Any, damage: Damage, advance: Callable[[int], None]) -> Iterator[bytes]:
    start = raw.peek(8)
    stream = next(
        (opener(raw) for magic, opener in _OPENERS.items() if start.startswith(magic)), raw
    )
    position = 0
    try:
        # read1, because a cut archive would take the whole of a longer read with it.
        read = stream.read1
        if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            read = codecs.EncodedFile(stream, "utf-8", "utf-16", errors="replace").read
        data = read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8) or read(_BLOCK_BYTES)
        while data:
            now = raw.tell() if raw.seekable() else position + len(data)
            advance(now - position)
            position = now
            yield data
            data = read(_BLOCK_BYTES)
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bz2 report damage as an OSError with no number.
        if getattr(error, "errno", None):
            raise
        damage.cut_archives += 1


def archive_kind(start: bytes) -> str | None:
    """`tar` or `zip`, if a file's text begins as one does."""
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if start[257:263] in (b"ustar\0", b"ustar ") else None


def _refuse_packed(path: Path | str, start: bytes) -> None:
    name = "Standard input" if str(path) == STDIN else str(path)
    if kind := archive_kind(start):
        raise InputError(
            f"{name} is a {kind} archive in a pipe or in another archive. Give it as a file."
        )
    for magic, kind in _UNREADABLE.items():
        if start.startswith(magic):
            raise InputError(
                f"{name} is packed with {kind}, which vllm-probe cannot read. Unpack it first."
            )


def counting(
    paths: list[Path], progress: Callable[[int, int | None], None] | None
) -> Callable[[int], None]:
    """An `advance` that tells `progress` how many of these files' bytes are read, and the total."""
    piped = any(str(path) == STDIN or (path.exists() and not path.is_file()) for path in paths)
    total = None if piped else sum(path.stat().st_size for path in paths if path.exists())
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    return advance


def read_chunks(
    path: Path | str, damage: Damage, advance: Callable[[int], None] = lambda _: None
) -> Iterator[bytes]:
    """A file's text as UTF-8, in pieces of any length."""
    with _opened(path) as raw:
        for number, data in enumerate(_unpacked(raw, damage, advance)):
            if not number:
                _refuse_packed(path, data)
            yield data


def first_bytes(path: Path) -> bytes:
    """The start of a file's text, without using it up. Empty for a pipe that has a name."""
    if not (hasattr(sys.stdin.buffer, "peek") if str(path) == STDIN else path.is_file()):
        return b""
    with _opened(path) as raw:
        start = io.BufferedReader(io.BytesIO(raw.peek(_BLOCK_BYTES))) if str(path) == STDIN else raw
        return next(_unpacked(start, Damage(), lambda _: None), b"")


def read_blocks(
    path: Path | str,
    damage: Damage,
    advance: Callable[[int], None] = lambda _: None,
    convert: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> Iterator[bytes]:
    """UTF-8 blocks that each end with a newline. An overlong line is left as an empty one.

    `advance` is told how many more bytes of the file have been read. `convert` gets the text
    before it is cut into lines.
    """
    held: list[bytes] = []
    held_bytes = 0
    for data in convert(read_chunks(path, damage, advance)):
        first = data.find(b"\n")
        held_bytes += len(data) if first < 0 else first
        overlong = held_bytes > MAX_LINE_BYTES
        if first < 0:
            held = [] if overlong else [*held, data]
            continue
        damage.overlong_lines += overlong
        end = data.rfind(b"\n") + 1
        yield data[first:end] if overlong else b"".join([*held, memoryview(data)[:end]])
        held, held_bytes = [data[end:]], len(data) - end
    if held_bytes > MAX_LINE_BYTES:
        damage.overlong_lines += 1
    elif held_bytes:
        yield b"".join([*held, b"\n"])
