"""Errors that stand for another one. The other is put in their place."""

import re

from vllm_probe.analysis.explain.scan import Report, Start

# The engine repeats a worker's message, without its type and its frames.
_RELAYED = re.compile(r"Worker failed with error '(.+)', please check the stack trace", re.DOTALL)
_COMPARED_CHARACTERS = 60
# vLLM logs an import that fails and goes on. The error that it later ends with, and the heading of
# the import that explains it.
_AFTER_FAILED_IMPORT = [
    (
        r"architectures? \[.{0,300}(?:not supported|failed to be inspected)|no vLLM implementation",
        r"model architecture|load plugin|raised in subprocess",
    ),
    (r"Failed to infer device type|Device string must not be empty", r"load plugin"),
    (r"(?:'_OpNamespace'|instantiate class) '_\w*C", r"Failed to import from vllm\._"),
]


def unwrap(start: Start) -> None:
    """Make the error behind each fatal wrapper a fatal one too. It came first, and so it wins."""
    for report in [each for each in start.reports if each.form in ("fatal", "printed", "single")]:
        if relayed := _RELAYED.search(report.texts[-1]):
            _follow_relay(report, relayed[1], start.reports)
        elif failed := _import_behind(report, start):
            failed.form = "fatal"
            if not any(failed is each for each in start.reports):
                start.reports = sorted([*start.reports, failed], key=lambda each: each.order)


def _follow_relay(relay: Report, message: str, reports: list[Report]) -> None:
    words = message.partition("\n")[0][:_COMPARED_CHARACTERS]
    for each in reports:
        if any(words in text and not _RELAYED.search(text) for text in each.texts):
            each.form = "fatal"
            return
    relay.texts, relay.frames, relay.form = [message], [], "fatal"


def _import_behind(report: Report, start: Start) -> Report | None:
    earlier = [each for each in reversed(start.failed_imports) if each.order < report.order]
    for wrapper, heading in _AFTER_FAILED_IMPORT:
        if earlier and re.search(wrapper, report.texts[-1]):
            return next((each for each in earlier if re.search(heading, each.heading)), None)
    return None
