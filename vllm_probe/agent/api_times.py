"""A request's time in the API server, which that process posts and the engine's reads.

Both know a request by vLLM's time of arrival, which is stamped after its body has been read.
"""

import time
from collections.abc import Callable

from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.segment import Times
from vllm_probe.formats.request import API_STAGES, RequestRow
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US

# What is posted: the time from the stamp until the request was sent, the time before the stamp,
# the number of inputs, and then the time of each stage.
SENT, BEFORE_STAMP, INPUTS, _FIRST_STAGE = range(4)


def _key(arrival_s: float, what: int) -> int:
    return round(arrival_s * 1e6) * (_FIRST_STAGE + len(API_STAGES)) + what


class Stages:
    """One HTTP request's time until it is first sent to an engine. For the event loop.

    Stages nest and run side by side, so each moment goes to the latest in API_STAGES that is open.
    """

    __slots__ = ("_began_s", "_open", "_since_s", "_times_s", "inputs", "is_sent", "post_names")

    def __init__(self, post_names: Callable[[float], object] = bool) -> None:
        # It takes a time of arrival, and tells the engine that request's route and group.
        self.post_names = post_names
        self.inputs = 1
        self.is_sent = False
        self._began_s = self._since_s = time.monotonic()
        self._open = [0]
        self._times_s = [0.0] * len(API_STAGES)

    def enter(self, stage: int) -> None:
        self._charge()
        # Reading ends with the first other stage.
        self._open = [*filter(None, self._open), stage]

    def leave(self, stage: int) -> None:
        self._charge()
        self._open.remove(stage)

    def post(self, times: Times, arrival_s: float, sent_s: float) -> None:
        """`sent_s` is the time since the stamp."""
        whole_s, self.is_sent = time.monotonic() - self._began_s, True
        times.put(_key(arrival_s, BEFORE_STAMP), 1e6 * (before_s := max(0, whole_s - sent_s)))
        if self.inputs > 1:
            times.put(_key(arrival_s, INPUTS), self.inputs)
        if 1e6 * whole_s >= API_DELAY_FROM_US:
            for stage, seconds in enumerate([self._times_s[0] or before_s, *self._times_s[1:]]):
                times.put(_key(arrival_s, _FIRST_STAGE + stage), 1e6 * seconds)

    def _charge(self) -> None:
        now_s = time.monotonic()
        if self._open:
            self._times_s[max(self._open)] += now_s - self._since_s
        self._since_s = now_s


def post_sending(times: Times, arrival_s: float, stages: Stages | None) -> None:
    """A request is going to its engine. One HTTP request can make several, as in a beam search."""
    sent_s = max(0, time.time() - arrival_s)
    times.put(_key(arrival_s, SENT), 1e6 * sent_s)
    if stages and not (stages.is_sent and stages.inputs > 1):
        stages.post_names(arrival_s)
    if stages and not stages.is_sent:
        stages.post(times, arrival_s, sent_s)


class PostedTimes:
    """What the API servers on this host have posted."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._members = peers.members()
        self._has_all = False

    def members(self) -> list[Member]:
        """For the agent's thread, once a request has come."""
        if not self._has_all:
            # One of several API servers may have started after the engine.
            self._members, self._has_all = self._peers.members(), True
        return self._members

    def get(self, arrival_s: float, what: int) -> int | None:
        """It only reads memory, so the engine's thread may call it."""
        key = _key(arrival_s, what)
        for member in self._members:
            if (value := member.segment.api_us.get(key)) is not None:
                return value
        return None

    def fill_in(self, row: RequestRow, arrival_s: float, stamp_us: int) -> None:
        """For the agent's thread. `stamp_us` is the time from the row's arrival to vLLM's stamp."""
        if (sent_us := self.get(arrival_s, SENT)) is not None:
            row.sent_us = min(stamp_us + sent_us, row.queued_us)
            if row.sent_us >= API_DELAY_FROM_US and not row.is_sibling:
                stages = range(_FIRST_STAGE, _FIRST_STAGE + len(API_STAGES))
                row.api_us = tuple(self.get(arrival_s, stage) or 0 for stage in stages)
