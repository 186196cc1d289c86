"""Follows an engine's requests through its settled steps, until each has finished."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import msgspec
from msgspec import structs

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import Slo
from vllm_probe.formats.totals import Usage
from vllm_probe.ledger import parts
from vllm_probe.ledger.cost import CostModel
from vllm_probe.ledger.finished import (
    ORDINARY,
    UNKNOWN,
    Finished,
    LateTokens,
    as_one,
    excess_us,
    meets,
)
from vllm_probe.ledger.request_parts import PartsUs, by_cause, pieces_of, sum_of
from vllm_probe.ledger.running_sums import RunningSums
from vllm_probe.ledger.shares import Share, share_out
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.ledger.step import Step

# Late tokens are kept no longer than this, even for a request that is still open.
_LATE_KEPT_US = 600_000_000


class Request(msgspec.Struct, gc=False):
    # One for each of its samples or inputs.
    shares: list[Share]
    # When the steps began to count it, and its parts until then.
    counted_us: int = 0
    waits: Iterable[tuple[str, float]] = ()

    @property
    def first(self) -> RequestRow:
        return self.shares[0].row

    def ended_by(self, us: float) -> bool:
        for share in reversed(self.shares):
            if not share.row.finish or share.row.monotonic_us + share.row.end_us > us:
                return False
        return True


class Requests:
    """Each finished request is judged by `slo`. With `divides_all`, each also gets its parts."""

    def __init__(self, slo: Slo | None = None, divides_all: bool = False) -> None:
        self.late = LateTokens()
        self.needs_parts = bool(slo or divides_all)
        self._slo, self._divides_all = slo, divides_all
        self._sums = RunningSums()
        # Those that may gain a sample or an input, by their arrival.
        self._expected: dict[int, Request] = {}
        self._open: list[Request] = []

    def expect(self, row: RequestRow) -> Request | None:
        """None for a row that belongs to an earlier one's request."""
        if not row.is_sibling:
            request = self._expected[row.monotonic_us] = Request([Share(row)])
            return request
        if earlier := self._expected.get(row.monotonic_us):
            earlier.shares.append(Share(row))
        return None

    def open(self, request: Request, step: Step, waits: list[tuple[str, float]]) -> None:
        """`step` is the first to count it."""
        request.counted_us, request.waits = max(request.first.monotonic_us, step.start_us), waits
        self._open.append(request)

    def forget(self, request: Request) -> None:
        self._expected.pop(request.first.monotonic_us, None)

    def follow(self, steps: list[Step], until_us: float, model: CostModel) -> None:
        """Take a second's steps, and give each the requests that ended with it or just after."""
        share_out(steps, (share for each in self._open for share in each.shares), model)
        oldest_us = self._open[0].counted_us if self._open else steps[0].start_us
        if self.needs_parts:
            self._sums.add(steps, oldest_us)
        still_open = []
        for request in self._open:
            if not request.ended_by(until_us):
                still_open.append(request)
                continue
            self.forget(request)
            row = as_one([share.row for share in request.shares])
            end_us, end = row.monotonic_us + row.end_us, attrgetter("end_us")
            step = steps[bisect_left(steps, end_us, 0, len(steps) - 1, key=end)]
            step.finished = step.finished or []
            step.finished.append(self._finish(request, row))
        self._open = still_open
        self.late.forget(max(oldest_us, steps[0].start_us - _LATE_KEPT_US))

    def _finish(self, request: Request, row: RequestRow) -> Finished:
        usage = Usage(1)
        for share in request.shares:
            own = share.row
            usage.merge(
                Usage(0, own.prompt_tokens, own.output_tokens, share.input_us, share.output_us)
            )
        done = Finished(self.late.added_to(row), len(request.shares), usage)
        if self._divides_all:
            done.parts_us = parts_us = self._divide(request, row, done.row.end_us - row.end_us)
            parts_us["other", parts.HANDOVER] += max(0, done.row.end_us - sum(parts_us.values()))
        if slo := self._slo:
            rows = [share.row for share in request.shares] if row.output_tokens else [row]
            felt = [self.late.added_to(each) for each in rows]
            done.met = meets(felt, slo)
            if done.met is False:
                worst = max(zip(rows, felt, strict=True), key=lambda r: max(excess_us(r[1], slo)))
                done.missed_by = self._cause_of_miss(request, *worst, slo)
        return done

    def _divide(
        self, request: Request, row: RequestRow, late_us: float, from_us: int | None = None
    ) -> PartsUs:
        """`late_us` is its last token's wait in the API server."""
        parts_us: PartsUs = defaultdict(float)
        for part, us in request.waits if from_us is None else ():
            parts_us[sum_of(part), part] += us
        from_us = max(from_us or 0, request.counted_us)
        for name, part, _, us in pieces_of(row, from_us, self._sums.steps_between):
            parts_us[name, part] += us
        # One that ended before any step counted it can have waits that go on past its end.
        if (whole_us := sum(parts_us.values())) > row.end_us:
            for key in parts_us:
                parts_us[key] *= row.end_us / whole_us
        output = parts.API_OUTPUT if late_us >= API_DELAY_FROM_US else parts.HANDOVER
        parts_us["other", output] += max(0, late_us)
        return parts_us

    def _cause_of_miss(self, request: Request, row: RequestRow, felt: RequestRow, slo: Slo) -> str:
        """The costliest cause within the time that the target which it missed by most is for."""
        to_first_us, between_us, _ = all_us = excess_us(felt, slo)
        if (over_us := max(all_us)) <= 0:
            # It failed without a token.
            return UNKNOWN
        first_us = row.end_us if row.first_token_us is None else row.first_token_us
        first_late_us = (felt.first_token_us or first_us) - first_us
        late_us, from_us, whole_us = felt.end_us - row.end_us, None, felt.end_us
        if over_us == to_first_us:
            row = structs.replace(row, end_us=first_us)
            late_us, whole_us = first_late_us, first_us + first_late_us
        elif over_us == between_us:
            from_us = row.monotonic_us + first_us
            late_us, whole_us = late_us - first_late_us, whole_us - first_us - first_late_us
        parts_us = self._divide(request, row, late_us, from_us)
        causes_us = by_cause(parts_us) | {UNKNOWN: whole_us - sum(parts_us.values())}
        if 2 * sum(causes_us.values()) < over_us:
            return ORDINARY
        return max(causes_us, key=causes_us.__getitem__)
