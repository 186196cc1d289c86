"""What goes wrong with no exception: a hang, a start that never ends, every request refused."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_probe.analysis.explain.evidence import messages
from vllm_probe.analysis.explain.scan import Report, Start
from vllm_probe.analysis.explain.timeline import Timeline
from vllm_probe.crash.diagnosis import diagnose_error
from vllm_probe.crash.finding import Finding
from vllm_probe.crash.ranking import Evidence, Weight
from vllm_probe.redact.redactor import redact_secrets

_MAX_QUOTED = 300
# Fewer may be somebody trying the server out, unless the log gives a known reason.
_REFUSALS = 3


def silent_failure(start: Start) -> Evidence | None:
    timeline = start.timeline
    if hang := timeline.hang():
        (line, text), kind = hang, "hang"
    elif timeline.waits_for_gpus:
        line, kind = timeline.waits_for_gpus, "other"
        text = redact_secrets(line.text)[:_MAX_QUOTED]
    else:
        return None
    stage = timeline.stage_at(None) if hang else "workers"
    finding = Finding(kind, text, source=start.source(line))
    diagnosis = diagnose_error([text], kind, stage=stage)
    return Evidence(finding.diagnosed(diagnosis, stage, timeline.settings), Weight.CAUSE)


def signs_of_a_hang(timeline: Timeline) -> Iterator[str]:
    """A note for a log that ends too soon to tell."""
    if waiting := timeline.waiting:
        yield (
            f"At line {waiting.number} a process had been waiting a minute for another, and "
            "no tokens were logged afterwards: a long compile, or a hang."
        )
    elif period := next(iter(timeline.no_tokens.values()), None):
        yield (
            f"Its last figures, from line {period.first.number}, show running requests and no "
            "tokens: a long prefill, requests that were just aborted, or the start of a hang."
        )


def unfinished_start(start: Start) -> Finding | None:
    timeline = start.timeline
    waits = timeline.open_waits()
    lines = waits or list(timeline.last_lines)
    # An excerpt that is only a wait shows a start too, unless it is a wait that serving also has.
    if timeline.ready or not (lines and (timeline.has_start or timeline.named_waits)):
        return None
    stage = timeline.stage_at(None)
    texts = [redact_secrets(line.text[:_MAX_QUOTED]) for line in lines]
    diagnosis = diagnose_error(
        ["stopped"] * bool(timeline.stops) + texts, "unfinished", stage=stage
    )
    index = texts.index(diagnosis.text) if waits and diagnosis and diagnosis.text in texts else -1
    text = f"{'Its wait' if waits else 'The last that it logged of its start'}: {texts[index]}"
    finding = Finding("unfinished", text, source=start.source(lines[index]))
    return finding.diagnosed(diagnosis, stage, timeline.settings)


def refused_requests(start: Start, survived: list[Report]) -> Finding | None:
    """The reason is in the last error that the server survived. An excerpt may have only that."""
    timeline = start.timeline
    if any(status < 400 for status in timeline.answers) or (
        timeline.progress and not timeline.answers
    ):
        return None
    since_ready = (each for each in reversed(survived) if each.order > (timeline.announced or 0))
    last_error = start.last_other_error or next(since_ready, None)
    texts = messages(last_error) if last_error else []
    status = max(timeline.answers, key=timeline.answers.__getitem__, default=None)
    diagnosis = diagnose_error([f"HTTP {status}", *texts], "refused")
    known = diagnosis is not None and diagnosis.text in texts
    line = last_error.line if last_error else timeline.refusal
    if line is None or not (known or timeline.answers.total() >= _REFUSALS):
        return None
    quoted = diagnosis.text if diagnosis and known else texts[-1] if texts else line.text
    text = f"Every request in the log was refused, with status {status}. " if status else ""
    finding = Finding("refused", text + redact_secrets(quoted), source=start.source(line))
    stage = timeline.stage_at(None)
    if last_error and not known and (status or 0) >= 500:
        # The server's own error is treated as any unknown one.
        raised = last_error.frames_of(-1), last_error.code_of(-1)
        as_error = replace(finding, evidence=quoted).diagnosed(
            None, stage, timeline.settings, *raised
        )
        return replace(as_error, evidence=finding.evidence, cause="refused")
    return finding.diagnosed(diagnosis, stage, timeline.settings)
