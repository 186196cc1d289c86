"""Requests wait for a LoRA slot, or steps wait for an adapter to be loaded."""

import math
from dataclasses import replace

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.finding import Change
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted

_TEXTS = {
    "slots": "Requests waited because every LoRA slot was in use by another adapter.",
    "read": "Steps waited while adapters were read from the disk.",
    "copy": "Steps waited while adapters were copied into their slots.",
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    reason, _ = totals.costliest(CAUSE.kind)
    adapters = math.ceil(round(totals.of(CAUSE.kind).mean("adapters") or 0, 1))
    slots, on_host = flags.lora_max_loras or 1, flags.lora_max_cpu_loras
    evidence = (
        f"The requests asked for {counted(adapters, 'adapter')}, with {counted(slots, 'slot')}."
    )
    to_keep = Change("--max-cpu-loras", on_host, adapters, "more of the host's memory")
    if adapters <= (on_host or slots if reason == "read" else slots):
        advice = Advice(
            "They all fit, so each is loaded only once. Send a request for each adapter before "
            "the server takes traffic."
        )
    elif reason == "read":
        advice = Advice.to_try("so that adapters stay in the host's memory", to_keep)
    else:
        price = "memory for each slot, which the KV cache loses"
        changes = [Change("--max-loras", flags.lora_max_loras, adapters, price)]
        # vLLM refuses fewer places on the host than slots. Unless given, the two are equal.
        changes += [replace(to_keep, price=price)] * (slots < (on_host or 0) < adapters)
        advice = Advice.to_try("so that each adapter has a slot", *changes)
    return Explanation(
        _TEXTS.get(reason, _TEXTS["slots"]), advice, [(None, evidence)] * (adapters > 0)
    )


CAUSE = Cause(
    kind="lora",
    headline="Requests wait for their LoRA adapters.",
    name="waiting for LoRA adapters",
    share=0.1,
    explain=explain,
    alert="VllmLoraWaits",
    meaning="Every slot had another adapter, or a step had to load one",
    cure="Give the server a slot for each adapter in use",
    needs_hook=True,
)
