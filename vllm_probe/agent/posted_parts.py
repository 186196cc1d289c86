"""Each finished request's parts, which an engine posts for the API server that traces it.

Both know a request by vLLM's time of arrival, in the form that its span starts with.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_probe.agent.gil import give_way
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.segment import Posts
from vllm_probe.causes import FEATURES
from vllm_probe.formats.request import RequestRow
from vllm_probe.ledger.finished import Finished
from vllm_probe.ledger.request_parts import SUMS, by_sum, main_cause

# The `what` of `vllm_probe_dropped_total` for a request whose trace lacks our spans.
DROPPED = "traces"
_MAX_OPEN = 65_536


class Parts(NamedTuple):
    """A text that does not apply is empty."""

    # When the API server began to read it.
    time_unix_us: int
    dp_rank: int
    # By the names of SUMS, in their order.
    sums_us: dict[str, int]
    main_cause: str
    cause: str
    met: bool | None
    missed_by: str

    @property
    def total_us(self) -> int:
        return sum(self.sums_us.values())

    @classmethod
    def of_entry(cls, entry: tuple[Any, ...]) -> "Parts":
        """From what `PartsPoster` posted, whose first value is the time of arrival."""
        _, time_unix_us, dp_rank, main, met, cause, missed_by, *sums_us = entry
        return cls(
            time_unix_us,
            dp_rank,
            dict(zip(SUMS, sums_us, strict=True)),
            list(SUMS)[main],
            cause.rstrip(b"\0").decode(),
            None if met < 0 else bool(met),
            missed_by.rstrip(b"\0").decode(),
        )


class PartsPoster:
    """For the agent's thread in an engine's process."""

    def __init__(self, posts: Posts, counters: Counters) -> None:
        self._posts = posts
        self._counters = counters
        # By the rows' `monotonic_us`, which a request's samples and inputs share.
        self._arrivals_ns: OrderedDict[int, int] = OrderedDict()

    def expect(self, arrivals: Iterable[tuple[RequestRow, float]]) -> None:
        """Each row comes with vLLM's time of arrival."""
        for row, arrival_s in arrivals:
            if not row.is_sibling:
                self._arrivals_ns[row.monotonic_us] = int(arrival_s * 1e9)
        while len(self._arrivals_ns) > _MAX_OPEN:
            self._arrivals_ns.popitem(last=False)

    def post(self, finished: Iterable[Finished]) -> None:
        for done in finished:
            give_way()
            arrival_ns = self._arrivals_ns.pop(done.row.monotonic_us, None)
            if arrival_ns is None or done.parts_us is None:
                self._counters.drop(DROPPED)
                continue
            main, cause = main_cause(done.parts_us, FEATURES)
            self._posts.post(
                arrival_ns,
                done.row.time_unix_us,
                done.row.dp_rank,
                list(SUMS).index(main),
                -1 if done.met is None else done.met,
                (cause or "").encode(),
                (done.missed_by or "").encode(),
                *map(round, by_sum(done.parts_us).values()),
            )
