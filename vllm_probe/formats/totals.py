"""What the requests' time came to in some period, by part. Rollups save this.

A part is named `cause/reason`, such as `queueing/max_num_seqs`. No time is in two parts.
"""

from heapq import nlargest
from operator import attrgetter

import msgspec

# A wait of this length for a next token is a freeze.
FREEZE_US = 1_000_000
_LONGEST_KEPT = 3
# Only damaged input has more.
_MAX_FIGURE = 1e9


class Wait(msgspec.Struct, array_like=True, gc=False):
    """One time that a cause held requests up."""

    time_unix_us: int
    us: float
    requests: int = 1
    # The prefill or the prompt, and what the step takes without it.
    tokens: int = 0
    usual_us: float = 0
    # The code that did not return.
    where: str = ""


class Cost(msgspec.Struct, omit_defaults=True, gc=False):
    """One part's time, summed over requests: a 2 s prefill that holds up 3 of them costs 6 s."""

    us: float = 0
    # The number of waits, how many were freezes, and the longest few. Metrics have only the second.
    waits: int = 0
    freezes: int = 0
    longest: list[Wait] = []
    # Figures of the engine's state, such as `running`, each multiplied by the cost at that time.
    weighted: dict[str, float] = {}
    # The Unix time of the first wait, or 0.
    since_us: int = 0

    def add(self, us: float, **state: float) -> None:
        self.us += us
        for name, value in state.items():
            self.weighted[name] = self.weighted.get(name, 0) + us * value

    def note(self, wait: Wait, may_freeze: bool = True) -> None:
        self.waits += 1
        self.since_us = self.since_us or wait.time_unix_us
        self.freezes += may_freeze and wait.us >= FREEZE_US
        if len(self.longest) < _LONGEST_KEPT or wait.us > self.longest[-1].us:
            self.longest = nlargest(_LONGEST_KEPT, [*self.longest, wait], attrgetter("us"))

    def mean(self, name: str) -> float | None:
        """A figure of the engine's state while requests lost this time."""
        is_known = self.us and name in self.weighted
        return min(self.weighted[name] / self.us, _MAX_FIGURE) if is_known else None

    def merge(self, other: "Cost") -> None:
        self.us += other.us
        self.waits += other.waits
        self.since_us = min(self.since_us or other.since_us, other.since_us or self.since_us)
        self.freezes += other.freezes
        self.longest = nlargest(_LONGEST_KEPT, self.longest + other.longest, attrgetter("us"))
        for name, value in other.weighted.items():
            self.weighted[name] = self.weighted.get(name, 0) + value


class Usage(msgspec.Struct, array_like=True, gc=False):
    """Some finished requests, and their share of the steps' time for prompts and for answers."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    input_us: float = 0
    output_us: float = 0

    def merge(self, other: "Usage", sign: int = 1) -> None:
        self.requests += sign * other.requests
        self.input_tokens += sign * other.input_tokens
        self.output_tokens += sign * other.output_tokens
        self.input_us += sign * other.input_us
        self.output_us += sign * other.output_us


class Totals(msgspec.Struct, omit_defaults=True, gc=False):
    parts: dict[str, Cost] = {}
    preemptions: int = 0
    # The time in which the engine had requests, and the part of it that it waited for a CPU.
    busy_us: float = 0
    cpu_wait_us: float = 0
    # The times that an API server's event loop was held. They are the reason for time that is in
    # `parts` already, so this is their own length.
    held_loop: Cost = msgspec.field(default_factory=Cost)
    # Sums that the causes give as evidence, such as `prompt_tokens`. ledger/evidence.py has them.
    counts: dict[str, float] = {}
    # The causes that the source cannot show.
    unseen: set[str] = set()
    # The finished requests that met the latency targets, and the others by their cause.
    met: int = 0
    missed: dict[str, int] = {}
    # By `route/NAME`, `adapter/NAME` and `header/VALUE`. Every request is in one route.
    usage: dict[str, Usage] = {}

    def __getitem__(self, part: str) -> Cost:
        return self.parts.get(part) or self.parts.setdefault(part, Cost())

    @property
    def request_us(self) -> float:
        return sum(cost.us for cost in self.parts.values())

    @property
    def cpu_wait_share(self) -> float | None:
        is_known = self.busy_us and "host_contention" not in self.unseen
        return round(self.cpu_wait_us / self.busy_us, 6) if is_known else None

    def count(self, name: str, amount: float) -> None:
        if amount:
            self.counts[name] = self.counts.get(name, 0) + amount

    def use(self, group: str, usage: Usage) -> None:
        (self.usage.get(group) or self.usage.setdefault(group, Usage())).merge(usage)

    def ratio(self, name: str, to: str) -> float | None:
        whole = self.counts.get(to, 0)
        return min(self.counts.get(name, 0) / whole, _MAX_FIGURE) if whole > 0 else None

    def costliest(self, cause: str) -> tuple[str, Cost]:
        """The reason that cost most, of a cause that has any."""
        return next(iter(self.by_reason(cause).items()))

    def by_reason(self, cause: str) -> dict[str, Cost]:
        """A cause's parts, the most costly first."""
        names = sorted(self.parts, key=lambda name: (-self.parts[name].us, name))
        pairs = (name.partition("/") for name in names)
        return {reason: self.parts[f"{own}/{reason}"] for own, _, reason in pairs if own == cause}

    def of(self, cause: str) -> Cost:
        whole = Cost()
        for cost in self.by_reason(cause).values():
            whole.merge(cost)
        return whole

    def merge(self, other: "Totals") -> None:
        for name, cost in other.parts.items():
            self[name].merge(cost)
        self.preemptions += other.preemptions
        self.busy_us += other.busy_us
        self.cpu_wait_us += other.cpu_wait_us
        self.held_loop.merge(other.held_loop)
        for name, amount in other.counts.items():
            self.count(name, amount)
        self.unseen |= other.unseen
        self.met += other.met
        for cause, requests in other.missed.items():
            self.missed[cause] = self.missed.get(cause, 0) + requests
        for group, usage in other.usage.items():
            self.use(group, usage)
