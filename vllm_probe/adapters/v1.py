"""The V1 engine, with either of its model runners: vLLM 0.10.2 and later."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial, wraps
from multiprocessing.connection import wait
from typing import Any

from vllm_probe.adapters import installed, ray_actors, table, unrecorded, vendor
from vllm_probe.adapters import worker as any_worker
from vllm_probe.adapters.patches import Patches, Wrap, apply_each
from vllm_probe.adapters.scheduler import wrap_scheduler_init
from vllm_probe.adapters.startup import start_agent, startup_phase
from vllm_probe.adapters.v1_steps import wrap_steps
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.timing.steps import Call


def _prepare_worker(worker: Any) -> None:
    """Have the probe attach when this worker's device is set up. Its engine reports a failure."""
    with suppress(Exception):
        if table.INIT_DEVICE.name not in vars(worker) and not vendor.why_unsupported():
            Patches().apply(table.INIT_DEVICE, partial(_wrap_init_device, worker), worker)


def _wrap_init_device(worker: Any, init_device: Call) -> Call:
    @wraps(init_device)
    def attaching_init_device(*args: Any, **kwargs: Any) -> Any:
        original = partial(init_device, *args, **kwargs)
        return any_worker.init_device(worker, original, _wrap_steps, table.STARTUP_PHASES)

    return attaching_init_device


def _wrap_steps(worker: Any, recorder: Recorder, patches: Patches) -> None:
    steps_of = worker.model_runner if ray_actors.runs_compiled_graph(worker) else worker
    wrap_steps(worker, recorder, patches, steps_of)


def _wrap_new_worker(init: Call) -> Call:
    @wraps(init)
    def preparing_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        _prepare_worker(self)

    return preparing_init


def _wrap_init_through_wrapper(init_device: Call) -> Call:
    """A platform plugin's worker need not derive from vLLM's."""

    @wraps(init_device)
    def preparing_init_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        _prepare_worker(self.worker)
        return init_device(self, *args, **kwargs)

    return preparing_init_device


def _wrap_engine_phase(phase: str, call: Call) -> Call:
    @wraps(call)
    def in_phase(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        # A front end gets here too, to run a headless node's workers or an engine in-process.
        agent = current_agent() or start_agent("engine", vllm_config)
        if agent is None:
            return call(self, vllm_config, *args, **kwargs)
        with startup_phase(agent, phase, partial(_report_engine_error, agent)):
            result = call(self, vllm_config, *args, **kwargs)
        # Not as plugins load: a spawned engine has not imported its scheduler by then.
        apply_each([(table.NEW_SCHEDULER, wrap_scheduler_init)])
        unrecorded.check_table(agent)
        return result

    return in_phase


def _wrap_start_workers(start: Call) -> Call:
    in_phase = _wrap_engine_phase("start_workers", start)

    @wraps(start)
    def start_then_check(self: Any, *args: Any, **kwargs: Any) -> None:
        apply_each(each for each in ray_actors.EXECUTOR_WRAPPERS if installed.is_loaded(each[0]))
        in_phase(self, *args, **kwargs)
        if agent := current_agent():
            ray_actors.watch_workers(self, agent)
            unrecorded.check_workers(self, agent)

    return start_then_check


def _report_engine_error(agent: Agent, error: Exception) -> None:
    ray_actors.report_dead_workers(agent)
    agent.failures.relayed_error(error)


def _wrap_send_engine_dead(send: Call) -> Call:
    """Called while the engine handles whatever ended its loop."""

    @wraps(send)
    def report_then_send(*args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        if (agent := current_agent()) and isinstance(error, Exception):
            _report_engine_error(agent, error)
        return send(*args, **kwargs)

    return report_then_send


def _stopping(children: Iterable[Any]) -> AbstractContextManager[None]:
    agent = current_agent()
    if agent is None:
        return nullcontext()
    exit_codes = {}
    with agent.features.crash:
        for child in children:
            # Its pipe closes before it can be reaped: freeing a GPU's memory takes a while.
            if child.exitcode is None and wait([child.sentinel], 0):
                child.join(2)
            exit_codes[child.pid] = child.exitcode
    return agent.orderly_stop(exit_codes)


def _wrap_stop_processes(stop: Call) -> Call:
    @wraps(stop)
    def marking_stop(procs: Any, *args: Any, **kwargs: Any) -> Any:
        with _stopping(procs):
            return stop(procs, *args, **kwargs)

    return marking_stop


def _wrap_executor_shutdown(shutdown: Call) -> Call:
    @wraps(shutdown)
    def marking_shutdown(self: Any) -> Any:
        with _stopping(handle.proc for handle in getattr(self, "workers", None) or ()):
            return shutdown(self)

    return marking_shutdown


def _wrap_worker_termination(ensure: Call) -> Any:
    """After a failed start vLLM ends the other workers with this, and without `shutdown`."""
    return staticmethod(_wrap_stop_processes(ensure))


WRAPPERS: list[tuple[table.Entry, Wrap]] = [
    (table.NEW_WORKER, _wrap_new_worker),
    (table.INIT_THROUGH_WRAPPER, _wrap_init_through_wrapper),
    (table.START_WORKERS, _wrap_start_workers),
    (table.SIZE_KV_CACHE, partial(_wrap_engine_phase, "initialize_kv_caches")),
    (table.ENGINE_DEAD, _wrap_send_engine_dead),
    (table.STOP_EXECUTOR, _wrap_executor_shutdown),
    (table.END_WORKERS, _wrap_worker_termination),
    *((entry, _wrap_stop_processes) for entry in table.STOP_PROCESSES),
    *ray_actors.ENGINE_WRAPPERS,
]
