"""Starts a process's agent from vLLM's configuration, and names the phases of its start-up."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import vllm_probe
from vllm_probe.adapters.flags import flags_of
from vllm_probe.agent import log
from vllm_probe.agent.agent import Agent, join
from vllm_probe.agent.startup import note_span, process_start_s, timed_phase
from vllm_probe.formats.base import Role
from vllm_probe.manual import Manual

_TIMED_AS = {
    "init_device": "devices",
    "load_model": "weights",
    "determine_available_memory": "warm_up",
    "determine_num_available_blocks": "warm_up",
    "compile_or_warm_up_model": "warm_up",
    "initialize_cache": "kv_cache",
    "initialize_from_config": "kv_cache",
    "extend_kv_cache": "kv_cache",
}


def manual() -> Manual:
    found = vllm_probe._manual()
    assert found is not None, "patches are applied only while the probe is on"
    return found


def start_agent(role: Role, config: Any) -> Agent | None:
    """`config` has `model_config`, `parallel_config` and so on. None if the probe cannot start."""
    try:
        return join(manual().settings, role, flags_of(config))
    except Exception as error:
        log.warn_once(f"Could not start, and is off in this process: {error!r:.300}")
        return None


def note_imports(agent: Agent, ended_s: float) -> None:
    with agent.features.startup:
        note_span(agent.state.startup, "imports", process_start_s(), ended_s)


@contextmanager
def startup_phase(agent: Agent, phase: str, report: Callable[[Exception], None]) -> Iterator[None]:
    """Mark the block as a phase of start-up, and `report` an exception before it goes on."""
    process = agent.identity.process
    outer, process.startup_phase = process.startup_phase, phase
    if phase in ("start_workers", "init_device"):
        note_imports(agent, time.monotonic())
    agent.announce()
    try:
        with timed_phase(agent.state.startup, _TIMED_AS.get(phase, "other")):
            yield
    except Exception as error:
        report(error)
        raise
    finally:
        process.startup_phase = outer
        agent.announce()
