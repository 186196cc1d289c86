"""The verdict on a server from its log alone, with or without the probe."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_probe.analysis.explain import wordings
from vllm_probe.analysis.explain.evidence import LogEvidence, evidence_of
from vllm_probe.analysis.explain.scan import Start, scan
from vllm_probe.analysis.explain.silent import (
    refused_requests,
    signs_of_a_hang,
    silent_failure,
    unfinished_start,
)
from vllm_probe.analysis.explain.wrappers import unwrap
from vllm_probe.analysis.read.lines import LogLine
from vllm_probe.crash.classify import classify_crash
from vllm_probe.crash.diagnosis import diagnose_error
from vllm_probe.crash.finding import Finding, Verdict
from vllm_probe.crash.ranking import (
    Evidence,
    Outcome,
    Weight,
    conclude,
    first_cause,
    may_follow_a_stop,
)
from vllm_probe.redact.redactor import redact_secrets

_EFFECTS = (Weight.LOST_PEER, Weight.UNNAMED_DEATH, Weight.ECHO)
# What a warning from NCCL may show to be the reason for its error.
_NCCL_SAYS_NO_MORE = ("nccl_setup", "collective_failed")


def judge_log(lines: Iterable[LogLine], name: str) -> list[Outcome]:
    """Judge each start in the log, oldest first. None is found in what is no log of vLLM's."""
    judged = [(start.first_line, *_judge(start)) for start in scan(lines, name) if start.recognised]
    return [
        Outcome(f"{name}, from line {first_line}" if len(judged) > 1 else name, verdict, weight)
        for first_line, verdict, weight in judged
    ]


def _judge(start: Start) -> tuple[Verdict, Weight]:
    timeline, notes = start.timeline, list[str]()
    unwrap(start)
    fatal, survived = _sort_out(start)
    nans: list[Evidence] = [each for each in survived if each.report.kind == "nan"]
    others = [each.report for each in survived if each.report.kind != "nan"]
    if count := start.other_errors + len(others):
        notes.append(f"Errors that did not end the server: {count:,}.")
    ready = True if timeline.ready else False if timeline.has_start else None

    if fatal:
        first = first_cause(fatal)
        found, weight = _with_first_cause(first, fatal, start), first.weight
        if weight in _EFFECTS and not first.finding.quotes_cause:
            notes.append(
                "This log shows only the effects. The cause is in an earlier part of it, in "
                "another node's log, or was a kill that logged nothing."
            )
        if _is_beside_a_live_server(first, start):
            notes.append("Lines from a serving vLLM follow, so another one writes to this log too.")
            ready = False
        if first.finding.stage:
            ready = first.finding.stage == "serving"
    elif silent := silent_failure(start):
        found, weight = [silent], silent.weight
    else:
        found, weight = [], Weight.ECHO
        notes += signs_of_a_hang(timeline) if ready is not False else ()
    verdict = conclude(found, nans, "stopped" if timeline.stops else "unknown", notes)
    concern = None if verdict.cause else unfinished_start(start) or refused_requests(start, others)
    return replace(verdict, concern=concern, ready=ready), weight


def _sort_out(start: Start) -> tuple[list[LogEvidence], list[LogEvidence]]:
    """The errors that ended the server or followed from that, and those that it survived."""
    found = [evidence_of(report, start) for report in start.reports]
    ended_at = [
        e.report.order for e in found if e.report.form == "fatal" and e.weight is Weight.CAUSE
    ]
    fatal: list[LogEvidence] = []
    survived: list[LogEvidence] = []
    ends_server = False
    for each in found:
        if _survived(each, start, max(ended_at, default=0)):
            survived.append(each)
        # A server that is failing stops its own children, so that stop excuses nothing.
        elif ends_server or not _part_of_stopping(each, start):
            fatal.append(each)
            ends_server = ends_server or _ends_server(each, start)
    return (fatal, survived) if ends_server else ([], survived + fatal)


def _ends_server(each: LogEvidence, start: Start) -> bool:
    report = each.report
    if each.weight is not Weight.LONE_LINE and report.form != "caught":
        return True
    if start.timeline.ready or diagnose_error(report.texts, "refused", by_wording=True):
        return False
    # A logger's line may be about a request, unless it is a known cause of a failed start.
    return each.finding.quotes_cause or not report.line.level


