from types import SimpleNamespace

import pytest
import torch
from torch import nn

from vllm_probe.crash import classify_crash, detect_anomaly_context
from vllm_probe.crash.nan import NanCheck

NAN, INF = float("nan"), float("inf")


class Step(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x, output=None):
        return self.function(x)


def model(**steps):
    chain = nn.Sequential()
    for name, step in steps.items():
        chain.add_module(name, step if isinstance(step, nn.Module) else Step(step))
    return chain


def first_bad(network, tokens=4):
    check = NanCheck(network)
    check.install()
    check.begin(tokens)
    network(torch.ones(4, 3))
    return check.first_bad_module()


def with_last_row(value):
    return lambda x: torch.cat([x[:-1], torch.full((1, 3), value)])


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_the_innermost_first_module_is_named(value):
    network = model(a=Step(), layer=model(attn=Step(), mlp=with_last_row(value)), z=Step())
    assert first_bad(network) == "layer.mlp"


def test_it_does_not_cry_wolf():
    assert first_bad(model(pad=with_last_row(NAN), z=lambda x: x[None]), tokens=3) is None
    assert first_bad(model(logits_processor=with_last_row(-INF))) is None
    assert first_bad(model(large=lambda x: x.half() * 65_000)) is None
    assert first_bad(model(odd=lambda x: (None, x.long(), x[:0], "a", x.to_sparse()))) is None
    assert first_bad(model(logits_processor=with_last_row(NAN))) == "logits_processor"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (None, x),
        lambda x: SimpleNamespace(tensors={"hidden": x}),
        lambda x: x.to(torch.float8_e4m3fn),
    ],
)
def test_outputs_of_other_forms(wrap):
    assert first_bad(model(a=lambda x: wrap(x * NAN))) == "a"


def test_a_module_that_fills_a_buffer():
    step = Step(lambda _: None)
    check = NanCheck(step)
    check.install()
    check.begin(1)
    step(None, output=torch.tensor([NAN]))
    assert check.first_bad_module() == "Step"


def test_it_is_inert_outside_a_forward_under_dynamo_and_once_removed():
    network = model(a=lambda x: x * NAN)
    check = NanCheck(network)
    check.install()
    network(torch.ones(1))
    assert check.first_bad_module() is None
    check.begin(1)
    torch.compile(network, backend="eager", fullgraph=True)(torch.ones(1))
    assert check.first_bad_module() is None
    check.remove()
    assert not network.a._forward_hooks


def test_anomaly_context_raises_at_the_module_and_restores():
    network = model(a=Step(), b=lambda x: x * NAN, c=Step())
    with (
        pytest.raises(RuntimeError, match="module b ") as caught,
        detect_anomaly_context(network) as enabled,
    ):
        assert enabled
        with detect_anomaly_context():
            pass
        assert torch.is_anomaly_enabled()
        network(torch.ones(1))
    assert classify_crash(caught.value) == "nan"
    assert not torch.is_anomaly_enabled()
    assert network(torch.ones(1)).isnan().all()
