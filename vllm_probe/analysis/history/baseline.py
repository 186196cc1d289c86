"""How much slower some forwards ran than a baseline did, allowing for their batches.

`compare`, the trend, `fleet` and `capture` differ only in their baseline. A cost model is fitted to
it. Each group of the other side is set against the baseline's nearest group with as many tokens,
and the model says what the difference between their batches costs. So the mix of traffic cancels
out, and so does what the model cannot follow, such as padding. Where the model has to reach far,
the margin widens, and beyond that the group is not judged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import mul, sub
from typing import NamedTuple

import msgspec

from vllm_probe.formats import layout
from vllm_probe.formats.rollup import SCALE, Group, Rollup
from vllm_probe.ledger.cost import CostModel, Work
from vllm_probe.rollups.groups import CONTEXT_FLOOR, guess_work, token_band
from vllm_probe.wording import percent_change

WHOLE_FORWARD = "forward"
Z99 = 2.576
WITHOUT_SUMS = (
    "Some records have only their batch's longest context, so longer contexts among its other "
    "requests can look like a slowdown."
)
# The summed contexts are used if so many of each side's forwards have them.
_SUMMED_SHARE = 0.9
# A group with fewer forwards is used only if there is no better.
_MIN_FORWARDS = 5
# The model can be wrong by this share of a difference that it allows for.
_MODEL_ERROR = 0.15
# No group is taken to lie nearer to the model than this.
_LEAST_MISFIT = 0.01
# Kernels suit some sizes better than others, and tokens that differ by this much can meet another.
_OTHER_SIZE = 0.1
# A group is not judged if allowing for its batches could be wrong by more than this.
_MAX_DOUBT = 0.1
# Batches that differ by less move no region's share by a figure that is shown.
_NEGLIGIBLE = 0.002
# For forwards that are too few to show their spread.
_UNKNOWN_VARIANCE = 0.25**2


def t99(freedom: float) -> float:
    """Student's t, to within a few percent from four degrees of freedom up."""
    return Z99 * (1 + 2 / freedom + 4 / freedom**2)


def percent_range(ratio: float, margin: float) -> tuple[float, float, float]:
    """A change and the ends of its interval, in percent. The margin is in logarithms."""
    factor = math.exp(min(margin, 20))
    return percent_change(ratio), percent_change(ratio / factor), percent_change(ratio * factor)


class Kind(NamedTuple):
    """Only forwards of one kind are compared."""

    phase: str
    # Detail forwards take a little longer, and have more regions.
    detail: bool
    pp_rank: int
    # Another region only for records that time no whole forward.
    timed: str = WHOLE_FORWARD


class _PhaseGroups(msgspec.Struct, gc=False):
    shapes: dict[int, Group] = {}
    detail_shapes: dict[int, Group] = {}


class _GroupsAlone(msgspec.Struct, gc=False):
    """The part of `Forwards` that is decoded for a comparison."""

    phases: dict[str, _PhaseGroups] = {}


class Groups(dict[Kind, dict[int, Group]]):
    @classmethod
    def of_rollups(cls, rollups: Iterable[Rollup]) -> "Groups":
        total = cls()
        for rollup in rollups:
            if rollup.series == layout.RECORDS and not rollup.source.tp_rank:
                for name, phase in rollup.read(_GroupsAlone).phases.items():
                    for detail, own in ((False, phase.shapes), (True, phase.detail_shapes)):
                        kind = Kind(name, detail, rollup.source.pp_rank)
                        # Most hours have one rollup, whose groups need no copy.
                        if own and total.setdefault(kind, own) is not own:
                            total.add({kind: own})
        return total

    @classmethod
    def pooled(cls, parts: Iterable[dict[Kind, dict[int, Group]]]) -> "Groups":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: dict[Kind, dict[int, Group]], times: int = 1) -> None:
        for kind, groups in other.items():
            own = self.setdefault(kind, {})
            for key, group in groups.items():
                (own.get(key) or own.setdefault(key, Group())).merge(group, times)

    def _all(self) -> Iterator[Group]:
        return (group for groups in self.values() for group in groups.values())

    @property
    def forwards(self) -> int:
        return sum(group.count for group in self._all())

    @property
    def have_sums(self) -> bool:
        summed = sum(group.count for group in self._all() if _has_sums(group))
        return summed >= _SUMMED_SHARE * self.forwards


def _has_sums(group: Group) -> bool:
    return bool(group.decode_tokens or group.prefill_tokens)


class _Means(NamedTuple):
    """The means of one group's forwards."""

    forwards: int
    log_ms: float
    # The sum of the squared distances from `log_ms`.
    squares: float
    work: Work
    log_tokens: float
    # Summed, as in a Group.
    shares: dict[str, float]

    def share(self, region: str) -> float:
        return self.shares.get(region, 0) / (SCALE * self.forwards)


