"""What lies behind one part of a request's time, and what to try against it."""

from collections import Counter
from statistics import fmean, median

from vllm_probe.analysis import advice
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.why.parts import Steps, own_share, stages
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.stall import Stall
from vllm_probe.stalls.pause import SUSPENDED_SERVER
from vllm_probe.wording import (
    QUEUE_LIMITS,
    STEP_CAUSES,
    counted,
    describe_batch,
    duration,
    time_of_day,
)

_SHOWN = 3
# A step's edges and a request's differ by some microseconds, so a lone prefill's share is not 1.
_ALONE_SHARE = 0.99
# A step that added less than this much of what the worst one did explains nothing.
_MINOR_SHARE = 0.05
# For a part that comes from steps: the column that it sums, and the stages that it is taken in.
_SOURCES = {
    "prefill": ("interval_ms", ("prefill",)),
    "decode": ("decode_ms", ("decode",)),
    "other_prefills": ("prefill_ms", ("behind_step", "prefill", "decode")),
    "stalls": ("lost_ms", ("behind_step", "queued", "prefill", "decode", "preempted")),
}


def describe_step(step: Row) -> str:
    text = (
        f"{time_of_day(step['unix_us'])}: a step of {duration(step['interval_ms'])}, with "
        f"{describe_batch(step)}."
    )
    if step["cause"] in ("decode", "prefill"):
        return text
    return f"{text} {duration(step['lost_ms'])} of it was {STEP_CAUSES[step['cause']]}."


def explain_part(part: str, request: RequestRow, steps: Steps, flags: advice.Flags) -> Row:
    """The part's `evidence`, in sentences, and `advice` if a change would shorten it."""
    periods = stages(request, steps)
    if part in ("queued", "preempted"):
        waits = [period for stage, period in periods if stage == part]
        evidence, change = _wait(part, request, waits, steps, flags)
    elif part in _SOURCES:
        column, names = _SOURCES[part]
        if part == "other_prefills":
            periods = [
                (stage, period)
                for stage, period in periods
                if stage != "prefill" or own_share(request, steps, period) < _ALONE_SHARE
            ]
        own = {
            step["step"]: step
            for stage, period in periods
            for step in (steps.during(period) if stage in names else ())
            if step[column]
        }
        evidence, change = _steps(part, sorted(own.values(), key=lambda s: -s[column]), flags)
    else:
        evidence = [f"It reached the engine after {duration(request.queued_us / 1000)}."]
        change = None
    return {"part": part, "evidence": evidence, "advice": change}


def explain_wait_in_api_server(step: Row, stalls: list[Stall]) -> Row:
    """As `explain_part`. `step` is of `late_steps`, and `stalls` has the longest first."""
    evidence = (
        f"{time_of_day(step['time_unix_us'])} UTC: a token that the engine had ready waited "
        f"{duration(step['late_ms'])} in the API server."
    )
    suspended = bool(stalls) and stalls[0].coroutine == SUSPENDED_SERVER
    return {"part": "other", "evidence": [evidence], "advice": advice.api_server(suspended)}


def _steps(part: str, steps: list[Row], flags: advice.Flags) -> tuple[list[str], str | None]:
    if not steps:
        return [], None
    if part == "decode":
        usual_ms = median(step["decode_ms"] for step in steps)
        return [f"{counted(len(steps), 'step')}, of about {duration(usual_ms)} each."], None
    worst, column = steps[0], _SOURCES[part][0]
    evidence = [
        describe_step(step)
        for step in steps[:_SHOWN]
        if step[column] >= _MINOR_SHARE * worst[column]
    ]
    if part == "prefill":
        return evidence, None
    if part == "other_prefills":
        return evidence, advice.prefill_interference(flags, worst["held_tokens"])
    if sum(step["host_ms"] for step in steps) > sum(step["stall_ms"] for step in steps):
        return evidence, advice.host_contention()
    if worst["cause"] in ("suspended", "gap"):
        return evidence, advice.gap(worst["cause"] == "suspended")
    return evidence, advice.slow_forward(worst["cause"])


def _wait(
    part: str, request: RequestRow, waits: list[Period], steps: Steps, flags: advice.Flags
) -> tuple[list[str], str | None]:
    what = "it waited in the queue" if part == "queued" else "it was preempted, and got no token"
    evidence = [
        f"{time_of_day(request.time_unix_us + wait.first_us - request.monotonic_us)}: {what} for "
        f"{duration((wait.last_us - wait.first_us) / 1000)}."
        for wait in sorted(waits, key=lambda wait: wait.first_us - wait.last_us)[:_SHOWN]
    ]
    limited = [step for wait in waits for step in steps.during(wait) if step["limit"]]
    if not limited:
        return evidence, advice.preemption(flags) if part == "preempted" else None
    by_limit: Counter[str] = Counter()
    for step in limited:
        by_limit[step["limit"]] += step["end_us"] - step["start_us"]
    limit = by_limit.most_common(1)[0][0]
    running, waiting, kv_usage = (
        fmean(step[key] for step in limited if step["limit"] == limit)
        for key in ("running", "waiting", "kv_usage")
    )
    evidence.append(
        f"It waited for {QUEUE_LIMITS.get(limit, QUEUE_LIMITS['other'])}. On average "
        f"{running:,.1f} requests were running and {waiting:,.1f} waiting, with the KV cache "
        f"{kv_usage:.0%} full."
    )
    if part == "preempted":
        return evidence, advice.preemption(flags, running, running + waiting)
    return evidence, advice.queueing(flags, limit, running + waiting, kv_usage, running)
