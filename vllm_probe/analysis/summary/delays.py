"""The causes of slow tokens, each with the requests' time that it cost.

A cost is summed over requests: a 2 s prefill that holds up 3 of them costs 6 s. The costs are
estimates from read/step_times.py, and no time is counted under two causes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_probe.analysis import advice
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.step_times import make_step_times
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.wording import (
    QUEUE_LIMITS,
    counted,
    describe_prefill,
    duration,
    time_of_day,
)

# Every request needs a prefill, so one counts only if it made its step slow. A wait for the KV
# cache is put down to preemption if there was any.
_COSTS = """
CREATE OR REPLACE VIEW step_costs AS
SELECT *, coalesce(running, requests, 0) AS active,
    if(streams > 0 AND decode_ms + prefill_ms >= slow_from_ms(decode_ms), prefill_ms, 0) AS held_ms,
    if(cause IN ('cold', 'compile'), 0, suspended_ms + gap_ms) AS paused_ms,
    coalesce(waiting, 0) * interval_ms AS queued_ms,
    coalesce("limit" = 'kv_cache' AND (SELECT sum(preemptions) > 0 FROM scheduler), false)
        AS preempting
FROM step_times
"""
_TOTALS = """
SELECT sum(active * interval_ms + queued_ms) / 1000 AS request_s, sum(interval_ms) AS busy_ms,
    sum(streams * held_ms) / 1000 AS prefill_interference, max(held_ms) AS longest_held_ms,
    count(*) FILTER (held_ms > 0) AS held_steps,
    weighted_avg(held_tokens, streams * held_ms) AS held_tokens,
    sum(queued_ms) FILTER (preempting) / 1000 AS preemption, sum(preemptions) AS preemptions,
    sum(queued_ms) FILTER (NOT preempting) / 1000 AS queueing,
    sum(active * host_ms) / 1000 AS host_contention, sum(host_ms) AS host_ms,
    sum(active * paused_ms) / 1000 AS gap, max(paused_ms) AS longest_pause_ms,
    count(*) FILTER (paused_ms > 0) AS pauses
FROM step_costs
"""
# The queue under the limit that cost most. The means count each moment by its waiting requests.
_QUEUE = """
SELECT "limit", weighted_avg(running, queued_ms) AS running,
    weighted_avg(running + waiting, queued_ms) AS demand,
    weighted_avg(kv_usage, queued_ms) AS kv_usage, max(waiting) AS waiting,
    arg_max(end_unix_us - end_us + start_us, [waiting, -end_us]) AS unix_us
FROM step_costs WHERE queued_ms > 0 AND preempting = $preempting
GROUP BY "limit" ORDER BY sum(queued_ms) DESC, "limit" LIMIT 1
"""
_FROZEN = """
SELECT list_max(resumed_gaps_us) / 1000 AS ms,
    time_unix_us + elapsed_us - list_max(resumed_gaps_us) AS unix_us
FROM scheduler WHERE len(resumed_gaps_us) > 0 ORDER BY ms DESC, unix_us LIMIT 1
"""
_API_SERVER = f"""
SELECT sum(outputs * (late_us - previous_late_us))
        FILTER (late_us - previous_late_us >= {API_DELAY_FROM_US}) / 1e6 AS stalls,
    max(late_us) / 1000 AS longest_late_ms, arg_max(time_unix_us, late_us) AS late_unix_us
