"""The body of the page for vLLM's own statistics: the findings, and the load over time."""

from collections.abc import Callable
from functools import partial

from vllm_probe.analysis.render.html import opening
from vllm_probe.analysis.render.html.charts import Plotly, axis
from vllm_probe.analysis.render.html.markup import heading, paragraphs, section, table
from vllm_probe.analysis.render.html.time_axis import TimeAxis, controls
from vllm_probe.analysis.vllm_stats.load import Sums, hit_share, ratio
from vllm_probe.analysis.vllm_stats.summary import StatsSummary

_Figure = Callable[[Sums], float | None]
_mean = partial(ratio, to="weight_s")
# By each plot's title and factor: its lines' names, colours and figures.
_PLOTS: dict[tuple[str, int], list[tuple[str, str, _Figure]]] = {
    ("requests", 1): [
        ("running", "blue", partial(_mean, name="running")),
        ("waiting", "orange", partial(_mean, name="waiting")),
    ],
    ("percent", 100): [
        ("KV cache in use", "purple", partial(_mean, name="kv_usage")),
        ("prefix hits", "teal", hit_share),
    ],
    ("tokens a second", 1): [
        ("output", "blue", partial(ratio, name="output_tokens", to="seconds")),
        ("prompts", "orange", partial(ratio, name="prompt_tokens", to="seconds")),
    ],
}


def body(summary: StatsSummary) -> str:
    tables = [each.table for each in summary.tables if each.table and each.table.rows]
    return "".join(
        [
            opening.banner(
                summary.verdict, "problem" if summary.problems else "fact", *summary.lines
            ),
            section("findings", "Findings", *map(opening.finding, summary.findings)),
            section("timeline", "The load over time", _plots(summary)),
            section("engine", "Figures", *(heading(each.title) + table(each) for each in tables)),
        ]
    )


def _plots(summary: StatsSummary) -> str:
    """Of the engine with the most costly problem."""
    worst = max(summary.judged, key=lambda each: (each.problem and each.problem.cost_s) or 0)
    timed = [(round(1e6 * s.time_s), s.sums) for s in worst.replica.load.slices if s.time_s]
    if len(timed) < 2:
        return ""
    x = TimeAxis.of_wall_clock(timed[0][0], timed[-1][0])
    plots = [paragraphs(f"This is {worst.replica.name}.")] if summary.judged[1:] else []
    plots.append(controls(x))
    for number, ((title, factor), lines) in enumerate(_PLOTS.items()):
        traces: list[Plotly] = []
        for name, colour, figure in lines:
            points = [(us, factor * y) for us, sums in timed if (y := figure(sums)) is not None]
            traces += [
                {
                    "mode": "lines+markers",
                    "name": name,
                    "x": [x.place(us) for us, _ in points],
                    "y": [round(y, 2) for _, y in points],
                    "marker": {"color": colour, "size": 4},
                    "line": {"color": colour, "width": 1.5},
                    "customdata": [
                        f"{y:,.1f} {name}\n{summary.source.write_time(us)}" for us, y in points
                    ],
                }
            ] * bool(points)
        plots.append(x.chart(f"load-{number}", traces, axis(title) | {"rangemode": "tozero"}, 220))
    return "".join(plots)
