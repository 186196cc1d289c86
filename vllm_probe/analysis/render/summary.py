"""A summary in the terminal: the verdict, what users felt, the causes, and then the tables."""

from collections.abc import Sequence

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding


def show(summary: Summary) -> None:
    styles = {True: "bold green", False: "bold red", None: "bold"}
    terminal.paragraph(summary.verdict, styles[summary.healthy])
    show_section(summary.latency)
    if summary.problems:
        show_problems("Causes, the most costly first (times are UTC)", summary.problems)
    if facts := [finding for finding in summary.findings if not finding.problem]:
        terminal.say()
        for finding in facts:
            terminal.paragraph(finding.text, prefix="* ")
    terminal.say()
    for text in [*summary.scope.lines, *summary.scope.data["notes"]]:
        terminal.paragraph(text)
    for section in (
        summary.trend,
        summary.runs,
        summary.scheduler,
        summary.engine_time,
        summary.phases,
        summary.limits,
        summary.batch_sizes,
        summary.regions,
        summary.near_limit,
        summary.timer_lines,
        summary.ranks,
        summary.gpus,
        summary.all_reduce,
        summary.slow_steps,
    ):
        show_section(section)


def show_problems(title: str, problems: Sequence[Finding]) -> None:
    terminal.say()
    terminal.line(title, "bold")
    for number, finding in enumerate(problems, 1):
        terminal.paragraph(finding.text, prefix=f"{number}. ")
        for text in finding.evidence:
            terminal.paragraph(text, prefix="   - ")
        if finding.advice:
            terminal.paragraph(finding.advice, "bold", prefix="   ")


def show_section(section: Section) -> None:
    if (table := section.table) and table.rows:
        terminal.table(table.title, table.headers, table.rows)
    if section.lines:
        terminal.say()
    for text in section.lines:
        terminal.paragraph(text)
