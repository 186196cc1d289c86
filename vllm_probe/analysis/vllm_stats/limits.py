"""Which limit kept requests waiting. vLLM's statistics do not say, so it is read from the state."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Cost

# The cache is full if one more request of the usual size would take it past the first share.
# While the queue lasts it stays the limit down to the second, since requests end in waves.
_FULL_USAGE, _STILL_FULL_USAGE = 0.95, 0.7
_SMALLEST_DEFAULT_BUDGET = 2048
# vLLM's defaults for --max-num-seqs are multiples of this.
_DEFAULT_SEQS_UNIT = 128
_LARGE_BATCH = 32
# A queue with no limit in sight counts once its readings add up to so many requests.
_LEAST_UNEXPLAINED = 8


class Queue(NamedTuple):
    running: float
    # It includes `deferred`.
    waiting: float
    kv_usage: float | None = None
    # Requests that wait for a grammar, an adapter or a KV transfer, and not for room.
    deferred: float = 0
    swapped: float = 0


class _State(NamedTuple):
    running: int
    is_kv_full: bool = False
    is_preempting: bool = False
    is_full_of_prompts: bool = False
    is_deferred: bool = False


_DEFERRED = _State(0, is_deferred=True)


@dataclass
class Waited:
    cost: Cost = field(default_factory=Cost)
    seconds: float = 0
    # The readings that showed it, and their waiting requests added up.
    readings: int = 0
    requests: float = 0

    def merge(self, other: "Waited") -> None:
        self.cost.merge(other.cost)
        self.seconds += other.seconds
        self.readings += other.readings
        self.requests += other.requests


@dataclass
class Growth:
    """A queue's rise, from its first reading to its longest."""

    first_s: float
    first: float
    last_s: float
    last: float
    largest_rise: float = 0
    longest_pause_s: float = 0
    # Over that time, weighted by the wait.
    cost: Cost = field(default_factory=Cost)

    @property
    def is_steady(self) -> bool:
        """Clients that wait for their answers make a queue that jumps, and then stays."""
        rise, span_s = self.last - self.first, self.last_s - self.first_s
        return rise > 0 and self.largest_rise <= 0.6 * rise and self.longest_pause_s <= span_s / 2


class Limits:
    def __init__(self, flags: Flags, lists_flags: bool, has_preempted: bool) -> None:
        self._flags, self._lists_flags = flags, lists_flags
        self._waited: defaultdict[_State, Waited] = defaultdict(Waited)
        self._readings = self._most_running = 0
        self._was_kv_full = has_preempted
        self._before: tuple[float, float] | None = None
        self._growth: Growth | None = None
        self._ended_growth: Growth | None = None

    def add(
        self,
        queue: Queue,
        seconds: float,
        time_s: float | None,
        step_tokens: float,
        is_preempting: bool,
        is_repeat: bool,
    ) -> None:
        """`is_repeat` marks the same scrape read again, which is no further evidence."""
        running, waiting, usage = round(queue.running), queue.waiting, queue.kv_usage or 0
        self._readings += not is_repeat
        self._most_running = max(self._most_running, running)
        is_full = usage * (1 + 1 / (running or 10)) >= _FULL_USAGE
        is_full = is_full or (self._was_kv_full and usage >= _STILL_FULL_USAGE)
        self._was_kv_full = is_full and waiting > 0
        budget = self._flags.max_num_batched_tokens or _SMALLEST_DEFAULT_BUDGET
        is_preempting = is_preempting or queue.swapped > 0
        state = {"running": running, "waiting": waiting}
        state |= {} if queue.kv_usage is None else {"kv_usage": usage}
        own = _State(running, is_full, is_preempting, 2 * step_tokens >= budget)
        # With a KV connector, requests that lack room are deferred too.
        deferred = 0 if is_full else queue.deferred
        for key, requests in ((own, waiting - deferred), (_DEFERRED, deferred)):
            if requests > 0:
                waited = self._waited[key]
                waited.cost.add(1e6 * seconds * requests, **state)
                waited.seconds += seconds
                waited.readings += not is_repeat
                waited.requests += requests * (not is_repeat)
        if time_s is not None:
            self._follow(time_s, seconds, waiting - queue.deferred, step_tokens)

    @property
    def growth(self) -> Growth | None:
        """The largest steady rise."""
        steady = [each for each in (self._growth, self._ended_growth) if each and each.is_steady]
        return max(steady, key=lambda each: each.last - each.first, default=None)

    def _follow(self, time_s: float, seconds: float, waiting: float, step_tokens: float) -> None:
        if waiting <= 0:
            self._ended_growth, self._growth = self.growth, None
            self._before = time_s, 0
            return
        first_s, first = self._before or (time_s, waiting)
        growth = self._growth = self._growth or Growth(first_s, first, first_s, first)
        if waiting > growth.last:
            growth.largest_rise = max(growth.largest_rise, waiting - growth.last)
            growth.longest_pause_s = max(growth.longest_pause_s, time_s - growth.last_s)
            growth.last_s, growth.last = time_s, waiting
            growth.cost.add(1e6 * seconds * waiting, step_tokens=step_tokens)

    def guess_seqs(self) -> int | None:
        """--max-num-seqs, where the source does not give it: a level that a queue never lifts."""
        open_ = {
            state: waited.readings
            for state, waited in self._waited.items()
            if not (state.is_kv_full or state.is_preempting or state.is_deferred)
        }
        most = self._most_running
        # A request that has just ended is not yet replaced.
        seqs = most + 1 if most >= 15 and _is_round(most + 1) else most
        at_most = sum(
            readings
            for state, readings in open_.items()
            if state.running >= max(1, seqs - max(1, seqs // 25))
            # Long prompts alone keep a small batch level too.
            and (not state.is_full_of_prompts or (seqs >= _LARGE_BATCH and _is_round(seqs)))
        )
        is_level = 2 * at_most > sum(open_.values()) and (at_most >= 3 or _is_round(seqs))
        # A log that lists the flags, and not this one, has the default.
        is_possible = seqs % _DEFAULT_SEQS_UNIT == 0 or not self._lists_flags
        return seqs if is_level and is_possible else None

    def by_limit(self, seqs: int | None) -> dict[str, Waited]:
        found: defaultdict[str, Waited] = defaultdict(Waited)
        for state, waited in self._waited.items():
            found[_limit_of(state, seqs)].merge(waited)
        return {
            limit: waited
            for limit, waited in found.items()
            if limit in ("kv_cache", "max_num_seqs")
            or (waited.requests >= _LEAST_UNEXPLAINED and waited.readings >= min(2, self._readings))
        }


def _is_round(number: int) -> bool:
    return number > 0 and (number % 8 == 0 or number % 10 == 0 or number in (1, 2, 4))


def _limit_of(state: _State, seqs: int | None) -> str:
    if state.is_deferred:
        return "deferred"
    if state.is_preempting:
        return "kv_cache"
    if seqs and state.running >= seqs:
        return "max_num_seqs"
    if state.is_kv_full:
        return "kv_cache"
    if state.is_full_of_prompts:
        return "prompts"
    is_near = seqs and state.running >= max(1, seqs - max(1, seqs // 10))
    return "max_num_seqs" if is_near else "other"
