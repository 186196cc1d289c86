"""What a step costs in a replay.

These are the terms of the ledger's cost model, but the price of the tokens may bend. A replay asks
about other sizes than the usual ones, and a GPU takes about as long for any small batch.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import hypot, log2
from typing import NamedTuple

from vllm_probe.formats.rollup import StepSums
from vllm_probe.ledger.cost import Work, fit_prices

# The price may bend at sizes that are this far apart, with so many steps from one to the next.
_BEND_RATIO, _STEPS_A_BEND = 1.4, 8
# A step's time may be off by this share for each doubling between its size and one that was seen.
_DOUBT_A_DOUBLING = 0.12
# At most so much between two sizes that were seen, and so much beyond them.
_MAX_DOUBT_BETWEEN, _MAX_DOUBT = 0.12, 0.6


class _Mean(NamedTuple):
    tokens: float
    work: Work
    us: float
    steps: int


@dataclass(frozen=True)
class Curve:
    """The time of the steps with a prefill, or of those without."""

    # The sizes at which the price bends, in tokens, and the time there without the terms below.
    sizes: list[float]
    times_us: list[float]
    # For each decoding request beyond its token, for its context, and for a prefill's attention.
    decoder_us: float
    context_us: float
    attention_us: float
    # Outside those sizes: the time with no tokens, and the price of each token above the largest.
    empty_us: float = 0
    token_us: float = 0

    def of_tokens_us(self, tokens: float) -> float:
        sizes, times_us = [0, *self.sizes], [self.empty_us, *self.times_us]
        if tokens >= sizes[-1]:
            return times_us[-1] + self.token_us * (tokens - sizes[-1])
        return sum(a * b for a, b in zip(_weights(sizes, tokens), times_us, strict=True))

    def doubt(self, tokens: float) -> float:
        """The share by which a step may be off, because none of about its size was seen."""
        doublings = min(abs(log2(tokens / size)) for size in self.sizes) - log2(_BEND_RATIO)
        most = _MAX_DOUBT_BETWEEN if self.sizes[0] < tokens < self.sizes[-1] else _MAX_DOUBT
        return min(most, _DOUBT_A_DOUBLING * max(0, doublings))

    @property
    def slope_us(self) -> float | None:
        """What a token adds among the largest sizes. None if the sizes hardly differed."""
        largest = self.sizes[-1]
        if largest < 1.5 * self.sizes[0]:
            return None
        smaller = max(self.sizes[0], largest / 3)
        return max(0, (self.times_us[-1] - self.of_tokens_us(smaller)) / (largest - smaller))


class StepCosts(NamedTuple):
    decode: Curve
    prefill: Curve

    def expected_us(self, work: Work) -> float:
        curve = self.prefill if work.prefill_tokens else self.decode
        return (
            curve.of_tokens_us(work.decode_tokens + work.prefill_tokens)
            + curve.decoder_us * work.decode_tokens
            + curve.context_us * work.decode_context
            + curve.attention_us * work.prefill_attention
        )

    def ratio(self, sums: Iterable[StepSums]) -> float:
        """The time that some steps took, over the time expected of them."""
        means = _means(sums)
        expected_us = sum(each.steps * self.expected_us(each.work) for each in means)
        return sum(each.steps * each.us for each in means) / expected_us if expected_us else 1


def fit_costs(sums: Iterable[StepSums]) -> StepCosts | None:
    """None without a step that had a prefill."""
    means = _means(sums)
    prefill = _fit([each for each in means if each.work.prefill_tokens])
    decode = _fit([each for each in means if not each.work.prefill_tokens])
    if prefill is None:
        return None
    least_us, size = prefill.times_us[0], prefill.sizes[0]
    if decode:
        empty_us = min(decode.times_us[0], least_us)
    else:
        empty_us = max(least_us - (prefill.slope_us or 0) * size, least_us / (1 + size))
    token_us = prefill.slope_us or max(0, prefill.times_us[-1] - empty_us) / prefill.sizes[-1]
    prefill = replace(prefill, empty_us=empty_us, token_us=token_us)
    if decode is None:
        return StepCosts(prefill, prefill)
    least_us, slope_us = decode.times_us[0], decode.slope_us
    empty_us = max(least_us - (slope_us or 0) * decode.sizes[0], least_us / 2)
    # Where the batch never varied, a decoding request is taken to cost as much as a prompt's token.
    token_us = token_us if slope_us is None else slope_us
    return StepCosts(replace(decode, empty_us=empty_us, token_us=token_us), prefill)


def _means(sums: Iterable[StepSums]) -> list[_Mean]:
    means = []
    for each in sums:
        parts = each.decode_tokens, each.decode_context, each.prefill_tokens, each.prefill_attention
        if 0 < each.count <= parts[0] + parts[2] and each.us > 0 and min(parts) >= 0:
            work = Work(*(part / each.count for part in parts))
            means.append(_Mean(work[0] + work[2], work, each.us / each.count, each.count))
    return sorted(means)


def _fit(means: list[_Mean]) -> Curve | None:
    if not means:
        return None
    sizes, steps = [means[0].tokens], 0
    for each in means:
        steps += each.steps
        if each.tokens >= _BEND_RATIO * sizes[-1] and steps >= _STEPS_A_BEND:
            sizes, steps = [*sizes, each.tokens], 0
    if means[-1].tokens >= _BEND_RATIO * sizes[-1]:
        sizes.append(means[-1].tokens)
    elif len(sizes) > 1:
        sizes[-1] = means[-1].tokens
    rows = [
        (*_weights(sizes, tokens), work.decode_tokens * bool(work.prefill_tokens), work[1], work[3])
        for tokens, work, _, _ in means
    ]
    prices, _ = fit_prices(rows, [each.us for each in means], [each.steps for each in means])
    return Curve(sizes, prices[:-3], *prices[-3:])


def _weights(sizes: list[float], tokens: float) -> list[float]:
    """How much each size counts in a straight line between the two on either side of `tokens`."""
    weights, above = [0.0] * len(sizes), min(bisect_left(sizes, tokens), len(sizes) - 1)
    weights[above] = 1
    if above and tokens < sizes[above]:
        weights[above] = (tokens - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        weights[above - 1] = 1 - weights[above]
    return weights


class Lean(NamedTuple):
    """Takes steps as slow as they may be if `side` is 1, and as fast if it is -1."""

    side: int = 0
    # The shares by which steps may be off, beside the doubt about their size.
    decode: float = 0
    prefill: float = 0


EXPECTED = Lean()


class Prices(dict[int, tuple[float, float, float, float]]):
    """By a step's tokens: their time, and the curve's three other prices."""

    def __init__(self, curve: Curve, side: int, doubt: float) -> None:
        self._curve, self._side, self._doubt = curve, side, doubt

    def __missing__(self, tokens: int) -> tuple[float, float, float, float]:
        curve = self._curve
        scale = (1 + hypot(self._doubt, curve.doubt(tokens))) ** self._side if self._side else 1
        # No step takes no time, whatever the fit made of a few odd ones.
        us = scale * max(1, curve.of_tokens_us(tokens))
        self[tokens] = (
            us, scale * curve.decoder_us, scale * curve.context_us, scale * curve.attention_us,
        )  # fmt: skip
        return self[tokens]
