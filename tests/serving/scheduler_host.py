"""Runs vLLM's own scheduler under the probe, on a simulated clock, with no model behind it.

For each case it prints what the scheduler's outputs show, read request by request, and what the
probe saved. A server cannot be steered into these states, nor timed to the microsecond.
"""

import copy
import itertools
import json
import pickle
import random
import sys
import tempfile
from collections import defaultdict, deque
from pathlib import Path
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.rig import ProbedWorker, read_series
from vllm_probe.adapters import batch
from vllm_probe.adapters import requests as requests_adapter
from vllm_probe.adapters import scheduler as scheduler_adapter
from vllm_probe.formats import layout
from vllm_probe.formats.request import hash_id
from vllm_probe.timing.clocks import HostClock

BLOCK = 16
NEWEST = hasattr(caches, "KVCacheGroup")
DEFAULTS = {
    "blocks": 2000, "seqs": 64, "budget": 2048, "asynchronous": False, "stages": 1, "drafts": 0,
    "aborts": 0, "shared": 0, "broken": False, "active": None, "windows": 0, "blocked": False,
    "upset": None, "unused_slots": False, "count": 30, "threshold": 0, "prefixes": 1, "chats": 0,
}  # fmt: skip
CASES = {
    "plain": {},
    "async": {"asynchronous": True},
    "chunked": {"budget": 64},
    "chunked async": {"budget": 64, "asynchronous": True},
    "few seqs": {"seqs": 2},
    "few blocks": {"blocks": 20},
    "few blocks async": {"blocks": 20, "asynchronous": True},
    "few blocks chunked": {"blocks": 20, "budget": 64},
    "pipeline": {"stages": 2},
    "pipeline async": {"stages": 2, "asynchronous": True},
    "drafts": {"drafts": 3},
    "drafts few blocks": {"drafts": 3, "blocks": 20},
    "aborts": {"aborts": 0.05, "seqs": 4},
    "aborts async few blocks": {"aborts": 0.05, "blocks": 20, "asynchronous": True},
    "shared prefix": {"shared": 32},
    "broken": {"broken": True},
    "few active": {"active": 2},
    # Every prompt fits, but would not if each group kept all its tokens.
    "hybrid": {"windows": 5, "blocks": 1000, "budget": 64, "seqs": 8, "shared": 290},
    "blocked head": {"blocks": 20, "blocked": True},
    "drafts async": {"drafts": 3, "asynchronous": True, "aborts": 0.05, "unused_slots": True},
    "jam": {"upset": "hold_cache", "blocks": 200},
    "jam async": {"upset": "hold_cache", "blocks": 200, "asynchronous": True},
    "pause": {"upset": "pause"},
    "pause async": {"upset": "pause", "asynchronous": True},
    "sleep": {"upset": "sleep"},
    "sleep async": {"upset": "sleep", "asynchronous": True},
    "reset": {"upset": "reset"},
}
# For the replay: longer, and with what else it models.
_SHARING = {"shared": 96, "prefixes": 6, "chats": 0.3}
_REPLAYED = {
    "plain": {},
    "chunked": {"budget": 64},
    "threshold": {"budget": 128, "threshold": 48},
    "few seqs": {"seqs": 4},
    "prefixes": _SHARING,
    "evicted prefixes": _SHARING | {"seqs": 2, "blocks": 70},
    "few blocks": {"blocks": 40},
    "few blocks chunked": {"blocks": 40, "budget": 64, "threshold": 48},
    "few blocks and prefixes": _SHARING | {"blocks": 60},
}
CASES |= {
    f"replay {name}{' async' * asynchronous}": own | {"count": 200, "asynchronous": asynchronous}
    for name, own in _REPLAYED.items()
    for asynchronous in (False, True)
}
UPSET_US = 2_000_000


def attention_group(name, window=None):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if not NEWEST:
        kind = caches.SlidingWindowSpec if window else caches.FullAttentionSpec
        return caches.KVCacheGroupSpec([name], kind(**shape, sliding_window=window))
    kind = SlidingWindowManager if window else FullAttentionManager
    params = kind.Params(sliding_window=window) if window else kind.Params()
    layers = {name: caches.AttentionSpec(**shape)}
    return caches.KVCacheGroup(layers, caches.ManagerConfig(kind, params), BLOCK)


