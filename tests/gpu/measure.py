"""Measurements on a real GPU. The tests hold them to limits; scripts/gpu_check.py prints them."""

import contextlib
import functools
import threading
import time
from statistics import median

import torch

from tests.rig import Rig
from tests.transformer import Transformer
from vllm_probe.timing.structure import find_seams

LAYERS = 32
DECODE_TOKENS = 8
PREFILL_TOKENS = 2048


@functools.cache
def model():
    """The size of Llama 8B, whose decode step takes an H100 about 5 ms."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda"):
            return Transformer(LAYERS, 4096, context=512).requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)


def tokens(count):
    return torch.arange(count, device="cuda") % 1024


def rig(detail_every=1):
    return Rig(torch.cuda, find_seams(model()), detail_every)


def wall_ms(call, repeats):
    """The independent measurement: the host's clock, between two synchronizes."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / repeats


def cost(without, with_probe, repeats, rounds=15):
    """The baseline in ms, and the median of the extra share over alternating rounds."""
    pairs = [(wall_ms(without, repeats), wall_ms(with_probe, repeats)) for _ in range(rounds)]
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


def step_cost():
    """Default settings, with the reader thread running as in a server."""
    batch = tokens(DECODE_TOKENS)
    graph, _ = capture(lambda: model()(batch))
    figures = {}
    for name, call in (("graph", graph.replay), ("eager", lambda: model()(batch))):
        with rig(detail_every=128) as probe, reading_behind(probe, 0.2):
            step = functools.partial(probe.step, call)
            wall_ms(step, 32)
            figures[f"{name}_ms"], figures[f"{name}_cost"] = cost(call, step, 128, rounds=9)
    return figures


def graph_timing():
    """Regions read from a replay, against the same graph captured with no events."""
    batch = tokens(DECODE_TOKENS)
    bare, _ = capture(lambda: model()(batch))
    hidden = torch.randn(DECODE_TOKENS, 4096, device="cuda", dtype=torch.bfloat16)
    mlps, _ = capture(lambda: [layer.mlp(hidden) for layer in model().layers])
    with rig() as probe:
        wrappers = probe.time_graphs(torch.zeros(1, device="cuda").neg)
        graph, _ = capture(lambda: model()(batch), wrappers)
        wall_ms(lambda: probe.step(graph.replay), 60)
        records = probe.read()[10:]
        probe.steps.detail_every = 128
        with reading_behind(probe, 0.2):
            replay_ms, share = cost(bare.replay, lambda: probe.step(graph.replay), 128, rounds=9)
        nodes = sum(event is not None for _, event in probe.graphs.graphs[graph].edges)
    inside = [name for name in records[0]["regions"] if name.startswith(("layer.", "full_attn."))]
    return {
        "replay_ms": replay_ms,
        "regions_ms": sum(mean_ms(records, name, "self_ms") for name in inside),
        "mlps_alone_ms": wall_ms(mlps.replay, 50),
        "mlp_region_ms": mean_ms(records, "layer.mlp"),
        "cost": share,
        "nodes": nodes,
        "empty_pair_us": probe.graphs.node_cost_ms * 1000,
        "regions": {name: round(mean_ms(records, name, "self_ms"), 4) for name in inside},
    }
