"""One self-contained HTML page about a recording."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from vllm_probe.analysis.plan import load_curve
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import read_launch, resolve
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.render.html import (
    crash,
    figures,
    incidents,
    load,
    opening,
    requests,
    steps,
    timeline,
    trend,
    vllm_stats,
)
from vllm_probe.analysis.render.html.markup import (
    folded,
    heading,
    paragraphs,
    prose,
    section,
    table,
    text,
)
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.analysis.traces.fold import Fold
from vllm_probe.analysis.traces.summary import summarize_fold
from vllm_probe.analysis.vllm_stats.summary import StatsSummary
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.slo import Slo

# Forbids every network request, so nobody learns that the page was opened.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
# In the order in which they run.
_SCRIPTS = ("tables.js", "charts.js", "dots.js", "zoom.js")
_NO_FORWARDS = "There are no times to show, as this launch has no forward saved."
_NO_FOLDER = "There are no times to show. If the server ran forwards, its launch folder has them."


def plotly_script() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise InputError("The report needs plotly: pip install plotly") from error
    return str(get_plotlyjs())


def render(summary: Summary, recording: Recording, paths: Sequence[str], script: str) -> str:
    """`paths` are as the user gave them. A directory's earlier launches may have crashed."""
    directories = [path for path in map(Path, paths) if path.is_dir()]
    logs = [path for path in recording.logs if path.is_file()]
    crashed = crash.find_crash([*directories, *logs], recording.inputs.folders)
    has_cause = bool(crashed and crashed.verdict.cause)
    body = [
        opening.verdict(summary, crashed),
        crash.section(crashed) if has_cause else "",
        opening.tiles(summary),
        opening.findings(summary),
        *_details(recording, summary),
        "" if has_cause else crash.section(crashed),
    ]
    # These notes name directories on the author's machine.
    private = recording.inputs.chosen + recording.inputs.notes
    notes = [note for note in recording.notes if note not in private]
    about = paragraphs(*summary.scope.lines, *notes)
    if selected := recording.selection.describe():
        about += f'<p id="selection">This page shows only what {text(selected)} selects.</p>'
    return _page(next(iter(recording.launches), None), about, "".join(body), script)


def render_fold(folded: Fold, script: str) -> str:
    """The page of traces of torch's profiler."""
    summary = summarize_fold(folded, name_characters=200)
    body = [
        opening.banner(summary.verdict, "fact"),
        section("findings", "Findings", *map(opening.finding, summary.findings[1:])),
        section(
            "regions",
            "Where a step's time goes",
            figures.trace_regions(summary.regions.data["regions"]),
            *map(_titled, (summary.regions, summary.near_limit)),
        ),
        section("kernels", "Kernels", _titled(replace(summary.kernels, lines=()), text)),
        section("steps", "Steps", *map(_titled, (summary.phases, summary.ranks))),
    ]
    # The notes name files on the author's machine.
    about = paragraphs(*(line for line in summary.scope.lines if line not in folded.notes))
    return _page(None, about, "".join(body), script)


def render_stats(summary: StatsSummary, script: str) -> str:
    """The page of vLLM's own statistics."""
    about = paragraphs(summary.read, *summary.source.notes, summary.cannot_show)
    return _page(None, about, vllm_stats.body(summary), script)


def render_failed_start(paths: Sequence[str]) -> str | None:
    """The page of a server that died before its first forward, or None if it did not."""
    folders = resolve(paths).folders
    readable = [path for path in map(Path, paths) if path.is_dir() or path.is_file()]
    crashed = crash.find_crash(readable, folders)
    if crashed is None or crashed.verdict.cause is None:
        return None
    about = paragraphs(_NO_FORWARDS if folders else _NO_FOLDER)
    body = opening.verdict(None, crashed) + crash.section(crashed)
    return _page(read_launch(folders[-1]) if folders else None, about, body, "")


