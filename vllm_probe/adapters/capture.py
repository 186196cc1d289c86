"""Tells a capture about its worker, and keeps it out of the way of vLLM's own profiler."""

import weakref
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Patches
from vllm_probe.agent.capture import Captures, Host
from vllm_probe.timing.steps import Call


def prepare_for_captures(worker: Any, device: Any, captures: Captures, patches: Patches) -> None:
    parallel, model = worker.parallel_config, worker.model_config
    captures.host = Host(
        on_gpu=device.type == "cuda",
        ranks=parallel.world_size * getattr(parallel, "data_parallel_size", 1),
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization,
        own_profiler_is_on=partial(_profiler_is_on, weakref.ref(worker)),
    )
    patches.apply(table.RUN_PROFILER, partial(_wrap_profile, captures), worker)


def _profiler_is_on(worker: "weakref.ref[Any]") -> bool:
    """Also while it waits out a delay, and when it is Proton or CUDA's, which torch cannot see.

    Proton's session for CUDA graphs stays open between profiles.
    """
    profiler = getattr(worker(), "profiler", None)
    return any(getattr(profiler, name, False) for name in ("_active", "has_cuda_graph_session"))


def _wrap_profile(captures: Captures, profile: Call) -> Call:
    """/start_profile would fail during a capture, so the capture gives way."""

    @wraps(profile)
    def end_capture_then_profile(*args: Any, **kwargs: Any) -> Any:
        captures.end("profiler")
        return profile(*args, **kwargs)

    return end_capture_then_profile
