"""The expected time of a batch, fitted from a server's own steps.

A step costs a fixed time, a price for each token, and a price for the context that attention
reads. Steps with a prefill run other kernels, so they have prices of their own.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log2
from operator import mul
from typing import NamedTuple

# In a batch's size, so much context counts as one token. These only order batches, and bound the
# time of one that is larger than any seen. They are low, so that the bound errs on the high side.
_DECODE_CONTEXT_A_TOKEN, _ATTENTION_A_TOKEN = 1000, 4000
# One slow step must not pass for the cost of a new size, so a size is known from this many.
_MIN_STEPS = 3
# A step this far from the fit, as a share of it, has half the weight.
_OUTLIER_SHARE = 0.1
_PASSES = 4
# Neighbouring steps err alike, so more samples than this add no certainty.
_MAX_INDEPENDENT, _MIN_NOISE = 400, 0.01
# An estimate is given only if each of its terms is known to this share of a step.
_MAX_TERM_ERROR = 0.04
# A GPU takes about as long for any batch up to one of these many tokens.
_FLAT_UP_TO = (32, 64, 128, 256, 512)


class Work(NamedTuple):
    """What a batch computes. A sum that is not known is 0."""

    decode_tokens: float
    # The summed context of the decoding requests.
    decode_context: float = 0
    prefill_tokens: float = 0
    # For each chunk of a prompt: its length, times the context before it plus half its length.
    prefill_attention: float = 0

    @property
    def size(self) -> float:
        decode = self[0] + self[1] / _DECODE_CONTEXT_A_TOKEN
        return decode + self[2] + self[3] / _ATTENTION_A_TOKEN


# A batch, its time, and how many steps it stands for.
Sample = tuple[Work, float, float]


@dataclass(frozen=True)
class Prices:
    """The fit of the steps with a prefill, or of those without."""

    fixed: float
    # The price of each field of `Work`.
    of_work: tuple[float, ...]
    smallest: float
    largest: float
    # Whether the batches varied enough to tell the terms apart.
    separable: bool

    @property
    def reach(self) -> float:
        """The largest size that the prices hold for. A range of sizes shows how time grows."""
        return self.largest + (self.largest - self.smallest)

    def time(self, work: Work) -> float:
        a, b, c, d = self.of_work
        return self.fixed + a * work[0] + b * work[1] + c * work[2] + d * work[3]

    def at_nearest_size(self, work: Work) -> float:
        """The time of a batch that is scaled to the nearest size that the prices hold for."""
        size = work.size or self.smallest
        scale = min(max(size, self.smallest), self.reach) / size
        return self.fixed + (self.time(work) - self.fixed) * scale


@dataclass(frozen=True)
class CostModel:
    """Times are in the unit of the samples. What too few steps cannot say is None."""

    decode: Prices | None = None
    prefill: Prices | None = None

    @classmethod
    def fit(cls, samples: Iterable[Sample]) -> "CostModel":
        valid = [each for each in samples if each[1] > 0 and each[2] > 0 and each[0].size > 0]
        return cls(
            _fit([each for each in valid if not each[0].prefill_tokens]),
            _fit([each for each in valid if each[0].prefill_tokens]),
        )

    def expected(self, work: Work) -> float | None:
        prices = self._prices(work)
        return prices.time(work) if prices else None

    def covers(self, work: Work) -> bool:
        """Whether batches of about this size were fitted."""
        prices = self._prices(work)
        return prices is not None and prices.smallest / 1.25 <= work.size <= prices.largest * 1.25

    def at_most(self, work: Work) -> float | None:
        """The expected time, with room for a batch that is larger than any fitted.

        A batch twice as large takes at most twice as long, and no token of a prompt costs more
        than a whole decode step.
        """
        if prices := self._prices(work):
            return prices.at_nearest_size(work) * max(1, work.size / prices.reach)
        if self.decode:
            return self.decode.at_nearest_size(Work(max(1, work[0]), work[1])) * (1 + work.size)
        return None

    def decoding_alone(self, work: Work) -> float | None:
        """What a step would have taken without its prefill."""
        decoders = Work(work.decode_tokens, work.decode_context)
        if self.decode:
            return self.decode.at_nearest_size(decoders)
        return self.prefill.time(decoders) if self.prefill and self.prefill.separable else None

    def flat_below_tokens(self, work: Work) -> float | None:
        """How much of this prefill costs as much as a step's fixed time. A shorter gains little."""
        prices, prefill = self.prefill, Work(0, 0, *work[2:])
        if not (prices and prices.largest >= 2 * prices.smallest):
            return None
        added = prices.time(prefill) - prices.fixed
        return work.prefill_tokens * prices.fixed / added if added > 0 else None

    def _prices(self, work: Work) -> Prices | None:
        return self.prefill if work[2] else self.decode


class RunningCosts:
    """A cost model that follows a server, from a sample of its latest steps of each size."""

    _KEPT_OF_A_SIZE = 12
    # Once a size has its sample, one step in so many replaces the oldest. A slow step's chance
    # is as many times lower again, so that an incident has to last before it counts as usual.
    _EVERY = 12
    _REFIT_AFTER = 256

    def __init__(self) -> None:
        self._samples: dict[int, deque[Sample]] = {}
        self._model = CostModel()
        self._seen = 0
        # How much the sample has changed since the fit.
        self._changed = 0

    def learn(self, work: Work, time: float, slow: bool = False) -> None:
        key = int(2 * log2(work.size + 1)) + (1000 if work[2] else 0)
        kept = self._samples.get(key)
        if kept is None:
            kept = self._samples[key] = deque(maxlen=self._KEPT_OF_A_SIZE)
        self._seen += 1
        if self._seen % self._EVERY ** ((len(kept) == self._KEPT_OF_A_SIZE) + slow):
            return
        kept.append((work, time, 1))
        is_new = len(kept) in (_MIN_STEPS, self._KEPT_OF_A_SIZE - 1) or not self._model.covers(work)
        self._changed += self._REFIT_AFTER if is_new and len(kept) < self._KEPT_OF_A_SIZE else 4

    @property
    def model(self) -> CostModel:
        if self._changed >= self._REFIT_AFTER:
            self._changed = 0
            self._model = CostModel.fit(each for kept in self._samples.values() for each in kept)
        return self._model


