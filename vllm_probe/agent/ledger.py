"""Runs the ledger in an engine's process, on what the launch's processes post in shared memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from vllm_probe.agent.metrics.ledger import LedgerMetrics
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.segment import Level, Segment
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.reading import UnreadableError, read_saved
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine, SchedulerStep
from vllm_probe.formats.slo import Slo
from vllm_probe.ledger.finished import Finished
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.requests import Requests
from vllm_probe.ledger.shares import KNOWN_AHEAD_US

# A process posts a sample a little after the period that it covers.
_POSTED_WITHIN_US = 200_000
# A step's tokens are stamped before its end, so that end may follow the last token handed on.
_STEP_ENDS_WITHIN_US = 50_000
# Past this time, the API server is not awaited.
_LONGEST_WAIT_US = 30_000_000


class LiveLedger:
    """For the agent's thread, except `read_flags`. It sees only this host's processes.

    `members` gives those among which the API servers are.
    """

    def __init__(
        self,
        engine: Engine,
        workers: list[Member],
        peers: Peers,
        outputs: Outputs,
        members: Callable[[], list[Member]],
        slo: Slo | None,
    ) -> None:
        self._members = members
        self._engine = engine
        self._workers = workers
        self._slo = slo
        self._rollups = outputs.rollups
        self._ledger = Ledger(self._forward_us, requests=Requests(slo))
        self._metrics = LedgerMetrics(outputs.counters, engine.dp_rank, slo is not None)
        self._flags = Flags.of_launch(None, engine)
        # How many interruptions and figures have been read from each process.
        self._read = dict.fromkeys({peers.own.segment, *(each.segment for each in workers)}, 0)
        self._figures_read = dict(self._read)
        self._late_read: dict[Segment, int] = {}
        # The ends of requests whose last tokens an API server may not have handed on yet.
        self._undelivered: deque[int] = deque()

    @property
    def is_empty(self) -> bool:
        return self._ledger.is_empty

    def read_flags(self, folder: Path) -> None:
        """A job for the folder's writer. Reports read the same file, so their advice agrees."""
        if self._flags.vllm_version is None:
            with suppress(UnreadableError):
                launch = read_saved(Launch, folder / layout.LAUNCH)
                self._flags = Flags.of_launch(launch, self._engine)

    def divide_all(self) -> None:
        """Give every finished request its parts. Call it before the first request is added."""
        self._ledger.requests = Requests(self._slo, divides_all=True)

    def add_steps(self, rows: list[SchedulerStep]) -> None:
        self._ledger.add_steps(rows)

    def add_requests(self, rows: Iterable[RequestRow]) -> None:
        self._ledger.add_requests(rows)

    def await_deliveries(self, ended: Iterable[RequestRow]) -> None:
        if self._ledger.requests.needs_parts:
            self._undelivered += (r.monotonic_us + r.end_us for r in ended if r.finish != "abort")

    def settle(self, now_us: float) -> list[Finished]:
        """Every step that ended before this moment must have been added."""
        if self.is_empty:
            return []
        for segment, read in self._read.items():
            self._read[segment], interruptions = segment.interruptions_after(read)
            self._ledger.add_interruptions(interruptions)
            self._figures_read[segment], figures = segment.figures_after(
                self._figures_read[segment]
            )
            self._ledger.add_figures(figures)
        if self._ledger.requests.needs_parts:
            now_us = self._read_deliveries(now_us)
        if steps := self._ledger.settle(now_us - _POSTED_WITHIN_US):
            self._rollups.add(layout.SCHEDULER, steps)
            self._metrics.count_steps(steps, self._flags, self.is_empty)
        return [done for step in steps if step.finished for done in step.finished]

    def _read_deliveries(self, now_us: float) -> float:
        """Returns how far the ledger may go: a request is judged once its last token is out."""
        segments, ends_us = [member.segment for member in self._members()], self._undelivered
        handed_on_us = max((each.levels[Level.HANDED_ON_US] for each in segments), default=0)
        for segment in segments:
            self._late_read[segment], late = segment.late.after(self._late_read.get(segment, 0))
            self._ledger.requests.late.add(
                (ready_us, us) for dp_rank, ready_us, us in late if dp_rank == self._engine.dp_rank
            )
        # Without an API server on this host, there is nothing to wait for.
        known_us = handed_on_us + _STEP_ENDS_WITHIN_US if handed_on_us else math.inf
        while ends_us and ends_us[0] <= max(known_us, now_us - _LONGEST_WAIT_US):
            ends_us.popleft()
        return min(now_us, ends_us[0] + KNOWN_AHEAD_US) if ends_us else now_us

    def _forward_us(self, step: int) -> float | None:
        """One rank posts for each pipeline stage."""
        posted = (each.segment.forward_us.get(step) for each in self._workers)
        stages = [us for us in posted if us is not None]
        return sum(stages) if len(stages) >= (self._flags.pipeline_parallel_size or 1) else None