def _means(phase: str, groups: dict[int, Group], summed: bool) -> dict[int, _Means]:
    found = {}
    for key, group in groups.items():
        if (count := group.count) <= 0 or (summed and not _has_sums(group)):
            continue
        scale = SCALE * count
        log_ms = group.log_ms / scale
        squares = max(0, group.log_ms_squared / SCALE - count * log_ms**2)
        if summed:
            decode = group.decode_tokens / count, group.decode_context / count
            work = Work(*decode, group.prefill_tokens / count, group.prefill_attention / count)
        else:
            logs = group.log_tokens, group.log_requests, group.log_context
            tokens, requests, longest = (math.exp(each / scale) for each in logs)
            work = guess_work(phase, tokens, requests, max(0, longest - CONTEXT_FLOOR))
        found[key] = _Means(count, log_ms, squares, work, group.log_tokens / scale, group.shares)
    return found


class _Match(NamedTuple):
    """A group, and the baseline's group that it is set against."""

    base_key: int
    new: _Means
    # The logarithm of how much longer the model expects the new batches to take.
    allowance: float
    # How far that could be wrong, for each of several reasons. Opposite signs cancel.
    doubts: list[float]


class _Fit:
    """The baseline's forwards of one kind."""

    def __init__(self, means: dict[int, _Means]) -> None:
        self.means = means
        self._models: dict[str, CostModel] = {}
        self._by_band: dict[int, list[int]] = defaultdict(list)
        for key in means:
            self._by_band[token_band(key)].append(key)
        freedom = sum(each.forwards - 1 for each in means.values())
        squares = sum(each.squares for each in means.values())
        self.variance = squares / freedom if freedom >= 3 else _UNKNOWN_VARIANCE
        expected = self.model().expected
        # A group's own time could be that of one stall.
        self.usual_ms = {k: expected(m.work) or math.exp(m.log_ms) for k, m in means.items()}
        known = [key for key, each in means.items() if each.forwards >= _MIN_FORWARDS]
        misses = [means[key].log_ms - math.log(self.usual_ms[key]) for key in known]
        self._misfit = max(_LEAST_MISFIT, math.hypot(*misses) / math.sqrt(len(misses) or 1))

    @cached_property
    def _certainty(self) -> list[list[float]]:
        """How well the groups tell the model's prices: the Cholesky factor of its normal matrix.

        Where a size does not vary by itself, all that is known of its price is that it cannot
        explain more than the whole time.
        """
        rows = []
        for key, each in self.means.items():
            noise = math.sqrt(self._misfit**2 + self.variance / each.forwards)
            noise_ms = Z99 * noise * self.usual_ms[key]
            rows.append([size / noise_ms for size in (1, *each.work)])
        typical = max(self.means, key=lambda key: self.means[key].forwards)
        columns, factor = list(zip(*rows, strict=True)), list[list[float]]()
        for column, size in zip(columns, (1, *self.means[typical].work), strict=True):
            row = _solve(factor, [sum(map(mul, column, other)) for other in columns])
            unexplained = max(0, sum(map(mul, column, column)) - sum(map(mul, row, row)))
            least = (size or 1) / self.usual_ms[typical]
            factor.append([*row, math.hypot(unexplained**0.5, least)])
        return factor

    def model(self, region: str = WHOLE_FORWARD) -> CostModel:
        if region not in self._models:
            whole = region == WHOLE_FORWARD
            self._models[region] = CostModel.fit(
                (m.work, math.exp(m.log_ms) * (1 if whole else m.share(region)), m.forwards)
                for m in self.means.values()
            )
        return self._models[region]

    def allowance(self, base: _Means, new: _Means, region: str) -> float:
        expected = self.model(region).expected
        before, after = expected(base.work), expected(new.work)
        return math.log(after / before) if before and after else 0

    def match(self, key: int, new: _Means) -> _Match | None:
        keys, model = self._by_band.get(token_band(key)), self.model()
        if not (keys and model.covers(new.work) and (usual_ms := model.expected(new.work))):
            return None
        if key not in self.means or self.means[key].forwards < _MIN_FORWARDS:
            key = min(keys, key=lambda other: self._distance(other, usual_ms))
        base, allowance = self.means[key], math.log(usual_ms / self.usual_ms[key])
        other_size = max(-1, min(1, (new.log_tokens - base.log_tokens) / _OTHER_SIZE))
        more_work = [0, *(each / usual_ms for each in map(sub, new.work, base.work))]
        doubts = [_MODEL_ERROR * allowance, self._misfit * other_size]
        doubts += _solve(self._certainty, more_work)
        return _Match(key, new, allowance, doubts) if _doubt(doubts) <= _MAX_DOUBT else None

    def _distance(self, key: int, usual_ms: float) -> float:
        """A group of few forwards counts as further away, since its time is less sure."""
        return abs(math.log(usual_ms / self.usual_ms[key])) + 0.25 / self.means[key].forwards


def _solve(triangle: list[list[float]], values: list[float]) -> list[float]:
    """Forward substitution, as far as the triangle has rows."""
    solved: list[float] = []
    for row, value in zip(triangle, values, strict=False):
        solved.append((value - sum(map(mul, row, solved))) / row[-1])
    return solved


