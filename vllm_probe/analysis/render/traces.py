"""Folded traces in the terminal: a summary, or a comparison of two."""

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.render.summary import show_section
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.traces.compare import WHOLE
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


def show_comparison(result: Row) -> None:
    for row in result["regressions"]:
        what = "the whole step" if row["region"] == WHOLE else region_name(row["region"])
        terminal.paragraph(
            f"Regression: {what} in {row['phase']}, from {milliseconds(row['base_ms'])} to "
            f"{milliseconds(row['new_ms'])} ms a step ({_change(row)}).",
            "bold red",
        )
    if not result["comparable"]:
        terminal.paragraph("The traces have no steps of the same phase and size.", "bold")
    elif not result["regressions"]:
        threshold = f"{result['threshold_percent']:g}%"
        terminal.paragraph(f"No regression above {threshold} between like-shaped steps.", "bold")
    if result["changes"]:
        terminal.table(
            "Kernel time of the median step",
            ("phase", "region", "base ms", "new ms", "change"),
            [
                (
                    row["phase"],
                    "(all)" if row["region"] == WHOLE else row["region"],
                    milliseconds(row["base_ms"]),
                    milliseconds(row["new_ms"]),
                    _change(row),
                )
                for row in result["changes"]
            ],
        )
    if result["kernel_changes"]:
        terminal.table(
            "Kernels that changed most, mean per step",
            ("phase", "region", "base ms", "new ms", "name"),
            [
                (
                    row["phase"],
                    row["region"],
                    milliseconds(row["base_ms"]),
                    milliseconds(row["new_ms"]),
                    short_name(row["name"]),
                )
                for row in result["kernel_changes"]
            ],
        )
    terminal.say()
    for side in ("base", "new"):
        unclassified = f"{percent(result[side]['unclassified_share'])} is unclassified."
        for text in [unclassified, *result[side]["notes"]]:
            terminal.paragraph(f"{side.title()}: {text}")
    for note in result["notes"]:
        terminal.paragraph(note)


def _change(row: Row) -> str:
    return "new" if row["change_percent"] is None else f"{row['change_percent']:+.1f}%"
