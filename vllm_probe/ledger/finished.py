"""A request that has ended: what its user felt, whether that met the targets, and what it used."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec
from msgspec import structs

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import Slo
from vllm_probe.formats.totals import Usage

# A step's tokens are stamped while it is handled, so at most this long before its end.
STAMPED_WITHIN_US = 2000
# Why a request missed its targets, where no cause did it: the work itself took too long, or the
# steps that it waited through are not held.
ORDINARY, UNKNOWN = "ordinary", "unknown"


class Finished(msgspec.Struct, gc=False):
    # From `as_one`. Its first token and its end include their waits in the API server.
    row: RequestRow
    # Its samples, prompts or inputs.
    sequences: int
    usage: Usage
    # None without targets, and for one whose client gave up before any was due.
    met: bool | None = None
    # If not: a cause, ORDINARY or UNKNOWN.
    missed_by: str | None = None
    # As `request_parts.PartsUs`, if the ledger was asked for it. They add up to the row's `end_us`.
    parts_us: dict[tuple[str, str], float] | None = None


def by_request(rows: Iterable[RequestRow]) -> list[list[RequestRow]]:
    """Each request's samples or inputs together, in the order of their first rows."""
    found: dict[object, list[RequestRow]] = {}
    for row in rows:
        found.setdefault((row.run, row.dp_rank, row.id, row.monotonic_us), []).append(row)
    return list(found.values())


def as_one(rows: Sequence[RequestRow]) -> RequestRow:
    """Of a request's samples, the last to end stands for it. Its inputs are one long prompt."""
    if len(rows) == 1:
        return rows[0]
    first, last = min(rows, key=attrgetter("queued_us")), max(rows, key=attrgetter("end_us"))
    if last.output_tokens:
        return structs.replace(last, route=first.route, group=first.group)
    return structs.replace(
        first,
        end_us=last.end_us,
        first_token_us=last.first_token_us,
        finish=last.finish,
        prompt_tokens=sum(row.prompt_tokens for row in rows),
        cached_tokens=sum(row.cached_tokens for row in rows),
    )


def excess_us(row: RequestRow, slo: Slo) -> tuple[float, float, float]:
    """As `Slo.excess_us`. One that got no token waited for it until its end."""
    first_us = row.end_us if row.first_token_us is None else row.first_token_us
    return slo.excess_us(first_us, row.end_us, row.output_tokens)


def meets(rows: Sequence[RequestRow], slo: Slo) -> bool | None:
    """Whether all of a request's samples or inputs do. None if its client left too soon."""
    if any(max(excess_us(row, slo)) > 0 for row in rows):
        return False
    unanswered = {row.finish for row in rows if row.first_token_us is None}
    return None if unanswered == {"abort"} else not unanswered


class LateTokens:
    """How long one engine's tokens waited in the API server, where that was long."""

    def __init__(self) -> None:
        self._late: list[tuple[int, int]] = []

    def add(self, late: Iterable[tuple[int, int]]) -> None:
        """Each is when the engine had a step's tokens ready, and their wait."""
        for each in late:
            insort(self._late, each)

    def forget(self, before_us: float) -> None:
        del self._late[: bisect_left(self._late, (before_us,))]

    def added_to(self, row: RequestRow) -> RequestRow:
        if not self._late:
            return row
        first_us = row.first_token_us and self._gone_out_us(row, row.first_token_us)
        end_us = max(self._gone_out_us(row, row.end_us), first_us or 0)
        return structs.replace(row, first_token_us=first_us, end_us=end_us)

    def _gone_out_us(self, row: RequestRow, after_us: int) -> int:
        at_us = row.monotonic_us + after_us
        number = bisect_right(self._late, (at_us + 1,))
        is_own = number and self._late[number - 1][0] >= at_us - STAMPED_WITHIN_US
        return after_us + (self._late[number - 1][1] if is_own else 0)
