"""What a worker's step wrappers call, whatever the engine. It all runs on the serving thread."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Any

from vllm_probe.agent.capture import Captures
from vllm_probe.agent.failures import Failures
from vllm_probe.agent.features import Features
from vllm_probe.agent.inbox import WORK_BEGAN
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Peers, describe_in_flight
from vllm_probe.agent.segment import Stamp
from vllm_probe.agent.thread import AgentThread
from vllm_probe.crash.nan import NanCheck
from vllm_probe.formats.base import Process
from vllm_probe.formats.names import SERVING_PHASES
from vllm_probe.formats.state import InFlight
from vllm_probe.settings import Settings, in_vendor_warm_up
from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.clocks import Clock, CudaClock, HostClock
from vllm_probe.timing.graphs import GraphTiming
from vllm_probe.timing.ring import BUSY, HEAD, RUNNING, TAIL, Batch, Unfinished
from vllm_probe.timing.steps import EXECUTE_EDGE, Steps

# Reads the batch from a step's input; None if the step is no forward.
Describe = Callable[[Any], Batch | None]
# Gives InFlight's optional fields. It is asked only after a failure.
Particulars = Callable[[], dict[str, Any]]

_UNKNOWN_BATCH = Batch("unknown")


@dataclass(eq=False)
class Recorder:
    """Nothing here raises, except to pass on the exception of the call that it wraps.

    `steps_ahead` is the most steps that the engine lets the host launch before the first of them
    has finished on the device, if that is known.
    """

    device_clock: Clock
    _steps_ahead: int | None
    _settings: Settings
    _process: Process
    _peers: Peers
    _outputs: Outputs
    _failures: Failures
    _thread: AgentThread
    _threads: Threads
    features: Features

    def __post_init__(self) -> None:
        self.steps = Steps(
            self._peers.own.segment.ring,
            # In sync mode each timer waits for the device, so the host's time is the device's.
            HostClock() if self._settings.mode == "sync" else self.device_clock,
            CaptureGate(),
            detail_every=self._settings.detail_every,
            before_work=self._before_work,
            layers_failed=self.features.layers.fail,
            read_work=self._read_work,
        )
        self.captures = Captures(
            self.steps, self._read_work, self._process, self._outputs, self._threads, self.features
        )
        # The adapter sets these. The first copies the lengths of the batch that is running, if
        # one is, and the second estimates FLOPs and bytes from that copy.
        self.read_lengths: Callable[[], Any] = bool
        self.estimate_work: Callable[[Any], dict[str, int]] | None = None
        self.steps.timing = self._settings.auto
        # The step whose first half has run, while its second may still come.
        self.half_done: int | None = None
        self._cells = self.steps.ring.cells
        self._serving = False
        # Until the first forward that serves, which ends any warm-up, and with the NaN check.
        self._needs_checks = True
        # Set when a model asks for timing inside its CUDA graphs.
        self.graphs: GraphTiming | None = None
        self._nan_check: weakref.ref[NanCheck] | None = None

    def check_for_nans(self, check: NanCheck) -> None:
        """The reference is weak, or it would keep a discarded model's weights on the device."""
        self._nan_check, self._needs_checks = weakref.ref(check), True

    def begin(self, describe: Describe, work: Any) -> bool:
        """Start a forward. False where the call is no forward, or is not to be recorded."""
        entered_ns = perf_counter_ns()
        if self._cells[RUNNING]:
            return False
        if self.half_done is not None:
            self.finish()
        try:
            batch = describe(work) if self.features.batch.on else _UNKNOWN_BATCH
            if batch is None:
                return False
            if self._needs_checks or self._process.startup_phase:
                return self._begin_with_checks(batch, entered_ns)
            self.steps.begin(batch, entered_ns)
            return True
        except Exception as error:
            self.features.batch.fail(error)
            return self._begin_with_checks(_UNKNOWN_BATCH, entered_ns)

    def finish(self, particulars: Particulars = dict) -> None:
        self.half_done = None
        self.steps.finish()
        if self._nan_check is not None:
            self.features.nan_check.run(partial(self._report_nan, particulars))

    def run_watched(self, phase: str, call: Callable[[], Any]) -> Any:
        """Run start-up work that makes no record, but that should be reported if it hangs."""
        self.steps.begin(Batch(phase), perf_counter_ns())
        # It takes no step's number, since not every rank need run it.
        try:
            result = self.steps.run(EXECUTE_EDGE, call, (), {})
            self.steps.finish()
            return result
        finally:
            self.steps.next_step -= 1

    def step_failed(self, error: Exception, begun: bool, particulars: Particulars = dict) -> None:
        """Report an exception from a step, before it goes on."""
        self.half_done = None
        head = self._cells[HEAD]
        self._report(
            error,
            Unfinished(head, self.steps.ring.row(head), "host") if begun else None,
            particulars,
        )

    def output_failed(self, error: Exception) -> None:
        """Report an exception from waiting for a step's output, after the host has left it."""
        self._report(error, self._oldest_on_device(), dict)

    def device_failed(self, error: Exception) -> None:
        """On the agent's thread. On most ranks no code of vLLM's may ever see this error."""
        forward = self._oldest_on_device()
        self._failures.device_error(error, describe_in_flight(forward) if forward else None)

    def count_overwritten_replay(self) -> None:
        self._thread.put(self.features.graphs, partial(self._outputs.counters.drop, "replays"))

    def _begin_with_checks(self, batch: Batch, entered_ns: int) -> bool:
        if self._process.startup_phase is not None or in_vendor_warm_up():
            if not self._settings.include_startup:
                return False
            batch = batch._replace(phase="startup")
        elif not self._serving:
            self._serving, self._needs_checks = True, self._nan_check is not None
            self._peers.own.segment.stamp(Stamp.BEGAN_SERVING)
        if self._nan_check and batch.phase in SERVING_PHASES and (check := self._nan_check()):
            check.begin(batch.prefill_tokens + batch.decode_tokens)
        self.steps.begin(batch, entered_ns)
        return True

    def _before_work(self) -> None:
        """Runs at the first step after idleness, every few seconds, and throughout a capture."""
        if not self._cells[BUSY]:
            self._cells[BUSY] = 1
            self._thread.wake()
            # From this thread, because the step may keep the GIL and never return.
            self._peers.monitor_inbox.send(WORK_BEGAN)
        # In a trace, reading the allocator at each half would show as an idle GPU.
        if not self.captures.before_half():
            self._read_allocator()

    def _read_work(self) -> Callable[[], dict[str, int] | None] | None:
        feature, estimate = self.features.estimates, self.estimate_work
        if estimate is None or not (lengths := feature.run(self.read_lengths)):
            return None
        return partial(feature.run, partial(estimate, lengths))

    def _read_allocator(self) -> None:
        """Only the serving thread may enter torch's allocator: see crash/devices.py."""
        clock, feature = self.device_clock, self.features.allocator
        if isinstance(clock, CudaClock) and feature.on:
            with feature:
                stats = clock.cuda.memory_stats_as_nested_dict(clock.device)
                self._thread.put(feature, partial(self._count_memory, stats))

    def _count_memory(self, stats: dict[str, Any]) -> None:
        for state in ("allocated", "reserved"):
            if held := stats.get(f"{state}_bytes"):
                self._outputs.counters.set("device_memory_bytes", (state,), held["all"]["current"])

    def _oldest_on_device(self) -> Unfinished | None:
        """The oldest forward that was not seen to finish, of those that can be unfinished.

        After a device error every event raises, so the ring alone would name a forward that
        finished up to a batch ago.
        """
        head, tail, running = self._cells[HEAD], self._cells[TAIL], self._cells[RUNNING]
        begun = head + bool(running or self.half_done is not None)
        position = min(max(tail, begun - (self._steps_ahead or begun)), begun - 1)
        return Unfinished(position, self.steps.ring.row(position), "device") if begun else None

    def _report(
        self, error: Exception, forward: Unfinished | None, particulars: Particulars
    ) -> None:
        # During start-up vLLM may handle it. If not, the start-up phase reports it.
        if self._process.startup_phase is None:
            self._failures.error(error, self._describe(forward, particulars) if forward else None)

    def _report_nan(self, particulars: Particulars) -> None:
        check = self._nan_check and self._nan_check()
        if check and (module := check.first_bad_module()):
            last = self._cells[HEAD] - 1
            in_flight = self._describe(
                Unfinished(last, self.steps.ring.row(last), "host"), particulars
            )
            self._failures.nan(module, check.position, in_flight)

    def _describe(self, forward: Unfinished, particulars: Particulars) -> InFlight:
        return describe_in_flight(forward).model_copy(update=self.features.batch.run(particulars))
