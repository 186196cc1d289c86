"""Requests wait in the API server before the engine gets them, or their tokens do afterwards."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.stalls import explain as explain_held_loop
from vllm_probe.formats.totals import Cost, Totals
from vllm_probe.wording import counted, duration

_MORE_SERVERS = "to spread that work over more processes"
_PRICE = "a CPU core and some memory for each"


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = next(iter(totals.by_reason(CAUSE.kind).items()))
    text, advice, evidence = (_before if reason == "input" else _after)(cost, flags)
    # A held event loop explains a wait if it is about as long.
    loop, longest_us = totals.held_loop, cost.longest[0].us if cost.longest else 0
    if loop.freezes and (not loop.longest or 2 * loop.longest[0].us >= longest_us):
        held = explain_held_loop(totals, flags)
        return Explanation(f"{text} {held.text}", held.advice, evidence)
    return Explanation(text, advice, evidence)


def _before(cost: Cost, flags: Flags) -> Explanation:
    text = "Requests waited in the API server before the engine got them"
    text += "".join(f", for up to {duration(wait.us / 1000)}" for wait in cost.longest[:1])
    evidence = [
        (
            wait.time_unix_us,
            f"a request waited {duration(wait.us / 1000)}, with a prompt that came to "
            f"{counted(wait.tokens, 'token')}.",
        )
        for wait in cost.longest
    ]
    first = (
        "Look for huge prompts, which are tokenised whole before any truncation, and for slow "
        "media URLs. Refuse those at the gateway."
    )
    return Explanation(f"{text}.", _more_servers(first, flags), evidence)


def _after(cost: Cost, flags: Flags) -> Explanation:
    text = "Tokens that the engine had ready waited in the API server"
    text += "".join(f", for up to {duration(wait.us / 1000)}" for wait in cost.longest[:1])
    evidence = [(wait.time_unix_us, "the longest wait began.") for wait in cost.longest[:1]]
    first = "Run `vllm-probe stalls` for what held its event loop, and move that to a thread."
    return Explanation(f"{text}.", _more_servers(first, flags), evidence)


def _more_servers(first: str, flags: Flags) -> Advice:
    if not flags.has("api_server_count"):
        return Advice(first)
    change = flags.change("api_server_count", 2 * (flags.api_server_count or 1), _PRICE)
    return Advice(
        f"{first} If there is none, try {change}, {_MORE_SERVERS}. The price: {_PRICE}.", [change]
    )


CAUSE = Cause(
    kind="api_server",
    headline="Requests wait in the API server, and not in the engine.",
    name="waits in the API server",
    share=0.1,
    explain=explain,
    alert="VllmApiServerSlow",
    meaning="Requests waited to be read and tokenised, or their tokens waited to be sent",
    cure="Refuse huge prompts at the gateway, or raise --api-server-count",
)
