"""Marks in code that Inductor really generated, with each multiply's time on the simulated device.

Real vLLM models are in tests/serving/test_compiled.py.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import extern_kernels

from tests.rig import Rig
from tests.simulated_cuda import SimulatedCuda
from tests.transformer import Transformer
from vllm_probe.adapters import regions as adapter
from vllm_probe.timing import graphs
from vllm_probe.timing.tape import make_timer

LAYERS, HIDDEN = 6, 128
TOKENS = torch.arange(3)
MULTIPLY_MS, FULL_MS, SLIDING_MS = 1.0, 4.0, 0.5
# One layer in three has full attention, much as in Gemma 3.
WINDOWS = (128, 128, None) * 2
KERNELS_MS = 4 * SLIDING_MS + 2 * FULL_MS
device = SimpleNamespace(cuda=None, kernels=[])


def kernel(ms):
    device.cuda.kernel(ms)


@torch.library.custom_op("marks::attention", mutates_args=())
def attention(query: torch.Tensor, layer: int) -> torch.Tensor:
    device.kernels[layer].forward()
    return query.clone()


attention.register_fake(lambda query, layer: torch.empty_like(query))


@pytest.fixture(scope="module")
def compiled():
    """As in vLLM, attention is behind a custom operator that finds its layer when it runs."""
    model = Transformer(LAYERS, HIDDEN).requires_grad_(False)
    model.do_not_compile = False
    for index, (layer, window) in enumerate(zip(model.layers, WINDOWS, strict=True)):
        own = layer.self_attn.attn
        own.sliding_window, own.forward = window, partial(attention, layer=index)
        own.impl.forward = partial(kernel, SLIDING_MS if window else FULL_MS)
        device.kernels.append(own.impl)
    return model, torch.compile(model, fullgraph=True)


def timed_multiply(multiply, *args, **kwargs):
    device.cuda.kernel(MULTIPLY_MS)
    return multiply(*args, **kwargs)


def surveyed(model, run, faults):
    with patch.object(adapter, "_outer_targets", return_value=()):
        regions = adapter.ModelRegions(None, model, faults.append)
    with regions.surveying():
        run()
    assert regions.end_survey(must=True)
    return regions


@contextmanager
def probed(model, run):
    device.cuda = SimulatedCuda()
    multiplies = {n: partial(timed_multiply, getattr(extern_kernels, n)) for n in ("mm", "addmm")}
    with Rig(device.cuda) as rig, patch.multiple(extern_kernels, **multiplies):
        rig.regions = surveyed(model, run, rig.faults)
        rig.targets, rig.names = (
            rig.regions.timeable,
            {target.name for target in rig.regions.timeable},
        )
        rig.layers = rig.regions.wrappers(rig.names, lambda s: make_timer(s.name), rig.regions.ends)
        rig.steps.time_layers(rig.layers)
        yield rig


@pytest.fixture
def rig(compiled):
    model, call = compiled
    with probed(model, partial(call, TOKENS)) as rig:
        rig.model, rig.run = model, partial(call, TOKENS)
        yield rig


def last_regions(rig):
    rig.cuda.run()
    return rig.read()[-1]["regions"]


def generated_globals():
    return [dict(vars(module)) for module in PyCodeCache.modules]


def assert_true_times(regions):
    times = {name: (each["count"], round(each["self_ms"], 3)) for name, each in regions.items()}
    assert times["layer.full_attn"] == times["layer.mlp"] == (LAYERS, LAYERS * 2 * MULTIPLY_MS)
    assert times["full_attn.attention"] == (LAYERS, KERNELS_MS)
    assert times["layer.norms"] == (2 * LAYERS - 1, 0)


def test_marks_time_every_block_and_change_nothing(rig):
    expected, names, compiles = rig.run(), generated_globals(), dict(counters["stats"])
    assert torch.equal(rig.step(rig.run), expected)
    assert (generated_globals(), dict(counters["stats"])) == (names, compiles)
    assert_true_times(last_regions(rig))
    assert (rig.regions.obstacle, rig.faults) == (None, [])


def test_what_runs_before_and_after_the_layers(rig):
    rig.step(lambda: (rig.cuda.kernel(7), rig.run(), rig.cuda.kernel(5)))
    regions = last_regions(rig)
    ends = [
        regions[name]["self_ms"] for name in ("model.embed", "model.final_norm", "model.forward")
    ]
    assert ends == [7, 5, 0]


def test_a_replay_that_runs_no_python_gets_no_region(rig):
    rig.step(partial(rig.cuda.kernel, 9))
    assert last_regions(rig).keys() == {"step.execute", "model.forward"}


def test_layers_that_run_twice_count_twice(rig):
    rig.step(lambda: (rig.run(), rig.run()))
    regions = last_regions(rig)
    assert regions["layer.mlp"]["self_ms"] == 2 * LAYERS * 2 * MULTIPLY_MS
    assert sum(r["self_ms"] for r in regions.values()) == regions["step.execute"]["total_ms"]


def test_a_weight_that_has_moved_is_still_found(rig):
    for weight in rig.model.parameters():
        weight.data = weight.data.clone()
    rig.step(rig.run)
    assert_true_times(last_regions(rig))


def test_a_forward_that_fails_passes_its_error_on_and_leaves_no_wrapper(rig):
    names = generated_globals()
    with patch.object(device.kernels[2], "forward", side_effect=KeyError), pytest.raises(KeyError):
        rig.step(rig.run)
    assert generated_globals() == names
    rig.step(rig.run)
    assert_true_times(last_regions(rig))


def test_two_sets_of_marks_at_once_both_work(rig):
    names, entered = generated_globals(), []

    def noting(target):
        return type(
            "Noting", (nullcontext,), {"__enter__": lambda _: entered.append(target.name)}
        )()

    outer = rig.regions.wrappers({"layer.mlp"}, noting)
    outer.install()
    rig.step(rig.run)
    outer.remove()
    assert_true_times(last_regions(rig))
    assert (entered, generated_globals()) == (["layer.mlp"] * LAYERS, names)


def test_a_graph_sees_the_mlp_and_scales_each_kind_of_layer_from_its_own(rig):
    rig.time_graphs(partial(rig.cuda.kernel, 0.01))
    wrappers = rig.regions.wrappers(rig.names, lambda s: graphs.GraphRegion(rig.graphs, s, None))
    graph = rig.cuda.CUDAGraph()
    wrappers.install()
    with rig.cuda.graph(graph):
        rig.run()
    wrappers.remove()
    rig.step(graph.replay)
    regions = last_regions(rig)
    assert_true_times(regions)
    assert regions["full_attn.attention"]["timed_count"] == 2


def test_a_block_with_a_projection_that_never_ran_is_absent_and_so_are_the_norms(compiled):
    model, call = compiled
    with (
        patch.dict(model.layers[1].mlp._modules, unseen=nn.Linear(2, 2)),
        probed(model, partial(call, TOKENS)) as rig,
    ):
        rig.step(call, TOKENS)
        regions = last_regions(rig)
    assert regions.keys() == {
        "step.execute",
        "model.forward",
        "layer.full_attn",
        "full_attn.attention",
    }
    assert regions["model.forward"]["self_ms"] == LAYERS * 2 * MULTIPLY_MS
    assert "not every projection of layer.mlp" in rig.regions.obstacle


def test_a_torch_that_is_laid_out_otherwise_gives_a_reason_and_no_error(compiled):
    model, call = compiled
    device.cuda, faults = SimulatedCuda(), []
    call(TOKENS)
    with patch.dict(sys.modules, {"torch._inductor.codecache": ModuleType("codecache")}):
        regions = surveyed(model, bool, faults)
    assert {target.name for target in regions.timeable} == {"full_attn.attention"}
    assert "not laid out as the probe expects" in regions.obstacle
    assert faults


class FusedMoE(nn.Module):
    pass


@torch.library.custom_op("marks::moe_forward", mutates_args=())
def moe_forward(x: torch.Tensor) -> None:
    device.cuda.kernel(3)


@torch.library.custom_op("marks::fused_allreduce_norm", mutates_args=())
def fused_allreduce_norm(x: torch.Tensor) -> None:
    device.cuda.kernel(0.25)


# What Inductor writes only for a GPU: a multiply as a Triton kernel, and operators known by name.
GPU_CODE = """
import torch
from torch._inductor.select_algorithm import extern_kernels

