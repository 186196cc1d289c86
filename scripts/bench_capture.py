#!/usr/bin/env python3
"""What twenty `capture --steps 50` cost a real server: its worker's memory, and the pauses.

The server is SmolLM2 on the CPU, without compilation, under steady load.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.serving.checks import under_load
from tests.serving.server import SMOLLM, Server, probe_json
from vllm_probe.formats import layout
from vllm_probe.formats.capture import CaptureAnswer
from vllm_probe.formats.reading import read_matching

CAPTURES = 20


def measure(server):
    worker = psutil.Process(server.pid_of(tp_rank=0))
    time.sleep(10)
    print(f"Before: the worker has {worker.memory_info().rss / 1e6:,.0f} MB", flush=True)
    for number in range(1, CAPTURES + 1):
        result = probe_json("capture", server.directory, "--steps", 50)
        print(
            f"Capture {number}: {result['traces'][0]['steps']} steps, and then "
            f"{worker.memory_info().rss / 1e6:,.0f} MB",
            flush=True,
        )
    answers = read_matching(CaptureAnswer, server.folder, layout.CAPTURE_ANSWERS).values()
    pauses_ms = [answer.paused_ms for answer in answers]
    print(f"Paused for {median(pauses_ms):,.0f} ms in the median, at most {max(pauses_ms):,.0f}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        Server("0.32", Path(directory), SMOLLM) as server,
        under_load(server.ready()),
    ):
        measure(server)
