"""Examines this environment as the plugin will find it. It starts no server, and writes nothing."""

import importlib.metadata
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_probe.adapters import installed, table, vendor
from vllm_probe.adapters.visibility import typical_modes
from vllm_probe.agent.peers import SHM
from vllm_probe.agent.segment import SEGMENT_BYTES
from vllm_probe.formats.launch import Visibility
from vllm_probe.formats.releases import release_of
from vllm_probe.settings import Settings, SettingsError, load_settings, unknown_variable_warnings
from vllm_probe.stacks import read_from_outside

_PLUGIN = "vllm_probe"
Status = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Check:
    status: Status
    text: str


@dataclass(frozen=True)
class Report:
    checks: list[Check]
    # By the flags of `vllm serve`.
    modes: dict[str, Visibility]
    directory: Path

    @property
    def will_attach(self) -> bool:
        return all(check.status != "problem" for check in self.checks)


def examine() -> Report:
    try:
        settings = load_settings()
        checks = [Check("ok", "The settings are valid.")]
    except SettingsError as error:
        settings = Settings.model_construct()
        checks = [Check("problem", f"vLLM will refuse to start: {error}.")]
    if not settings.enabled:
        checks.append(Check("warning", "The probe is off here. Start vLLM with BI100_PROFILE=1."))
    checks += [Check("warning", text) for text in unknown_variable_warnings()]
    directory = Path(settings.dir).absolute()
    checks += [*_plugin(), *_storage(directory), _shared_memory(), _ptrace()]
    if vendor.vllm_folder() is None:
        missing = "vLLM is not in this Python. Install the probe beside it. The commands that read "
        return Report(
            [*checks, Check("problem", missing + "saved files work here.")], {}, directory
        )
    try:
        from vllm import __version__
        from vllm.platforms import current_platform
    except Exception as error:
        broken = Check("problem", f"vLLM fails to import: {error!r:.300}")
        return Report([*checks, broken], {}, directory)
    cuda = current_platform.is_cuda() or current_platform.is_rocm()
    clock = "CUDA events" if cuda else "the host's clock"
    checks.append(Check("ok", f"vLLM {__version__}. Forwards will be timed by {clock}."))
    checks += _release(cuda)
    if vendor.has_vendor_module():
        checks.append(Check("warning", vendor.NOTICE))
    if vendor.why_unsupported():
        return Report(checks, {}, directory)
    v1 = not vendor.is_v0()
    return Report(checks, typical_modes(settings, cuda=cuda, compiles=v1), directory)


def _plugin() -> Iterator[Check]:
    allowed = os.environ.get("VLLM_PLUGINS")
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name=_PLUGIN):
        yield Check("problem", "vLLM cannot find the plugin. Install the package with pip.")
    elif allowed is not None and _PLUGIN not in allowed.split(","):
        yield Check(
            "problem", f"VLLM_PLUGINS={allowed!r} shuts the probe out. Add {_PLUGIN} to it."
        )
    else:
        yield Check("ok", "The plugin is registered.")


def _storage(directory: Path) -> Iterator[Check]:
    nearest = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        yield Check("ok", f"Records will go to {directory}.")
    else:
        text = f"{directory} cannot be written, so the temporary directory will be used."
        yield Check("warning", f"{text} Set BI100_PROFILE_DIR to a volume.")


def _shared_memory() -> Check:
    if os.access(SHM, os.W_OK) and shutil.disk_usage(SHM).free >= SEGMENT_BYTES:
        return Check("ok", f"{SHM} has room, so one process can report another's death or hang.")
    return Check(
        "warning",
        f"{SHM} is full or missing, so no process can report another's death or hang. Use "
        "Docker's --shm-size, or in a pod an emptyDir with `medium: Memory`.",
    )


def _ptrace() -> Check:
    """Try it as a server would: py-spy reads a process that is not its own child."""
    command, pipe = (
        [sys.executable, "-I", "-S", "-c", "print(flush=True); input()"],
        subprocess.PIPE,
    )
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as child:
        assert child.stdout
        child.stdout.readline()
        problem = read_from_outside(child.pid).problem
        child.kill()
    if problem:
        return Check("warning", f"A rank that keeps the GIL will have no stack: {problem}")
    return Check("ok", "ptrace is allowed, so a rank that keeps the GIL will have a stack.")


def _release(cuda: bool) -> Iterator[Check]:
    if why := vendor.why_unsupported():
        yield Check("problem", f"Nothing will be recorded: {why}")
        return
    if vendor.release()[:2] > release_of(table.NEWEST_CHECKED)[:2]:
        text = f"The newest vLLM that this probe knows is {table.NEWEST_CHECKED}."
        yield Check("ok", f"{text} The checks below show what still fits.")
    expected = installed.expected()
    for feature in dict.fromkeys(entry.feature for entry in table.TABLE):
        entries = [entry for entry in expected if entry.feature == feature]
        if lacking := list(filter(None, map(_lack, entries))):
            yield from lacking
        elif entries:
            yield _usable(feature, cuda)
        elif feature != table.RAY:
            yield Check("warning", f"{feature}: not in this release of vLLM.")
        elif vendor.is_v0():
            yield Check("ok", f"{feature}: its workers need patches/apply.py in this release.")


def _usable(feature: str, cuda: bool) -> Check:
    """Of a feature for which vLLM has all that is needed."""
    import torch

    if feature in (table.GRAPHS, table.ESTIMATES) and not cuda:
        return Check("ok", f"{feature}: does not apply without a GPU.")
    if feature != table.GRAPHS:
        return Check("ok", f"{feature}: works here.")
    if "external" not in inspect.signature(torch.cuda.Event.__new__).parameters:
        return Check("warning", f"{feature}: needs torch 2.8 or later.")
    return Check("ok", f"{feature}: experimental. With BI100_PROFILE_GRAPHS=1 a server tries it.")


def _lack(entry: table.Entry) -> Check | None:
    try:
        text = None if installed.find(entry) else entry.complaint
    except Exception as error:
        text = f"{entry.places[0].module} fails to import ({error!r:.200}), so {entry.loss}."
    status: Status = "problem" if entry.is_vital else "warning"
    return Check(status, f"{entry.feature}: {text}") if text else None
