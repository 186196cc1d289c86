"""Measurements on a GPU. The tests hold them to limits; scripts/gpu_check.py prints them."""

import contextlib
import functools
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from tests.rig import ProbedWorker, Rig
from tests.transformer import Transformer
from vllm_probe.timing.clocks import cuda_clock
from vllm_probe.timing.graphs import nodes_of
from vllm_probe.timing.structure import find_targets

# `simulated()` replaces these.
clock = time
DEVICE = "cuda"
LAYERS, HIDDEN = 32, 4096
PREFILL_TOKENS = 2048
COST_ROUNDS, COST_STEPS = 9, 256

DECODE_TOKENS = 8
# More than the first forwards, which are all timed in detail.
WARM_UP_STEPS = 20


@contextlib.contextmanager
def simulated():
    """Measure the simulated device instead, with a small model. Its times have no noise."""
    from tests.gpu.simulation import simulated_gpu

    small = {"LAYERS": 6, "HIDDEN": 128, "PREFILL_TOKENS": 16, "COST_ROUNDS": 1, "COST_STEPS": 16}
    with simulated_gpu() as cuda, patch.dict(globals(), small, clock=cuda.clock, DEVICE="cpu"):
        yield cuda


@functools.cache
def model():
    """The size of Llama 8B, whose decode step takes an H100 about 5 ms."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(DEVICE):
            return Transformer(LAYERS, HIDDEN, context=512).requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)


def tokens(count):
    return torch.arange(count, device="cuda") % 1024


def rig(detail_every=1):
    return Rig(torch.cuda, find_targets(model()), detail_every, cuda_clock(torch, 0))


def wall_ms(call, repeats):
    """The independent measurement: the host's clock, between two synchronizes."""
    torch.cuda.synchronize()
    start = clock.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (clock.perf_counter() - start) * 1000 / repeats


def cost(bare, probed):
    """The time of `bare` in ms, and the share that running `probed` under the product adds to it.

    The product runs whole, with its threads and files. It prints no records, as a server prints few
    after its first steps. Each step ends with a synchronize, since the host's cost would otherwise
    hide behind the work queued on the device.
    """

    def step_ms(call, *args, steps=COST_STEPS):
        return wall_ms(lambda: (call(*args), torch.cuda.synchronize()), steps)

    with (
        tempfile.TemporaryDirectory() as directory,
        ProbedWorker(cuda_clock(torch, 0), Path(directory), LOG_EVERY=0) as worker,
    ):
        step_ms(worker.step, probed, steps=WARM_UP_STEPS)
        pairs = []
        for _ in range(COST_ROUNDS):
            # Waits for the probe's threads, whose work must not slow the bare steps.
            worker.records()
            pairs.append((step_ms(bare), step_ms(worker.step, probed)))
        assert len(worker.records()) == WARM_UP_STEPS + COST_ROUNDS * COST_STEPS
    return median(off for off, _ in pairs), median(on / off - 1 for off, on in pairs)


def mean_ms(records, name, key="total_ms"):
    return sum(record["regions"][name][key] for record in records) / len(records)


def capture(call, wrappers=None):
    graph = torch.cuda.CUDAGraph()
    call()
    if wrappers:
        wrappers.install()
    with torch.cuda.graph(graph):
        output = call()
    if wrappers:
        wrappers.remove()
    return graph, output


@contextlib.contextmanager
def reading_behind(probe, period_s):
    records, done = [], threading.Event()

    def read():
        while not done.wait(period_s):
            records.extend(probe.read())

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield records
    finally:
        done.set()
        thread.join()
        torch.cuda.synchronize()
        records.extend(probe.read())


def eager_accuracy():
    """A prefill's time by events and by the wall clock, and a known delay found in one MLP."""
    batch, mlp = tokens(PREFILL_TOKENS), model().layers[3].mlp
    delay = functools.partial(torch.cuda._sleep, 100_000_000)
    with rig() as probe:
        wall_ms(lambda: probe.step(model(), batch), 10)
        probe.read()
        forward_wall_ms = wall_ms(lambda: probe.step(model(), batch), 10)
        plain = probe.read()
    small = tokens(DECODE_TOKENS)
    # A head start for the host, so that no region includes a wait for the next launch.
    with rig() as probe:
        for _ in range(5):
            delay(), probe.step(model(), small), torch.cuda.synchronize()
        before = probe.read()[1:]
        hook = mlp.down_proj.register_forward_pre_hook(lambda *_: delay())
        for _ in range(5):
            delay(), probe.step(model(), small), torch.cuda.synchronize()
        hook.remove()
        after = probe.read()[1:]
    return {
        "forward_wall_ms": forward_wall_ms,
        "forward_ms": mean_ms(plain, "model.forward"),
        "delay_wall_ms": wall_ms(delay, 5),
        "delay_in_mlp_ms": mean_ms(after, "layer.mlp") - mean_ms(before, "layer.mlp"),
    }


def replay_cost():
    batch = tokens(DECODE_TOKENS)
    graph, _ = capture(lambda: model()(batch))
    return cost(graph.replay, graph.replay)


def eager_cost():
    forward = functools.partial(model(), tokens(DECODE_TOKENS))
    return cost(forward, forward)


def graph_timing():
    """Regions read from a replay, against the same graph captured with no events."""
    batch = tokens(DECODE_TOKENS)
    # Looked up now, before the probe wraps the method.
    bare_replay = capture(lambda: model()(batch))[0].replay
    hidden = torch.randn(DECODE_TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    mlps, _ = capture(lambda: [layer.mlp(hidden) for layer in model().layers])
    ends, _ = capture(lambda: model().norm(model().embed_tokens(batch), hidden))
    with rig() as probe:
        wrappers = probe.time_graphs(torch.zeros(1, device="cuda").neg)
        graph, _ = capture(lambda: model()(batch), wrappers)
        wall_ms(lambda: probe.step(graph.replay), 60)
        records = probe.read()[10:]
        step_ms, share = cost(bare_replay, graph.replay)
        nodes = sum(event is not None for _, event in nodes_of(graph).edges)
    inside = [name for name in records[0]["regions"] if name.startswith(("layer.", "full_attn."))]
    return {
        # The embedding and the last norm are in no layer, so no region in the graph holds them.
        "layers_ms": wall_ms(bare_replay, 50) - wall_ms(ends.replay, 50),
        "step_ms": step_ms,
        "regions_ms": sum(mean_ms(records, name, "self_ms") for name in inside),
        "mlps_alone_ms": wall_ms(mlps.replay, 50),
        "mlp_region_ms": mean_ms(records, "layer.mlp"),
        "cost": share,
        "nodes": nodes,
        "empty_pair_us": probe.graphs.node_cost_ms * 1000,
        "regions": {name: round(mean_ms(records, name, "self_ms"), 4) for name in inside},
    }
