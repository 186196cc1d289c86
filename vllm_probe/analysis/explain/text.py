"""An explanation as lines for the terminal."""

import re
from collections.abc import Iterator

from vllm_probe.analysis.explain import Explanation
from vllm_probe.crash.brief import one_line
from vllm_probe.crash.causes import CAUSES
from vllm_probe.crash.death import signal_name
from vllm_probe.crash.finding import Finding, Verdict
from vllm_probe.crash.stages import STAGES

_MOST_LISTED = 10
_MESSAGE_BYTES = 1_000
_ERROR_TYPE = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception))\b")
# No wording shows these, but figures or frames do, and their kind alone would mislead.
_BY_CIRCUMSTANCE = {cause.name for cause in CAUSES if cause.fact or cause.frame}
# A line's text, its rich style, and the prefix under whose end it is wrapped.
Line = tuple[str, str | None, str]
_BLANK: Line = "", None, ""


def lines(explanation: Explanation) -> Iterator[Line]:
    verdict = explanation.verdict
    yield _headline(verdict, explanation.recovered)
    if finding := verdict.finding:
        yield from _account(finding, verdict)
    yield from _section("What to try", verdict.advice)
    yield from _section("Consequences", [finding.describe(200) for finding in verdict.consequences])
    yield from _section("Notes", verdict.notes)
    which = " (the newest that failed)" if verdict.status == "failed" and explanation.others else ""
    yield _BLANK
    yield f"Read {explanation.launch}{which}.", "dim", ""
    others = [f"{other.name}: {other.verdict.describe()}" for other in explanation.others]
    yield from _section("Also read", others[::-1])


def _headline(verdict: Verdict, recovered: bool) -> Line:
    earlier = ", in an earlier start (the newest became ready)" if recovered else ""
    if cause := verdict.cause:
        # A failed start is seldom one rank's.
        unknown = "" if verdict.ready is False or cause.kind == "other" else " (rank unknown)"
        where = f" in {cause.who}" if cause.who else unknown
        how = f", {signal_name(cause.signal)}" if cause.signal else ""
        return f"First cause: {_name(cause)}{where}{how}{earlier}", "bold red", ""
    if verdict.concern:
        if verdict.concern.kind == "unfinished":
            return f"The server never became ready{earlier or ' in this log'}.", "bold yellow", ""
        return f"The server did not fail, but it refused requests{earlier}.", "bold yellow", ""
    ending = f": {verdict.describe()}" if verdict.status != "unknown" else ""
    return f"No evidence of a failure{ending}.", "bold", ""


def _name(cause: Finding) -> str:
    if cause.cause:
        return cause.cause if cause.quotes_cause or cause.cause in _BY_CIRCUMSTANCE else cause.kind
    error = _ERROR_TYPE.match(cause.evidence)
    name = error[1] if error else "an unknown error"
    return f"{name} from {cause.package}" if cause.package else name


def _account(finding: Finding, verdict: Verdict) -> Iterator[Line]:
    yield finding.meaning or "This error is not among the known causes.", "bold", "  "
    if finding.stage and finding.stage != "serving":
        never = "" if verdict.concern else " It never became ready."
        yield f"vLLM was {STAGES[finding.stage]}.{never}", None, "  "
    if finding.doing and not finding.meaning:
        yield f"It was raised while {finding.doing}.", None, "  "
    yield _BLANK
    for text in finding.evidence.splitlines():
        yield one_line(text, _MESSAGE_BYTES), None, "  "
    if finding.raised_at:
        yield f"Raised at {one_line(finding.raised_at, _MESSAGE_BYTES)}", None, "  "
    for frame in () if finding.meaning else finding.frames[-2::-1]:
        yield f"called by {one_line(frame, _MESSAGE_BYTES)}", None, "  "
    yield f"From {finding.source}", "dim", "  "


def _section(title: str, rows: list[str]) -> Iterator[Line]:
    if not rows:
        return
    yield _BLANK
    yield title, "bold", ""
    for row in rows[:_MOST_LISTED]:
        yield row.replace("\n", " "), None, "  - "
    if len(rows) > _MOST_LISTED:
        yield f"and {len(rows) - _MOST_LISTED} more; --json has them all", None, "  "
