"""The timing core wired as a worker wires it, without vLLM, threads or sinks."""

from time import perf_counter_ns
from types import SimpleNamespace

from vllm_probe.timing import graphs
from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.layers import LayerWrappers, timed
from vllm_probe.timing.patches import Patches
from vllm_probe.timing.reader import Reader
from vllm_probe.timing.steps import Batch, Steps
from vllm_probe.timing.tape import EXECUTE, MODEL, make_timer


class Rig:
    """`cuda` is torch.cuda or a simulation of it."""

    def __init__(self, cuda, seams=(), detail_every=1):
        self.cuda, self.seams = cuda, list(seams)
        self.faults, self.lost = [], []
        self.patches, self.gate = Patches(), CaptureGate()
        clock = CudaClock(cuda, 0)
        self.gate.install(clock, self.patches)
        marker = SimpleNamespace(enter=lambda *_: None, leave=bool)
        gc = SimpleNamespace(total_ns=0, step=None)
        self.steps = Steps(clock, marker, gc, detail_every, self.faults.append)
        self.steps.layers = LayerWrappers(self.seams, lambda seam: make_timer(seam.name))
        self.reader = Reader(self.steps, 0, {}, self.lost.append)
        self._execute, self._model = make_timer(EXECUTE), make_timer(MODEL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.patches.undo()

    def time_graphs(self, work):
        """Returns the wrappers to have installed during capture."""
        cost_ms = graphs.measure_node_cost_ms(self.cuda, 0, work)
        self.graphs = graphs.GraphTiming(self.cuda, self.gate, cost_ms, self.faults.append)
        self.graphs.install(self.patches)
        self.graphs.layers = graphs.choose_layers(self.seams)
        return LayerWrappers(self.seams, lambda seam: graphs.GraphRegion(self.graphs, seam, None))

    def step(self, call, *args):
        forward = self.steps.begin(Batch("decode", 1, 0, 1), perf_counter_ns())
        result = self.steps.run(forward, self._execute, timed(call, self._model), args, {})
        self.steps.finish(forward)
        return result

    def read(self):
        records = []
        with self.gate.lock:
            while self.gate.graph is None and (finished := self.reader.read()):
                records.append(finished[1])
        return records
