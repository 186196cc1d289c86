"""What requests went through, in a recording or in a replay, and the figures made of that."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from vllm_probe.causes.prediction import Figures
from vllm_probe.formats.slo import Slo

# A time between tokens, and how many streams had it.
Gap = tuple[float, int]


class Served(NamedTuple):
    """The two lengths are from its arrival."""

    arrival_us: float
    first_token_us: float
    total_us: float
    output_tokens: int
    # The same for the samples or prompts that came in one call.
    call: int

    @property
    def per_token_us(self) -> float:
        return (self.total_us - self.first_token_us) / max(1, self.output_tokens - 1)

    def meets(self, slo: Slo) -> bool:
        return max(slo.excess_us(self.first_token_us, self.total_us, self.output_tokens)) <= 0


@dataclass
class Outcome:
    requests: list[Served] = field(default_factory=list)
    # Those of a replay's steps that only decode, which real noise would spread; and the rest.
    decode_gaps: list[Gap] = field(default_factory=list)
    other_gaps: list[Gap] = field(default_factory=list)

    def add(self, other: "Outcome") -> None:
        self.requests += other.requests
        self.decode_gaps += other.decode_gaps
        self.other_gaps += other.other_gaps

    def met_share(self, slo: Slo | None) -> float | None:
        """Of the calls. One meets the targets if each of its samples does."""
        if slo is None:
            return None
        missed = {each.call for each in self.requests if not each.meets(slo)}
        return 1 - len(missed) / len({each.call for each in self.requests})

    @property
    def request_us(self) -> float:
        return fmean(request.total_us for request in self.requests)

    @property
    def badness(self) -> float:
        """One figure for all that users feel, so that no two pieces of advice can undo each other.

        It is the logarithm of a product: the mean wait for a first token, the mean request, and
        the time between tokens that a stream is in at a random moment. A freeze counts by its
        length in that last one.
        """
        gaps = self.decode_gaps + self.other_gaps
        gap_us = sum(us * us * n for us, n in gaps) / max(1, sum(us * n for us, n in gaps))
        first_us = fmean(request.first_token_us for request in self.requests)
        return math.log(max(1, first_us) * max(1, gap_us) * max(1, self.request_us))

    def figures(self, slo: Slo | None, noise: Sequence[float] = (1,)) -> Figures:
        """`noise` has equally likely ratios of a real decode step's time to the expected."""
        requests = self.requests
        first_us = sorted(each.first_token_us for each in requests)
        tokens = sum(each.output_tokens for each in requests)
        streaming_us = sum(each.total_us - each.first_token_us for each in requests)
        end_us = max(each.arrival_us + each.total_us for each in requests)
        longest_us = max(
            max(noise) * max(self.decode_gaps, default=(0, 0))[0],
            max(self.other_gaps, default=(0, 0))[0],
        )
        times_us = (
            quantile(first_us, 0.5),
            quantile(first_us, 0.99),
            streaming_us / max(1, tokens - len(requests)),
            self._gap_p99_us(noise, longest_us),
            longest_us,
            self.request_us,
        )
        per_s = 1e6 * tokens / max(1, end_us - min(each.arrival_us for each in requests))
        return Figures.of([*(us / 1000 for us in times_us), per_s], self.met_share(slo))

    def _gap_p99_us(self, noise: Sequence[float], longest_us: float) -> float:
        decode, other = _Tail(self.decode_gaps), _Tail(self.other_gaps)

        def with_so_many_above_us(count: int) -> float:
            low_us, high_us = 0.0, longest_us
            for _ in range(22):
                us = (low_us + high_us) / 2
                above = other.above(us) + fmean([decode.above(us / ratio) for ratio in noise])
                low_us, high_us = (us, high_us) if above > count else (low_us, us)
            return high_us

        place = 0.01 * max(0, decode.count + other.count - 1)
        longer, shorter = map(with_so_many_above_us, (math.floor(place), math.ceil(place)))
        return longer + (shorter - longer) * (place % 1)


class _Tail:
    def __init__(self, gaps: list[Gap]) -> None:
        gaps = sorted(gaps)
        self._times_us = [us for us, _ in gaps]
        self._up_to = list(accumulate((count for _, count in gaps), initial=0))
        self.count = self._up_to[-1]

    def above(self, us: float) -> int:
        return self.count - self._up_to[bisect_right(self._times_us, us)]


def quantile(values: Sequence[float], share: float) -> float:
    """Of sorted values. It is interpolated, as those of `vllm bench serve` are."""
    place = share * (len(values) - 1)
    below, above = values[math.floor(place)], values[math.ceil(place)]
    return below + (above - below) * (place % 1)
