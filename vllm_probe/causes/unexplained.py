"""Time that no cause explains. It is never given to the nearest one."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import duration

_REASONS = {
    "slow_step": (
        "Steps took over twice what this server usually needs for their batches.",
        "a step took {} longer than usual.",
        "Run `vllm-probe summary` with `--details` for those steps, and `vllm-probe capture` "
        "while it happens. Look for what changed in the requests, such as their sampling options.",
    ),
    "no_step": (
        "The engine had been sent requests, and ran no step for them.",
        "a request waited {} with no step under way.",
        "Look in the server's log for what the engine did then, such as loading an adapter or "
        "sleeping, and on the host for a suspended process.",
    ),
}
# These are from vLLM's own statistics.
_WITHOUT_THE_PROBE = {
    "outside_engine": "Requests spent much of their time outside the engine, in the API server or "
    "on their way to the scheduler.",
    "long_gaps": "Streams waited for over a second between two tokens.",
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    if reason in _WITHOUT_THE_PROBE:
        advice = "Serve with BI100_PROFILE=1, and `vllm-probe summary` will say why."
        return Explanation(_WITHOUT_THE_PROBE[reason], Advice(advice))
    text, each, advice = _REASONS.get(reason, _REASONS["slow_step"])
    evidence = [(w.time_unix_us, each.format(duration(w.us / 1000))) for w in cost.longest]
    return Explanation(f"{text} Nothing that the probe sees explains it.", Advice(advice), evidence)


CAUSE = Cause(
    kind="unexplained",
    headline="Requests are slow, and the cause does not show.",
    name="time that no cause explains",
    share=0.2,
    explain=explain,
    alert="VllmUnexplainedDelay",
    meaning="Steps took over twice their usual time, or no step ran, for no reason that shows",
    cure="Look at those moments in the server's log, and take a `vllm-probe capture`",
)
