"""A small seeded simulation of a vLLM engine, which writes a launch folder and knows the truth.

    served = simulate(tmp_path, **LONG_PROMPTS)
    served.folder, served.inter_token_ms(0.99), served.requests[3].id

With the defaults it is a healthy GPU: 8 ms a step, and 0.05 ms for each token in it.
"""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import msgspec

from tests.unit.analysis.workload import RUN, START_US, write_jsonl
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.options import PENALTIES, TOP_P, names_of
from vllm_probe.formats.request import RequestRow, hash_id, without_prefix
from vllm_probe.formats.scheduler import Engine, SchedulerStep

ID_KEY = bytes(range(16))
# The monotonic clock at START_US.
BOOT_US = 8_640_000_400_000
BLOCK_TOKENS = 16

# The planted cases, as arguments of `simulate`. Times are in seconds from the start.
LONG_PROMPTS = {"long_every": 15}
FEW_BLOCKS = {"kv_tokens": 256}
FEW_SEQS = {"max_num_seqs": 2}
BUSY_HOST = {"cpu_wait_share": 0.5}
STOPPED_WORKER = {"pause": ("suspended", 2.0, 24.0)}
HUGE_PROMPTS = {"tokenising": (10, 1.5)}
GAP = {"pause": ("gap", 2.0, 3.0)}
# By their causes.
FEATURES = {
    "prefix_cache": {"prompt_tokens": (2000, 2200), "output_tokens": (4, 8), "per_second": 4}
    | {"missed": ("shifted_tokens", 0.95)},
    "sampling": {"options": (TOP_P | PENALTIES, 2, 8)},
    "speculation": {"drafts": 8, "acceptance": 0.03, "token_ms": 0.3, "per_second": 4},
    "lora": {"max_num_seqs": 2, "blocked_by": "lora"},
    "grammar": {"max_num_seqs": 2, "blocked_by": "grammar"},
    "kv_transfer": {"with_prefill": ("kv.transfer", 40)},
    "encoder": {"with_prefill": ("model.encoder", 40)},
    "data_parallel": {"peer": (12, 2000)},
}


@dataclass
class Request:
    id: str
    arrival_us: int
    prompt_tokens: int
    output_tokens: int
    # When the API server sent it to the engine.
    sent_us: int = 0
    computed: int = 0
    produced: int = 0
    decoding: bool = False
    # When each streamed chunk was sent. All moments count from the start.
    chunks_us: list[int] = field(default_factory=list)
    queued_us: int | None = None
    scheduled_us: int | None = None
    first_step: int | None = None
    first_token_step: int | None = None
    options: int = 0
    group: str | None = None
    preemptions: int = 0
    preempted_since_us: int | None = None
    preempted_us: list[tuple[int, int]] = field(default_factory=list)

    @property
    def total_ms(self):
        return (self.chunks_us[-1] - self.arrival_us) / 1000


@dataclass
class Served:
    folder: Path
    requests: list[Request]
    steps: int
    engines: list

    @property
    def preemptions(self):
        return sum(request.preemptions for request in self.requests)

    def inter_token_ms(self, quantile):
        chunks = [request.chunks_us for request in self.requests]
        gaps = [b - a for own in chunks for a, b in pairwise(own)]
        return _quantile(gaps, quantile) / 1000

    def first_token_ms(self, quantile):
        waits = [r.chunks_us[0] - r.arrival_us for r in self.requests if r.chunks_us]
        return _quantile(waits, quantile) / 1000


def _quantile(values, quantile):
    """As numpy's, which `vllm bench serve` uses."""
    values, place = sorted(values), quantile * (len(values) - 1)
    low = int(place)
    return values[low] + (place - low) * (values[min(low + 1, len(values) - 1)] - values[low])


def simulate(directory, *, run=RUN, seed=0, dp=1, old=False, flags=None, settings=None, **knobs):
    """Write a launch folder. `knobs` are `Simulation`'s fields.

    With `old` it is a folder of release e09092b, which has only the records.
    """
    folder, requests, steps, engines = directory / run, [], 0, []
    for dp_rank in range(dp):
        engine = Simulation(run, dp_rank, random.Random(seed + dp_rank), **knobs)
        engine.serve()
        engine.save(folder, old)
        requests += engine.all_requests
        steps += len(engine.rows)
        engines.append(engine)
    in_force = {
        "max_num_seqs": engine.max_num_seqs,
        "max_num_batched_tokens": engine.max_num_batched_tokens,
        "long_prefill_token_threshold": engine.long_prefill_token_threshold,
        "enable_chunked_prefill": True,
        "gpu_memory_utilization": 0.92,
        "max_model_len": 8192,
        "tensor_parallel_size": engine.ranks,
        "data_parallel_size": dp,
    }
    launch = {"run": run, "created_at": "2026-01-02T03:04:05Z", "host": "node-a", "argv": []}
    launch |= {"versions": {"vllm": "0.35.0"}, "flags": in_force | (flags or {})}
    launch["settings"] = settings or {}
    write_jsonl(folder / "launch.json", [launch])
    return Served(folder, requests, steps, engines)


