"""Structured output: requests wait for a grammar to be compiled, or steps for its masks."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals


def explain(totals: Totals, flags: Flags) -> Explanation:
    if totals.costliest(CAUSE.kind)[0] == "compile":
        text = "Requests waited for their structured output's grammar to be compiled."
        advice = (
            "Have clients reuse their schemas, as each distinct one is compiled once, or simplify "
            "them. That needs no restart."
        )
    else:
        text = "Whole batches waited for the token masks of structured output."
        advice = (
            "Simplify the schemas, or send the requests that have one to a replica of their own. "
            "Neither needs a restart."
        )
    share = min(1, totals.ratio("grammar", "requests") or 0)
    evidence = [(None, f"{share:.0%} of the requests asked for structured output.")] * (share > 0)
    return Explanation(text, Advice(advice), evidence)


CAUSE = Cause(
    kind="grammar",
    headline="Requests wait for structured output's grammars.",
    name="structured output's grammars",
    share=0.1,
    explain=explain,
    alert="VllmGrammarWaits",
    meaning="A schema had to be compiled, or a step waited for its token masks",
    cure="Reuse and simplify schemas",
    needs_hook=True,
)
