"""Finds an error's entry in the table of causes, and words that entry's advice for this server."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from string import Formatter
from typing import Any

from vllm_probe.crash.causes import CAUSES
from vllm_probe.crash.causes.cause import Cause
from vllm_probe.crash.stages import Stage, stage_of_frames, stage_of_phase
from vllm_probe.formats.releases import names_in, release_has, release_of
from vllm_probe.stacks import parse_frame

# vLLM's settings under launch.json's names, with `version` and `on_cpu` where those are known.
Settings = Mapping[str, Any]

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

    def advice(self, settings: Settings) -> list[str]:
        on_cpu = bool(settings.get("on_cpu"))
        facts = self.facts | _worked_out(self.facts, on_cpu)
        facts |= {} if on_cpu else _cache_size_facts(settings)
        # The error itself shows that the server has what it names.
        return [
            worded
            for sentence in self.cause.advice
            if all(
                release_has(settings.get("version"), n) or n in self.text
                for n in names_in(sentence)
            )
            and (worded := _filled(sentence, facts, settings))
        ]


def diagnose_error(
    texts: Sequence[str],
    kind: str,
    *,
    stage: Stage | None = None,
    signal: int | None = None,
    frames: Sequence[str] = (),
    by_wording: bool = False,
) -> Diagnosis | None:
    """`texts` are the messages of a chain of exceptions, innermost first.

    None for an unknown error. With `by_wording`, its kind alone does not make it a known one.
    """
    flat = [" ".join(text[:_MATCHED_CHARACTERS].split()) for text in texts]
    for cause in CAUSES:
        if not _applies(cause, kind, stage, signal, frames):
            continue
        if not (cause.patterns or by_wording):
            return Diagnosis(cause, "")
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
    frames = [f"{f.file}:{f.line} in {f.function}" for f in map(parse_frame, lines) if f]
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


def _worked_out(facts: Mapping[str, str], on_cpu: bool) -> dict[str, str]:
    more = {"cpu" if on_cpu else "gpu": ""}
    if "cache_tokens" not in facts:
        more["no_cache_tokens"] = ""
    if heads := int(facts.get("heads", "0")[:4]):
        more["divisors"] = ", ".join(str(n) for n in range(1, 17) if heads % n == 0)
    try:
        # A little under what is free, since starting takes some too.
        share = math.floor(100 * float(facts["free_gib"]) / float(facts["total_gib"]) - 2) / 100
    except (KeyError, ValueError, ArithmeticError):
        return more
    return more | ({"fitting_utilization": f"{share:.2f}"} if share >= 0.1 else {})


def _cache_size_facts(settings: Settings) -> dict[str, str]:
    """Which changes to the size of a GPU's KV cache are open to this server."""
    for name in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
        if size := settings.get(name):
            return {"cache_size_flag": f"--{name.replace('_', '-')} (now {size})"}
    release = release_of(settings.get("version"))
    # Where vLLM measures the free memory, it takes all of it unless the flag is set, so that 0.95
    # would shrink the cache. None if neither the settings nor the release tell.
    by_release = None if release == release_of(None) else release >= (0, 34)
    measures = settings.get("enable_extensible_kv_cache", by_release)
    given = re.fullmatch(r"0?\.\d+|1(\.0*)?", str(settings.get("gpu_memory_utilization")))
    if not given:
        facts = {"below_default": "0.95" if measures else "0.85"}
        return (
            facts if measures else facts | {"may_be_set" if measures is None else "can_raise": ""}
        )
    share = float(given[0])
    facts = {"lower_utilization": f"{share - 0.05:.2f}"} if share > 0.1 else {}
    if share < (1 if measures else 0.95):
        facts["can_leave_out" if measures else "can_raise"] = ""
    return facts


def _filled(sentence: str, facts: Mapping[str, str], settings: Settings) -> str | None:
    parts: list[str] = []
    for text, name, style, _ in Formatter().parse(sentence):
        value = (settings if style == "now" else facts).get(name or "")
        if name and value is None and style != "now":
            return None
        parts += text, "" if value is None else f" (now {value})" if style else str(value)
    return "".join(parts)
