"""Runs the ledger in an engine's process, on what the launch's processes post in shared memory."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vllm_probe.agent.metrics.ledger import LedgerMetrics
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.reading import UnreadableError, read_saved
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine, SchedulerStep
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.step import Arrival

# A process posts a sample a little after the period that it covers.
_POSTED_WITHIN_US = 200_000


class LiveLedger:
    """For the agent's thread, except `read_flags`. It sees only this host's workers."""

    def __init__(self, engine: Engine, workers: list[Member], peers: Peers, outputs: Outputs):
        self._engine = engine
        self._workers = workers
        self._rollups = outputs.rollups
        self._ledger = Ledger(self._forward_us)
        self._metrics = LedgerMetrics(outputs.counters, engine.dp_rank)
        self._flags = Flags.of_launch(None, engine)
        # How many interruptions and figures have been read from each process.
        self._read = dict.fromkeys({peers.own.segment, *(each.segment for each in workers)}, 0)
        self._figures_read = dict(self._read)

    @property
    def is_empty(self) -> bool:
        return self._ledger.is_empty

    def read_flags(self, folder: Path) -> None:
        """A job for the folder's writer. Reports read the same file, so their advice agrees."""
        if self._flags.vllm_version is None:
            with suppress(UnreadableError):
                launch = read_saved(Launch, folder / layout.LAUNCH)
                self._flags = Flags.of_launch(launch, self._engine)

    def add_steps(self, rows: list[SchedulerStep]) -> None:
        self._ledger.add_steps(rows)

    def add_arrivals(self, rows: Iterable[RequestRow]) -> None:
        self._ledger.add_arrivals(Arrival.of(row) for row in rows if not row.is_sibling)

    def settle(self, now_us: float) -> None:
        """Every step that ended before this moment must have been added."""
        if self.is_empty:
            return
        for segment, read in self._read.items():
            self._read[segment], interruptions = segment.interruptions_after(read)
            self._ledger.add_interruptions(interruptions)
            self._figures_read[segment], figures = segment.figures_after(
                self._figures_read[segment]
            )
            self._ledger.add_figures(figures)
        if steps := self._ledger.settle(now_us - _POSTED_WITHIN_US):
            self._rollups.add(layout.SCHEDULER, steps)
            self._metrics.count_steps(steps, self._flags, self.is_empty)

    def _forward_us(self, step: int) -> float | None:
        """One rank posts for each pipeline stage."""
        posted = (each.segment.forward_us.get(step) for each in self._workers)
        stages = [us for us in posted if us is not None]
        return sum(stages) if len(stages) >= (self._flags.pipeline_parallel_size or 1) else None
