"""Regions inside graphs, on the simulated device."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

from tests.rig import Rig
from tests.simulated_cuda import NODE_MS, SimulatedCuda, _Graph
from vllm_probe.timing import graphs
from vllm_probe.timing.structure import Target

LAYERS = 12


class Model:
    """Attention takes 0.3 ms, 0.2 of it in the kernel; an MLP 0.5, and then 0.1 to all-reduce."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.run_kernel = lambda call: call()
        self.group = SimpleNamespace(forward=partial(cuda.kernel, 0.1))
        self.targets, self.blocks = [Target(self.group, "forward", "tp.all_reduce")], []
        for layer in range(LAYERS):
            kernel = SimpleNamespace(forward=partial(cuda.kernel, 0.2))
            attention = SimpleNamespace(forward=partial(self.attend, kernel))
            mlp = SimpleNamespace(forward=self.feed_forward)
            self.blocks += [attention, mlp]
            self.targets += [
                Target(kernel, "forward", "full_attn.attention", layer),
                Target(attention, "forward", "layer.full_attn", layer),
                Target(mlp, "forward", "layer.mlp", layer),
            ]

    def attend(self, kernel):
        self.cuda.kernel(0.05)
        self.run_kernel(lambda: kernel.forward())
        self.cuda.kernel(0.05)

    def feed_forward(self):
        self.cuda.kernel(0.5)
        self.group.forward()

    def __call__(self):
        for block in self.blocks:
            block.forward()


@pytest.fixture
def bench():
    cuda = SimulatedCuda()
    model = Model(cuda)
    with Rig(cuda, model.targets) as rig:
        wrappers = rig.time_graphs(partial(cuda.kernel, 0.01))

        def capture():
            graph = cuda.CUDAGraph()
            wrappers.install()
            with cuda.graph(graph):
                model()
            wrappers.remove()
            return graph

        cuda.waits = 0
        yield SimpleNamespace(cuda=cuda, model=model, rig=rig, wrappers=wrappers, capture=capture)


def read(bench):
    bench.cuda.run()
    return [record["regions"] for record in bench.rig.read()]


def assert_true_times(regions, tolerance_ms=1e-4):
    self_ms = {
        "layer.full_attn": 0.1,
        "full_attn.attention": 0.2,
        "layer.mlp": 0.5,
        "tp.all_reduce": 0.1,
    }
    for name, each_ms in self_ms.items():
        assert regions[name]["count"] == LAYERS
        assert regions[name]["self_ms"] == pytest.approx(LAYERS * each_ms, abs=tolerance_ms)
    assert regions["layer.mlp"]["total_ms"] == pytest.approx(LAYERS * 0.6, abs=tolerance_ms)
    whole_ms = sum(region["self_ms"] for region in regions.values())
    assert whole_ms == pytest.approx(regions["step.execute"]["total_ms"], abs=tolerance_ms)


def test_a_few_layers_are_timed_and_scaled_up_without_the_nodes_cost(bench):
    graph = bench.capture()
    bench.rig.step(graph.replay)
    (regions,) = read(bench)
    nodes = sum(isinstance(node, bench.cuda.Event) for node in graph.nodes)
    assert_true_times(regions)
    assert 0 < nodes <= graphs.NODE_BUDGET
    assert regions["layer.mlp"]["timed_count"] == len(bench.rig.graphs.layers)
    assert regions["model.forward"]["self_ms"] == pytest.approx(nodes * NODE_MS, abs=1e-4)
    assert bench.cuda.waits == 0


def test_only_the_replay_after_a_detail_forward_waits(bench):
    graph = bench.capture()
    bench.rig.step(graph.replay)
    bench.rig.steps.detail_every = 0
    for _ in range(5):
        bench.rig.step(graph.replay)
    detailed, *plain = read(bench)
    assert_true_times(detailed)
    assert [set(regions) for regions in plain] == [{"step.execute", "model.forward"}] * 5
    assert bench.cuda.waits == 1


def test_that_wait_is_over_before_the_next_model_call_is_timed(bench):
    graph, waits = bench.capture(), []
    for _ in range(2):
        bench.rig.step(lambda: (waits.append(bench.cuda.waits), graph.replay()))
    assert (waits, bench.cuda.waits) == ([0, 1], 1)


