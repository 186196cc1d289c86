"""One request's time by the ledger's parts, with the steps that are the evidence for each."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.totals import Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.arrivals import waits_before
from vllm_probe.ledger.counting import count_arrival, count_wait
from vllm_probe.ledger.evidence import count_evidence
from vllm_probe.ledger.request_parts import PartsUs, pieces_of, sum_of
from vllm_probe.ledger.step import Arrival, Step


@dataclass
class Spent:
    """Each of SUMS has totals of its own, and the steps that it came from."""

    totals: defaultdict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    steps: defaultdict[str, list[Step]] = field(default_factory=lambda: defaultdict(list))
    # The counts of all those steps.
    evidence: Totals = field(default_factory=Totals)

    @property
    def parts_us(self) -> PartsUs:
        return {
            (name, part): cost.us
            for name, totals in self.totals.items()
            for part, cost in totals.parts.items()
        }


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
            count_arrival(spent.totals[sum_of(part)], part, wait, behind)
            spent.steps[sum_of(part)] += [behind] if behind and wait.us else []

    def steps_between(first_us: int, last_us: int) -> list[tuple[float, Step]]:
        last = bisect_left(steps, last_us, key=attrgetter("start_us"))
        found = steps[bisect_right(steps, first_us, key=attrgetter("end_us")) : last]
        for step in found:
            count_evidence(spent.evidence, step)
        return [
            ((min(s.end_us, last_us) - max(s.start_us, first_us)) / max(1, s.row.interval_us), s)
            for s in found
        ]

    for name, part, step, us in pieces_of(request, counted_us, steps_between):
        count_wait(spent.totals[name], part, step, us, 1)
        spent.steps[name].append(step)
    for start_us, pause_end_us in request.preempted_us:
        wait = Wait(request.time_unix_us + start_us, pause_end_us - start_us)
        spent.totals["preempted"][parts.KV_CACHE].note(wait)
    spent.totals["preempted"].preemptions = request.preemptions
    # Time that no step covers, as where rows were lost or pruned.
    if (left_us := request.end_us - sum(each.request_us for each in spent.totals.values())) > 0:
        spent.totals["other"][parts.HANDOVER].add(left_us)
    return spent
