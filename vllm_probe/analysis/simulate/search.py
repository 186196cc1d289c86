"""Tries values of flags in replays, and keeps a change only if it is worth a restart."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import structs

from vllm_probe.analysis.simulate.costs import Lean
from vllm_probe.analysis.simulate.outcome import Outcome
from vllm_probe.analysis.simulate.planner import Planner, Scenario
from vllm_probe.analysis.simulate.scheduler import Limits
from vllm_probe.analysis.simulate.server import CACHE_FLAGS, CannotReplayError, Changes
from vllm_probe.causes.finding import Change, Setting
from vllm_probe.causes.flags import NAMES, Flags
from vllm_probe.causes.preemption import more_kv_cache
from vllm_probe.causes.prefill_interference import flag_for, smallest_chunk

# A change must lower `Outcome.badness` by this much, and may lengthen the mean request by so much.
_LEAST_GAIN, _MAX_SLOWDOWN = math.log(1.2), 1.15
# With targets, it must raise the share that meets them by this much.
_LEAST_MET_GAIN = 0.02
# Of several values, the nearest to the present one is taken that has this share of the best's gain.
_NEAR_BEST = 0.9
_MAX_FLAGS, _MAX_STEP_TOKENS, _MAX_SEQS = 3, 32_768, 1024
# Sizes that were never seen count as slow, so that no promised gain rests on a guess.
_CAUTIOUS = Lean(1)


class _Score(NamedTuple):
    badness: float
    met_share: float
    request_us: float


class Search:
    def __init__(self, planner: Planner, lean: Lean = _CAUTIOUS) -> None:
        self._planner, self._lean = planner, lean
        self._scores: dict[Limits, _Score] = {}
        self._recorded = self._score_of(planner.as_recorded)
        self._scores[planner.limits] = self._recorded

    def best_of(
        self,
        tries: Iterable[Changes],
        beyond: Changes | None = None,
        advised: Changes | None = None,
    ) -> Changes | None:
        """`tries` go from the least change to the greatest. Each is added to `beyond`.

        `advised` is taken if it is about as good as any, so that all sources give one value.
        """
        beyond, gains = beyond or {}, []
        for changes in tries:
            with suppress(CannotReplayError):
                gains.append((self._gain(beyond, {**beyond, **changes}), changes))
                # Going further in a direction that has stopped helping is not tried.
                if len(gains) > 1 and gains[-2][0] >= max(gains[-1][0], _LEAST_GAIN):
                    break
        gains[:0] = [(self._gain({}, advised), advised)] if advised else []
        enough = max(_LEAST_GAIN, _NEAR_BEST * max((gain for gain, _ in gains), default=0))
        return next(({**beyond, **changes} for gain, changes in gains if gain >= enough), None)

    def best_flags(self) -> Changes:
        """Change the flag that gains most, and then others for as long as they gain more."""
        chosen: Changes = {}
        for _ in range(_MAX_FLAGS):
            *advised, threshold = self._directions(chosen)
            found = filter(None, (self.best_of(tries, chosen) for tries in advised))
            # `summary` advises the others, so the threshold is only for what they leave.
            best = max(found, key=partial(self._gain, chosen), default=None)
            if not (best := best or self.best_of(threshold, chosen)):
                break
            chosen = best
        flags = self._planner.recorded.server.flags
        return {name: value for name, value in chosen.items() if value != getattr(flags, name)}

    def _directions(self, chosen: Changes) -> Iterator[list[Changes]]:
        planner = self._planner
        flags = Flags.of(structs.asdict(planner.recorded.server.flags), chosen)
        limits, least = planner.limits_with(chosen), smallest_chunk(flags)
        longest = max(each.prompt_tokens for each in planner.recorded.traffic.requests)
        seqs = "max_num_active_seqs" if flags.max_num_active_seqs else "max_num_seqs"
        yield [{seqs: value} for value in doublings(limits.seqs, _MAX_SEQS)]
        yield [{seqs: value} for value in doublings(limits.seqs, 1)]
        budget = "max_num_batched_tokens"
        if limits.step_tokens < (flags.max_num_batched_tokens or 0):
            budget = "max_num_scheduled_tokens"
        yield [{budget: value} for value in doublings(limits.step_tokens, _MAX_STEP_TOKENS)]
        for change in more_kv_cache(flags).changes[:1]:
            if change.value is not None:
                yield [{NAMES[change.flag]: value} for value in values_toward(change, flags)]
        shorter = doublings(min(limits.step_tokens, 2 * longest), least) * limits.chunked_prefill
        yield [{flag_for(tokens, flags): tokens} for tokens in shorter]
        yield [{"long_prefill_token_threshold": tokens} for tokens in shorter]

    def _gain(self, before: Changes, after: Changes) -> float:
        old, new = self._score(before), self._score(after)
        if self._planner.slo:
            gain = (new.met_share - old.met_share) / _LEAST_MET_GAIN * _LEAST_GAIN
            # Among values that meet the targets alike, the rest of the latency decides.
            return gain + max(0, old.badness - new.badness) if gain >= _LEAST_GAIN else 0
        is_slower = new.request_us > _MAX_SLOWDOWN * self._recorded.request_us
        return 0 if is_slower else old.badness - new.badness

    def _score(self, changes: Changes) -> _Score:
        limits = self._planner.limits_with(changes)
        if limits not in self._scores:
            outcome = self._planner.outcome(Scenario(changes), self._lean)
            self._scores[limits] = self._score_of(outcome)
        return self._scores[limits]

    def _score_of(self, outcome: Outcome) -> _Score:
        met_share = outcome.met_share(self._planner.slo) or 0
        return _Score(outcome.badness, met_share, outcome.request_us)


def doublings(now: int, last: int, most: int = 5) -> list[int]:
    """The powers of two from `now` toward `last`, without one that is hardly a change."""
    powers = [2**n for n in range(max(now, last).bit_length())]
    if last > now:
        return [value for value in powers if 1.4 * now <= value <= last][:most]
    return [value for value in reversed(powers) if last <= value <= now / 1.4][:most]


def values_toward(change: Change, flags: Flags) -> Sequence[Setting]:
    """The value that a cause advises and others in its direction, from the nearest on."""
    now, value, name = change.now, change.value, NAMES[change.flag]
    assert value is not None
    if type(value) is not int:
        return [value]
    if type(now) is not int or not now:
        # A limit that was not set can only shorten steps.
        now = flags.max_num_batched_tokens or 2 * value
    if name in CACHE_FLAGS:
        return sorted({value, 2 * now, 4 * now})
    if value < now:
        lower = doublings(min(now, 8 * value), min(value, smallest_chunk(flags)))
        return sorted({value, *lower}, reverse=True)
    most = _MAX_SEQS if name.endswith("seqs") else _MAX_STEP_TOKENS
    return sorted({value, *doublings(now, max(value, most))})
