"""Traces a worker's next steps with torch's profiler, when a file in the launch folder asks."""

import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_probe.agent import capture_files
from vllm_probe.agent.features import Features
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.writer import Writer
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.capture import (
    MAX_EVENTS,
    MAX_SECONDS,
    STEP_ANNOTATION,
    CaptureAnswer,
    CaptureRequest,
    TracedStep,
    TraceFacts,
    read_request,
)
from vllm_probe.formats.names import PHASES, SAMPLE, SERVING_PHASES
from vllm_probe.redact.messages import describe_error
from vllm_probe.timing import profiler
from vllm_probe.timing.layers import LayerWrappers, timed
from vllm_probe.timing.ring import HEAD
from vllm_probe.timing.steps import EXECUTE_EDGE, Call, ReadWork, Steps

# Just under the exporter's period, whose wake-ups it uses.
_LOOK_EVERY_S = 0.3
# One capture's traces take at most this part of the directory's cap.
_SHARE_OF_CAP = 0.5
# A capture begins only at one of these.
_TRACED_PHASES = (*SERVING_PHASES, "unknown")


@dataclass
class Host:
    """What a capture needs to know of the worker. The adapter fills it in."""

    on_gpu: bool = False
    ranks: int = 1
    dtype: str | None = None
    quantization: str | None = None
    own_profiler_is_on: Callable[[], bool] = bool
    # Wrappers that name the model's regions in the trace.
    annotations: "weakref.ref[LayerWrappers] | None" = None


class _Step(NamedTuple):
    number: int
    phase: str
    tokens: int
    # Called only when the trace is saved: during the step, that would show as an idle GPU.
    estimate_work: Callable[[], dict[str, int] | None] | None


@dataclass
class _Tracing:
    request: CaptureRequest
    session: profiler.Session
    began_unix_us: int
    deadline_s: float
    paused_s: float
    # The first is the warm-up.
    steps: list[_Step] = field(default_factory=list)
    ended_by: str | None = None
    events: int | None = None

    def add_pause(self, seconds: float) -> None:
        self.paused_s += seconds

    def limit_reached(self) -> str | None:
        """The limit that ends it before another step. It always has one step after the warm-up."""
        counted = len(self.steps) - 1
        if counted < 1:
            return None
        if counted >= self.request.steps:
            return "steps"
        if self.session.estimate_events(len(self.steps)) >= MAX_EVENTS:
            return "events"
        return "time" if time.monotonic() > self.deadline_s else None


