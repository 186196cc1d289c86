"""What a PATH on the command line stands for."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_probe.analysis.read.archive_names import with_archive_names
from vllm_probe.analysis.read.archives import unpack
from vllm_probe.analysis.read.blocks import first_bytes
from vllm_probe.analysis.read.endpoint import is_url
from vllm_probe.analysis.read.errors import STDIN, InputError
from vllm_probe.analysis.read.selection import LAST_US, dated_us
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import Heartbeat, is_locked
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.reading import read_matching, read_or_none

# How many levels below a directory its pods' directories are looked for.
_DEPTH, _DEPTH_IN_ARCHIVE = 3, 12
_VERSION = re.compile(rb'"format_version": ?(\d{1,9})')


@dataclass
class Inputs:
    folders: list[Path] = field(default_factory=list)
    # Named one by one, or found in an archive. `Path("-")` is standard input.
    files: list[Path] = field(default_factory=list)
    # Directories of launches, each of which stands for one of those.
    directories: list[Path] = field(default_factory=list)
    # Which of a directory's launches were read, in words.
    chosen: list[str] = field(default_factory=list)
    # What else the user should know of them.
    notes: list[str] = field(default_factory=list)
    # Files of the folders that lie outside the period asked about (see spans.py).
    left_out: frozenset[Path] = frozenset()

    def series(self, name: str) -> list[Path]:
        """The files of one JSONL series in every folder, except those left out."""
        found = (path for folder in self.folders for path in layout.series_files(folder, name))
        return [path for path in found if path not in self.left_out]


def read_launch(folder: Path) -> Launch | None:
    return read_or_none(Launch, folder / layout.LAUNCH)


def launches(directory: Path) -> list[list[Path]]:
    """The launches in a directory, oldest first. One that spans nodes has a folder for each."""
    return group_by_run(layout.launch_folders(directory))


def group_by_run(folders: Iterable[Path]) -> list[list[Path]]:
    """Oldest first. The nodes' folders may lie in different directories."""
    by_run: dict[str, list[Path]] = {}
    for folder in folders:
        launch = read_launch(folder)
        by_run.setdefault(launch.run if launch else folder.name, []).append(folder)
    return sorted(by_run.values(), key=lambda group: group[-1].name)


def last_beat_us(folders: Iterable[Path]) -> int | None:
    """When a launch last wrote its heartbeat. Release e09092b wrote none."""
    beats = read_matching(Heartbeat, folders, layout.HEARTBEAT).values()
    return max((b.time_unix_us for b in beats if 0 < b.time_unix_us < LAST_US), default=None)


def running_beside(found: list[list[Path]]) -> list[list[Path]]:
    """Of a directory's launches, the older ones that ran on when the newest began, and were not
    stopped. They are other servers that share the directory."""
    newest = read_launch(found[-1][0])
    began_us = dated_us(newest.created_at) if newest else None
    return [
        folders
        for folders in found[:-1]
        if not any((folder / layout.STOPPING).exists() for folder in folders)
        # That time is in whole seconds.
        and (
            (began_us and (last_beat_us(folders) or 0) > began_us + 10**6)
            or any(map(is_locked, folders))
        )
    ]


def _is_launch_folder(directory: Path) -> bool:
    # People rename a folder when they keep it, so its contents count as well as its name.
    patterns = (layout.LAUNCH, layout.BUNDLES, layout.STATES, layout.CHECKS)
    series = (layout.RECORDS, layout.STALLS, layout.ROLLUPS)
    return bool(
        layout.LAUNCH_FOLDER.fullmatch(directory.resolve().name)
        or any(any(directory.glob(pattern)) for pattern in patterns)
        or any(layout.series_files(directory, name) for name in series)
    )


def holds_launch(directory: Path) -> bool:
    return bool(layout.launch_folders(directory)) or _is_launch_folder(directory)


