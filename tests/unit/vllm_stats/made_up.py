"""A made-up server's state every 10 s, written as vLLM's log and as its /metrics."""

import json
import math
from collections import Counter
from datetime import datetime, timezone
from typing import NamedTuple

from tests.unit.analysis.workload import command

BEGAN_S = datetime(2026, 3, 4, 5, 0, tzinfo=timezone.utc).timestamp()
READY_S = BEGAN_S + 80
_EDGES = (0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, math.inf)
OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
    "prefix_cache_": "gpu_prefix_cache_",
}


class Moment(NamedTuple):
    running: int = 10
    waiting: int = 0
    kv_usage: float = 0.2
    # In these 10 s.
    requests: int = 40
    prompt_tokens: int = 300
    hits: float = 0
    between_s: float = 0.02
    preemptions: int = 0
    # The share of drafts accepted at each position.
    accepted: tuple = ()

    @property
    def output_tokens(self):
        return round(10 * self.running / self.between_s)


SHARED = Moment(running=2, prompt_tokens=4000, hits=0.95)
CASES = {
    "healthy": ([Moment(running=5 + n % 7) for n in range(12)], None, None),
    "one blip": ([*[Moment()] * 2, Moment(waiting=1), *[Moment(running=12)] * 2], None, None),
    "full cache": (
        [Moment(30 + n % 5, 20, 0.99 - n % 3 / 10, preemptions=n % 2) for n in range(12)],
        "preemption",
        "kv_cache",
    ),
    "few sequences": (
        [Moment(16 - (n % 4 == 1), 20 + n % 3) for n in range(12)],
        "queueing",
        "max_num_seqs",
    ),
    "few sequences, and a queue that grows": (
        [Moment(16, 10 * n) for n in range(12)],
        "queueing",
        "max_num_seqs",
    ),
    "long prompts": (
        [Moment(4 + n % 3, 12 + n % 2, 0.05, prompt_tokens=8000, between_s=0.5) for n in range(12)],
        "queueing",
        "other",
    ),
    "overload": (
        [Moment(16, 10 * n, prompt_tokens=2000, between_s=0.05) for n in range(12)],
        "overloaded",
        "max_num_seqs",
    ),
    "fall in hits": ([SHARED] * 6 + [SHARED._replace(hits=0)] * 6, "prefix_cache", None),
    "fewer hits of other prompts": (
        [Moment(hits=0.5)] * 6 + [Moment(prompt_tokens=6000)] * 6,
        None,
        None,
    ),
    "useless drafts": ([Moment(accepted=(0.1, 0.01, 0, 0))] * 6, "speculation", None),
    "drafts that pay": ([Moment(accepted=(0.8, 0.6, 0.4))] * 6, None, None),
}


def line(time_s, text, level="INFO"):
    when = datetime.fromtimestamp(time_s, timezone.utc).strftime("%m-%d %H:%M:%S")
    return f"(APIServer pid=7) {level} {when} [file.py:1] {text}"


def start_lines(began_s=BEGAN_S, **flags):
    texts = {
        0: "vLLM API server version 0.20.0",
        1: f"non-default args: { ({'model': 'acme/llm', 'api_key': ['hunter2']} | flags)!r}",
        30: "Model loading took 9.5 GiB memory and 12.0 seconds",
        60: "torch.compile took 25.00 s in total",
        70: "Graph capturing finished in 6 secs, took 0.5 GiB",
        72: "init engine (profile, create kv cache, warmup model) took 41.00 seconds",
        80: "Starting vLLM server on http://0.0.0.0:8000",
    }
    return [line(began_s + at_s, text) for at_s, text in texts.items()]


def load_lines(moments, ready_s=READY_S, engine=0):
    lines, prompts, hits = [], 0, 0
    for number, now in enumerate(moments, 1):
        time_s, own = ready_s + 10 * number, now.requests * now.prompt_tokens
        prompts, hits = prompts + own, hits + own * now.hits
        fields = (
            f"Engine {engine:03}: Avg prompt throughput: {own * (1 - now.hits) / 10:.1f} tokens/s, "
            f"Avg generation throughput: {now.output_tokens / 10:.1f} tokens/s, "
            f"Running: {now.running} reqs, Waiting: {now.waiting} reqs, "
            f"GPU KV cache usage: {now.kv_usage:.1%}, "
            f"Prefix cache hit rate: {hits / max(1, prompts):.1%}"
        )
        lines.append(line(time_s, fields))
        if now.accepted:
            drafts = now.output_tokens / (1 + sum(now.accepted))
            drafting = (
                f"SpecDecoding metrics: Accepted: {drafts * sum(now.accepted):.0f} tokens, "
                f"Drafted: {drafts * len(now.accepted):.0f} tokens, Per-position acceptance rate: "
                + ", ".join(f"{share:.3f}" for share in now.accepted)
            )
            lines.append(line(time_s, drafting))
    return lines


def write_log(path, moments, **flags):
    path.write_text("\n".join([*start_lines(**flags), *load_lines(moments), ""]))
    return path


def samples(moments):
    """For each moment, its series with their own labels, and their values."""
    counts = Counter()

    def observe(histogram, seconds, count):
        counts[f"{histogram}_sum", ""] += seconds * count
        counts[f"{histogram}_count", ""] += count
        for edge in _EDGES:
            le = "+Inf" if edge == math.inf else edge
            counts[f"{histogram}_bucket", f'le="{le}",'] += count * (seconds <= edge)

    for now in moments:
        prompts = now.requests * now.prompt_tokens
        prefill_s = 0.01 + now.prompt_tokens * (1 - now.hits) / 20_000
        gained = {
            "num_preemptions_total": now.preemptions,
            "prompt_tokens_total": prompts,
            "generation_tokens_total": now.output_tokens,
            "prefix_cache_queries_total": prompts,
            "prefix_cache_hits_total": prompts * now.hits,
            "request_queue_time_seconds_sum": 10 * now.waiting,
            "request_prefill_time_seconds_sum": now.requests * prefill_s,
            "request_inference_time_seconds_sum": 10 * now.running,
            "e2e_request_latency_seconds_sum": 10 * (now.running + now.waiting),
            "e2e_request_latency_seconds_count": now.requests,
        }
        if now.accepted:
            drafts = now.output_tokens / (1 + sum(now.accepted))
            gained["spec_decode_num_drafts_total"] = drafts
            gained["spec_decode_num_draft_tokens_total"] = drafts * len(now.accepted)
            gained["spec_decode_num_accepted_tokens_total"] = drafts * sum(now.accepted)
            for position, share in enumerate(now.accepted):
                key = "spec_decode_num_accepted_tokens_per_pos_total", f'position="{position}",'
                counts[key] += drafts * share
        counts.update({(name, ""): value for name, value in gained.items()})
        observe("inter_token_latency_seconds", now.between_s, now.output_tokens)
        first_s = prefill_s + 10 * now.waiting / max(1, now.requests)
        observe("time_to_first_token_seconds", first_s, now.requests)
        yield {
            ("num_requests_running", ""): now.running,
            ("num_requests_waiting", ""): now.waiting,
            ("kv_cache_usage_perc", ""): now.kv_usage,
            **counts,
        }


def scrapes(moments, labels='engine="0",model_name="acme/llm"'):
    return [
        "".join(f"vllm:{name}{{{own}{labels}}} {value}\n" for (name, own), value in each.items())
        for each in samples(moments)
    ]


def answer(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def first_problem(result):
    return next((each["kind"] for each in result["findings"] if each["problem"]), None)
