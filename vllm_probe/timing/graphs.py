"""Regions inside CUDA graphs: event nodes placed at capture, read after a detail replay.

The nodes run on every replay, so only a few layers get them. The other layers leave a note that
they ran, and tally.py scales the timed calls up.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from statistics import median
from typing import Any
from weakref import WeakKeyDictionary

from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.patches import Patches
from vllm_probe.timing.steps import Forward
from vllm_probe.timing.structure import ALL_REDUCE, Seam
from vllm_probe.timing.tally import Mark
from vllm_probe.timing.tape import CLOSE, NODE_COST, OPEN, UNTIMED, Edge, current

NODE_BUDGET = 16
_COST = Edge(NODE_COST, "")


class Unsupported(Exception):
    """This device or torch cannot time events inside a graph."""


def measure_node_cost_ms(cuda: Any, device: int, work: Callable[[], object]) -> float:
    """Replay a tiny graph, and return what a pair of events reads with nothing between them."""
    # A capture that fails leaves its thread on another stream, so this has a thread of its own.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_measure_node_cost_ms, cuda, device, work).result()


def _measure_node_cost_ms(cuda: Any, device: int, work: Callable[[], object]) -> float:
    try:
        cuda.set_device(device)
        pairs = [[cuda.Event(enable_timing=True, external=True) for _ in "ab"] for _ in range(9)]
        graph = cuda.CUDAGraph()
        work()
        with cuda.graph(graph):
            for first, second in pairs:
                work()
                first.record()
                second.record()
        readings: list[float] = []
        for _ in range(5):
            graph.replay()
            cuda.synchronize()
            readings += [first.elapsed_time(second) for first, second in pairs]
    except Exception as error:
        raise Unsupported(str(error).partition("\n")[0]) from error
    return median(readings)


def choose_layers(seams: Sequence[Seam]) -> set[int]:
    """One layer of each kind, and more while the budget lasts. They are spread over the middle,
    since a stack's first and last layers are the likeliest to be unlike the rest."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for seam in seams:
        if seam.layer is not None:
            names[seam.layer].append(seam.name)
    kinds: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for layer, regions in names.items():
        kinds[tuple(sorted(regions))].append(layer)
    # Under tensor parallelism a layer also has two all-reduces.
    all_reduces = 2 * any(seam.name == ALL_REDUCE for seam in seams)
    nodes_a_round = sum(2 * (len(kind) + all_reduces) for kind in kinds)
    rounds = max(1, NODE_BUDGET // max(1, nodes_a_round))
    return {
        layers[len(layers) * (2 * turn + 1) // (2 * rounds)]
        for layers in kinds.values()
        for turn in range(rounds)
    }


class _Nodes:
    """What one graph holds. The graph has only the events' handles, so this keeps them alive."""

    def __init__(self) -> None:
        self.edges: list[tuple[Edge, Any]] = []
        self.unread: Replay | None = None


class Replay:
    """One replay on a detail forward. It stands on the tape as an edge, with a fence event."""

    def __init__(self, owner: "GraphTiming", edges: list[tuple[Edge, Any]]) -> None:
        self._owner = owner
        self._edges = edges
        self._lock = threading.Lock()
        self._before_fence_ms: list[float] | None = None
        self.fence: Any = None

    def save(self) -> None:
        """Read the nodes before the next replay overwrites them."""
        with self._lock:
            if self._before_fence_ms is not None:
                return
            self._before_fence_ms = []
            if not self.fence.query():
                self.fence.synchronize()
            events = [event for _, event in self._edges if event is not None]
            try:
                times = [event.elapsed_time(self.fence) for event in events]
                # A replay that went round our wrapper puts the nodes after the fence.
                intact = not times or min(*times, events[0].elapsed_time(self.fence)) >= 0
            except RuntimeError:
                intact = False
            if intact:
                self._before_fence_ms = times
            else:
                self._owner.overwritten += 1

    def timeline(self, host_ns: int, fence_ms: float) -> Iterator[Mark]:
        self.save()
        times = iter(self._before_fence_ms or ())
        previous_ms = None
        for edge, event in self._edges:
            if event is None:
                yield edge, host_ns, 0.0
            elif self._before_fence_ms:
                at_ms = fence_ms - next(times)
                if previous_ms is not None:
                    yield _COST, host_ns, min(at_ms, previous_ms + self._owner.node_cost_ms)
                yield edge, host_ns, at_ms
                previous_ms = at_ms


class GraphTiming:
    def __init__(
        self,
        cuda: Any,
        gate: CaptureGate,
        node_cost_ms: float,
        fault: Callable[[Exception], None],
    ) -> None:
        self.cuda = cuda
        self.gate = gate
        self.node_cost_ms = node_cost_ms
        self.fault = fault
        self.overwritten = 0
        self.layers: set[int] = set()
        self.in_timed_layer = False
        # Weak, because vLLM captures graphs to measure their memory and then discards them.
        self.graphs: WeakKeyDictionary[Any, _Nodes] = WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        """Before any capture: breakable graphs keep the bound `replay` that they found."""
        patches.wrap(self.cuda.CUDAGraph, "replay", self._wrap_replay)
        patches.wrap(self.cuda.CUDAGraph, "reset", self._wrap_reset)

    def place(self, edge: Edge) -> None:
        try:
            if self.gate.graph is None or not self.cuda.is_current_stream_capturing():
                return
            event = None
            if edge.kind != UNTIMED:
                event = self.cuda.Event(enable_timing=True, external=True)
                event.record()
            self.graphs.setdefault(self.gate.graph, _Nodes()).edges.append((edge, event))
        except Exception as error:
            self.fault(error)

    def _save_unread(self, nodes: _Nodes) -> None:
        replay, nodes.unread = nodes.unread, None
        try:
            if replay:
                replay.save()
        except Exception as error:
            self.fault(error)

    def _wrap_reset(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(reset)
        def forgetting_reset(graph: Any) -> Any:
            if nodes := self.graphs.pop(graph, None):
                self._save_unread(nodes)
            return reset(graph)

        return forgetting_reset

    def _wrap_replay(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(replay)
        def timed_replay(graph: Any) -> Any:
            nodes = self.graphs.get(graph)
            if nodes is None:
                return replay(graph)
            if nodes.unread:
                self._save_unread(nodes)
            result = replay(graph)
            forward = current.get()
            if isinstance(forward, Forward) and forward.detail:
                self._attach(forward, nodes)
            return result

        return timed_replay

    def _attach(self, forward: Forward, nodes: _Nodes) -> None:
        sample = Replay(self, nodes.edges)
        forward.mark(sample)
        if forward.marks and forward.marks[-3] is sample:
            sample.fence = forward.marks[-1]
            # A piece without events has nothing to overwrite, so its next replay need not wait.
            if any(event is not None for _, event in nodes.edges):
                nodes.unread = sample


class GraphRegion:
    """A seam's region while graphs are captured. Outside a capture it does nothing."""

    def __init__(self, graphs: GraphTiming, seam: Seam, alias: str | None) -> None:
        self._graphs = graphs
        self._layer = seam.layer
        self._shared = seam.name == ALL_REDUCE
        self._opening = Edge(OPEN, seam.name, alias, in_graph=True)
        self._closing = Edge(CLOSE, seam.name, alias, in_graph=True)
        self._untimed = Edge(UNTIMED, seam.name)

    def __enter__(self) -> None:
        graphs = self._graphs
        # A seam that all layers share, the all-reduce, goes with the layer entered last.
        if not self._shared:
            graphs.in_timed_layer = self._layer in graphs.layers
        graphs.place(self._opening if graphs.in_timed_layer else self._untimed)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._graphs.in_timed_layer and error is None:
            self._graphs.place(self._closing)
