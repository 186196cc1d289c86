"""The one reader of saved JSON."""

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

Format = TypeVar("Format", bound=BaseModel)


class UnreadableError(Exception):
    """A saved file or line cannot be read. The message says why, without naming the file."""


class NewerFormatError(UnreadableError):
    """A later release wrote it."""


def parse_saved(format: type[Format], text: bytes | str) -> Format:
    """Read one JSON document, or one line of a series."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    try:
        return format.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        problems = error.errors()
    if any(p["loc"] == ("format_version",) and type(p["input"]) is int for p in problems):
        raise NewerFormatError("its format is newer than this vllm-probe; upgrade to read it")
    raise UnreadableError(": ".join([*map(str, problems[0]["loc"][:2]), problems[0]["msg"]]))


def read_saved(format: type[Format], path: Path) -> Format:
    try:
        return parse_saved(format, path.read_bytes())
    except OSError as error:
        raise UnreadableError(error.strerror) from error


def read_or_none(format: type[Format], path: Path) -> Format | None:
    """None if the file is missing or damaged."""
    try:
        return read_saved(format, path)
    except UnreadableError:
        return None


def read_matching(
    format: type[Format], where: Path | Iterable[Path], pattern: str, notes: list[str] | None = None
) -> dict[Path, Format]:
    """Read the files that match a glob, in one folder or several. Failures go to `notes`."""
    folders, found = [where] if isinstance(where, Path) else where, {}
    for path in (path for folder in folders for path in sorted(folder.glob(pattern))):
        try:
            found[path] = read_saved(format, path)
        except UnreadableError as error:
            if notes is not None:
                notes.append(f"Could not read {path.name}: {error}")
    return found
