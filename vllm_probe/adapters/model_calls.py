"""`model.forward`: every way in which a runner calls its model or replays it."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import PATCHES
from vllm_probe.adapters.steps import with_sync_timer
from vllm_probe.agent.agent import current_agent
from vllm_probe.formats.names import MODEL
from vllm_probe.timing import dynamo
from vllm_probe.timing.steps import Call, ForwardTape, Steps
from vllm_probe.timing.tape import current

# Reads the graph mode and the padded token count from a call's arguments.
ReadPadding = Callable[[tuple[Any, ...], dict[str, Any]], tuple[str, int | None]]


def time_model_calls(runner: Any, steps: Steps) -> None:
    """Patch classes, because a `forward` set on a compiled instance would be traced."""
    manager = getattr(runner, "cudagraph_manager", None)
    calls: list[tuple[Any, table.Entry, ReadPadding]] = [
        # The V1 runner's `model` is a wrapper that replays graphs itself.
        (runner.model, table.CALL_MODEL, _from_context),
        (manager, table.REPLAY_FULL_GRAPH, _from_descriptor),
        (
            getattr(manager, "breakable_cg_runner", None),
            table.REPLAY_BREAKABLE_GRAPH,
            _from_context,
        ),
        (getattr(runner, "ubatch_runner", None), table.RUN_MICROBATCHES, _from_context),
    ]
    for by_size in getattr(runner, "graph_runners", ()):
        calls += [(graph, table.V0_REPLAY_GRAPH, _from_v0_graph) for graph in by_size.values()]
    for caller, entry, read_padding in calls:
        if caller is not None:
            # By object, since a drafter may be of the same class.
            steps.model_callers.add(id(caller))
            PATCHES.apply(entry, partial(_wrap, read_padding), type(caller))


def _wrap(read_padding: ReadPadding, call: Call) -> Call:
    timed_call = with_sync_timer(MODEL, call)

    @wraps(call)
    def model_call(*args: Any, **kwargs: Any) -> Any:
        tape = None if dynamo.tracing() else current.get()
        if type(tape) is not ForwardTape or id(args[0]) not in tape.steps.model_callers:
            return call(*args, **kwargs)
        graph = padded_tokens = None
        try:
            graph, padded_tokens = read_padding(args, kwargs)
            if tape.steps.has_peers:
                tape.steps.note_largest_batch(_largest_batch() or padded_tokens or 0)
        except Exception as error:
            if (agent := current_agent()) and agent.features.padding.on:
                agent.features.padding.fail(error)
        return tape.steps.run_model(graph, padded_tokens, timed_call, args, kwargs)

    return model_call


def _tokens(kwargs: dict[str, Any]) -> int | None:
    positions = kwargs.get("positions")
    return None if positions is None else int(positions.shape[-1])


def _context() -> Any:
    return getattr(sys.modules.get("vllm.forward_context"), "_forward_context", None)


def _largest_batch() -> int | None:
    """A graph's replay has no context. Every engine's batch is then padded to the largest."""
    sizes = getattr(getattr(_context(), "dp_metadata", None), "num_tokens_across_dp_cpu", None)
    return None if sizes is None else int(max(sizes.tolist()))


def _from_context(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, int | None]:
    mode = getattr(_context(), "cudagraph_runtime_mode", None)
    # `_name_` is the enum's documented plain attribute; `name` is a slow property.
    return "none" if mode is None else mode._name_.lower(), _tokens(kwargs)


def _from_descriptor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, int | None]:
    # Before vLLM 0.18 it is given the number itself.
    described = args[1] if args[1:] else kwargs["desc"]
    return "full", int(getattr(described, "num_tokens", described))


def _from_v0_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, int | None]:
    return "full", _tokens(kwargs)
