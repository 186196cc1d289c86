"""vLLM's V1 scheduler, as far as it decides when each token comes.

Running requests go first, and then the queue in order. If blocks run out, the newest running
request is preempted, and that step admits nobody. Decoding requests are only counted, so a step
takes as long to replay whatever its batch.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from vllm_probe.analysis.simulate.cache import Cache, Holder
from vllm_probe.analysis.simulate.costs import Lean, Prices, StepCosts
from vllm_probe.analysis.simulate.outcome import Outcome, Served
from vllm_probe.analysis.simulate.traffic import Request, Traffic
from vllm_probe.formats.scheduler import SchedulerStep


@dataclass(frozen=True)
class Limits:
    """What a scheduler is started with. Every request must fit in the blocks."""

    step_tokens: int
    seqs: int
    blocks: int
    block_tokens: int
    # The most tokens of one prompt in a step; 0 for no limit.
    prefill_threshold: int = 0
    chunked_prefill: bool = True
    # 2 under async scheduling, which chooses a batch while the one before is running.
    steps_at_once: int = 1
    # Older releases admit a request whose first chunk fits, and cut a lone prompt too.
    whole_prompt_must_fit: bool = True
    threshold_spares_lone_prompt: bool = True


class _Job(Holder):
    __slots__ = ("computed", "first_us", "last_step", "produced", "request", "token_us")

    def __init__(self, request: Request) -> None:
        super().__init__(request.segments)
        self.request = request
        # These two stand still while it decodes, and `last_step` is then set.
        self.computed = self.produced = 0
        self.last_step: int | None = None
        self.first_us = self.token_us = 0.0


class Replay:
    """`rows` is given a scheduler's row for each step, if it is a list."""

    def __init__(
        self,
        traffic: Traffic,
        limits: Limits,
        costs: StepCosts,
        lean: Lean,
        rows: list[SchedulerStep] | None = None,
    ) -> None:
        self._traffic, self._limits, self._rows = traffic, limits, rows
        self._decode = Prices(costs.decode, lean.side, lean.decode)
        self._prefill = Prices(costs.prefill, lean.side, lean.prefill)
        # One block is never given out.
        self._cache = Cache(limits.blocks - 1, traffic.segments)
        self._outcome = Outcome()
        self._waiting: deque[_Job] = deque()
        # In order of admission. A request stays until its last step's output has come.
        self._running: dict[_Job, None] = {}
        self._prefilling: list[_Job] = []
        self._step = self._decoders = self._context = 0
        # By a step's number, modulo the block's size: the decoding requests that need a new block.
        self._needing_block = [0] * limits.block_tokens
        self._ending: dict[int, list[_Job]] = defaultdict(list)
        # When the last step that was scheduled will end.
        self._end_us = 0.0
        self._resumed_gaps_us: list[float] = []

    def run(self) -> Outcome:
        calls, clients = self._traffic.calls, self._traffic.clients
        coming = deque(each for call in calls[:clients] for each in call)
        unsent = deque(calls[clients:] if clients else ())
        unanswered = Counter(each.call for each in self._traffic.requests)
        waiting, running, at_once = self._waiting, self._running, self._limits.steps_at_once
        under_way: deque[tuple[float, list[_Job]]] = deque()
        now_us = 0.0
        while running or waiting or under_way or coming:
            if not (running or waiting or under_way):
                now_us = max(now_us, coming[0].sent_us)
            while coming and coming[0].sent_us <= now_us:
                waiting.append(_Job(coming.popleft()))
            if (ended := self._schedule(now_us)) is not None:
                under_way.append((self._end_us, ended))
                if len(under_way) < at_once:
                    continue
            if under_way:
                now_us, ended = under_way.popleft()
                for job in ended:
                    self._end(job, now_us)
                    unanswered[job.request.call] -= 1
                    if unsent and not unanswered[job.request.call]:
                        sent_us = now_us + self._traffic.pause_us
                        later = (each._replace(sent_us=sent_us) for each in unsent.popleft())
                        coming = deque(sorted([*coming, *later]))
        return self._outcome

    def _schedule(self, now_us: float) -> list[_Job] | None:
        """Choose a batch, and return the requests that it will end. None if it is empty."""
        limits, cache = self._limits, self._cache
        phase, preemptions = self._step % limits.block_tokens, 0
        chunks = self._next_chunks() if self._prefilling else {}
        needed = self._needing_block[phase] + (self._new_blocks(chunks) if chunks else 0)
        if needed > cache.free:
            preemptions = self._preempt_for(chunks)
            needed = self._needing_block[phase] + self._new_blocks(chunks)
        cache.free -= needed
        for job, tokens in chunks.items():
            cache.share(job, (job.computed + tokens) // limits.block_tokens)
        limit = "kv_cache" if preemptions else self._admit(chunks) if self._waiting else None
        decoders, context, before_us = self._decoders, self._context, self._end_us
        prefill = attention = 0
        if chunks:
            prefill = sum(chunks.values())
            attention = sum(n * (2 * job.computed + n) for job, n in chunks.items()) // 2
            us, decoder_us, context_us, attention_us = self._prefill[decoders + prefill]
            us += decoder_us * decoders + attention_us * attention
        elif decoders:
            us, _, context_us, _ = self._decode[decoders]
        else:
            return None
        start_us = now_us if now_us > before_us else before_us
        self._end_us = end_us = start_us + us + context_us * context
        if decoders:
            gaps = self._outcome.other_gaps if chunks else self._outcome.decode_gaps
            gaps.append((end_us - before_us, decoders))
        self._step += 1
        self._context += decoders
        ended = self._ending.pop(self._step, [])
        for job in ended:
            self._stop_decoding(job)
        for job, tokens in chunks.items():
            self._compute(job, tokens, ended)
        if self._rows is not None:
            began_us, ended_us = round(now_us), round(end_us)
            self._rows.append(
                SchedulerStep(
                    "replay", 0, self._step - 1, began_us, began_us, ended_us - began_us,
                    ended_us - round(start_us), 0, 0,
                    len(self._running), len(self._waiting), 1 - cache.free / (limits.blocks - 1),
                    decoders + len(chunks), prefill, decoders, decoders, round(end_us - before_us),
                    tuple(map(round, self._resumed_gaps_us)), (), limit, preemptions,
                    decode_context=context, prefill_attention=attention,
                )
            )  # fmt: skip
            self._resumed_gaps_us.clear()
        return ended

    def _threshold(self) -> int:
        limits = self._limits
        is_lone = len(self._running) + len(self._waiting) == 1
        is_spared = is_lone and limits.threshold_spares_lone_prompt
        return (0 if is_spared else limits.prefill_threshold) or limits.step_tokens

    def _next_chunks(self) -> dict[_Job, int]:
        """A prompt never takes the room of a later request that decodes: both fitted before."""
        room, most, chunks = self._limits.step_tokens - self._decoders, self._threshold(), {}
        for job in self._prefilling:
            tokens = min(job.request.prompt_tokens + job.produced - job.computed, most, room)
            if tokens > 0:
                chunks[job], room = tokens, room - tokens
        return chunks

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._limits.block_tokens)

    def _new_blocks(self, chunks: dict[_Job, int]) -> int:
        blocks = self._blocks
        return sum(blocks(job.computed + n) - blocks(job.computed) for job, n in chunks.items())

    def _admit(self, chunks: dict[_Job, int]) -> str | None:
        """Add waiting requests to `chunks`. Returns the limit that keeps the next one out."""
        limits, cache, waiting, running = self._limits, self._cache, self._waiting, self._running
        room = limits.step_tokens - self._decoders - sum(chunks.values())
        while waiting:
            if len(running) >= limits.seqs:
                return "max_num_seqs"
            if room <= 0:
                return "token_budget"
            job = waiting[0]
            length = job.request.prompt_tokens + job.produced
            found, taken = cache.find(job, (length - 1) // limits.block_tokens)
            computed = found * limits.block_tokens
            tokens = min(length - computed, self._threshold())
            if not limits.chunked_prefill and tokens > room:
                return "token_budget"
            tokens = min(tokens, room)
            to_fit = length if limits.whole_prompt_must_fit else computed + tokens
            if running and self._blocks(to_fit) - found + taken > cache.free:
                return "kv_cache"
            running[waiting.popleft()] = None
            self._prefilling.append(job)
            job.computed, chunks[job], room = computed, tokens, room - tokens
            cache.free -= self._blocks(computed + tokens)
            cache.share(job, (computed + tokens) // limits.block_tokens)
        return None

    def _preempt_for(self, chunks: dict[_Job, int]) -> int:
        """Preempt until the rest have the blocks that they need. Returns how many were."""
        running, needed, before = self._running, 0, len(self._running)
        for job in list(running):
            if job.last_step is None:
                needed += self._new_blocks({job: chunks.get(job, 0)})
            else:
                needed += self._computed(job, job.last_step) % self._limits.block_tokens == 0
            while job in running and needed > self._cache.free and len(running) > 1:
                victim = next(reversed(running))
                if victim.last_step is not None:
                    self._ending[victim.last_step].remove(victim)
                    self._stop_decoding(victim)
                elif victim in self._prefilling:
                    self._prefilling.remove(victim)
                    chunks.pop(victim, None)
                self._release(victim)
                # Under async scheduling its last token may be on its way.
                if victim.produced < victim.request.output_tokens:
                    self._waiting.appendleft(victim)
        return before - len(running)

    def _computed(self, job: _Job, last_step: int) -> int:
        """A decoding request's context. Its last token is never computed."""
        return job.request.prompt_tokens + job.request.output_tokens - 1 - last_step + self._step

    def _compute(self, job: _Job, tokens: int, ended: list[_Job]) -> None:
        job.computed += tokens
        if job.computed < job.request.prompt_tokens + job.produced:
            return
        self._prefilling.remove(job)
        if job.produced:
            self._outcome.other_gaps.append((self._end_us - job.token_us, 1))
            self._resumed_gaps_us.append(self._end_us - job.token_us)
        else:
            job.first_us = self._end_us
        job.produced += 1
        if job.produced == job.request.output_tokens:
            ended.append(job)
            return
        job.last_step = self._step + job.request.output_tokens - job.produced
        self._ending[job.last_step].append(job)
        self._count_decoder(job, 1)

    def _stop_decoding(self, job: _Job) -> None:
        assert job.last_step is not None
        job.computed, job.last_step = self._computed(job, job.last_step), None
        job.produced, job.token_us = job.computed + 1 - job.request.prompt_tokens, self._end_us
        self._count_decoder(job, -1)

    def _count_decoder(self, job: _Job, sign: int) -> None:
        self._decoders += sign
        self._context += sign * job.computed
        self._needing_block[(self._step - job.computed) % self._limits.block_tokens] += sign

    def _release(self, job: _Job) -> None:
        del self._running[job]
        full_blocks = job.computed // self._limits.block_tokens
        self._cache.release(job, full_blocks, self._blocks(job.computed))

    def _end(self, job: _Job, now_us: float) -> None:
        if job in self._running:
            self._release(job)
        request = job.request
        arrival_us = request.sent_us - request.in_api_server_us
        times_us = job.first_us - arrival_us, now_us - arrival_us
        served = Served(arrival_us, *times_us, request.output_tokens, request.call)
        self._outcome.requests.append(served)
