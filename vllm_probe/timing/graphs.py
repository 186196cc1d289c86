"""Regions inside CUDA graphs: event nodes placed at capture, read after a detail replay.

The nodes run on every replay, so only a few layers get them. The other layers leave a note that
they ran, and tally.py scales the timed calls up.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from statistics import median
from typing import Any

from vllm_probe.formats.names import ALL_REDUCE
from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.steps import ForwardTape, Steps
from vllm_probe.timing.structure import Target
from vllm_probe.timing.tape import CLOSE, NODE_COST, OPEN, UNTIMED, Edge, Mark, current

NODE_BUDGET = 16
_COST = Edge(NODE_COST, "")
# Kept on the graph itself, so that they go when vLLM discards it, with no callback of ours.
_NODES = "_vllm_probe_nodes"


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


def _layers_by_kind(targets: Sequence[Target]) -> dict[tuple[tuple[str, str], ...], list[int]]:
    """Layers are of one kind if they have the same regions, in the same variants."""
    regions: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for target in targets:
        if target.layer is not None:
            regions[target.layer].append((target.name, target.variant))
    kinds = defaultdict(list)
    for layer, own in regions.items():
        kinds[tuple(sorted(own))].append(layer)
    return kinds


def choose_layers(targets: Sequence[Target]) -> set[int]:
    """One layer of each kind, and more while the budget lasts. They are spread over the middle,
    since a stack's first and last layers are the likeliest to be unlike the rest."""
    kinds = _layers_by_kind(targets)
    # Under tensor parallelism a layer also has two all-reduces.
    all_reduces = 2 * any(target.name == ALL_REDUCE for target in targets)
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


def nodes_of(graph: Any) -> _Nodes | None:
    return getattr(graph, _NODES, None)


class Replay:
    """One replay on a detail forward. It stands on the tape in place of an edge.

    The nodes are read against `fence`, an event of their own class recorded just after the replay.
    """

    def __init__(self, owner: "GraphTiming", edges: list[tuple[Edge, Any]], fence: Any) -> None:
        self._owner = owner
        self._edges = edges
        self._lock = threading.Lock()
        self._before_fence_ms: list[float] | None = None
        self.fence = fence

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
                self._owner.on_overwritten()

    def timeline(self, host_ns: int, fence_ns: int) -> Iterator[Mark]:
        self.save()
        times = iter(self._before_fence_ms or ())
        previous_ns = None
        node_cost_ns = round(self._owner.node_cost_ms * 1e6)
        for edge, event in self._edges:
            if event is None:
                yield edge, host_ns, 0
            elif self._before_fence_ms:
                at_ns = fence_ns - round(next(times) * 1e6)
                if previous_ns is not None:
                    yield _COST, host_ns, min(at_ns, previous_ns + node_cost_ns)
                yield edge, host_ns, at_ns
                previous_ns = at_ns


class GraphTiming:
    """Places event nodes in graphs as they are captured, and reads them after a detail replay."""

    def __init__(
        self,
        cuda: Any,
        gate: CaptureGate,
        node_cost_ms: float,
        fault: Callable[[Exception], None],
        on_overwritten: Callable[[], object],
    ) -> None:
        self.cuda = cuda
        self.gate = gate
        self.node_cost_ms = node_cost_ms
        self.on = True
        self._fault = fault
        self.on_overwritten = on_overwritten
        self.layers: set[int] = set()
        self.layer_kinds: dict[int | None, int] = {}
        # Regions of timed layers that have begun and not ended, in this graph or an earlier piece.
        self.open_regions = 0
        # The graphs that the last detail forward replayed.
        self._replayed: weakref.WeakSet[_Nodes] = weakref.WeakSet()

    def choose_among(self, targets: Sequence[Target]) -> None:
        """Choose the layers to time. Call it before making their regions."""
        self.layers = choose_layers(targets)
        kinds = enumerate(_layers_by_kind(targets).values())
        self.layer_kinds = {layer: kind for kind, layers in kinds for layer in layers}

    def fault(self, error: Exception) -> None:
        """Turn graph timing off: a graph with some of its nodes would read as a smaller model."""
        self.on = False
        self._fault(error)

    def in_timed_layer(self) -> bool:
        """A layer's all-reduce is inside or just after its blocks. Another graph's is not its."""
        nodes = nodes_of(self.gate.graph)
        events = (
            e for edge, e in reversed(nodes.edges if nodes else ()) if edge.name != ALL_REDUCE
        )
        return self.open_regions > 0 or next(events, None) is not None

    def place(self, edge: Edge) -> None:
        try:
            graph = self.gate.graph
            if not self.on or graph is None or not self.cuda.is_current_stream_capturing():
                return
            event = None
            if edge.kind != UNTIMED:
                event = self.cuda.Event(enable_timing=True, external=True)
                event.record()
            vars(graph).setdefault(_NODES, _Nodes()).edges.append((edge, event))
        except Exception as error:
            self.fault(error)

    def _save_unread(self, nodes: _Nodes) -> None:
        replay, nodes.unread = nodes.unread, None
        try:
            if replay:
                replay.save()
        except Exception as error:
            self.fault(error)

    def _save_replayed(self, steps: Steps) -> None:
        """Wait for a detail forward's replays before the next model call, and not inside it."""
        steps.before_model = None
        while self._replayed:
            self._save_unread(self._replayed.pop())

    def wrap_reset(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(reset)
        def forgetting_reset(graph: Any) -> Any:
            if nodes := vars(graph).pop(_NODES, None):
                self._save_unread(nodes)
            return reset(graph)

        return forgetting_reset

    def wrap_replay(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap it before any capture: breakable graphs keep the bound `replay` that they found."""

        @wraps(replay)
        def timed_replay(graph: Any) -> Any:
            nodes = nodes_of(graph)
            if nodes is None or not self.on:
                return replay(graph)
            if nodes.unread:
                self._save_unread(nodes)
            result = replay(graph)
            tape = current.get()
            if isinstance(tape, ForwardTape) and tape.detail:
                self._attach(tape, nodes)
            return result

        return timed_replay

    def _attach(self, tape: ForwardTape, nodes: _Nodes) -> None:
        try:
            sample = Replay(self, nodes.edges, self.cuda.Event(enable_timing=True))
            sample.fence.record()
        except Exception as error:
            tape.error = error
            return
        tape.mark(sample)
        # A piece without events has nothing to overwrite, so its next replay need not wait.
        if any(event is not None for _, event in nodes.edges):
            nodes.unread = sample
            self._replayed.add(nodes)
            tape.steps.before_model = partial(self._save_replayed, tape.steps)


class GraphRegion:
    """A target's region while graphs are captured. Outside a capture it does nothing."""

    def __init__(self, graphs: GraphTiming, target: Target, alias: str | None) -> None:
        self._graphs = graphs
        self._layer = target.layer
        self._shared = target.name == ALL_REDUCE
        self._timed = False
        layer_kind = graphs.layer_kinds.get(target.layer, 0)
        self._opening = Edge(OPEN, target.name, alias, True, layer_kind)
        self._closing = Edge(CLOSE, target.name, alias, True, layer_kind)
        self._untimed = Edge(UNTIMED, target.name, None, True, layer_kind)

    def __enter__(self) -> None:
        graphs = self._graphs
        self._timed = graphs.in_timed_layer() if self._shared else self._layer in graphs.layers
        graphs.open_regions += self._timed
        graphs.place(self._opening if self._timed else self._untimed)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._graphs.open_regions -= self._timed
        if self._timed and error is None:
            self._graphs.place(self._closing)
