"""Requests wait for KV cache to move between servers, or to and from other storage."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import duration

_REASONS = {
    "fetch": (
        "Requests waited for their KV cache to arrive through {}.",
        "Check the link to where it comes from, and that server's own `vllm-probe summary`. No "
        "flag of this server's makes a transfer faster.",
    ),
    "held": (
        "Requests waited for room in the KV cache, most of which was kept for another server to "
        "fetch through {}.",
        "Run `vllm-probe summary` for the decode servers: they fetch too late or too slowly, or "
        "never. Add decode capacity if they have a queue. A larger cache here would fill up too.",
    ),
    "in_step": (
        "Steps waited while {} loaded or saved KV cache.",
        "Give it faster storage or a faster link, or use a connector that transfers in the "
        "background.",
    ),
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    text, advice = _REASONS.get(reason, _REASONS["fetch"])
    evidence: list[tuple[int | None, str]] = [
        (wait.time_unix_us, f"a step waited {duration(wait.us / 1000)}.") for wait in cost.longest
    ]
    if (held := cost.mean("held")) and (usage := cost.mean("kv_usage")):
        state = f"{held:,.1f} ended requests on average, with the cache {usage:.0%} full"
        evidence.append((None, f"It was kept for {state}."))
    connector = flags.kv_transfer_kv_connector or "the KV connector"
    return Explanation(text.format(connector), Advice(advice), evidence)


CAUSE = Cause(
    kind="kv_transfer",
    headline="Requests wait for KV cache transfers.",
    name="KV cache transfers",
    share=0.1,
    explain=explain,
    alert="VllmSlowKvTransfers",
    meaning="A KV connector was slow to fetch, blocked a step, or kept the cache full",
    cure="Check the link and the other side's capacity",
    needs_hook=True,
)
