"""vLLM's configuration as one flat table, for launch.json and the bundles."""

import re
from contextlib import suppress
from enum import Enum
from typing import Any

_SECTIONS = ("model_config", "cache_config", "parallel_config", "scheduler_config", "load_config")
_CHOSEN = {
    "compilation_config": (
        "mode",
        "cudagraph_mode",
        "max_cudagraph_capture_size",
        "max_decode_cudagraph_capture_requests",
    ),
    "speculative_config": ("method", "num_speculative_tokens"),
    "attention_config": ("backend",),
    "lora_config": ("max_loras", "max_cpu_loras", "max_lora_rank"),
    "kv_transfer_config": ("kv_connector", "kv_role"),
}
# These differ between two launches of the same command, and would bury the flags that changed.
_INCIDENTAL = re.compile(r"^_|_(?:port|ip|addr|rank|rank_local|index)$|^rank$|^num_[cg]pu_blocks$")


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return value.name
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value


def flags_of(config: Any) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for section in _SECTIONS:
        for name, value in getattr(getattr(config, section, None), "__dict__", {}).items():
            value = _plain(value)
            if isinstance(value, bool | int | float | str) and not _INCIDENTAL.search(name):
                flags.setdefault(name, value)
    for section, names in _CHOSEN.items():
        for name in names:
            value = getattr(getattr(config, section, None), name, None)
            if value is not None:
                flags[f"{section.removesuffix('_config')}.{name}"] = _plain(value)
    with suppress(Exception):
        # Advice depends on these, and vLLM has no plain setting for them.
        model = config.model_config
        flags["model.kv_heads"] = 1 if model.use_mla else model.get_total_num_kv_heads()
        flags["api_server_count"] = config.parallel_config._api_process_count
    return flags
