"""Measures how long tokens wait in the API server."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from vllm_probe.agent.features import Feature
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.metrics.ledger import count_totals
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.segment import Level, Segment
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.counting import count_deliveries
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US

# A healthy API server takes a millisecond or two, and then nothing is saved.
_SAVED_FROM_US = 5_000
_MAX_QUEUED = 65_536
_BATCH_EVERY_S = 0.4
_ROWS_AT_ONCE = 256
# Two hosts' clocks drift apart by less than this share of the time that passes.
_DRIFT = 2e-4
_HANDED_ON = int(Level.HANDED_ON_US)


class Deliveries:
    """`handed_on` is for the event loop, and the rest for the agent's thread."""

    def __init__(
        self,
        identity: Identity,
        segment: Segment,
        outputs: Outputs,
        metrics: Feature,
        wake: Callable[[], None],
    ) -> None:
        # Whether the engines run on this host, and so have its monotonic clock.
        self.share_clock = True
        # The event loop's time in detokenising the outputs that it took last.
        self.detokenize_s = 0.0
        self._identity = identity
        self._segment = segment
        self._outputs = outputs
        self._counters = outputs.counters
        self._metrics = metrics
        self._wake = wake
        self._late_us: dict[int, int] = {}
        # For each engine on another host: the least distance between the clocks, and when it was.
        self._distance_s: dict[int, tuple[float, float]] = {}
        self._rows: deque[Delivery] = deque()
        self._dropped = 0
        self._next_batch_s: float | None = None

    def handed_on(
        self, engine: int, ready_s: float, outputs: int, now_s: float, detokenize_s: float = 0
    ) -> None:
        """The outputs that an engine had ready at `ready_s`, on its own clock, have gone out."""
        late_s = now_s - ready_s
        if not self.share_clock:
            least_s, at_s = self._distance_s.get(engine, (late_s, now_s))
            least_s = min(late_s, least_s + _DRIFT * (now_s - at_s))
            self._distance_s[engine] = least_s, now_s
            late_s -= least_s
        late_us, previous_us = max(0, int(late_s * 1e6)), self._late_us.get(engine, 0)
        self._late_us[engine] = late_us
        if self.share_clock:
            # The engine judges its requests by when their tokens went out.
            if late_us >= _SAVED_FROM_US:
                self._segment.late.post(engine, int(ready_s * 1e6), late_us)
            self._segment.levels[_HANDED_ON] = int(ready_s * 1e6)
        if late_us < _SAVED_FROM_US and previous_us < _SAVED_FROM_US:
            return
        if len(self._rows) >= _MAX_QUEUED:
            self._dropped += 1
            return
        times_us = time.time_ns() // 1000 - late_us, int(ready_s * 1e6)
        self._rows.append(
            Delivery(
                self._identity.run,
                engine,
                *times_us,
                late_us,
                previous_us,
                outputs,
                round(1e6 * detokenize_s),
            )
        )
        if self._next_batch_s is None:
            self._wake()

    def run(self) -> float | None:
        """A task of the agent's. With no late delivery it asks for no wake-up."""
        now_s = time.monotonic()
        if self._next_batch_s is not None and now_s >= self._next_batch_s:
            self._next_batch_s = None
            self.export()
        if self._next_batch_s is None and self._rows:
            self._next_batch_s = now_s + _BATCH_EVERY_S
        return self._next_batch_s and self._next_batch_s - now_s

    def export(self) -> None:
        for left in range(len(self._rows), 0, -_ROWS_AT_ONCE):
            rows = [self._rows.popleft() for _ in range(min(left, _ROWS_AT_ONCE))]
            period = Rows.since(rows[0].time_unix_us, len(rows))
            self._outputs.save(layout.DELIVERIES, rows, period)
            self._metrics.run(partial(self._count, rows))
            dropped, self._dropped = self._dropped, 0
            self._outputs.folder.lose(layout.DELIVERIES, period._replace(number=dropped))

    def _count(self, rows: list[Delivery]) -> None:
        """The engine has counted its own time between these tokens. A long wait is counted too."""
        for row in (row for row in rows if row.late_us >= API_DELAY_FROM_US):
            ranks, added_s = (None, None, row.dp_rank), row.added_us / 1e6
            count_totals(self._counters, count_deliveries(Totals(), [row]), ranks)
            if row.added_us >= API_DELAY_FROM_US:
                self._counters.observe("inter_token_seconds", (), [added_s], [row.outputs], ranks)
