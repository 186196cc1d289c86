"""A real vLLM server whose steps have a known cost, and seeded traffic with a client as witness."""

import json
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path

from scripts.demo_client import TOKEN_IDS, Request
from tests.serving.server import ROOT, Server

PLUGINS = Path(__file__).resolve().with_name("switch")
# In ms: the floor, the price of a token, and that of a thousand tokens of context.
PACE = "15 0.125 0.3"
FIGURES = (
    ("first_token", "p50_ms"),
    ("first_token", "p99_ms"),
    ("inter_token", "mean_ms"),
    ("inter_token", "p99_ms"),
)
# As small as it can be, so that sampling takes a GPU's time and not a CPU's.
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def paced_server(folder, *flags, pace=PACE, **variables):
    (folder / "sleeping").mkdir(parents=True, exist_ok=True)
    (folder / "sleeping" / "config.json").write_text(json.dumps(_MODEL))
    flags = ("--load-format", "dummy", "--skip-tokenizer-init", *flags)
    variables |= {"PYTHONPATH": f"{PLUGINS}:{ROOT}", "GPU_PACE_MS": pace}
    return Server("0.32", folder, "sleeping", *flags, **variables)


def traffic(count, per_s, prompt=400, output=60, spread=0.8, prefixes=(), seed=0, salt=0):
    """Requests at random times, with those median lengths. `prefixes` is their number and length.

    Another `salt` gives the same times and lengths with other tokens, which no cache holds.
    """
    draw, tokens, at_s, requests = random.Random(seed), random.Random(repr(salt)), 0, []
    starts = [tokens.choices(TOKEN_IDS, k=prefixes[1]) for _ in range(*prefixes[:1] or [0])]
    for _ in range(count):
        at_s += draw.expovariate(1)
        lengths = [
            max(2, min(6 * median, round(median * draw.lognormvariate(0, spread))))
            for median in (prompt, output)
        ]
        own = draw.choice(starts or [[]]) + tokens.choices(TOKEN_IDS, k=lengths[0])
        requests.append(Request(own, lengths[1], at_s))
    return [replace(each, pause_s=each.pause_s / at_s * count / per_s) for each in requests]


def send(server, requests, clients=None):
    """The replies, and the options that select their period. Clients wait for their answers."""
    users = [[request] for request in requests]
    if clients:
        users = [[replace(r, pause_s=0) for r in requests[n::clients]] for n in range(clients)]
    since = time.time()
    replies = server.client.run(users)
    until = time.time()
    # The probe saves its last rows within a second or so.
    time.sleep(2)
    return replies, ("--since", f"{since:.3f}", "--until", f"{until:.3f}")


def witnessed(replies):
    """The client's own FIGURES."""
    first_ms, gaps_ms = [r.first_token_ms for r in replies], [g for r in replies for g in r.gaps_ms]
    first, gaps = (
        statistics.quantiles(ms, n=100, method="inclusive") for ms in (first_ms, gaps_ms)
    )
    return [first[49], first[98], statistics.fmean(gaps_ms), gaps[98]]


def four(figures):
    """The same, from the probe's JSON."""
    return [figures[name][key] for name, key in FIGURES]
