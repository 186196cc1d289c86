"""Divides a request's time, from its arrival to its end, into parts that add up."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats.request import RequestRow

# Each part, in the order shown, with its name for people.
PARTS = {
    "queued": "waiting in the queue",
    "prefill": "its own prefill",
    "decode": "decoding",
    "other_prefills": "other requests' prefills",
    "preempted": "being preempted",
    "stalls": "stalls and waits for a CPU",
    "other": "the API server, and other waits",
}
_TIMES = ("decode_ms", "prefill_ms", "lost_ms")
_SUMMED = (*_TIMES, "prefill_tokens")


class Steps:
    """One engine's rows of `step_times` in order, on its own monotonic clock.

    Each has `lost_ms`: its stall and its wait for a CPU.
    """

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._starts = [row["start_us"] for row in rows]
        self._ends = [row["end_us"] for row in rows]
        self._sums = {key: [0, *accumulate(row[key] or 0 for row in rows)] for key in _SUMMED}

    def during(self, period: Period) -> list[Row]:
        first = bisect_right(self._ends, period.first_us)
        return self._rows[first : bisect_left(self._starts, period.last_us)]

    def total(self, key: str, period: Period) -> float:
        """A step that lies partly in the period counts by that share."""
        return max(0.0, self._until(key, period.last_us) - self._until(key, period.first_us))

    def start_of_last_ended(self, moment_us: int) -> int:
        ended = bisect_right(self._ends, moment_us)
        return int(self._starts[ended - 1]) if ended else 0

    def _until(self, key: str, moment_us: int) -> float:
        ended = bisect_right(self._ends, moment_us)
        total = float(self._sums[key][ended])
        if ended < len(self._rows) and (into_us := moment_us - self._starts[ended]) > 0:
            length_us = self._ends[ended] - self._starts[ended]
            total += (self._rows[ended][key] or 0) * into_us / length_us
        return total


def stages(request: RequestRow, steps: Steps) -> list[tuple[str, Period]]:
    """The request's life, cut where its state changed. The periods do not overlap."""
    arrival_us, end_us = request.monotonic_us, request.monotonic_us + request.end_us
    queued_us, scheduled_us, first_token_us = (
        end_us if after_us is None else min(end_us, arrival_us + after_us)
        for after_us in (request.queued_us, request.scheduled_us, request.first_token_us)
    )
    # The engine takes a request only between steps. Before the last of those it was on its way.
    reached_us = max(arrival_us, steps.start_of_last_ended(queued_us))
    edges = list(
        accumulate((arrival_us, reached_us, queued_us, scheduled_us, first_token_us, end_us), max)
    )
    names = ("arriving", "behind_step", "queued", "prefill", "decode")
    pauses = sorted(Period(arrival_us + a, arrival_us + b) for a, b in request.preempted_us)
    return [
        each
        for name, first_us, last_us in zip(names, edges, edges[1:], strict=False)
        for each in _around(pauses, name, Period(first_us, last_us))
        if each[1].last_us > each[1].first_us
    ]


def _around(pauses: list[Period], name: str, period: Period) -> Iterator[tuple[str, Period]]:
    at_us = period.first_us
    for pause in pauses:
        first_us, last_us = max(at_us, pause.first_us), min(period.last_us, pause.last_us)
        if first_us < last_us:
            yield name, Period(at_us, first_us)
            yield "preempted", Period(first_us, last_us)
            at_us = last_us
    yield name, Period(at_us, period.last_us)


def own_share(request: RequestRow, steps: Steps, period: Period) -> float:
    """How much of the prefill in a period of its `prefill` stage was the request's own."""
    tokens = steps.total("prefill_tokens", period)
    return max(0, min(1, (request.prompt_tokens - request.cached_tokens) / tokens)) if tokens else 1


def waits_in_api_server(request: RequestRow, late: list[Row]) -> tuple[float, float, Row | None]:
    """How many ms its first and its last token waited there, and the step whose token waited most.

    `late` has its engine's rows of `late_steps`, in order.
    """
    first_us = request.monotonic_us + (request.first_token_us or request.end_us)
    last_us, end = request.monotonic_us + request.end_us, itemgetter("end_us")
    own = late[bisect_left(late, first_us, key=end) : bisect_right(late, last_us, key=end)]
    at_ends = {step["end_us"]: step["late_ms"] for step in own[:1] + own[-1:]}
    longest = max(own, key=itemgetter("late_ms"), default=None)
    return at_ends.get(first_us, 0), at_ends.get(last_us, 0), longest


def divide(request: RequestRow, steps: Steps) -> dict[str, float]:
    """Milliseconds for each of PARTS. Time that no step covers is `other`."""
    parts = dict.fromkeys(PARTS, 0.0)
    for stage, period in stages(request, steps):
        decode_ms, prefill_ms, lost_ms = (steps.total(key, period) for key in _TIMES)
        if stage == "arriving":
            continue
        parts["stalls"] += lost_ms
        if stage in ("queued", "preempted"):
            parts[stage] += max(0, (period.last_us - period.first_us) / 1000 - lost_ms)
        elif stage == "prefill":
            own = own_share(request, steps, period)
            parts["prefill"] += decode_ms + own * prefill_ms
            parts["other_prefills"] += (1 - own) * prefill_ms
        else:
            parts["other_prefills"] += prefill_ms
            parts["decode"] += decode_ms if stage == "decode" else 0
    parts = {name: round(ms, 3) for name, ms in parts.items()}
    return parts | {"other": max(0.0, round(request.end_us / 1000 - sum(parts.values()), 3))}
