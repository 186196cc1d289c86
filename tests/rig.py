"""The probe around a stand-in for vLLM's worker: the timing alone, or the whole agent."""

import gzip
import json
import os
from functools import partial
from time import perf_counter_ns
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

import vllm_probe
from vllm_probe.adapters import device, table
from vllm_probe.adapters.model_calls import time_model_calls
from vllm_probe.adapters.patches import PATCHES, Patches
from vllm_probe.adapters.v1_steps import wrap_steps
from vllm_probe.agent import agent as agents
from vllm_probe.agent import log
from vllm_probe.agent.launch import Identity
from vllm_probe.agent.metrics.exposition import StateCollector
from vllm_probe.agent.records import RowReader
from vllm_probe.agent.segment import Segment
from vllm_probe.formats import layout
from vllm_probe.stalls.garbage import GcLog
from vllm_probe.timing import graphs
from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.ring import HEAD, ROWS, TAIL, Batch
from vllm_probe.timing.steps import EXECUTE_EDGE, Steps
from vllm_probe.timing.tape import make_timer


def read_series(folder, series):
    lines = []
    for path in layout.series_files(folder, series):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        lines += data.split(b"\n")[:-1]
    return [json.loads(line) for line in lines]


def forget_settings():
    """As if the program had just started."""
    vllm_probe._manual.cache_clear()
    vllm_probe._timers.clear()
    log._lines.restart()
    log.warn_once.cache_clear()


def decode_step(requests=8):
    """A scheduler's output for one token of each request."""
    names = [f"request-{index}" for index in range(requests)]
    return SimpleNamespace(
        total_num_scheduled_tokens=requests,
        num_scheduled_tokens=dict.fromkeys(names, 1),
        scheduled_new_reqs=[],
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=names, num_computed_tokens=[100] * requests, num_output_tokens=[5] * requests
        ),
        scheduled_spec_decode_tokens={},
        scheduled_encoder_inputs={},
    )


class Rig:
    """The timing and the records, with no thread or file. `cuda` is torch.cuda or a simulation."""

    def __init__(self, cuda, targets=(), detail_every=1, clock=None):
        self.cuda, self.targets = cuda, list(targets)
        self.faults, self.lost, self.overwritten = [], [], 0
        self.patches, self.gate = Patches(), CaptureGate()
        clock = clock or CudaClock(cuda, 0)
        self.patches.apply(table.END_CAPTURE, self.gate.wrap_end, cuda.CUDAGraph)
        self.patches.apply(
            table.BEGIN_CAPTURE, partial(self.gate.wrap_begin, clock), cuda.CUDAGraph
        )
        self.steps = Steps(
            Segment.private().ring,
            clock,
            self.gate,
            detail_every=detail_every,
            before_work=bool,
            layers_failed=self.faults.append,
        )
        self.layers = LayerWrappers(self.targets, lambda target: make_timer(target.name))
        self.steps.time_layers(self.layers)
        self.gc = GcLog()
        identity = Identity.of_this_process("run", "worker", None)
        self.reader = RowReader(self.steps, identity, self.gc, row_regions=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.patches.undo()

    def time_graphs(self, work):
        """Returns the wrappers to have installed during capture."""
        cost_ms = graphs.measure_node_cost_ms(self.cuda, 0, work)
        self.graphs = graphs.GraphTiming(
            self.cuda, self.gate, cost_ms, self.faults.append, self._count_overwritten
        )
        self.patches.apply(table.REPLAY_GRAPH, self.graphs.wrap_replay, self.cuda.CUDAGraph)
        self.patches.apply(table.RESET_GRAPH, self.graphs.wrap_reset, self.cuda.CUDAGraph)
        self.graphs.choose_among(self.targets)
        return LayerWrappers(
            self.targets, lambda target: graphs.GraphRegion(self.graphs, target, None)
        )

    def step(self, call, *args):
        self.steps.begin(Batch("decode", 1, 0, 1), perf_counter_ns())
        result = self.steps.run(
            EXECUTE_EDGE, self.steps.run_model, (None, None, call, args, {}), {}
        )
        self.steps.finish()
        return result

    def read(self):
        """The records of the finished forwards. `lost` gets an error or None for each other."""
        finished = []
        try:
            self.reader.read(finished, ROWS)
        except Exception as error:
            self.lost.append(error)
            self.reader.skip_all()
        else:
            self.lost += [None] * self.reader.lost
        self.reader.lost = 0
        return [msgspec.to_builtins(record) for _, record in finished]

    def _count_overwritten(self):
        self.overwritten += 1


def _raise(error):
    raise error


class _Model:
    def __call__(self, call, args, positions):
        return call(*args)


class ProbedWorker:
    """The whole probe, with its threads and files, on a worker that has vLLM's two step methods.

    `settings` are the variables' names after BI100_PROFILE_.
    """

    model_config = None

    def __init__(self, clock, directory, flags=None, steps_ahead=None, **settings):
        variables = {
            name: value for name, value in os.environ.items() if "BI100_PROFILE" not in name
        }
        variables |= {f"BI100_PROFILE_{name}": str(value) for name, value in settings.items()}
        variables |= {"BI100_PROFILE": "1", "BI100_PROFILE_DIR": str(directory)}
        self._environment = patch.dict(os.environ, variables, clear=True)
        self._environment.start()
        forget_settings()
        self.agent = agents.join(vllm_probe._manual().settings, "worker", flags or {})
        process = self.agent.identity.process
        process.tp_rank = process.pp_rank = process.dp_rank = 0
        self.recorder = device.start_recording(self.agent, clock, steps_ahead)
        self.agent.announce()
        self.model, self.output = _Model(), decode_step()
        self._positions = SimpleNamespace(shape=(8,))
        wrap_steps(self, self.recorder, Patches())
        time_model_calls(self, self.recorder.steps)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        agents.leave()
        PATCHES.undo()
        self._environment.stop()
        forget_settings()

    def execute_model(self, output, call, args):
        self._result = self.model(call, args, positions=self._positions)

    def sample_tokens(self):
        return self._result

    def step(self, call, *args):
        self.execute_model(self.output, call, args)
        return self.sample_tokens()

    @property
    def folder(self):
        return self.agent.folder.path

    @property
    def unread(self):
        cells = self.recorder.steps.ring.cells
        return cells[HEAD] - cells[TAIL]

    def on_agent_thread(self, call):
        return self.agent.thread.call(self.agent.features.state, call)

    def export(self):
        """Have what the device has finished read, without waiting for the next batch."""
        self.on_agent_thread(self.agent.export_now)

    def wait_for_files(self):
        self.agent.folder.call(self.agent.features.files, bool, 60)

    def save(self):
        """Have what the device has finished read and written, and wait for that."""
        self.export()
        self.agent.peers.wait_until_saved([self.agent.peers.own])
        self.wait_for_files()

    def scrape(self):
        """The text of /metrics, once the agent has caught up."""
        self.on_agent_thread(self.agent.state.publish)
        return StateCollector(self.agent.readings, _raise).text()

    def features_off(self):
        return [name for name, each in vars(self.agent.features).items() if not each.on]

    def records(self):
        self.save()
        return read_series(self.folder, layout.RECORDS)

    def bundles(self):
        return [json.loads(path.read_text()) for path in self.folder.glob(layout.BUNDLES)]

    def metric(self, name, *labels):
        """As a scrape would find it once the agent has caught up."""
        self.on_agent_thread(self.agent.state.publish)
        rows = self.agent.peers.own.state().metrics
        return sum(row.value for row in rows if (row.name, tuple(row.labels)) == (name, labels))
