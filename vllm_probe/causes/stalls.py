"""The API server's event loop is held, so that no token leaves it."""

from vllm_probe.causes.cause import MIN_COST_US, Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.gap import FIND_WHAT_SUSPENDED
from vllm_probe.formats.stall import SUSPENDED_SERVER
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import duration


def explain(totals: Totals, flags: Flags) -> Explanation:
    held = totals.held_loop
    text = f"The API server's event loop was held for {duration(held.us / 1000)}."
    advice = "Run `vllm-probe stalls` for what held the event loop, and move that to a thread."
    for wait in held.longest[:1]:
        times = f" {held.waits:,} times, for at most" if held.waits > 1 else " for"
        longest = f"{duration(wait.us / 1000)} (at {wait.where})"
        text = f"The API server's event loop was held{times} {longest}."
        if wait.where == SUSPENDED_SERVER:
            text = f"The API server was suspended for {duration(wait.us / 1000)}."
            advice = FIND_WHAT_SUSPENDED
    evidence = [(wait.time_unix_us, "the longest began.") for wait in held.longest[:1]]
    return Explanation(text, Advice(advice), evidence)


def _was_held_long(totals: Totals) -> bool:
    held = totals.held_loop
    return held.freezes > 0 or held.us >= max(MIN_COST_US, CAUSE.share * totals.busy_us)


CAUSE = Cause(
    kind="stalls",
    headline="The API server is held up, and with it every stream.",
    name="a held event loop",
    share=0.05,
    explain=explain,
    alert="VllmEventLoopStalls",
    meaning="The API server's event loop was held. What that cost requests is under `api_server`",
    cure="Run `vllm-probe stalls` for the line that blocked",
    test=_was_held_long,
    told_by="api_server",
)