class Engine:
    """The loop of vLLM's EngineCore. A step takes 5 ms, and 0.1 ms for each token in it.

    After a step with no tokens it sleeps for 1 ms, if that was the only one under way.
    """

    def __init__(self, config, **options):
        vars(self).update(DEFAULTS | options)
        self.random, self.now_us = random.Random(7), 10**9
        config.scheduler_config.max_num_seqs = self.seqs
        config.scheduler_config.max_num_batched_tokens = self.budget
        config.scheduler_config.max_num_scheduled_tokens = self.budget
        config.scheduler_config.long_prefill_token_threshold = self.threshold
        config.scheduler_config.async_scheduling = self.asynchronous
        config.parallel_config.pipeline_parallel_size = self.stages
        config.cache_config.num_gpu_blocks = self.blocks
        config.scheduler_config.max_num_active_seqs = self.active
        sliding = [attention_group(f"sliding{number}", 32) for number in range(self.windows)]
        cache = caches.KVCacheConfig(self.blocks, [], [attention_group("full"), *sliding])
        kv_cache_utils.update_kv_cache_capacity(config, cache)
        kind = AsyncScheduler if self.asynchronous else Scheduler
        statistics = {"collect_stats" if NEWEST else "log_stats": True}
        self.scheduler = kind(config, cache, StructuredOutputManager(config), BLOCK, **statistics)
        self.scheduler.num_spec_tokens = self.drafts
        self.requests, self.arrivals_us, self.chunks_us = {}, {}, defaultdict(list)
        self.counts = defaultdict(int, kv_tokens=config.cache_config.kv_cache_size_tokens)
        self.batches, self.prefill_ends, self.under_way, self.seen = [], {}, deque(), {}
        due_us = (self.random.randrange(20_000 * self.count) for _ in range(self.count))
        self.due_us = deque(sorted(self.now_us + us for us in due_us))
        allocate = self.scheduler.kv_cache_manager.allocate_slots

        def count_refusals(*args, **kwargs):
            blocks = allocate(*args, **kwargs)
            self.counts["refusals"] += blocks is None
            return blocks

        self.scheduler.kv_cache_manager.allocate_slots = count_refusals

    def serve(self, look):
        """`look` gives what the probe shows at that moment."""
        self.look, scheduler = look, self.scheduler
        if self.blocked:
            self.add(self.now_us, RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR)
        while self.due_us or self.under_way or scheduler.has_requests():
            if self.upset and len(self.due_us) < 15 and scheduler.running:
                upset, self.upset = self.upset, None
                getattr(self, upset)()
            if self.blocked and not self.due_us and len(scheduler.requests) == 1:
                scheduler.finish_requests(list(scheduler.requests), RequestStatus.FINISHED_ABORTED)
            if self.due_us and not (self.under_way or scheduler.has_requests()):
                self.now_us = max(self.now_us, self.due_us[0])
            self.step()

    def step(self):
        while self.due_us and self.due_us[0] <= self.now_us:
            self.add(self.due_us.popleft())
        if self.scheduler.has_requests():
            output = self.scheduler.schedule()
            self.under_way.append((output, self.sample(output)))
            depth = self.stages + self.asynchronous
            if len(self.under_way) < depth and output.total_num_scheduled_tokens:
                return
        if self.under_way:
            self.finish(*self.under_way.popleft())

    def hold_cache(self):
        """As a prefill node does, until another has fetched the blocks."""
        pool = self.scheduler.kv_cache_manager.block_pool
        self.due_us.clear()
        while self.under_way or self.scheduler.has_requests():
            self.step()
        held = pool.get_new_blocks(pool.get_num_free_blocks())
        self.due_us.extend([self.now_us] * 5)
        began_us = self.now_us
        while self.now_us < began_us + UPSET_US:
            self.step()
        self.seen = self.look() | {
            "from_us": began_us,
            "counts": self.scheduler.get_request_counts(),
        }
        pool.free_blocks(held)

    def pause(self, meanwhile=bool):
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while self.under_way or self.scheduler.has_requests():
            self.step()
        meanwhile()
        began_us = self.now_us
        while self.due_us:
            self.now_us = max(self.now_us, self.due_us[0])
            self.step()
        self.now_us = began_us + UPSET_US
        self.seen = self.look() | {
            "from_us": began_us,
            "counts": self.scheduler.get_request_counts(),
        }
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def sleep(self):
        self.pause(self.reset)

    def reset(self):
        self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def add(self, arrival_us, status=RequestStatus.WAITING):
        name = f"planted-{len(self.requests)}"
        own = [self.random.randrange(10, 9999) for _ in range(self.random.choice((5, 20, 150)))]
        sampling = SamplingParams(max_tokens=self.random.choice((1, 10, 60)), ignore_eos=True)
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        start = [3 + len(self.requests) * 7 % 11 % self.prefixes] * self.shared
        if self.chats and self.random.random() < self.chats:
            ended = [r for r in self.requests.values() if r.is_finished() and r.num_tokens < 290]
            start = list(self.random.choice(ended[-5:]).all_token_ids) if ended else start
        self.arrivals_us[name] = arrival_us
        self.requests[name] = request = Request(
            f"chatcmpl-{name}-0123abcd", start + own, sampling, None,
            # On a real clock, only the samples of one request arrive at the very same time.
            arrival_time=arrival_us / 1e6 + len(self.requests) * 1e-10, block_hasher=hasher,
        )  # fmt: skip
        request.status = status
        self.scheduler.add_request(request)

    def sample(self, output):
        ids, tokens, made = list(output.num_scheduled_tokens), [], []
        for request in map(self.scheduler.requests.get, ids):
            slots = len(output.scheduled_spec_decode_tokens.get(request.request_id, ()))
            made.append(self.random.randint(0, slots) if self.unused_slots else slots)
            accepted = self.random.randint(0, made[-1])
            tokens.append([] if request.is_prefill_chunk else [5] * (1 + accepted))
        if ids:
            self.note_batch(output)
        sampled = {"req_ids": ids, "sampled_token_ids": tokens}
        if NEWEST:
            counts = {"num_drafted_tokens_per_req": made, "num_verified_tokens_per_req": made}
            return ModelRunnerOutput(**sampled, **counts)
        if self.unused_slots:
            drafts = DraftTokenIds(ids, [[5] * count for count in made])
            self.scheduler.update_draft_token_ids_in_output(drafts, output)
        return ModelRunnerOutput(**sampled, req_id_to_index={key: ids.index(key) for key in ids})

    def note_batch(self, output):
        """Its true figures, and what a worker makes of it with and without the engine's word."""
        true = defaultdict(int, requests=len(output.num_scheduled_tokens))
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            context = request.num_computed_tokens - tokens
            end = self.prefill_ends.setdefault(
                (request_id, request.num_preemptions), request.num_tokens
            )
            length = min(tokens, max(0, end - context))
            true["prefill_tokens"] += length
            true["decode_tokens"] += tokens - length
            true["prefills"] += length > 0
            true["prefill_context" if length else "decode_context"] += context
            true["prefill_attention"] += length * (context + length / 2)
        alone = copy.copy(output)
        vars(alone).pop(batch.ENGINE_BATCH, None)
        told, alone = (batch.describe(pickle.loads(pickle.dumps(each))) for each in (output, alone))
        self.batches.append({"true": true, "told": told._asdict(), "alone": alone._asdict()})

    def finish(self, output, sampled):
        if output.total_num_scheduled_tokens:
            self.now_us += 5000 + 100 * output.total_num_scheduled_tokens
        elif not self.under_way and self.scheduler.has_unfinished_requests():
            self.now_us += 1000
        if self.scheduler.requests and self.random.random() < self.aborts:
            victim = self.random.choice(list(self.scheduler.requests))
            self.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        for outputs in self.scheduler.update_from_output(output, sampled).values():
            for each in outputs.outputs:
                if each.new_token_ids:
                    self.chunks_us[each.request_id].append(self.now_us)
            if drafting := outputs.scheduler_stats and outputs.scheduler_stats.spec_decoding_stats:
                self.counts["drafts"] += drafting.num_draft_tokens
                self.counts["accepted_drafts"] += drafting.num_accepted_tokens
        if self.drafts and not self.asynchronous:
            running = [request.request_id for request in self.scheduler.running]
            drafts = [[5] * self.drafts for _ in running]
            self.scheduler.update_draft_token_ids(DraftTokenIds(running, drafts))

    def truth(self, key):
        rows = {}
        for name, request in self.requests.items():
            chunks_us = [at - self.arrivals_us[name] for at in self.chunks_us[request.request_id]]
            rows[hash_id(name, key)] = {
                "prompt_tokens": request.num_prompt_tokens,
                "output_tokens": request.num_output_tokens,
                "preemptions": request.num_preemptions,
                "finish": str(request.get_finished_reason()),
                "first_token_us": chunks_us[0] if chunks_us else None,
                "last_token_us": chunks_us[-1] if chunks_us else None,
                "gaps_us": [late - early for early, late in itertools.pairwise(chunks_us)],
            }
        options = {"threshold": self.threshold, "asynchronous": self.asynchronous}
        return {"requests": rows, "batches": self.batches, **options, **self.counts}


