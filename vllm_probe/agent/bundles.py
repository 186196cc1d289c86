"""Saves a server's crash bundles, and says in the log what each holds."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vllm_probe.agent.features import Feature
from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.jobs import Job, Threads
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.log import ServerLog
from vllm_probe.agent.writer import Writer
from vllm_probe.crash.brief import brief, tagged
from vllm_probe.crash.bundle import write_crash_bundle
from vllm_probe.crash.serving import Origin
from vllm_probe.formats import layout
from vllm_probe.formats.check import Check
from vllm_probe.formats.reading import read_matching

TERMINATION_LOG = Path("/dev/termination-log")
MAX_OF_A_KIND = 5
_MAX_CHECKS = 16
_TERMINATION_LOG_S = 0.3


@dataclass(eq=False)
class Bundles:
    """For the agent's thread only. `flags` are already redacted."""

    _identity: Identity
    _flags: dict[str, Any]
    _folder: LaunchFolder
    _log: ServerLog
    _threads: Threads
    _feature: Feature

    def __post_init__(self) -> None:
        # It is on another disk, and must be written when the launch folder's does not answer.
        self._termination_log = Writer("termination-log", self._feature, self._threads)
        self._written: Counter[str] = Counter()

    def allow(self, kind: str) -> bool:
        """Whether this process may write one more bundle of a kind. Asking uses one up."""
        self._written[kind] += 1
        return self._written[kind] <= MAX_OF_A_KIND

    def origin(self) -> Origin:
        checks = self._folder.call(self._feature, _read_checks).result or []
        return Origin(self._identity.run, self._folder.path, self._flags, checks)

    def write(self, bundle: dict[str, Any], *, ends_server: bool) -> Job[Path]:
        """The job's result is the bundle's path, once the directory has answered."""
        saving = self._folder.call(self._feature, partial(_save, bundle))
        summary = brief(bundle, saving.result)
        self._log.error(f"{summary}\n{tagged(bundle)}")
        if ends_server:
            self.set_termination_log(summary)
        self._folder.grew()
        self._log.drain()
        return saving

    def set_termination_log(self, text: str) -> None:
        job = partial(_write_termination_log, text)
        self._termination_log.call(self._feature, job, _TERMINATION_LOG_S)


def _save(bundle: dict[str, Any], folder: Path) -> Path:
    path = write_crash_bundle(bundle, folder)
    if path.parent != folder:
        # The volume was full before room could be set aside. A link needs none, and without one
        # the launch would read as stopped normally.
        with contextlib.suppress(OSError):
            (folder / path.name).symlink_to(path)
    return path


def _read_checks(folder: Path) -> list[Any]:
    checks = read_matching(Check, folder, layout.CHECKS).values()
    return [check.model_dump() for check in checks][:_MAX_CHECKS]


def _write_termination_log(text: str) -> None:
    # Only Kubernetes makes this file, and elsewhere /dev is no place for it.
    with contextlib.suppress(OSError), TERMINATION_LOG.open("r+", encoding="utf-8") as file:
        file.write(text)
        file.truncate()
