"""Divides the time between a request's arrival in the API server and the first step to count it."""

from collections.abc import Iterator, Sequence

from vllm_probe.formats.request import API_STAGES
from vllm_probe.formats.totals import Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.ledger.step import Arrival, Step

# The engine takes the requests that are there within this time after a step's end.
_TAKEN_WITHIN_US = 50_000


def waits_before(
    arrival: Arrival, step: Step, earlier: Sequence[Step], first_step: int
) -> list[tuple[str, Wait, Step | None]]:
    """Each part, its wait, and the step that it was behind. `earlier` leads up to `step`."""
    is_first = step.row.step == first_step
    # Where rows were lost or pruned, the request may have been served long before this step.
    follows = is_first or (earlier and earlier[-1].row.step == step.row.step - 1)
    until_us = max(arrival.began_us, step.start_us)
    if not follows and until_us > arrival.taken_us:
        return []
    sent_us = min(until_us, when_sent_us(arrival, earlier))
    found: list[tuple[str, Wait, Step | None]] = []
    for behind in earlier:
        if behind.end_us > sent_us:
            share = (behind.end_us - max(sent_us, behind.start_us)) / max(1, behind.row.interval_us)
            found += [
                (part, Wait(behind.unix_us, share * us), behind) for part, us in decoding_in(behind)
            ]
    uncovered_us = until_us - sent_us - sum(wait.us for _, wait, _ in found)
    peer_us = max(0, min(uncovered_us, step.peer_wait_us))
    in_engine = {parts.PEER: peer_us, parts.NO_STEP: uncovered_us - peer_us}
    for by_part in (_in_api_server(arrival, sent_us - arrival.began_us), in_engine):
        if (whole_us := sum(by_part.values())) < API_DELAY_FROM_US:
            by_part = {parts.HANDOVER: whole_us}
        elif is_first:
            # A launch's first request loads the chat template, and much else.
            by_part = {parts.COLD: whole_us}
        found += [
            (part, Wait(arrival.time_unix_us, us, 1, arrival.prompt_tokens), None)
            for part, us in by_part.items()
            if us >= 1
        ]
    return found


def _in_api_server(arrival: Arrival, left_us: float) -> dict[str, float]:
    by_part = {}
    for stage, us in zip(API_STAGES, arrival.api_us, strict=False):
        by_part[f"api_server/{stage}"] = own_us = min(us, left_us)
        left_us -= own_us
    return by_part | {parts.API_INPUT: left_us}


def when_sent_us(arrival: Arrival, earlier: Sequence[Step]) -> int:
    """If the API server did not say, the earliest that it can have sent the request."""
    if arrival.sent_us is not None:
        return arrival.sent_us
    for step in reversed(earlier):
        if step.end_us <= arrival.taken_us < step.end_us + _TAKEN_WITHIN_US:
            return max(arrival.began_us, step.start_us)
    return arrival.taken_us


def decoding_in(step: Step) -> Iterator[tuple[str, float]]:
    """A step's parts, for a request that decodes in it or waits for it to end."""
    yield parts.DECODE if step.row.requests else parts.NO_STEP, step.decode_us
    yield parts.OTHERS_PREFILL if step.interferes else parts.PREFILL, step.prefill_us
    yield from step.lost.items()
