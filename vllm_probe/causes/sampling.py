"""Some requests' sampling options make every step of their batch slower."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.finding import Change
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import listed

_NAMES = {
    "top_p": "top-p",
    "top_k": "top-k",
    "penalties": "penalties",
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt logprobs",
    "logits_processors": "logits processors (such as min_p, logit_bias or allowed_token_ids)",
}
# An option is named if the batch had it for this share of the cost.
_NAMED_SHARE = 0.25
# A default of the model's reaches every request that does not ask otherwise.
_NEARLY_ALL = 0.8


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    named = [name for name in _NAMES if (cost.mean(name) or 0) >= _NAMED_SHARE]
    named = [reason] if reason == "prompt_logprobs" else named
    options = listed([_NAMES[name] for name in named]) or "sampling options"
    text = f"Requests that ask for {options} make their whole batch wait."
    shares = {name: min(1, own) for name in named if (own := totals.ratio(name, "requests"))}
    asked = [f"{share:.0%} for {_NAMES[name].partition(' (')[0]}" for name, share in shares.items()]
    evidence = [f"Of the requests, {listed(asked).replace('%', '% asked', 1)}."] * bool(asked)
    if reason == "prompt_logprobs":
        evidence.append("They score every token of the prompt, and cannot use the prefix cache.")
    if defaults := [name for name in named if name in flags.sampling_defaults]:
        evidence.append(
            f"The model's own generation config turns on {listed([_NAMES[n] for n in defaults])} "
            "for the requests that do not say otherwise."
        )
    if any(shares.get(name, 0) >= _NEARLY_ALL for name in defaults):
        change = Change("--generation-config", "auto", "vllm", "answers are sampled differently")
        advice = Advice.to_try("unless the clients set these themselves", change)
    else:
        advice = Advice(
            "Have clients leave them out where they can, or send those requests to a replica of "
            "their own. Neither needs a restart."
        )
    return Explanation(text, advice, [(None, each) for each in evidence])


CAUSE = Cause(
    kind="sampling",
    headline="Some requests' sampling options slow the whole batch.",
    name="sampling options",
    share=0.1,
    explain=explain,
    alert="VllmCostlySampling",
    meaning="Top-p, top-k, penalties, logprobs or logits processors made steps longer",
    cure="Leave those options out, or serve those requests apart",
    needs_hook=True,
)
