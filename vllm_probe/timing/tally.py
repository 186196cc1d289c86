"""Turns a finished tape into regions, counters and a record."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_probe.timing.tape import CLOSE, MODEL, OPEN, UNTIMED, Edge, Tape, Value

SCHEMA = "bi100-profile-event-v1"

Record = dict[str, Any]
Regions = dict[str, dict[str, Any]]
# An edge, the host's time in ns, and the device's in ms.
Mark = tuple[Edge, int, float]


class _Span:
    __slots__ = ("edge", "host_ns", "repeats", "self_ms", "start_ms")

    def __init__(self, edge: Edge, host_ns: int, start_ms: float) -> None:
        self.edge = edge
        self.host_ns = host_ns
        self.start_ms = start_ms
        self.self_ms = 0.0
        self.repeats = 0


def timeline(tape: Tape) -> Iterator[Mark]:
    """The marks of a tape whose events have finished, with each graph replay's spelled out."""
    host_ns = tape.marks[1::3]
    offsets_ms = tape.clock.offsets_ms(tape.marks[2::3], host_ns)
    for edge, ns, ms in zip(tape.marks[::3], host_ns, offsets_ms, strict=True):
        if type(edge) is Edge:
            yield edge, ns, ms
        else:
            yield from edge.timeline(ns, ms)


def tally(marks: Iterable[Mark]) -> Regions:
    """Each moment belongs to the innermost open region, so self times add up and are never
    negative. A region that lacks one of its ends is left out."""
    sums: dict[str, list[float]] = {}
    untimed: Counter[tuple[str, str | None]] = Counter()
    stack: list[_Span] = []
    open_by_name: dict[str, _Span] = {}
    now_ms = 0.0
    for edge, host_ns, device_ms in marks:
        kind, name = edge[0], edge[1]
        if kind == UNTIMED:
            untimed[name, stack[-1].edge.name if stack else None] += 1
            continue
        # Events on two streams need not finish in the order in which they were recorded.
        passed_ms = device_ms - now_ms if device_ms > now_ms else 0.0
        now_ms += passed_ms
        if kind > CLOSE:
            _charge_outside_graph(stack, passed_ms)
            continue
        if stack:
            stack[-1].self_ms += passed_ms
        span = open_by_name.get(name)
        if kind == OPEN:
            if span:
                span.repeats += 1
            else:
                stack.append(open_by_name.setdefault(name, _Span(edge, host_ns, now_ms)))
        elif span and span.repeats:
            span.repeats -= 1
        elif span:
            stack.remove(open_by_name.pop(name))
            for key in (name, span.edge.alias):
                if key:
                    row = sums.setdefault(key, [0, 0.0, 0.0, 0.0])
                    row[0] += 1
                    row[1] += now_ms - span.start_ms
                    row[2] += span.self_ms
                    row[3] += host_ns - span.host_ns
    timed_counts = _scale_up(sums, untimed) if untimed else {}
    regions: Regions = {
        name: {
            "count": count,
            "total_ms": round(total_ms, 6),
            "self_ms": round(self_ms, 6),
            "host_ms": round(host_ns / 1e6, 6),
        }
        for name, (count, total_ms, self_ms, host_ns) in sums.items()
    }
    for name, count in timed_counts.items():
        regions[name]["timed_count"] = count
    return regions


def _charge_outside_graph(stack: list[_Span], cost_ms: float) -> None:
    """The event nodes' own time is real, but must not be in a figure that is scaled up."""
    for span in reversed(stack):
        if not span.edge.in_graph:
            span.self_ms += cost_ms
            return
        span.start_ms += cost_ms


def _scale_up(
    sums: dict[str, list[float]], untimed: Counter[tuple[str, str | None]]
) -> dict[str, float]:
    """Give each untimed call the mean of its name's timed ones, out of its parent's self time."""
    timed = {name: tuple(sums[name]) for name, _ in untimed if name in sums}
    for (name, parent), calls in untimed.items():
        if name in timed:
            count, total_ms, self_ms, _ = timed[name]
            sums[name][0] += calls
            sums[name][1] += total_ms * calls / count
            sums[name][2] += self_ms * calls / count
            if parent in sums:
                sums[parent][2] = max(0.0, sums[parent][2] - self_ms * calls / count)
    return {name: row[0] for name, row in timed.items()}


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


def build_record(
    tape: Tape,
    regions: Regions,
    *,
    tp_rank: int,
    metadata: dict[str, Value],
    end_ns: int,
    previous_end_ns: int | None,
) -> Record:
    """Each sink sets `forward_index` for itself."""
    to_flush_ms = gap_ms = None
    if MODEL in regions:
        marks = tape.marks
        start_ns = next(
            marks[i + 1] for i in range(0, len(marks), 3) if getattr(marks[i], "name", "") == MODEL
        )
        to_flush_ms = (end_ns - start_ns) / 1e6
        if previous_end_ns is not None and previous_end_ns <= start_ns:
            gap_ms = (start_ns - previous_end_ns) / 1e6
    return {
        "schema": SCHEMA,
        "version": 1,
        "tp_rank": tp_rank,
        "forward_index": 0,
        "metadata": metadata,
        "regions": regions,
        "event_count": sum([region["count"] for region in regions.values()]),
        "model_forward_event_count": regions[MODEL]["count"] if MODEL in regions else 0,
        "counters": counter_rows(tape.counts) if tape.counts else [],
        "host_model_start_to_flush_ms": to_flush_ms,
        "host_gap_since_previous_flush_ms": gap_ms,
    }
