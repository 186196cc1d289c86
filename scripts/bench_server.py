#!/usr/bin/env python3
"""What the probe costs a real server, with the probe on and off in alternate seconds.

vLLM 0.32 on the CPU, which scripts/test.sh installs, streams 8 requests at a time with every
default feature of the probe. Its model only sleeps for 3 ms, so the steps come at a GPU's pace.
With --model eager or compiled it runs SmolLM2 instead. With --features each request has sampling
options and two samples, and the server a KV connector. With --targets the probe has targets that
every request misses, and groups the requests by a header.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

SWITCH = Path(__file__).resolve().with_name("switch")
sys.path[:0] = [str(SWITCH.parents[1]), str(SWITCH)]

from probe_switch import WINDOW_S, is_on  # noqa: E402

from scripts.paced import paced_server  # noqa: E402
from tests.serving.features import CONNECTOR, TOP_P  # noqa: E402
from tests.serving.server import API_KEY, ROOT, SMOLLM, Server  # noqa: E402

STEP_MS = 3
PROMPT, TOKENS = list(range(64)), 400
WARM_UP_S = 8
RESAMPLES = 400


def start_server(folder, options):
    variables = {"PYTHONPATH": f"{SWITCH}:{ROOT}", "SWITCH_TOTALS": folder / "totals.jsonl"}
    # The log as it is from the 1,000th step on.
    variables["BI100_PROFILE_LOG_EVERY"] = 499
    variables["BI100_PROFILE_DETAIL_EVERY"] = options.detail_every
    if options.targets:
        variables |= {"BI100_PROFILE_SLO": "tpot:1", "BI100_PROFILE_GROUP_HEADER": "x-tenant"}
    flags = ("--max-num-seqs", options.streams)
    flags += CONNECTOR * options.features
    if options.model == "sleeping":
        return paced_server(folder, *flags, pace=STEP_MS, **variables)
    if options.model == "compiled":
        variables |= {"eager": False, "TORCH_COMPILE_DISABLE": None}
    return Server("0.32", folder, SMOLLM, *flags, **variables)


async def token_times_s(server, tokens, options):
    """On a bare socket, so that the client takes little of the CPU."""
    request = {"model": server.model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
    body = json.dumps(request | {"stream": True, "ignore_eos": True} | options)
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(
        f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {API_KEY}\r\n"
        f"X-Tenant: {random.randrange(8)}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    times_s = []
    while data := await reader.read(65_536):
        times_s += [time.monotonic()] * data.count(b'"index":0')
    writer.close()
    assert times_s, f"a request got no tokens:\n{server.log[-3000:]}"
    return times_s


async def gaps_by_window(server, streams, seconds, options):
    """A gap between tokens goes with the window in which it began, as the step's wrappers do."""
    windows, start_s = defaultdict(list), time.monotonic() + WARM_UP_S

    async def stream(tokens):
        while time.monotonic() < start_s + seconds:
            for began_s, ended_s in pairwise(await token_times_s(server, tokens, options)):
                if start_s <= began_s < start_s + seconds:
                    windows[int(began_s / WINDOW_S)].append(ended_s - began_s)
            tokens = TOKENS

    # The first requests differ in length, so that the streams do not all end together.
    await asyncio.gather(*(stream(TOKENS * (n + 1) // streams) for n in range(streams)))
    return windows


def in_pairs(windows):
    """Neighbouring windows, the one with the probe on first."""
    return [
        (windows[number], windows[number ^ 1])
        for number in windows
        if is_on((number + 0.5) * WINDOW_S) and number ^ 1 in windows
    ]


def with_interval(figure, pairs):
    """`figure` of all the on and all the off windows, and its 95% interval over resampled pairs."""

    def of(chosen):
        return figure(*(np.concatenate([pairs[n][side] for n in chosen]) for side in (0, 1)))

    draws = np.random.default_rng(0).integers(len(pairs), size=(RESAMPLES, len(pairs)))
    low, high = np.percentile([of(draw) for draw in draws], (2.5, 97.5))
    return f"{of(range(len(pairs))):+.2%} (95%: {low:+.2%} to {high:+.2%})"


def report_gaps(windows):
    pairs = [(np.array(on), np.array(off)) for on, off in in_pairs(windows)]
    all_off = np.concatenate([off for _, off in pairs])
    print(f"Time between tokens, on against off, over {len(pairs)} pairs of windows")
    for name, of in ("mean", np.mean), ("p99", lambda gaps: np.percentile(gaps, 99)):
        change = with_interval(lambda on, off, of=of: of(on) / of(off) - 1, pairs)
        print(f"  {name}: {change}, on {of(all_off) * 1000:.2f} ms")


def report_cpu_time(totals_path, measured):
    """vLLM's own share is what the engine's thread takes while the probe is off."""
    totals = [json.loads(line) for line in totals_path.read_text().splitlines()]
    keys = "steps", "engine_s", "serving_s", "background_s"
    windows = {
        before["window"]: np.array([[after[key] - before[key] for key in keys]])
        for before, after in pairwise(totals)
        if before["window"] in measured
    }

    def a_step_us(on, off):
        (steps, engine_s, own_count_s, on_s), (off_steps, vllm_s, _, off_s) = on.sum(0), off.sum(0)
        vllm_us = vllm_s / off_steps * 1e6
        added_us = engine_s / steps * 1e6 - vllm_us
        return vllm_us, own_count_s / steps * 1e6, added_us, (on_s + off_s) / steps * 1e6

    def share(serving, on, off):
        times_us = a_step_us(on, off)
        return (times_us[serving] + times_us[-1]) / times_us[0]

    pairs = in_pairs(windows)
    vllm_us, *serving_us, background_us = a_step_us(*map(np.concatenate, zip(*pairs, strict=True)))
    print(f"CPU time a step in the engine's process, against vLLM's own {vllm_us:.0f} us")
    print(f"  the probe's background threads: {background_us:.1f} us")
    for serving, how in (1, "by the probe's own count"), (2, "on less off"):
        total = with_interval(partial(share, serving), pairs)
        print(f"  the serving thread, {how}: {serving_us[serving - 1]:.1f} us; in all {total}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=200)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--model", choices=("sleeping", "eager", "compiled"), default="sleeping")
    parser.add_argument(
        "--detail-every", type=int, help="1 or 0: time every forward's layers or none"
    )
    parser.add_argument("--features", action="store_true")
    parser.add_argument("--targets", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(Path(directory), options) as server,
    ):
        asked = TOP_P | {"n": 2} if options.features else {}
        streams = options.streams // asked.get("n", 1)
        windows = asyncio.run(gaps_by_window(server.ready(), streams, options.seconds, asked))
        time.sleep(4 * WINDOW_S)
        faults = [s for s in server.metrics() if s.name == "vllm_probe_errors_total" and s.value]
        assert not faults, f"a feature of the probe failed:\n{server.log[-3000:]}"
        totals = Path(directory, "totals.jsonl")
        share = len(server.records()) / json.loads(totals.read_text().splitlines()[-1])["steps"]
        assert 0.4 < share < 0.6, f"the switch failed: {share:.0%} of the forwards were recorded"
        if options.model == "sleeping":
            report_cpu_time(totals, windows)
        report_gaps(windows)


if __name__ == "__main__":
    main()