def _survived(each: LogEvidence, start: Start, last_fatal: int) -> bool:
    report, kind, timeline = each.report, each.finding.kind, start.timeline
    if report.event == "nan" or (report.kind == "hang" and start.hang_ended > report.order):
        return True
    if report.form in ("printed", "caught", "single"):
        # Another rank may get further after this one has failed, but the whole server cannot.
        if (timeline.ready or 0) > report.order and (timeline.announced or report.form != "single"):
            return True
        if kind == "other" and (timeline.advanced_after(report.order) or last_fatal > report.order):
            # A worker's error may have lost its heading, and is then repeated by its parent.
            return each.finding.rank is None or bool(timeline.ready)
    if _is_beside_a_live_server(each, start):
        return False
    # The first figure after an error may count tokens from before it. A device's failure stands,
    # since the tokens may be another data-parallel engine's.
    went_on = len(timeline.progress) == 2 and timeline.progress[0] > report.order
    may_pass = report.form == "single" or each.finding.cause == "wake_up_failed"
    return went_on and (may_pass or kind in ("other", "hang", "timeout", "compile"))


def _is_beside_a_live_server(each: LogEvidence, start: Start) -> bool:
    """A start that failed, and then serving with no start of its own."""
    timeline, report = start.timeline, each.report
    serves_later = (timeline.ready or 0) > report.order and timeline.announced is None
    is_start = timeline.has_start or (each.finding.quotes_cause and each.finding.stage != "serving")
    return report.form == "fatal" and serves_later and is_start


def _part_of_stopping(each: LogEvidence, start: Start) -> bool:
    """Told to stop, vLLM kills its own processes, and those still alive log that as errors."""
    timeline, report = start.timeline, each.report
    stop = timeline.stops.get(report.line.source, timeline.stops.get(None))
    if stop is None or report.order <= stop or report.form == "summary":
        return False
    if report.form == "outside":
        # A container that is slow to stop is killed.
        return each.finding.cause == "killed"
    if any(wordings.STOP_FRAME.fullmatch(frame.function) for frame in report.frames_of(0)):
        return True
    # One that fails to start stops its children first, and only then prints its own traceback.
    if each.finding.kind == "other" and each.weight is Weight.CAUSE:
        is_own = report.form in ("fatal", "printed") and not report.line.level
        # The next start may fail before it has logged a line.
        if is_own and each.finding.stage == "arguments":
            return False
        was_asked = timeline.progress or (timeline.http_stop or report.order) < report.order
        return not is_own or bool(was_asked) or "zmq" in each.finding.evidence
    return may_follow_a_stop(each)


def _with_first_cause(first: LogEvidence, fatal: list[LogEvidence], start: Start) -> list[Evidence]:
    """A log repeats an error many times. Keep one of each kind for each process."""
    cause = _add_details(first, fatal, start)
    distinct: dict[tuple[str, str], Evidence] = {
        (cause.kind, cause.who): replace(first, finding=cause)
    }
    for each in fatal:
        if each is not first and each.report.form != "caught":
            distinct.setdefault((each.finding.kind, each.finding.who), each)
    return list(distinct.values())


def _add_details(first: LogEvidence, found: list[LogEvidence], start: Start) -> Finding:
    """Add what other lines know about the same cause."""
    cause = first.finding
    if first.report.form == "summary" and cause.cause is None:
        # The probe's summary has no frames, but vLLM logs the same error with them.
        same = (e for e in found if e.report.line.pid == first.report.line.pid and e.report.frames)
        if traced := next((e.finding for e in same if e.finding.kind == cause.kind), None):
            kept = {key: getattr(cause, key) for key in ("evidence", "source", "who", "rank")}
            cause = replace(traced, **kept)
    # With NCCL_DEBUG, the reason for an "unhandled system error" is in a warning before it.
    for line in start.nccl_warnings if cause.kind == "nccl" else ():
        kind, text = classify_crash(line.text), redact_secrets(line.text[:2_000])
        kind = kind if kind in ("shm", "oom", "hardware") else cause.kind
        diagnosis = diagnose_error([text], kind, stage=cause.stage)
        says_more = diagnosis and diagnosis.cause.name not in _NCCL_SAYS_NO_MORE
        # It also warns of optional libraries that it did not find.
        if says_more and line.number <= first.report.line.number and "cannot open" not in text:
            cause = replace(cause, kind=kind, evidence=text, source=start.source(line))
            return cause.diagnosed(diagnosis, cause.stage, start.timeline.settings)
    if cause.rank is None:
        # Native code writes with no prefix, and the engine repeats a worker's error without one.
        for other in (each for each in found if each.finding.rank is not None):
            forms = first.report.form, other.report.form
            if other.finding.kind == cause.kind or forms == ("native", "death"):
                number = cause.signal or other.finding.signal
                return replace(cause, rank=other.finding.rank, who=other.finding.who, signal=number)
    return cause