def call(x, layers):
    for layer in layers:
        triton_tem_fused_mm_0.run(x, layer.self_attn.q_proj.weight.t(), stream=0)
        triton_tem_fused_mm_0.run(x, layer.self_attn.o_proj.weight.t(), stream=0)
        torch.ops.marks.fused_allreduce_norm.default(x)
        triton_poi_fused_moe_forward_1.run(x)
        torch.ops.marks.moe_forward.default(x)
        torch.ops.marks.fused_allreduce_norm(x)
    # A drafter's.
    torch.ops.marks.moe_forward.default(x)
"""


@contextmanager
def running(source, **names):
    model = Transformer(2, HIDDEN)
    model.do_not_compile = False
    for layer in model.layers:
        layer.mlp = FusedMoE()
    code = ModuleType("generated")
    exec(source, vars(code))
    vars(code).update(names)
    code.triton_tem_fused_mm_0 = SimpleNamespace(run=lambda *_, **__: device.cuda.kernel(1))
    code.triton_poi_fused_moe_forward_1 = SimpleNamespace(run=lambda _: device.cuda.kernel(0.125))
    run = partial(code.call, torch.ones(1), model.layers)
    with patch.object(PyCodeCache, "modules", [code]), probed(model, run) as rig:
        rig.run = run
        yield rig


def counts_and_times(rig):
    rig.step(rig.run)
    return {name: (r["count"], r["self_ms"]) for name, r in last_regions(rig).items()}


def test_experts_and_a_fused_all_reduce_are_found_by_name():
    with running(GPU_CODE) as rig:
        times = counts_and_times(rig)
    assert times["layer.full_attn"] == (2, 4)
    assert times["layer.moe"] == (2, 6)
    assert times["tp.all_reduce"] == (4, 1)
    assert times["layer.norms"] == (3, 0.25)


# What it writes where vLLM leaves the all-reduce to torch, as over gloo.
ASYNC_CODE = """
from torch._inductor.select_algorithm import extern_kernels

