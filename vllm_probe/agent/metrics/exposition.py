"""Turns the state that each process publishes into Prometheus metrics.

A scrape runs inside the API server and holds its GIL. So only the fields that metrics need are
decoded, and the text is written here from cached pieces, without prometheus_client's objects.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, repeat
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from vllm_probe.agent.metrics.catalogue import (
    COARSE_BUCKETS,
    FORWARD_BUCKETS,
    MAX_SERIES,
    METRICS,
    PREFIX,
    PROCESS_LABELS,
    SHAPE_METRICS,
)
from vllm_probe.formats import heartbeat, layout
from vllm_probe.formats.reading import UnreadableError, parse_saved
from vllm_probe.formats.state import State

# vLLM 0.6.3 sets PROMETHEUS_MULTIPROC_DIR late, and prometheus_client reads it at import.
if TYPE_CHECKING:
    from prometheus_client.core import Metric as Family

# A process saves a changed state within 10 s. One that is older than this has not changed.
_UNCHANGED_AFTER_S = 12
# With more ranks than this, every edge on every rank would not fit under MAX_SERIES.
_MOST_RANKS_WITH_ALL_EDGES = 2
_LATENCIES = ("first_token_seconds", "inter_token_seconds")
# The metrics that give up rows when a scrape is over the cap. The folder has the same facts.
_OPTIONAL = (
    SHAPE_METRICS,
    ("startup_seconds",),
    ("events_total",),
    ("group_tokens_total", "group_requests_total", "group_seconds_total"),
    ("region_seconds_total", "region_forwards_total"),
    ("evidence_total",),
    ("delay_state_total",),
    ("delay_reason_seconds_total",),
)

_NO_RANKS = ("", "", "")
_ALL_BOUNDS = (*map(str, FORWARD_BUCKETS), "+Inf")
_COARSE_BOUNDS = (*map(str, COARSE_BUCKETS), "+Inf")
_FINE_BOUNDS = tuple(bound for bound in _ALL_BOUNDS if bound not in _COARSE_BOUNDS)
_at_coarse_bounds = itemgetter(*map(_ALL_BOUNDS.index, _COARSE_BOUNDS))
_at_fine_bounds = itemgetter(*map(_ALL_BOUNDS.index, _FINE_BOUNDS))

Labels = tuple[str, ...]
# Each metric's values by their labels, which begin with PROCESS_LABELS.
Rows = dict[str, dict[Labels, Any]]


class Reading(NamedTuple):
    """One process as a scrape finds it."""

    # Its formats.state.State, as JSON.
    state: bytes
    running: bool
    # The age of a worker's unfinished forward; 0.0 when it is idle, and None for other processes.
    in_flight_s: float | None
    # For an engine with requests running, the time since a step ended. None if it is not known.
    no_step_s: float | None = None


def saved_readings(folder: Path) -> dict[int, Reading]:
    """Read a launch folder's state files, by pid. An unreadable one is left out."""
    running = heartbeat.is_running(folder)
    readings = {}
    for path in folder.glob(layout.STATES):
        with suppress(OSError, UnreadableError):
            data = path.read_bytes()
            state = parse_saved(State, data)
            readings[state.process.pid] = Reading(data, running, _saved_in_flight_s(state))
    return readings


def _saved_in_flight_s(state: State) -> float | None:
    if state.process.role != "worker":
        return None
    if state.in_flight is None:
        return 0.0
    age_s = state.in_flight.seconds
    if age_s is None:
        age_s = max(0.0, (state.time_unix_us - state.in_flight.time_unix_us) / 1e6)
    # Until the next save is overdue, the forward may have ended without the file saying so.
    since_saved_s = time.time() - state.time_unix_us / 1e6
    return age_s + since_saved_s if since_saved_s > _UNCHANGED_AFTER_S else age_s


def true_at_s(readings: list[Reading]) -> float:
    """The Unix time that the counters stand at: that of the newest state, or now if all are old."""
    now_s = time.time()
    newest_s = max((_decode_state(each.state).time_unix_us for each in readings), default=0) / 1e6
    return newest_s if 0 <= now_s - newest_s <= _UNCHANGED_AFTER_S else now_s


