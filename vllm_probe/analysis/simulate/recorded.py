"""What a replay starts from: some recorded requests, and what that server's steps cost then."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from vllm_probe.analysis.read.engine import engines
from vllm_probe.analysis.read.history import SavedLaunch, within
from vllm_probe.analysis.read.losses import find_losses
from vllm_probe.analysis.read.paths import Inputs, group_by_run, read_launch
from vllm_probe.analysis.read.rows import MAX_REQUESTS, read_requests, read_steps
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.simulate.costs import StepCosts, fit_costs
from vllm_probe.analysis.simulate.outcome import Gap, Outcome, Served, quantile
from vllm_probe.analysis.simulate.server import CannotReplayError, Server
from vllm_probe.analysis.simulate.traffic import Traffic, traffic_of
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.rollup import SizedSteps, StepSums
from vllm_probe.ledger.finished import as_one, by_request
from vllm_probe.ledger.sizes import count_sizes
from vllm_probe.ledger.step import Step
from vllm_probe.wording import counted

_MIN_STEPS = 30
# A request that waited this long to start had others ahead of it, which a replay needs too.
_QUEUED_US = 1_000_000
# The speed is compared among so many parts of the period. Less drift or waiting is not mentioned.
_PARTS, _NOTED_DRIFT, _NOTED_WAIT = 4, 0.05, 0.05
# The share by which a step's cost may be off if it was fitted to tokens alone.
_WITHOUT_CONTEXTS = 0.05
_NOISE_POINTS, _MAX_NOISE, _MAX_WAIT = 200, 5, 0.99
_PRUNED = (
    "Its steps have been pruned. Their costs, and the p99 and the longest time between tokens, are "
    "from the rollups around it."
)


class TooFewRequestsError(CannotReplayError):
    pass


class Bounds(NamedTuple):
    """How much is replayed. A longer period is cut down to its part that matters most."""

    least_requests: int
    most_requests: int
    most_steps: int


# A dozen replays of the first take less time than the rest of a summary.
FOR_ADVICE = Bounds(least_requests=4, most_requests=1000, most_steps=8000)
FOR_PLANS = Bounds(least_requests=20, most_requests=3000, most_steps=100_000)


@dataclass(frozen=True)
class Recorded:
    server: Server
    traffic: Traffic
    costs: StepCosts
    outcome: Outcome
    # The share by which this recording leaves every step's cost in doubt, and why.
    doubt: float
    notes: list[str]
    # Equally likely ratios of a decode step's time to the expected.
    noise: Sequence[float]
    # From the first arrival to the last end.
    period: Period
    # False if requests hit the prefix cache, and their rows do not say whose starts they shared.
    knows_prefixes: bool
    # The part of the costs that was a wait for a CPU.
    cpu_wait_share: float


def server_of(inputs: Inputs) -> Server:
    """Raises CannotReplayError unless the input is one launch that the model can follow."""
    if len(launches := group_by_run(inputs.folders)) > 1:
        raise CannotReplayError(
            f"a replay is of one launch, and this input has {len(launches)}. Give one's folder"
        )
    launch, found = next(filter(None, map(read_launch, inputs.folders)), None), engines(inputs)
    if not (launch and found):
        raise CannotReplayError(
            "this input has none of the engine's own files. A log never has them, nor has a folder "
            "from vLLM 0.6.3"
        )
    server = Server(launch, found[0])
    server.check()
    return server


def served(rows: list[RequestRow]) -> list[Served]:
    return [
        Served(row.monotonic_us, row.first_token_us or row.end_us, row.end_us, row.output_tokens, n)
        for n, call in enumerate(by_request(rows))
        for row in call
    ]


def load_recorded(
    inputs: Inputs, asked: Period, bounds: Bounds, around_us: int | None = None
) -> tuple[Recorded, list[RequestRow]]:
    """What is replayed, and one row for each of the period's requests.

    Of too many, it replays those around a time of day, or else the busiest.
    """
    server, rows = server_of(inputs), read_requests(inputs, asked)
    answered = [row for row in rows if row.first_token_us and row.prompt_tokens * row.output_tokens]
    if (count := len(by_request(answered))) < bounds.least_requests:
        raise TooFewRequestsError(
            f"that period has {counted(count, 'finished request')}, and a replay needs "
            f"{bounds.least_requests}"
        )
    chosen = _window(answered, bounds, around_us)
    period = _period_of(chosen)
    if any(layout.REQUESTS in lost.rows for lost in find_losses(inputs.folders, period)):
        raise CannotReplayError("some of that period's requests were lost. Give another period")
    steps, rollups = read_steps(inputs, period), list[SizedSteps]()
    if not steps or steps[0].row.step > (chosen[0].first_token_step or 0):
        saved, steps = within(SavedLaunch(inputs.folders).saved, period), []
        rollups = [each.read(SizedSteps) for each in saved if each.series == layout.SCHEDULER]
    recorded = recorded_of(server, chosen, steps, rollups)
    if len(rows) >= MAX_REQUESTS:
        recorded.notes.append("That period has too many requests, so only the newest were read.")
    if 20 * (len(rows) - len(answered)) > len(rows):
        share = 1 - len(answered) / len(rows)
        recorded.notes.append(f"{share:.0%} of the requests got no token, and are not replayed.")
    return recorded, list(map(as_one, by_request(rows)))


def recorded_of(
    server: Server, rows: list[RequestRow], steps: list[Step], rollups: Sequence[SizedSteps] = ()
) -> Recorded:
    """The rollups stand in for steps that have been pruned."""
    size = max(1, -(-len(steps) // _PARTS))
    parts = [count_sizes({}, steps[at : at + size]) for at in range(0, len(steps), size)]
    parts += [rollup.sizes for rollup in rollups]
    sums = [each for part in parts for each in part.values()]
    if sum(each.count for each in sums) < _MIN_STEPS or not (costs := fit_costs(sums)):
        raise CannotReplayError("too few of that period's steps are saved to tell their costs")
    gaps: list[Gap] = [(s.row.token_gap_us, s.row.streams) for s in steps if s.row.streams]
    gaps += [(us, 1) for step in steps for us in step.row.resumed_gaps_us]
    gaps += [(1000 * ms, n) for rollup in rollups for ms, n in rollup.token_gaps.values() if n > 0]
    waited_us = sum(s.cpu_wait_us for s in steps) + sum(r.ledger.cpu_wait_us for r in rollups)
    busy_us = sum(s.row.interval_us for s in steps) + sum(r.interval_us for r in rollups)
    notes = [_PRUNED] * bool(rollups)
    wait_share = min(max(0, waited_us / max(1, busy_us)), _MAX_WAIT)
    doubt = _drift(costs, parts, wait_share, notes)
    if steps and steps[0].row.decode_context is None:
        doubt += _WITHOUT_CONTEXTS
        notes.append("Release 0.1.0 did not save the steps' contexts, so the ranges are wider.")
    unknown = sum(row.cached_tokens for row in rows if row.number is None)
    return Recorded(
        server,
        traffic_of(rows, server.engine.kv_block_tokens, server.caches_prefixes),
        costs,
        Outcome(served(rows), other_gaps=gaps),
        doubt,
        notes,
        _noise(costs, steps),
        _period_of(rows),
        knows_prefixes=20 * unknown <= sum(row.prompt_tokens for row in rows),
        cpu_wait_share=wait_share,
    )


def _period_of(rows: list[RequestRow]) -> Period:
    last_us = max(row.time_unix_us + row.end_us for row in rows)
    return Period(min(row.time_unix_us for row in rows), last_us)


def _window(rows: list[RequestRow], bounds: Bounds, around_us: int | None) -> list[RequestRow]:
    steps = max((row.first_step or 0) + row.output_tokens for row in rows)
    steps -= rows[0].first_step or 0
    count = min(bounds.most_requests, len(rows) * bounds.most_steps // max(1, steps))
    if (count := max(count, bounds.least_requests)) >= len(rows):
        return rows
    if around_us is None:
        tokens = [0, *accumulate(r.prompt_tokens - r.cached_tokens + r.output_tokens for r in rows)]
        first = max(
            range(len(rows) - count + 1),
            key=lambda n: (
                (tokens[n + count] - tokens[n])
                / (1 + rows[n + count - 1].monotonic_us - rows[n].monotonic_us)
            ),
        )
    else:
        middle = bisect_left(rows, around_us, key=lambda row: row.time_unix_us)
        first = min(max(0, middle - count // 2), len(rows) - count)
    while first and (rows[first].scheduled_us or 0) - rows[first].queued_us >= _QUEUED_US:
        first -= 1
    # Whole calls, and enough of them.
    starts = [0, *accumulate(map(len, by_request(rows)))]
    low = min(bisect_right(starts, first), len(starts) - bounds.least_requests) - 1
    high = max(bisect_left(starts, first + count), low + bounds.least_requests)
    return rows[starts[low] : starts[high]]


def _noise(costs: StepCosts, steps: list[Step]) -> list[float]:
    decoding = [step for step in steps if step.row.decode_tokens and not step.held_tokens]
    sample = decoding[:: 1 + len(decoding) // (10 * _NOISE_POINTS)]
    ratios = sorted(s.row.interval_us / max(1, costs.expected_us(s.work)) for s in sample) or [1]
    shares = ((n + 0.5) / _NOISE_POINTS for n in range(_NOISE_POINTS))
    return [min(max(quantile(ratios, share), 1 / _MAX_NOISE), _MAX_NOISE) for share in shares]


def _drift(
    costs: StepCosts, parts: list[dict[int, StepSums]], wait_share: float, notes: list[str]
) -> float:
    """A host whose speed moved, or that was busy, may have another speed after the restart."""
    known = (p.values() for p in parts if sum(each.count for each in p.values()) >= _MIN_STEPS)
    ratios = list(map(costs.ratio, known))
    drift = (max(ratios, default=1) - min(ratios, default=1)) / 2
    if drift >= _NOTED_DRIFT:
        notes.append(
            f"The same batches took up to {max(ratios) / min(ratios) - 1:.0%} longer in one part "
            "of the period than in another, so the ranges are wider."
        )
    if wait_share >= _NOTED_WAIT:
        notes.append(
            f"The worker waited for a CPU for {wait_share:.0%} of its time. The figures take that "
            "to go on, and the ranges are wider."
        )
    return min(1, max(drift, wait_share))