FROM deliveries
"""
_SHOWN = 3


@dataclass(frozen=True)
class _Run:
    recording: Recording
    totals: Row

    def longest(self, column: str) -> list[Row]:
        """The steps with the most of a column of `step_costs`, each with its start."""
        return self.recording.database.rows(f"""
            SELECT *, end_unix_us - end_us + start_us AS unix_us FROM step_costs
            WHERE {column} > 0 ORDER BY {column} DESC, end_us, dp_rank LIMIT {_SHOWN}""")

    def queue(self, *, preempting: bool) -> Row | None:
        return next(iter(self.recording.database.rows(_QUEUE, preempting=preempting)), None)


def section(recording: Recording) -> Section:
    make_step_times(recording)
    database = recording.database
    database.run(_COSTS)
    totals = database.row(_TOTALS)
    if not (request_s := totals["request_s"]):
        return Section({"delays": None})
    frozen = database.rows(_FROZEN)
    totals |= database.row(_API_SERVER)
    run = _Run(recording, totals | {"frozen": frozen})
    causes: dict[str, tuple[Callable[[_Run], Finding], float]] = {
        "prefill_interference": (_prefill_interference, totals["longest_held_ms"]),
        "preemption": (_preemption, frozen[0]["ms"] if frozen else 0),
        "queueing": (_queueing, 0),
        "host_contention": (_host_contention, 0),
        "gap": (_gap, totals["longest_pause_ms"]),
        "stalls": (_api_server, totals["longest_late_ms"]),
    }
    found = []
    for kind, (describe, longest_ms) in causes.items():
        cost_s = totals[kind] or 0
        if advice.is_finding(kind, cost_s, request_s, (longest_ms or 0) / 1000):
            finding = describe(run)
            cost = f"about {duration(1000 * cost_s)}, {cost_s / request_s:.0%} of"
            text = f"{finding.text} Summed over requests, that cost {cost} their time."
            found.append(replace(finding, text=text, cost_s=cost_s))
    known = _known_causes(recording)
    costs = {kind: (totals[kind] or 0) if kind in known else None for kind in causes}
    return Section({"delays": {"request_s": request_s, "cost_s": costs}}, found)


def _known_causes(recording: Recording) -> set[str]:
    """The causes that this input could show."""
    has = recording.database.row("""
        SELECT EXISTS (FROM scheduler) AS scheduler, EXISTS (FROM all_deliveries) AS deliveries,
            EXISTS (FROM all_host_samples WHERE cpu_wait_us IS NOT NULL) AS cpu_waits""")
    known = {"prefill_interference", "gap"}
    known |= {"preemption", "queueing"} if has["scheduler"] else set()
    known |= {"stalls"} if has["deliveries"] else set()
    return known | ({"host_contention"} if has["cpu_waits"] else set())


def _prefill_interference(run: _Run) -> Finding:
    steps, totals = run.longest("held_ms"), run.totals
    worst = steps[0]
    text = (
        f"{describe_prefill(worst['held_tokens']).capitalize()} held up "
        f"{counted(worst['streams'], 'decoding request')} for {duration(worst['interval_ms'])}, "
        f"where a step takes {duration(worst['decode_ms'])} without it."
    )
    if totals["held_steps"] > 1:
        text += f" In all, {totals['held_steps']:,} steps were held up by a prefill."
    evidence = [
        f"{time_of_day(step['unix_us'])}: {counted(step['streams'], 'request')} waited "
        f"{duration(step['interval_ms'])} beside {describe_prefill(step['held_tokens'])}."
        for step in steps
    ]
    change = advice.prefill_interference(run.recording.flags, totals["held_tokens"])
    return Finding("prefill_interference", text, evidence=evidence, advice=change)


def _preemption(run: _Run) -> Finding:
    queue, totals = run.queue(preempting=True), run.totals
    text = "Requests that had been preempted resumed."
    if totals["preemptions"]:
        text = (
            f"The KV cache was full: {counted(totals['preemptions'], 'preemption')} put a running "
            "request back in the queue, to be computed again."
        )
    evidence = [
        f"{time_of_day(row['unix_us'])}: a preempted request's stream froze for "
        f"{duration(row['ms'])}."
        for row in totals["frozen"]
    ]
    if queue is None:
        change = advice.preemption(run.recording.flags)
    else:
        evidence += _queue_evidence(queue)
        change = advice.preemption(run.recording.flags, queue["running"], queue["demand"])
    return Finding("preemption", text, evidence=evidence, advice=change)


def _queueing(run: _Run) -> Finding:
    queue = run.queue(preempting=False)
    assert queue is not None
    awaited = QUEUE_LIMITS.get(queue["limit"], QUEUE_LIMITS["other"])
    change = advice.queueing(
        run.recording.flags, queue["limit"], queue["demand"], queue["kv_usage"], queue["running"]
    )
    text = f"Requests waited in the queue for {awaited}."
    return Finding("queueing", text, evidence=_queue_evidence(queue), advice=change)


def _queue_evidence(queue: Row) -> list[str]:
    return [
        f"{time_of_day(queue['unix_us'])}: the queue was longest, with "
        f"{counted(queue['waiting'], 'request')}.",
        f"While requests waited, {queue['running']:,.1f} were running on average, and the KV cache "
        f"was {queue['kv_usage']:.0%} full.",
    ]


def _host_contention(run: _Run) -> Finding:
    samples = run.recording.database.row("""
        SELECT coalesce(sum(throttled_us) >= sum(cpu_wait_us) / 2, false) AS throttled
        FROM host_samples WHERE role = 'worker'""")
    reason = "the container reached its CPU limit" if samples["throttled"] else "the host was busy"
    text = (
        f"Everything slowed because {reason}: the worker waited for a CPU for "
        f"{run.totals['host_ms'] / run.totals['busy_ms']:.0%} of the time that it had work."
    )
    evidence = [
        f"{time_of_day(step['unix_us'])}: about {duration(step['host_ms'])} of a step of "
        f"{duration(step['interval_ms'])} was a wait for a CPU."
        for step in run.longest("host_ms")
    ]
    change = advice.host_contention(samples["throttled"])
    return Finding("host_contention", text, evidence=evidence, advice=change)


def _gap(run: _Run) -> Finding:
    def pause(step: Row) -> str:
        what = "a process was suspended" if _suspended(step) else "no forward ran"
        waiting = counted(step["active"], "request")
        return f"{what} for {duration(step['paused_ms'])}, with {waiting} running"

    steps = run.longest("paused_ms")
    text = f"Tokens stopped: {pause(steps[0])}."
    if run.totals["pauses"] > 1:
        text += f" In all, there were {run.totals['pauses']:,} pauses."
    evidence = [f"{time_of_day(step['unix_us'])}: {pause(step)}." for step in steps]
    return Finding("gap", text, evidence=evidence, advice=advice.gap(_suspended(steps[0])))


def _api_server(run: _Run) -> Finding:
    longest = duration(run.totals["longest_late_ms"])
    text = f"Tokens that the engine had ready waited in the API server, for up to {longest}."
    evidence = [f"{time_of_day(run.totals['late_unix_us'])}: the longest wait began."]
    return Finding("stalls", text, evidence=evidence, advice=advice.api_server())


def _suspended(step: Row) -> bool:
    return bool(step["suspended_ms"] >= step["gap_ms"])
