"""Saves a pipe's content to a file: it can be read only once, and what it is shows only then."""

import atexit
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkstemp

from vllm_probe.analysis.read.archive_names import ARCHIVES
from vllm_probe.analysis.read.blocks import Damage, first_bytes, read_chunks
from vllm_probe.analysis.read.errors import STDIN, name_of

# What has one of these is the probe's, and is read in one pass.
PROBE_MARKS = (b"[BI100_PROFILE", b"bi100-profile-event")


def rereadable(paths: Sequence[str]) -> list[str]:
    return [_save(path) if _must_be_saved(path) else path for path in paths]


def _must_be_saved(path: str) -> bool:
    if path != STDIN:
        return Path(path).is_fifo()
    start = first_bytes(Path(path))
    return not any(mark in start for mark in PROBE_MARKS)


def _save(path: str) -> str:
    descriptor, name = mkstemp(prefix="vllm-probe-")
    atexit.register(Path(name).unlink, missing_ok=True)
    with open(descriptor, "wb") as file:
        file.writelines(read_chunks(path, Damage()))
    ARCHIVES[name] = name_of(path)
    return name
