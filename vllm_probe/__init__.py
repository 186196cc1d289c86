"""Hand-placed timers, and `load` for notebooks. They work with or without vLLM or torch.

While BI100_PROFILE is off the timers check nothing and import only the standard library.
"""

import functools as _functools
import importlib as _importlib
import inspect as _inspect
import os as _os
import typing as _t
from contextlib import AbstractContextManager as _ContextManager
from contextlib import nullcontext as _nullcontext

from vllm_probe.timing import dynamo as _dynamo

if _t.TYPE_CHECKING:
    from datetime import datetime

    from vllm_probe.manual import Manual

# `load` is too common a name for `import *` to bring.
__all__ = [
    "bi100_profile_count",
    "bi100_profile_event_enabled",
    "bi100_profile_flush",
    "bi100_profile_transaction",
    "bi100_timer",
]

_Function = _t.TypeVar("_Function", bound=_t.Callable[..., _t.Any])
_INERT: _ContextManager[None] = _nullcontext()
_MAX_CACHED_NAMES = 4096
_timers: dict[str, _ContextManager[None]] = {}


def _switched_on() -> bool:
    # A value other than 1 counts too, so that the settings get to refuse it.
    return _os.environ.get("BI100_PROFILE", "") not in ("", "0")


@_functools.cache
def _manual() -> "Manual | None":
    if not _switched_on():
        return None
    from vllm_probe.manual import Manual
    from vllm_probe.settings import load_settings

    return Manual(load_settings())


def _recording() -> "Manual | None":
    manual = None if _dynamo.tracing() else _manual()
    return manual if manual is not None and manual.event_enabled() else None


def bi100_timer(name: str) -> _ContextManager[None]:
    """Time the body of a `with` block as the region `name`. Regions nest."""
    if _dynamo.tracing():
        return _INERT
    try:
        return _timers[name]
    except (KeyError, TypeError):
        pass
    manual = _manual()
    timer = _INERT if manual is None else manual.timer(name)
    if isinstance(name, str) and len(_timers) < _MAX_CACHED_NAMES:
        _timers[name] = timer
    return timer


def bi100_profile_event_enabled() -> bool:
    """Whether the probe is on, in `event` mode, and not silenced by start-up."""
    return _recording() is not None


def bi100_profile_count(name: str | None = None, /, **metadata: bool | int | str) -> None:
    """Add 1 to this forward's counter row for that name and metadata."""
    manual = _recording()
    if manual is not None:
        manual.count(metadata.pop("name", None) if name is None else name, metadata)


def bi100_profile_flush(*, tp_rank: int, **metadata: bool | int | str) -> dict[str, _t.Any] | None:
    """Wait for the device, then log this forward's record and return it.

    Returns None if no region was timed, and inside an automatic forward, whose record gets the
    metadata instead.
    """
    manual = _recording()
    return None if manual is None else manual.flush(tp_rank, metadata)


def bi100_profile_transaction(function: _Function) -> _Function:
    """Make each call one forward. It must flush before it returns; a failure discards its data."""
    name = getattr(function, "__qualname__", type(function).__name__)

    @_functools.wraps(function)
    def transaction(*args: _t.Any, **kwargs: _t.Any) -> _t.Any:
        manual = _recording()
        if manual is None:
            return function(*args, **kwargs)
        with manual.transaction(name):
            return function(*args, **kwargs)

    @_functools.wraps(function)
    async def async_transaction(*args: _t.Any, **kwargs: _t.Any) -> _t.Any:
        manual = _recording()
        with _INERT if manual is None else manual.transaction(name):
            return await function(*args, **kwargs)

    is_async = _inspect.iscoroutinefunction(function)
    return _t.cast(_Function, async_transaction if is_async else transaction)


def load(
    path: "str | _os.PathLike[str]",
    since: "str | datetime | None" = None,
    until: "str | datetime | None" = None,
    *,
    slo: str | None = None,
) -> _t.Any:
    """Read a saved run: its `.summary()`, and the tables `.requests`, `.steps` and `.forwards`.

    The arguments are those of `vllm-probe summary`. A time that has no zone is in UTC. Raises
    FileNotFoundError, or ValueError for input that cannot be used.
    """
    # By name, as the adapters import this module and must not depend on the analysis.
    return _importlib.import_module("vllm_probe.analysis.notebook").read_run(
        path, since, until, slo
    )