def call(x, layers):
    for layer in layers:
        triton_tem_fused_mm_0.run(x, layer.self_attn.q_proj.weight.t())
        triton_tem_fused_mm_0.run(x, layer.self_attn.o_proj.weight.t())
        torch.ops._c10d_functional.all_reduce_(x)
        torch.ops._c10d_functional.wait_tensor(x)
        triton_poi_fused_moe_forward_1.run(x)
        torch.ops.marks.moe_forward(x)
        torch.ops._c10d_functional.all_reduce_(x)
        torch.ops._c10d_functional.wait_tensor(x)
"""


def with_collectives(wait):
    own = SimpleNamespace(all_reduce_=lambda _: kernel(0.25), wait_tensor=wait)
    return SimpleNamespace(ops=SimpleNamespace(marks=torch.ops.marks, _c10d_functional=own))


def test_an_all_reduce_that_is_only_begun_lasts_until_its_wait_returns():
    with running(ASYNC_CODE, torch=with_collectives(lambda _: kernel(5))) as rig:
        times = counts_and_times(rig)
    assert times["tp.all_reduce"] == (4, 21)
    assert times["layer.norms"] == (3, 0.25)
    assert (times["layer.full_attn"], times["layer.moe"]) == ((2, 4), (2, 6))


def test_an_all_reduce_with_no_wait_before_the_next_block_ends_there():
    source = ASYNC_CODE.replace("torch.ops._c10d_functional.wait_tensor(x)", "", 1)
    with running(source, torch=with_collectives(lambda _: kernel(5))) as rig:
        times = counts_and_times(rig)
    assert (times["layer.full_attn"], times["layer.moe"]) == ((2, 4), (2, 6))
    assert (times["tp.all_reduce"][0], rig.faults) == (4, [])


def test_a_wait_that_fails_passes_its_error_on_and_spoils_no_later_forward():
    wait = Mock()
    with running(ASYNC_CODE, torch=with_collectives(wait)) as rig:
        wait.side_effect = KeyError
        with pytest.raises(KeyError):
            rig.step(rig.run)
        wait.side_effect = lambda _: kernel(5)
        assert counts_and_times(rig)["tp.all_reduce"] == (4, 21)
