"""Reports this process's errors and other processes' deaths, and tells both from a stop."""

import signal
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vllm_probe.agent.bundles import Bundles
from vllm_probe.agent.exit_codes import ExitWatch
from vllm_probe.agent.features import Feature
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.segment import Stamp
from vllm_probe.agent.state import StatePublisher, save_states
from vllm_probe.agent.thread import AgentThread
from vllm_probe.crash.classify import classify_crash
from vllm_probe.crash.death import read_fatal_stack
from vllm_probe.crash.devices import read_own_device
from vllm_probe.crash.memory import AllocatorHistory, save_snapshot
from vllm_probe.crash.serving import death_bundle, error_bundle, nan_bundle
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.state import InFlight, State

_CLEAN_EXITS = (0, -signal.SIGTERM, -signal.SIGINT)
_STOP_MARK_S = 0.8
# Pickling the allocator's history can take this long on a healthy disk.
_SNAPSHOT_S = 1.5

ExitCodes = dict[int, int | None]


@dataclass(eq=False)
class Failures:
    """The methods from `error` to `nan` are for vLLM's threads, and the rest for the agent's.

    The calling thread reads torch's allocator, which no other may enter. It then waits, with a
    deadline, while the agent's thread builds the bundle. No method raises.
    """

    _peers: Peers
    _outputs: Outputs
    _state: StatePublisher
    _bundles: Bundles
    _thread: AgentThread
    _feature: Feature
    _export_now: Callable[[], None]

    def __post_init__(self) -> None:
        self._counters = self._outputs.counters
        self._folder = self._outputs.folder
        self._history: AllocatorHistory | None = None
        self._known: set[Hashable] = set()
        self._exits = ExitWatch()

    def keep_allocator_history(self) -> bool:
        """Have the first out-of-memory error save a snapshot. False if this torch cannot."""
        history = AllocatorHistory()
        self._history = history if history.start() else None
        return self._history is not None

    def error(self, error: Exception, in_flight: InFlight | None = None) -> None:
        with self._feature:
            snapshot = None
            if self._history and classify_crash(error) == "oom":
                snapshot, self._history = self._history.snapshot(), None
            report = partial(self._report_error, error, in_flight, read_own_device(), snapshot)
            self._thread.call(self._feature, report)

    def relayed_error(self, error: Exception) -> None:
        """Report an engine's error, unless it is the echo of a worker's failure, as most are."""
        if not self.is_explained():
            self.error(error)

    def is_explained(self) -> bool:
        """Report any death on this host, and say whether some failure has now been reported."""
        return bool(self._thread.call(self._feature, self._is_explained))

    def remote_deaths(self, dead: list[Process]) -> None:
        for process in dead:
            state = State(run="", time_unix_us=time.time_ns() // 1000, process=process)
            self._thread.call(self._feature, partial(self._report_death, state, None))

    def nan(self, module: str, position: int, in_flight: InFlight) -> None:
        # Only the first: it stays in the KV cache, and turns up in other modules from then on.
        self._thread.put(self._feature, partial(self._counters.add, "crashes_total", ("nan",)))
        if "nan" not in self._known:
            self._known.add("nan")
            report = partial(self._report_nan, module, position, in_flight, read_own_device())
            self._thread.call(self._feature, report)

    def device_error(self, error: Exception, in_flight: InFlight | None) -> None:
        """Report an error from the probe's own use of the device, unless vLLM met it first."""
        if not self._peers.own.stamp_ns(Stamp.REPORTED_FAILURE):
            self._feature.run(partial(self._report_error, error, in_flight, None, None))

    def follow_exits(self) -> None:
        self._exits.follow(member.pid for member in self._peers.not_stopped())

    def report_unexplained_deaths(self) -> None:
        """For a death that no parent has reported: the API server's, or a Ray worker's."""
        if not self._peers.failure_reported():
            dead = self._peers.dead()
            self._report_deaths(dead, {member.pid: self._exits.of(member.pid) for member in dead})

    def before_stop(self, exit_codes: ExitCodes) -> None:
        """vLLM stops the same way whether it was asked to or one of these children died."""

        def suspects() -> list[Member]:
            return [m for m in self._peers.dead() if _died_badly(m, exit_codes.get(m.pid))]

        found = suspects()
        killed = [member for member in found if (exit_codes.get(member.pid) or 0) < 0]
        if found and not killed:
            self._wait_for_stop_mark()
            killed = [] if self._peers.failure_reported() else suspects()
        self._report_deaths(killed, exit_codes)

    def _is_explained(self) -> bool:
        if self._peers.dead():
            self._wait_for_stop_mark()
        self.report_unexplained_deaths()
        return self._peers.failure_reported()

    def _wait_for_stop_mark(self) -> None:
        """Ctrl-C reaches all processes at once, so one may end just before the stop is marked."""
        deadline_s = time.monotonic() + _STOP_MARK_S
        while not self._peers.stopping() and time.monotonic() < deadline_s:
            time.sleep(0.05)

    def _report_error(
        self,
        error: Exception,
        in_flight: InFlight | None,
        own_device: dict[str, Any] | None,
        snapshot: object,
    ) -> None:
        peers, kind = self._peers, classify_crash(error)
        lost_peer = kind in ("nccl", "worker_died")
        if lost_peer or peers.dead():
            self._wait_for_stop_mark()
        # The death has a bundle of its own.
        if peers.stopping() or (lost_peer and (peers.dead() or self._engine_has_reported())):
            return
        self._counters.add("crashes_total", (kind,))
        places = [
            (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)
        ]
        if not self._is_new(kind, (type(error).__name__, *places[-1:])):
            return
        first = not peers.failure_reported() and not peers.dead()
        peers.own.segment.stamp(Stamp.REPORTED_FAILURE)
        state, origin, path = self._own_state(in_flight), self._bundles.origin(), None
        if snapshot is not None:
            process = state.process
            path = layout.process_file(
                origin.folder, "memory", process.host, process.pid, ".snapshot.pickle"
            )
        self._bundles.write(error_bundle(origin, state, error, path, own_device), ends_server=first)
        if path:
            self._folder.call(self._feature, lambda _: save_snapshot(snapshot, path), _SNAPSHOT_S)

    def _engine_has_reported(self) -> bool:
        """As it does of a death on another node, which this process cannot see."""
        peers = self._peers
        return peers.failure_reported() and any(
            member.stamp_ns(Stamp.BECAME_ENGINE) and member.stamp_ns(Stamp.REPORTED_FAILURE)
            for member in peers.members()
            if member is not peers.own
        )

    def _report_nan(
        self, module: str, position: int, in_flight: InFlight, own_device: dict[str, Any] | None
    ) -> None:
        state = self._own_state(in_flight)
        bundle = nan_bundle(self._bundles.origin(), state, module, position, own_device)
        self._bundles.write(bundle, ends_server=False)

    def _report_deaths(self, dead: list[Member], exit_codes: ExitCodes) -> None:
        for member in dead:
            state = member.state()
            # A script that gets SIGTERM runs no code, so its end tells nothing.
            if state and state.process.role != "script":
                self._report_death(state, exit_codes.get(member.pid))
                self._folder.put(self._feature, partial(save_states, [member]))

    def _report_death(self, state: State, exit_code: int | None) -> None:
        if self._is_new("death", (state.process.host, state.process.pid)):
            self._peers.own.segment.stamp(Stamp.REPORTED_FAILURE)
            stack = self._folder.call(self._feature, partial(_fatal_stack, state)).result
            bundle = death_bundle(self._bundles.origin(), state, exit_code, stack or "")
            self._counters.add("crashes_total", (bundle["error"]["kind"],))
            self._bundles.write(bundle, ends_server=True)

    def _own_state(self, in_flight: InFlight | None) -> State:
        self._export_now()
        self._state.publish()
        state = self._peers.own.state()
        assert state is not None, "it has just been published"
        state.in_flight = in_flight
        return state

    def _is_new(self, kind: str, what: Hashable) -> bool:
        if (kind, what) in self._known or not self._bundles.allow(kind):
            return False
        self._known.add((kind, what))
        return True


def _died_badly(member: Member, exit_code: int | None) -> bool:
    if exit_code is not None:
        return exit_code not in _CLEAN_EXITS
    # These mark an orderly stop themselves. Any other has a parent that knows more.
    state = member.state()
    return state is not None and state.process.role in ("api_server", "launcher")


def _fatal_stack(state: State, folder: Path) -> str:
    return read_fatal_stack(layout.fatal_stack_file(folder, state.process.host, state.process.pid))
