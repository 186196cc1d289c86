"""Keeps the probe's files in a directory within a size cap, a count of launches, and free space."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from fnmatch import fnmatchcase, translate
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from vllm_probe.agent.coarsening import AGES_S, coarsen_files
from vllm_probe.agent.folder import full_file_bytes
from vllm_probe.agent.volume import volume_of
from vllm_probe.crash.reserve import release_room
from vllm_probe.formats import layout
from vllm_probe.formats.files import DRAFT_SUFFIX
from vllm_probe.formats.heartbeat import has_ended, is_running

# A crash loop makes thousands of folders that are too small for the size cap to notice.
MAX_ENDED_LAUNCHES = 500
# Records this close to a failure are its evidence.
_LAST_MINUTE_S = 60
# Something written this recently may still have a writer.
_IN_USE_S = 60

_KEPT_SHARE_OF_MARGIN = 0.25
# Pruning frees a little more than the margin, or the next write would ask for it again.
_AHEAD = 1.125

_ROLLUPS = f"{layout.ROLLUPS}-*-[0-9]*.jsonl"
_SERIES = tuple(
    f"{series}-*-[0-9]*.jsonl{ending}" for series in layout.SERIES for ending in ("", ".gz")
)
_FINISHED = (
    *_SERIES,
    _ROLLUPS,
    *layout.STACKS,
    *layout.CAPTURES,
    layout.BUNDLES,
    layout.CHECKS,
    layout.ENGINES,
    layout.HEARTBEAT,
    layout.LAUNCH,
    layout.LOSSES,
    layout.RESERVES,
    layout.SNAPSHOTS,
    layout.STATES,
    layout.STOPPING,
)
# A draft begins with the name of its file. The last two are drafts of release e09092b.
_DRAFTS = (
    *(f"{pattern}*{DRAFT_SUFFIX}" for pattern in _FINISHED),
    f".{layout.SNAPSHOTS}.*.partial",
    ".????????.partial",
)
_OURS = re.compile("|".join(map(translate, (*_FINISHED, *_DRAFTS))))

_Files = dict[Path, os.stat_result]


class _Worth(IntEnum):
    """The lowest is deleted first."""

    ABANDONED_DRAFT = 0
    ORDINARY = 1
    # With the rollups, these are enough to replay a past peak.
    REQUESTS = 2
    EVIDENCE = 3
    HISTORY = 4
    BUNDLE = 5


# These may take so much of the cap. The rest is for recent raw records, and for failures.
_SHARES = {_Worth.HISTORY: 0.5, _Worth.REQUESTS: 0.2}


class _Removable(NamedTuple):
    """A file that may be deleted. These sort in the order of deletion."""

    worth: _Worth
    written: float
    path: Path
    size: int


class _Listing(NamedTuple):
    """What one launch folder held when it had this modification time."""

    modified_ns: int
    ended: bool
    size: int
    removable: list[_Removable]
    # The rollup files that nothing appends to any more.
    rollups: _Files


def pruned_size(cap_bytes: int) -> int:
    """The margin is for what the open files gain before the next of them fills."""
    return cap_bytes * 7 // 8


class Retention:
    """Deletes raw records, requests, failures' evidence, rollups, then bundles; the oldest first.

    Use it from one thread. Other processes may write and prune in the directory meanwhile.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._cap_bytes = max_bytes
        # The cap, or less while the volume is low on space.
        self._max_bytes: float = max_bytes
        self._listings: dict[Path, _Listing] = {}

    def prune(self, current: Path) -> None:
        """Bring the directory within its limits. `current` is this launch's folder."""
        self._refresh(current)
        # Counted apart, so that a crash loop cannot push out the launches that served.
        self._limit_launches(with_rollups=False)
        self._limit_launches(with_rollups=True)
        self._max_bytes = min(self._cap_bytes, self._room_bytes())
        for period_s, age_s in AGES_S.items():
            self._coarsen(current, period_s, age_s)
        for period_s in AGES_S:
            if self._excess(_Worth.HISTORY) > 0:
                self._coarsen(current, period_s, -math.inf)

        listings = self._listings.values()
        excess = sum(listing.size for listing in listings) - self._max_bytes
        if excess <= 0:
            return
        files = sorted(file for listing in listings for file in listing.removable)
        for worth in _SHARES:
            own = [file for file in files if file.worth is worth]
            too_old = self._delete_first(own, min(excess, self._excess(worth)))
            excess -= sum(file.size for file in too_old)
            files = [file for file in files if file not in too_old]
        self._delete_first(files, excess)

    def _room_bytes(self) -> float:
        """The size at which the directory leaves the volume its margin.

        Something else may have filled the volume, and then no deleting would be enough. So the
        most valuable files always keep a little room.
        """
        volume, listings = volume_of(self._directory), self._listings.values()
        size = sum(listing.size for listing in listings)
        removable = sum(file.size for listing in listings for file in listing.removable)
        least = size - removable + _KEPT_SHARE_OF_MARGIN * volume.margin_bytes
        return max(least, size + volume.free_bytes - _AHEAD * volume.margin_bytes)

    def _limit_launches(self, *, with_rollups: bool) -> None:
        ended = [
            (folder, listing)
            for folder, listing in self._listings.items()
            if listing.ended and listing.removable and bool(listing.rollups) == with_rollups
        ]
        # A launch is worth as much as its most valuable file.
        ended.sort(key=lambda item: max(item[1].removable))
        for folder, listing in ended[:-MAX_ENDED_LAUNCHES]:
            for file in sorted(listing.removable):
                self._delete(file.path)
            del self._listings[folder]

    def _excess(self, worth: _Worth) -> float:
        files = (file for listing in self._listings.values() for file in listing.removable)
        size = sum(file.size for file in files if file.worth is worth)
        return size - _SHARES[worth] * self._max_bytes

    def _coarsen(self, current: Path, period_s: int, age_s: float) -> None:
        full_bytes, changed = full_file_bytes(layout.ROLLUPS, self._cap_bytes), False
        for folder, listing in self._listings.items():
            try:
                merged = coarsen_files(listing.rollups, period_s, age_s, full_bytes)
            except OSError:  # The disk is full, or another server got there first.
                merged = True
            if merged:
                self._listings[folder], changed = listing._replace(modified_ns=-1), True
        if changed:
            self._refresh(current)

    def _delete_first(self, files: list[_Removable], size: float) -> set[_Removable]:
        """Delete files from the first on, until so many bytes are gone."""
        deleted = set()
        for file in files:
            if size > 0 and self._delete(file.path):
                size -= file.size
                deleted.add(file)
        return deleted

    def _refresh(self, current: Path) -> None:
        """List the folders that are new, running or changed, and forget those that are gone."""
        known, self._listings = self._listings, {}
        for folder in layout.launch_folders(self._directory):
            with suppress(OSError):
                stat, listing = folder.stat(), known.get(folder)
                if not (listing and listing.ended and listing.modified_ns == stat.st_mtime_ns):
                    listing = _list(folder, stat, is_current=folder.name == current.name)
                    if listing.ended and not listing.removable:
                        _remove_if_empty(folder)
                self._listings[folder] = listing

    def _delete(self, path: Path) -> bool:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            return False
        listing = self._listings[path.parent]
        # A coarse clock may leave the folder's modification time as it was.
        self._listings[path.parent] = listing._replace(modified_ns=-1)
        if listing.ended:
            _remove_if_empty(path.parent)
        return True


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _matches(path: Path, *patterns: str) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _in_use(written: float) -> bool:
    return time.time() - written < _IN_USE_S