class StateCollector:
    """The probe's metrics, as text or as a prometheus_client collector.

    Neither way raises, because that would fail vLLM's own metrics too: errors go to `fail`.
    The class must not get a `_name`, by which vLLM picks the collectors that it unregisters.
    """

    def __init__(self, read: Callable[[], list[Reading]], fail: Callable[[Exception], None]):
        self._read = read
        self._fail = fail

    def text(self, *, openmetrics: bool = False) -> bytes:
        """The lines of a response, without OpenMetrics' closing `# EOF`."""
        try:
            # OpenMetrics parsers reject a whole scrape for buckets that have no +Inf.
            rows = _rows(self._read(), pool_fine_edges=not openmetrics)
            return _text(rows, openmetrics)
        except Exception as error:
            self._fail(error)
            return b""

    def collect(self) -> list["Family"]:
        try:
            rows = _rows(self._read(), pool_fine_edges=False)
            return [_family(name, by_labels) for name, by_labels in rows.items()]
        except Exception as error:
            self._fail(error)
            return []

    def describe(self) -> list["Family"]:
        """Give a registry the names, so that `?name[]=` can select them."""
        return [_family(name, {}) for name in METRICS]


# The parts of formats.state.State that a scrape needs. msgspec skips the rest unparsed.
class _Process(msgspec.Struct):
    role: str
    model_name: str | None = None
    tp_rank: int | None = None
    pp_rank: int | None = None
    dp_rank: int | None = None


class _Sample(msgspec.Struct, gc=False):
    name: str
    labels: Labels
    # JSON has null for a number that is not finite.
    value: float | list[float] | None
    ranks: tuple[int | None, ...] | None = None


class _State(msgspec.Struct):
    process: _Process
    metrics: list[_Sample] = []
    time_unix_us: int = 0


_decode_state = msgspec.json.Decoder(_State).decode


class _Histogram(NamedTuple):
    bounds: tuple[str, ...]
    # A cumulative count for each bound; then, if the last bound is +Inf, the count and the sum.
    values: tuple[float, ...]


