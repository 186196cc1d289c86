"""Regions for the work that LoRA, a KV connector and an encoder add to a worker's step.

Each is wrapped only on a server that has the feature, and timed only in a step that uses it.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Patches
from vllm_probe.adapters.startup import manual
from vllm_probe.formats import names
from vllm_probe.timing.layers import timed
from vllm_probe.timing.steps import Call, Steps


def time_features(worker: Any, steps: Steps) -> None:
    """Call it once the worker has its model and its KV cache."""
    runner, config, patches = worker.model_runner, worker.vllm_config, Patches()
    if manager := getattr(runner, "lora_manager", None):
        slots = manager._adapter_manager
        patches.apply(table.READ_ADAPTER, partial(_wrap, names.LORA_READ, None), manager)
        copies = partial(_is_copied, slots._active_adapters)
        patches.apply(table.ACTIVATE_ADAPTER, partial(_wrap, names.LORA_COPY, copies), slots)
    if encoder := getattr(getattr(runner, "model_state", None), "encoder_runner", None):
        patches.apply(table.RUN_ENCODER, partial(_wrap, names.ENCODER, None), encoder)
    elif config.model_config.is_multimodal_model:
        patches.apply(table.RUN_ENCODER, partial(_wrap, names.ENCODER, _has_media), runner)
    if config.kv_transfer_config is not None:
        from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

        # They are called in every step, and have work only in one that has a prompt.
        in_prompts = partial(_wrap, names.KV_TRANSFER, lambda *_: steps.has_prompt)
        for entry in table.TRANSFER_KV if has_kv_transfer_group() else ():
            patches.apply(entry, in_prompts, get_kv_transfer_group())
    # Without experts, data-parallel engines do not step together.
    has_peers = config.parallel_config.data_parallel_size > 1
    steps.has_peers = has_peers and getattr(config.model_config, "is_moe", True)


def _is_copied(active: Any, lora_id: object = None, *_: object) -> bool:
    return lora_id not in active


def _has_media(output: Any = None, *_: object) -> bool:
    return bool(getattr(output, "scheduled_encoder_inputs", None))


def _wrap(region: str, has_work: Callable[..., bool] | None, call: Call) -> Call:
    timed_call = timed(call, manual().unfiltered_timer(region))

    @wraps(call)
    def in_region(*args: Any, **kwargs: Any) -> Any:
        return (timed_call if has_work is None or has_work(*args) else call)(*args, **kwargs)

    return in_region
