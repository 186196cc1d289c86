"""Shares the time of a second's steps among the requests that ran in it.

Prefill goes by the tokens that each computed. Decoding goes by how long each decoded, and by what
the cost model says that its context costs. Stalls and waits for a CPU go with both.
"""

import math
from collections.abc import Iterable

import msgspec

from vllm_probe.formats.request import RequestRow
from vllm_probe.ledger.cost import CostModel
from vllm_probe.ledger.step import Step

# A server knows what its requests did for so long after the steps that it settles.
KNOWN_AHEAD_US = 2_000_000


class Share(msgspec.Struct, gc=False):
    """In a server, the row is still being filled in until it has a `finish`."""

    row: RequestRow
    input_us: float = 0
    output_us: float = 0


def share_out(steps: list[Step], shares: Iterable[Share], model: CostModel) -> None:
    steps = [step for step in steps if step.row.requests]
    if not steps:
        return
    start_us, end_us = steps[0].start_us, steps[-1].end_us
    prefilling: list[tuple[Share, float]] = []
    decoding: list[tuple[Share, float, float]] = []
    present, present_us = 0, 0.0
    for share in shares:
        row = share.row
        if row.scheduled_us is None or (began_us := row.monotonic_us + row.scheduled_us) >= end_us:
            continue
        last_us = row.monotonic_us + row.end_us if row.finish else math.inf
        if last_us <= start_us:
            continue
        first_us = last_us if row.first_token_us is None else row.monotonic_us + row.first_token_us
        from_us, until_us = max(start_us, began_us), min(end_us, last_us)
        present, present_us = present + 1, present_us + until_us - from_us
        if first_us > from_us:
            whole_us = min(first_us, end_us + KNOWN_AHEAD_US) - began_us
            tokens = (1 + row.computed_tokens) * (min(first_us, end_us) - from_us) / whole_us
            prefilling.append((share, tokens))
        decoding_from_us = max(from_us, first_us)
        if (us := until_us - decoding_from_us) > 0:
            for paused in row.preempted_us:
                pause_us, resumed_us = (row.monotonic_us + each for each in paused)
                us -= max(0, min(until_us, resumed_us) - max(decoding_from_us, pause_us))
            decoding.append((share, max(1, us), decoding_from_us - first_us))
    busy_us = sum([step.row.interval_us for step in steps])
    # A request is saved when it ends, and what a running one used must not go to the others. But
    # under async scheduling, a step or two still count one that has ended.
    running_us = sum([step.row.running * step.row.interval_us for step in steps])
    slack_us = 2 * (present + 1) * max([step.row.interval_us for step in steps])
    known_us = busy_us * (present_us / running_us if running_us > present_us + slack_us else 1)
    prefill_us = sum([step.all_prefill_us for step in steps if step.held_tokens])
    decode_us = sum([step.decode_us for step in steps])
    of_input = prefill_us / max(1, prefill_us + decode_us)
    of_input = of_input if prefilling and decoding else float(not decoding)
    all_tokens = sum(tokens for _, tokens in prefilling)
    for share, tokens in prefilling:
        share.input_us += of_input * known_us * tokens / all_tokens
    weights = _decoding_weights(decoding, busy_us, len(steps), model)
    all_weights = sum(weights)
    for (share, _, _), weight in zip(decoding, weights, strict=True):
        share.output_us += (1 - of_input) * known_us * weight / all_weights


def _decoding_weights(
    decoding: list[tuple[Share, float, float]], busy_us: float, steps: int, model: CostModel
) -> list[float]:
    """Each request comes with its time in these steps, and how long it had decoded before."""
    prices = model.decode
    if not (prices and decoding):
        return [us for _, us, _ in decoding]
    a_token, a_context, *_ = prices.of_work
    at_once = max(1, sum(us for _, us, _ in decoding) / max(1, busy_us))
    a_request, step_us = max(1, prices.fixed / at_once + a_token), max(1, busy_us / steps)
    return [
        us * (a_request + max(0, a_context) * (share.row.prompt_tokens + before_us / step_us))
        for share, us, before_us in decoding
    ]
