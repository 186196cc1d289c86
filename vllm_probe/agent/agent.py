"""The one `Agent` of a process, which holds every part of the probe that runs there."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_probe.agent import inbox
from vllm_probe.agent.blind_spots import BlindSpots, MissingError
from vllm_probe.agent.bundles import Bundles
from vllm_probe.agent.deliveries import Deliveries
from vllm_probe.agent.engine import EngineExporter
from vllm_probe.agent.exporter import Exporter
from vllm_probe.agent.failures import ExitCodes, Failures
from vllm_probe.agent.features import Feature, Features
from vllm_probe.agent.folder import LaunchFolder, UnwritableError
from vllm_probe.agent.gpus import GpuSampler
from vllm_probe.agent.hangs import HangWatch
from vllm_probe.agent.host import HostSampler
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.launch import Identity, find_head, find_launch
from vllm_probe.agent.log import ServerLog
from vllm_probe.agent.manifest import Manifest
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.metrics.exposition import Reading, saved_readings
from vllm_probe.agent.monitor import Monitor
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Peers, remove_dead_launches
from vllm_probe.agent.recorder import Recorder
from vllm_probe.agent.retention import Retention, pruned_size
from vllm_probe.agent.rollups import Rollups
from vllm_probe.agent.segment import Level, Stamp
from vllm_probe.agent.stalls import Stalls
from vllm_probe.agent.state import StatePublisher, save_states
from vllm_probe.agent.thread import AgentThread
from vllm_probe.agent.writer import Writer
from vllm_probe.crash.reserve import release_room
from vllm_probe.crash.verdict import previous_failure
from vllm_probe.formats.base import Role
from vllm_probe.formats.heartbeat import mark_stopping
from vllm_probe.formats.launch import Stopping
from vllm_probe.formats.scheduler import Engine
from vllm_probe.formats.slo import parse_slo
from vllm_probe.redact.harmless import harmless_values
from vllm_probe.redact.messages import describe_error
from vllm_probe.redact.redactor import redact_secrets, redact_value, remember_secrets
from vllm_probe.settings import Settings, unknown_variable_warnings
from vllm_probe.timing.clocks import Clock

if TYPE_CHECKING:
    from vllm_probe.agent.spans import RequestSpans

# A scrape waits this long for the state files of processes that have no shared memory.
_SCRAPE_DISK_S = 0.05


class Agent:
    """Making one starts nothing but the folder's writer; `start` does the rest."""

    def __init__(self, settings: Settings, role: Role, flags: dict[str, Any]) -> None:
        self.settings = settings
        self.launch, self.is_first = find_launch()
        self.head = head = find_head()
        self.identity = Identity.of_this_process(head.launch, role, flags.get("served_model_name"))
        remember_secrets(flags)
        flags = redact_value(harmless_values(flags))

        # Threads, shared memory and the three outputs.
        self.features = features = Features(self._report_fault)
        self.threads = threads = Threads()
        self.peers = peers = Peers(self.launch)
        self.thread = thread = AgentThread(peers.inbox)
        self.counters = counters = Counters(self.thread.wake)
        self.log = ServerLog(settings.log_every, features.log, counters, threads)
        self.folder = folder = LaunchFolder(
            Path(head.working_directory, settings.dir, self.launch).absolute(),
            settings.max_mb * 1_000_000,
            self.identity.process,
            features.files,
            counters,
            threads,
            grew=partial(peers.monitor_inbox.send, inbox.FOLDER_GREW),
            make_room=self._make_room,
        )

        # What every process saves and watches.
        identity = self.identity
        self.manifest = Manifest(identity, head, settings, flags)
        self.rollups = Rollups(folder, identity.process.pid, features.rollups)
        self.outputs = outputs = Outputs(folder, self.rollups, counters, self.log)
        self.state = state = StatePublisher(
            identity, counters, peers, folder, threads, features.state
        )
        self.stalls = Stalls(settings, identity, peers, folder, counters, thread, features.stalls)
        self.deliveries = Deliveries(
            identity, peers.own.segment, outputs, features.metrics, thread.wake
        )
        self.host = HostSampler(identity, peers.own.segment, outputs, thread, self._busy_thread)
        self.blind_spots = BlindSpots(peers, outputs, state, thread, features.state)
        bundles = Bundles(identity, flags, folder, self.log, threads, features.crash)
        self.failures = Failures(
            peers, outputs, state, bundles, thread, features.crash, self.export_now
        )
        self.hangs = HangWatch(
            settings.hang_seconds, peers, outputs, bundles, features.watchdog, self.publish_stacks
        )
        self.monitor = Monitor(
            identity,
            peers,
            folder,
            self.manifest,
            self.failures,
            self.hangs,
            GpuSampler(outputs, thread, threads, features.gpu),
            thread,
            threads,
            features,
            # Ray ends another node's workers without notice, so there a death may be a stop. The
            # engine can tell, and reports it.
            head.is_on_this_host,
        )

        # Only a worker has these, from when its device is known.
        self.recorder: Recorder | None = None
        self.exporter: Exporter | None = None
        # Only a process with a scheduler has one. With one GPU that is the worker's.
        self.engine: EngineExporter | None = None
        # Only an API server with vLLM's tracing on has them.
        self.spans: RequestSpans | None = None

        self._faulty: set[str] = set()
        self._saved_readings: dict[int, Reading] = {}

    def start(self) -> None:
        features = self.features
        self.thread.start(
            self.threads,
            self._answer,
            (features.host, self.host.run),
            (features.stalls, self.stalls.run),
            (features.deliveries, self.deliveries.run),
            (features.monitor, self.monitor.run),
            (features.rollups, self.rollups.run),
            (features.state, self.state.run),
        )
        self.stalls.gc.install()
        self.folder.put(features.manifest, self.manifest.ensure_saved)
        features.crash.run(self.folder.start_fatal_dumps)
        self.announce()
        if not self.peers.shared:
            self.log.warning(
                "/dev/shm is full or missing. Metrics come from the launch folder instead, and "
                "no other process can report this one's death or hang."
            )
        if self.is_first:
            self._greet()
        elif not self.head.is_on_this_host and self.peers.is_first_to_say("hello"):
            self.log.info(f"Recording to {self.folder.path} on {self.identity.process.host}")
            features.pruning.run(remove_dead_launches)

    def start_recording(self, device_clock: Clock, steps_ahead: int | None = None) -> Recorder:
        """Make this process a worker that records forwards."""
        self.recorder = Recorder(
            device_clock,
            steps_ahead,
            self.settings,
            self.identity.process,
            self.peers,
            self.outputs,
            self.failures,
            self.thread,
            self.threads,
            self.features,
        )
        self.exporter = Exporter(
            self.recorder.steps,
            self.settings,
            self.identity,
            self.peers,
            self.outputs,
            self.state,
            self.stalls,
            self.thread,
            self.features,
            self.recorder.device_failed,
        )
        self.thread.add_first_task(self.features.capture, self.recorder.captures.run)
        # Not under `records`: with that off it must still empty the ring, or it would read as hung.
        watch = self.features.slow_forward, self.exporter.watch_forward
        self.thread.set_pace(self.features.exporter, self.exporter.run, watch)
        self.peers.own.segment.stamp(Stamp.BECAME_WORKER)
        return self.recorder

    def start_engine(self, engine: Engine, bare_id: Callable[[str], str]) -> EngineExporter:
        """Make this process save a scheduler's steps. Later engines here share the exporter."""
        if self.engine is None:
            workers = self.peers.workers_of(engine.dp_rank)
            # The workers have agreed on a run, and it need not be this process's.
            if workers and not self.recorder and (state := workers[-1].state()):
                self.identity.run = engine.run = state.run
            self.engine = EngineExporter(
                engine,
                bare_id,
                workers,
                self.peers,
                self.outputs,
                self.features,
                self.thread.wake,
                self.blind_spots if self.settings.auto else None,
                parse_slo(self.settings.slo) if self.settings.slo else None,
            )
            self.thread.add_first_task(self.features.scheduler, self.engine.run)
            self.folder.put(self.features.manifest, self.engine.ensure_saved)
            self.peers.own.segment.levels[Level.ENGINE_DP_RANK] = engine.dp_rank
            self.peers.own.segment.stamp(Stamp.BECAME_ENGINE)
        return self.engine

    def start_tracing(self) -> None:
        """Add requests' parts to the traces of the provider that vLLM has set, if it has."""
        from vllm_probe.agent.spans import RequestSpans, vllms_provider

        if self.spans is None and (provider := vllms_provider()):
            feature, peers = self.features.traces, self.peers
            self.spans = RequestSpans(
                provider, peers.members, self.counters, feature, self.threads, self.thread.wake
            )
            self.thread.add_first_task(feature, self.spans.run)
            provider.add_span_processor(self.spans)
            peers.own.segment.levels[Level.WANTS_PARTS] = 1

    def finish_spans(self) -> None:
        """At a stop: make the spans whose parts have been posted, and wait for that."""
        if self.spans:
            with self.features.traces:
                self.thread.call(self.features.traces, self.spans.export)
                self.spans.wait_until_made()

    def announce(self) -> None:
        """Publish a change to `identity` at once, since the process may die in its next step."""
        self.thread.call(self.features.state, self.state.publish_and_save)
        self.peers.monitor_inbox.send(inbox.MEMBERS_CHANGED)

    def export_now(self) -> None:
        """On the agent's thread: deliver the finished steps without waiting for the batch."""
        if self.exporter:
            self.features.exporter.run(self.exporter.export)
        if self.engine:
            self.features.scheduler.run(self.engine.export)

    def publish_stacks(self) -> None:
        """On the agent's thread. The export comes first: a finished row must not read as stuck."""
        self.export_now()
        self.state.publish_stacks(self.recorder.steps.serving_thread if self.recorder else None)

    def readings(self) -> list[Reading]:
        """What a scrape shows: each process's state from memory, or else from the folder."""
        readings = self.peers.readings()
        if self.peers.some_have_no_segment or not self.peers.shared:
            saved = self.folder.call(self.features.metrics, saved_readings, _SCRAPE_DISK_S)
            self._saved_readings = saved.result or self._saved_readings
        return list((self._saved_readings | readings).values())

    @contextmanager
    def orderly_stop(self, exit_codes: ExitCodes) -> Iterator[None]:
        """Wrap the code with which vLLM ends its processes. It raises only what that code does.

        It marks the stop, and gets every process's last records saved before vLLM kills it.
        `exit_codes` are those of the caller's children, by pid.
        """
        features, peers, evidence = self.features, self.peers, None
        with features.crash:
            if not peers.stopping():
                self.thread.call(features.crash, partial(self.failures.before_stop, exit_codes))
                self._mark_stop()
            evidence = self.thread.call(features.watchdog, self.hangs.before_stop)
            peers.wait_until_saved(peers.members())
        # The engines have now posted their last requests' parts.
        self.finish_spans()
        try:
            yield
        finally:
            with features.crash:
                if evidence:
                    report = partial(self.hangs.report, evidence, ended_by_stop=True)
                    self.thread.call(features.watchdog, report)
                # Their own files may show a forward in flight that has finished since.
                self.folder.call(features.state, partial(save_states, peers.members()))

    def stop(self) -> None:
        """At exit. Most of a server's processes are killed, and never get here."""
        # A worker's own exit says nothing about the launch, unless it is all that there is.
        if self.is_first:
            with self.orderly_stop({}):
                pass
        else:
            self.peers.wait_until_saved([self.peers.own])
        self.thread.stop()
        self.log.close()
        if self.is_first:
            self.folder.call(self.features.files, release_room)
        self.folder.close()
        self.disconnect()
        if self.is_first:
            remove_dead_launches()

    def disconnect(self) -> None:
        """Let go of all that tells others that this process is alive. A forked child must."""
        self.stalls.gc.remove()
        self.monitor.close()
        self.peers.close()

    def _mark_stop(self) -> None:
        self.peers.own.segment.stamp(Stamp.BEGAN_STOP)
        stopping = Stopping(time_unix_us=time.time_ns() // 1000, pid=self.peers.own.pid)
        # First, so that a folder that was moved since the last one is not left to read as killed.
        self.monitor.save_heartbeat()
        self.folder.put(self.features.files, lambda folder: mark_stopping(folder, stopping))

    def _busy_thread(self) -> int | None:
        if self.recorder and self.recorder.steps.ring.busy:
            return self.recorder.steps.serving_thread
        return self.engine.thread if self.engine and self.engine.busy else None

    def _make_room(self, folder: Path) -> None:
        retention = Retention(folder.parent, pruned_size(self.settings.max_mb * 1_000_000))
        self.features.pruning.run(partial(retention.prune, folder))

    def _greet(self) -> None:
        self.log.info(f"Recording to {self.folder.path}")
        for warning in unknown_variable_warnings():
            self.log.warning(warning)
        self.features.pruning.run(remove_dead_launches)
        # It may wait for a while, which the folder's writer must not.
        recall = Writer("recall", self.features.files, self.threads)
        recall.call(self.features.manifest, self._recall_previous_launch)
        recall.close()
        # vLLM may fork next, and a child could inherit standard output's lock in mid-line.
        self.log.drain()

    def _recall_previous_launch(self) -> None:
        if sentence := previous_failure(self.folder.path):
            self.log.warning(sentence)

    def _answer(self, messages: bytes) -> None:
        if inbox.SEND_STACKS in messages:
            self.features.watchdog.run(self.publish_stacks)
        if inbox.LOOK_FOR_CAPTURE in messages and self.recorder:
            self.features.capture.run(self.recorder.captures.look)
        if inbox.SAVE_NOW in messages:
            self.features.state.run(self._save_now)

    def _save_now(self) -> None:
        self.export_now()
        self.features.host.run(self.host.sample)
        self.features.stalls.run(self.stalls.read_passes)
        self.features.deliveries.run(self.deliveries.export)
        if self.engine:
            self.engine.settle(everything=True)
        self.rollups.flush()
        self.state.publish_and_save()
        stamp = partial(self.peers.own.segment.stamp, Stamp.SAVED)
        self.folder.put(self.features.state, lambda _: self.log.after_printing(stamp))

    def _report_fault(self, feature: Feature, error: Exception) -> None:
        """From any thread. Only text is queued, since a traceback would keep tensors alive."""
        outcome = "Its losses are counted" if feature.on else "It is now off"
        failed = f"'{feature.name}' failed with {describe_error(error)}"
        text = f"{failed}. {outcome}; serving goes on."
        warning: str | None = str(error) if isinstance(error, UnwritableError) else text
        if isinstance(error, MissingError):
            self.blind_spots.report_missing(error)
            warning = None
        elif not feature.on and feature in (self.features.records, self.features.exporter):
            lost = f"A worker's forwards are no longer recorded: {failed}."
            self.blind_spots.report("probe_failed", lost)
            warning = None
        self.thread.put(_FAULT_REPORTS, partial(self._count_fault, feature.name, warning))

    def _count_fault(self, feature: str, text: str | None) -> None:
        self.counters.add("errors_total", (feature,))
        if text and feature not in self._faulty:
            self._faulty.add(feature)
            self.log.warning(redact_secrets(text))


# A fault while a fault is being reported has nowhere to go.
_FAULT_REPORTS = Feature("faults", lambda feature, _: setattr(feature, "on", True))

_agent: Agent | None = None


def current_agent() -> Agent | None:
    return _agent


def join(settings: Settings, role: Role, flags: dict[str, Any]) -> Agent:
    """Start this process's agent if it has none, and give it a role."""
    global _agent
    if _agent is None:
        agent = Agent(settings, role, flags)
        try:
            agent.start()
        except Exception:
            agent.thread.stop()
            agent.disconnect()
            raise
        _agent = agent
    _agent.identity.become(role)
    return _agent


def leave() -> None:
    global _agent
    agent, _agent = _agent, None
    if agent is not None:
        agent.stop()


def _forget_in_child() -> None:
    """Threads do not survive a fork. A child that becomes a worker joins afresh."""
    global _agent
    agent, _agent = _agent, None
    if agent is not None:
        agent.disconnect()
        agent.folder.stop_fatal_dumps()


atexit.register(leave)
os.register_at_fork(after_in_child=_forget_in_child)
