"""Builds and writes the one file that says why a process failed."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from vllm_probe.crash.chain import traceback_lines
from vllm_probe.crash.classify import classify_crash
from vllm_probe.crash.devices import gpu_state, read_own_device
from vllm_probe.crash.environment import environment
from vllm_probe.crash.reserve import write_into_reserve
from vllm_probe.crash.size import encode, fit
from vllm_probe.formats.files import write_whole
from vllm_probe.redact.redactor import Redactor, text_of
from vllm_probe.redact.signals import raise_if_from_signal, suppress_all_but_signals

logger = logging.getLogger(__name__)

_TAIL_ROWS = 50


def build_crash_bundle(
    *,
    error: BaseException | str,
    config: object = None,
    metrics: object = None,
    run_id: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """A redacted account of `error` and of the machine, as strict-JSON data. Never raises."""
    return assemble(
        error,
        config=config,
        metrics=metrics,
        run_id=run_id,
        output_dir=output_dir,
        read_gpus=lambda: gpu_state(own_device=read_own_device()),
    )


def assemble(
    error: object,
    *,
    config: object = None,
    metrics: object = None,
    run_id: object = None,
    output_dir: Any = None,
    read_gpus: Callable[[], dict[str, Any]] = gpu_state,
    stated: dict[str, Any] | None = None,
    serving: dict[str, Any] | None = None,
    message_of: Callable[[BaseException], str] = text_of,
) -> dict[str, Any]:
    """Build any bundle. `stated` overrides facts of the error; `serving` adds top-level keys."""
    no_gpus = {"available": False, "device_count": 0, "devices": []}
    bundle: dict[str, Any] = {
        "format_version": 1,
        "created_at": datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        "run_id": None,
        "output_dir": None,
        "error": {"type": type(error).__name__, "message": "", "kind": "other", "traceback": []},
        **dict.fromkeys(serving or ()),
        "gpu_state": no_gpus,
        "environment": {},
        "metrics_tail": [],
        "config": {},
    }
    try:
        rows: list[Any] = []
        with suppress_all_but_signals():
            rows = _last_rows(metrics)
        redactor = Redactor(config, rows)
        cut: list[str] = []

        def add(key: str, read: Callable[[], Any]) -> None:
            cuts = redactor.cuts
            with suppress_all_but_signals():
                bundle[key] = read()
            if redactor.cuts > cuts:
                cut.append(key)

        # In order of worth: once the redactor's allowance is spent, the rest is left out.
        add("error", lambda: _describe(error, redactor, message_of) | (stated or {}))
        add("run_id", lambda: None if run_id is None else redactor.text(text_of(run_id), 1_000))
        if output_dir is not None:
            add("output_dir", lambda: redactor.text(PurePath(output_dir).name, 1_000))
        add("environment", lambda: redactor.value(environment()))
        add("gpu_state", lambda: redactor.value(read_gpus()))
        for key, value in (serving or {}).items():
            add(key, partial(redactor.value, value))
        # Each has its own allowance, so a huge config does not cost the last forwards.
        for key, read in (
            ("config", lambda: redactor.value({} if config is None else config)),
            ("metrics_tail", lambda: _redact_rows(rows, redactor)),
        ):
            redactor.renew()
            add(key, read)
        return fit(bundle, cut)
    except BaseException as fault:
        raise_if_from_signal(fault)
        # Out of host memory or of stack. What is already in the bundle has been redacted.
        note = f"Incomplete: {type(fault).__name__} while it was being built."
        return {**bundle, "metrics_tail": [], "config": {}, "_truncated": True, "_note": note}


def write_crash_bundle(
    bundle: Mapping[str, Any], target_dir: str | os.PathLike[str] | None = None
) -> Path:
    """Write the bundle, redacted and within its size limit, and return the path.

    A directory that cannot be written gets a warning, and the temporary directory is used.
    """
    safe = _made_safe(bundle)
    content = encode(safe)
    name = f"crash_{datetime.now(timezone.utc):%Y%m%dT%H%M%SZ}_{os.urandom(4).hex()}.crash"
    folder = Path(target_dir or os.environ.get("BI100_PROFILE_DIR") or "vllm-probe")
    try:
        return write_whole(folder / name, content, private=True)
    except OSError as error:
        if path := write_into_reserve(folder / name, lambda size: encode(fit(safe, [], size))):
            return path
        path = write_whole(Path(tempfile.gettempdir(), name), content, private=True)
        logger.warning("Could not write the crash bundle in %s (%s); see %s", folder, error, path)
        return path


def _made_safe(bundle: Mapping[str, Any]) -> dict[str, Any]:
    # The caller may have added to the bundle, or made it by hand.
    redactor = Redactor(bundle)
    safe: dict[str, Any] = {}
    cut: list[str] = []
    for key, value in bundle.items():
        cuts = redactor.cuts
        if len(safe) < 20:
            redactor.renew()
        part = redactor.value({key: value})
        safe.update(part)
        if redactor.cuts > cuts:
            cut += part or ["further keys"]
    return fit(safe, cut)


def _describe(
    error: object, redactor: Redactor, message_of: Callable[[BaseException], str]
) -> dict[str, Any]:
    raised = error if isinstance(error, BaseException) else None
    return {
        "type": redactor.text(type(error).__name__, 200),
        "message": redactor.text(text_of(error) if raised is None else message_of(raised)),
        "kind": classify_crash(text_of(error) if raised is None else raised),
        "traceback": [] if raised is None else traceback_lines(raised, redactor, message_of),
    }


def _last_rows(metrics: object) -> list[Any]:
    if metrics is None:
        return []
    if isinstance(metrics, Mapping | str | bytes) or not isinstance(metrics, Iterable):
        return [metrics]
    if isinstance(metrics, Sequence):
        return list(islice(reversed(metrics), _TAIL_ROWS))[::-1]
    # An iterator may have no end, and may raise part of the way.
    rows: deque[Any] = deque(maxlen=_TAIL_ROWS)
    with suppress(Exception):
        rows.extend(islice(metrics, 1_000_000))
    return list(rows)


def _redact_rows(rows: list[Any], redactor: Redactor) -> list[Any]:
    newest_first = [redactor.value(row) for row in reversed(rows) if not redactor.spent]
    redactor.cuts += len(rows) - len(newest_first)
    return newest_first[::-1]
