"""An engine's load over some period, added up from readings in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from vllm_probe.analysis.vllm_stats.limits import Limits, Queue
from vllm_probe.causes.flags import Flags

# Sums by name. A counter that the source lacks has no entry.
Sums = dict[str, float]

# A saved scrape has no length. At this weight, two waiting requests can be a finding.
_MOMENT_S = 0.25
_MAX_SLICES = 256
# vLLM counts a prompt's tokens at its first output, so a step's size is smoothed over this time.
_SMOOTHED_S = 5


@dataclass(slots=True)
class Reading:
    """The engine's state at one time, and what its counters gained in the `seconds` before."""

    time_s: float | None = None
    # 0 if it is not known.
    seconds: float = 0
    counts: Sums = field(default_factory=dict)
    queue: Queue | None = None
    # A log's rate of prefix hits, which is over the latest 1,000 requests.
    hit_share: float | None = None

    @property
    def has_no_tokens(self) -> bool:
        return "output_tokens" in self.counts and not any(self.counts.values())


@dataclass
class Slice:
    """Consecutive readings. Their state, such as `running`, is multiplied by `weight_s`."""

    time_s: float | None
    sums: Sums = field(default_factory=dict)
    readings: int = 0


def add_to(sums: Sums, more: Sums) -> Sums:
    for name, amount in more.items():
        sums[name] = sums.get(name, 0) + amount
    return sums


def summed(many: Iterable[Sums]) -> Sums:
    whole: Sums = {}
    for sums in many:
        add_to(whole, sums)
    return whole


def ratio(sums: Sums, name: str, to: str) -> float | None:
    return sums[name] / sums[to] if name in sums and sums.get(to, 0) > 0 else None


def computed_tokens(sums: Sums) -> float:
    """The prompt tokens that the prefix cache did not have. A log counts only those."""
    return max(0, sums.get("prompt_tokens", 0) - sums.get("cache_hits", 0))


def hit_share(sums: Sums) -> float | None:
    counted = ratio(sums, "cache_hits", "cache_queries")
    return ratio(sums, "hit_share", "hit_share_weight") if counted is None else min(1, counted)


class Load:
    """`before` is what the counters had reached by the first reading, where that is known.

    With `lists_flags`, a flag that is not in `flags` has its default.
    """

    def __init__(self, flags: Flags, before: Sums | None = None, lists_flags: bool = False) -> None:
        self.flags, self.before, self.lists_flags = flags, before or {}, lists_flags
        self.limits = Limits(flags, lists_flags, self.before.get("preemptions", 0) > 0)
        self.slices: list[Slice] = []
        self.most = Counter[str]()
        self.first_s: float | None = None
        self.last_s: float | None = None
        self.last: Reading = Reading()
        # For how long, up to the last reading, it had requests and nothing changed.
        self.still_s = 0.0
        self._in_a_slice = 1
        self._prompts = self._outputs = 0.0

    def add(self, reading: Reading) -> None:
        sums = dict(reading.counts, seconds=reading.seconds)
        if time_s := reading.time_s:
            self.first_s = min(self.first_s or time_s, time_s - reading.seconds)
            self.last_s = max(self.last_s or time_s, time_s)
        if queue := reading.queue:
            weight_s = reading.seconds or _MOMENT_S
            sums["weight_s"] = weight_s
            sums["busy_s"] = weight_s * bool(queue.running or queue.waiting)
            for name in ("running", "waiting", "kv_usage"):
                if (value := getattr(queue, name)) is not None:
                    sums[name], self.most[name] = weight_s * value, max(self.most[name], value)
            is_still = queue == self.last.queue and reading.has_no_tokens
            has_work = queue.running or queue.waiting > queue.deferred
            self.still_s = self.still_s + reading.seconds if is_still and has_work else 0
            step_tokens = self._step_tokens(reading, queue)
            is_preempting = reading.counts.get("preemptions", 0) > 0
            self.limits.add(queue, weight_s, reading.time_s, step_tokens, is_preempting, is_still)
            tokens = sums.get("prompt_tokens", 0) + sums.get("output_tokens", 0)
            if reading.hit_share is not None and tokens:
                sums |= {"hit_share": tokens * reading.hit_share, "hit_share_weight": tokens}
        self.last = reading
        self._keep(reading.time_s, sums)

    def count(self, counts: Sums) -> None:
        """Add counts that came apart from their reading to the latest one."""
        if self.slices:
            add_to(self.slices[-1].sums, counts)

    @cached_property
    def sums(self) -> Sums:
        """Of all the readings, so none may be added after this is first used."""
        return summed(each.sums for each in self.slices)

    @property
    def seconds(self) -> float:
        """The time that its readings cover. An idle server logs nothing."""
        return self.sums.get("seconds", 0)

    def _step_tokens(self, reading: Reading, queue: Queue) -> float:
        """About how many tokens a step holds: each running request gives one output token in it."""
        kept = math.exp(-reading.seconds / _SMOOTHED_S)
        self._prompts = kept * self._prompts + computed_tokens(reading.counts)
        self._outputs = kept * self._outputs + reading.counts.get("output_tokens", 0)
        prompts, outputs = self._prompts, self._outputs
        if not (prompts or outputs):
            prompts, outputs = computed_tokens(self.before), self.before.get("output_tokens", 0)
        return queue.running * (1 + prompts / max(1, outputs))

    def _keep(self, time_s: float | None, sums: Sums) -> None:
        if not self.slices or self.slices[-1].readings >= self._in_a_slice:
            if len(self.slices) >= _MAX_SLICES:
                self._in_a_slice *= 2
                self.slices = [
                    Slice(a.time_s, add_to(a.sums, b.sums), a.readings + b.readings)
                    for a, b in zip(self.slices[::2], self.slices[1::2], strict=True)
                ]
            self.slices.append(Slice(time_s))
        add_to(self.slices[-1].sums, sums)
        self.slices[-1].readings += 1
