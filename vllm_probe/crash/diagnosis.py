"""Finds an error's entry in the table of causes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from vllm_probe.crash.causes import CAUSES
from vllm_probe.crash.causes.cause import Cause
from vllm_probe.crash.facts import Settings, memory_facts, worded
from vllm_probe.crash.origin import spelled
from vllm_probe.crash.stages import Stage, stage_of_frames, stage_of_phase
from vllm_probe.stacks import parse_frame

# No cause is named later than this in a message, and it bounds the patterns' time.
_MATCHED_CHARACTERS = 4_000
# Entries for these are matched only when asked for, and no other entry is then.
_NO_FAILURE = ("unfinished", "refused")


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    # The one of the error's texts that showed it.
    text: str
    facts: dict[str, str] = field(default_factory=dict)

    def meaning(self) -> str:
        return self.cause.sentence.format_map(defaultdict(lambda: "?", self.facts))

    def advice(self, settings: Settings) -> list[str]:
        """Only the entry's own. cures.py adds what the message and the frames suggest."""
        return worded(self.cause.advice, self.facts, settings, self.text)


def diagnose_error(
    texts: Sequence[str],
    kind: str,
    *,
    stage: Stage | None = None,
    signal: int | None = None,
    frames: Sequence[str] = (),
    settings: Settings | None = None,
    by_wording: bool = False,
) -> Diagnosis | None:
    """`texts` are the messages of a chain of exceptions, innermost first.

    None for an unknown error. With `by_wording`, its kind alone does not make it a known one.
    """
    flat = [" ".join(text[:_MATCHED_CHARACTERS].split()) for text in texts]
    figures = memory_facts(" ".join(flat), settings or {}) if kind == "oom" else {}
    for cause in CAUSES:
        if not _applies(cause, kind, stage, signal, frames):
            continue
        if cause.fact and cause.fact not in figures:
            continue
        if not (cause.patterns or by_wording):
            return Diagnosis(cause, "", figures)
        # An outer exception usually says it more plainly.
        for text, line in zip(reversed(texts), reversed(flat), strict=True):
            if found := [m for rule in _rules(cause.patterns) if (m := rule.search(line))]:
                facts = {k: v for m in reversed(found) for k, v in m.groupdict().items() if v}
                return Diagnosis(cause, text, facts)
    return None


def diagnose_bundle(bundle: Mapping[str, Any]) -> tuple[Diagnosis | None, Stage | None, Settings]:
    """A crash bundle's cause and stage, and its server's settings. Only `error` must be there."""
    error, process = bundle["error"], bundle.get("process") or {}
    lines = [line for text in error.get("traceback") or () for line in text.splitlines()]
    frames = spelled(filter(None, map(parse_frame, lines)))
    # The traceback has the messages of the inner exceptions, at its left edge.
    inner = "\n".join(line for line in lines if not line.startswith((" ", "Traceback")))
    phase = process.get("startup_phase")
    was_serving = (bundle.get("in_flight") or error.get("text_removed")) and not phase
    stage = "serving" if was_serving else stage_of_frames(frames)
    stage = stage if stage == "download" else stage_of_phase(phase) or stage
    config, libraries = bundle.get("config"), (bundle.get("environment") or {}).get("libs")
    version = str(libraries.get("vllm") or "") if isinstance(libraries, dict) else ""
    settings = {
        **(config if isinstance(config, dict) else {}),
        "version": version,
        "on_cpu": "cpu" in version,
    }
    if saved := next((cause for cause in CAUSES if cause.name == error.get("cause")), None):
        return Diagnosis(saved, error["message"], error.get("facts") or {}), stage, settings
    diagnosis = diagnose_error(
        [inner, f"{error['type']}: {error['message']}"],
        error["kind"],
        stage=stage,
        signal=bundle.get("exit_signal"),
        frames=frames,
    )
    return diagnosis, stage, settings


def _applies(
    cause: Cause, kind: str, stage: Stage | None, signal: int | None, frames: Sequence[str]
) -> bool:
    of_kind = kind == cause.kind if cause.kind else kind not in _NO_FAILURE
    # Where the stage is not known, a cause's own wording is enough, but its kind alone is not.
    in_stage = not cause.stages or stage in cause.stages or (stage is None and bool(cause.patterns))
    return (
        of_kind
        and in_stage
        and (not cause.signals or signal in cause.signals)
        and (not cause.frame or any(re.search(cause.frame, frame) for frame in frames))
    )


@cache
def _rules(patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(line.strip(), re.IGNORECASE) for line in patterns.splitlines()]
