"""Divides each of an engine's steps among its causes, a second of steps at a time.

A second is settled two seconds after its end. By then the samples of the host that cover it have
come, and the cost model has seen what followed it. So a server and a report reach the same result.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from operator import attrgetter

from msgspec import structs

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.ledger import parts
from vllm_probe.ledger.added import Features, Figure, move_share
from vllm_probe.ledger.arrivals import waits_before
from vllm_probe.ledger.cost import CostModel, RunningCosts, Work
from vllm_probe.ledger.requests import Request, Requests
from vllm_probe.ledger.shares import KNOWN_AHEAD_US
from vllm_probe.ledger.slow_rule import is_slow
from vllm_probe.ledger.step import Arrival, Interruption, Step

_SECOND_US = 1_000_000
# The cost model needs no more decode steps than this from each second.
_LEARNT_A_SECOND = 16
# From this many times its expected time, a step's excess needs an explanation.
_UNUSUAL = 2
# The first step of each kind runs cold, if it is among this many at a launch's start.
_COLD_STEPS = 16
# A request waits behind no more steps than this before the engine takes it.
_EARLIER = 8
_START, _END, _SCHEDULED = map(attrgetter, ("start_us", "end_us", "row.monotonic_us"))
_NUMBER = attrgetter("row.step")


class Ledger:
    """`forward_us` gives the workers' time for a step's number, if that is known.

    `first_step` is the number of the launch's first step. `has_sums` is False where the steps'
    summed contexts are guesses. `origin_us` is the zero of the engine's own clock, from which
    seconds are counted. `requests` says what to work out for each request.
    """

    def __init__(
        self,
        forward_us: Callable[[int], float | None],
        first_step: int = 0,
        has_sums: bool = True,
        origin_us: int = 0,
        requests: Requests | None = None,
    ) -> None:
        self.requests = requests or Requests()
        self._forward_us = forward_us
        self._first_step = first_step
        self._has_sums = has_sums
        self._origin_us = origin_us
        self._costs = RunningCosts()
        self._model = CostModel()
        # The steps that are not settled. The cost model has seen the first `_learnt` of them.
        self._steps: list[Step] = []
        self._learnt = 0
        self._settled: deque[Step] = deque(maxlen=_EARLIER)
        self._arrivals: list[tuple[int, int, Request]] = []
        self._interruptions: list[Interruption] = []
        self._figures: list[Figure] = []
        self._features = Features()
        self._warm: set[tuple[bool, bool]] = set()

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def add_steps(self, rows: Iterable[SchedulerStep]) -> None:
        for row in rows:
            end_us, us = row.monotonic_us + row.elapsed_us, row.interval_us
            self._steps.append(step := Step(row, end_us - us, end_us, us, own_us=us))
            if row.prefill_tokens:
                step.missed = self._features.missed_shares(row)

    def add_figures(self, figures: Iterable[Figure]) -> None:
        for figure in figures:
            heappush(self._figures, figure)

    def add_requests(self, rows: Iterable[RequestRow]) -> None:
        """A request's first row must come before its others. A server adds each as it arrives."""
        for row in rows:
            if request := self.requests.expect(row):
                heappush(self._arrivals, (row.monotonic_us + row.queued_us, id(request), request))

    def add_interruptions(self, interruptions: Iterable[Interruption]) -> None:
        for interruption in interruptions:
            heappush(self._interruptions, interruption)

    def settle(self, now_us: float = math.inf) -> list[Step]:
        """Divide what is old enough. All that ended before `now_us` must have been added."""
        steps, first = self._steps, 0
        while first < len(steps):
            end_us = steps[first].end_us
            second_us = end_us - (end_us - self._origin_us) % _SECOND_US + _SECOND_US
            last = bisect_left(steps, second_us, first + 1, key=_END)
            # A step that overlaps the next is settled with the knowledge of that one.
            if following := self._following(last - 1):
                second_us = max(second_us, following.end_us)
            if second_us + 2 * _SECOND_US > now_us:
                break
            known = bisect_left(steps, second_us + 2 * _SECOND_US, last, key=_END)
            self._take_figures(first, known)
            self._learn(known)
            self._interrupt(first, second_us + _SECOND_US)
            self._divide(first, last)
            until_us = min(
                steps[last].start_us if last < len(steps) else math.inf, second_us + KNOWN_AHEAD_US
            )
            self.requests.follow(steps[first:last], until_us, self._model)
            first = last
        settled, self._learnt = steps[:first], self._learnt - first
        del steps[:first]
        return settled

    def _take_figures(self, first: int, until: int) -> None:
        steps, figures = self._steps, self._figures
        while figures and figures[0][0] <= steps[until - 1].row.step:
            number, name, value = heappop(figures)
            step = steps[bisect_left(steps, number, first, until - 1, key=_NUMBER)]
            if step.row.step == number:
                self._features.take_figure(step, name, value)

    def _learn(self, until: int) -> None:
        steps, first, model = self._steps, self._learnt, self._model
        self._learnt, every = max(first, until), 1 + (until - first) // _LEARNT_A_SECOND
        for number, step in enumerate(steps[first:until], first):
            row = step.row
            us: float = row.interval_us
            if row.prefill_tokens:
                before = steps[number - 1].row if number and self._following(number - 1) else row
                # Most of its time can lie in the step before.
                if before.interval_us > 1.5 * us and before.prefill_tokens < row.prefill_tokens:
                    us += before.interval_us
            elif row.step % every or not row.decode_tokens or self._next_prefill(number):
                continue
            if (us := us - step.added_us) <= 0 or self._waits_for_peer(number):
                continue
            most_us = model.at_most(work := step.work)
            self._costs.learn(work, us, slow=most_us is not None and us >= _UNUSUAL * most_us)
        self._model = self._costs.model

    def _following(self, number: int) -> Step | None:
        """The next step, if it began before this one ended. Its work can then lie in this one."""
        steps = self._steps
        if number + 1 < len(steps) and steps[number + 1].row.monotonic_us < steps[number].end_us:
            return steps[number + 1]
        return None

    def _next_prefill(self, number: int) -> Step | None:
        following = self._following(number)
        return following if following and following.row.prefill_tokens else None

    def _waits_for_peer(self, number: int) -> bool:
        following = self._following(number)
        return bool(self._steps[number].peer_tokens or (following and following.peer_tokens))

    def _at_most_us(self, number: int) -> float | None:
        """Its expected time, with room for a prefill that has begun in it."""
        most_us, following = (
            self._model.at_most(self._steps[number].work),
            self._next_prefill(number),
        )
        return most_us and most_us + ((following and self._model.at_most(following.work)) or 0)

    def _excess_us(self, number: int) -> float:
        """By how much an unusual step took longer than expected, beyond what is explained."""
        step, most_us = self._steps[number], self._at_most_us(number)
        if not (most_us and step.row.requests):
            return 0
        us = step.row.interval_us - step.stalled_us - step.added_us
        if self._waits_for_peer(number):
            return max(0, us - most_us)
        # Without the summed contexts, a step can be twice the expected for that reason alone.
        has_sums = self._has_sums and step.row.decode_context is not None
        is_unusual = has_sums and us >= _UNUSUAL * most_us
        return us - most_us if is_unusual or is_slow(us, most_us) else 0

    def _interrupt(self, first: int, until_us: int) -> None:
        """Give each interruption that has ended to the steps of its period."""
        due, steps = [], self._steps
        while self._interruptions and self._interruptions[0].end_us < until_us:
            due.append(heappop(self._interruptions))
        for each in sorted(due, key=lambda each: each.part in parts.CPU_WAITS):
            numbers = range(
                bisect_right(steps, each.start_us, first, key=_END),
                bisect_left(steps, each.end_us, first, key=_START),
            )
            if not numbers:
                continue
            shared_us = [steps[number].row.interval_us for number in numbers]
            shared_us[0] -= max(0, each.start_us - steps[numbers[0]].start_us)
            shared_us[-1] -= max(0, steps[numbers[-1]].end_us - each.end_us)
            if each.part in parts.CPU_WAITS:
                self._spread(each, numbers, shared_us)
            # A stop that lies mostly outside every step came while the engine was idle.
            elif (most_us := max(shared_us)) > each.lost_us / 2:
                self._stop(each, numbers[shared_us.index(most_us)])

    def _stop(self, by: Interruption, number: int) -> None:
        """A stop lies in one step, or in two that overlap. Its longest report counts."""
        left_us: float = by.lost_us
        for step in filter(None, (self._steps[number], self._following(number))):
            lost = step.stalls = step.stalls or {}
            known_us = lost.pop(by.part, 0)
            usual_us = self._model.decoding_alone(step.work) or 0
            room_us = step.row.interval_us - step.stalled_us - usual_us
            lost[by.part] = max(known_us, min(left_us, room_us))
            if (left_us := left_us - lost[by.part]) < usual_us * 3:
                return

    def _spread(self, wait: Interruption, numbers: range, shared_us: list[int]) -> None:
        """A sample gives only a sum of waits for a CPU.

        It goes first to the steps that stalled, as throttling stops a process for many steps' time
        at once, and the rest evenly to all.
        """
        steps, work_us = self._steps[numbers.start : numbers.stop], list(map(float, shared_us))
        excess_us = [0.0] * len(steps)
        for number in self._not_plain(numbers):
            at = number - numbers.start
            share = shared_us[at] / max(1, steps[at].row.interval_us)
            excess_us[at] = share * self._excess_us(number) * (not self._waits_for_peer(number))
            work_us[at] -= excess_us[at] + share * steps[at].stalled_us
        of_excess = min(1, wait.lost_us / max(1, sum(excess_us)))
        of_work = min(1, max(0, wait.lost_us - sum(excess_us)) / max(1, sum(work_us)))
        for step, excess, work in zip(steps, excess_us, work_us, strict=True):
            us = of_excess * excess + of_work * work
            # The worker that waited longest counts. A step at a sample's edge is in two samples.
            us += step.cpu_wait_us if step.start_us < wait.start_us else 0
            if us > step.cpu_wait_us:
                step.cpu_wait_us, step.cpu_part = min(us, step.row.interval_us), wait.part
                step.decode_us = step.row.interval_us - step.cpu_wait_us

    def _not_plain(self, numbers: range) -> list[int]:
        """Nearly every step only decodes, in about the expected time, and needs no more thought."""
        prices, cold_until = self._model.decode, self._first_step + _COLD_STEPS
        fixed, (a_token, a_context, *_) = (prices.fixed, prices.of_work) if prices else (0, (0, 0))
        return [
            number
            for number, step in enumerate(self._steps[numbers.start : numbers.stop], numbers.start)
            if (row := step.row).prefill_tokens
            or step.stalls
            or step.added
            or step.peer_tokens
            or row.drafts
            or row.step < cold_until
            or not row.decode_tokens
            or row.interval_us / _UNUSUAL
            >= fixed + a_token * row.decode_tokens + a_context * (row.decode_context or 0)
        ]

    def _divide(self, first: int, last: int) -> None:
        steps, arrivals = self._steps, self._arrivals
        for number in self._not_plain(range(first, last)):
            self._divide_step(number)
        while arrivals and arrivals[0][0] <= steps[last - 1].row.monotonic_us:
            taken_us, _, request = heappop(arrivals)
            number = bisect_left(steps, taken_us, first, last - 1, key=_SCHEDULED)
            earlier = [*self._settled, *steps[max(first, number - _EARLIER) : number]][-_EARLIER:]
            step = steps[number]
            follows = earlier and earlier[-1].row.step == step.row.step - 1
            # Requests are kept for longer than steps.
            if not follows and request.ended_by(step.start_us):
                self.requests.forget(request)
                continue
            waits = waits_before(Arrival.of(request.first), step, earlier, self._first_step)
            step.arrivals = (step.arrivals or []) + waits
            self.requests.open(request, step, [(part, wait.us) for part, wait, _ in waits])
        # Arrivals refer to earlier steps, and would keep a busy server's whole history alive.
        latest = steps[max(first, last - _EARLIER) : last]
        self._settled.extend(structs.replace(step, arrivals=None) for step in latest)

    def _divide_step(self, number: int) -> None:
        step = self._steps[number]
        row, is_cold = step.row, self._is_cold(step.row)
        if row.limit == "paused":
            step.decode_us, step.cpu_wait_us, step.added = 0, 0, None
            step.stalls = {parts.PAUSED: row.interval_us}
            return
        self._place_added(number, is_cold)
        excess_us = self._excess_us(number)
        work_us = row.interval_us - step.stalled_us - excess_us
        step.cpu_wait_us = min(step.cpu_wait_us, work_us + excess_us)
        if (left_us := excess_us - step.cpu_wait_us) > 0:
            part = self._part_of_excess(number, left_us, work_us, is_cold)
            step.stalls = step.stalls or {}
            step.stalls[part] = step.stalls.get(part, 0) + left_us
        on_cpu = 1 + min(0, left_us) / work_us if work_us > 0 else 1
        work_us = max(0, work_us - step.added_us)
        decode_us = self._decoding_us(number, work_us)
        step.decode_us, step.prefill_us = decode_us * on_cpu, (work_us - decode_us) * on_cpu
        step.added = step.added and {part: us * on_cpu for part, us in step.added.items()}
        step.own_us = self._own_us(number)
        step.decode_us += step.added.pop(parts.DRAFTS, 0) if step.added else 0
        if row.drafts:
            step.decode_us -= _add(
                step, parts.DRAFTS, self._features.lost_to_drafts_us(step, self._model)
            )
        missed_us = self._take_missed(number)
        # Every request needs a prefill, so one counts only if it made its step slow.
        if row.streams and step.held_tokens and is_slow(work_us - missed_us, decode_us):
            # Without a fit, the decoding stands for the fixed time.
            own_floor = step.held_tokens * decode_us / (work_us - decode_us)
            step.interferes = True
            step.floor_tokens = self._model.flat_below_tokens(step.work) or own_floor
        step.interferes |= row.beside_bulk is not None

    def _place_added(self, number: int, is_cold: bool) -> None:
        """Fit what the worker measured into the step. Some of the next step's can lie in it."""
        step, following = self._steps[number], self._following(number)
        room_us = step.row.interval_us - step.stalled_us
        if following and following.added and (most_us := self._at_most_us(number)):
            step.added = step.added or {}
            share = (room_us - most_us - step.added_us) / max(1, following.added_us)
            move_share(following.added, min(max(0, share), 1), step.added)
        if step.added:
            # A stop that fell within a feature's work is in its measured time too.
            if step.stalls or following:
                room_us -= (step.row.decode_tokens and self._model.decoding_alone(step.work)) or 0
            share = 0 if is_cold else min(1, max(0, room_us) / max(1, step.added_us))
            step.added = {part: share * us for part, us in step.added.items() if share * us > 0}

    def _take_missed(self, number: int) -> float:
        """Give the missed prefixes their part of a step's prefill. Returns that time."""
        step, following = self._steps[number], self._next_prefill(number)
        missed = step.missed if step.row.prefill_tokens or not following else following.missed
        if not missed:
            return 0
        # With no decoding beside it, a prefill has the step's fixed time too.
        fixed_us = (not step.row.decode_tokens and self._model.decoding_alone(Work(1))) or 0
        tokens_us = max(0, step.prefill_us - fixed_us)
        missed_us = sum(_add(step, part, share * tokens_us) for part, share in missed.items())
        step.prefill_us -= missed_us
        return missed_us

    def _own_us(self, number: int) -> float | None:
        row = self._steps[number].row
        if following := self._next_prefill(number):
            # Between two prefills of one size, as much time moves into a step as out of it.
            is_alike = (
                4 * abs(following.row.prefill_tokens - row.prefill_tokens) < row.prefill_tokens
            )
            return row.interval_us if is_alike else None
        before = self._steps[number - 1] if number else self._settled[-1] if self._settled else None
        if row.prefill_tokens and before and row.monotonic_us < before.end_us:
            return None if before.row.prefill_tokens else row.interval_us + before.all_prefill_us
        return row.interval_us

    def _is_cold(self, row: SchedulerStep) -> bool:
        kind = row.prefill_tokens > 0, row.decode_tokens > 0
        if kind in self._warm or not 0 <= row.step - self._first_step < _COLD_STEPS:
            return False
        self._warm.add(kind)
        return True

    def _part_of_excess(self, number: int, excess_us: float, work_us: float, is_cold: bool) -> str:
        step = self._steps[number]
        # A stop is timed roughly, so a smaller excess beside one is part of it.
        if step.stalls and step.stalled_us > excess_us:
            return max(step.stalls, key=step.stalls.__getitem__)
        if is_cold:
            return parts.COLD
        if self._waits_for_peer(number):
            return parts.PEER
        forward_us = self._forward_us(step.row.step)
        if forward_us is None or not is_slow(work_us + excess_us, work_us):
            return parts.SLOW_STEP
        if following := self._following(number):
            forward_us += self._forward_us(following.row.step) or 0
        outside_us = step.row.interval_us - forward_us
        return parts.NO_FORWARD if outside_us >= excess_us / 2 else parts.SLOW_FORWARD

    def _decoding_us(self, number: int, work_us: float) -> float:
        step, following = self._steps[number], self._next_prefill(number)
        row = step.row
        step.held_tokens = max(row.prefill_tokens, following.row.prefill_tokens if following else 0)
        if not (step.held_tokens and row.decode_tokens):
            return 0 if row.prefill_tokens else work_us
        alone_us = self._model.decoding_alone(step.work)
        if alone_us is None:
            return work_us * row.decode_tokens / (row.decode_tokens + step.held_tokens)
        return min(work_us, alone_us)


def _add(step: Step, part: str, us: float) -> float:
    if us > 0:
        step.added = step.added or {}
        step.added[part] = step.added.get(part, 0) + us
    return us
