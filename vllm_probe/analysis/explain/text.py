"""An explanation as lines for the terminal."""

from collections.abc import Iterator

from vllm_probe.analysis.explain import Explanation
from vllm_probe.crash.brief import one_line
from vllm_probe.crash.death import signal_name
from vllm_probe.crash.finding import Finding, Verdict
from vllm_probe.crash.stages import STAGES

_MOST_LISTED = 10
_MESSAGE_BYTES = 1_000
# A line's text, its rich style, and the prefix under whose end it is wrapped.
Line = tuple[str, str | None, str]
_BLANK: Line = "", None, ""


def lines(explanation: Explanation) -> Iterator[Line]:
    verdict = explanation.verdict
    yield _headline(verdict)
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


def _headline(verdict: Verdict) -> Line:
    if cause := verdict.cause:
        # A failed start is seldom one rank's.
        unknown = "" if verdict.ready is False or cause.kind == "other" else " (rank unknown)"
        where = f" in {cause.who}" if cause.who else unknown
        how = f", {signal_name(cause.signal)}" if cause.signal else ""
        name = cause.cause if cause.quotes_cause else cause.kind
        return f"First cause: {name}{where}{how}", "bold red", ""
    if verdict.concern:
        if verdict.concern.kind == "unfinished":
            return "The server never became ready in this log.", "bold yellow", ""
        return "The server did not fail, but it refused requests.", "bold yellow", ""
    ending = f": {verdict.describe()}" if verdict.status != "unknown" else ""
    return f"No evidence of a failure{ending}.", "bold", ""


def _account(finding: Finding, verdict: Verdict) -> Iterator[Line]:
    yield finding.meaning or "This error is not among the known causes.", "bold", "  "
    if finding.stage and finding.stage != "serving":
        never = "" if verdict.concern else " It never became ready."
        yield f"vLLM was {STAGES[finding.stage]}.{never}", None, "  "
    yield _BLANK
    for text in finding.evidence.splitlines():
        yield one_line(text, _MESSAGE_BYTES), None, "  "
    if finding.raised_at:
        yield f"Raised at {one_line(finding.raised_at, _MESSAGE_BYTES)}", None, "  "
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