def _rows(readings: list[Reading], *, pool_fine_edges: bool) -> Rows:
    rows = _merge(readings)
    workers = sum(reading.in_flight_s is not None for reading in readings)
    if counts := rows.get("forward_seconds"):
        all_edges = workers <= _MOST_RANKS_WITH_ALL_EDGES
        histograms = {labels: _histogram(row, all_edges) for labels, row in counts.items()}
        if pool_fine_edges and not all_edges:
            histograms |= _pooled_fine_edges(counts)
        rows["forward_seconds"] = histograms
    for name in _LATENCIES:
        if counts := rows.get(name):
            all_edges = len(counts) <= _MOST_RANKS_WITH_ALL_EDGES
            rows[name] = {labels: _histogram(row, all_edges) for labels, row in counts.items()}
    _trim(rows, MAX_SERIES * max(workers, 8) // 8)
    return rows


def _merge(readings: list[Reading]) -> Rows:
    """Combine all processes' samples. A series must appear once, and API servers share labels."""
    rows: Rows = defaultdict(dict)
    for reading in readings:
        state = _decode_state(reading.state)
        process, samples = state.process, state.metrics
        model_name = process.model_name or ""
        own = (model_name, *_rank_labels((process.tp_rank, process.pp_rank, process.dp_rank)))
        samples.append(_Sample("forward_in_flight_seconds", (), reading.in_flight_s))
        for sample in samples:
            # A newer release may have written metrics that this one does not know.
            metric = METRICS.get(sample.name)
            value = reading.no_step_s if sample.name == "no_step_seconds" else sample.value
            if metric is None or value is None or (metric.kind == "gauge" and not reading.running):
                continue
            labels = own if sample.ranks is None else (model_name, *_rank_labels(sample.ranks))
            if "role" in metric.labels:
                labels += (process.role,)
            labels += sample.labels
            by_labels = rows[sample.name]
            before = by_labels.get(labels)
            if before is None:
                by_labels[labels] = value
            elif isinstance(value, list):
                by_labels[labels] = [a + b for a, b in zip(before, value, strict=True)]
            elif metric.kind == "gauge" or metric.per_rank:
                # A monitor and the one that took over from it both report a GPU's own total.
                by_labels[labels] = max(before, value)
            else:
                by_labels[labels] = before + value
    return rows


@lru_cache(maxsize=256)
def _rank_labels(ranks: tuple[int | None, ...]) -> Labels:
    return tuple("" if rank is None else str(rank) for rank in ranks)


def _histogram(row: list[float], all_edges: bool) -> _Histogram:
    bounds, cumulative = _COARSE_BOUNDS, tuple(accumulate(row[:-1]))
    if len(cumulative) == len(_ALL_BOUNDS) and all_edges:
        bounds = _ALL_BOUNDS
    elif len(cumulative) == len(_ALL_BOUNDS):
        cumulative = _at_coarse_bounds(cumulative)
    elif len(cumulative) != len(_COARSE_BOUNDS):
        raise ValueError(f"no known release writes a histogram of {len(cumulative)} buckets")
    return _Histogram(bounds, (*cumulative, cumulative[-1], row[-1]))


def _pooled_fine_edges(counts: dict[Labels, list[float]]) -> dict[Labels, _Histogram]:
    """Count the edges that the ranks leave out, once for each phase over all ranks and sizes.

    A sum by `le` then has every forward exactly once at every edge.
    """
    pools = defaultdict(list)
    for (model_name, *_, phase, _size), row in counts.items():
        if len(row) != len(_ALL_BOUNDS) + 1:
            return {}
        labels = (model_name, *_NO_RANKS, phase, "")
        pools[labels].append(row)
    return {
        labels: _Histogram(
            _FINE_BOUNDS, _at_fine_bounds([*accumulate(map(sum, zip(*pool, strict=True)))])
        )
        for labels, pool in pools.items()
    }


def _trim(rows: Rows, most_series: int) -> None:
    """Leave out the newest rows of each optional metric in turn, on all ranks, to fit the cap."""
    series = sum(
        sum(len(row.values) for row in by_labels.values())
        if METRICS[name].kind == "histogram"
        else len(by_labels)
        for name, by_labels in rows.items()
    )
    if series <= most_series:
        return
    omitted, model_name = 0, ""
    for names in _OPTIONAL:
        alike = defaultdict(list)
        for name in names:
            for labels in rows.get(name, ()):
                alike[labels[len(PROCESS_LABELS) :]].append((name, labels))
        # Routes go last, as sums over all requests are made from them.
        keys = sorted(alike, key=lambda key: key[:1] != ("route",))
        # One series is kept free for the gauge below.
        while keys and series - omitted >= most_series:
            for name, labels in alike[keys.pop()]:
                del rows[name][labels]
                omitted, model_name = omitted + 1, labels[0]
    rows["omitted_series"] = {(model_name, *_NO_RANKS): omitted}


def _text(rows: Rows, openmetrics: bool) -> bytes:
    templates: list[bytes] = []
    values: list[float] = []
    for name, by_labels in rows.items():
        metric = METRICS[name]
        family = PREFIX + (name.removesuffix("_total") if openmetrics else name)
        templates.append(
            _literal(f"# HELP {family} {metric.help}\n# TYPE {family} {metric.kind}\n")
        )
        if metric.kind == "histogram":
            for labels, histogram in by_labels.items():
                templates.append(_template(name, labels, histogram.bounds))
                values += histogram.values
        else:
            templates += map(_template, repeat(name), by_labels)
            values += by_labels.values()
    # msgspec spells numbers faster than repr does. Its `null` would fail the whole scrape.
    numbers = msgspec.json.encode(values).replace(b"null", b"NaN")[1:-1]
    return b"".join(templates) % tuple(numbers.split(b",") if values else ())


@lru_cache(maxsize=2 * MAX_SERIES)
def _template(name: str, labels: Labels, bounds: tuple[str, ...] = ()) -> bytes:
    """The lines of one row, with %b for each value."""
    named = _named(name, labels)
    series = ["_bucket" + _braces(named | {"le": bound}) for bound in bounds] or [_braces(named)]
    if "+Inf" in bounds:
        series += ["_count" + _braces(named), "_sum" + _braces(named)]
    return b"".join(_literal(PREFIX + name + each) + b" %b\n" for each in series)


def _literal(text: str) -> bytes:
    return text.replace("%", "%%").encode()


def _named(name: str, labels: Labels) -> dict[str, str]:
    return dict(zip((*PROCESS_LABELS, *METRICS[name].labels), labels, strict=True))


def _braces(labels: dict[str, str]) -> str:
    escapes = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
    pairs = (f'{name}="{value.translate(escapes)}"' for name, value in sorted(labels.items()))
    return "{" + ",".join(pairs) + "}"


def _family(name: str, by_labels: dict[Labels, Any]) -> "Family":
    from prometheus_client.core import Metric as Family

    metric = METRICS[name]
    family = Family(PREFIX + name.removesuffix("_total"), metric.help, metric.kind)
    for labels, value in by_labels.items():
        named = _named(name, labels)
        if metric.kind == "histogram":
            *cumulative, count, total_s = value.values
            for bound, below in zip(value.bounds, cumulative, strict=True):
                family.add_sample(f"{family.name}_bucket", named | {"le": bound}, below)
            family.add_sample(f"{family.name}_count", named, count)
            family.add_sample(f"{family.name}_sum", named, total_s)
        else:
            family.add_sample(PREFIX + name, named, value)
    return family
