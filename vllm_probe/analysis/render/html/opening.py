"""The top of the report: the verdict, what users felt, and the findings."""

from vllm_probe.analysis.render.html import markup
from vllm_probe.analysis.render.html.crash import Crash
from vllm_probe.analysis.summary import FAILURES, Summary
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration, rate

_FORWARD = "A forward is one pass of the model over a batch. Each engine step runs one on each GPU."


def verdict(summary: Summary | None, crash: Crash | None) -> str:
    """Without a summary there must be a crash."""
    if crash and crash.verdict.cause:
        is_dead = crash.verdict.status == "failed" and not crash.earlier_launch
        headline, style = crash.headline, "failed" if is_dead else "problem"
        more = (
            [f"The newest launch: {summary.own_verdict}"]
            if summary and crash.earlier_launch
            else []
        )
    else:
        assert summary is not None
        headline, more = summary.verdict, []
        style = _style(summary.problems[0]) if summary.problems else "fact"
        style = "healthy" if summary.healthy else style
    return banner(headline, style, *more)


def banner(headline: str, style: str, *more: str) -> str:
    return (
        f'<section id="verdict" class="{style}"><h2>{markup.prose(headline)}</h2>'
        f"{markup.paragraphs(*more)}</section>"
    )


def tiles(summary: Summary) -> str:
    """Users' latency. Only an input that cannot show it gets the forwards' times instead."""
    latency, shown = summary.latency.data, []
    for name, waits in latency.named():
        name += " (estimate)" * waits.estimated
        shown += [(duration(waits.p50_ms), f"p50 {name}"), (duration(waits.p99_ms), f"p99 {name}")]
    phase = summary.phases.data.phases.get(summary.phases.data.main or "")
    if not shown and phase and phase.p50_ms is not None and phase.p99_ms is not None:
        shown = [(duration(phase.p50_ms), "p50 of a forward")]
        shown += [(duration(phase.p99_ms), "p99 of a forward")]
    shown += [(rate(per_s), name) for per_s, name in latency.rates]
    cells = "".join(
        f'<div class="tile"><b>{value}</b><span>{label}</span></div>' for value, label in shown
    )
    return cells and f'<div class="tiles">{cells}</div>'


def findings(summary: Summary) -> str:
    # The page has a section of its own for a crash.
    found = [each for each in summary.findings if each.kind not in ("crash", "restarted")]
    title = "Causes, the most costly first" if summary.problems else "Findings"
    term = f'<p class="term">{_FORWARD} Times of day are UTC.</p>'
    return markup.section("findings", title, term, *map(finding, found))


def _style(found: Finding) -> str:
    return "fact" if not found.problem else "failed" if found.kind in FAILURES else "problem"


def finding(found: Finding) -> str:
    # Groups have names of the user's.
    sentence = markup.text(found.text) if found.kind == "groups" else markup.prose(found.text)
    return (
        f'<div class="finding {_style(found)}"><p>{sentence}</p>'
        f"{markup.bullets(found.evidence)}"
        f"{markup.advice(found.advice) if found.advice else ''}</div>"
    )
