"""The plots that are not against time. Each has a bounded number of points."""

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.render.html.charts import axis, chart, phase_colour, tick
from vllm_probe.analysis.render.html.markup import shortened
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.formats.check import Check
from vllm_probe.wording import milliseconds, rank_name

MAX_PHASES = 6
_MAX_BARS = 12


def batch_size(database: Database, summary: Row) -> str:
    rows = database.rows("""
        SELECT phase, median(tokens) AS tokens, quantile_cont(forward_ms, 0.25) AS low,
            median(forward_ms) AS p50_ms, quantile_cont(forward_ms, 0.75) AS high
        FROM forwards WHERE tokens > 0 AND forward_ms IS NOT NULL
        GROUP BY phase, floor(4 * octaves(tokens)) ORDER BY 2""")
    traces = [
        {
            "mode": "lines+markers",
            "name": shortened(phase, 60),
            "x": [row["tokens"] for row in own],
            "y": [row["p50_ms"] for row in own],
            "marker": {"color": phase_colour(phase)},
            "line": {"color": phase_colour(phase), "width": 1.5},
            "error_y": {
                "array": [row["high"] - row["p50_ms"] for row in own],
                "arrayminus": [row["p50_ms"] - row["low"] for row in own],
                "thickness": 1,
                "width": 2,
            },
            "customdata": [
                f"{milliseconds(row['p50_ms'])} ms\n"
                f"{shortened(phase, 60)}, with about {row['tokens']:,.0f} tokens"
                for row in own
            ],
        }
        for phase in list(summary["phases"])[:MAX_PHASES]
        if (own := [row for row in rows if row["phase"] == phase])
    ]
    x = axis("tokens in the batch", [row["tokens"] for row in rows])
    return chart("by-size", traces, x, axis("forward, ms", [row["p50_ms"] for row in rows]))


def _has_children(region: Row) -> bool:
    return region["region"] in ("model.forward", "step.execute") and (
        region["self_ms"] is not None and region["self_ms"] < region["total_ms"]
    )


def regions(summary: Row) -> str:
    rows = [row for row in summary["regions"] if not row["per_layer"]]
    return _region_bars(rows, list(summary["phases"]), "share of a forward")


def trace_regions(rows: list[Row]) -> str:
    phases = list(dict.fromkeys(row["phase"] for row in rows))
    rows = [row | {"total_ms": row["self_ms"]} for row in rows]
    return _region_bars(rows, phases, "share of a step's kernel time")


def _region_bars(rows: list[Row], phases: list[str], title: str) -> str:
    """Each region's share, with a bar for each phase."""
    key = "share" if any(row["share"] is not None for row in rows) else "total_ms"
    rows = [row for row in rows if row[key] is not None]
    names = list(dict.fromkeys(row["region"] for row in rows))[:_MAX_BARS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": shortened(phase, 60),
            "y": [tick(row["region"]) + " (the rest)" * _has_children(row) for row in own],
            "x": [row[key] for row in own],
            "marker": {"color": phase_colour(phase)},
            "customdata": [
                f"{milliseconds(row['total_ms'] if row['self_ms'] is None else row['self_ms'])} ms"
                f"\n{shortened(region_name(row['region']), 120).replace('`', '')}"
                for row in own
            ],
        }
        for phase in phases[:3] or ["unknown"]
        if (own := [row for row in rows if row["phase"] == phase and row["region"] in names])
    ]
    shares = axis(title) | {"tickformat": ".0%"}
    y = {"type": "category", "autorange": "reversed", "dtick": 1, "ticklabelstandoff": 6}
    return chart("by-region", traces, shares if key == "share" else axis("ms a call"), y)


def lateness(summary: Row) -> str:
    verdict = summary["lateness"]
    rows = [row for row in verdict["ranks"] if row["basis"] == verdict["basis"]][:64]
    keys = ("run", "dp_rank", "pp_rank", "tp_rank")
    names = [rank_name(row, rows) for row in rows]
    bars = {
        "type": "bar",
        "x": list(map(tick, names)),
        "y": [row["late_ms"] for row in rows],
        "marker": {
            "color": ["amber" if all(r[k] == verdict[k] for k in keys) else "grey" for r in rows]
        },
        "customdata": [
            f"{shortened(name, 60)}: {milliseconds(row['late_ms'])} ms"
            for name, row in zip(names, rows, strict=True)
        ],
    }
    # On a scale of its own, a healthy rank's few microseconds would look like a fault.
    usual_ms = max((rank["p50_ms"] or 0 for rank in summary["ranks"]), default=0)
    reach = 1.1 * max([0.25 * usual_ms, *(abs(row["late_ms"]) for row in rows)])
    y = axis("median lateness, ms") | {"range": [-reach, reach]}
    return chart("by-rank", [bars] if rows else [], {"type": "category"}, y, 210, bargap=0.6)


def all_reduce(check: Check) -> str:
    traces = [
        {
            "mode": "lines+markers",
            "name": name,
            "x": [size.bytes for size in sizes],
            "y": [getattr(size, key) for size in sizes],
            "marker": {"color": colour},
            "line": {"color": colour},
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
