"""One request's time, from its arrival to its last token going out, by the ledger's parts."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import accumulate
from typing import NamedTuple

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.ledger import parts
from vllm_probe.ledger.arrivals import decoding_in
from vllm_probe.ledger.step import Step

# The seven sums of parts that `why` shows, in order, each with its name for people.
SUMS = {
    "queued": "waiting in the queue",
    "prefill": "its own prefill",
    "decode": "decoding",
    "other_prefills": "other requests' prefills",
    "preempted": "being preempted",
    "stalls": "stalls and waits for a CPU",
    "other": "the API server, and other waits",
}
DELAYS = [name for name in SUMS if name not in ("prefill", "decode")]
# Most of a long answer's time is decoding, however slow it felt. So a delay of this share and
# length is its main cause, even if it is not the largest part.
MAIN_SHARE, _MAIN_US = 0.2, 100_000
_DECODING = (parts.DECODE, parts.SAMPLING, parts.DRAFTS, parts.GRAMMAR_MASKS)
_ENCODER = ("encoder_budget", "encoder_cache")

# The steps between two moments, each with the share of it that lies there.
StepsBetween = Callable[[int, int], list[tuple[float, Step]]]
# A request's time in µs, by one of SUMS and a part.
PartsUs = dict[tuple[str, str], float]


class Piece(NamedTuple):
    """What a request spent on one part during one step. `name` is one of SUMS."""

    name: str
    part: str
    step: Step
    us: float


def pieces_of(request: RequestRow, from_us: int, steps_between: StepsBetween) -> Iterator[Piece]:
    """From a moment until its end. The request's `monotonic_us` is on the steps' clock."""
    for stage, first_us, last_us in _stages(request, from_us):
        if first_us < last_us:
            yield from _in_stage(request, stage, steps_between(first_us, last_us))


def sum_of(part: str, decoding: str = "other") -> str:
    """Which of SUMS a part is in, for a request that neither waits in the queue nor prefills."""
    if parts.is_prefill(part) or part == parts.PEER:
        return "other_prefills"
    if part in (parts.HANDOVER, parts.NO_STEP) or parts.cause_of(part) == "api_server":
        return "other"
    return decoding if part in _DECODING else "stalls"


def by_sum(parts_us: PartsUs) -> dict[str, float]:
    sums_us = dict.fromkeys(SUMS, 0.0)
    for (name, _), us in parts_us.items():
        sums_us[name] += us
    return sums_us


def by_cause(parts_us: PartsUs, within: Container[str] = SUMS) -> dict[str, float]:
    """Without what was ordinary, and the most costly first."""
    causes_us = Counter[str]()
    for (name, part), us in parts_us.items():
        if name in within and us > 0:
            causes_us[parts.cause_of(part)] += us  # type: ignore[assignment]
    return {cause: us for cause, us in causes_us.most_common() if cause != "ordinary"}


def main_cause(parts_us: PartsUs, features: Container[str]) -> tuple[str, str | None]:
    """The one of SUMS that held a request up most, and the cause behind that, if it has one.

    The cost of one of `features` lies within several sums, prefill and decoding among them.
    """
    sums_us = by_sum(parts_us)
    least_us = max(_MAIN_US, MAIN_SHARE * sum(sums_us.values()))
    for cause, us in list(by_cause(parts_us).items())[:1]:
        if cause in features and us >= least_us:
            return max(SUMS, key=lambda name: by_cause(parts_us, [name]).get(cause, 0)), cause
    largest, delay = (max(names, key=sums_us.__getitem__) for names in (SUMS, DELAYS))
    name = delay if sums_us[delay] >= least_us else largest
    within = by_cause(parts_us, [name]).items() if name != "decode" else ()
    return name, next((cause for cause, us in within if us > MAIN_SHARE * sums_us[name]), None)


def _in_stage(request: RequestRow, stage: str, steps: list[tuple[float, Step]]) -> Iterator[Piece]:
    tokens = sum(share * step.row.prefill_tokens for share, step in steps)
    # How much of the prefill in these steps was the request's own.
    own = min(1, request.computed_tokens / tokens) if tokens else 1
    for share, step in steps:
        for name, part, us in _in_step(request, stage, step, own):
            if us > 0:
                yield Piece(name, part, step, share * us)


def _in_step(
    request: RequestRow, stage: str, step: Step, own: float
) -> Iterator[tuple[str, str, float]]:
    if stage == "decode":
        yield from ((sum_of(part, stage), part, us) for part, us in decoding_in(step))
        return
    working_us, added_us = step.decode_us + step.prefill_us + step.cpu_wait_us, step.added or {}
    if blocked := _blocked_part(request, stage, step.row):
        yield stage, blocked, working_us + step.added_us
    elif stage == "prefill":
        yield stage, parts.PREFILL, step.decode_us + own * step.prefill_us
        yield "other_prefills", parts.PREFILL, (1 - own) * step.prefill_us
        yield "stalls", step.cpu_part, step.cpu_wait_us
        for part, us in added_us.items():
            mine = own if parts.is_prefill(part) else 1
            yield stage, parts.PREFILL if part == parts.ENCODING else part, mine * us
            yield "other_prefills", part, (1 - mine) * us
    else:
        # A preempted request runs for a part of this time, to compute its context again.
        limit = "kv_cache" if stage == "preempted" and not step.row.limit else step.row.limit
        yield stage, parts.queued_for(limit), working_us
        yield from ((stage, part, us) for part, us in added_us.items())
    yield from (("stalls", part, us) for part, us in (step.stalls or {}).items())


def _blocked_part(request: RequestRow, stage: str, row: SchedulerStep) -> str | None:
    """The part for a step that the request was kept out of for a reason other than the limit."""
    if stage == "prefill":
        return parts.ENCODER_BUDGET if row.unencoded and request.blocked_by in _ENCODER else None
    reasons = row.blocked or {}
    for reason in (request.blocked_by, "kv_held", *_ENCODER, "bulk"):
        if reason in reasons:
            return parts.BLOCKED.get(str(reason))
    return None


def _stages(request: RequestRow, from_us: int) -> Iterator[tuple[str, int, int]]:
    """The request's life from a moment on, cut where its state changed."""
    arrival_us, end_us = request.monotonic_us, request.monotonic_us + request.end_us
    later_us = (
        end_us if after_us is None else min(end_us, arrival_us + after_us)
        for after_us in (request.scheduled_us, request.first_token_us, None)
    )
    edges = list(accumulate((from_us, *later_us), max))
    pauses = sorted((arrival_us + a, arrival_us + b) for a, b in request.preempted_us)
    for name, at_us, until_us in zip(
        ("queued", "prefill", "decode"), edges, edges[1:], strict=False
    ):
        for pause in pauses:
            first_us, last_us = max(at_us, pause[0]), min(until_us, pause[1])
            if first_us < last_us:
                yield name, at_us, first_us
                yield "preempted", first_us, last_us
                at_us = last_us
        yield name, at_us, until_us
