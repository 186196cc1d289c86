"""Adds up what the ledger left in rollups."""

from collections.abc import Iterable
from functools import partial

import msgspec

from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import ApiDelays, HostTimes, Rollup, Steps
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.stall import Stall
from vllm_probe.formats.totals import FREEZE_US, Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.counting import count_stalls
from vllm_probe.ledger.slow_rule import is_slow
from vllm_probe.ledger.step import is_throttled
from vllm_probe.wording import date_and_time


class RollupReader:
    """A `Reader`. Rollups do not hold `stalls`, so those come from their own files."""

    write_time = staticmethod(partial(date_and_time, seconds=True))

    def __init__(self, rollups: list[Rollup], flags: Flags, stalls: Iterable[Stall] = ()) -> None:
        self.flags = flags
        self.totals = totals = count_stalls(Totals(), stalls)
        hosts = [(r, r.read(HostTimes)) for r in rollups if r.series == layout.HOST]
        for rollup in rollups:
            if rollup.series == layout.DELIVERIES:
                delays = rollup.read(ApiDelays)
                totals.merge(delays.ledger)
                if delays.added.count and not delays.ledger.parts:
                    totals[parts.API_OUTPUT].add(1000 * delays.added.total_ms)
                    totals[parts.API_OUTPUT].note(Wait(rollup.first_us, delays.max_late_us))
            elif rollup.series == layout.SCHEDULER:
                steps = rollup.read(Steps)
                totals.merge(steps.ledger if steps.ledger.parts else _of_0_1(rollup, steps, hosts))
        if not any(times.measured_us for _, times in hosts):
            totals.unseen.add("host_contention")


def _of_0_1(rollup: Rollup, steps: Steps, hosts: list[tuple[Rollup, HostTimes]]) -> Totals:
    """Release 0.1.0 saved two estimates and its longest waits, and nothing of the API server."""
    during = [
        times
        for own, times in hosts
        if own.source.run == rollup.source.run and own.source.dp_rank == rollup.source.dp_rank
        if own.first_us <= rollup.last_us and own.last_us >= rollup.first_us
    ]
    totals = Totals(preemptions=steps.preemptions, busy_us=steps.interval_us, unseen={"api_server"})
    suspended_us = max((times.suspended_us for times in during), default=0)
    named = {"prefill": parts.OTHERS_PREFILL}
    named["gap"] = parts.SUSPENDED if suspended_us else parts.NO_FORWARD
    for limit, us in steps.queued_us.items():
        totals[parts.queued_for(limit)].add(us)
    for cause, delay_us in steps.delay_us.items():
        totals[named.get(cause, parts.SLOW_STEP)].add(delay_us)
    if steps.delaying_tokens_us:
        totals[parts.OTHERS_PREFILL].weighted["tokens"] = steps.delaying_tokens_us
    for worst in steps.worst:
        row = msgspec.json.decode(worst.row, type=SchedulerStep)
        times_us = 1000 * worst.excess_ms, 1000 * (worst.usual_ms or 0)
        wait = Wait(worst.time_unix_us, times_us[0], row.streams, row.prefill_tokens, times_us[1])
        totals[named.get(worst.cause, parts.SLOW_STEP)].note(wait)
    # It kept no step for a preempted request's wait, or for a wait before any first token.
    gaps = steps.token_gaps
    longest_us = max(1000 * gaps.max_ms, suspended_us)
    kept_us = max((1000 * worst.ms for worst in steps.worst), default=0)
    is_freeze = longest_us >= FREEZE_US and is_slow(longest_us, 1000 * (gaps.quantile_ms(0.5) or 0))
    if is_freeze and kept_us < 0.9 * longest_us:
        is_preempted = steps.preemptions and not suspended_us and "kv_cache" in steps.queued_us
        cost = totals[parts.KV_CACHE if is_preempted else named["gap"]]
        cost.add(0 if is_preempted else longest_us)
        cost.freezes += 1
    workers = [times for times in during if times.role == "worker" and times.measured_us]
    if host := max(workers, key=lambda times: times.lost_us / times.measured_us, default=None):
        share = min(1, host.lost_us / host.measured_us)
        throttled = is_throttled(host.throttled_us, host.cpu_wait_us)
        totals[parts.THROTTLED if throttled else parts.BUSY_HOST].add(share * steps.running_us)
        totals.cpu_wait_us = share * steps.interval_us
    whole_us = steps.running_us + sum(steps.queued_us.values())
    totals[parts.DECODE].add(max(0, whole_us - totals.request_us))
    return totals
