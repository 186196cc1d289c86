"""A summary in the terminal: the verdict, what users felt, the causes, and the tables."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration

# What is shown is chosen for this screen, so that it does not depend on the reader's terminal.
_SCREEN_LINES, _SCREEN_COLUMNS = 24, 80
# These facts say what the figures leave out, so they are shown whether or not they fit.
_GAPS_IN_DATA = ("lost_data", "not_recording")
_STYLES = {True: "bold green", False: "bold red", None: "bold"}


class _Paragraph(NamedTuple):
    text: str = ""
    style: str | None = None
    prefix: str = ""

    @property
    def height(self) -> int:
        lines = terminal.wrap(self.prefix + self.text, _SCREEN_COLUMNS, len(self.prefix))
        return max(1, len(lines))


_CAUSES = "Causes, the most costly first (times are UTC)"


def show_brief(summary: Summary) -> None:
    """One screen. Plain facts fill the room that the causes leave."""
    above = [_Paragraph(summary.verdict, _STYLES[summary.healthy]), *_spaced(_latency(summary))]
    problems = summary.problems
    above += _causes(problems, False)
    more = "the other causes' evidence and advice, and " if problems[1:] else ""
    read = [summary.scope.lines[0], *summary.scope.data.notes]
    below = _spaced([*map(_Paragraph, read), _Paragraph(f"Add --details for {more}the tables.")])
    # One line goes to the space above the facts.
    room, facts = _SCREEN_LINES - 1 - sum(each.height for each in above + below), []
    for finding in summary.facts:
        fact = _Paragraph(finding.text, prefix="* ")
        if fact.height <= room or finding.kind in _GAPS_IN_DATA:
            facts.append(fact)
            room -= fact.height
    _show(above + _spaced(facts) + below)


def show_details(summary: Summary) -> None:
    terminal.paragraph(summary.verdict, _STYLES[summary.healthy])
    show_section(summary.latency)
    show_section(summary.targets)
    show_causes(summary.problems, True)
    _show(_spaced([_Paragraph(finding.text, prefix="* ") for finding in summary.facts]))
    _show(_spaced(list(map(_Paragraph, [*summary.scope.lines, *summary.scope.data.notes]))))
    for section in summary.sections_except(summary.scope, summary.latency, summary.targets):
        show_section(section)


def show_causes(problems: Sequence[Finding], details: bool, title: str = _CAUSES) -> None:
    _show(_causes(problems, details, title))


def _causes(problems: Sequence[Finding], details: bool, title: str = _CAUSES) -> list[_Paragraph]:
    """Without `details`, only the first is in full."""
    parts = [
        part
        for number, each in enumerate(problems, 1)
        for part in (
            _in_full(number, each) if details or number == 1 else [_in_brief(number, each)]
        )
    ]
    return _spaced(parts and [_Paragraph(title, "bold"), *parts])


def show_section(section: Section[object]) -> None:
    if (table := section.table) and table.rows:
        terminal.table(table.title, table.headers, table.rows)
    _show(_spaced(list(map(_Paragraph, section.lines))))


def _latency(summary: Summary) -> list[_Paragraph]:
    waits = [
        f"{name.capitalize()}: p50 {duration(each.p50_ms)}, p99 {duration(each.p99_ms)}, "
        f"longest {duration(each.max_ms)}."
        for name, each in summary.latency.data.named()
    ]
    figures = " ".join([*summary.latency.lines, *summary.scheduler.brief])
    return list(map(_Paragraph, filter(None, [*waits, figures, *summary.targets.lines])))


def _in_full(number: int, finding: Finding) -> list[_Paragraph]:
    return [
        _Paragraph(finding.text, prefix=f"{number}. "),
        *(_Paragraph(text, prefix="   - ") for text in finding.evidence),
        *([_Paragraph(finding.advice, "bold", prefix="   ")] if finding.advice else []),
    ]


def _in_brief(number: int, finding: Finding) -> _Paragraph:
    """Its first sentence, and as many more as fit on two lines."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", finding.text)
    while True:
        brief = _Paragraph(" ".join(sentences), prefix=f"{number}. ")
        if brief.height <= 2 or len(sentences) == 1:
            return brief
        sentences.pop()


def _spaced(paragraphs: list[_Paragraph]) -> list[_Paragraph]:
    """With an empty line before them, if there are any."""
    return paragraphs and [_Paragraph(), *paragraphs]


def _show(paragraphs: list[_Paragraph]) -> None:
    for each in paragraphs:
        terminal.paragraph(*each)
