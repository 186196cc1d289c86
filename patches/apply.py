#!/usr/bin/env python3
"""Applies vllm-probe's source patches to the vLLM of this Python, or reverts them."""

import argparse
import ast
import importlib.util
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MODULE = (Path(__file__).parent / "bi100_profile.py").read_bytes()
BACKUP = "bi100_profile.py.vendor"
_MARK = b"  # vllm-probe"

_V0_EXECUTOR = "executor/ray_gpu_executor.py"
_V0_ANCHOR = b'            "VLLM_INSTANCE_ID":\n'
_V0_LINE = b'            **{k: v for k, v in os.environ.items() if k.startswith("BI100_")},'
_V1_ENVIRONMENT = "ray/ray_env.py"
_V1_LINES = (
    b"_without_bi100 = get_env_vars_to_copy",
    b"def get_env_vars_to_copy(*args, **kwargs):",
    b'    ours = {name for name in os.environ if name.startswith("BI100_")}',
    b"    return _without_bi100(*args, **kwargs) | ours",
)


class Misfit(Exception):
    pass


@dataclass(frozen=True)
class Change:
    path: Path
    # None removes the file.
    content: bytes | None


def module_patch(vllm: Path, revert: bool) -> list[Change]:
    module, backup = vllm / "bi100_profile.py", vllm / BACKUP
    present = module.read_bytes() if module.exists() else None
    ours = present is not None and b"from vllm_probe import" in present
    if revert:
        if ours and backup.exists():
            return [Change(module, backup.read_bytes()), Change(backup, None)]
        return [Change(module, None)] if ours else []
    if present is None or ours:
        return [] if present == MODULE else [Change(module, MODULE)]
    if backup.exists() and backup.read_bytes() != present:
        raise Misfit(f"{backup} holds an earlier, different module; move it away first")
    _check_imports(vllm)
    return [Change(backup, present), Change(module, MODULE)]


def _check_imports(vllm: Path) -> None:
    """Model code that needs more of the vendor's module than the five functions would break."""
    for path in vllm.rglob("*.py"):
        source = path.read_bytes()
        if b"bi100_profile import" not in source:
            continue
        for node in ast.walk(ast.parse(source, path)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").endswith("bi100_profile"):
                for alias in node.names:
                    if alias.name != "*" and f'"{alias.name}"'.encode() not in MODULE:
                        raise Misfit(f"{path} imports {alias.name}, which vllm-probe does not have")


def ray_patch(vllm: Path, revert: bool) -> list[Change]:
    path = next(
        (p for name in (_V1_ENVIRONMENT, _V0_EXECUTOR) if (p := vllm / name).exists()), None
    )
    if path is None:
        if revert:
            return []
        raise Misfit(f"this vLLM has neither {_V1_ENVIRONMENT} nor {_V0_EXECUTOR}")
    present = path.read_bytes()
    wanted = b"".join(line for line in present.splitlines(keepends=True) if _MARK not in line)
    if not revert:
        wanted = _with_bi100_variables(path, wanted)
    return [] if wanted == present else [Change(path, wanted)]


def _with_bi100_variables(path: Path, source: bytes) -> bytes:
    if b"\nimport os\n" in source and source.endswith(b"\n"):
        if path.match(_V0_EXECUTOR) and source.count(_V0_ANCHOR) == 1:
            return source.replace(_V0_ANCHOR, _V0_LINE + _MARK + b"\n" + _V0_ANCHOR)
        if path.match(_V1_ENVIRONMENT) and b"\ndef get_env_vars_to_copy(" in source:
            return source + b"".join(line + _MARK + b"\n" for line in _V1_LINES)
    raise Misfit(f"{path} does not pass variables to Ray's workers in a way that this patch knows")


PATCHES: dict[str, Callable[[Path, bool], list[Change]]] = {
    "module": module_patch,
    "ray": ray_patch,
}


def write(changes: list[Change]) -> None:
    """Drafts first, so that a read-only folder or a full disk changes nothing. And never in
    place: uv links a package's files to its cache, and so to other environments."""
    drafts = {change.path: change.path.with_name(change.path.name + ".new") for change in changes}
    try:
        for change in changes:
            drafts[change.path].write_bytes(change.content or b"")
            if change.path.exists():
                shutil.copymode(change.path, drafts[change.path])
        for change in changes:
            if change.content is None:
                change.path.unlink()
            else:
                drafts[change.path].replace(change.path)
            print("Removed" if change.content is None else "Wrote", change.path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def installed_vllm() -> Path | None:
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revert", action="store_true", help="undo the patches")
    parser.add_argument("--only", choices=PATCHES, help="one patch, instead of all")
    parser.add_argument("--vllm", type=Path, metavar="DIR", help="the vllm package's folder")
    options = parser.parse_args()
    vllm = options.vllm or installed_vllm()
    if vllm is None or not (vllm / "envs.py").exists():
        parser.error("found no vLLM: run this with vLLM's own Python, or give --vllm DIR")
    try:
        names = [options.only] if options.only else PATCHES
        changes = [change for name in names for change in PATCHES[name](vllm, options.revert)]
        write(changes)
    except (Misfit, OSError, SyntaxError) as error:
        print(f"Nothing was changed: {error}.", file=sys.stderr)
        return 1
    if not changes:
        print("Nothing to do.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
