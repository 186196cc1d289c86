"""The plots against time: what users waited, the queue and the KV cache, and the forwards."""

from collections.abc import Callable

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.render.html import dots
from vllm_probe.analysis.render.html.charts import axis, phase_colour
from vllm_probe.analysis.render.html.dot_causes import Look, cause_looks, describe_cause, explain
from vllm_probe.analysis.render.html.dots import Dot
from vllm_probe.analysis.render.html.figures import MAX_PHASES
from vllm_probe.analysis.render.html.markup import heading, paragraphs, shortened
from vllm_probe.analysis.render.html.time_axis import TimeAxis, controls
from vllm_probe.analysis.summary import Summary
from vllm_probe.wording import QUEUE_LIMITS, counted, describe_batch, duration, time_of_day

_THINNED = (
    "Each dot is drawn where it began. Of many in one moment, the longest and a usual one are "
    "drawn, and zooming in brings more."
)
_FOR_ALL = " The page does not hold every one: for that, give `report` a shorter period."


def plots(recording: Recording, summary: Summary) -> tuple[str, TimeAxis | None]:
    timed = summary.scope.data.period is not None
    forwards = dots.forwards(recording, list(summary.phases.data.phases)[:MAX_PHASES], timed)
    gaps = dots.token_gaps(recording) if summary.latency.data.inter_token else []
    firsts, load = dots.first_tokens(recording), dots.load(recording)
    if not (drawn := [*forwards, *gaps, *firsts, *load]):
        return "", None
    x = _time_axis(drawn, timed, bool(recording.clocks.notes))
    explain([*forwards, *gaps, *firsts], summary)
    causes = cause_looks({row.series for row in (*gaps, *firsts)})
    phases = {row.series: Look(row.series, phase_colour(row.series)) for row in forwards}
    titled = {
        "Waits between tokens, by cause": _scatter("between-tokens", gaps, causes, _gap_tip, x),
        "Waits for the first token": _scatter("first-token", firsts, causes, _first_tip, x, 190),
        "Requests and the KV cache": _load(load, x),
        "Forwards, by phase": _scatter("forwards", forwards, phases, _forward_tip, x),
    }
    lacks_some = any(own and own[0].among > len(own) for own in (forwards, gaps, firsts))
    above = paragraphs(_THINNED + _FOR_ALL * lacks_some) + controls(x)
    return above + "".join(heading(title) + plot for title, plot in titled.items() if plot), x


def _time_axis(rows: list[Dot], timed: bool, clock_was_set: bool) -> TimeAxis:
    first = min(rows, key=lambda row: row.at_us)
    if not timed:
        return TimeAxis.of_numbers(first.at_us, max(row.at_us for row in rows))
    last_us = max(row.at_us + round(1000 * row.ms) for row in rows)
    return TimeAxis(first.at_us, last_us, None if clock_was_set else first.unix_us)


def _scatter(
    name: str,
    rows: list[Dot],
    series: dict[str, Look],
    tip: Callable[[Dot], list[str]],
    x: TimeAxis,
    height: int = 240,
) -> str:
    traces = [
        {
            "mode": "markers",
            "name": shortened(look.name, 60),
            "x": [x.place(row.at_us) for row in own],
            "y": [round(row.ms, 3) for row in own],
            "marker": {
                "color": look.colour,
                "symbol": look.symbol,
                "size": [9 if row.spike else 5 for row in own],
                "line": {"width": 0},
                "opacity": 0.9,
            },
            "customdata": ["\n".join(tip(row)) for row in own],
        }
        for key, look in series.items()
        if (own := [row for row in rows if row.series == key])
    ]
    return x.chart(name, traces, axis("ms", [row.ms for row in rows]), height)


def _opening(row: Dot, what: str, cause: str | None) -> list[str]:
    lines = [f"{duration(row.ms)} {what}"]
    if row.unix_us is not None:
        lines.append(f"From {time_of_day(row.unix_us)} UTC")
    if said := describe_cause(row, cause):
        lines.append(f"Cause: {said.replace('`', '')}")
    return lines


def _step_lines(row: Dot) -> list[str]:
    batch = row.decode_tokens, row.streams, row.requests, row.held_tokens
    lines = [] if row.requests is None else [f"Batch: {describe_batch(*batch)}"]
    if row.kv_usage is not None:
        lines.append(f"{row.waiting:,} waiting; KV cache {row.kv_usage:.0%} full")
    return lines


def _gap_tip(row: Dot) -> list[str]:
    return [*_opening(row, "between tokens", row.series), *_step_lines(row)]


def _first_tip(row: Dot) -> list[str]:
    own = f"A prompt of {counted(row.prompt_tokens, 'token')}"
    own += f", in the queue for {duration(ms)}" if (ms := row.queue_ms or 0) >= 1 else ""
    return [*_opening(row, "to the first token", row.series), own, *_step_lines(row)]


def _forward_tip(row: Dot) -> list[str]:
    step = "" if row.forward_step is None else f"Step {row.forward_step:,}, "
    # All ranks wait for a slow one, so the rank that timed it would be taken for the culprit.
    where = step + shortened(row.series, 40) + f", rank {row.tp_rank}" * (not row.explanation)
    return [*_opening(row, "forward", row.cause), *_step_lines(row), where]


def _load(rows: list[Dot], x: TimeAxis) -> str:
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
    return x.chart("queue", traces, y, 190, yaxis2=share)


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
