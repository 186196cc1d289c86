"""The plot of the time of the same batches over hours and days."""

from vllm_probe.analysis.history.trend import Trend
from vllm_probe.analysis.render.html.charts import axis, chart
from vllm_probe.wording import signed_percent


def plot(trend: Trend | None) -> str:
    """A dotted line marks each lasting change."""
    if not (trend and (hours := trend.hours)):
        return ""
    dots = {
        "mode": "markers",
        "x": [str(hour.start)[:-1] for hour in hours],
        "y": [hour.like_shaped_percent for hour in hours],
        "marker": {"color": "blue", "size": 5},
        "customdata": [
            f"{str(hour.start)[:16].replace('T', ' ')}\n{signed_percent(hour.like_shaped_percent)}"
            for hour in hours
        ],
    }
    marks = [
        {
            "type": "line",
            "x0": (x := str(change.began)[:-1]),
            "x1": x,
            "yref": "paper",
            "y0": 0,
            "y1": 1,
        }
        | {"line": {"color": "red", "dash": "dot", "width": 1}}
        for change in trend.changes
    ]
    y = axis("time of the same batches") | {"ticksuffix": "%"}
    return chart("trend-plot", [dots], {"type": "date"}, y, 240, shapes=marks)
