"""The report's sections on stalls and the all-reduce check."""

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.render.html import figures
from vllm_probe.analysis.render.html.markup import (
    folded,
    paragraphs,
    preformatted,
    section,
    table,
    text,
)
from vllm_probe.analysis.render.stalls import cells
from vllm_probe.analysis.stalls.causes import rename_by_cause
from vllm_probe.analysis.stalls.places import Found, group
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.all_reduce import read_checks
from vllm_probe.analysis.summary.section import Table

_MAX_STACKS = 3


def stall_section(recording: Recording) -> str:
    rows = group(rename_by_cause(list(map(Found.of, recording.stalls)), recording))
    if not rows:
        none = "No event-loop stall, long GC pause or sampled slow forward was recorded."
        unknown = "Stalls are saved in the launch folder, and none was given."
        return section(
            "stalls", "Stalls", paragraphs(none if recording.inputs.folders else unknown)
        )
    grouped = Table(
        "Stalls",
        ("kind", "in", "where", "count", "total s", "longest s"),
        [(row.kind, row.coroutine, row.where, *cells(row)) for row in rows],
    )
    sampled = [row for row in rows if row.stack][:_MAX_STACKS]
    stacks = [folded(f"Stack at {row.where}", preformatted(row.stack)) for row in sampled]
    return section("stalls", "Stalls", table(grouped, text), *stacks)


def check_section(recording: Recording, summary: Summary) -> str:
    checks = read_checks(recording)
    if not checks:
        return ""
    grades = paragraphs(*summary.all_reduce.lines)
    return section("all-reduce", "All-reduce at start-up", grades, figures.all_reduce(checks[0]))
