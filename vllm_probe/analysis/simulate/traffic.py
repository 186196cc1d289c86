"""The requests of a replay: when they come, which starts they share, and whether clients wait."""

import random
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from statistics import median, median_low, pstdev
from typing import NamedTuple

from vllm_probe.formats.request import RequestRow
from vllm_probe.ledger.finished import as_one, by_request

# A client that waits for its answer sends the next request within the first of these times. At a
# high rate, only the second tells that from chance.
_NEXT_WITHIN_US = (50_000, 10_000)
_MIN_FOLLOWING = 4


class Request(NamedTuple):
    """What the scheduler takes for a request: one sample or prompt of what a client sent."""

    # When the engine can take it, and how long it has been in the API server by then.
    sent_us: float
    in_api_server_us: float
    # The same for all that came in one call.
    call: int
    prompt_tokens: int
    output_tokens: int
    # Its blocks from the first on, as indexes of `Traffic.segments`.
    segments: tuple[int, ...] = ()


class Segment(NamedTuple):
    """Some consecutive KV blocks, which every request has either whole or not at all."""

    blocks: int
    # Whether they were in the cache already, from a request that is not replayed.
    is_cached: bool = False


@dataclass(frozen=True)
class Traffic:
    # In order of arrival.
    requests: list[Request]
    segments: list[Segment]
    # If so many clients each wait for an answer, all later requests come `pause_us` after one.
    clients: int | None = None
    pause_us: float = 0

    @cached_property
    def calls(self) -> list[list[Request]]:
        """The requests as clients sent them. Every count and rate that users see is of these."""
        return [list(own) for _, own in groupby(self.requests, attrgetter("call"))]

    @property
    def per_s(self) -> float:
        span_us = self.requests[-1].sent_us - self.requests[0].sent_us
        return 1e6 * (len(self.calls) - 1) / max(1, span_us)

    def at_rate(self, times: float) -> "Traffic":
        """The same requests in less time, or from more clients."""
        requests = [each._replace(sent_us=each.sent_us / times) for each in self.requests]
        clients = self.clients and max(1, round(self.clients * times))
        return replace(self, requests=requests, clients=clients)

    def among(self, replicas: int) -> list["Traffic"]:
        """Each replica's share, if they take turns. Waiting clients stay with one replica."""
        replicas = min(replicas, self.clients or len(self.calls))
        return [
            replace(
                self,
                requests=[each for call in self.calls[number::replicas] for each in call],
                clients=self.clients and len(range(number, self.clients, replicas)),
            )
            for number in range(min(replicas, len(self.calls)))
        ]

    def steady(self, count: int) -> "Traffic":
        """At least `count` requests that wait for no answer, in one call a second on average.

        They are these, repeated, since a short recording would end before a queue had time to grow.
        Each copy begins at another place in the times between arrivals.
        """
        size, per_s = len(self.calls), self.per_s
        copies = -(-count // len(self.requests))
        times_us = [call[0].sent_us for call in self.calls]
        gaps_us = [per_s * (b - a) for a, b in pairwise(times_us)] + [1e6]
        places = (copy * size // copies for copy in range(copies))
        gaps_us = [gap for place in places for gap in gaps_us[place:] + gaps_us[:place]]
        if self.clients:
            draw = random.Random(0)
            gaps_us = [draw.expovariate(1e-6) for _ in gaps_us]
        requests = [
            each._replace(
                sent_us=sent_us,
                call=number,
                segments=tuple(n + number // size * len(self.segments) for n in each.segments),
            )
            for number, (call, sent_us) in enumerate(
                zip(self.calls * copies, accumulate(gaps_us, initial=0), strict=False)
            )
            for each in call
        ]
        return Traffic(requests, self.segments * copies)


def traffic_of(rows: Sequence[RequestRow], block_tokens: int, caching: bool) -> Traffic:
    """`rows` are in order of arrival, and each has a token of prompt and one of output."""
    paths, segments = _segments(rows, block_tokens) if caching else ([()] * len(rows), [])
    # Where the API server did not say, it takes as long as for requests that found the engine idle.
    least_us = sorted(row.queued_us for row in rows)[len(rows) // 10]
    calls, requests = by_request(rows), list[Request]()
    for number, call in enumerate(calls):
        first = min(call, key=attrgetter("queued_us"))
        before_us = min(first.queued_us, least_us) if first.sent_us is None else first.sent_us
        for row in call:
            sizes = row.prompt_tokens, row.output_tokens, paths[len(requests)]
            requests.append(Request(row.monotonic_us + before_us, before_us, number, *sizes))
    traffic = Traffic(sorted(requests), segments)
    if not (clients := _waiting_clients(list(map(as_one, calls)))):
        return traffic
    pause_us = clients[1] + median(each.in_api_server_us for each in requests)
    return replace(traffic, clients=clients[0], pause_us=pause_us)


def _segments(
    rows: Sequence[RequestRow], block_tokens: int
) -> tuple[list[tuple[int, ...]], list[Segment]]:
    """Each row's path through a tree of shared starts, which ends with its own blocks."""
    # Those of the rows are their places here. A request that is not among them gets a later one.
    places = {row.number: place for place, row in enumerate(rows) if row.number}
    ends = [(row.prompt_tokens + row.output_tokens - 1) // block_tokens for row in rows]
    parents: list[int | None] = [None] * len(rows)
    shared, cached = [0] * len(rows), dict[int, int]()
    for place, row in enumerate(rows):
        # Older rows say only how much was found, so that is taken for a start of their own.
        key, tokens = -1 - place, 0 if row.number else row.cached_tokens
        if row.shares_with and 0 < row.shares_with < (row.number or 0):
            key, tokens = row.shares_with, row.shared_tokens
        # The last token of a prompt is always computed.
        if blocks := min(tokens, row.prompt_tokens - 1) // block_tokens:
            if key not in places:
                places[key] = len(ends)
                cached[len(ends)] = row.cached_tokens // block_tokens
                ends.append(0)
                parents.append(None)
                shared.append(0)
            parents[place], shared[place] = places[key], blocks
    # The blocks at which each request's own part is cut.
    cuts: dict[int, set[int]] = defaultdict(set)
    for place, parent in enumerate(parents):
        while parent is not None and shared[parent] >= shared[place]:
            parents[place] = parent = parents[parent]
        if parent is not None:
            cuts[parent].add(shared[place])
    segments: list[Segment] = []
    # For each request: its segments, and the block at which each ends.
    paths: dict[int, tuple[tuple[int, ...], list[int]]] = {}
    for place in sorted(range(len(ends)), key=shared.__getitem__):
        path, edges = tuple[int, ...](), list[int]()
        if (parent := parents[place]) is not None:
            inherited = bisect_right(paths[parent][1], shared[place])
            path, edges = paths[parent][0][:inherited], paths[parent][1][:inherited]
        own = sorted({shared[place], ends[place], cached.get(place, 0)} | cuts[place])
        for first, end in pairwise(each for each in own if each >= shared[place]):
            path, edges = (*path, len(segments)), [*edges, end]
            segments.append(Segment(end - first, end <= cached.get(place, 0)))
        paths[place] = path, edges
    return [paths[place][0] for place in range(len(rows))], segments


def _waiting_clients(rows: Sequence[RequestRow]) -> tuple[int, float] | None:
    """How many clients there are, and how soon each sends again, if they wait for their answers.

    Then nearly every request comes just after another's end. At a high rate many do by chance, but
    then as many end just after another's arrival.
    """
    arrivals = [row.monotonic_us for row in rows]
    ends = sorted(row.monotonic_us + row.end_us for row in rows)
    in_flight = [1 + n - bisect_right(ends, at_us) for n, at_us in enumerate(arrivals)]
    clients = median_low(in_flight[len(rows) // 2 :])
    later = len(rows) - clients
    for within_us in _NEXT_WITHIN_US:
        pauses_us = _lags(ends, arrivals, within_us)
        unmatched, by_chance = later - len(pauses_us), later - len(_lags(arrivals, ends, within_us))
        if (
            len(pauses_us) >= max(_MIN_FOLLOWING, 0.8 * later)
            and 4 * max(0, unmatched) < by_chance
            # Requests that come by the clock, and all take as long, also follow each other's ends.
            and pstdev(pauses_us) <= pstdev(b - a for a, b in pairwise(arrivals))
        ):
            return clients, median(pauses_us)
    return None


def _lags(causes: list[int], effects: list[int], within_us: int) -> list[int]:
    """How long after a cause each effect came, for those that came soon after one not yet used."""
    left, lags = deque(causes), []
    for at_us in effects:
        while left and left[0] < at_us - within_us:
            left.popleft()
        if left and left[0] <= at_us:
            lags.append(at_us - left.popleft())
    return lags