def _doubt(doubts: list[float]) -> float:
    """The errors of the prices, which come last, are independent of each other."""
    return abs(doubts[0]) + abs(doubts[1]) + math.hypot(*doubts[2:])


class RegionChange(NamedTuple):
    """A region's self time in the same batches, at the baseline's speed and at the other's."""

    base_ms: float
    new_ms: float
    # As `Change.doubt`.
    doubt: float

    @property
    def added_ms(self) -> float:
        return self.new_ms - self.base_ms

    @property
    def ratio(self) -> float:
        return self.new_ms / self.base_ms


@dataclass
class Change:
    """Sums over the groups that were judged. Each counts by the time that it stands for."""

    base_forwards: int = 0
    new_forwards: int = 0
    _pairs: float = 0
    _weight: float = 0
    _log_ms: float = 0
    _log_ratio: float = 0
    _variance: float = 0
    _doubts: list[float] = field(default_factory=lambda: [0.0] * 7)
    # Each region's share in the baseline, what the model expects of the other side, and what it is.
    _shares: dict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0] * 3))

    def add(self, fit: _Fit, key: int, matches: list[_Match], regions: bool) -> None:
        """Add the groups that are set against one of the baseline's."""
        base, usual_ms = fit.means[key], fit.usual_ms[key]
        forwards = sum(match.new.forwards for match in matches)
        pairs = base.forwards * forwards / (base.forwards + forwards)
        weight = pairs * usual_ms
        squares = fit.variance + base.squares + sum(match.new.squares for match in matches)
        self.base_forwards += base.forwards
        self.new_forwards += forwards
        self._pairs += pairs
        self._weight += weight
        self._log_ms += weight * (base.log_ms - math.log(usual_ms))
        self._variance += weight**2 * squares / (base.forwards + forwards - len(matches)) / pairs
        for _, new, allowance, doubts in matches:
            part = weight * new.forwards / forwards
            self._log_ratio += part * (new.log_ms - base.log_ms - allowance)
            self._doubts = [a + part * b for a, b in zip(self._doubts, doubts, strict=True)]
            differs = abs(allowance) > _NEGLIGIBLE
            for region in base.shares.keys() | new.shares.keys() if regions else ():
                share, sums = part * base.share(region), self._shares[region]
                gain = fit.allowance(base, new, region) - allowance if differs else 0
                sums[0] += share
                sums[1] += share * math.exp(gain)
                sums[2] += part * new.share(region)

    def __bool__(self) -> bool:
        return self._weight > 0

    @property
    def ratio(self) -> float:
        return math.exp(self._log_ratio / self._weight)

    @property
    def base_ms(self) -> float:
        return self._weight / self._pairs * math.exp(self._log_ms / self._weight)

    @property
    def doubt(self) -> float:
        """How much of the ratio's logarithm could come from the batches being different."""
        return _doubt(self._doubts) / self._weight

    @property
    def margin(self) -> float:
        """Half of a 99% interval of the ratio's logarithm, if forwards vary independently."""
        return Z99 * math.sqrt(self._variance) / self._weight + self.doubt

    @cached_property
    def regions(self) -> dict[str, RegionChange]:
        """Empty unless both sides timed the same regions."""
        both = {name: sums for name, sums in sorted(self._shares.items()) if all(sums)}
        alone = sum(max(sums) for name, sums in self._shares.items() if name not in both)
        if not self or alone > 0.01 * self._weight:
            return {}
        ms, doubt = self.base_ms / self._weight, self.doubt
        return {
            name: RegionChange(
                expected * ms,
                new * ms * self.ratio,
                doubt + _MODEL_ERROR * abs(math.log(expected / base)),
            )
            for name, (base, expected, new) in both.items()
        }


class Baseline:
    """It is fitted as it is used, so its groups must not change meanwhile."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._have_sums = groups.have_sums
        self._fits: dict[tuple[Kind, bool], _Fit] = {}

    def model(self, kind: Kind, region: str = WHOLE_FORWARD) -> CostModel:
        return self._fit(kind, self._have_sums).model(region)

    def change(self, other: Groups, regions: bool = False) -> Change:
        """If a side lacks the summed contexts, both are judged by their longest."""
        change, summed = Change(), self._have_sums and other.have_sums
        for kind, groups in other.items():
            fit, by_base = self._fit(kind, summed), defaultdict(list)
            for key, new in _means(kind.phase, groups, summed).items():
                if match := fit.match(key, new):
                    by_base[match.base_key].append(match)
            for key, matches in by_base.items():
                change.add(fit, key, matches, regions)
        return change

    def change_by_region(self, other: Groups) -> Change:
        """That of the detail forwards alone."""
        return self.change(Groups({k: own for k, own in other.items() if k.detail}), regions=True)

    def _fit(self, kind: Kind, summed: bool) -> _Fit:
        if (kind, summed) not in self._fits:
            self._fits[kind, summed] = _Fit(_means(kind.phase, self._groups.get(kind, {}), summed))
        return self._fits[kind, summed]
