"""The one table of causes. The first entry that fits wins, so the general ones come last.

To add one, add an entry to one of these files and a wording to tests/unit/crash/test_causes.py.
"""

from importlib import import_module

from vllm_probe.crash.causes.cause import Cause

# `packages` comes after the files that have entries for particular imports.
_FILES = (
    "requests", "unfinished", "outside", "installation", "host", "download", "model", "memory",
    "compiling", "packages", "ranks", "general",
)  # fmt: skip
CAUSES: list[Cause] = [
    cause for name in _FILES for cause in import_module(f"{__name__}.{name}").CAUSES
]
