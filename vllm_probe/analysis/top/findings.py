"""What is wrong with an engine at present, by the summary's thresholds and in its words."""

from vllm_probe.analysis import advice
from vllm_probe.analysis.read.stuck import STUCK_S
from vllm_probe.analysis.summary.delay_totals import DelayTotals
from vllm_probe.analysis.top.counts import Counts
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration

_DELAYS = ("prefill_interference", "preemption", "queueing", "host_contention", "gap", "stalls")


_FREEZES = ("gap", "stalls", "prefill_interference", "preemption")


def judge(counts: Counts, api_server: Counts, flags: advice.Flags) -> list[Finding]:
    """The most urgent first. `flags` are the launch's, if they are known."""
    found = []
    if (no_step_s := counts.value("no_step_seconds") or 0) >= STUCK_S:
        text = f"The last step ended {no_step_s:,.0f} s ago, and one is in flight."
        found.append(Finding("stuck", text, advice=advice.stuck()))
    crashes = (
        pair for own in (counts, api_server) for pair in own.by_label("crashes_total").items()
    )
    if kinds := list(dict.fromkeys(kind for kind, count in crashes if count)):
        text = f"It reported a failure: {', '.join(kinds)}."
        found.append(Finding("crash", text, advice="Run `vllm-probe explain` for the cause."))
    found += _delays(counts, flags)
    held_s = max(
        own.value("stall_seconds_total", "event_loop") or 0 for own in (counts, api_server)
    )
    holds = max(own.value("stalls_total", "event_loop") or 1 for own in (counts, api_server))
    if held_s / holds >= advice.FREEZE_S and all(each.kind != "stalls" for each in found):
        text = f"The API server's event loop was held for {duration(1000 * held_s)}."
        found.append(Finding("stalls", text, advice=advice.api_server()))
    if counts.value("all_reduce_status", "MAJOR"):
        text = "The all-reduce check at start-up gave MAJOR."
        found.append(Finding("all_reduce", text, advice="Run `vllm-probe summary` for the causes."))
    return found


def _delays(counts: Counts, flags: advice.Flags) -> list[Finding]:
    running, waiting = (counts.value("requests", state) for state in ("running", "waiting"))
    # The state is the present one, and says nothing of a queue that has gone.
    demand = running + waiting if running and waiting else None
    throttled_s, wait_s = (
        counts.value(f"cpu_{what}_seconds_total", "worker") or 0 for what in ("throttled", "wait")
    )
    costs_s = {kind: counts.value("delay_seconds_total", kind) or 0 for kind in _DELAYS}
    # The histogram has the longest wait and not its cause. That is the costliest that can freeze.
    longest_s = counts.largest("inter_token_seconds")
    frozen_by = max(
        _FREEZES,
        key=lambda kind: (
            costs_s[kind] * (kind != "preemption" or bool(counts.value("preemptions_total")))
        ),
    )
    totals = DelayTotals(
        counts.value("request_seconds_total") or 0,
        costs_s,
        counts.value("preemptions_total") or 0,
        counts.by_label("queued_seconds_total"),
        throttled=throttled_s > wait_s / 2,
        running=running if demand else None,
        demand=demand,
        kv_usage=counts.value("kv_cache_usage_ratio") if demand else None,
        longest_s={frozen_by: longest_s} if costs_s[frozen_by] >= longest_s / 2 else {},
    )
    limits = {name: round(value) for name, value in counts.by_label("scheduler_limit").items()}
    return totals.findings(limits | dict(flags))
