"""Finds the forwards that take far longer than others of their shape, and where they waited."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from statistics import median_low
from typing import Any

from vllm_probe import stacks
from vllm_probe.ledger.slow_rule import slow_from_s
from vllm_probe.stalls.pause import Pause

_TIMES_KEPT = 9
_MAX_SHAPES = 1024
_MAX_SAMPLED_FORWARDS = 16
_MAX_STACKS = 100
_ON_DEVICE = stacks.Blame("forward", "device", [])
_NOT_SAMPLED = stacks.Blame("forward", "not sampled", [])


class SlowForwards:
    """For one thread, which calls `sample` while a forward runs and `judge` when it is read."""

    def __init__(self, threshold_s: float, report: Callable[[Pause], None]) -> None:
        self.threshold_s = threshold_s
        self._report = report
        self._recent_s: dict[Hashable, deque[float]] = {}
        self._samples: dict[int, Counter[stacks.Stack]] = {}

    def learn(self, shape: Hashable, seconds: list[float]) -> None:
        # Taken out and put back, so that the shape seen longest ago is first.
        recent_s = self._recent_s.pop(shape, None) or deque(maxlen=_TIMES_KEPT)
        recent_s.extend(seconds)
        self._recent_s[shape] = recent_s
        _forget_oldest(self._recent_s, _MAX_SHAPES)

    def sample(self, step: int, shape: Hashable | None, age_s: float, thread_id: int) -> None:
        """Note where the host is in a forward, if that may turn out slow.

        `shape` is None while it is not yet known.
        """
        limit_s = self.threshold_s if shape is None else self._limit_s(shape)
        # From half the limit, or a forward just over it could end between two calls.
        if age_s < limit_s / 2:
            return
        samples = self._samples.setdefault(step, Counter())
        _forget_oldest(self._samples, _MAX_SAMPLED_FORWARDS)
        stack = stacks.sample(thread_id)
        if stack in samples or len(samples) < _MAX_STACKS:
            # Weighed by time: a call that keeps the GIL is seen only once, as it returns.
            samples[stack] += max(1, int(age_s * 1e6) - samples.total())

    def judge(
        self,
        step: int,
        shape: Hashable,
        time_unix_us: int,
        *,
        seconds: float,
        host_s: float,
        gc_s: float,
    ) -> None:
        """Report a forward if its measured time is slow, and garbage collection is not why."""
        samples = self._samples.pop(step, None)
        if seconds - gc_s < self._limit_s(shape):
            return
        if host_s < seconds / 2:
            blame = _ON_DEVICE
        else:
            blame = (samples and stacks.blame(samples)) or _NOT_SAMPLED
        typical_s = self._typical_s(shape)
        self._report(Pause("slow_forward", time_unix_us, seconds, *blame, step, typical_s))

    def _typical_s(self, shape: Hashable) -> float | None:
        recent_s = self._recent_s.get(shape)
        # The low median forgets a cold first forward as soon as there is a second.
        return median_low(recent_s) if recent_s else None

    def _limit_s(self, shape: Hashable) -> float:
        return slow_from_s(self._typical_s(shape), self.threshold_s)


def _forget_oldest(entries: dict[Any, Any], keep: int) -> None:
    if len(entries) > keep:
        del entries[next(iter(entries))]
