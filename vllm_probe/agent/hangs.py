"""Notices a forward that does not end, and reports it with all ranks' stacks. Kills nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm_probe.agent.bundles import Bundles
from vllm_probe.agent.features import Feature
from vllm_probe.agent.inbox import SEND_STACKS
from vllm_probe.agent.jobs import Job
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.segment import Stamp
from vllm_probe.agent.state import save_states
from vllm_probe.crash.brief import FAILURE_TAG
from vllm_probe.crash.serving import HUNG_AT_STOP_S, hang_bundle, note_finished
from vllm_probe.crash.stacks import RankStacks
from vllm_probe.formats.names import PHASES
from vllm_probe.stacks import read_from_outside
from vllm_probe.timing.ring import Unfinished

# A rank that takes longer than this to send its stacks is keeping the GIL, or is suspended.
_ANSWER_S = 0.7
_FAILURE_BEFORE_NS = 10 * 10**9


@dataclass(frozen=True)
class Overdue:
    member: Member
    forward: Unfinished

    @property
    def finished(self) -> bool:
        return self.member.segment.ring.has_finished(self.forward)


@dataclass(frozen=True)
class HangEvidence:
    overdue: Overdue
    seconds: float
    ranks: list[RankStacks]


@dataclass(eq=False)
class HangWatch:
    """For the agent's thread only."""

    limit_s: float
    _peers: Peers
    _outputs: Outputs
    _bundles: Bundles
    _feature: Feature
    _publish_own_stacks: Callable[[], None]

    def __post_init__(self) -> None:
        self.look_every_s = min(1.0, self.limit_s / 4)
        self._watched: tuple[int, int] | None = None
        self._watched_s = self._looked_s = 0.0
        self._reported: tuple[Overdue, Job[Path] | None] | None = None

    def look(self, members: list[Member], limit_s: float) -> None:
        """Report the oldest forward among `members`, once it has been watched for `limit_s`."""
        if self._reported:
            self._see_if_finished(*self._reported)
        now_s, overdue = time.monotonic(), _oldest(members)
        watched = (overdue.member.pid, overdue.forward.row.entered_ns) if overdue else None
        # Time in which this process did not run is left out: a suspended server is not hung.
        most_s = 1.5 * self.look_every_s
        if overdue and watched == self._watched:
            self._watched_s += min(now_s - self._looked_s, most_s)
        else:
            self._watched_s = min(overdue.forward.age_s, most_s) if overdue else 0.0
        self._watched, self._looked_s = watched, now_s
        if overdue is None or self._watched_s < limit_s or self._is_reported(overdue):
            return
        # During a stop, whoever began it decides.
        if overdue.member in self._peers.not_stopped():
            self.report(self._gather(overdue), ended_by_stop=False)

    def before_stop(self) -> HangEvidence | None:
        """The stacks, if a stop lands in an old forward, as when a liveness probe ends a hang.

        It is a hang only if the forward then never finishes: the stop may be a graceful drain.
        """
        overdue = _oldest(self._peers.members())
        if overdue is None or overdue.forward.age_s <= HUNG_AT_STOP_S:
            return None
        explained = self._is_reported(overdue) or self._peers.failure_reported()
        return None if explained else self._gather(overdue)

    def report(self, evidence: HangEvidence, *, ended_by_stop: bool) -> None:
        overdue = evidence.overdue
        if overdue.finished or self._is_reported(overdue):
            return
        self._peers.own.segment.stamp(Stamp.REPORTED_HANG)
        self._outputs.counters.add("hangs_total")
        saving = None
        # Its peers wait for ever for a rank that has failed, and that rank's bundle is the news.
        failed_ns = self._peers.latest_ns(Stamp.REPORTED_FAILURE)
        explained = failed_ns and failed_ns > overdue.forward.row.entered_ns - _FAILURE_BEFORE_NS
        if evidence.ranks and not explained and (ended_by_stop or self._bundles.allow("hang")):
            origin, seconds = self._bundles.origin(), evidence.seconds
            bundle = hang_bundle(
                origin, evidence.ranks, seconds=seconds, ended_by_stop=ended_by_stop
            )
            saving = self._bundles.write(bundle, ends_server=not self._peers.failure_reported())
        self._outputs.folder.put(self._feature, partial(save_states, [overdue.member]))
        self._reported = overdue, saving

    def _is_reported(self, overdue: Overdue) -> bool:
        return self._peers.latest_ns(Stamp.REPORTED_HANG) > overdue.forward.row.entered_ns

    def _gather(self, overdue: Overdue) -> HangEvidence:
        """Ask each rank for its stacks, and read from outside those that cannot answer."""
        peers, asked_ns = self._peers, time.perf_counter_ns()
        workers = [m for m in peers.members() if m.stamp_ns(Stamp.BECAME_WORKER) and m.alive]
        for worker in workers:
            if worker is peers.own:
                self._publish_own_stacks()
            else:
                peers.send(worker, SEND_STACKS)
        deadline_s = time.monotonic() + _ANSWER_S
        while silent := [m for m in workers if m.stamp_ns(Stamp.SENT_STACKS) < asked_ns]:
            if time.monotonic() > deadline_s or overdue.finished:
                break
            time.sleep(0.02)
        if overdue.finished:
            return HangEvidence(overdue, 0, [])
        seconds = overdue.forward.age_s
        found = [_rank_stacks(worker, worker in silent) for worker in workers]
        return HangEvidence(overdue, seconds, [rank for rank in found if rank])

    def _see_if_finished(self, overdue: Overdue, saving: Job[Path] | None) -> None:
        if not overdue.finished or self._peers.failure_reported():
            return
        self._reported, seconds = None, overdue.forward.age_s
        if saving:
            self._outputs.folder.put(
                self._feature, partial(_note_finished, saving, round(seconds, 1))
            )
        self._bundles.set_termination_log("")
        tagged = FAILURE_TAG + '{"event": "finished"}'
        self._outputs.log.warning(
            f"The overdue forward finished after all, in {seconds:.0f} s. {tagged}"
        )


def _note_finished(saving: Job[Path], seconds: float, folder: Path) -> None:
    # The writer works in order, so the bundle's own job has run by now.
    if saving.result:
        note_finished(saving.result, seconds)


def _oldest(members: list[Member]) -> Overdue | None:
    """A row that the exporter has not read counts too: its query may be blocked, with the GIL."""
    found = [
        Overdue(member, forward)
        for member in members
        for forward in member.segment.ring.unfinished()
        # A warm-up forward may compile for minutes.
        if PHASES[forward.row.phase] != "startup"
    ]
    found.sort(key=lambda overdue: overdue.forward.row.entered_ns)
    return next((overdue for overdue in found if overdue.member.alive), None)


def _rank_stacks(worker: Member, silent: bool) -> RankStacks | None:
    state = worker.state()
    if state is None:
        return None
    if not silent:
        return RankStacks(state, state.stacks, holds_gil=False)
    text, problem, threads = read_from_outside(worker.pid)
    return RankStacks(state, text, not worker.suspended, problem, threads)
