"""A worker's device: its clock, its graph captures, and what else is read from it."""

from dataclasses import replace
from functools import partial
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import PATCHES
from vllm_probe.agent.agent import Agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.gpu.nvml import device_uuid, is_confidential
from vllm_probe.timing.clocks import Clock, CudaClock, HostClock, cuda_clock

# From torch 2.14, a caller can end a capture with this and never call `capture_end`.
_END_IN_TWO_CALLS = replace(
    table.END_CAPTURE,
    places=(table.Place("torch.cuda", "CUDAGraph.capture_end_pre"),),
    optional=True,
)


def device_of(worker: Any) -> Any:
    import torch

    return torch.device(getattr(worker, "device", None) or worker.device_config.device)


def device_clock(device: Any) -> Clock:
    """Go by the device's type, since vLLM's CPU build replaces torch's events with dummies."""
    import torch

    if device.type != "cuda":
        return HostClock()
    return cuda_clock(torch, torch.cuda.current_device() if device.index is None else device.index)


def start_recording(agent: Agent, clock: Clock, steps_ahead: int | None = None) -> Recorder:
    """Give the agent a recorder that stays away from graph captures."""
    recorder = agent.start_recording(clock, steps_ahead)
    if isinstance(clock, CudaClock):
        gate, graph_class = recorder.steps.gate, clock.cuda.CUDAGraph
        with agent.features.records, PATCHES.all_or_none():
            PATCHES.apply(table.END_CAPTURE, gate.wrap_end, graph_class)
            PATCHES.apply(_END_IN_TWO_CALLS, gate.wrap_end, graph_class)
            PATCHES.apply(table.BEGIN_CAPTURE, partial(gate.wrap_begin, clock), graph_class)
        recorder.steps.timing &= agent.features.records.on
    return recorder


def watch_device(agent: Agent, device: Any) -> None:
    if device.type not in ("cuda", "cpu"):
        agent.log.warning(
            f"There is no device clock for {device.type}, so times are the host's: how long it "
            "took to launch the work, and not to do it."
        )
    if device.type != "cuda":
        return
    if agent.settings.memory_snapshot and not agent.failures.keep_allocator_history():
        agent.log.warning("This torch keeps no allocator history, so there is no snapshot.")
    # The node's monitor samples the GPU once this has been published.
    agent.identity.process.gpu_uuid = uuid = agent.features.gpu.run(partial(device_uuid, device))
    if not uuid:
        agent.log.info(
            "NVML cannot read this GPU, as on ROCm: no clocks, throttling or ECC errors."
        )
    elif agent.settings.mode != "sync" and agent.features.gpu.run(is_confidential):
        text = (
            "This GPU is in confidential-computing mode, where CUDA events can read wrong times. "
            "Do not rely on the times of forwards and layers. The engine's times between tokens "
            "are the host's, and are right."
        )
        agent.blind_spots.report("unreliable_times", text, no_records=False)
