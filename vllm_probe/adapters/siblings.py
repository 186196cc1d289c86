"""Counts a request once, though the engine has one for each of its samples, prompts or inputs."""

from collections import OrderedDict
from collections.abc import Hashable
from math import ceil

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep

# So many of the latest requests can still gain a sample or an input.
_LATEST_KEPT = 256


class Family:
    """The engine's requests that came from one of a client's. `first` has their arrival."""

    __slots__ = ("added", "awaited", "first", "has_begun", "is_answered", "open")

    def __init__(self, first: RequestRow, inputs: int) -> None:
        self.first = first
        self.awaited = inputs
        self.added = self.open = 0
        self.has_begun = self.is_answered = False


class Families:
    """For the engine's thread. A family's first request can end before its second has come."""

    def __init__(self, is_pooling: bool) -> None:
        self.open: set[Family] = set()
        self.latest: OrderedDict[Hashable, Family] = OrderedDict()
        self._is_pooling = is_pooling

    def add(self, key: Hashable, family: Family) -> None:
        self.open.add(family)
        family.added, family.open = family.added + 1, family.open + 1
        self.latest[key] = family
        self.latest.move_to_end(key)
        if len(self.latest) > _LATEST_KEPT:
            self.latest.popitem(last=False)

    def end(self, family: Family) -> bool:
        """One of its requests has ended. Returns whether that was the last."""
        family.open -= 1
        if not family.open:
            self.open.remove(family)
        return not family.open and family.added >= family.awaited

    def count_once(self, step: SchedulerStep, engine_requests: int) -> None:
        """Fill in a row's counts of whole requests."""
        families = self.open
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
