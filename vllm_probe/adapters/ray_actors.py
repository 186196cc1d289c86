"""Ray's two executors and its data-parallel backend: settings going out, and deaths coming back.

Ray copies an actor class's methods before any plugin loads, so none of those can be patched.
"""

import os
import re
import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import installed, table
from vllm_probe.adapters.patches import Wrap
from vllm_probe.adapters.ranks import predict
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.formats.base import Process
from vllm_probe.timing.steps import Call

# Ray knows at once of an actor that has died. A busy one does not answer at all.
_ASK_S = 0.2
_PID, _ADDRESS = (re.compile(rf"^\s*{name}: (\S+)$", re.MULTILINE) for name in ("pid", "ip"))

# An actor's handle, and the process in it, but for its host and pid.
Actors = list[tuple[Any, Process]]
_executors: "weakref.WeakSet[Any]" = weakref.WeakSet()


def runs_compiled_graph(worker: Any) -> bool:
    """Whether this worker's steps will go straight to its runner."""
    from vllm import envs

    return bool(
        getattr(worker.parallel_config, "use_ray", False)
        and installed.find(table.RUN_COMPILED_GRAPH, imports=False)
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    )


def watch_workers(executor: Any, agent: Agent) -> None:
    """Call it once an executor has started its workers."""
    if getattr(executor, "uses_ray", False):
        _executors.add(executor)
        agent.thread.call(agent.features.crash, agent.failures.follow_exits)


def report_dead_workers(agent: Agent) -> None:
    for executor in list(_executors):
        _report_deaths(agent, partial(_workers, executor))


def _report_deaths(agent: Agent, actors: Callable[[], Actors]) -> None:
    """No process of vLLM's is an actor's parent. On another node only Ray knows of its death."""
    with agent.features.crash:
        if not (agent.failures.is_explained() or agent.peers.stopping()):
            agent.failures.remote_deaths(_dead(actors()))


def _workers(executor: Any) -> Actors:
    handles = getattr(executor, "ray_worker_handles", None)
    actors = [each.actor for each in handles] if handles else getattr(executor, "workers", [])
    found = [(actor, Process(role="worker", host="", pid=0)) for actor in actors]
    for rank, (_, process) in enumerate(found):
        predict(process, executor.parallel_config, rank)
    return found


def _engines(manager: Any) -> Actors:
    actors = [*manager.local_engine_actors, *manager.remote_engine_actors]
    return [
        (actor, Process(role="engine", host="", pid=0, dp_rank=dp_rank))
        for dp_rank, actor in enumerate(actors)
    ]


def _dead(actors: Actors) -> list[Process]:
    ray = sys.modules.get("ray")
    # After Ray has shut down, a call to it would start a new cluster.
    if not (actors and ray and ray.is_initialized()):
        return []
    asked = {actor.__ray_ready__.remote(): process for actor, process in actors}
    dead = []
    for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_ASK_S)[0]:
        try:
            ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            pid, address = _PID.search(str(error)), _ADDRESS.search(str(error))
            # Ray names neither for an actor that never started, or that it only cannot reach.
            if pid and address:
                found = {"pid": int(pid[1]), "host": address[1]}
                dead.append(asked[answer].model_copy(update=found))
    return dead


def _wrap_list_variables(list_variables: Call) -> Call:
    """vLLM still leaves out the names in its ray_non_carry_over_env_vars.json."""

    @wraps(list_variables)
    def with_the_probes(*args: Any, **kwargs: Any) -> Any:
        # As a second positional argument, it would be given twice.
        if len(args) < 2:
            own = {name for name in os.environ if name.startswith("BI100_")}
            kwargs["additional_vars"] = own.union(kwargs.get("additional_vars") or ())
        return list_variables(*args, **kwargs)

    return with_the_probes


def _wrap_stop(actors: Callable[[Any], Actors], stop: Call) -> Call:
    @wraps(stop)
    def marking_stop(self: Any, *args: Any, **kwargs: Any) -> Any:
        agent, error = current_agent(), sys.exc_info()[1]
        if agent is None:
            return stop(self, *args, **kwargs)
        _report_deaths(agent, partial(actors, self))
        # An engine that is an actor tells nobody of its error, and stops its workers in `finally`.
        if isinstance(error, Exception) and agent.identity.process.role == "engine":
            agent.failures.relayed_error(error)
        with agent.orderly_stop({}):
            return stop(self, *args, **kwargs)

    return marking_stop


# For the process that starts data-parallel engines.
ENGINE_WRAPPERS: list[tuple[table.Entry, Wrap]] = [
    (table.LIST_ENGINE_VARIABLES, _wrap_list_variables),
    (table.STOP_RAY_ENGINES, partial(_wrap_stop, _engines)),
]
# Their modules import Ray, so each is patched only in an engine that has loaded it.
EXECUTOR_WRAPPERS: list[tuple[table.Entry, Wrap]] = [
    (table.LIST_WORKER_VARIABLES, _wrap_list_variables),
    (table.STOP_COMPILED_GRAPH, partial(_wrap_stop, _workers)),
    (table.STOP_RAY_V2, partial(_wrap_stop, _workers)),
]
