"""Finding the methods to time in a model, and wrapping them for one forward."""

from collections import Counter

import pytest
import torch

from tests.rig import Rig
from tests.simulated_cuda import SimulatedCuda
from tests.transformer import Transformer
from vllm_probe.timing.structure import Target, find_targets

TOKENS = torch.arange(3)


@pytest.fixture
def model():
    return Transformer(layers=3, hidden=128)


def counts(rig):
    rig.cuda.run()
    return {name: region["count"] for name, region in rig.read()[-1]["regions"].items()}


def test_wrappers_change_no_output_and_are_gone_after_the_forward(model):
    attributes = [set(vars(module)) for module in model.modules()]
    with Rig(SimulatedCuda(), find_targets(model)) as rig:
        assert torch.equal(rig.step(model, TOKENS), model(TOKENS))
        found = counts(rig)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert {name for name, count in found.items() if count == 3} == {
        "layer.input_norm",
        "layer.full_attn",
        "full_attn.attention",
        "layer.post_attn_norm",
        "layer.mlp",
    }
    assert (found["model.embed"], found["model.final_norm"]) == (1, 1)


def test_inside_a_compiled_module_only_the_opaque_kernel_is_usable(model):
    model.do_not_compile = False
    model.layers[0].self_attn.attn.use_direct_call = True
    usable = Counter(target.name for target in find_targets(model) if not target.compiled)
    assert usable == {"full_attn.attention": 2}


@pytest.mark.parametrize("kernel", ["_attention", "_run_attention", "_sparse_indexer_and_attn"])
def test_a_newer_attention_class_that_holds_its_own_projections(model, kernel):
    base = type("AttentionLayerBase", (torch.nn.Module,), {})
    newer = type("InklingAttention", (base,), {kernel: bool})
    for layer in model.layers:
        layer.self_attn = newer()
        layer.self_attn.cache = type("InklingAttentionPassCache", (base,), {})()
    found = Counter((target.name, target.method) for target in find_targets(model))
    assert found["layer.full_attn", "forward"] == found["full_attn.attention", kernel] == 3
    assert found["layer.mlp", "forward"] == 3


def test_what_is_not_recognised_gets_no_region(model):
    model.layers[1].mlp = torch.nn.Tanh()
    assert Counter(target.name for target in find_targets(model))["layer.mlp"] == 2
    assert list(find_targets(torch.nn.Sequential(torch.nn.Linear(2, 2)))) == []


def test_another_partys_wrapper_is_called_and_kept(model):
    with Rig(SimulatedCuda(), find_targets(model)) as rig:
        theirs = model.layers[0].mlp.forward = torch.zeros_like
        assert torch.equal(rig.step(model, TOKENS), model(TOKENS))
    assert model.layers[0].mlp.forward is theirs


def test_a_target_that_cannot_be_wrapped_turns_the_layers_off(model):
    with Rig(SimulatedCuda(), [*find_targets(model), Target(model, "gone", "layer.gone")]) as rig:
        for _ in range(2):
            rig.step(model, TOKENS)
        assert set(counts(rig)) == {"step.execute", "model.forward"}
    assert len(rig.faults) == 1


def test_dynamo_traces_through_a_wrapper_without_timing_it(model):
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with Rig(SimulatedCuda(), find_targets(model)) as rig:
        assert torch.equal(rig.step(compiled, TOKENS), model(TOKENS))
        assert set(counts(rig)) == {"step.execute", "model.forward"}
