"""Follows each request through a V1 scheduler, touching only those whose state changes."""

import re
from collections import deque
from collections.abc import Iterable
from time import perf_counter_ns, time
from typing import Any

from vllm_probe.adapters.batch import Lengths
from vllm_probe.agent.engine import EngineExporter
from vllm_probe.formats.request import RequestRow, without_prefix
from vllm_probe.formats.scheduler import SchedulerStep

# More than any scheduler holds. It is reached only if requests end without the probe seeing it.
_MAX_OPEN = 1_000_000
# Later waits of a request are merged into its last one.
_MAX_PAUSES = 64
# A smaller change of the wall clock is drift, or a pause between the readings of the two clocks.
_CLOCK_SET_US = 100_000
# These APIs number a request's prompts.
_NUMBERED = re.compile(r"((?:\d+_)?(?:cmpl|embd|classify|pooling|score|rerank)-.*)-\d+", re.DOTALL)


def bare_id(engine_id: str, *, random_suffix: bool) -> str:
    """The part of the engine's id for a request that the client knows."""
    known = engine_id.rpartition("-")[0] or engine_id if random_suffix else engine_id
    numbered = _NUMBERED.fullmatch(known)
    return without_prefix(numbered[1] if numbered else known)


class Arrivals:
    """Turns vLLM's time of arrival, which is on the wall clock, into a wait.

    The clock may have been set since a request arrived. So its earlier settings are kept, and a
    request is read by whichever gives the shortest wait that is possible.
    """

    def __init__(self) -> None:
        self._offset_us = round(time() * 1e6) - perf_counter_ns() // 1000
        # The wall clock's distance from the monotonic one, and by when it had another.
        self._earlier: deque[tuple[int, int]] = deque(maxlen=4)

    def waited_us(self, arrival_s: float, now_s: float, now_us: int) -> int:
        offset_us = round(now_s * 1e6) - now_us
        if abs(offset_us - self._offset_us) >= _CLOCK_SET_US:
            self._earlier.append((self._offset_us, now_us))
        self._offset_us, arrival_us = offset_us, round(arrival_s * 1e6)
        moments_us = [
            arrival_us - offset
            for offset, until_us in ((offset_us, now_us), *self._earlier)
            if arrival_us - offset <= until_us + _CLOCK_SET_US
        ]
        # The API server's clock may be another host's, and ahead of this one's.
        return max(0, now_us - max(moments_us, default=now_us))


class Followed:
    """A request that has not ended. Its moments are on the monotonic clock."""

    __slots__ = ("paused_us", "prefill_left", "recomputing", "request", "row", "tokens")

    def __init__(self, request: Any, row: RequestRow) -> None:
        self.request = request
        self.row = row
        self.prefill_left = 0
        # Its output tokens when it was last looked at.
        self.tokens = 0
        # When the wait that a preemption caused began; 0 outside such a wait.
        self.paused_us = 0
        self.recomputing = False


