"""Times what an API server does with a request before it sends it to an engine."""

from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Wrap
from vllm_probe.agent.agent import current_agent
from vllm_probe.agent.api_times import Stages
from vllm_probe.formats.request import API_STAGES
from vllm_probe.timing.steps import Call

# The HTTP request that the running task serves. The tasks that it starts inherit this.
current_stages: ContextVar[Stages | None] = ContextVar("vllm_probe_stages", default=None)


def _wrap_stage(name: str, call: Call) -> Call:
    stage = API_STAGES.index(name)

    @wraps(call)
    async def in_stage(*args: Any, **kwargs: Any) -> Any:
        if (stages := current_stages.get()) is None:
            return await call(*args, **kwargs)
        stages.enter(stage)
        try:
            return await call(*args, **kwargs)
        finally:
            stages.leave(stage)

    return in_stage


def _wrap_prepare_inputs(has_one_engine: bool, prepare: Call) -> Call:
    """A pooling request's inputs reach the engine one by one, and do not say how many they are."""
    timed_prepare = _wrap_stage("tokenizing", prepare)

    @wraps(prepare)
    async def counting_inputs(*args: Any, **kwargs: Any) -> Any:
        result = await timed_prepare(*args, **kwargs)
        agent, stages = current_agent(), current_stages.get()
        with agent.features.deliveries if agent else nullcontext():
            for each in (*args, *kwargs.values()) if stages and has_one_engine else ():
                if stages and (inputs := getattr(each, "engine_inputs", None)):
                    stages.inputs = len(inputs)
        return result

    return counting_inputs


def wrappers(config: Any) -> list[tuple[table.Entry, Wrap]]:
    stages = [(table.APPLY_TEMPLATE, "template"), (table.TOKENIZE, "tokenizing")]
    if getattr(config.model_config, "is_multimodal_model", False):
        stages += [(table.FETCH_MEDIA, "media"), (table.PROCESS_MEDIA, "media")]
    has_one_engine = config.parallel_config.data_parallel_size == 1
    return [
        *((entry, partial(_wrap_stage, name)) for entry, name in stages),
        (table.PREPARE_INPUTS, partial(_wrap_prepare_inputs, has_one_engine)),
    ]
