"""Data-parallel engines with experts step together, so each waits for the largest batch."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.prefill_interference import smaller_chunks
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted, duration


def explain(totals: Totals, flags: Flags) -> Explanation:
    cost = totals.of(CAUSE.kind)
    text = "Engines step together, so requests waited for a peer's far larger batch."
    evidence = [
        (w.time_unix_us, f"{counted(w.requests, 'request')} waited {duration(w.us / 1000)}.")
        for w in cost.longest
    ]
    # Only a batch with a prefill has more tokens than the most requests could decode.
    if (cost.mean("tokens") or 0) > (flags.max_num_seqs or 0):
        return Explanation(text, smaller_chunks(cost, flags), evidence)
    advice = Advice("Spread the requests, and above all long prompts, evenly over the engines.")
    return Explanation(text, advice, evidence)


CAUSE = Cause(
    kind="data_parallel",
    headline="Engines wait for a data-parallel peer's larger batch.",
    name="waiting for a data-parallel peer",
    share=0.1,
    explain=explain,
    alert="VllmDataParallelWaits",
    meaning="Engines with experts step together, and a peer had a prefill or a far larger batch",
    cure="Cut prompts into shorter steps, and spread the load evenly",
    needs_hook=True,
)
