"""Requests wait while others' images, video or audio are encoded, or for room to encode theirs."""

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted, duration

_SMALLER = "Have clients send fewer or smaller images, or serve media on replicas of their own."


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, cost = totals.costliest(CAUSE.kind)
    if reason == "forward":
        evidence = [
            (w.time_unix_us, f"{counted(w.requests, 'request')} waited {duration(w.us / 1000)}.")
            for w in cost.longest
        ]
        text = "Requests waited while other requests' images, video or audio were encoded."
        return Explanation(text, Advice(f"{_SMALLER} Neither needs a restart."), evidence)
    lacked = "the encoder's cache" if reason == "cache" else "the encoder's budget for a step"
    # One flag sets both, unless a single item is larger than it.
    budget, price = flags.max_num_batched_tokens, "longer steps, and memory that the KV cache loses"
    change = flags.change("max_num_batched_tokens", budget and 2 * budget, price)
    text, changes = Advice.to_try("which also sets that", change)
    advice = Advice(f"{text} If media arrive faster than they are encoded, add a replica.", changes)
    return Explanation(f"Requests with media waited for room in {lacked}.", advice)


CAUSE = Cause(
    kind="encoder",
    headline="Requests wait for images, video or audio to be encoded.",
    name="the encoder of media",
    share=0.1,
    explain=explain,
    alert="VllmEncoderWaits",
    meaning="Steps encoded other requests' media, or the encoder had no room for a request's own",
    cure="Send smaller media, serve them apart, or raise the encoder's budget",
    needs_hook=True,
)