def _page(launch: Launch | None, about: str, body: str, script: str) -> str:
    title = text((launch and launch.flags.get("model")) or "Profile of a vLLM server", 120)
    if launch:
        versions = [f"{n} {v}" for n, v in launch.versions.items() if n in ("vllm", "torch")]
        mode = [launch.visibility.mode] if launch.visibility else []
        about = paragraphs(" · ".join([*versions, *mode, f"run {launch.run}"])) + about
    style, *own = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", *_SCRIPTS)
    )
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · vllm-probe</title><style>{style}</style></head>
<body><header><p class="brand">vllm-probe</p><h1>{title}</h1>{about}</header>
<main>{body}{_launch_section(launch)}</main>
<div id="ring" hidden></div><div id="tooltip" role="status" hidden></div>
<script>{script}</script><script>{"".join(own)}</script></body></html>
"""


def _titled(part: Section[object], cell_as: Callable[[str, int], str] = prose) -> str:
    rows = table(part.table, cell_as)
    return (
        (heading(part.table.title) if part.table and rows else "") + rows + paragraphs(*part.lines)
    )


def _details(recording: Recording, summary: Summary) -> list[str]:
    plots, x = timeline.plots(recording, summary)
    by_size = figures.batch_size(recording.database, list(summary.phases.data.phases))
    title = f"Timeline{' of the latest raw records' * bool(summary.scope.data.rollups)} (UTC)"
    others = summary.sections_except(
        *(summary.scope, summary.latency, summary.trend, summary.regions, summary.near_limit),
        *(summary.timer_lines, summary.batch_sizes, summary.ranks, summary.gpus),
        *(summary.slow_steps, summary.all_reduce, summary.targets, summary.engine_time),
        *[summary.groups] * bool(summary.groups.table),
    )
    met = summary.targets.data.slo
    slo = Slo(**met.targets) if met else None
    curve = load_curve(recording.inputs, recording.window.period, slo)
    return [
        section(
            "targets", "Targets", paragraphs(*summary.targets.lines), table(summary.targets.table)
        ),
        requests.section(recording, summary, x),
        section("timeline", title, plots),
        section(
            "trend", "Trend (UTC)", trend.plot(summary.trend.data.trend), _titled(summary.trend)
        ),
        section("load", "Latency against load", load.plot(curve)),
        section(
            "groups",
            "Who used the engine",
            table(summary.groups.table, text),
            paragraphs(*summary.groups.lines) if summary.groups.table else "",
        ),
        section("engine", "Where the engine's time went", *map(_titled, others)),
        section(
            "regions",
            "Where a forward's time goes",
            figures.regions(summary.regions.data.regions),
            paragraphs(*summary.regions.lines),
            folded("Figures", table(summary.regions.table)),
            *map(_titled, (summary.near_limit, summary.timer_lines)),
            style="half" if by_size else "",
        ),
        section(
            "batch-size",
            "Time against batch size",
            by_size and by_size + paragraphs("The median and quartiles."),
            folded("Figures", table(summary.batch_sizes.table)),
            style="half",
        ),
        section(
            "ranks",
            "Ranks and GPUs",
            paragraphs(*summary.ranks.lines),
            figures.lateness(summary.ranks.data),
            table(summary.ranks.table),
            _titled(summary.gpus),
        ),
        steps.section(summary),
        incidents.stall_section(recording),
        incidents.check_section(recording, summary),
    ]


def _launch_section(launch: Launch | None) -> str:
    if launch is None:
        return ""
    facts = launch.model_dump(mode="json")
    parts = []
    for title, key in (("Versions", "versions"), ("vLLM's flags", "flags"), ("Probe", "settings")):
        rows = [(k, v if isinstance(v, str) else json.dumps(v)) for k, v in facts[key].items()]
        parts.append(folded(title, table(Table(title, ("name", "value"), rows), text)))
    return section("launch", "The launch", *parts)
