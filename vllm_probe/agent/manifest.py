"""launch.json: what was started, and how."""

import sys
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vllm_probe.agent.launch import Head, Identity
from vllm_probe.crash.environment import versions
from vllm_probe.formats import layout
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.launch import Launch, Startup, Visibility
from vllm_probe.formats.reading import UnreadableError, read_saved
from vllm_probe.redact.harmless import harmless_argv
from vllm_probe.redact.redactor import redact_value
from vllm_probe.settings import Settings


class Manifest:
    """Its methods are jobs for the launch folder's writer. `flags` are already redacted."""

    def __init__(
        self, identity: Identity, head: Head, settings: Settings, flags: dict[str, Any]
    ) -> None:
        self._identity = identity
        self._launch = Launch(
            run=identity.run,
            created_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            host=identity.process.host,
            versions=versions(),
            argv=harmless_argv(sys.argv),
            flags=flags,
            settings=redact_value(settings.model_dump(mode="json", by_alias=True)),
            head_host=None if head.is_on_this_host else head.host,
        )

    def ensure_saved(self, folder: Path) -> None:
        """The first process writes it, and the monitor puts it back if the folder is deleted."""
        if not self._read(folder):
            self._write(folder)

    def add_visibility(
        self, visibility: Visibility, gpu_name: str | None, gpu_bytes: int | None, folder: Path
    ) -> None:
        """A worker adds what only it knows. The flags stay as the front end had them."""
        self._read(folder)
        self._launch.visibility, self._launch.gpu_name = visibility, gpu_name
        self._launch.gpu_bytes = gpu_bytes
        self._launch.run = self._identity.run.partition(".")[0]
        self._write(folder)

    def add_startup(self, startup: Startup | None, observed: dict[str, Any], folder: Path) -> None:
        self._read(folder)
        self._launch.startup, self._launch.observed = startup, observed
        self._write(folder)

    def _read(self, folder: Path) -> bool:
        with suppress(UnreadableError):
            self._launch = read_saved(Launch, folder / layout.LAUNCH)
            return True
        return False

    def _write(self, folder: Path) -> None:
        write_whole(folder / layout.LAUNCH, self._launch.model_dump_json(indent=2).encode())
