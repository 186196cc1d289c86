"""Requests wait in the API server before the engine gets them, or their tokens do afterwards."""

from vllm_probe.causes import stalls
from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Cost, Totals
from vllm_probe.wording import counted, duration, listed

# Huge prompts each keep a thread for seconds, so short ones need many more.
_ENOUGH_THREADS = 8
_BEFORE = {
    "reading": "reading the request",
    "template": "the chat template",
    "tokenizing": "tokenising",
    "media": "fetching and preparing media",
    "input": "other work",
}
_AFTER = ("detokenizing", "output")
# A part is named from this share of the wait.
_NAMED_SHARE = 0.05


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    is_after = reason in _AFTER
    text, advice, evidence, _ = _after(reason, cost, flags) if is_after else _before(totals, flags)
    if stalls.CAUSE.is_finding(totals):
        held = stalls.explain(totals, flags)
        # More servers would not free a loop that keeps every token back.
        text, advice = f"{text} {held.text}", held.advice if reason == "output" else advice
    return Explanation(text, advice, evidence)


def _before(totals: Totals, flags: Flags) -> Explanation:
    costs = {name: own for name, own in totals.by_reason(CAUSE.kind).items() if name in _BEFORE}
    reason, cost = totals.costliest(CAUSE.kind)
    text = "Requests waited in the API server before the engine got them"
    if reason in _BEFORE.keys() - {"input"}:
        whole_us = max(1, sum(own.us for own in costs.values()))
        shares = [(name, own.us / whole_us) for name, own in costs.items()]
        named = [f"{s:.0%} for {_BEFORE[name]}" for name, s in shares if s >= _NAMED_SHARE]
        text += f": {listed(named)}"
    evidence = [
        (
            wait.time_unix_us,
            f"a request waited {duration(wait.us / 1000)}, with a prompt that came to "
            f"{counted(wait.tokens, 'token')}.",
        )
        for wait in cost.longest
    ]
    return Explanation(f"{text}.", _sooner(reason, flags), evidence)


def _sooner(reason: str, flags: Flags) -> Advice:
    if reason == "reading":
        return Advice(
            "Look for huge request bodies, clients that send them slowly, and slow middleware. No "
            "vLLM flag helps."
        )
    threads, advice = flags.renderer_num_workers or 0, _more_servers(flags)
    if reason == "media":
        first = "Have clients send smaller media, and inline or from a fast store."
        return advice._replace(text=f"{first} One thread prepares them all. {advice.text}")
    if threads >= _ENOUGH_THREADS:
        advice = Advice(
            f"The tokenizer already has {threads} threads, so more would hardly help. If the "
            "prompts are short, give the API server more CPU."
        )
    # With images, vLLM's cache of them is not safe for several threads in every release.
    elif threads and not flags.is_multimodal_model:
        change = flags.change("renderer_num_workers", _ENOUGH_THREADS, "more CPU")
        advice = Advice.to_try("so that short prompts need not wait for a thread", change)
    refuse = (
        "A huge prompt is tokenised whole even if it is truncated, so refuse those at a gateway."
    )
    return advice._replace(text=f"{advice.text} {refuse}")


def _after(reason: str, cost: Cost, flags: Flags) -> Explanation:
    text = "Tokens that the engine had ready waited in the API server"
    text += " to be detokenised" * (reason == "detokenizing")
    text += "".join(f", for up to {duration(wait.us / 1000)}" for wait in cost.longest[:1])
    evidence = [(wait.time_unix_us, "the longest wait began.") for wait in cost.longest[:1]]
    return Explanation(f"{text}.", _more_servers(flags), evidence)


def _more_servers(flags: Flags) -> Advice:
    if not flags.has("api_server_count"):
        return Advice("Give the API server more CPU.")
    count, price = 2 * (flags.api_server_count or 1), "a CPU core and some memory for each"
    change = flags.change("api_server_count", count, price)
    return Advice.to_try("to spread this work over more processes", change)


CAUSE = Cause(
    kind="api_server",
    headline="Requests wait in the API server, and not in the engine.",
    name="waits in the API server",
    share=0.1,
    explain=explain,
    alert="VllmApiServerSlow",
    meaning="Requests waited to be read, templated or tokenised, or for media; or their tokens did",
    cure="Raise --renderer-num-workers or --api-server-count, and refuse huge prompts",
)
