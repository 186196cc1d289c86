"""The report's account of a crash or hang, in the launch that was read or in one before it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_probe.analysis.explain import explain
from vllm_probe.analysis.explain.details import read_details
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import server_directories
from vllm_probe.analysis.render.html import markup
from vllm_probe.crash.brief import one_line
from vllm_probe.crash.finding import Finding, Verdict
from vllm_probe.redact.messages import safe_text

_FROM_LOG = re.compile(r":\d+$")
_ERROR_TYPE = re.compile(r"[\w.]{1,80}(?:Error|Exception): ")


@dataclass(frozen=True)
class Crash:
    verdict: Verdict
    # The name of its launch, if that is not the one that the rest of the page is about.
    earlier_launch: str | None

    @property
    def headline(self) -> str:
        """Only for a verdict that has a cause. The error itself stands in for a known meaning."""
        cause = self.verdict.cause
        assert cause is not None
        subject = "An earlier launch" if self.earlier_launch else "The server"
        outcome = "failed" if self.verdict.status == "failed" else "survived a fault"
        said = f". {cause.meaning}" if cause.meaning else f": {_error(cause)}"
        return f"{subject} {outcome}{said}"


def _error(cause: Finding) -> str:
    return one_line(cause.evidence, 300)


def find_crash(paths: Sequence[Path], folders: Sequence[Path]) -> Crash | None:
    """`paths` are as the user gave them. None if they are of a kind that cannot tell."""
    try:
        found = explain(list(map(str, paths))) if paths else None
    except InputError:
        return None
    if found is None:
        return None
    names = [Path(name).name for name in found.launch.split(", ")]
    is_earlier = found.verdict.cause and folders and all(map(server_directories, paths))
    is_earlier = is_earlier and not any(folder.name in names for folder in folders)
    return Crash(_without_logged_text(found.verdict), ", ".join(names) if is_earlier else None)


def _without_logged_text(verdict: Verdict) -> Verdict:
    """vLLM's log has an error's whole message, which may quote a request. A page gets shared."""
    if verdict.ready is False or not (verdict.cause and _FROM_LOG.search(verdict.cause.source)):
        return verdict

    def cleaned(finding: Finding) -> Finding:
        named = _ERROR_TYPE.match(finding.evidence)
        name = named[0] if named else ""
        return replace(finding, evidence=name + safe_text(finding.evidence.removeprefix(name)))

    later = list(map(cleaned, verdict.consequences))
    return replace(verdict, cause=cleaned(verdict.cause), consequences=later, notes=[])


def section(crash: Crash | None) -> str:
    title = "Crashes and hangs"
    if crash is None:
        unknown = "Crashes show in a launch folder or a saved log, and neither was given."
        return markup.section("crashes", title, markup.paragraphs(unknown))
    verdict = crash.verdict
    if verdict.cause is None:
        states = {
            "stopped": " The server was stopped normally.",
            "running": f" It {verdict.describe()}.",
        }
        none = f"No crash or hang was found.{states.get(verdict.status, '')}"
        return markup.section("crashes", title, markup.paragraphs(none))
    details = read_details(verdict.cause)
    pairs = [
        ("Error", _error(verdict.cause) if verdict.cause.meaning else ""),
        ("Kind", verdict.cause.kind),
        ("Where", verdict.cause.who),
        ("Launch", crash.earlier_launch or ""),
        ("Time", details.time or (verdict.last_written and f"after {verdict.last_written}") or ""),
        ("Batch", details.batch),
        ("From", details.source),
    ]
    later = [finding.describe() for finding in verdict.consequences]
    return markup.section(
        "crashes",
        title,
        markup.facts(pairs),
        markup.advice(*verdict.advice) if verdict.advice else "",
        markup.heading("Stack, most recent call last") if details.stack else "",
        markup.preformatted(details.stack),
        markup.paragraphs(*verdict.notes),
        markup.folded("What followed from it", markup.preformatted(later)),
        style="failed" if verdict.status == "failed" else "problem",
    )
