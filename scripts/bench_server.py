#!/usr/bin/env python3
"""Time per token on a real server, with the probe on and off in turn, and with torch.profiler.

vLLM 0.32 on the CPU serves SmolLM2, one request at a time. scripts/test.sh installs it.
"""

import argparse
import json
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.serving.server import API_KEY, SMOLLM, Server

# Few, because the two halves of a pair must be close in time on a machine whose speed drifts.
TOKENS = 7


def token_ms(server, switch, mode):
    """The mean interval between streamed tokens, so the prompt and the switch are left out."""
    switch.write_text(mode)
    time.sleep(0.15)
    body = {"model": SMOLLM, "prompt": "Once upon a time", "max_tokens": TOKENS, "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{server.port}/v1/completions",
        json.dumps(body | {"stream": True, "ignore_eos": True}).encode(),
        {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        arrivals = [time.perf_counter() for line in response if line.startswith(b"data: {")]
    return (arrivals[-1] - arrivals[0]) * 1000 / (TOKENS - 1)


def compare(server, switch, mode, rounds):
    changes, baselines = [], []
    for turn in range(rounds):
        # Each side goes first equally often, so that a drift cancels.
        order = (mode, "off") if turn % 2 else ("off", mode)
        times = {each: token_ms(server, switch, each) for each in order}
        changes.append(times[mode] / times["off"] - 1)
        baselines.append(times["off"])
    # The sign test's interval for a median: it lies within sqrt(n) places of the middle.
    changes.sort()
    outside = max(0, round(rounds / 2 - rounds**0.5) - 1)
    print(
        f"{mode}: median {median(changes):+.2%} a token (95%: {changes[outside]:+.2%} to "
        f"{changes[-1 - outside]:+.2%}), mean {mean(changes):+.2%}, on {median(baselines):.1f} ms, "
        f"over {rounds} pairs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as directory:
        switch = Path(directory, "switch")
        switch.write_text("on")
        variables = {
            "PYTHONPATH": Path(__file__).resolve().with_name("switch"),
            "PROBE_SWITCH": switch,
        }
        # A paused heartbeat must not pass for a held GIL.
        variables["BI100_PROFILE_HANG_SECONDS"] = 86_400
        with Server("0.32", Path(directory), SMOLLM, **variables) as server:
            server.ready().complete(tokens=TOKENS)
            compare(server, switch, "on", rounds)
            switch.write_text("on")
            time.sleep(2)
            forwards = len(server.records())
            assert forwards == (rounds + 1) * TOKENS, "the switch did not turn the probe off"
            own_s = server.metric("vllm_probe_overhead_seconds_total", thread="serving")
            print(f"By the probe's own count, the serving thread: {own_s / forwards * 1e6:.0f} us")
            compare(server, switch, "torch", max(2, rounds // 12))


if __name__ == "__main__":
    main()