def _list(folder: Path, stat: os.stat_result, is_current: bool) -> _Listing:
    files = {}
    for path in folder.iterdir():
        if _OURS.match(path.name):
            with suppress(OSError):
                files[path] = path.lstat()
    last_write = max((file.st_mtime for file in files.values()), default=stat.st_mtime)
    # A launch that is just starting has no heartbeat, and another node's may still gain a bundle.
    in_use = _in_use(last_write) and not has_ended(folder)
    ended = not (is_current or in_use or is_running(folder))
    if ended:
        release_room(folder)
        files = {path: file for path, file in files.items() if not _matches(path, layout.RESERVES)}
    removable = [
        _Removable(worth, written, path, files[path].st_size)
        for worth, written, path in _rank_files(files, last_write, ended)
    ]
    size = sum(file.st_size for file in files.values())
    rollups = {file.path: files[file.path] for file in removable if _matches(file.path, _ROLLUPS)}
    return _Listing(stat.st_mtime_ns, ended, size, removable, rollups)


def _rank_files(
    files: _Files, last_write: float, ended: bool
) -> Iterator[tuple[_Worth, float, Path]]:
    """Yield the worth and age of each file of a launch that may be deleted."""
    failures = [stat.st_mtime for path, stat in files.items() if _matches(path, layout.BUNDLES)]
    if ended and not any(path.name == layout.STOPPING for path in files):
        failures.append(last_write)

    series = sorted(path for path in files if _matches(path, *_SERIES))
    for _, paths in groupby(series, key=lambda path: path.name.partition(".")[0]):
        began = 0.0
        for path in paths:
            written = files[path].st_mtime
            near = any(began <= at and written >= at - _LAST_MINUTE_S for at in failures)
            # A name with no number in it is the file that its process is writing.
            if ended or len(path.suffixes) > 1:
                is_requests = path.name.startswith(f"{layout.REQUESTS}-")
                worth = _Worth.REQUESTS if is_requests else _Worth.ORDINARY
                yield _Worth.EVIDENCE if near else worth, written, path
            began = written
    others = files.keys() - series
    has_rollups = any(_matches(path, _ROLLUPS) for path in others)
    for path in others:
        written = files[path].st_mtime
        if _matches(path, _ROLLUPS):
            if ended or len(path.suffixes) > 1:
                yield _Worth.HISTORY, written, path
        elif _matches(path, *_DRAFTS):
            if not _in_use(written):
                yield _Worth.ABANDONED_DRAFT, written, path
        # An answer is small, and the trend needs it to name a capture as a cause.
        elif _matches(path, *layout.CAPTURES) and not _matches(path, layout.CAPTURE_ANSWERS):
            if not _in_use(written):
                yield _Worth.ORDINARY, written, path
        elif _matches(path, layout.SNAPSHOTS):
            yield _Worth.EVIDENCE, written, path
        elif ended and _matches(path, layout.BUNDLES):
            yield _Worth.BUNDLE, last_write, path
        elif ended:
            # Just after the launch's last records or rollups, which need launch.json beside them.
            worth = _Worth.EVIDENCE if failures else _Worth.ORDINARY
            yield _Worth.HISTORY if has_rollups else worth, last_write + 1e-3, path
