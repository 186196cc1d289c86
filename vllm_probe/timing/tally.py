"""Adds a finished tape's marks up into regions, and its counts into rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from vllm_probe.formats.names import MODEL
from vllm_probe.timing.clocks import Clock
from vllm_probe.timing.tape import (
    CLOSE,
    NODE_COST,
    OPEN,
    SINCE_MODEL_BEGAN,
    UNTIMED,
    Edge,
    Mark,
    Value,
)

# By region: its calls; its total, self and host time in ns; and how many calls were timed, where
# the times were scaled up from those.
Totals = dict[str, list[Any]]
# By region and kind of layer: the total and self time in ns of each call that a graph timed.
_ByKind = dict[tuple[str, int], list[tuple[int, int]]]
_KIND = attrgetter("kind")


class _Span:
    """A region that is open. `repeats` counts those of its name that are open inside it."""

    __slots__ = ("edge", "host_start_ns", "repeats", "self_ns", "start_ns")
    edge: Edge
    host_start_ns: int
    repeats: int
    self_ns: int
    start_ns: int


def timeline(clock: Clock, marks: Sequence[Any]) -> Iterable[Mark]:
    """A tape's marks with their device times, and with each graph replay's own put in."""
    edges, host_ns = marks[::3], marks[1::3]
    timed = list(zip(edges, host_ns, clock.times_ns(marks[2::3], host_ns), strict=True))
    if set(map(type, edges)) != {Edge}:
        timed = [
            mark
            for edge, host, device in timed
            for mark in (
                [(edge, host, device)] if type(edge) is Edge else edge.timeline(host, device)
            )
        ]
        edges = [edge for edge, _, _ in timed]
    if max(map(_KIND, edges), default=OPEN) >= SINCE_MODEL_BEGAN:
        _add_model_edges(timed)
    return timed


def _add_model_edges(marks: list[Mark]) -> None:
    """Give a region that begins or ends with the model's call that call's edge."""
    places = [
        (place, edge)
        for place, (edge, _, _) in enumerate(marks)
        if edge.kind >= SINCE_MODEL_BEGAN or edge.name == MODEL
    ]
    # By place: the edges that stand there instead, at the same times.
    instead: dict[int, list[Edge]] = {}
    began = ending = None
    for place, edge in places:
        instead[place] = []
        if edge.name == MODEL:
            if ending is not None:
                name = marks[ending][0].name
                instead[ending], instead[place] = [Edge(OPEN, name)], [Edge(CLOSE, name)]
            instead[place].append(edge)
            began, ending = place if edge.kind == OPEN else None, None
        elif began is None or ending is not None:
            # The layers run again, so what followed them was not the end.
            began = ending = None
        elif edge.kind == SINCE_MODEL_BEGAN:
            instead[began].append(Edge(OPEN, edge.name))
            instead[place].append(Edge(CLOSE, edge.name))
        else:
            ending = place
    for place, edges in reversed(instead.items()):
        marks[place : place + 1] = [(edge, *marks[place][1:]) for edge in edges]


def tally(marks: Iterable[Mark]) -> Totals:
    """Give each moment to the innermost open region, so self times add up and are never negative.

    A region that lacks one of its ends is left out.
    """
    totals: Totals = {}
    untimed: Counter[tuple[Edge, str | None]] = Counter()
    in_graph: _ByKind = {}
    stack: list[_Span] = []
    # One for each name, used again for each of its calls. A closed one's `repeats` is -1.
    spans: dict[str, _Span] = {}
    now_ns = 0
    for edge, host_ns, device_ns in marks:
        kind = edge.kind
        if kind == UNTIMED:
            untimed[edge, stack[-1].edge.name if stack else None] += 1
            continue
        # Events on two streams need not finish in the order in which they were recorded.
        if device_ns > now_ns:
            if kind == NODE_COST:
                _charge_outside_graph(stack, device_ns - now_ns)
            elif stack:
                stack[-1].self_ns += device_ns - now_ns
            now_ns = device_ns
        span = spans.get(edge.name)
        if kind == OPEN:
            if span is None:
                span = spans[edge.name] = _Span()
                span.repeats = -1
            span.repeats += 1
            if not span.repeats:
                span.edge, span.host_start_ns = edge, host_ns
                span.start_ns, span.self_ns = now_ns, 0
                stack.append(span)
        elif span is not None and span.repeats >= 0:
            span.repeats -= 1
            if span.repeats < 0:
                stack.remove(span)
                if edge.in_graph:
                    times_ns = now_ns - span.start_ns, span.self_ns
                    in_graph.setdefault((edge.name, edge.layer_kind), []).append(times_ns)
                # Under its name, and then under its alias if it has one.
                name: str | None = edge.name
                while name:
                    total = totals.get(name) or totals.setdefault(name, [0, 0, 0, 0, None])
                    total[0] += 1
                    total[1] += now_ns - span.start_ns
                    total[2] += span.self_ns
                    total[3] += host_ns - span.host_start_ns
                    name = span.edge.alias if name is edge.name else None
    if untimed:
        _scale_up(totals, untimed, in_graph)
    return totals


def _charge_outside_graph(stack: list[_Span], cost_ns: int) -> None:
    """The event nodes' own time is real, but must not be in a figure that is scaled up."""
    for span in reversed(stack):
        if not span.edge.in_graph:
            span.self_ns += cost_ns
            return
        span.start_ns += cost_ns


def _scale_up(totals: Totals, untimed: Counter[tuple[Edge, str | None]], timed: _ByKind) -> None:
    """Give each untimed call the mean of its kind's timed ones, out of its parent's self time."""
    for (edge, parent), calls in untimed.items():
        if samples := timed.get((edge.name, edge.layer_kind)):
            total_ns, self_ns = (
                sum(times_ns) * calls // len(samples) for times_ns in zip(*samples, strict=True)
            )
            total = totals[edge.name]
            total[4] = total[4] or total[0]
            total[0] += calls
            total[1] += total_ns
            total[2] += self_ns
            if parent in totals:
                totals[parent][2] = max(0, totals[parent][2] - self_ns)


def counter_rows(counts: list[tuple[str, dict[str, Value]]]) -> list[dict[str, Value]]:
    # The type's name keeps True apart from 1, and lets values of mixed types sort.
    totals = Counter(
        (name, tuple(sorted((key, type(value).__name__, value) for key, value in facts.items())))
        for name, facts in counts
    )
    return [
        {"name": name, **{key: value for key, _, value in facts}, "count": count}
        for (name, facts), count in sorted(totals.items())
    ]
