#!/usr/bin/env python3
"""How long `vllm-probe summary` takes on a 400 MB trace, and its memory, against a bare json.load.

Each is a process of its own, start-up included, and they take turns. The traces are made up: one
is nearly all kernels, and one mostly Python frames, as with vLLM's default profiler settings. The
third has kernels without their arguments, and so several times as many as torch fits in that size.
"""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.bench_analysis import SUMMARY, run, show
from tests.unit.analysis.kernels import MLA, Trace, annotation, forward

LOAD = "import json, sys\njson.load(open(sys.argv[1]))"
TRACE_BYTES, ROUNDS = 400_000_000, 3
# What the profiler saves for each kernel, beside the ids.
LAUNCH_FACTS = {
    "queued": 0, "context": 1, "stream": 7, "registers per thread": 96, "shared memory": 49152,
    "blocks per SM": 1.5, "warps per SM": 6.2, "grid": [128, 1, 1], "block": [128, 1, 1],
    "est. achieved occupancy %": 13,
}  # fmt: skip


def write_trace(path, frames_a_kernel, launch_facts):
    """Returns the number of steps."""
    trace, step, steps, size = Trace(), forward(MLA, layers=60), 0, 0
    while size < TRACE_BYTES:
        before = len(trace.events)
        trace.step(step, annotation(decode=8), graph=True)
        for event in trace.events[before:]:
            event["args"] |= launch_facts
        for index in range(frames_a_kernel * len(step)):
            name = f"vllm/model_executor/layers/linear.py({index % 900}): forward"
            ids = {"Python parent id": index, "Python id": index + 1, "Ev Idx": index}
            trace.event("python_function", name, trace.now_us + index / 7, 1.234, **ids)
        size += len(json.dumps(trace.events[before:]))
        steps += 1
    path.write_text(json.dumps(trace.head | {"traceEvents": trace.events}))
    return steps


def measure(name, path, frames_a_kernel, launch_facts=LAUNCH_FACTS):
    # In a process of its own, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        steps = pool.submit(write_trace, path, frames_a_kernel, launch_facts).result()
    loads, folds = [], []
    for _ in range(ROUNDS):
        loads.append(run(LOAD, path)[0])
        fold, output = run(SUMMARY, "summary", path, "--json")
        folds.append(fold)
        if (read := json.loads(output)["phases"]["decode"]["count"]) != steps:
            raise SystemExit(f"summary read {read} of {steps} steps")
    time, memory = (
        median(
            getattr(fold, key) / getattr(load, key) for load, fold in zip(loads, folds, strict=True)
        )
        for key in ("seconds", "peak_mb")
    )
    print(f"{name}, {path.stat().st_size / 1e6:.0f} MB")
    show("  json.load", loads)
    show("  summary", folds, f"{time:.2f} of the time, {memory:.2f} of the memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        measure("Kernels alone", Path(directory) / "trace.json", 0)
        measure("With Python's frames", Path(directory) / "trace.json", 6)
        measure("Bare kernels", Path(directory) / "trace.json", 0, {})
