#!/usr/bin/env python3
"""How long `vllm-probe summary` takes on a plain log of 1 GB, against a bare loop over its lines.

Each is a process of its own, start-up included, and they take turns. The logs are made up: a
server with a full KV cache, which logs a line for each request or only its statistics.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.bench_analysis import SUMMARY, run, show
from scripts.bench_explain import API, LOOP, ROUNDS
from tests.unit.vllm_stats.made_up import CASES, READY_S, load_lines, start_lines

REQUEST = f'{API}INFO:     10.0.0.1:40000 - "POST /v1/completions HTTP/1.1" 200 OK\n'


def write_log(path, size_bytes, requests):
    moments, time_s = CASES["full cache"][0] * 100, READY_S
    with path.open("w") as log:
        log.writelines(f"{line}\n" for line in start_lines())
        while log.tell() < size_bytes:
            log.writelines(f"{REQUEST * requests}{line}\n" for line in load_lines(moments, time_s))
            time_s += 10 * len(moments)


def measure(path, size_bytes, requests):
    write_log(path, size_bytes, requests)
    loops, summaries = [], []
    for _ in range(ROUNDS):
        loops.append(run(LOOP, path)[0])
        measured, output = run(SUMMARY, "summary", path, "--json")
        summaries.append(measured)
        if (limit := json.loads(output)["scheduler"]["limit"]) != "kv_cache":
            raise SystemExit(f"summary found {limit}")
    ratio = median(a.seconds / b.seconds for a, b in zip(summaries, loops, strict=True))
    show(f"The loop, {size_bytes // 10**6} MB, {requests} requests a reading", loops)
    show("summary", summaries, f"{ratio:.1f} times the loop")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for size_bytes, requests in ((10**8, 40), (10**9, 40), (10**9, 0)):
            measure(Path(directory, "server.log"), size_bytes, requests)
