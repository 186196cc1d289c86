#!/usr/bin/env python3
"""What watching the scheduler adds to a step of steady decoding, with 1 and with 256 requests.

The scheduler does nothing, so all that is measured is the probe's own Python, on all its threads.
Then each request has options, an adapter, a second sample and drafts, with a KV connector.
The baseline is that of bench_thread.py: one plain forward, recorded the obvious way.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.bench_thread import Obvious, log_like_vllm, nothing, thread_us
from tests.rig import ProbedWorker, read_series
from vllm_probe.adapters.scheduler import watch_scheduler
from vllm_probe.formats import layout
from vllm_probe.timing.clocks import HostClock

STEPS = 1000
_OFF = "top_k presence_penalty frequency_penalty min_p logit_bias allowed_token_ids bad_words"
TOP_P = SimpleNamespace(
    top_p=0.9,
    repetition_penalty=1,
    logprobs=1,
    prompt_logprobs=None,
    **dict.fromkeys(_OFF.split(), 0),
)


class FreeScheduler:
    """It has what the probe reads of vLLM's, and gives the same batch in every step."""

    block_size = 16
    scheduler_config = SimpleNamespace(max_num_seqs=256, max_num_batched_tokens=8192)
    kv_cache_config = SimpleNamespace(kv_cache_groups=[None], num_blocks=10_000)
    parallel_config = SimpleNamespace(data_parallel_rank=0)
    cache_config = lora_config = None
    vllm_config = SimpleNamespace(model_config=SimpleNamespace(runner_type="generate"))
    kv_cache_manager = SimpleNamespace(usage=0.5)

    def __init__(self, requests, features=False):
        self._counts, self._features = (requests, 0), features
        self.connector, self.requests = features or None, range(requests)
        self._outputs = {0: SimpleNamespace(outputs=[None] * requests)}
        self._batch = SimpleNamespace(
            preempted_req_ids=set(),
            total_num_scheduled_tokens=requests,
            num_scheduled_tokens={f"request-{number}": 1 for number in range(requests)},
            scheduled_new_reqs=[],
            scheduled_cached_reqs=SimpleNamespace(
                resumed_req_ids=set(), num_computed_tokens=list(range(1000, 1000 + requests))
            ),
            scheduled_spec_decode_tokens={},
        )
        ids = list(self._batch.num_scheduled_tokens)
        self._sampled = SimpleNamespace(req_ids=ids, sampled_token_ids=[[5, 5]] * requests)
        if features:
            self._batch.scheduled_spec_decode_tokens = {name: [5] * 3 for name in ids}

    def schedule(self):
        return self._batch

    def get_grammar_bitmask(self, batch):
        return None

    def update_from_output(self, batch, sampled):
        return self._outputs

    def get_request_counts(self):
        return self._counts

    def add_request(self, request):
        self._batch.scheduled_new_reqs.append(
            SimpleNamespace(req_id=request.request_id, num_computed_tokens=0)
        )

    def _free_request(self, request):
        raise AssertionError("no request ends in steady decoding")

    def begin(self):
        """Add the requests, and run the step that computes their one-token prompts."""
        counts = {"num_prompt_tokens": 1, "num_tokens": 1, "num_computed_tokens": 1}
        others = dict.fromkeys(("cache_salt", "mm_features", "use_structured_output"))
        others |= {"block_hashes": [], "prompt_token_ids": [1], "num_output_tokens": 0}
        others["lora_request"] = self._features and SimpleNamespace(lora_int_id=1, lora_name="a")
        others["sampling_params"] = TOP_P if self._features else None
        now_s = time.time()
        for number, name in enumerate(self._batch.num_scheduled_tokens):
            arrival_s = now_s - number // (1 + self._features) / 1000
            self.add_request(
                SimpleNamespace(request_id=name, arrival_time=arrival_s, **counts, **others)
            )
        self.step()
        self._batch.scheduled_new_reqs.clear()

    def step(self):
        batch = self.schedule()
        self.get_grammar_bitmask(batch)
        self.update_from_output(batch, self._sampled)


def measure(requests, features, rounds):
    watched, bare = (FreeScheduler(requests, features) for _ in range(2))
    rows, obvious = [], Obvious()
    with tempfile.TemporaryDirectory() as directory, ProbedWorker(HostClock(), directory) as worker:
        agent = worker.agent
        watch_scheduler(watched, agent, random_suffix=True)
        watched.begin()
        for _ in range(rounds):
            others_s = time.process_time() - time.thread_time()
            engine_us = thread_us(watched.step, STEPS) - thread_us(bare.step, STEPS)
            agent.thread.call(agent.features.state, agent.export_now)
            agent.folder.call(agent.features.files, bool, 60)
            baseline_us = thread_us(partial(obvious.step, nothing), STEPS)
            behind_us = (time.process_time() - time.thread_time() - others_s) / STEPS * 1e6
            rows.append((baseline_us, engine_us, behind_us))
        if (saved := len(read_series(worker.folder, layout.SCHEDULER)) - 1) != rounds * STEPS:
            raise SystemExit(f"{saved} of {rounds * STEPS} steps were saved")
    baseline_us, engine_us, behind_us = map(mean, zip(*rows, strict=True))
    print(
        f"{requests} running{', with features' * features}: "
        f"baseline {baseline_us:.1f} us; engine's thread {engine_us:.1f} us, "
        f"ratio {engine_us / baseline_us:.3f}; all threads {engine_us + behind_us:.1f} us, ratio "
        f"{(engine_us + behind_us) / baseline_us:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    log_like_vllm()
    for features, requests in product((False, True), (1, 256)):
        measure(requests, features, rounds)


if __name__ == "__main__":
    main()
