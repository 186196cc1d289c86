"""The section on the slowest steps: the longest of all, and those that were long for their size."""

from dataclasses import replace

from vllm_probe.analysis.render.html import markup
from vllm_probe.analysis.render.html.dot_causes import found_in_forwards
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.section import Table

_FOR_THEIR_SIZE = "A step that is long only because of its prefill is not among these."


def section(summary: Summary) -> str:
    longest, unusual = markup.table(_longest(summary)), markup.table(_without_prefills(summary))
    title = "The longest" + " of the latest raw records" * bool(summary.scope.data.rollups)
    return markup.section(
        "slowest",
        "Slowest steps",
        longest and markup.heading(title) + longest,
        markup.paragraphs(*summary.engine_time.lines),
        unusual and markup.heading("Forwards that were slow against others of their size"),
        unusual and unusual + markup.paragraphs(_FOR_THEIR_SIZE),
    )


def _longest(summary: Summary) -> Table | None:
    """Its last column has the same cause as the step's dots."""
    if (table := summary.engine_time.table) is None:
        return None
    rows = []
    for row, step in zip(table.rows, summary.engine_time.data.longest_steps, strict=True):
        found = found_in_forwards(summary, step.cause, (step.run, step.dp_rank, step.step))
        rows.append([*row[:-1], found.explanation] if found else row)
    return replace(table, rows=rows)


def _without_prefills(summary: Summary) -> Table | None:
    """The summary lists only the first prefill of each size, which would read as all of them."""
    if (table := summary.slow_steps.table) is None:
        return None
    listed = zip(table.rows, summary.slow_steps.data.slowest, strict=True)
    return replace(table, rows=[row for row, step in listed if step.cause != "prefill"])
