"""Forwards take far longer than the cost model expects of their batches."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.gap import FIND_WHAT_KEEPS_OBJECTS
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted, duration

_REASONS = {
    "compile": (
        ", because of a compile",
        "Send requests of this size before the server takes traffic, and keep VLLM_CACHE_ROOT and "
        "TRITON_CACHE_DIR on a volume that outlives it. The price: a longer first start.",
    ),
    "gc": (", because of garbage collection", FIND_WHAT_KEEPS_OBJECTS),
    "other": (
        "",
        "Run `vllm-probe summary` with `--details` for the part of the model in which they lost "
        "the time, and `vllm-probe stalls` for the stacks of those that took 100 ms more.",
    ),
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    because, advice = _REASONS.get(reason, _REASONS["other"])
    longest = "".join(f", by up to {duration(wait.us / 1000)}" for wait in cost.longest[:1])
    text = f"Forwards took far longer than usual{longest}{because}."
    evidence = [
        (w.time_unix_us, f"{counted(w.requests, 'request')} waited {duration(w.us / 1000)} more.")
        for w in cost.longest
    ]
    return Explanation(text, Advice(advice), evidence)


CAUSE = Cause(
    kind="slow_forward",
    headline="Some forwards take far longer than others of their size.",
    name="slow forwards",
    share=0.05,
    explain=explain,
    alert="VllmSlowForwards",
    meaning="Forwards took far longer than usual for their batch, as in a compile",
    cure="Warm the server up, or look at the stacks in `vllm-probe stalls`",
)
