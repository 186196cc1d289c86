"""One request's time, from its arrival to its last token going out, by the ledger's parts."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter

from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.totals import Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.arrivals import decoding_in, waits_before
from vllm_probe.ledger.counting import count_arrival, count_wait
from vllm_probe.ledger.evidence import count_evidence
from vllm_probe.ledger.step import Arrival, Step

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
_DECODING = (parts.DECODE, parts.SAMPLING, parts.DRAFTS, parts.GRAMMAR_MASKS)
_ENCODER = ("encoder_budget", "encoder_cache")
_END = attrgetter("end_us")


@dataclass
class Spent:
    """Each of SUMS has totals of its own, and the steps that it came from."""

    totals: defaultdict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    steps: defaultdict[str, list[Step]] = field(default_factory=lambda: defaultdict(list))
    # The counts of all those steps.
    evidence: Totals = field(default_factory=Totals)

    def add(self, name: str, part: str, step: Step, us: float) -> None:
        if us > 0:
            count_wait(self.totals[name], part, step, us, 1)
            self.steps[name].append(step)


def divide(request: RequestRow, steps: list[Step]) -> Spent:
    """`steps` are its engine's, in order. The request's `monotonic_us` is on their clock."""
    spent, arrival = Spent(), Arrival.of(request)
    end_us = request.monotonic_us + request.end_us
    first = bisect_left(steps, arrival.taken_us, key=attrgetter("row.monotonic_us"))
    counted_us = arrival.began_us
    if first < len(steps) and steps[first].start_us <= end_us:
        waits = waits_before(arrival, steps[first], steps[max(0, first - 8) : first], 0)
        counted_us = max(counted_us, steps[first].start_us)
        for part, wait, behind in waits:
            count_arrival(spent.totals[_sum_of(part, "other")], part, wait, behind)
            spent.steps[_sum_of(part, "other")] += [behind] if behind and wait.us else []
    for stage, period in _stages(request, counted_us):
        last = bisect_left(steps, period.last_us, key=attrgetter("start_us"))
        _divide_stage(
            spent,
            request,
            stage,
            period,
            steps[bisect_right(steps, period.first_us, key=_END) : last],
        )
    for start_us, pause_end_us in request.preempted_us:
        wait = Wait(request.time_unix_us + start_us, pause_end_us - start_us)
        spent.totals["preempted"][parts.KV_CACHE].note(wait)
    spent.totals["preempted"].preemptions = request.preemptions
    # Time that no step covers, as where rows were lost or pruned.
    if (left_us := request.end_us - sum(each.request_us for each in spent.totals.values())) > 0:
        spent.totals["other"][parts.HANDOVER].add(left_us)
    return spent


def _divide_stage(
    spent: Spent, request: RequestRow, stage: str, period: Period, steps: list[Step]
) -> None:
    shares = [
        (min(step.end_us, period.last_us) - max(step.start_us, period.first_us))
        / max(1, step.row.interval_us)
        for step in steps
    ]
    tokens = sum(share * s.row.prefill_tokens for share, s in zip(shares, steps, strict=True))
    # How much of the prefill in these steps was the request's own.
    computed = request.prompt_tokens - request.cached_tokens - request.external_tokens
    own = min(1, max(0, computed) / tokens) if tokens else 1
    for share, step in zip(shares, steps, strict=True):
        times_us = step.decode_us, step.prefill_us, step.cpu_wait_us
        decode_us, prefill_us, cpu_wait_us = (share * us for us in times_us)
        count_evidence(spent.evidence, step)
        if stage == "decode":
            for part, us in decoding_in(step):
                spent.add(_sum_of(part, stage), part, step, share * us)
            continue
        added_us = {part: share * us for part, us in (step.added or {}).items()}
        if blocked := _blocked_part(request, stage, step.row):
            whole_us = decode_us + prefill_us + cpu_wait_us + sum(added_us.values())
            spent.add(stage, blocked, step, whole_us)
        elif stage == "prefill":
            spent.add(stage, parts.PREFILL, step, decode_us + own * prefill_us)
            spent.add("other_prefills", parts.PREFILL, step, (1 - own) * prefill_us)
            spent.add("stalls", step.cpu_part, step, cpu_wait_us)
            for part, us in added_us.items():
                mine = own if parts.is_prefill(part) else 1
                spent.add(stage, parts.PREFILL if part == parts.ENCODING else part, step, mine * us)
                spent.add("other_prefills", part, step, (1 - mine) * us)
        else:
            # A preempted request runs for a part of this time, to compute its context again.
            limit = "kv_cache" if stage == "preempted" and not step.row.limit else step.row.limit
            spent.add(stage, parts.queued_for(limit), step, decode_us + prefill_us + cpu_wait_us)
            for part, us in added_us.items():
                spent.add(stage, part, step, us)
        for part, us in (step.stalls or {}).items():
            spent.add("stalls", part, step, share * us)


def _blocked_part(request: RequestRow, stage: str, row: SchedulerStep) -> str | None:
    """The part for a step that the request was kept out of for a reason other than the limit."""
    if stage == "prefill":
        return parts.ENCODER_BUDGET if row.unencoded and request.blocked_by in _ENCODER else None
    reasons = row.blocked or {}
    for reason in (request.blocked_by, "kv_held", *_ENCODER, "bulk"):
        if reason in reasons:
            return parts.BLOCKED.get(str(reason))
    return None


def _sum_of(part: str, decoding: str) -> str:
    """Which of SUMS a part is in, for a request that neither waits in the queue nor prefills."""
    if parts.is_prefill(part) or part == parts.PEER:
        return "other_prefills"
    if part in (parts.HANDOVER, parts.NO_STEP) or parts.cause_of(part) == "api_server":
        return "other"
    return decoding if part in _DECODING else "stalls"


def _stages(request: RequestRow, from_us: int) -> Iterator[tuple[str, Period]]:
    """The request's life from a moment on, cut where its state changed."""
    arrival_us, end_us = request.monotonic_us, request.monotonic_us + request.end_us
    later_us = (
        end_us if after_us is None else min(end_us, arrival_us + after_us)
        for after_us in (request.scheduled_us, request.first_token_us, None)
    )
    edges = list(accumulate((from_us, *later_us), max))
    pauses = sorted(Period(arrival_us + a, arrival_us + b) for a, b in request.preempted_us)
    for name, at_us, until_us in zip(
        ("queued", "prefill", "decode"), edges, edges[1:], strict=False
    ):
        for pause in pauses:
            first_us, last_us = max(at_us, pause.first_us), min(until_us, pause.last_us)
            if first_us < last_us:
                yield name, Period(at_us, first_us)
                yield "preempted", Period(first_us, last_us)
                at_us = last_us
        yield name, Period(at_us, until_us)
