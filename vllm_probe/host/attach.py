"""What the plugin does at load: check the settings, and patch classes from one table."""

import importlib
import logging
import sys
from collections.abc import Iterable

import vllm_probe
from vllm_probe.host import frontend, v0, v1
from vllm_probe.host.hooks import PATCHES, Hook
from vllm_probe.process.runtime import name_launch
from vllm_probe.settings import SettingsError
from vllm_probe.sinks import log


def attach() -> None:
    engine = v0 if v0.is_running() else v1
    try:
        vllm_probe._manual()
    except SettingsError as error:
        if engine is v0:
            # V0 logs a plugin's Exception and serves on, unprofiled.
            raise SystemExit(f"vllm-probe: {error}") from None
        raise
    name_launch()
    hooks = (*frontend.hooks(lambda: _apply(engine.HOOKS, import_missing=True)), *engine.HOOKS)
    _apply(hooks, import_missing=False)


def _apply(hooks: Iterable[Hook], *, import_missing: bool) -> None:
    """A process gets the hooks of the modules that it has loaded. One that configures an engine
    gets them all, since it may fork the others, and a forked child loads no plugins."""
    for hook in hooks:
        try:
            if import_missing or hook.module in sys.modules:
                owner = importlib.import_module(hook.module)
                *path, name = hook.attribute.split(".")
                for part in path:
                    owner = getattr(owner, part)
                PATCHES.wrap(owner, name, hook.wrap)
        except Exception as error:
            log.say(
                logging.WARNING,
                f"This vLLM has no {hook.attribute} ({error!r:.200}), so {hook.loss}.",
            )
