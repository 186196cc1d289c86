"""Follows each request through a V1 scheduler, touching only those whose state changes."""

import re
from collections import Counter, deque
from collections.abc import Iterable
from time import perf_counter_ns, time
from typing import Any

from vllm_probe.adapters.batch import Lengths
from vllm_probe.adapters.options import RunningOptions, options_of
from vllm_probe.adapters.siblings import Families, Family
from vllm_probe.agent.api_times import BEFORE_STAMP, INPUTS
from vllm_probe.agent.engine import Began, Ended, EngineExporter
from vllm_probe.agent.prefix_misses import Prompt
from vllm_probe.formats.options import LOGITS_PROCESSORS, PROMPT_LOGPROBS
from vllm_probe.formats.request import RequestRow, without_prefix
from vllm_probe.formats.scheduler import SchedulerStep

# More than any scheduler holds. It is reached only if requests end without the probe seeing it.
_MAX_OPEN = 1_000_000
# Later waits of a request are merged into its last one.
_MAX_PAUSES = 64
# A smaller change of the wall clock is drift, or a pause between the readings of the two clocks.
_CLOCK_SET_US = 100_000
# The adapters in use are those of so many of the latest requests that had one.
_ADAPTERS_KEPT = 512
# These APIs number a request's prompts.
_NUMBERED = re.compile(r"((?:\d+_)?(?:cmpl|embd|classify|pooling|score|rerank)-.*)-\d+", re.DOTALL)
_FIRST_INPUT = re.compile(r"-0(?:-\w{8})?$")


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

    __slots__ = (
        "family", "options", "paused_us", "prefill_left", "recomputing", "request", "row", "tokens"
    )  # fmt: skip

    def __init__(self, request: Any, row: RequestRow, family: Family, options: int) -> None:
        self.request = request
        self.row = row
        self.family = family
        self.options = options
        self.prefill_left = 0
        # Its output tokens when it was last looked at.
        self.tokens = 0
        # When the wait that a preemption caused began; 0 outside such a wait.
        self.paused_us = 0
        self.recomputing = False


