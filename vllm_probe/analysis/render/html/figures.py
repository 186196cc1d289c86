"""The plots that are not against time. Each has a bounded number of points."""

from typing import NamedTuple

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.render.html.charts import Plotly, axis, chart, phase_colour, tick
from vllm_probe.analysis.render.html.markup import shortened
from vllm_probe.analysis.summary.placement import rank_names
from vllm_probe.analysis.summary.ranks import Ranks
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.regions import CONTAINERS, RegionTime
from vllm_probe.analysis.traces.summary import RegionTime as TracedRegion
from vllm_probe.formats.check import Check
from vllm_probe.wording import counted, milliseconds

MAX_PHASES = 6
_MAX_BARS, _MAX_RANKS = 12, 64
_EVERY_NAME = {"type": "category", "autorange": "reversed", "dtick": 1}


class _Size(Struct):
    phase: str
    tokens: float
    low_ms: float
    p50_ms: float
    high_ms: float


class _Bar(NamedTuple):
    phase: str
    region: str
    share: float | None
    ms: float
    # Whether it is what a region has left beside those inside it.
    is_rest: bool = False


def _line(name: str, colour: str) -> Plotly:
    look = {"color": colour}
    return {"mode": "lines+markers", "name": name, "marker": look, "line": look | {"width": 1.5}}


def batch_size(database: Database, phases: list[str]) -> str:
    query = """
        SELECT phase, median(tokens) AS tokens, quantile_cont(forward_ms, 0.25) AS low_ms,
            median(forward_ms) AS p50_ms, quantile_cont(forward_ms, 0.75) AS high_ms
        FROM forwards WHERE tokens > 0 AND forward_ms IS NOT NULL
        GROUP BY phase, floor(4 * octaves(tokens)) ORDER BY 2"""
    rows = database.read(_Size, query)
    traces = [
        _line(shortened(phase, 60), phase_colour(phase))
        | {
            "x": [row.tokens for row in own],
            "y": [row.p50_ms for row in own],
            "error_y": {
                "array": [row.high_ms - row.p50_ms for row in own],
                "arrayminus": [row.p50_ms - row.low_ms for row in own],
                "thickness": 1,
                "width": 2,
            },
            "customdata": [
                f"{milliseconds(row.p50_ms)} ms\n"
                f"{shortened(phase, 60)}, with about {counted(round(row.tokens), 'token')}"
                for row in own
            ],
        }
        for phase in phases[:MAX_PHASES]
        if (own := [row for row in rows if row.phase == phase])
    ]
    x = axis("tokens in the batch", [row.tokens for row in rows])
    return chart("by-size", traces, x, axis("forward, ms", [row.p50_ms for row in rows]))


def regions(rows: list[RegionTime]) -> str:
    bars = [
        _Bar(row.phase, row.region, row.share, ms, row.region in CONTAINERS and ms < row.total_ms)
        for row in rows
        if not row.per_layer
        for ms in [row.total_ms if row.self_ms is None else row.self_ms]
    ]
    return _region_bars(bars, "share of a forward")


def trace_regions(rows: list[TracedRegion]) -> str:
    bars = [_Bar(row.phase, row.region, row.share, row.self_ms) for row in rows]
    return _region_bars(bars, "share of a step's kernel time")


def _region_bars(bars: list[_Bar], title: str) -> str:
    """Each region's share, or its time if none has a share, with a bar for each phase."""
    shared = [bar for bar in bars if bar.share is not None]
    bars = shared or bars
    names = list(dict.fromkeys(bar.region for bar in bars))[:_MAX_BARS]
    drawn = [
        {
            "type": "bar",
            "orientation": "h",
            "name": shortened(phase, 60),
            "y": [tick(bar.region) + " (the rest)" * bar.is_rest for bar in own],
            "x": [bar.share if shared else bar.ms for bar in own],
            "marker": {"color": phase_colour(phase)},
            "customdata": [
                f"{milliseconds(bar.ms)} ms\n"
                + shortened(region_name(bar.region), 120).replace("`", "")
                for bar in own
            ],
        }
        for phase in list(dict.fromkeys(bar.phase for bar in bars))[:3]
        if (own := [bar for bar in bars if bar.phase == phase and bar.region in names])
    ]
    x = axis(title) | {"tickformat": ".0%"} if shared else axis("ms a call")
    return chart("by-region", drawn, x, _EVERY_NAME)


def lateness(data: Ranks) -> str:
    late = data.lateness
    rows = [row for row in late.ranks if row.basis == late.basis][:_MAX_RANKS]
    names, latest = (
        rank_names(rows, _MAX_RANKS),
        (late.run, late.dp_rank, late.pp_rank, late.tp_rank),
    )
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(map(tick, names)),
        "x": [row.late_ms for row in rows],
        "marker": {"color": ["amber" if row.place == latest else "grey" for row in rows]},
        "customdata": [
            f"{shortened(name, 60)}: {milliseconds(row.late_ms)} ms"
            for name, row in zip(names, rows, strict=True)
        ],
    }
    # On a scale of its own, a healthy rank's few microseconds would look like a fault.
    usual_ms = max((rank.p50_ms or 0 for rank in data.ranks), default=0)
    reach = 1.1 * max([0.25 * usual_ms, *(abs(row.late_ms) for row in rows)])
    x = axis("median lateness, ms") | {"range": [-reach, reach]}
    return chart("by-rank", [bars] if rows else [], x, _EVERY_NAME, 70 + 24 * len(rows), bargap=0.4)


def all_reduce(check: Check) -> str:
    traces = [
        _line(name, colour)
        | {
            "x": [size.bytes for size in sizes],
            "y": [getattr(size, key) for size in sizes],
            "customdata": [
                f"{getattr(size, key):,.2f} GB/s\n{name}, with {size.bytes:,} bytes"
                for size in sizes
            ],
        }
        for name, key, colour in (
            ("measured", "busbw_gb_per_sec", "blue"),
            ("healthy hardware", "expected_gb_per_sec", "grey"),
        )
        if (sizes := [size for size in check.sizes[:64] if 0 <= (getattr(size, key) or -1) < 1e9])
    ]
    x = axis("message, bytes") | {"type": "log", "exponentformat": "SI", "dtick": 1}
    return chart("bandwidth", traces, x, axis("bus bandwidth, GB/s") | {"rangemode": "tozero"})
