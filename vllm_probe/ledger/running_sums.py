"""Running sums of the steps' parts, so that a request is divided without a loop over its steps."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from msgspec import structs

from vllm_probe.ledger.step import Step

# Past this many points a sum keeps only some, and stays exact at those.
_MAX_POINTS = 8192


class _Sum:
    """An amount that grows evenly within each step that adds to it."""

    __slots__ = ("times_us", "totals")

    def __init__(self) -> None:
        self.times_us, self.totals = array("d", [0]), array("d", [0])

    def add(self, step: Step, amount: float, needed_from_us: float) -> None:
        times_us, totals = self.times_us, self.totals
        if step.start_us > times_us[-1]:
            times_us.append(step.start_us)
            totals.append(totals[-1])
        times_us.append(max(step.end_us, times_us[-1]))
        totals.append(totals[-1] + amount)
        if len(totals) > _MAX_POINTS:
            self._shrink(needed_from_us)

    def at(self, us: int) -> float:
        times_us, totals = self.times_us, self.totals
        n = bisect_right(times_us, us)
        if n in (0, len(totals)):
            return totals[n and -1]
        share = (us - times_us[n - 1]) / (times_us[n] - times_us[n - 1])
        return totals[n - 1] + share * (totals[n] - totals[n - 1])

    def _shrink(self, needed_from_us: float) -> None:
        times_us, totals = self.times_us, self.totals
        unneeded = max(1, bisect_right(times_us, needed_from_us) - 1)
        del times_us[:unneeded], totals[:unneeded]
        if len(totals) > _MAX_POINTS // 2:
            # The first and last point of each period are kept, so an idle time stays empty.
            period_us = 1 + (times_us[-1] - times_us[0]) * 4 / _MAX_POINTS
            periods = [-1, *(us // period_us for us in times_us), -1]
            kept = [n for n in range(len(totals)) if periods[n] != periods[n + 2]]
            self.times_us, self.totals = (
                array("d", [a[n] for n in kept]) for a in (times_us, totals)
            )


class RunningSums:
    """Steps that a request would divide alike are summed together."""

    def __init__(self) -> None:
        # The first step of each kind, and the sums of its fields.
        self._kinds: dict[object, tuple[Step, defaultdict[str, _Sum]]] = {}

    def add(self, steps: Iterable[Step], needed_from_us: float) -> None:
        for step in steps:
            row = step.row
            blocked = row.blocked and frozenset(row.blocked)
            kind = row.limit, blocked, not row.unencoded, not row.requests, step.interferes
            if (own := self._kinds.get((kind, step.cpu_part))) is None:
                own = structs.replace(step, arrivals=None), defaultdict(_Sum)
                self._kinds[kind, step.cpu_part] = own
            sums = own[1]
            sums["decode"].add(step, step.decode_us, needed_from_us)
            if step.cpu_wait_us:
                sums["cpu_wait"].add(step, step.cpu_wait_us, needed_from_us)
            if step.prefill_us or row.prefill_tokens:
                sums["prefill"].add(step, step.prefill_us, needed_from_us)
                sums["tokens"].add(step, row.prefill_tokens, needed_from_us)
            if step.stalls or step.added:
                for mark, by_part in (("!", step.stalls), ("+", step.added)):
                    for part, us in (by_part or {}).items():
                        sums[mark + part].add(step, us, needed_from_us)

    def steps_between(self, first_us: int, last_us: int) -> list[tuple[float, Step]]:
        """One step for each kind, which has the times of all its steps in that period."""
        found = []
        for example, sums in self._kinds.values():
            if sums["decode"].times_us[-1] <= first_us:
                continue
            us = {
                name: own.at(last_us) - own.at(first_us)
                for name, own in sums.items()
                if own.times_us[-1] > first_us
            }
            step = structs.replace(
                example,
                row=structs.replace(example.row, prefill_tokens=round(us.get("tokens", 0))),
                decode_us=us["decode"],
                prefill_us=us.get("prefill", 0),
                cpu_wait_us=us.get("cpu_wait", 0),
                stalls={name[1:]: own for name, own in us.items() if name[0] == "!"},
                added={name[1:]: own for name, own in us.items() if name[0] == "+"},
            )
            found.append((1.0, step))
        return found
