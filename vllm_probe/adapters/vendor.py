"""Which build of vLLM this is. A vendor's may ship its own profiler, as `vllm.bi100_profile`."""

import importlib.util
import sys
from pathlib import Path

from vllm_probe.adapters import table
from vllm_probe.agent.log import ServerLog
from vllm_probe.formats.releases import Release, release_of

NOTICE = (
    "This vLLM has its own vllm.bi100_profile, which numbers its own [BI100_PROFILE_EVENT] lines. "
    "The probe prints no records to the log, as two sequences in one process would break the "
    "scripts that read them; its files and metrics are complete. patches/apply.py replaces it."
)


def vllm_folder() -> Path | None:
    """Found without importing vLLM."""
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def is_v0() -> bool:
    folder = vllm_folder()
    return folder is not None and not (folder / "v1").is_dir()


def version() -> str | None:
    """As vLLM gives it, since a vendor's package may have another name."""
    found = getattr(sys.modules.get("vllm"), "__version__", None)
    return found if isinstance(found, str) else None


def release() -> Release:
    """A fork of the V0 engine may be numbered in any way."""
    return (0, 6, 3) if is_v0() else release_of(version())


def why_unsupported() -> str | None:
    """vLLM has chosen its engine once it has made its configuration."""
    if not table.is_supported(release()):
        return f"vLLM {version()} is not supported. The probe needs {table.SUPPORTED}."
    if not (is_v0() or getattr(sys.modules.get("vllm.envs"), "VLLM_USE_V1", True)):
        return f"vLLM {version()}'s V0 engine is not supported. Set VLLM_USE_V1=1."
    return None


def has_vendor_module() -> bool:
    folder = vllm_folder()
    module = folder / "bi100_profile.py" if folder else None
    return bool(module and module.exists() and b"from vllm_probe import" not in module.read_bytes())


def yield_log_to_vendor_module(log: ServerLog) -> None:
    if has_vendor_module():
        log.every = 0
        log.warning(NOTICE)