def can_split(prices: Prices, samples: Iterable[Sample]) -> bool:
    """Whether the prices tell context from tokens, even if small batches all take as long.

    Attention's work grows with the square of a prompt, so its price can stand in for that bend.
    """
    fitted = [each for each in samples if each[1] > 0 and 0 < each[0].size <= prices.largest]
    works, times, counts = zip(*fitted, strict=True)
    tokens = [work.decode_tokens + work.prefill_tokens for work in works]

    def context_share(of_work: Sequence[float]) -> float:
        return sum(of_work[1] * work[1] + of_work[3] * work[3] for work in works) / sum(times)

    def with_floor(flat: int) -> list[float]:
        rows = [(1.0, *work, max(0, flat - own)) for work, own in zip(works, tokens, strict=True)]
        return fit_prices(rows, times, counts)[0][1:]

    return prices.separable and all(
        abs(context_share(with_floor(flat)) - context_share(prices.of_work)) <= 2 * _MAX_TERM_ERROR
        for flat in _FLAT_UP_TO
        if min(tokens) < flat < max(tokens)
    )


def _fit(samples: list[Sample]) -> Prices | None:
    samples.sort(key=lambda sample: -sample[0].size)
    largest = _size_known_from(samples)
    if largest is None:
        return None
    works, times, counts = zip(*(each for each in samples if each[0].size <= largest), strict=True)
    (fixed, *of_work), separable = fit_prices([(1.0, *work) for work in works], times, counts)
    return Prices(fixed, tuple(of_work), works[-1].size, largest, separable)


def fit_prices(
    rows: Sequence[Sequence[float]], times: Sequence[float], counts: Sequence[float]
) -> tuple[list[float], bool]:
    """The price of each of the rows' terms, and whether the rows tell the terms apart.

    It is least squares on relative errors, with no negative price, and outliers weighted down.
    """
    terms = list(zip(*rows, strict=True))
    used = [number for number, column in enumerate(terms) if any(column)]
    columns = [terms[number] for number in used]
    # The first pass has no fit to go by. Weights of 1 / time² keep slow steps from pulling it.
    floor = sorted(times)[len(times) // 5]
    weights = [count / max(time, floor) ** 2 for time, count in zip(times, counts, strict=True)]
    for _ in range(_PASSES):
        prices, errors = _solve(columns, times, weights)
        fitted = [
            max(sum(map(mul, prices, row)), floor / 100) for row in zip(*columns, strict=True)
        ]
        weights = [
            count / (fit * fit + ((time - fit) / _OUTLIER_SHARE) ** 2)
            for time, fit, count in zip(times, fitted, counts, strict=True)
        ]
    misses = sorted(abs(time / fit - 1) for time, fit in zip(times, fitted, strict=True))
    # For normal noise, 1.5 times the median miss is its deviation.
    noise = max(_MIN_NOISE, 1.5 * misses[len(misses) // 2])
    independent = min(len(rows) - len(columns), _MAX_INDEPENDENT)
    separable = independent > 0 and noise * max(errors) <= _MAX_TERM_ERROR * independent**0.5
    return [prices[used.index(n)] if n in used else 0.0 for n in range(len(terms))], separable


def _size_known_from(largest_first: list[Sample]) -> float | None:
    steps = 0.0
    for work, _, count in largest_first:
        if (steps := steps + count) >= _MIN_STEPS:
            return work.size
    return None


def _solve(
    columns: list[tuple[float, ...]], times: Sequence[float], weights: list[float]
) -> tuple[list[float], list[float]]:
    """Each column's price, and how much noise in one step would move that term, as shares.

    A column that the earlier ones already explain gets no price, and its error is infinite.
    """
    count, weighted = len(columns), [list(map(mul, column, weights)) for column in columns]
    normal = [[sum(map(mul, row, other)) for other in (*columns, times)] for row in weighted]
    free = list(range(count))
    errors = None
    while True:
        swept, solved = _sweep(normal, free)
        if errors is None:
            errors = [
                (swept[n][n] * normal[n][n]) ** 0.5 if n in solved else float("inf") for n in free
            ]
        prices = [swept[n][count] if n in solved else 0.0 for n in range(count)]
        if min(prices) >= 0:
            return prices, errors
        free.remove(min(free, key=lambda n: prices[n] * normal[n][n] ** 0.5))


def _sweep(normal: list[list[float]], free: list[int]) -> tuple[list[list[float]], list[int]]:
    """Gauss-Jordan in place of an inverse: the last column becomes the solution."""
    rows, solved = [row[:] for row in normal], []
    for n in free:
        pivot = rows[n][n]
        if pivot > 1e-9 * normal[n][n]:
            solved.append(n)
            rows[n][n] = 1
            own = rows[n] = [value / pivot for value in rows[n]]
            for other, row in enumerate(rows):
                if other != n:
                    factor, row[n] = row[n], 0
                    rows[other] = [a - factor * b for a, b in zip(row, own, strict=True)]
    return rows, solved
