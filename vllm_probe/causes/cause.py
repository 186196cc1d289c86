"""What the file of a cause defines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_probe.causes.finding import UNTESTED, Change
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals

# Less than this in all is never a finding, whatever its share.
MIN_COST_US = 500_000


class Advice(NamedTuple):
    text: str
    changes: Sequence[Change] = ()

    @classmethod
    def to_try(cls, aim: str, *changes: Change) -> "Advice":
        """Such as "Try --max-num-seqs 8 (now 2), to start requests sooner. The price: ..."."""
        first = changes[0]
        verb = "Leave out" if first.value is False else "Try" if first.value else "Raise"
        named = " with ".join(map(str, changes))
        return cls(f"{verb} {named}, {aim}. {UNTESTED} The price: {first.price}.", changes)


class Explanation(NamedTuple):
    text: str
    advice: Advice
    # Sentences that show it, each with its Unix time in µs if it has one.
    evidence: Sequence[tuple[int | None, str]] = ()
    # In place of the cause's, where that would claim more than the source shows.
    headline: str | None = None


@dataclass(frozen=True)
class Cause:
    # In findings and metrics, and before the slash in the names of the ledger's parts.
    kind: str
    # The verdict, when it is the most costly.
    headline: str
    # What a request's time "was spent on".
    name: str
    # It is a finding from this share of the requests' time, or if it once froze a stream.
    share: float
    # Metrics have no single waits, so this must work without `Cost.longest` and `Cost.waits`.
    explain: Callable[[Totals, Flags], Explanation]
    alert: str
    # For the manual's table, and the alert's description.
    meaning: str
    cure: str
    # For a cause that is not judged by its share.
    test: Callable[[Totals], bool] | None = None
    # A cause whose finding includes this one's.
    told_by: str | None = None
    # What is worth knowing about it where it is no finding.
    note: Callable[[Totals, Flags], str | None] | None = None
    # It shows only for an engine that lists it in `sees`.
    needs_hook: bool = False
    # For a model that generates no tokens, where `headline` speaks of them.
    pooling_headline: str | None = None
    # Whether it is a finding by its evidence alone, in a source that cannot show its cost.
    without_cost: Callable[[Totals], bool] | None = None

    def is_finding(self, totals: Totals) -> bool:
        if self.without_cost and self.kind in totals.unseen and self.without_cost(totals):
            return True
        if self.test:
            return self.test(totals)
        cost = totals.of(self.kind)
        is_large = cost.us >= max(MIN_COST_US, self.share * totals.request_us)
        return is_large or (cost.freezes > 0 and cost.us > 0)