def run(config, options):
    engine = Engine(config, **options)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProbedWorker(HostClock(), directory) as worker,
        patch.object(scheduler_adapter, "perf_counter_ns", lambda: engine.now_us * 1000),
        patch.object(requests_adapter, "perf_counter_ns", lambda: engine.now_us * 1000),
        patch.object(requests_adapter, "time", lambda: engine.now_us / 1e6),
    ):
        agent = worker.agent
        scheduler_adapter.watch_scheduler(engine.scheduler, agent, random_suffix=True)
        if engine.broken:
            del agent.engine.next_step

        def look():
            worker.save()
            return {
                "no_step_s": agent.peers.own.no_step_s,
                "waiting": worker.metric("requests", "waiting"),
                "kv_usage": worker.metric("kv_cache_usage_ratio"),
            }

        engine.serve(look)
        worker.save()
        counts = ("output_tokens_total", "preemptions_total")
        return {
            "truth": engine.truth(bytes.fromhex(agent.engine.engine.id_key)),
            "engine": agent.engine.engine.model_dump(),
            "rows": read_series(worker.folder, layout.SCHEDULER),
            "seen": engine.seen,
            "requests": read_series(worker.folder, layout.REQUESTS),
            "metrics": {name: worker.metric(name) for name in counts},
            "off": worker.features_off(),
            "no_step_s": agent.peers.own.no_step_s,
        }


def main(model, results):
    arguments = EngineArgs(model, skip_tokenizer_init=True, block_size=BLOCK, max_model_len=512)
    config = arguments.create_engine_config()
    kv_cache_utils.init_none_hash(sha256)
    found = {name: run(config, options) for name, options in CASES.items()}
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
