#!/usr/bin/env python3
"""What the probe costs a worker's threads, against the obvious way; and its memory over time.

The probe runs whole, with its threads, files, metrics and rollups. The model does nothing and so do
the CUDA events, so all that is measured is the profiler's own Python.
"""

import argparse
import gc
import json
import logging
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median
from types import SimpleNamespace

import psutil
import torch  # noqa: F401  A worker has it, and each timer asks it whether Dynamo is tracing.

sys.path.insert(0, str(Path(__file__).parents[1]))

import vllm_probe
from tests.rig import ProbedWorker, decode_step, read_series
from vllm_probe.adapters import batch
from vllm_probe.formats import layout
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.structure import Target
from vllm_probe.timing.tape import make_timer

STEPS_A_SECOND = 150
NAMES = [f"layer.part{index}" for index in range(6)] * 40
STEP = decode_step()


class FreeEvent:
    record = staticmethod(bool)
    query = staticmethod(object)

    def __init__(self, enable_timing):
        pass

    def elapsed_time(self, end):
        return 0.01


class FreeGraph:
    capture_begin = capture_end = None


FREE_CUDA = SimpleNamespace(
    Event=FreeEvent,
    CUDAGraph=FreeGraph,
    is_current_stream_capturing=bool,
    set_device=int,
    memory_stats_as_nested_dict=lambda device: {},
)


