"""Step wrappers that both engines use."""

from functools import wraps
from typing import Any

from vllm_probe.adapters.startup import manual
from vllm_probe.agent.recorder import Describe, Recorder
from vllm_probe.formats.names import EXECUTE
from vllm_probe.timing.layers import timed
from vllm_probe.timing.steps import EXECUTE_EDGE, Call


def with_sync_timer(region: str, call: Call) -> Call:
    """In `sync` mode, a call that waits for the device at both ends and prints its time."""
    settings = manual().settings
    if settings.mode == "sync" and settings.auto:
        return timed(call, manual().unfiltered_timer(region))
    return call


def wrap_whole_step(recorder: Recorder, describe: Describe, call: Call) -> Call:
    """Wrap a call that is a whole step. `describe` gets the pair of its args and kwargs."""
    timed_call = with_sync_timer(EXECUTE, call)

    @wraps(call)
    def step(*args: Any, **kwargs: Any) -> Any:
        begun = recorder.begin(describe, (args, kwargs))
        try:
            if not begun:
                return call(*args, **kwargs)
            result = recorder.steps.run(EXECUTE_EDGE, timed_call, args, kwargs)
        except Exception as error:
            recorder.step_failed(error, begun)
            raise
        recorder.finish()
        return result

    return step
