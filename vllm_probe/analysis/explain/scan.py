"""Splits a log into its starts, and picks out of each the errors that may have ended the server."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from vllm_probe.analysis.explain import wordings
from vllm_probe.analysis.explain.timeline import Timeline
from vllm_probe.analysis.read.lines import LogLine
from vllm_probe.analysis.read.log_wrappers import json_value
from vllm_probe.crash.brief import FAILURE_TAG
from vllm_probe.stacks import Frame, parse_frame

# Of more reports than this, the first and the last hundreds are kept.
_MAX_REPORTS = 500
_MAX_TEXT, _MAX_CODE = 4_000, 200
_MESSAGE_LINES, _WRAPPER_LINES = 12, 200
_MAX_WRITERS = 1_000
_MAX_FRAMES, _MAX_IMPORTS = 300, 20

# How releases before FAILURE_TAG worded the same things. These must never change.
_OLD_SUMMARY = re.compile(r"(?:vllm-probe: )?failure of kind (\w+)(?: in rank (\d{1,6}))?")
_OLD_HANG_ENDED = "The overdue forward finished after all"
_OLD_NAN = "came from module"

Form = Literal[
    # A traceback that ended a process or an engine's loop, or a line that says as much.
    "fatal",
    # A traceback printed with no logger, which does not show how far the error went.
    "printed",
    # A traceback that something caught and logged.
    "caught",
    # An exception's line with no traceback.
    "single",
    # Another process's account of a death, a dying process's own, and a scheduler's.
    "death",
    "native",
    "outside",
    # The probe's summary of a crash bundle.
    "summary",
]


@dataclass
class Report:
    """Something that may have ended the server."""

    line: LogLine
    # Its place among the log's messages. Line numbers repeat where newlines were lost.
    order: int
    # Of a chain of exceptions, each one's message, innermost first.
    texts: list[str]
    form: Form
    frames: list[Frame] = field(default_factory=list)
    # For each of `texts`, how many of the frames came before it.
    depths: list[int] = field(default_factory=list)
    # The line of code under each frame that raised, by that frame's depth.
    code: dict[int, str] = field(default_factory=dict)
    # The line before its traceback.
    heading: str = ""
    # Only a summary states these. `event` is as in a bundle.
    kind: str | None = None
    rank: int | None = None
    event: str | None = None

    def frames_of(self, index: int) -> list[Frame]:
        """The frames down to where one of `texts` was raised."""
        return self.frames[: self.depths[index]] if self.depths else self.frames

    def code_of(self, index: int) -> str:
        return self.code.get(len(self.frames_of(index)), "")


@dataclass
class Start:
    """The part of a log that one start wrote."""

    log_name: str
    first_line: int
    timeline: Timeline = field(default_factory=Timeline)
    reports: list[Report] = field(default_factory=list)
    # When the probe last said that an overdue forward had finished.
    hang_ended: int = 0
    nccl_warnings: list[LogLine] = field(default_factory=list)
    # Imports that failed, and that vLLM went on after.
    failed_imports: list[Report] = field(default_factory=list)
    # Errors that cannot have ended the server, and the last of them.
    other_errors: int = 0
    last_other_error: Report | None = None
    # Whether any line is of a kind that vLLM writes.
    recognised: bool = False

    def source(self, line: LogLine) -> str:
        return f"{self.log_name}:{line.number}"


@dataclass
class _Traceback:
    report: Report
    # False for one that is cut at its top, and for an exception's line alone.
    has_header: bool = True
    # The level of the line before it, if a custom format logged the two as one message.
    level: str | None = None
    # A paste may have indented all of it.
    indent: str = ""
    outermost: Frame | None = None
    awaiting: Literal["exception", "traceback", "nothing"] = "exception"
    # The message's last line so far, and how many more it may have.
    message_end: LogLine | None = None
    more_lines: int = 0
    # The line under the last frame.
    code: str = ""

    def take_exception(self, line: LogLine, text: str, order: int) -> None:
        if not self.report.texts:
            self.report.line, self.report.order = line, order
        self.report.texts = [*self.report.texts[:10], text.lstrip(" |")]
        self.report.depths = [*self.report.depths[:10], len(self.report.frames)]
        self.report.code[len(self.report.frames)] = self.code
        self.awaiting, self.message_end = "nothing", line
        self.more_lines = _WRAPPER_LINES if wordings.WRAPPER.search(text) else _MESSAGE_LINES

    def take_more(self, line: LogLine, text: str) -> bool:
        """Add the line to the message, if it is part of that."""
        end, texts = self.message_end, self.report.texts
        if end is None or not self.more_lines:
            return False
        # vLLM's logger repeats its header on each line of a message.
        is_next = line.header == end.header if line.header else line.number <= end.number + 3
        named = wordings.NAMED_ERROR.match(text) and not text.startswith("nccl")
        wrapped = wordings.WRAPPER.search(texts[-1].partition("\n")[0])
        if not is_next or wordings.OTHER_OUTPUT.match(text) or (named and not wrapped):
            self.more_lines = 0
            return False
        if named:
            texts[-1] = text
            self.more_lines = _MESSAGE_LINES
        elif len(texts[-1]) < _MAX_TEXT:
            texts[-1] += f"\n{text}"
        self.message_end, self.more_lines = line, self.more_lines - 1
        return True


class _Scanner:
    def __init__(self, start: Start) -> None:
        self.start = start
        # Processes write at once, so each has its own traceback under way and its own last line.
        self._open: dict[object, _Traceback] = {}
        self._headings: dict[object, str] = {}
        self._previous: LogLine | None = None
        self._summary: Report | None = None
        self._order = 0

    def has_failed(self, line: LogLine) -> bool:
        """Whether the start under way has failed, given that `line` may be another's first."""
        # No start logs the same first line twice, so then a doubtful error was its end too.
        doubtful = () if self.start.timeline.has_logged(line) else ("printed", "caught")
        return any(
            report.line.source == line.source and report.form not in doubtful
            for report in self.close().reports
        )

    def close(self) -> Start:
        for writer in list(self._open):
            self._finish(writer)
        self.start.reports.sort(key=lambda report: report.order)
        return self.start

    def feed(self, line: LogLine) -> None:
        self._order += 1
        start, text = self.start, line.text[:_MAX_TEXT]
        writer = line.source, line.pid or line.tp_rank, line.level
        start.recognised = start.recognised or bool(
            line.process or (line.header and not line.custom)
        )
        if start.timeline.feed(line, text, self._order) or self._own_summary(line, text):
            start.recognised = True
        elif line.level in ("DEBUG", "INFO", "WARNING"):
            if (failed := wordings.IMPORT_FAILED.match(text)) and failed["error"]:
                report = Report(line, self._order, [failed["error"]], "caught", heading=text)
                self._add_failed_import(report)
        elif " NCCL WARN " in text and not line.level and not wordings.NAMED_ERROR.match(text):
            start.nccl_warnings = [*start.nccl_warnings[:50], line]
        elif not self._in_traceback(writer, line, text):
            self._single_line(writer, line, text)
            if len(self._headings) > _MAX_WRITERS:
                self._headings.clear()
                self.close()
            self._headings[writer] = text
        self._previous = line

    def _own_summary(self, line: LogLine, text: str) -> bool:
        """The probe's English summary of a bundle, and the tagged line that then replaces it."""
        own = self._summary if self._summary and self._summary.line.pid == line.pid else None
        _, tag, fields = text.partition(FAILURE_TAG) if line.level != "INFO" else ("", "", "")
        match json_value(fields) if tag else None:
            case {"event": "finished"}:
                self.start.hang_ended = self._order
            case {
                "event": str(event),
                "kind": str(kind),
                "rank": int() | None as rank,
                "error": str(error),
            }:
                report = own or self._add(Report(line, self._order, [], "summary"))
                report.texts, report.kind, report.rank, report.event = [error], kind, rank, event
                self._summary = None
            case _ if found := _OLD_SUMMARY.match(text):
                rank = int(found[2]) if found[2] else None
                report = Report(line, self._order, [text], "summary", kind=found[1], rank=rank)
                self._summary = self._add(report)
            case _ if own and text.startswith("  error: "):
                own.texts = [text.removeprefix("  error:").strip()]
                own.event = "nan" if own.kind == "nan" and _OLD_NAN in text else None
            case _ if line.level == "WARNING" and _OLD_HANG_ENDED in text[:100]:
                self.start.hang_ended = self._order
            case _:
                return False
        return True

    def _in_traceback(self, writer: object, line: LogLine, text: str) -> bool:
        under_way = self._open.get(writer)
        if match := wordings.TRACEBACK.search(text):
            self._header(writer, line, text[: match.start()])
            return True
        # faulthandler's frames, which lack this comma, belong to no traceback.
        frame = parse_frame(text) if ", in " in text else None
        if frame and (under_way is None or (under_way.message_end and not under_way.more_lines)):
            self._finish(writer)
            heading = self._headings.get(writer, "")
            report = Report(line, self._order, [], "printed", heading=heading)
            under_way = self._open[writer] = _Traceback(report, has_header=False)
        if under_way is None:
            return False
        text = text.removeprefix(under_way.indent)
        if wordings.CHAIN.match(text):
            under_way.awaiting, under_way.message_end = "traceback", None
        elif frame:
            under_way.outermost = under_way.outermost or frame
            under_way.report.frames = [*under_way.report.frames[:_MAX_FRAMES], frame]
            under_way.message_end, under_way.code = under_way.message_end and line, ""
        elif _form_of_line(line, text) or wordings.FATAL_HEADING.search(text[:80]):
            if not (under_way.awaiting == "exception" and wordings.NAMED_ERROR.match(text)):
                return False
            under_way.take_exception(line, text, self._order)
        elif under_way.awaiting == "nothing":
            if not under_way.take_more(line, text):
                return False
            self._headings[writer] = text
        elif _is_exception_line(text, under_way.has_header):
            under_way.take_exception(line, text, self._order)
            self._headings[writer] = text
        else:
            if text.startswith("    ") and not under_way.code:
                under_way.code = text.strip()[:_MAX_CODE]
            return under_way.awaiting == "exception"
        return True

    def _header(self, writer: object, line: LogLine, before: str) -> None:
        under_way = self._open.get(writer)
        if under_way and under_way.awaiting == "traceback":
            under_way.awaiting, under_way.outermost, under_way.has_header = "exception", None, True
            return
        self._finish(writer)
        heading = before.strip(" |") or self._headings.get(writer, "")
        # A subprocess's output, traceback and all, is part of the message before it.
        held_by = under_way.report.texts[-1] if under_way and under_way.report.texts else ""
        heading = held_by if wordings.IMPORT_FAILED.match(held_by) else heading
        self._headings.pop(writer, None)
        last, level = self._previous, None
        if last and last.custom and last.level != "INFO" and last.pid == line.pid and not before:
            heading, level = last.text, last.level
        if wordings.ANSWERED.search(heading):
            self._drop_worker_errors()
        report = Report(line, self._order, [], "printed", heading=heading)
        self._open[writer] = _Traceback(report, True, level, before if before.isspace() else "")

    def _finish(self, writer: object) -> None:
        traceback = self._open.pop(writer, None)
        if traceback is None or not traceback.report.texts:
            return
        report, ready = traceback.report, self.start.timeline.ready
        if report.texts[-1].startswith(("KeyboardInterrupt", "SystemExit")):
            return
        if wordings.IMPORT_FAILED.match(report.heading):
            self._add_failed_import(report)
        form = _form_of_traceback(traceback) if report.form == "printed" else report.form
        # While it starts, a caught error may be the cause of a vaguer one that follows.
        if form is None or (form == "caught" and ready and ready < report.order):
            self.start.other_errors += 1
            if ready or (not self.start.timeline.has_start and report.line.level):
                self.start.last_other_error = report
        else:
            report.form = form
            self._add(report)

    def _add_failed_import(self, report: Report) -> None:
        self.start.failed_imports = [*self.start.failed_imports[-_MAX_IMPORTS:], report]

    def _drop_worker_errors(self) -> None:
        reports = self.close().reports
        while reports and (reports[-1].line.process or "").startswith(("Worker", "VllmWorker")):
            reports.pop()

    def _single_line(self, writer: object, line: LogLine, text: str) -> None:
        if form := _form_of_line(line, text):
            self._add(Report(line, self._order, [text.strip()], form))
        # An excerpt may begin after the traceback's first line, and Ray drops repeated ones.
        elif wordings.NAMED_ERROR.match(text.lstrip()):
            self._finish(writer)
            single = _Traceback(Report(line, self._order, [], "single"), has_header=False)
            single.take_exception(line, text, self._order)
            self._open[writer] = single

    def _add(self, report: Report) -> Report:
        reports = self.start.reports
        if len(reports) >= _MAX_REPORTS:
            self.start.other_errors += 1
            del reports[_MAX_REPORTS // 2]
        reports.append(report)
        self.start.recognised = True
        return report


def _form_of_line(line: LogLine, text: str) -> Form | None:
    if wordings.DEATH.match(text):
        return "death"
    if wordings.ENGINE_ERROR.match(text):
        return "fatal"
    if line.level:
        return None
    if wordings.ENDED_FROM_OUTSIDE.match(text):
        return "outside"
    if wordings.NATIVE.match(text):
        return "native"
    return "fatal" if wordings.NOT_STARTED.match(text) else None


def _form_of_traceback(traceback: _Traceback) -> Form | None:
    """None for one that cannot have ended the server."""
    report, heading, outermost = traceback.report, traceback.report.heading, traceback.outermost
    if outermost and wordings.EXIT_FRAME.fullmatch(outermost.function):
        return None
    printed = report.line.level is None and not wordings.HARMLESS_HEADING.search(heading)
    if (
        (printed and outermost and wordings.OUTERMOST_FRAME.fullmatch(outermost.function))
        or wordings.FATAL_HEADING.search(heading)
        or any(wordings.STEP_FRAME.match(frame.function) for frame in report.frames)
        or any(wordings.ENGINE_GONE.search(text[:100]) for text in report.texts)
    ):
        return "fatal"
    # A request's handlers are made as the server starts.
    if any(
        wordings.REQUEST_FRAME.search(f.file) for f in report.frames if f.function != "__init__"
    ):
        return None
    if traceback.level:
        return "caught" if traceback.level in ("ERROR", "CRITICAL") else None
    # A log cut at its top has lost the heading, and these loggers' errors are nearly all fatal.
    is_cut = report.frames and not traceback.has_header and not heading[:1].strip()
    if printed or (is_cut and wordings.ENGINE_LOGGER.search(report.line.header or "")):
        return "printed"
    return "caught" if report.line.level else None


def _is_exception_line(text: str, has_header: bool) -> bool:
    """Whether a line in a traceback is its exception, and not another process's output."""
    if not has_header:
        return bool(wordings.NAMED_ERROR.match(text.lstrip())) or text.endswith("KeyboardInterrupt")
    name = text.lstrip(" |").partition(":")[0]
    is_prose = name.isupper() or name in ("Warning", "Note", "Loading", "Processed")
    return not is_prose and bool(wordings.EXCEPTION.match(text))


def scan(lines: Iterable[LogLine], name: str) -> Iterator[Start]:
    """Each start in the log, oldest first."""
    scanner = _Scanner(Start(name, 1))
    for line in lines:
        timeline = scanner.start.timeline
        if timeline.may_start(line) and timeline.starts_again(line, scanner.has_failed(line)):
            yield scanner.close()
            scanner = _Scanner(Start(name, line.number))
        scanner.feed(line)
    yield scanner.close()