@dataclass
class Simulation:
    run: str
    dp_rank: int
    rng: random.Random
    requests: int = 60
    per_second: float = 12
    prompt_tokens: tuple[int, int] = (16, 48)
    output_tokens: tuple[int, int] = (30, 70)
    # Every so-manyth request has a long prompt.
    long_every: int = 0
    long_tokens: int = 6000
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    long_prefill_token_threshold: int = 0
    kv_tokens: int = 200_000
    step_ms: float = 8
    token_ms: float = 0.05
    noise: float = 0.02
    cold_ms: float = 0
    # The share of a step in which the worker waits for a CPU, between these two moments.
    cpu_wait_share: float = 0
    busy_s: tuple[float, float] = (0, 1e9)
    # True, or "only in cpu.stat" for a kernel that does not count it as a wait too.
    throttled: bool | str = False
    # (kind, moment, seconds), where kind is `suspended`, `gap` or `forward`. It hits a decode step.
    pause: tuple[str, float, float] | None = None
    # (every, seconds): so many requests apart, one holds up the tokenizer, and those behind it.
    tokenising: tuple[int, float] | None = None
    # (moment, seconds) for which the API server hands on no token.
    held_loop: tuple[float, float] | None = None
    # (moment, seconds, factor) for which forwards are slower, for no reason that shows.
    slowdown: tuple[float, float, float] = (0, 0, 1)
    drafts: int = 0
    # The chance of each draft after the accepted ones. Without it, any number is as likely.
    acceptance: float | None = None
    # (a key of a row's `counts`, the share of each prompt that it has).
    missed: tuple[str, float] | None = None
    # (bits, every, ms): every so-manyth request has options, which add so much to its steps.
    options: tuple[int, int, float] | None = None
    # What the queue is said to wait for, in place of its limit.
    blocked_by: str | None = None
    # (region, ms) that each step with a prefill has as well.
    with_prefill: tuple[str, float] | None = None
    # (every, tokens): in every so-manyth step, a data-parallel peer has so large a batch.
    peer: tuple[int, int] | None = None
    # Async scheduling with the worker in the engine's process: this share of each forward holds the
    # host, before the previous step's tokens are handed on.
    overlap: float = 0
    # It is given each request's number and the request, which it may change, and names its group.
    tenant: Callable[[int, Request], str | None] | None = None
    ranks: int = 1
    clock: str = "cuda"
    # The number of the first step, as in a folder whose older files were pruned.
    first_step: int = 0

    def __post_init__(self):
        self.rows, self.records, self.samples, self.all_requests = [], [], [], []
        self.running, self.waiting = [], deque()
        self.now_us = self.sample_start_us = self.waited_us = self.suspended_us = 0
        self.handed_on_us = self.forward_end_us = 0
        self.unsent = None
        arrival_s = sent_s = 0
        self.deliveries = []
        for number in range(self.requests):
            arrival_s += self.rng.expovariate(self.per_second)
            prompt = self.rng.randint(*self.prompt_tokens)
            if self.long_every and number % self.long_every == self.long_every // 2:
                prompt = self.long_tokens
            name = f"chatcmpl-request-{self.dp_rank}-{number}"
            output = self.rng.randint(*self.output_tokens)
            every, seconds = self.tokenising or (1, 0)
            sent_s = max(sent_s, arrival_s) + seconds * (number % every == every // 2)
            times_us = round(1e6 * arrival_s), round(1e6 * sent_s)
            self.all_requests.append(Request(name, times_us[0], prompt, output, times_us[1]))
            if self.tenant:
                self.all_requests[-1].group = self.tenant(number, self.all_requests[-1])
            if self.options and number % self.options[1] == 0:
                self.all_requests[-1].options = self.options[0]

    def serve(self):
        arriving = deque(self.all_requests)
        while arriving or self.running or self.waiting:
            if not self.running and not self.waiting:
                self._hand_on(self.now_us)
                self.now_us = self.handed_on_us = max(self.now_us, arriving[0].sent_us)
            while arriving and arriving[0].sent_us <= self.now_us:
                arriving[0].queued_us = self.now_us
                self.waiting.append(arriving.popleft())
            self._step()
        self._hand_on(self.now_us)
        self._sample()

    def _free_tokens(self, batch):
        held = sum(request.computed for request in self.running)
        return self.kv_tokens - held - sum(tokens for _, tokens in batch)

    def _wanted(self, request, budget):
        if request.decoding:
            return min(1 + self.drafts, budget)
        rest = request.prompt_tokens + request.produced - request.computed
        return min(rest, budget, self.long_prefill_token_threshold or rest)

    def _schedule(self):
        batch, budget, preemptions, limit = [], self.max_num_batched_tokens, 0, None
        for request in list(self.running):
            tokens = self._wanted(request, budget)
            while request in self.running and tokens > self._free_tokens(batch):
                victim = self.running.pop()
                victim.computed, victim.decoding = 0, False
                victim.preemptions += 1
                if victim.preempted_since_us is None:
                    victim.preempted_since_us = self.now_us
                self.waiting.appendleft(victim)
                preemptions += 1
            if tokens and request in self.running:
                batch.append((request, tokens))
                budget -= tokens
        while self.waiting and not limit:
            request = self.waiting[0]
            if preemptions or request.prompt_tokens + request.produced > self._free_tokens(batch):
                limit = "kv_cache"
            elif len(self.running) == self.max_num_seqs:
                limit = "max_num_seqs"
            elif not budget:
                limit = "token_budget"
            else:
                self.running.append(self.waiting.popleft())
                batch.append((request, self._wanted(request, budget)))
                budget -= batch[-1][1]
        return batch, preemptions, limit

    def _step(self):
        number, began_us = self.first_step + len(self.rows), self.now_us
        batch, preemptions, limit = self._schedule()
        decode = sum(tokens for request, tokens in batch if request.decoding)
        prefill = sum(tokens for _, tokens in batch) - decode
        new = [request for request, _ in batch if request.scheduled_us is None]
        for request in new:
            request.scheduled_us, request.first_step = began_us, number
        row = SchedulerStep(
            self.run, self.dp_rank, number, START_US + began_us, BOOT_US + began_us,
            elapsed_us=0, interval_us=0, schedule_us=60, update_us=40,
            running=len(self.running), waiting=len(self.waiting),
            kv_usage=round(1 - self._free_tokens(batch) / self.kv_tokens, 4),
            requests=len(batch), prefill_tokens=prefill, decode_tokens=decode,
            streams=0, token_gap_us=0, limit=limit, preemptions=preemptions,
            prompt_tokens=sum(request.prompt_tokens for request in new),
        )  # fmt: skip
        chunks = [(n, request.computed) for request, n in batch if not request.decoding]
        row.decode_context = sum(request.computed for request, _ in batch if request.decoding)
        if chunks:
            row.prefill_attention = sum(n * before + n * n // 2 for n, before in chunks)
        self.rows.append(row)

        ms = (self.step_ms + self.token_ms * (prefill + decode)) * self.rng.lognormvariate(
            0, self.noise
        )
        facts, regions = self._use_features(row, batch, new)
        ms += sum(regions.values()) + facts.get("sampling_us", 0) / 1000
        ms += self.token_ms * facts.get("peer_tokens", 0)
        if 0 <= began_us / 1e6 - self.slowdown[0] < self.slowdown[1]:
            ms *= self.slowdown[2]
        forward_us, before_us = round(1000 * (ms + self.cold_ms * (len(self.rows) == 1))), 100
        if self.busy_s[0] <= began_us / 1e6 < self.busy_s[1]:
            wait_us = round(forward_us * self.cpu_wait_share / (1 - self.cpu_wait_share))
            forward_us += wait_us
            self.waited_us += wait_us
        if self.pause and began_us >= 1e6 * self.pause[1] and not prefill:
            kind, pause_us, self.pause = self.pause[0], round(1e6 * self.pause[2]), None
            before_us += pause_us * (kind == "gap")
            forward_us += pause_us * (kind != "gap")
            self.suspended_us += pause_us * (kind == "suspended")
        self._record(row, batch, began_us + before_us, forward_us)
        for record in self.records[-self.ranks :]:
            record["metadata"] |= facts
            record["regions"] |= {n: {"count": 1, "total_ms": ms} for n, ms in regions.items()}
        self._hand_on(began_us + before_us + round(self.overlap * forward_us))
        self.now_us = began_us + before_us + forward_us
        self.unsent = row, self._advance(row, batch)
        if not self.overlap:
            self._hand_on(self.now_us)
        if self.now_us - self.sample_start_us >= 1e6:
            self._sample()

    def _use_features(self, row, batch, new):
        """Returns what they add to the step's metadata, and their regions' times."""
        counts, facts = Counter(name for each in new for name in names_of(each.options)), {}
        if self.missed:
            counts[self.missed[0]] = round(self.missed[1] * row.prompt_tokens)
        row.began, row.counts = len(new), dict(+counts) or None
        row.options = max(request.options for request, _ in batch)
        if row.options:
            facts["sampling_us"] = round(1000 * self.options[2])
        if self.blocked_by and row.waiting:
            row.limit, row.blocked = "other", {self.blocked_by: row.waiting}
            row.adapters = 6 * (self.blocked_by == "lora")
        if self.peer and row.step % self.peer[0] == self.peer[0] - 1:
            facts["peer_tokens"] = self.peer[1]
        return facts, dict([self.with_prefill] if self.with_prefill and row.prefill_tokens else [])

    def _accepted(self, drafts):
        if self.acceptance is None:
            return self.rng.randint(0, drafts)
        return next((n for n in range(drafts) if self.rng.random() >= self.acceptance), drafts)

    def _advance(self, row, batch):
        """The requests that got a token, each with whether a preemption came before it."""
        got, drafted, taken = [], Counter(), Counter()
        for request, tokens in batch:
            accepted = self._accepted(tokens - 1) if request.decoding else 0
            accepted = min(accepted, request.output_tokens - request.produced - 1)
            row.drafts += (tokens - 1) * request.decoding
            row.accepted_drafts += accepted
            drafted.update(range((tokens - 1) * request.decoding))
            taken.update(range(accepted))
            request.computed += 1 + accepted if request.decoding else tokens
            if request.computed >= request.prompt_tokens + request.produced:
                request.produced += 1 + accepted
                request.decoding = True
                got.append((request, request.preempted_since_us))
                request.preempted_since_us = None
                if request.produced == request.output_tokens:
                    self.running.remove(request)
        row.drafted_by_position, row.accepted_by_position = (
            tuple(drafted.values()),
            tuple(taken.values()),
        )
        return got

    def _hand_on(self, at_us):
        if not self.unsent:
            return
        (row, got), self.unsent = self.unsent, None
        row.elapsed_us = BOOT_US + at_us - row.monotonic_us
        row.interval_us, self.handed_on_us = at_us - self.handed_on_us, at_us
        for request, preempted_us in got:
            last_us = request.chunks_us[-1] if request.chunks_us else None
            if preempted_us is not None:
                request.preempted_us.append((last_us or preempted_us, at_us))
            if last_us is None:
                request.first_token_step = row.step
                row.first_tokens_us += (at_us - request.arrival_us,)
            elif preempted_us is not None:
                row.resumed_gaps_us += (at_us - last_us,)
            else:
                row.streams, row.token_gap_us = row.streams + 1, at_us - last_us
            request.chunks_us.append(at_us)
        if self.held_loop and 0 <= at_us / 1e6 - self.held_loop[0] < self.held_loop[1]:
            previous_us = self.deliveries[-1].late_us if self.deliveries else 0
            times_us = START_US + at_us, BOOT_US + at_us, round(1e6 * sum(self.held_loop)) - at_us
            self.deliveries.append(
                Delivery(self.run, self.dp_rank, *times_us, previous_us, len(got))
            )

    def _record(self, row, batch, start_us, forward_us):
        prefill, decode, ms = row.prefill_tokens, row.decode_tokens, forward_us / 1000
        gap_us, self.forward_end_us = start_us - self.forward_end_us, start_us + forward_us
        detail = row.step < 16 or row.step % 128 == 0
        # Each region's total and self time, as shares of the forward.
        shares = {"step.execute": (0.95, 0.05), "step.sample": (0.05, 0.05)}
        shares["model.forward"] = (0.9, 0.1 if detail else 0.9)
        if detail:
            shares |= {"layer.mlp": (0.5, 0.5), "layer.full_attn": (0.3, 0.3)}
        host_share = 1 if self.clock == "host" else 0.1
        regions = {
            name: {
                "count": 1,
                "total_ms": round(total * ms, 4),
                "self_ms": round(own * ms, 4),
                "host_ms": round(host_share * total * ms, 4),
            }
            for name, (total, own) in shares.items()
        }
        for rank in range(self.ranks):
            metadata = {
                "run": self.run,
                "host": "node-a",
                "pid": self._pid(rank),
                "pp_rank": 0,
                "dp_rank": self.dp_rank,
                "step": row.step,
                "engine_step": row.step,
                "time_unix_us": START_US + start_us,
                "monotonic_us": BOOT_US + start_us,
                "phase": "mixed" if prefill and decode else "prefill" if prefill else "decode",
                "requests": row.requests,
                "prefill_tokens": prefill,
                "decode_tokens": decode,
                "context_len": max(request.computed for request, _ in batch),
                "decode_context": row.decode_context,
                "clock": self.clock,
                "detail": detail,
                "gc_us": 0,
            }
            if prefill:
                metadata["prefill_attention"] = row.prefill_attention
            if self.clock == "cuda":
                metadata |= {"graph": "piecewise" if prefill else "full", "device_gap_us": gap_us}
            self.records.append(
                {
                    "schema": "bi100-profile-event-v1",
                    "version": 1,
                    "tp_rank": rank,
                    "forward_index": row.step,
                    "metadata": metadata,
                    "regions": regions,
                    "event_count": len(regions),
                    "model_forward_event_count": 1,
                    "counters": [],
                    "host_model_start_to_flush_ms": round(0.95 * ms, 4),
                    "host_gap_since_previous_flush_ms": round(gap_us / 1000 + 0.05 * ms, 4),
                }
            )

    def _pid(self, rank):
        return 90 + self.ranks * self.dp_rank + rank

    def _sample(self):
        start_us, period_us = self.sample_start_us, self.now_us - self.sample_start_us
        for rank in range(self.ranks * (period_us > 0)):
            suspended_us = self.suspended_us * (rank == self.ranks - 1)
            self.samples.append(
                HostSample(
                    self.run, "node-a", self._pid(rank), "worker", self.dp_rank,
                    START_US + start_us, BOOT_US + start_us, period_us, tp_rank=rank, pp_rank=0,
                    cpu_us=period_us - self.waited_us - suspended_us, suspended_us=suspended_us,
                    cpu_wait_us=self.waited_us * (self.throttled != "only in cpu.stat"),
                    throttled_us=self.waited_us * bool(self.throttled),
                )
            )  # fmt: skip
        self.sample_start_us, self.waited_us, self.suspended_us = self.now_us, 0, 0

    def request_row(self, request):
        start_us = request.arrival_us
        return RequestRow(
            self.run, self.dp_rank, hash_id(without_prefix(request.id), ID_KEY),
            START_US + start_us, BOOT_US + start_us,
            queued_us=request.queued_us - start_us, end_us=request.chunks_us[-1] - start_us,
            prompt_tokens=request.prompt_tokens, output_tokens=request.produced, finish="length",
            scheduled_us=request.scheduled_us - start_us, sent_us=request.sent_us - start_us,
            first_token_us=request.chunks_us[0] - start_us,
            first_step=request.first_step, first_token_step=request.first_token_step,
            preemptions=request.preemptions, blocked_by=self.blocked_by,
            route="/v1/chat/completions", group=request.group,
            preempted_us=tuple((a - start_us, b - start_us) for a, b in request.preempted_us),
        )  # fmt: skip

    def facts(self):
        return Engine(
            run=self.run, host="node-a", pid=self._pid(0), dp_rank=self.dp_rank,
            id_key=ID_KEY.hex(), max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens, kv_tokens=self.kv_tokens,
            kv_blocks=self.kv_tokens // BLOCK_TOKENS, kv_block_tokens=BLOCK_TOKENS,
            sees=tuple(FEATURES),
        )  # fmt: skip

    def save(self, folder, old):
        folder.mkdir(parents=True, exist_ok=True)
        pid, series = self._pid(0), defaultdict(list)
        for record in self.records:
            if old:
                for key in ("engine_step", "monotonic_us", "decode_context", "prefill_attention"):
                    record["metadata"].pop(key, None)
            series["records", record["metadata"]["pid"]].append(record)
        if not old:
            ended = sorted(self.all_requests, key=lambda request: request.chunks_us[-1])
            series["scheduler", pid] = self.rows
            series["requests", pid] = map(self.request_row, ended)
            if self.deliveries:
                series["deliveries", pid] = self.deliveries
            for sample in self.samples:
                series["host", sample.pid].append(sample)
            (folder / f"engine-node-a-{pid}.json").write_text(self.facts().model_dump_json())
        for (name, writer), rows in series.items():
            lines = msgspec.json.Encoder().encode_lines(list(rows))
            (folder / f"{name}-node-a-{writer}.jsonl").write_bytes(lines)