@dataclass(eq=False)
class Captures:
    """The folder's writer arms a capture, the serving thread runs it, and a writer saves it."""

    _steps: Steps
    _read_work: ReadWork
    _process: Process
    _outputs: Outputs
    _threads: Threads
    _features: Features

    def __post_init__(self) -> None:
        self.host = Host()
        self.tracing: _Tracing | None = None
        self._feature = self._features.capture
        self._files = self._features.files
        self._folder = self._outputs.folder
        # Compressing a trace takes seconds, which the records must not wait for.
        self._saver = Writer("capture", self._files, self._threads)
        # The request, and the step from which to trace.
        self._armed: tuple[CaptureRequest, int] | None = None
        self._last_id = ""
        self._look_queued = False
        self._next_look_s = 0.0
        self._step_at_look = self._steps_between_looks = 0

    def run(self) -> None:
        """A task of the agent's. An idle rank does not look, unless a message tells it to."""
        if self._steps.ring.busy and (now_s := time.monotonic()) >= self._next_look_s:
            self._next_look_s, step = now_s + _LOOK_EVERY_S, self._steps.next_step
            self._steps_between_looks, self._step_at_look = step - self._step_at_look, step
            if not self._look_queued:
                self.look()

    def look(self) -> None:
        self._look_queued = True
        self._folder.put(self._feature, self._read_request)

    def before_half(self) -> bool:
        """On the serving thread, before a half of a step. Whether a capture was armed or running.

        While one is, it asks to be called at the next half too.
        """
        if not (self._armed or self.tracing):
            return False
        self._steps.ask_before_work = True
        self._guarded(self._advance)
        return True

    def end(self, why: str = "idle") -> None:
        """On the serving thread: stop tracing now, if it is."""
        if self.tracing:
            self._guarded(partial(self._stop, why))

    def _guarded(self, call: Callable[[], None]) -> None:
        tracing = self.tracing
        try:
            call()
        except Exception as error:
            self._armed = None
            reason = f"the profiler failed with {describe_error(error)}"
            self._answer(self._last_id, "refused", reason, tracing or self.tracing)
            self._feature.fail(error)
            # A profiler that is left on would fill the memory.
            with self._feature:
                if tracing := self._take_tracing():
                    tracing.session.stop()
                    tracing.session.free()

    def _read_request(self, folder: Path) -> None:
        self._look_queued = False
        request = read_request(folder)
        if request is None:
            self._armed = None
        elif request.id != self._last_id and not (self.tracing or self._saver.busy):
            self._last_id, first_step = request.id, self._steps.next_step
            if self.host.ranks > 1:
                # By then the other ranks will have looked too.
                first_step += self._steps_between_looks * 3 // 2 * self._steps.ring.busy
                first_step = capture_files.agree_on_first_step(
                    folder, request.id, self._process.dp_rank or 0, first_step
                )
            self._answer(request.id, "waiting")
            self._armed = request, first_step
            self._steps.ask_before_work = True

    def _advance(self) -> None:
        ring, armed = self._steps.ring, self._armed
        row = ring.row(ring.cells[HEAD])
        phase, is_first_half = PHASES[row.phase], not row.execute_start_ns
        if armed and is_first_half and row.step >= armed[1] and phase in _TRACED_PHASES:
            self._armed = None
            self._start(armed[0])
        if not ((tracing := self.tracing) and is_first_half):
            return
        if limit := tracing.limit_reached():
            self._stop(limit)
        else:
            tokens = row.prefill_tokens + row.decode_tokens
            tracing.steps.append(_Step(row.step, phase, tokens, self._read_work()))

    def _start(self, request: CaptureRequest) -> None:
        began_s, began_unix_us = time.monotonic(), time.time_ns() // 1000
        if began_unix_us > request.expires_unix_us:
            return
        other = "vLLM's profiler" if self.host.own_profiler_is_on() else profiler.other_profiler()
        if other:
            self._answer(request.id, "refused", f"{other} is on. Stop it, and ask again")
            return
        self._answer(request.id, "tracing")
        session = profiler.Session(self.host.on_gpu)
        now_s = time.monotonic()
        self.tracing = _Tracing(
            request, session, began_unix_us, now_s + MAX_SECONDS, now_s - began_s
        )
        self._steps.annotate = self._annotate

    def _annotate(self, edge: int, call: Call) -> Call:
        name = SAMPLE if edge else f"{STEP_ANNOTATION}{self._steps.next_step - 1}"
        call = timed(call, profiler.Annotation(name, self._feature.fail))
        wrappers = self.host.annotations and self.host.annotations()

        def with_regions(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as undo:
                if wrappers:
                    undo.callback(self._remove_regions, wrappers)
                    self._feature.run(partial(self._install_regions, wrappers, edge))
                return call(*args, **kwargs)

        return with_regions

    def _install_regions(self, wrappers: LayerWrappers, edge: int) -> None:
        """Wrap the layers only once their Python is about to run, where the probe sees that.

        Wrapping them for a graph's replay would name nothing, and keep the GPU waiting.
        """
        steps = self._steps
        if edge == EXECUTE_EDGE and not (steps.timing and steps.model_callers):
            wrappers.install()
            return
        wrappers.install(layers_run=False)
        steps.before_layers = partial(self._install_layers, wrappers)

    def _install_layers(self, wrappers: LayerWrappers) -> None:
        with self._feature:
            self._remove_regions(wrappers)
            wrappers.install()

    def _remove_regions(self, wrappers: LayerWrappers) -> None:
        self._steps.before_layers = None
        wrappers.remove()

    def _take_tracing(self) -> _Tracing | None:
        tracing, self.tracing, self._steps.annotate = self.tracing, None, None
        return tracing

    def _stop(self, why: str) -> None:
        began_s, tracing = time.monotonic(), self._take_tracing()
        assert tracing is not None
        tracing.ended_by = why
        tracing.session.stop()
        tracing.add_pause(time.monotonic() - began_s)
        self._saver.put(self._feature, partial(self._save, tracing))

    def _facts(self, steps: list[_Step]) -> TraceFacts:
        """A lone rank that went idle after one step keeps that step, or there would be none."""
        host = self.host
        has_warm_up = host.ranks > 1 or len(steps) > 1
        traced = [
            TracedStep(
                step=step.number,
                phase=step.phase,
                tokens=step.tokens,
                warm_up=has_warm_up and step is steps[0],
                work=(step.estimate_work and step.estimate_work()) or {},
            )
            for step in steps
        ]
        return TraceFacts(
            process=self._process, dtype=host.dtype, quantization=host.quantization, steps=traced
        )

    def _save(self, tracing: _Tracing) -> None:
        capture, process = tracing.request.id, self._process
        path = layout.capture_trace_file(self._folder.path, capture, process.host, process.pid)
        room = int(self._folder.max_bytes * _SHARE_OF_CAP / self.host.ranks)
        try:
            tracing.events = capture_files.save_trace(
                tracing.session, self._facts(tracing.steps), path, room, tracing.add_pause
            )
        except capture_files.TooLargeError as error:
            self._answer(capture, "refused", str(error), tracing)
        except Exception as error:
            self._answer(capture, "refused", f"saving failed with {describe_error(error)}", tracing)
        else:
            self._answer(capture, "saved", None, tracing)
            self._outputs.log.info(f"Saved a capture of {len(tracing.steps)} steps to {path}")
            self._folder.grew()

    def _answer(
        self, capture: str, state: Any, reason: str | None = None, tracing: _Tracing | None = None
    ) -> None:
        answer = CaptureAnswer(id=capture, process=self._process, state=state, reason=reason)
        if tracing:
            answer.began_unix_us = tracing.began_unix_us
            answer.ended_unix_us = time.time_ns() // 1000
            answer.paused_ms = round(1000 * tracing.paused_s, 3)
            answer.ended_by, answer.events = tracing.ended_by, tracing.events
        self._folder.put(self._files, partial(capture_files.write_answer, answer))
