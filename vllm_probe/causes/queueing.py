"""Requests wait in the queue for something other than the KV cache."""

import math

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.preemption import describe_queue, more_kv_cache
from vllm_probe.formats.totals import Cost, Totals
from vllm_probe.wording import QUEUE_LIMITS

# With more of the KV cache in use, further requests would only be preempted.
_ROOMY_KV_USAGE = 0.9
# On most cards vLLM makes no CUDA graph for a larger decode batch.
_LARGEST_GRAPH = 512
_LARGE_BUDGET = 8192
_ADD_A_REPLICA = (
    "Add a replica, or send shorter prompts: larger steps would hardly compute them faster. The "
    "price: more hardware."
)
# What vLLM's own statistics say of a wait whose limit they do not show.
_UNCLEAR = {
    "deferred": (
        "Requests waited for a grammar to compile, for a LoRA slot or for a KV transfer.",
        "Serve with BI100_PROFILE=1 to see which.",
    ),
    "unseen": (
        "Requests waited in the queue, but not at a moment that was read, so the limit is unknown.",
        "Run this again while they wait, or on the server's log or Prometheus, before you restart.",
    ),
}


def explain(totals: Totals, flags: Flags) -> Explanation:
    limit, cost = totals.costliest(CAUSE.kind)
    if limit == "max_num_seqs":
        advice = _more_seqs(cost, flags)
    elif limit == "token_budget":
        advice = _larger_steps(flags, "so that short prompts need not wait behind long ones")
    elif limit == "bulk":
        text = "Requests with one input waited in the queue behind requests with many."
        return Explanation(text, _bulk_last(flags))
    elif limit == "prompts":
        text = "Requests waited in the queue while prompts filled the engine's steps."
        advice = Advice(_ADD_A_REPLICA)
        if (flags.max_num_batched_tokens or _LARGE_BUDGET) < _LARGE_BUDGET:
            advice = _larger_steps(flags, "which may compute prompts somewhat faster")
        return Explanation(text, advice, describe_queue(cost))
    elif limit in _UNCLEAR:
        text, advised = _UNCLEAR[limit]
        return Explanation(text, Advice(advised), describe_queue(cost))
    else:
        advice = Advice("Look in the server's log for what it did then. No flag is known to help.")
    text = f"Requests waited in the queue for {QUEUE_LIMITS.get(limit, QUEUE_LIMITS['other'])}."
    return Explanation(text, advice, describe_queue(cost))


def _bulk_last(flags: Flags) -> Advice:
    send = 'have the bulk client send `"priority": 1`, which lets the others go first'
    if flags.policy == "priority":
        return Advice(f"With no restart, {send}. Or give it a replica of its own.")
    return Advice.to_try(f"and {send}", flags.change("policy", "priority", "bulk requests wait"))


def _more_seqs(cost: Cost, flags: Flags) -> Advice:
    is_active = 0 < (flags.max_num_active_seqs or 0) < (flags.max_num_seqs or math.inf)
    name = "max_num_active_seqs" if is_active else "max_num_seqs"
    aim = "to shorten the wait for the first token"
    price = "larger batches, so more time between tokens"
    if not (seqs := getattr(flags, name)):
        return Advice.to_try(aim, flags.change(name, None, price))
    demand = (cost.mean("running") or 0) + (cost.mean("waiting") or 0)
    wanted = 2 ** math.ceil(math.log2(max(demand, 2 * seqs)))
    if usage := cost.mean("kv_usage"):
        wanted = min(wanted, int(seqs * _ROOMY_KV_USAGE / usage))
        if wanted <= seqs:
            text, changes = more_kv_cache(flags)
            return Advice(f"The KV cache has no room for a larger batch. {text}", changes)
    if is_active:
        wanted = min(wanted, flags.max_num_seqs or wanted)
    elif flags.on_gpu and not flags.enforce_eager and wanted > _LARGEST_GRAPH:
        if seqs < _LARGEST_GRAPH:
            wanted = _LARGEST_GRAPH
        else:
            price += f"; on most cards, batches above {_LARGEST_GRAPH} lose their CUDA graphs"
    changes = [flags.change(name, wanted, price)]
    if wanted > (flags.max_num_batched_tokens or wanted):
        changes.append(flags.change("max_num_batched_tokens", wanted, price))
    return Advice.to_try(aim, *changes)


def _larger_steps(flags: Flags, aim: str) -> Advice:
    budget, in_a_step = flags.max_num_batched_tokens, flags.max_num_scheduled_tokens
    name, value = "max_num_batched_tokens", budget and 2 * budget
    if budget and in_a_step and 2 * in_a_step <= budget:
        name, value = "max_num_scheduled_tokens", 2 * in_a_step
    change = flags.change(name, value, "longer waits between tokens")
    text, changes = Advice.to_try(aim, change)
    return Advice(
        f"{text} If prompts arrive faster than they are computed, add a replica.", changes
    )


CAUSE = Cause(
    kind="queueing",
    headline="Requests wait in the queue before they start.",
    name="waiting in the queue",
    share=0.1,
    explain=explain,
    alert="VllmQueueing",
    meaning="Requests waited for a place in the batch, for room in a step, or for something else",
    cure="Raise the limit that kept them out",
)
