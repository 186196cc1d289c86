"""A V1 worker's step: `execute_model`, and then `sample_tokens` where that returned nothing."""

import weakref
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import batch, table
from vllm_probe.adapters.patches import PATCHES, Patches, name_on
from vllm_probe.adapters.startup import manual
from vllm_probe.adapters.steps import with_sync_timer, wrap_whole_step
from vllm_probe.agent.agent import current_agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.formats.names import EXECUTE, SAMPLE
from vllm_probe.manual import in_startup
from vllm_probe.timing.ring import Batch
from vllm_probe.timing.steps import EXECUTE_EDGE, SAMPLE_EDGE, Call


def has_sampling_half(worker: Any) -> bool:
    """Older releases sample in a step's first half, and a pooling model never does."""
    pooling = getattr(worker.model_config, "runner_type", None) == "pooling"
    return name_on(worker, table.SAMPLE_STEP) is not None and not pooling


def wrap_steps(worker: Any, recorder: Recorder, patches: Patches, steps_of: Any = None) -> None:
    """`steps_of` is the object whose two step methods are called, if that is not the worker."""
    steps_of = worker if steps_of is None else steps_of
    samples_later = has_sampling_half(worker)
    halves = _Halves(recorder, samples_later, getattr(worker, "model_runner", None))
    patches.apply(table.EXECUTE_STEP, halves.wrap_execute, steps_of)
    if samples_later:
        patches.apply(table.SAMPLE_STEP, halves.wrap_sample, steps_of)
    patches.apply(table.IDLE_STEP, partial(wrap_whole_step, recorder, _idle_rank), worker)
    # Most warm-up goes straight to the runner.
    if manual().settings.include_startup:
        warm_up = partial(wrap_whole_step, recorder, _warm_up)
        patches.apply(table.WARM_UP_RUN, warm_up, worker.model_runner)


def _idle_rank(arguments: object) -> Batch:
    return Batch("dummy")


def _warm_up(arguments: object) -> Batch | None:
    return Batch("startup") if in_startup() else None


class _Halves:
    def __init__(self, recorder: Recorder, samples_later: bool, runner: Any) -> None:
        self._recorder = recorder
        self._samples_later = samples_later
        # The step that awaits its second half, and the scheduler's output for it.
        self._step = -1
        self._output: Any = None
        # Weakly: the recorder outlives a script's engine, and must not keep its model.
        of_runner = weakref.ref(runner) if runner else type(None)
        self._particulars = lambda: batch.particulars(self._output, of_runner())
        recorder.read_lengths = lambda: self._output and batch.lengths(self._output)
        config = getattr(runner, "vllm_config", None)
        self._has_connector = getattr(config, "kv_transfer_config", None) is not None
        self._result_types: set[type] = {type(None)}

    def wrap_execute(self, execute: Call) -> Call:
        recorder, steps = self._recorder, self._recorder.steps
        timed_execute = with_sync_timer(EXECUTE, execute)

        @wraps(execute)
        def execute_model(*args: Any, **kwargs: Any) -> Any:
            output = args[0] if args else kwargs.get("scheduler_output")
            begun = recorder.begin(batch.describe, output)
            try:
                if not begun:
                    if recorder.captures.tracing:
                        self._end_capture_if_idle(output)
                    return execute(*args, **kwargs)
                self._output = output
                if self._has_connector:
                    steps.has_prompt = batch.has_prompt(output)
                result = steps.run(EXECUTE_EDGE, timed_execute, args, kwargs)
            except Exception as error:
                recorder.step_failed(error, begun, self._particulars)
                raise
            if result is None and self._samples_later:
                self._step = recorder.half_done = steps.next_step
            else:
                self._finish(result)
            return result

        return execute_model

    def wrap_sample(self, sample: Call) -> Call:
        recorder, steps = self._recorder, self._recorder.steps
        timed_sample = with_sync_timer(SAMPLE, sample)

        @wraps(sample)
        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            # Not so after a first half that failed or was not recorded.
            begun = recorder.half_done == self._step
            try:
                if not begun:
                    return sample(*args, **kwargs)
                result = steps.run(SAMPLE_EDGE, timed_sample, args, kwargs)
            except Exception as error:
                recorder.step_failed(error, begun, self._particulars)
                raise
            self._finish(result)
            return result

        return sample_tokens

    def _end_capture_if_idle(self, output: Any) -> None:
        """Only this thread can stop the profiler, and it may not come back for hours."""
        if self._recorder.features.capture.run(partial(batch.is_last_before_idle, output)):
            self._recorder.captures.end()

    def _finish(self, result: object) -> None:
        self._recorder.finish(self._particulars)
        self._output = None
        if type(result) not in self._result_types:
            self._result_types.add(type(result))
            with self._recorder.features.async_output:
                PATCHES.apply(table.GET_OUTPUT, _wrap_get_output, type(result))


def _wrap_get_output(get_output: Call) -> Call:
    """With async scheduling a device fault surfaces here, on another thread and after the step."""

    @wraps(get_output)
    def reporting_get_output(*args: Any, **kwargs: Any) -> Any:
        try:
            return get_output(*args, **kwargs)
        except Exception as error:
            if (agent := current_agent()) and agent.recorder:
                agent.recorder.output_failed(error)
            raise

    return reporting_get_output
