"""Reads a trace of torch's profiler: the device's kernels, and what the host was doing for each."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from vllm_probe.analysis.read.archives import unpack
from vllm_probe.analysis.read.blocks import first_bytes
from vllm_probe.analysis.read.errors import STDIN, InputError, name_of
from vllm_probe.analysis.read.paths import holds_launch, server_directories
from vllm_probe.analysis.read.trace_events import Event, read_events
from vllm_probe.formats.capture import TraceFacts
from vllm_probe.formats.reading import UnreadableError, parse_saved

_TRACE_START = re.compile(
    rb'\s*(?:\{.*?"(?:traceEvents|schemaVersion|deviceProperties)"\s*:|\[\s*\{[^{}]*"ph"\s*:)',
    re.DOTALL,
)
_TRACE_NAMES = ("*.trace.json", "*.trace.json.gz")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_OPERATOR, _ANNOTATION = "cpu_op", "user_annotation"
_CATEGORIES = frozenset((*_ON_DEVICE, *_LAUNCHES, _OPERATOR, _ANNOTATION))


class Kernel(msgspec.Struct, gc=False):
    """Work on the device. On a CPU, an operator that no other has called."""

    start_us: float
    duration_us: float
    name: str
    # When the host launched it, or the graph that holds it. None if the trace does not say.
    launch_us: float | None
    # The operator that launched it, such as `aten::mm`; or empty.
    operator: str = ""
    in_graph: bool = False
    # Dividing a trace into steps sets these: the part of its duration that counts for other
    # kernels, and the time just before it in which none ran.
    overlap_us: float = 0.0
    idle_us: float = 0.0

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class Span(NamedTuple):
    """An annotation on the host."""

    start_us: float
    end_us: float
    name: str


@dataclass
class Trace:
    name: str
    rank: int | None
    gpu_name: str | None
    # False for a model that runs on the CPU.
    on_gpu: bool
    # Both are in order of their start.
    kernels: list[Kernel]
    annotations: list[Span]
    # Only a capture has these.
    facts: TraceFacts | None
    notes: list[str] = field(default_factory=list)


def find_traces(paths: Sequence[str]) -> list[Path]:
    """The traces that PATHs stand for, or none if they stand for records or logs."""
    found = {path: _traces_at(Path(path)) for path in paths}
    others = [path for path, traces in found.items() if not traces]
    if others and len(others) < len(found):
        if others[0] != STDIN and not Path(others[0]).exists():
            raise InputError(f"{others[0]} does not exist.")
        raise InputError(
            f"{others[0]} is not a torch profiler trace, and another input is. Give either traces, "
            "or launch folders and logs."
        )
    return list(dict.fromkeys(trace for traces in found.values() for trace in traces))


def _traces_at(path: Path) -> list[Path]:
    if unpacked := unpack(path):
        found = [trace for name in _TRACE_NAMES for trace in unpacked.folder.rglob(name)]
        return [] if server_directories(path) else sorted(found)
    if path.is_dir() and str(path) != STDIN:
        if holds_launch(path):
            return []
        return sorted(found for name in _TRACE_NAMES for found in path.glob(name))
    if any(map(path.match, _TRACE_NAMES)) and path.exists():
        return [path]
    start = first_bytes(path)
    return [path] if _TRACE_START.match(start) and b"bi100-profile-event" not in start else []


def read_trace(path: Path) -> Trace:
    name = name_of(path)
    contents = read_events(path, name, _CATEGORIES)
    by_category = contents.events
    events = [event for category in _ON_DEVICE for event in by_category.pop(category, ())]
    on_gpu = bool(events or contents.devices or by_category[_LAUNCHES[0]])
    # A process has one GPU, and one thread that runs the model.
    events, place = (events, "pid") if on_gpu else (by_category.pop(_OPERATOR, []), "tid")
    places = Counter(map(attrgetter(place), events))
    busiest = max(places, key=places.__getitem__, default=None)
    events = [event for event in events if getattr(event, place) == busiest]
    kernels = _kernels(events, by_category) if on_gpu else _outermost_operators(events)
    spans = [
        Span(event.start_us, event.start_us + event.duration_us, event.name)
        for event in _in_order(by_category[_ANNOTATION])
    ]
    cards = [each for each in contents.devices if each.id == busiest]
    trace = Trace(
        name,
        contents.rank,
        next((each.name for each in cards or contents.devices), None) or None,
        on_gpu,
        kernels,
        spans,
        _facts(contents.facts, name),
    )
    if on_gpu and len(places) > 1:
        trace.notes.append(f"{name} has kernels on {len(places)} GPUs. Only the busiest is read.")
    return trace


def _facts(text: bytes, name: str) -> TraceFacts | None:
    try:
        return parse_saved(TraceFacts, text) if text else None
    except UnreadableError as error:
        raise InputError(f"Cannot read the probe's part of {name}: {error}.") from error


def _taken(events: list[Event]) -> Iterator[Event]:
    """Empty a list in order, so that each event is freed as what replaces it is made."""
    events.reverse()
    while events:
        yield events.pop()


def _in_order(events: list[Event]) -> Iterator[Event]:
    """Empty a list by start, and the longest first. Two sorts need no tuple for each event."""
    events.sort(key=attrgetter("duration_us"), reverse=True)
    events.sort(key=attrgetter("start_us"))
    return _taken(events)


def _kernels(events: list[Event], by_category: dict[str, list[Event]]) -> list[Kernel]:
    """A replay's kernels all carry the correlation id of their graph's launch."""
    launches: dict[int | None, Event] = {
        event.correlation: event
        for category in _LAUNCHES
        for event in by_category.pop(category, ())
        if event.correlation
    }
    operators: dict[int | None, str] = {
        event.operator_id: event.name
        for event in _taken(by_category[_OPERATOR])
        if event.operator_id
    }
    kernels = []
    for event in _in_order(events):
        launch = launches.get(event.correlation)
        in_graph = launch is not None and "GraphLaunch" in launch.name
        kernels.append(
            Kernel(
                event.start_us,
                max(event.duration_us, 0),
                event.name,
                launch.start_us if launch else None,
                "" if in_graph else operators.get(event.operator_id, ""),
                in_graph,
            )
        )
    return kernels


def _outermost_operators(events: list[Event]) -> list[Kernel]:
    """Those with a namespace. The others are wrappers, such as "Torch-Compiled Region"."""
    kernels, end_us = [], float("-inf")
    for event in _in_order(events):
        if (start_us := event.start_us) >= end_us and "::" in event.name:
            kernels.append(Kernel(start_us, max(event.duration_us, 0), event.name, start_us))
            end_us = kernels[-1].end_us
    return kernels
