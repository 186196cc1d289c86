"""Folded traces in the terminal: a summary, or a comparison of two."""

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.render.summary import show_section
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.traces.compare import WHOLE, RegionShift, Shift, TraceComparison
from vllm_probe.analysis.traces.summary import TraceSummary, short_name
from vllm_probe.wording import milliseconds, percent


def show_summary(summary: TraceSummary) -> None:
    terminal.paragraph(summary.verdict, "bold")
    for finding in summary.findings[1:]:
        terminal.paragraph(finding.text, prefix="* ")
        if finding.advice:
            terminal.paragraph(finding.advice, "bold", prefix="  ")
    for section in vars(summary).values():
        show_section(section)


def show_comparison(result: TraceComparison) -> None:
    for row in result.regressions:
        what = "the whole step" if row.region == WHOLE else region_name(row.region)
        terminal.paragraph(
            f"Regression: {what} in {row.phase}, from {milliseconds(row.base_ms)} to "
            f"{milliseconds(row.new_ms)} ms a step ({_change(row)}).",
            "bold red",
        )
    if not result.comparable:
        terminal.paragraph("The traces have no steps of the same phase and size.", "bold")
    elif not result.regressions:
        threshold = f"{result.threshold_percent:g}%"
        terminal.paragraph(
            f"No regression above {threshold} between steps of the same size.", "bold"
        )
    headers = ("phase", "region", "base ms", "new ms")
    rows = [(*_cells(row), _change(row)) for row in result.changes]
    if rows:
        terminal.table("Kernel time of the median step", (*headers, "change"), rows)
    rows = [(*_cells(row), short_name(row.name)) for row in result.kernel_changes]
    if rows:
        terminal.table("Kernels that changed most, mean per step", (*headers, "name"), rows)
    terminal.say()
    for name, side in (("Base", result.base), ("New", result.new)):
        for text in [f"{percent(side['unclassified_share'])} is unclassified.", *side["notes"]]:
            terminal.paragraph(f"{name}: {text}")
    for note in result.notes:
        terminal.paragraph(note)


def _cells(row: Shift) -> tuple[str | None, ...]:
    region = "(all)" if row.region == WHOLE else row.region
    return row.phase, region, milliseconds(row.base_ms), milliseconds(row.new_ms)


def _change(row: RegionShift) -> str:
    return "new" if row.change_percent is None else f"{row.change_percent:+.1f}%"
