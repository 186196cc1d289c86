"""The axis that the timelines share, and the buttons that move it. zoom.js draws both."""

from dataclasses import dataclass

from vllm_probe.analysis.render.html.charts import Plotly, axis, chart

# The same on every plot, so that their times line up.
_MARGIN = {"l": 64, "r": 44, "t": 8, "b": 44}
_BUTTONS = {
    "in": "Zoom in",
    "out": "Out",
    "earlier": "Earlier",
    "later": "Later",
    "whole": "All",
}


@dataclass(frozen=True)
class TimeAxis:
    """In seconds from `first_us`. Both ends are on the steady clock."""

    first_us: int
    last_us: int
    # The wall clock at `first_us`. None if it was set during the run, so that it cannot label it.
    unix_us: int | None
    # Without times, the ends are forwards' numbers.
    timed: bool = True

    @classmethod
    def of_wall_clock(cls, first_us: int, last_us: int) -> "TimeAxis":
        return cls(first_us, last_us, first_us)

    @classmethod
    def of_numbers(cls, first: int, last: int) -> "TimeAxis":
        return cls(first, last, None, timed=False)

    def place(self, at_us: int) -> float:
        return round((at_us - self.first_us) / 1e6, 4) if self.timed else at_us

    def chart(self, name: str, traces: list[Plotly], y: Plotly, height: int, **more: object) -> str:
        title = "seconds from the start" if self.timed else "forward's number"
        fixed = {"automargin": False, "zeroline": False}
        x = axis(title if self.unix_us is None else "") | fixed
        return chart(name, traces, x, y | fixed, height, margin=_MARGIN, **more)


def controls(x: TimeAxis) -> str:
    buttons = "".join(f'<button name="{name}">{label}</button>' for name, label in _BUTTONS.items())
    origin = "" if x.unix_us is None else f' data-unix-ms="{x.unix_us / 1000}"'
    return (
        "<p>Point at a dot or tap it for its figures, and drag across a plot to zoom."
        '<span class="keys"> In a plot, the left and right keys go through the dots by time, up '
        "and down by height, and + and - zoom.</span></p>"
        f'<div id="zoom" data-first="{x.place(x.first_us)}" data-last="{x.place(x.last_us)}" '
        f'data-least="{0.02 if x.timed else 10}"{origin}>{buttons}<output></output></div>'
    )
