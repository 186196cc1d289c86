"""Run by vLLM's Python: its real graph classes capture and replay on the simulated device.

A CPU server never reaches them. This records one replay of each kind.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import forward_context
from vllm.compilation import breakable_cudagraph, cuda_graph
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu import cudagraph_utils

from tests.simulated_cuda import SimulatedCuda
from tests.transformer import Transformer
from vllm_probe.adapters import device, model, regions
from vllm_probe.adapters.startup import start_agent
from vllm_probe.adapters.steps import wrap_whole_step
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.ring import Batch

cuda = SimulatedCuda()
INPUTS = {"positions": torch.arange(8)}


class Model(Transformer):
    """Each of its six layers takes 1 ms in the attention kernel and 2 ms in the MLP."""

    def __init__(self):
        super().__init__(layers=6, hidden=128)
        for layer in self.layers:
            attention = layer.self_attn.attn
            attention.impl.forward = lambda *_: cuda.kernel(1)
            attention.forward = lambda query, own=attention: self.attend(own, query)
            layer.mlp.down_proj.register_forward_hook(lambda *_: cuda.kernel(2))

    def attend(self, attention, query):
        capture = breakable_cudagraph.BreakableCUDAGraphCapture.current()
        (capture.add_eager if capture else lambda call: call())(lambda: attention.impl.forward())
        return query

    def forward(self, positions):
        super().forward(positions)
        # vLLM takes weak references to a graph's tensors, with a CUDA operator.
        return []


class Worker:
    local_rank = 0
    model_config = SimpleNamespace(enforce_eager=False)
    compile_or_warm_up_model = None

    def __init__(self):
        network = Model()
        self.model_runner = SimpleNamespace(model=network, get_model=lambda: network)


def in_mode(mode, call):
    context = SimpleNamespace(cudagraph_runtime_mode=mode, batch_descriptor=8)
    with forward_context.override_forward_context(context):
        return call()


def v1_full(runner):
    runner.model = cuda_graph.CUDAGraphWrapper(runner.model, VllmConfig(), CUDAGraphMode.FULL)
    in_mode(CUDAGraphMode.FULL, lambda: runner.model(**INPUTS))
    return lambda: in_mode(CUDAGraphMode.FULL, lambda: runner.model(**INPUTS))


def manager_of(runner):
    manager = runner.cudagraph_manager = object.__new__(cudagraph_utils.CudaGraphManager)
    manager.vllm_config, manager.breakable_cg_runner = VllmConfig(), None
    return manager


def v2_full(runner):
    shape = cudagraph_utils.BatchExecutionDescriptor(CUDAGraphMode.FULL, 8, 8)
    manager, graph = manager_of(runner), cuda.CUDAGraph()
    with cuda.graph(graph):
        runner.model(**INPUTS)
    manager.graphs = {shape: graph}
    return lambda: manager.run_fullgraph(shape)


def v2_breakable(runner):
    manager = manager_of(runner)
    manager.use_breakable_cg = True
    manager.init_breakable_cg_runner(runner.model)

    def call():
        in_mode(CUDAGraphMode.PIECEWISE, lambda: manager.run_pw_graph(runner.model, INPUTS))

    call()
    return call


def main():
    agent = start_agent("worker", None)
    recorder = device.start_recording(agent, CudaClock(cuda, 0))
    model.time_graphs(recorder, cuda, node_cost_ms=0.002)
    for capture in (v1_full, v2_full, v2_breakable):
        worker = Worker()
        watch = model.ModelWatch(worker, agent, recorder)
        watch.after("load_model")
        with watch.starting_up():
            replay = capture(worker.model_runner)
        watch.after("compile_or_warm_up_model")
        cuda.run()
        wrap_whole_step(recorder, lambda _: Batch("decode", 5, 0, 5), replay)()
        cuda.run()
        agent.thread.call(agent.features.records, agent.exporter.export)


if __name__ == "__main__":
    with (
        patch.multiple(torch.cuda, CUDAGraph=cuda.CUDAGraph, graph=cuda.graph),
        patch.multiple(cuda_graph, capture_pool=lambda *_: nullcontext(), current_stream=bool),
        patch.multiple(breakable_cudagraph, capture_pool=lambda *_: nullcontext()),
        patch("vllm.platforms.current_platform.get_global_graph_pool"),
        patch("torch.accelerator.empty_cache"),
        # There are no process groups.
        patch.object(regions, "_outer_targets", return_value=()),
    ):
        main()
