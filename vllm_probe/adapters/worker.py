"""Attaches the probe to one worker object, through its start-up, whatever its engine."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import device as devices
from vllm_probe.adapters import ranks, unrecorded, vendor
from vllm_probe.adapters.capture import prepare_for_captures
from vllm_probe.adapters.model import ModelWatch
from vllm_probe.adapters.patches import Patches
from vllm_probe.adapters.startup import start_agent, startup_phase
from vllm_probe.adapters.startup_times import note_threads, time_worker
from vllm_probe.adapters.table import Entry
from vllm_probe.agent.agent import Agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.timing.steps import Call

WrapSteps = Callable[[Any, Recorder, Patches], None]


def init_device(
    worker: Any, original: Callable[[], Any], wrap_steps: WrapSteps, phases: list[Entry]
) -> Any:
    """Run `original`, after which the device, the process groups and the model runner exist."""
    agent = start_agent("worker", getattr(worker, "vllm_config", worker))
    setattr(worker, unrecorded.PROBLEM, "the probe failed, as that worker's log says")
    if agent is None:
        return original()
    with agent.features.ranks:
        ranks.predict(agent.identity.process, worker.parallel_config, worker.rank)
    with startup_phase(agent, "init_device", agent.failures.error):
        result = original()
        unrecorded.check_table(agent)
        with agent.features.records:
            _attach(worker, agent, wrap_steps, phases)
    return result


def _attach(worker: Any, agent: Agent, wrap_steps: WrapSteps, phases: list[Entry]) -> None:
    device, recorder = devices.device_of(worker), agent.recorder
    # A script may run several engines in turn in one process. They share its recorder.
    if recorder is None:
        with agent.features.ranks:
            ranks.identify(agent)
        recorder = devices.start_recording(
            agent, devices.device_clock(device), _steps_ahead(worker)
        )
        devices.watch_device(agent, device)
        vendor.yield_log_to_vendor_module(agent.log)
    model = ModelWatch(worker, agent, recorder)
    patches = Patches()
    with patches.all_or_none():
        wrap_steps(worker, recorder, patches)
    setattr(worker, unrecorded.PROBLEM, "")
    with agent.features.capture:
        prepare_for_captures(worker, device, recorder.captures, patches)
    if not vendor.is_v0():
        agent.features.startup.run(partial(time_worker, worker))
    for phase in phases:
        if hasattr(worker, phase.name):
            patches.apply(phase, partial(_wrap_phase, agent, model, phase.name), worker)
    if agent.settings.nccl_check:
        with agent.features.all_reduce_check:
            ranks.check_all_reduce(worker, device, agent, recorder)


def _steps_ahead(worker: Any) -> int:
    """The engine keeps a batch in each pipeline stage, and with async scheduling one more."""
    if batches := getattr(getattr(worker, "vllm_config", None), "max_concurrent_batches", None):
        return int(batches)
    scheduling = getattr(worker, "scheduler_config", None)
    stages: int = getattr(worker.parallel_config, "pipeline_parallel_size", 1)
    return stages + bool(getattr(scheduling, "async_scheduling", False))


def _wrap_phase(agent: Agent, model: ModelWatch, phase: str, call: Call) -> Call:
    @wraps(call)
    def in_phase(*args: Any, **kwargs: Any) -> Any:
        with startup_phase(agent, phase, agent.failures.error):
            with model.starting_up():
                result = call(*args, **kwargs)
            with agent.features.layers:
                model.after(phase)
            agent.features.startup.run(partial(note_threads, agent))
        return result

    return in_phase