class Requests:
    """For the engine's thread. `has_processors` says that the server has logits processors."""

    def __init__(self, exporter: EngineExporter, has_processors: bool = False) -> None:
        self.options = RunningOptions()
        self.families = Families(exporter.engine.is_pooling)
        # By its id, the requests that have begun with an adapter; and the latest requests' ids.
        self.running_adapters = Counter[int]()
        self.asked_adapters: deque[int] = deque(maxlen=_ADAPTERS_KEPT)
        self.adapters = 0
        self._common_options = LOGITS_PROCESSORS * has_processors
        self._is_pooling = exporter.engine.is_pooling
        self._block_tokens = exporter.engine.kv_block_tokens
        # Requests that have been in a step, and have not ended.
        self.begun = 0
        # The steps before this one may have a request that has ended since.
        self.next_step_at_last_end = 0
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
        exporter, arrival_s = self._exporter, request.arrival_time
        waited_us = self._arrivals.waited_us(arrival_s, now_s, now_us)
        # Samples and prompts share their stamp. A pooling request's inputs each get their own.
        key = exporter.bare_id(request.request_id) if self._is_pooling else arrival_s
        # A client may give many requests one id.
        is_first = self._is_pooling and _FIRST_INPUT.search(request.request_id)
        if family := None if is_first else self.families.latest.get(key):
            queued_us = now_us - family.first.monotonic_us
        else:
            queued_us = waited_us + (exporter.posted.get(arrival_s, BEFORE_STAMP) or 0)
        row = RequestRow(
            self._run, self._dp_rank, "", round(now_s * 1e6) - queued_us, now_us - queued_us,
            queued_us, 0, request.num_prompt_tokens, 0, "", is_sibling=family is not None,
        )  # fmt: skip
        if family is None:
            family = Family(row, (self._is_pooling and exporter.posted.get(arrival_s, INPUTS)) or 1)
        self.families.add(key, family)
        options = options_of(request) | self._common_options
        self.open[request.request_id] = Followed(request, row, family, options)
        row.adapter = request.lora_request.lora_name if request.lora_request else None
        exporter.keep_arrival(row, arrival_s, max(0, queued_us - waited_us))
        if request.lora_request:
            self.asked_adapters.append(request.lora_request.lora_int_id)
            self.adapters = len(set(self.asked_adapters))

    def admit(self, ids: Iterable[str], tokens: dict[str, int], step: SchedulerStep) -> None:
        """Note the requests that a step takes from the queue. `tokens` is its batch."""
        for request_id in ids:
            followed = self.open.get(request_id)
            if followed is None:
                continue
            request = followed.request
            cached = request.num_computed_tokens - tokens[request_id]
            followed.prefill_left = request.num_tokens - cached
            followed.tokens = request.num_output_tokens
            followed.recomputing = self.preempted.pop(request_id, None) is not None
            self.prefilling[request_id] = followed
            if followed.row.first_step is None:
                self._begin(followed, cached, step)

    def _begin(self, followed: Followed, cached: int, step: SchedulerStep) -> None:
        request, row, family = followed.request, followed.row, followed.family
        row.scheduled_us, row.first_step = step.monotonic_us - row.monotonic_us, step.step
        row.external_tokens = min(cached, _external_tokens(request))
        row.cached_tokens = cached - row.external_tokens
        step.began += not family.has_begun
        step.prompt_tokens += row.prompt_tokens
        step.cached_tokens += row.cached_tokens
        step.external_tokens += row.external_tokens
        family.has_begun = True
        self._count_running(followed, 1)
        lora = request.lora_request
        # vLLM may hash smaller blocks than the scheduler's, and those say nothing here.
        hashes, blocks = len(request.block_hashes), row.prompt_tokens // self._block_tokens
        prompt = (
            None
            if hashes not in (0, blocks) or not blocks
            else Prompt(
                request.block_hashes,
                () if request.mm_features else request.prompt_token_ids or (),
                hash((request.cache_salt, lora and lora.lora_int_id)),
                getattr(
                    request, "skip_reading_prefix_cache", followed.options & PROMPT_LOGPROBS > 0
                ),
            )
        )
        self._exporter.keep_event(Began(step, row, followed.options, prompt))

    def _count_running(self, followed: Followed, by: int) -> None:
        self.begun += by
        if followed.options:
            self.options.change(followed.options, by)
        if lora := followed.request.lora_request:
            self.running_adapters[lora.lora_int_id] += by
            self.running_adapters = +self.running_adapters

    def take_prefills(
        self, tokens: dict[str, int], step: SchedulerStep
    ) -> tuple[Lengths, list[Followed]]:
        """The prefill chunks among a step's tokens, and the requests whose prefill it ends."""
        chunks, completing = [], []
        for request_id, followed in list(self.prefilling.items()):
            if scheduled := tokens.get(request_id):
                # Any tokens beyond the prefill's end are drafts.
                length = min(scheduled, followed.prefill_left)
                # Where another server computed the prompt, its last token is a decode step's.
                if followed.prefill_left > 1 or not followed.row.external_tokens:
                    chunks.append((length, followed.request.num_computed_tokens - scheduled))
                    step.options |= followed.options & PROMPT_LOGPROBS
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
                if followed.family.is_answered:
                    step.more_first_tokens += 1
                else:
                    step.first_tokens_us += (row.first_token_us,)
                followed.family.is_answered = True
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
            if followed.row.first_step is not None:
                self._count_running(followed, -1)
            self.preempted.pop(request_id, None)
            self.prefilling.pop(request_id, None)
            self.ended.append(followed)
            self.next_step_at_last_end = self._exporter.next_step

    def keep_ended(self, now_us: int, step: SchedulerStep | None = None) -> None:
        """`step` is the one that ended them, if any did."""
        for followed in self.ended:
            request, row = followed.request, followed.row
            if followed.paused_us:
                _end_pause(followed, now_us)
            row.end_us = now_us - row.monotonic_us
            row.output_tokens = followed.tokens = request.num_output_tokens
            row.finish = str(request.get_finished_reason())
            is_last = self.families.end(followed.family)
            if self._is_pooling and step and row.finish == "stop":
                row.first_token_us, row.first_token_step = row.end_us, step.step
                step.first_tokens_us += (row.end_us,) * is_last
            self._exporter.keep_event(Ended(request.request_id, row, request.block_hashes))
        self.ended = []


def _external_tokens(request: Any) -> int:
    if stats := getattr(request, "prefill_stats", None):
        return int(stats.num_external_cached_tokens)
    return int(getattr(request, "num_external_computed_tokens", 0))


def _end_pause(followed: Followed, now_us: int) -> None:
    row = followed.row
    start_us, end_us = followed.paused_us - row.monotonic_us, now_us - row.monotonic_us
    pauses = row.preempted_us
    if len(pauses) == _MAX_PAUSES:
        # Moved up to the last one, which keeps their total right.
        start_us, pauses = start_us - (pauses[-1][1] - pauses[-1][0]), pauses[:-1]
    row.preempted_us = (*pauses, (start_us, end_us))