class Obvious:
    """A generator context manager, two new events a region, json.dumps and a log call."""

    def __init__(self):
        self.log = logging.getLogger("vllm.obvious")
        self.open, self.closed, self.index = [], [], 0

    @contextmanager
    def timer(self, name):
        start, end = FreeEvent(enable_timing=True), FreeEvent(enable_timing=True)
        parent = self.open[-1] if self.open else None
        self.open.append(name)
        began = time.perf_counter()
        start.record()
        try:
            yield
        finally:
            end.record()
            self.open.pop()
            self.closed.append((name, parent, start, end, time.perf_counter() - began))

    def step(self, body):
        facts = batch.describe(STEP)._asdict()
        with self.timer("step.execute"), self.timer("model.forward"):
            body(self.timer)
        with self.timer("step.sample"):
            pass
        regions = {}
        for name, parent, start, end, host_s in reversed(self.closed):
            elapsed_ms = start.elapsed_time(end)
            if name not in regions:
                regions[name] = {"count": 0, "total_ms": 0.0, "self_ms": 0.0, "host_ms": 0.0}
            region = regions[name]
            region["count"] += 1
            region["total_ms"] += elapsed_ms
            region["self_ms"] += elapsed_ms
            region["host_ms"] += host_s * 1000
            if parent:
                regions[parent]["self_ms"] -= elapsed_ms
        facts |= {"run": "20260101T000000Z-00000000", "host": "node", "pid": 1, "step": self.index}
        facts |= {"pp_rank": 0, "dp_rank": 0, "time_unix_us": time.time_ns() // 1000, "gc_us": 0}
        facts |= {"padded_tokens": 8, "graph": "none", "clock": "cuda", "detail": False}
        record = {
            "schema": "bi100-profile-event-v1",
            "version": 1,
            "tp_rank": 0,
            "forward_index": self.index,
            "metadata": facts,
            "regions": regions,
            "event_count": len(self.closed),
            "model_forward_event_count": 1,
            "counters": [],
            "host_model_start_to_flush_ms": regions["model.forward"]["host_ms"],
            "host_gap_since_previous_flush_ms": None,
        }
        text = json.dumps(record, sort_keys=True, separators=(",", ":"))
        self.log.info("[BI100_PROFILE_EVENT] %s", text)
        self.closed, self.index = [], self.index + 1


def nothing(timer):
    pass


def regions_240(timer):
    for name in NAMES:
        with timer(name):
            pass


def thread_us(step, forwards):
    began = time.thread_time()
    for _ in range(forwards):
        step()
    return (time.thread_time() - began) / forwards * 1e6


def paced_us(step, forwards):
    """As `thread_us`, with a GPU's wait between steps. It takes off what waiting alone costs."""
    wait = partial(time.sleep, 1 / STEPS_A_SECOND)
    return thread_us(lambda: (wait(), step()), forwards) - thread_us(wait, forwards // 4)


def catch_up(worker):
    """Have the ring read and the file written now, as the next batch would."""
    worker.export()
    worker.wait_for_files()


def compare(title, worker, body, forwards, rounds, measure=thread_us):
    """Totals over all rounds, so that rare work such as gzipping a file is counted."""
    obvious, rows = partial(Obvious().step, body), []
    probed = partial(worker.step, body, vllm_probe.bi100_timer)
    for _ in range(rounds):
        others_s = time.process_time() - time.thread_time()
        serving_us = measure(probed, forwards)
        catch_up(worker)
        baseline_us = measure(obvious, forwards)
        behind_us = (time.process_time() - time.thread_time() - others_s) / forwards * 1e6
        rows.append((baseline_us, serving_us, behind_us))
    baseline_us, serving_us, behind_us = map(mean, zip(*rows, strict=True))
    print(
        f"{title}: baseline {baseline_us:.1f} us; serving thread {serving_us:.1f} us, ratio "
        f"{serving_us / baseline_us:.2f}; all threads {serving_us + behind_us:.1f} us, ratio "
        f"{(serving_us + behind_us) / baseline_us:.2f}; in the median round "
        f"{median(s / b for b, s, _ in rows):.2f} and {median((s + o) / b for b, s, o in rows):.2f}"
    )


def cost_of_having_layers(worker, rounds):
    """Between detail forwards, a model with 240 timed methods against one with none."""
    steps, ratios = worker.recorder.steps, []
    targets = [Target(SimpleNamespace(forward=bool), "forward", name) for name in NAMES]
    steps.detail_every = 10**9
    for _ in range(rounds):
        costs = []
        for chosen in ([], targets):
            wrappers = LayerWrappers(chosen, lambda target: make_timer(target.name))
            steps.time_layers(wrappers)
            costs.append(thread_us(partial(worker.step, bool), 1000))
            catch_up(worker)
        ratios.append(costs[1] / costs[0])
    steps.detail_every = 128
    print(f"A forward without detail, with layers set up against without: {median(ratios):.2f}")


def memory(worker, forwards):
    sizes = []
    for _ in range(10):
        for _ in range(forwards // 10 // 1000):
            thread_us(partial(worker.step, bool), 1000)
            catch_up(worker)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(
        f"Resident memory: {sizes[0]:.1f} MB after {forwards // 10:,} forwards, {sizes[-1]:.1f} MB "
        f"after {forwards:,}, ratio {sizes[-1] / sizes[0]:.3f}"
    )


def log_like_vllm():
    handler = logging.FileHandler(os.devnull)
    handler.setFormatter(
        logging.Formatter("%(levelname)s %(asctime)s [%(filename)s:%(lineno)d] %(message)s")
    )
    logging.getLogger("vllm").addHandler(handler)
    logging.getLogger("vllm").setLevel(logging.INFO)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--forwards", type=int, default=1_000_000, help="for memory; 0 to skip")
    options = parser.parse_args()
    log_like_vllm()
    # As vLLM does once it has started. One collection of torch's objects would outweigh a round.
    gc.freeze()
    with (
        tempfile.TemporaryDirectory() as directory,
        ProbedWorker(CudaClock(FREE_CUDA, 0), directory) as worker,
    ):
        # The log has every one of the first 1,000 steps, and from then on one in 499.
        compare("The first 1,000 forwards", worker, nothing, 1000, 1)
        compare("A plain forward", worker, nothing, 1000, options.rounds)
        compare("A forward of 240 regions", worker, regions_240, 50, options.rounds)
        title = f"A plain forward, {STEPS_A_SECOND} a second"
        compare(title, worker, nothing, 600, max(1, options.rounds // 12), paced_us)
        cost_of_having_layers(worker, options.rounds)
        if options.forwards:
            memory(worker, options.forwards)
        rows = worker.agent.counters.samples()
        lost = [row for row in rows if row["name"] in ("dropped_total", "errors_total")]
        worker.save()
        rollups = read_series(worker.folder, layout.ROLLUPS)
        assert any(each["series"] == layout.RECORDS for each in rollups), "nothing was rolled up"
        print("Dropped or failed:", lost or "nothing")


if __name__ == "__main__":
    main()
