"""Reads the ledger's totals back from a period's metrics."""

from vllm_probe.analysis.read.probe_metrics import Counts
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import FREEZE_US, Totals
from vllm_probe.ledger import parts
from vllm_probe.ledger.step import is_throttled
from vllm_probe.wording import time_of_day


class MetricsReader:
    """A `Reader` of one engine. `unranked` has what the API server counts for all engines."""

    write_time = staticmethod(time_of_day)

    def __init__(self, counts: Counts, unranked: Counts, flags: Flags) -> None:
        self.flags = flags
        self.totals = totals = Totals(preemptions=round(counts.value("preemptions_total") or 0))
        totals.busy_us = 1e6 * (counts.value("step_seconds_total") or 0)
        totals.counts = counts.by_label("evidence_total")
        totals.missed = {k: round(n) for k, n in counts.by_label("slo_missed_total").items() if n}
        totals.met = round(counts.value("slo_requests_total") or 0) - sum(totals.missed.values())
        for part, seconds in counts.by_label("delay_reason_seconds_total").items():
            totals[part].us = 1e6 * seconds
        for name, value in counts.by_label("delay_state_total").items():
            part, _, figure = name.rpartition("/")
            totals[part].weighted[figure] = 1e6 * value
        for cause, freezes in counts.by_label("freezes_total").items():
            for cost in list(totals.by_reason(cause).values())[:1]:
                cost.freezes = round(freezes)
        held = totals.held_loop
        for own in (counts, unranked):
            held.us = max(held.us, 1e6 * (own.value("stall_seconds_total", "event_loop") or 0))
            held.freezes = max(held.freezes, round(own.value("freezes_total", "stalls") or 0))
        if not counts.by_label("freezes_total"):
            _add_0_1(totals, counts, unranked)
        request_us = 1e6 * (counts.value("request_seconds_total") or 0)
        totals[parts.DECODE].us = max(0, request_us - totals.request_us)


def _add_0_1(totals: Totals, counts: Counts, unranked: Counts) -> None:
    """Release 0.1.0 counted five causes, with no reasons and no freezes."""
    waits_s = (
        counts.value(f"cpu_{each}_seconds_total", "worker") for each in ("throttled", "wait")
    )
    host = parts.THROTTLED if is_throttled(*(s or 0 for s in waits_s)) else parts.BUSY_HOST
    named = {"prefill_interference": parts.OTHERS_PREFILL, "gap": parts.NO_FORWARD}
    for cause, part in (named | {"host_contention": host}).items():
        totals[part].us = 1e6 * (counts.value("delay_seconds_total", cause) or 0)
    for limit, seconds in counts.by_label("queued_seconds_total").items():
        totals[parts.queued_for(limit)].us = 1e6 * seconds
    # The histogram has the longest wait and not its cause. That is the costliest that can freeze.
    can_freeze = [*named.values(), *[parts.KV_CACHE] * bool(totals.preemptions)]
    cost = max((totals[part] for part in can_freeze), key=lambda cost: cost.us)
    cost.freezes = int(FREEZE_US <= 1e6 * counts.largest("inter_token_seconds") <= 2 * cost.us)
    holds = max(own.value("stalls_total", "event_loop") or 1 for own in (counts, unranked))
    totals.held_loop.freezes = int(totals.held_loop.us >= holds * FREEZE_US)
    totals.busy_us = 1e6 * max(counts.by_label("busy_seconds_total").values(), default=0)
