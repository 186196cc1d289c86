"""The parts that the ledger gives time to. causes/ has a file for each name before the slash."""

# Work that was asked for, and waits too short or too expected to be anyone's fault.
DECODE, PREFILL = "ordinary/decode", "ordinary/prefill"
HANDOVER, COLD, PAUSED = "ordinary/handover", "ordinary/cold", "ordinary/paused"

OTHERS_PREFILL = "prefill_interference/prefill"
KV_CACHE = "preemption/kv_cache"
BUSY_HOST, THROTTLED = "host_contention/busy", "host_contention/throttled"
CPU_WAITS = (BUSY_HOST, THROTTLED)
SUSPENDED, GC_BETWEEN_FORWARDS, NO_FORWARD = "gap/suspended", "gap/gc", "gap/no_forward"
COMPILE, GC_IN_FORWARD, SLOW_FORWARD = (
    "slow_forward/compile",
    "slow_forward/gc",
    "slow_forward/other",
)
API_INPUT, API_OUTPUT = "api_server/input", "api_server/output"
SLOW_STEP, NO_STEP = "unexplained/slow_step", "unexplained/no_step"


def queued_for(limit: str | None) -> str:
    """The part for a wait in the queue, given what the scheduler lacked."""
    return {"kv_cache": KV_CACHE, "paused": PAUSED}.get(
        limit or ""
    ) or f"queueing/{limit or 'other'}"


def cause_of(part: str) -> str:
    return part.partition("/")[0]
