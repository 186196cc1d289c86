"""The engine pauses while requests are running."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted, duration

FIND_WHAT_SUSPENDED = (
    "Find what stopped the process: SIGSTOP, a debugger or profiler, `docker pause`, or a move of "
    "the virtual machine. No vLLM flag helps."
)
FIND_WHAT_KEEPS_OBJECTS = (
    "Run `vllm-probe stalls` for the collections, and look for a plugin or logits processor that "
    "keeps many Python objects alive. No vLLM flag helps."
)
_REASONS = {
    "suspended": ("a process was suspended", FIND_WHAT_SUSPENDED),
    "gc": ("garbage collection ran", FIND_WHAT_KEEPS_OBJECTS),
    "no_forward": (
        "no forward ran",
        "Look for swapping or a blocked log pipe on the host, and run `vllm-probe stalls` for "
        "what else happened at that moment. No vLLM flag helps.",
    ),
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    what, advice = _REASONS.get(reason, _REASONS["no_forward"])
    text = f"Tokens stopped: {what}"
    text += "".join(f" for {duration(wait.us / 1000)}" for wait in cost.longest[:1])
    text += f". That happened {cost.waits:,} times." if cost.waits > 1 else "."
    evidence = [
        (w.time_unix_us, f"{counted(w.requests, 'request')} waited {duration(w.us / 1000)}.")
        for w in cost.longest
    ]
    return Explanation(text, Advice(advice), evidence)


CAUSE = Cause(
    kind="gap",
    headline="The engine paused while requests were running.",
    name="pauses of the engine",
    share=0.05,
    explain=explain,
    alert="VllmEnginePauses",
    meaning="A process was suspended, or no forward ran while requests were running",
    cure="Find what stopped the process",
)
