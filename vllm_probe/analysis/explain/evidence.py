"""Turns one report from a log into evidence: its kind, its cause, its stage and whose it is."""

import re
import signal
from dataclasses import dataclass

from vllm_probe.analysis.explain.scan import Report, Start
from vllm_probe.analysis.explain.timeline import Timeline
from vllm_probe.crash.classify import classify_crash, is_echo
from vllm_probe.crash.death import FATAL_SIGNALS
from vllm_probe.crash.diagnosis import diagnose_error
from vllm_probe.crash.finding import MAX_EVIDENCE, Finding
from vllm_probe.crash.origin import spelled
from vllm_probe.crash.ranking import Evidence, Weight, weigh
from vllm_probe.crash.stages import Stage, stage_of_frames
from vllm_probe.redact.redactor import redact_secrets

_VICTIM = re.compile(r"(?:VllmWorker-|RayWorkerProc rank=\[?)(\d{1,6})")
_STATED_RANK = re.compile(r"\[(?:PG [^\]]{0,60})?Rank (\d{1,6})\]")
# Pydantic adds the whole input to its message, and torch its C++ stack.
_NO_PART_OF_MESSAGE = re.compile(
    r" \[type=\w+(?:, input_value=.*|\])|\n *For further information visit .*"
    r"|\n(?:frame #\d+: |Exception raised from ).*"
)


@dataclass(frozen=True, kw_only=True)
class LogEvidence(Evidence):
    report: Report


def messages(report: Report) -> list[str]:
    return [redact_secrets(_NO_PART_OF_MESSAGE.sub("", text)) for text in report.texts]


def evidence_of(report: Report, start: Start) -> LogEvidence:
    texts, form, timeline = messages(report), report.form, start.timeline
    kind, text = _kind_and_text(texts)
    of_a_death = form in ("death", "native", "outside")
    kind = report.kind or kind
    number = _signal_in(text) if of_a_death or kind == "worker_died" else None
    if (form == "native" and kind == "other" and number) or (form == "outside" and kind != "oom"):
        kind = "worker_died"
    frames, settings = spelled(report.frames), timeline.settings
    stage = _stage(report, frames, timeline)
    diagnosis = diagnose_error(
        texts, kind, stage=stage, signal=number, frames=frames, settings=settings
    )
    text = diagnosis.text if diagnosis and diagnosis.text else text
    rank, who = _whose(report, text, timeline)
    source = start.source(report.line)
    finding = Finding(kind, text[:MAX_EVIDENCE], who, rank, signal=number, source=source)
    index = texts.index(text)
    raised = report.frames_of(index), report.code_of(index)
    finding = finding.diagnosed(diagnosis, stage, settings, *raised)

    saw_death = form in ("death", "summary") or (form == "native" and bool(number))
    weight = weigh(finding, text, death=saw_death, lone_line=form == "single")
    if form == "outside":
        weight = Weight.CAUSE
    elif form == "caught":
        weight = max(weight, Weight.LONE_LINE)
    # Of errors that may all be harmless, a known one is the likeliest to matter.
    doubtful = weight >= Weight.LONE_LINE and finding.cause is None
    return LogEvidence(finding, weight, order=(doubtful, report.order), report=report)


def _kind_and_text(texts: list[str]) -> tuple[str, str]:
    kinds = [(classify_crash(text), text) for text in texts]
    # Without a kind, an inner exception may be one that was handled on the way.
    kind, text = next((pair for pair in kinds if pair[0] != "other"), kinds[-1])
    if kind != "other" and ":" not in text:
        # Such as a bare TimeoutError, whose wrapper says what timed out.
        text = max((other for of_kind, other in kinds if of_kind == kind), key=len)
    if kind == "other" and is_echo(text):
        text = next((text for text in reversed(texts) if not is_echo(text)), text)
    return kind, text


def _stage(report: Report, frames: list[str], timeline: Timeline) -> Stage | None:
    if ": error: " in report.texts[0] and report.form == "fatal" and not frames:
        return "arguments"
    logged = timeline.stage_at(report.order)
    is_import = frames and frames[-1].endswith(" in <module>") and not report.line.pid
    # After a stop, these are the next start's, which has not logged a line yet.
    if min(timeline.stops.values(), default=report.order) < report.order and (
        is_import or stage_of_frames(frames) == "arguments"
    ):
        return "arguments"
    # An engine has started, so the lines that would tell its stage are missing.
    if logged == "arguments" and (report.line.process or "").startswith(("EngineCore", "Worker")):
        logged = None
    return logged if logged == "serving" else stage_of_frames(frames) or logged


def _whose(report: Report, text: str, timeline: Timeline) -> tuple[int | None, str]:
    line = report.line
    rank = line.tp_rank if line.tp_rank is not None else timeline.ranks.get((line.source, line.pid))
    who = " ".join(filter(None, [line.process, f"pid {line.pid}" if line.pid else "", line.source]))
    if report.form == "summary":
        rank, who = report.rank, ""
    elif report.form == "death":
        victim = _VICTIM.search(text)
        rank, who = int(victim[1]) if victim else None, ""
    elif rank is None and (stated := _STATED_RANK.search(text)):
        rank = int(stated[1])
    # Some prefixes and messages count ranks across pipeline stages.
    size = str(timeline.settings.get("tensor_parallel_size"))
    if rank is not None and size.isdecimal() and int(size):
        rank %= int(size)
    return rank, who if rank is None else f"rank {rank}"


def _signal_in(text: str) -> int | None:
    """The signal that a line about a death names, in any of the usual ways."""
    if match := re.search(r"(?:exit ?code:? ?-|signal |': -|killed, status=)(\d{1,2})\b", text):
        return int(match[1])
    if match := re.search(r"\b(SIG[A-Z]{3,4}) received", text):
        return next((int(known) for known in signal.Signals if known.name == match[1]), None)
    words = {**FATAL_SIGNALS, "Segfault": signal.SIGSEGV}
    words |= dict.fromkeys(("Killed", " 137"), signal.SIGKILL)
    return next((int(number) for word, number in words.items() if word in text), None)