def test_layers_that_their_nodes_slow_down_are_not_scaled_beyond_the_whole(bench):
    for layer in bench.rig.graphs.layers:
        bench.model.blocks[2 * layer + 1].forward = partial(bench.cuda.kernel, 0.9)
    bench.rig.step(bench.capture().replay)
    (regions,) = read(bench)
    whole_ms = sum(region["self_ms"] for region in regions.values())
    assert whole_ms == pytest.approx(regions["step.execute"]["total_ms"], abs=1e-4)


def test_one_graph_replayed_twice_in_a_forward_counts_twice(bench):
    graph = bench.capture()
    bench.rig.step(lambda: (graph.replay(), graph.replay()))
    assert read(bench)[0]["layer.mlp"]["self_ms"] == pytest.approx(2 * LAYERS * 0.5, abs=1e-4)


@pytest.mark.parametrize("finished", [True, False])
def test_a_sample_that_was_overwritten_is_not_reported(bench, finished):
    graph = bench.capture()
    bench.rig.step(graph.replay)
    bench.cuda.run()
    _Graph.replay(graph)
    bench.cuda.run(None if finished else 0)
    assert set(bench.rig.read()[0]["regions"]) == {"step.execute", "model.forward"}
    assert bench.rig.overwritten == 1


def test_discarded_and_reset_graphs_are_forgotten(bench):
    kept, discarded = bench.capture(), bench.capture()
    bench.rig.step(discarded.replay)
    references = [weakref.ref(each) for each in (discarded, graphs.nodes_of(discarded))]
    del discarded
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert_true_times(read(bench)[0])
    assert graphs.nodes_of(kept).edges
    kept.reset()
    assert graphs.nodes_of(kept) is None


def test_a_region_may_begin_in_one_piece_and_end_in_another(bench):
    pieces, capturing = [], []

    def begin():
        capturing.append(bench.cuda.CUDAGraph())
        capturing[-1].capture_begin()

    def end():
        capturing[-1].capture_end()
        pieces.append(capturing[-1].replay)

    bench.model.run_kernel = lambda call: (end(), call(), pieces.append(call), begin())
    bench.wrappers.install()
    begin()
    bench.model()
    end()
    bench.wrappers.remove()
    bench.rig.step(lambda: [piece() for piece in pieces])
    (regions,) = read(bench)
    # The node that opens the region is the last of its piece, so its cost cannot be told apart.
    assert_true_times(regions, tolerance_ms=LAYERS * NODE_MS * 1.01)
    assert "timed_count" not in regions["full_attn.attention"]


def test_a_drafters_all_reduce_is_not_taken_for_the_last_layers(bench):
    target, draft = bench.cuda.CUDAGraph(), bench.cuda.CUDAGraph()
    bench.rig.graphs.layers = {LAYERS - 1}
    bench.wrappers.install()
    with bench.cuda.graph(target):
        bench.model()
        bench.model.group.forward()
    with bench.cuda.graph(draft):
        bench.model.group.forward()
    bench.wrappers.remove()
    assert [graphs.nodes_of(each).edges[-1][1] is None for each in (target, draft)] == [False, True]


def test_a_device_that_drops_external_is_found_out():
    cuda = SimulatedCuda(external_events=False)
    with pytest.raises(graphs.Unsupported, match="invalid resource handle"):
        graphs.measure_node_cost_ms(cuda, 0, partial(cuda.kernel, 0.01))


def test_every_kind_of_layer_is_among_those_timed():
    names = ["layer.full_attn" if layer % 4 == 3 else "layer.gdn" for layer in range(48)]
    targets = [
        Target(None, "", n, layer) for layer, name in enumerate(names) for n in (name, "layer.moe")
    ]
    chosen = graphs.choose_layers(targets)
    assert {names[layer] for layer in chosen} == {"layer.full_attn", "layer.gdn"}
    assert 4 * len(chosen) <= graphs.NODE_BUDGET
    assert not chosen & {0, 47}
