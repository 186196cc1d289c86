"""The plots against time: what users waited, the queue and the KV cache, and the forwards."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.render.html import dots
from vllm_probe.analysis.render.html.charts import axis, chart, phase_colour
from vllm_probe.analysis.render.html.dots import Dot
from vllm_probe.analysis.render.html.figures import MAX_PHASES
from vllm_probe.analysis.render.html.markup import heading, shortened
from vllm_probe.analysis.summary import Summary
from vllm_probe.causes import CAUSES
from vllm_probe.wording import (
    QUEUE_LIMITS,
    STEP_CAUSES,
    counted,
    describe_batch,
    duration,
    iso_time,
    time_of_day,
)

# Each cause's name in the key, and its colour.
_CAUSES = {
    "decode": ("usual", "blue"),
    "prefill": ("a prefill", "orange"),
    "queued": ("the queue", "purple"),
    "preempted": ("a preemption", "pink"),
    "host": (STEP_CAUSES["host"], "teal"),
    "suspended": (STEP_CAUSES["suspended"], "red"),
    "gap": (STEP_CAUSES["gap"], "red"),
    "api_server": ("a wait in the API server", "red"),
    "slow_forward": (STEP_CAUSES["slow_forward"], "amber"),
    "compile": (STEP_CAUSES["compile"], "amber"),
    "cold": (STEP_CAUSES["cold"], "grey"),
    "paused": (STEP_CAUSES["paused"], "grey"),
    "unknown": ("not known", "grey"),
}
_CAUSES |= {kind: (cause.name, "slate") for kind, cause in CAUSES.items() if kind not in _CAUSES}
# The same on every plot, so that their times line up.
_MARGIN = {"l": 58, "r": 44, "t": 8, "b": 40}


@dataclass(frozen=True)
class _TimeAxis:
    """The time of day; seconds, if the clock was set; or without times, the forwards' numbers."""

    layout: dict[str, object]
    place: Callable[[int], object]

    @classmethod
    def of(cls, rows: list[Dot], timed: bool, clock_was_set: bool) -> "_TimeAxis":
        if not timed:
            return cls(axis("forward's number"), int)
        first = min(rows, key=lambda row: row.at_us)
        start_us, last_us = first.unix_us or 0, max(row.at_us for row in rows)
        spare_us = max(1000, (last_us - first.at_us) // 50)

        def place(at_us: int) -> object:
            since_us = at_us - first.at_us
            return since_us / 1e6 if clock_was_set else str(iso_time(start_us + since_us))[:-1]

        ends = [place(first.at_us - spare_us), place(last_us + spare_us)]
        kind = axis("seconds from the start") if clock_was_set else {"type": "date"}
        return cls(kind | {"range": ends, "automargin": False}, place)


def plots(recording: Recording, summary: Summary) -> str:
    timed = summary.scope.data.period is not None
    forwards = dots.forwards(recording, list(summary.phases.data.phases)[:MAX_PHASES], timed)
    gaps = dots.token_gaps(recording) if summary.latency.data.inter_token else []
    firsts, load = dots.first_tokens(recording), dots.load(recording)
    if not (drawn := [*forwards, *gaps, *firsts, *load]):
        return ""
    x = _TimeAxis.of(drawn, timed, bool(recording.clocks.notes))
    phases = {row.series: (row.series, phase_colour(row.series)) for row in forwards}
    titled = {
        "Waits between tokens, by cause": _scatter("between-tokens", gaps, _CAUSES, _gap_tip, x),
        "Waits for the first token": _scatter("first-token", firsts, _CAUSES, _first_tip, x, 190),
        "Requests and the KV cache": _load(load, x),
        "Forwards, by phase": _scatter("forwards", forwards, phases, _forward_tip, x),
    }
    return "".join(heading(title) + plot for title, plot in titled.items() if plot)


def _scatter(
    name: str,
    rows: list[Dot],
    series: dict[str, tuple[str, str]],
    tip: Callable[[Dot], list[str]],
    x: _TimeAxis,
    height: int = 240,
) -> str:
    traces = [
        {
            "mode": "markers",
            "name": shortened(label, 60),
            "x": [x.place(row.at_us) for row in own],
            "y": [row.ms for row in own],
            "marker": {
                "color": colour,
                "size": [9 if row.spike else 5 for row in own],
                "line": {"width": 0},
                "opacity": 0.9,
            },
            "customdata": ["\n".join(tip(row)) for row in own],
        }
        for key, (label, colour) in series.items()
        if (own := [row for row in rows if row.series == key])
    ]
    y = axis("ms", [row.ms for row in rows])
    return chart(name, traces, x.layout, y, height, margin=_MARGIN)


def _opening(row: Dot, what: str) -> str:
    when = f", from {time_of_day(row.unix_us)} UTC" if row.unix_us is not None else ""
    return f"{duration(row.ms)} {what}{when}"


def _step_lines(row: Dot) -> list[str]:
    batch = row.decode_tokens, row.streams, row.requests, row.held_tokens
    lines = [] if row.requests is None else [f"Batch: {describe_batch(*batch)}"]
    if row.kv_usage is not None:
        lines.append(f"{row.waiting:,} waiting; KV cache {row.kv_usage:.0%} full")
    return lines


def _cause_lines(cause: str | None) -> list[str]:
    return [f"Cause: {_CAUSES[cause][0]}"] if cause and cause != "decode" else []


def _gap_tip(row: Dot) -> list[str]:
    return [_opening(row, "between tokens"), *_cause_lines(row.series), *_step_lines(row)]


def _first_tip(row: Dot) -> list[str]:
    own = f"A prompt of {counted(row.prompt_tokens, 'token')}"
    own += f", in the queue for {duration(ms)}" if (ms := row.queue_ms or 0) >= 1 else ""
    step = _step_lines(row)
    return [_opening(row, "to the first token"), *_cause_lines(row.series), own, *step]


def _forward_tip(row: Dot) -> list[str]:
    step = "" if row.forward_step is None else f"Step {row.forward_step:,}, "
    where = f"{step}{shortened(row.series, 40)}, rank {row.tp_rank}"
    return [_opening(row, "forward"), *_cause_lines(row.cause), *_step_lines(row), where]


def _load(rows: list[Dot], x: _TimeAxis) -> str:
    tips = list(map(_load_tip, rows))
    traces = [
        {
            "mode": "lines+markers",
            "name": name,
            "x": [x.place(row.at_us) for row in rows],
            "y": [getattr(row, key) for row in rows],
            "yaxis": side,
            "marker": {"color": colour, "size": 2},
            "line": {"color": colour, "width": 1.5, "shape": "hv"},
            "customdata": tips,
        }
        for key, name, colour, side in (
            ("running", "running", "blue", "y"),
            ("waiting", "waiting in the queue", "purple", "y"),
            ("kv_usage", "KV cache in use (right)", "slate", "y2"),
        )
        if rows
    ]
    share: dict[str, object] = {
        "overlaying": "y",
        "side": "right",
        "range": [0, 1.05],
        "tickformat": ".0%",
    }
    share |= {"showgrid": False, "zeroline": False, "tickmode": "linear", "dtick": 0.5}
    y = axis("requests") | {"rangemode": "tozero"}
    return chart("load", traces, x.layout, y, 190, margin=_MARGIN, yaxis2=share)


def _load_tip(row: Dot) -> str:
    lines = [
        f"{time_of_day(row.unix_us)} UTC",
        f"{row.running:,} running, {row.waiting:,} waiting",
        f"KV cache {row.kv_usage:.0%} full",
    ]
    if row.waiting and row.limit in QUEUE_LIMITS:
        lines.append(f"Waiting for {QUEUE_LIMITS[row.limit]}")
    if row.preemptions:
        lines.append(counted(row.preemptions, "preemption"))
    return "\n".join(lines)
