"""A summary, a comparison and a fleet from vLLM's own statistics, in the terminal."""

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.render.compare import show_startups
from vllm_probe.analysis.render.summary import show_causes, show_section
from vllm_probe.analysis.summary.section import Section
from vllm_probe.analysis.vllm_stats.compare import StatsComparison
from vllm_probe.analysis.vllm_stats.figures import engines_table
from vllm_probe.analysis.vllm_stats.fleet import StatsFleet
from vllm_probe.analysis.vllm_stats.summary import StatsSummary
from vllm_probe.wording import setting_value

_MAX_ROWS = 20


def show_summary(summary: StatsSummary, details: bool) -> None:
    _show_verdict(summary.verdict, bool(summary.problems))
    _show_lines(summary.lines)
    show_causes(summary.problems, details, "Causes, the most costly first")
    if summary.facts:
        terminal.say()
    for fact in summary.facts:
        advice = fact.advice if details or fact.kind != "startup" else None
        terminal.paragraph(" ".join(filter(None, [fact.text, advice])), prefix="* ")
    _show_lines([summary.read, *summary.source.notes, summary.cannot_show])
    for section in summary.tables if details else ():
        show_section(section)


def show_comparison(result: StatsComparison) -> None:
    _show_verdict(result.verdict, bool(result.new.problems))
    for name, side in (("Base", result.base), ("New", result.new)):
        terminal.say()
        terminal.line(name, "bold")
        for text in [side.read, *side.source.notes, *side.lines]:
            terminal.paragraph(text, prefix="  ")
        for finding in side.problems:
            terminal.paragraph(finding.text, prefix="  - ")
            if side is result.new and finding.advice:
                terminal.paragraph(finding.advice, "bold", prefix="    ")
    show_startups(*(side.startup.data.startup for side in (result.base, result.new)))
    if rows := [
        (each["name"], setting_value(each["base"]), setting_value(each["new"]))
        for each in result.differences
    ]:
        terminal.table("What differs", ("name", "base", "new"), rows)
    _show_lines(["Other traffic changes these figures too.", result.new.cannot_show])


def show_fleet(result: StatsFleet) -> None:
    _show_verdict(result.verdict, bool(result.findings))
    show_causes(result.findings, False, "What stands out")
    show_section(Section(None, table=engines_table(result.replicas, _MAX_ROWS)))
    summary = result.summary
    restarts = [each.text for each in summary.facts if each.kind == "restarts"]
    _show_lines([*restarts, summary.read, *summary.source.notes, summary.cannot_show])


def _show_verdict(text: str, is_problem: bool) -> None:
    terminal.paragraph(text, "bold red" if is_problem else "bold")


def _show_lines(lines: list[str]) -> None:
    for text in ["", *lines] if lines else ():
        terminal.paragraph(text)