class Requests:
    """For the engine's thread."""

    def __init__(self, exporter: EngineExporter) -> None:
        # Requests that have been in a step, and have not ended.
        self.begun = 0
        self.open: dict[str, Followed] = {}
        self.prefilling: dict[str, Followed] = {}
        self.preempted: dict[str, Followed] = {}
        self.ended: list[Followed] = []
        self._exporter = exporter
        self._run, self._dp_rank = exporter.engine.run, exporter.engine.dp_rank
        self._arrivals = Arrivals()

    def add(self, request: Any) -> None:
        # A session with streamed input is added again for each part.
        if request.request_id in self.open:
            return
        if len(self.open) >= _MAX_OPEN:
            raise RuntimeError("this scheduler ends its requests unseen")
        now_s, now_us = time(), perf_counter_ns() // 1000
        queued_us = self._arrivals.waited_us(request.arrival_time, now_s, now_us)
        row = RequestRow(
            self._run, self._dp_rank, "", round(now_s * 1e6) - queued_us, now_us - queued_us,
            queued_us, 0, request.num_prompt_tokens, 0, "",
        )  # fmt: skip
        self.open[request.request_id] = Followed(request, row)
        self._exporter.keep_arrival(request.arrival_time, row)

    def admit(self, ids: Iterable[str], tokens: dict[str, int], step: SchedulerStep) -> None:
        """Note the requests that a step takes from the queue. `tokens` is its batch."""
        for request_id in ids:
            followed = self.open.get(request_id)
            if followed is None:
                continue
            request, row = followed.request, followed.row
            cached = request.num_computed_tokens - tokens[request_id]
            followed.prefill_left = request.num_tokens - cached
            followed.tokens = request.num_output_tokens
            followed.recomputing = self.preempted.pop(request_id, None) is not None
            self.prefilling[request_id] = followed
            if row.first_step is None:
                self.begun += 1
                row.scheduled_us = step.monotonic_us - row.monotonic_us
                row.first_step, row.cached_tokens = step.step, cached
                step.prompt_tokens += row.prompt_tokens
                step.cached_tokens += cached

    def take_prefills(self, tokens: dict[str, int]) -> tuple[Lengths, list[Followed]]:
        """The prefill chunks among a step's tokens, and the requests whose prefill it ends."""
        chunks, completing = [], []
        for request_id, followed in list(self.prefilling.items()):
            if scheduled := tokens.get(request_id):
                # Any tokens beyond the prefill's end are drafts.
                length = min(scheduled, followed.prefill_left)
                chunks.append((length, followed.request.num_computed_tokens - scheduled))
                followed.prefill_left -= length
                if followed.prefill_left <= 0:
                    completing.append(self.prefilling.pop(request_id))
        return chunks, completing

    def newly_preempted(self, running: int) -> set[str]:
        """Find them by their status. vLLM admits no request in a step in which it preempts."""
        if running >= self.begun - len(self.preempted):
            return set()
        found = (key for key, each in self.open.items() if each.request.status.name == "PREEMPTED")
        return set(found) - set(self.preempted)

    def preempt(self, request_id: str, last_step_end_us: int, now_us: int) -> Followed | None:
        followed = self.open.get(request_id)
        if followed is not None:
            decoding = (
                not self.prefilling.pop(request_id, None) and followed.request.num_output_tokens
            )
            followed.row.preemptions += 1
            followed.tokens = followed.request.num_output_tokens
            followed.paused_us = followed.paused_us or (last_step_end_us if decoding else now_us)
            self.preempted[request_id] = followed
        return followed

    def see_tokens(self, expected: list[Followed], step: SchedulerStep, now_us: int) -> None:
        """Take first tokens, and the first after a preemption, out of a step's `streams`."""
        for followed in expected:
            request, row = followed.request, followed.row
            if request.num_output_tokens == followed.tokens:
                continue
            followed.tokens = request.num_output_tokens
            if row.first_token_us is None:
                row.first_token_us, row.first_token_step = now_us - row.monotonic_us, step.step
                step.first_tokens_us += (row.first_token_us,)
                step.streams -= 1
            elif followed.recomputing:
                step.resumed_gaps_us += (now_us - followed.paused_us,)
                step.streams -= 1
            if followed.recomputing:
                followed.recomputing = False
                _end_pause(followed, now_us)
            # Under async scheduling a token can come after the request's preemption.
            followed.paused_us = now_us if request.request_id in self.preempted else 0

    def end(self, request: Any) -> None:
        """Its row waits for `keep_ended`, since the step that ends it has more to add."""
        request_id = request.request_id
        if followed := self.open.pop(request_id, None):
            self.begun -= followed.row.first_step is not None
            self.preempted.pop(request_id, None)
            self.prefilling.pop(request_id, None)
            self.ended.append(followed)

    def keep_ended(self, now_us: int) -> None:
        for followed in self.ended:
            request, row = followed.request, followed.row
            if followed.paused_us:
                _end_pause(followed, now_us)
            row.end_us = now_us - row.monotonic_us
            row.output_tokens = followed.tokens = request.num_output_tokens
            row.finish = str(request.get_finished_reason())
            self._exporter.keep_request(request.request_id, row, request.block_hashes)
        self.ended = []


def _end_pause(followed: Followed, now_us: int) -> None:
    row = followed.row
    start_us, end_us = followed.paused_us - row.monotonic_us, now_us - row.monotonic_us
    pauses = row.preempted_us
    if len(pauses) == _MAX_PAUSES:
        # Moved up to the last one, which keeps their total right.
        start_us, pauses = start_us - (pauses[-1][1] - pauses[-1][0]), pauses[:-1]
    row.preempted_us = (*pauses, (start_us, end_us))
