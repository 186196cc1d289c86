"""The API server's side of an engine: requests sent, outputs handed on, and a fatal error."""

import asyncio
from functools import wraps
from time import monotonic, thread_time
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.api_stages import current_stages
from vllm_probe.adapters.patches import Wrap
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.agent.api_times import post_sending
from vllm_probe.timing.steps import Call

# On the engine's client: the outputs that the handler took last.
_TAKEN = "_vllm_probe_taken"


def _wrap_send(send: Call) -> Call:
    @wraps(send)
    def noted_send(*args: Any, **kwargs: Any) -> Any:
        if (agent := current_agent()) and agent.features.deliveries.on:
            with agent.features.deliveries:
                # Aborts and utility calls go this way too, and have no time of arrival.
                for each in (*args, *kwargs.values()):
                    if arrival_s := getattr(each, "arrival_time", None):
                        post_sending(
                            agent.peers.own.segment.api_us, arrival_s, current_stages.get()
                        )
        return send(*args, **kwargs)

    return noted_send


def _wrap_get_output(get_output: Call) -> Call:
    """The handler asks for more once it has queued a step's outputs for their requests' tasks.

    A callback that is scheduled then runs after those tasks have written them to their sockets.
    So one callback stands for the whole batch.
    """

    @wraps(get_output)
    async def timed_get_output(client: Any, *args: Any, **kwargs: Any) -> Any:
        agent = current_agent()
        if agent is None or not agent.features.deliveries.on:
            return await get_output(client, *args, **kwargs)
        with agent.features.deliveries:
            if taken := vars(client).pop(_TAKEN, None):
                taken += (agent.deliveries.detokenize_s,)
                agent.deliveries.detokenize_s = 0
                asyncio.get_running_loop().call_soon(_handed_on, agent, *taken)
        got = await get_output(client, *args, **kwargs)
        with agent.features.deliveries:
            if got.outputs:
                setattr(client, _TAKEN, (got.engine_index, got.timestamp, len(got.outputs)))
        return got

    return timed_get_output


def _handed_on(
    agent: Agent, engine: int, ready_s: float, outputs: int, detokenize_s: float
) -> None:
    with agent.features.deliveries:
        agent.deliveries.handed_on(engine, ready_s, outputs, monotonic(), detokenize_s)


def _wrap_detokenize(process: Call) -> Call:
    @wraps(process)
    def timed_process(*args: Any, **kwargs: Any) -> Any:
        agent = current_agent()
        if agent is None or not agent.features.deliveries.on:
            return process(*args, **kwargs)
        # The thread's own clock, which a suspension or a wait for a CPU does not move.
        began_s = thread_time()
        result = process(*args, **kwargs)
        agent.deliveries.detokenize_s += thread_time() - began_s
        return result

    return timed_process


def _wrap_propagate_error(propagate: Call) -> Call:
    """After this the server stops in good order, which would otherwise read as a normal stop."""

    @wraps(propagate)
    def report_then_propagate(processor: Any, error: Any, *args: Any, **kwargs: Any) -> Any:
        # A dead engine is reported by itself or by its parent, which know more.
        if (agent := current_agent()) and type(error).__name__ != "EngineDeadError":
            agent.failures.error(error)
        return propagate(processor, error, *args, **kwargs)

    return report_then_propagate


WRAPPERS: list[tuple[table.Entry, Wrap]] = [
    (table.SEND_REQUEST, _wrap_send),
    (table.TAKE_OUTPUTS, _wrap_get_output),
    (table.DETOKENIZE, _wrap_detokenize),
    (table.OUTPUTS_FAILED, _wrap_propagate_error),
]
