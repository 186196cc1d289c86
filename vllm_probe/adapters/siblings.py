"""Counts a request once, though the engine has one for each of its samples, prompts or inputs."""

from collections.abc import Hashable
from math import ceil

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep

# A request whose further inputs have not come within this time has none.
_AWAITED_US = 60_000_000


class Family:
    """The engine's requests that came from one of a client's. `first` has their arrival."""

    __slots__ = ("added", "awaited", "first", "has_begun", "is_answered", "key", "open")

    def __init__(self, key: Hashable, first: RequestRow, inputs: int) -> None:
        self.key = key
        self.first = first
        self.awaited = inputs
        self.added = self.open = 0
        self.has_begun = self.is_answered = False


class Families:
    """For the engine's thread."""

    def __init__(self, is_pooling: bool) -> None:
        self.by_key: dict[Hashable, Family] = {}
        self._is_pooling = is_pooling
        # Those with no open request, and inputs to come; by when they became so.
        self._between: dict[Hashable, tuple[int, Family]] = {}

    def find(self, key: Hashable, now_us: int) -> Family | None:
        if self._between:
            kept = self._between.items()
            self._between = {k: each for k, each in kept if now_us - each[0] < _AWAITED_US}
            if key in self._between:
                return self._between.pop(key)[1]
        return self.by_key.get(key)

    def add(self, family: Family) -> None:
        self.by_key[family.key] = family
        family.added, family.open = family.added + 1, family.open + 1

    def end(self, family: Family, now_us: int) -> bool:
        """One of its requests has ended. Returns whether that was the last."""
        family.open -= 1
        if family.open:
            return False
        del self.by_key[family.key]
        if family.added < family.awaited:
            self._between[family.key] = now_us, family
        return family.added >= family.awaited

    def count_once(self, step: SchedulerStep, engine_requests: int) -> None:
        """Fill in a row's counts of whole requests."""
        families = self.by_key.values()
        if not self._is_pooling:
            # Samples run side by side, and each may wait, so each is a share of its request.
            share = len(families) / engine_requests
            step.running_requests = ceil(share * step.running)
            step.waiting_requests = ceil(share * step.waiting)
            return
        waiting = [family for family in families if not family.has_begun]
        step.running_requests, step.waiting_requests = len(families) - len(waiting), len(waiting)
        singles = [each for each in families if max(each.added, each.awaited) == 1]
        if 2 * len(singles) < engine_requests:
            step.beside_bulk = sum(each.has_begun for each in singles)
            if kept_out := len(singles) - step.beside_bulk:
                step.blocked = {**(step.blocked or {}), "bulk": kept_out}
