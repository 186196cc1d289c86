"""A plot's look, and how it gets into the page.

A colour is the name of a variable of page.css, so that it follows the theme. A point's `customdata`
is its tooltip, which dots.js shows as plain text.
"""

import html
import json
from collections.abc import Sequence
from typing import Any

from vllm_probe.analysis.render.html.markup import shortened, text

# A trace or an axis, as plotly.js takes it.
Plotly = dict[str, Any]

_PHASE_COLOURS = {
    "decode": "blue",
    "prefill": "orange",
    "mixed": "teal",
    "startup": "purple",
    "dummy": "pink",
}


def phase_colour(phase: str) -> str:
    """The same in every report. Phases that the probe does not write itself share one."""
    return _PHASE_COLOURS.get(phase, "slate")


def tick(name: object) -> str:
    # plotly.js reads tags in its labels, links among them. It knows no entity for a quote.
    return html.escape(shortened(name, 32), quote=False)


def axis(title: str = "", values: Sequence[float] = ()) -> Plotly:
    """Logarithmic where the values span too much for a linear one."""
    positive = [value for value in values if value > 0]
    named: Plotly = {"title": {"text": title, "standoff": 8}}
    if not positive or max(positive) <= 12 * min(positive):
        return named | ({"rangemode": "tozero", "tickformat": ",~f"} if values else {})
    every_power_of_ten = max(positive) > 300 * min(positive)
    ticks = {"dtick": 1 if every_power_of_ten else "D2", "minorloglabels": "complete"}
    return named | ticks | {"type": "log", "tickformat": ",~f"}


def chart(
    name: str, traces: list[Plotly], x: Plotly, y: Plotly, height: int = 300, **layout: object
) -> str:
    """The plot, under a key to those of its traces that have a name. Nothing if it has no trace."""
    if not traces:
        return ""
    grid = {
        "gridcolor": "grid",
        "zerolinecolor": "line",
        "automargin": True,
        "ticklabelstandoff": 6,
    }
    look = {
        "margin": {"l": 10, "r": 20, "t": 8, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "soft"},
        "paper_bgcolor": "card",
        "plot_bgcolor": "card",
        "showlegend": False,
        "xaxis": grid | x,
        "yaxis": grid | y,
    }
    # Most lines of the tooltips recur, so each is sent once and known by its number.
    lines: dict[str, int] = {}
    tips = [
        [[lines.setdefault(line, len(lines)) for line in tip.split("\n")] for tip in own]
        for own in (trace["customdata"] for trace in traces)
    ]
    drawn = [trace | {"customdata": own} for trace, own in zip(traces, tips, strict=True)]
    figure = {"data": drawn, "layout": look | layout, "lines": list(lines)}
    # The figure travels as an attribute's text, so none of it can end a script.
    data = html.escape(json.dumps(figure, separators=(",", ":")), quote=False).replace("'", "&#39;")
    key = "".join(
        f'<span><i class="{trace["marker"].get("symbol", "circle")}" '
        f'style="background: var(--{trace["marker"]["color"]})"></i>'
        f"{text(trace['name'], 60)}</span>"
        for trace in traces
        if "name" in trace
    )
    return (key and f'<div class="key">{key}</div>') + (
        f'<div class="chart" id="{name}" style="height: {height}px" tabindex="0" '
        f'role="application" aria-label="A plot. The arrow keys go through its points." '
        f"data-figure='{data}'></div>"
    )
