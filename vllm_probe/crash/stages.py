"""The stages of a server's start-up, and how to tell from a traceback which one it failed in."""

import re
from collections.abc import Iterable
from typing import Literal

Stage = Literal[
    "arguments", "download", "workers", "weights", "compile", "kv_cache", "graphs", "http",
    "serving",
]  # fmt: skip
# In order, with the words that follow "while".
STAGES: dict[Stage, str] = {
    "arguments": "checking its arguments and the model's config",
    "download": "finding or downloading the model's files",
    "workers": "starting its workers",
    "weights": "loading the weights",
    "compile": "compiling the model and trying its largest batch",
    "kv_cache": "making the KV cache",
    "graphs": "capturing CUDA graphs and warming up",
    "http": "starting its HTTP server, with the engine ready",
    "serving": "serving",
}
BEFORE_SERVING: tuple[Stage, ...] = (*STAGES,)[:-1]

# The first that any frame matches wins. A frame is "file:line in function".
_BY_FRAME: list[tuple[Stage, str]] = [
    ("download", r"huggingface_hub/|modelscope/| in (download_weights\w*|cached_files?)$"),
    ("graphs", r" in (capture_model|compile_or_warm_up_model|_warm_up_model|kernel_warmup)$"),
    ("compile", r" in (profile_run|determine_available_memory|determine_num_available_blocks)$"),
    ("compile", r" in (profile_num_available_blocks|warming_up_model)$"),
    ("kv_cache", r" in (_initialize_kv_caches|_?initialize_cache|initialize_from_config)$"),
    ("weights", r" in (load_model|(load|create)_weights|process_weights_after_loading)$"),
    ("workers", r" in (init_device|init_worker|initialize_ray_cluster|_init_workers_ray)$"),
    ("arguments", r" in (create_engine_config|create_model_config|parse_args|setup_server)$"),
    ("arguments", r" in (add_cli_args|make_arg_parser|subparser_init)$"),
    ("http", r" in (init_app_state|build_app)$"),
    ("serving", r" in (run_busy_loop|engine_step|run_engine_loop|execute_model|sample_tokens)$"),
]
# The probe's own names for a process's part of start-up.
_BY_PHASE: dict[str | None, Stage] = {
    "start_workers": "workers",
    "init_device": "workers",
    "load_model": "weights",
    "determine_available_memory": "compile",
    "determine_num_available_blocks": "compile",
    "initialize_kv_caches": "kv_cache",
    "initialize_cache": "kv_cache",
    "initialize_from_config": "kv_cache",
    "extend_kv_cache": "kv_cache",
    "compile_or_warm_up_model": "graphs",
}


def stage_of_frames(frames: Iterable[str]) -> Stage | None:
    text = "\n".join(frames)
    return next((stage for stage, rule in _BY_FRAME if re.search(rule, text, re.MULTILINE)), None)


def stage_of_phase(startup_phase: str | None) -> Stage | None:
    return _BY_PHASE.get(startup_phase)


def is_later(stage: Stage, than: Stage | None) -> bool:
    order = list(STAGES)
    return than is None or order.index(stage) > order.index(than)