def server_directories(path: Path) -> list[Path]:
    """The directory, if it holds a launch, or else those below it that do: one for each pod."""
    unpacked = unpack(path)
    level, found = [unpacked.folder if unpacked else path], list[Path]()
    for _ in range(1 + (_DEPTH_IN_ARCHIVE if unpacked else _DEPTH)):
        found += filter(holds_launch, level)
        below = (
            each
            for directory in level
            if directory not in found
            for each in directory.glob("[!.]*")
        )
        level = sorted(filter(Path.is_dir, below))
    return found


def resolve(
    paths: Iterable[Path | str], prefer: Callable[[list[Path]], bool] | None = None
) -> Inputs:
    """Sort PATHs into launch folders and files.

    A directory of launches stands for the newest one that `prefer` accepts. With no `prefer`, it
    stands for the newest and those that run beside it.
    """
    inputs = Inputs()
    for given in paths:
        if not (path := Path(given)).exists() and is_url(str(given)):
            raise InputError(
                "This command reads files. `summary`, `top`, `report`, `compare` and `fleet` take "
                "a URL."
            )
        if str(path) != STDIN and not path.exists():
            raise InputError(f"{path} does not exist.")
        unpacked = unpack(path)
        if not unpacked and (str(path) == STDIN or not path.is_dir()):
            inputs.files.append(path)
            continue
        directories = server_directories(path)
        for directory in directories:
            _add_directory(inputs, directory, prefer)
        files = _files_outside(unpacked.folder, directories) if unpacked else []
        inputs.files += files
        inputs.notes += unpacked.notes if unpacked else []
        if not (directories or files):
            raise InputError(
                f"{path} holds no launch folder. Give the server's BI100_PROFILE_DIR "
                "(./vllm-probe by default), a folder inside it, or log files by name."
            )
    inputs.folders = list(dict.fromkeys(inputs.folders))
    inputs.files = list(dict.fromkeys(inputs.files))
    inputs.notes += filter(None, map(_newer_files, inputs.folders))
    return inputs


def _add_directory(
    inputs: Inputs, directory: Path, prefer: Callable[[list[Path]], bool] | None
) -> None:
    found = launches(directory)
    if not found:
        inputs.folders.append(directory)
        return
    preferred = next((each for each in reversed(found) if prefer and prefer(each)), None)
    beside = [] if prefer else running_beside(found)
    chosen = preferred or found[-1]
    inputs.folders += [folder for each in beside for folder in each] + chosen
    inputs.directories += [directory] if directory not in inputs.directories else []
    which = "the newest" if chosen is found[-1] else "one"
    among = f"{which} of {len(found)} launches" if len(found) > 1 else "the only launch"
    where = with_archive_names(str(directory))
    names = ", ".join(each[0].name for each in beside)
    too = f" It ran beside {names}, which this covers too." * bool(beside)
    inputs.chosen.append(f"Read {', '.join(f.name for f in chosen)}, {among} in {where}.{too}")


def _files_outside(top: Path, directories: list[Path]) -> list[Path]:
    """An archive's logs, which lie beside its launch folders."""
    folders = {f for each in directories for f in layout.launch_folders(each) or [each]}
    return sorted(
        path
        for path in top.rglob("*")
        if path.is_file() and (path.parent not in folders or path.suffix in (".log", ".out"))
    )


def _newer_files(folder: Path) -> str | None:
    """One release writes a whole folder, so one file of each series speaks for it."""
    samples = {name: layout.series_files(folder, name)[-1:] for name in layout.SERIES}
    samples |= {path.name: [path] for path in sorted(folder.glob("*.json"))}
    newer = []
    for name, paths in samples.items():
        # A running server may have packed or deleted it since.
        with suppress(InputError):
            found = [_VERSION.search(first_bytes(path)[:1_000]) for path in paths]
            newer += [name for version in found if version and int(version[1]) > 1]
    return newer_format(f"{', '.join(newer)} in {folder.name}") if newer else None


def newer_format(what: str) -> str:
    """The one rule for what a later release wrote: leave it out, and say so."""
    return (
        f"Left out, as its format is newer than this vllm-probe reads: {what}. "
        "Run `pip install --upgrade vllm-probe`."
    )
