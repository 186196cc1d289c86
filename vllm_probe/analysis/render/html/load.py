"""The plot of latency against load, with today's load and the targets."""

from vllm_probe.analysis.plan import LoadCurve
from vllm_probe.analysis.render.html.charts import Plotly, axis, chart
from vllm_probe.analysis.render.html.markup import paragraphs
from vllm_probe.formats.slo import MET_SHARE
from vllm_probe.wording import duration, rate

_TIMES = {
    "ttft": ("first token", "blue"),
    "tpot": ("each later token", "orange"),
    "e2el": ("whole request", "teal"),
}


def plot(curve: LoadCurve | None) -> str:
    if curve is None:
        return ""
    traces, shown_ms = [], list(curve.targets.values())
    marks = [_line("slate", x0=curve.today_per_s, x1=curve.today_per_s, yref="paper", y0=0, y1=1)]
    for key, times_ms in curve.times_ms.items():
        name, colour = _TIMES[key]
        points = zip(curve.per_s, times_ms, strict=True)
        traces.append(
            {"mode": "lines+markers", "name": name, "x": curve.per_s, "y": times_ms}
            | {"marker": {"color": colour}, "line": {"color": colour, "width": 1.5}}
            | {"customdata": [f"{duration(ms)}\n{name}, at {rate(x)} a second" for x, ms in points]}
        )
        shown_ms += times_ms
        if ms := curve.targets.get(key):
            marks.append(_line(colour, xref="paper", x0=0, x1=1, y0=ms, y1=ms))
    x = axis("requests a second") | {"range": [0, 1.05 * max(*curve.per_s, curve.today_per_s)]}
    text = (
        f"Predicted by replaying this run's requests at other rates: {MET_SHARE:.0%} of them take "
        f"at most this long. The upright line is this run's {rate(curve.today_per_s)} a second."
    )
    text += " The level lines are the targets." if curve.targets else " Give --slo to mark targets."
    return chart("by-load", traces, x, axis("ms", shown_ms), shapes=marks) + paragraphs(text)


def _line(colour: str, **ends: object) -> Plotly:
    return {"type": "line", "line": {"color": colour, "dash": "dot", "width": 1.5}, **ends}
