"""Adds a finished tape's marks up into regions, and its counts into rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter, sub
from typing import Any, NamedTuple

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
# The same object each time, or `_nest` would find no forward like an earlier one.
_edge = lru_cache(Edge)


class Timeline(NamedTuple):
    """Marks, as three columns."""

    edges: Sequence[Edge]
    host_ns: Sequence[int]
    device_ns: Sequence[int]


def timeline(clock: Clock, marks: Sequence[Any]) -> Timeline:
    """A tape's marks with their device times, and with each graph replay's own put in."""
    edges, host_ns = marks[::3], marks[1::3]
    columns = Timeline(edges, host_ns, clock.times_ns(marks[2::3], host_ns))
    if all(type(edge) is Edge and edge.kind < SINCE_MODEL_BEGAN for edge in set(edges)):
        return columns
    timed = [
        mark
        for edge, host, device in zip(edges, host_ns, columns.device_ns, strict=True)
        for mark in ([(edge, host, device)] if type(edge) is Edge else edge.timeline(host, device))
    ]
    if any(edge.kind >= SINCE_MODEL_BEGAN for edge, _, _ in timed):
        _add_model_edges(timed)
    return Timeline(*zip(*timed, strict=True)) if timed else Timeline((), (), ())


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
                instead[ending], instead[place] = [_edge(OPEN, name)], [_edge(CLOSE, name)]
            instead[place].append(edge)
            began, ending = place if edge.kind == OPEN else None, None
        elif began is None or ending is not None:
            # The layers run again, so what followed them was not the end.
            began = ending = None
        elif edge.kind == SINCE_MODEL_BEGAN:
            instead[began].append(_edge(OPEN, edge.name))
            instead[place].append(_edge(CLOSE, edge.name))
        else:
            ending = place
    for place, edges in reversed(instead.items()):
        marks[place : place + 1] = [(edge, *marks[place][1:]) for edge in edges]


@dataclass(slots=True)
class _Calls:
    """Some calls of a region, as places among the marks. An interval has the place of its start."""

    opens: list[int] = field(default_factory=list)
    closes: list[int] = field(default_factory=list)
    # The intervals that are their self time, and those that event nodes took inside them.
    own: list[int] = field(default_factory=list)
    node_costs: list[int] = field(default_factory=list)

    def add(self, opened: "_Open", close: int) -> None:
        self.opens.append(opened.place)
        self.closes.append(close)
        self.own += opened.own
        self.node_costs += opened.node_costs

    def length_ns(self, times_ns: Sequence[int]) -> int:
        return _sum_at(self.closes, times_ns) - _sum_at(self.opens, times_ns)

    def total_and_self_ns(self, times_ns: list[int], intervals_ns: list[int]) -> tuple[int, int]:
        total_ns = self.length_ns(times_ns) - _sum_at(self.node_costs, intervals_ns)
        return total_ns, _sum_at(self.own, intervals_ns)


def _sum_at(places: list[int], values: Sequence[int]) -> int:
    if len(places) < 2:
        return values[places[0]] if places else 0
    return int(sum(itemgetter(*places)(values)))


class _Open(NamedTuple):
    edge: Edge
    place: int
    own: list[int]
    node_costs: list[int]


class _Nesting(NamedTuple):
    by_name: dict[str, _Calls]
    # By region and kind of layer: the calls that a graph timed.
    in_graph: dict[tuple[str, int], _Calls]
    # By region, kind of layer and parent: how many calls a graph did not time.
    untimed: Counter[tuple[str, int, str | None]]


def tally(marks: Timeline) -> Totals:
    """Give each moment to the innermost open region, so self times add up and are never negative.

    A region that lacks one of its ends is left out.
    """
    nesting, times_ns = _nest(tuple(marks.edges)), list(marks.device_ns)
    # Events on two streams need not finish in the order in which they were recorded.
    if times_ns != sorted(times_ns):
        times_ns = list(accumulate(times_ns, max))
    device = times_ns, list(map(sub, times_ns[1:], times_ns))
    totals: Totals = {
        name: [
            len(calls.opens),
            *calls.total_and_self_ns(*device),
            calls.length_ns(marks.host_ns),
            None,
        ]
        for name, calls in nesting.by_name.items()
    }
    # An untimed call gets the mean of its kind's timed ones, out of its parent's self time.
    scaled, wanted_ns = [], Counter[str | None]()
    for (name, layer_kind, parent), count in nesting.untimed.items():
        if timed := nesting.in_graph.get((name, layer_kind)):
            total_ns, self_ns = (
                ns * count // len(timed.opens) for ns in timed.total_and_self_ns(*device)
            )
            scaled.append((name, parent, count, total_ns, self_ns))
            wanted_ns[parent] += self_ns
    # Event nodes keep a timed layer's kernels from starting early, so those means may not fit.
    fits: dict[str | None, float]
    fits = {p: min(1, totals[p][2] / ns) for p, ns in wanted_ns.items() if ns and p in totals}
    for name, parent, count, total_ns, self_ns in scaled:
        total, share = totals[name], fits.get(parent, 1)
        total[4] = total[4] or total[0]
        total[0] += count
        total[1] += int(share * total_ns)
        total[2] += int(share * self_ns)
        if parent in totals:
            totals[parent][2] = max(0, totals[parent][2] - int(share * self_ns))
    return totals


@lru_cache(maxsize=8)
def _nest(edges: tuple[Edge, ...]) -> _Nesting:
    """Find which marks and intervals belong to each region. Forwards mostly repeat their edges."""
    nesting = _Nesting(defaultdict(_Calls), defaultdict(_Calls), Counter())
    stack: list[_Open] = []
    # A region inside one of its own name is part of that one.
    depths: defaultdict[str, int] = defaultdict(int)
    for place, edge in enumerate(edges):
        kind, name = edge.kind, edge.name
        # The event nodes' own time is real, but must not be in a figure that is scaled up.
        for opened in reversed(stack):
            if kind != NODE_COST or not opened.edge.in_graph:
                opened.own.append(place - 1)
                break
            opened.node_costs.append(place - 1)
        if kind == UNTIMED:
            nesting.untimed[name, edge.layer_kind, stack[-1].edge.name if stack else None] += 1
        elif kind == OPEN:
            depths[name] += 1
            if depths[name] == 1:
                stack.append(_Open(edge, place, [], []))
        elif depths[name] > 1:
            depths[name] -= 1
        elif depths.pop(name, 0):
            opened = stack.pop([each.edge.name for each in stack].index(name))
            nesting.by_name[name].add(opened, place)
            if opened.edge.alias:
                nesting.by_name[opened.edge.alias].add(opened, place)
            if edge.in_graph:
                nesting.in_graph[name, edge.layer_kind].add(opened, place)
    return nesting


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
