"""Finds the workers and engines that are suspended or not moving on, for the heartbeat.

A suspended process saves nothing, so without this its folder would read as a healthy run's.
"""

from time import perf_counter_ns

import msgspec

from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.host import host_sample
from vllm_probe.agent.peers import Member, Peers
from vllm_probe.agent.segment import Level, Stamp
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import Waiting
from vllm_probe.formats.host import HostSample

WAITING_FROM_S = 2.0


def is_overdue(member: Member) -> bool:
    """Whether its step has not ended for a while. It reads only shared memory."""
    forward = member.in_flight()
    return max(member.no_step_s or 0, forward.age_s if forward else 0) >= WAITING_FROM_S


class WaitingWatch:
    """For the monitor."""

    def __init__(self, peers: Peers, folder: LaunchFolder) -> None:
        self._peers = peers
        self._folder = folder
        self._suspensions: dict[int, HostSample] = {}

    def look(self) -> list[Waiting]:
        found, suspensions = [], {}
        for member in self._peers.not_stopped():
            if not (member.stamp_ns(Stamp.BECAME_WORKER) or member.stamp_ns(Stamp.BECAME_ENGINE)):
                continue
            suspended = member.suspended
            if not (suspended or is_overdue(member)) or not member.alive:
                continue
            if (state := member.state()) is None:
                continue
            seconds = member.no_step_s
            found.append(
                Waiting(
                    process=state.process,
                    suspended=suspended,
                    in_flight=state.in_flight,
                    no_step_seconds=round(seconds, 3) if seconds else None,
                )
            )
            # A busy process has a timer, by which it measures its own suspension afterwards.
            if suspended and not member.busy:
                now_us, process = perf_counter_ns() // 1000, state.process
                dp_rank = process.dp_rank or member.segment.levels[Level.ENGINE_DP_RANK]
                sample = self._suspensions.pop(member.pid, None) or host_sample(
                    state.run, process, dp_rank, now_us, 0
                )
                sample.period_us = sample.suspended_us = now_us - sample.monotonic_us
                suspensions[member.pid] = sample
        for ended in self._suspensions.values():
            if ended.suspended_us >= WAITING_FROM_S * 1e6 / 2:
                line = msgspec.json.encode(ended) + b"\n"
                self._folder.append(layout.HOST, line, Rows.since(ended.time_unix_us))
        self._suspensions = suspensions
        return found
