"""One verdict from launch folders, crash bundles and logs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from vllm_probe.analysis.explain.log import judge_log
from vllm_probe.analysis.explain.thinning import thinned
from vllm_probe.analysis.read.blocks import Damage, counting
from vllm_probe.analysis.read.errors import InputError, name_of
from vllm_probe.analysis.read.lines import Log
from vllm_probe.analysis.read.paths import Inputs, read_launch, resolve
from vllm_probe.analysis.read.stuck import find_stuck
from vllm_probe.crash.evidence import SavedEvidence
from vllm_probe.crash.finding import JSON_KEYS, Verdict
from vllm_probe.crash.ranking import Outcome, Weight, conclude
from vllm_probe.crash.verdict import launch_verdict
from vllm_probe.formats import layout
from vllm_probe.formats.bundle import Bundle
from vllm_probe.formats.reading import UnreadableError, parse_saved

# GitHub takes no .crash attachment, so bundles arrive under other names, or pasted into Markdown.
_FENCED = re.compile(rb"^(?:```|~~~)\w*\s*(\{.*?\})\s*^(?:```|~~~)", re.DOTALL | re.MULTILINE)
_BUNDLE_KEYS = (b'"format_version"', b'"created_at"', b'"error"')
_JSON_START = re.compile(rb'\s*\{\s*"')
_MAX_BUNDLE_BYTES = 4_000_000


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    # The folder, file or part of a log that the verdict is about.
    launch: str
    others: list[Outcome]
    # Whether a later start in the same log or directory became ready, and did not fail.
    recovered: bool = False

    def as_json(self) -> dict[str, Any]:
        verdict, finding = self.verdict, self.verdict.finding
        return {
            **(finding.as_json() if finding else dict.fromkeys(JSON_KEYS)),
            "kind": verdict.kind,
            "meaning": (finding and finding.meaning) or None,
            "ready": verdict.ready,
            "evidence": verdict.evidence,
            "status": verdict.status,
            "last_written": verdict.last_written,
            "launch": self.launch,
            "recovered": self.recovered,
            "consequences": [each.as_json() for each in verdict.consequences],
            "advice": verdict.advice,
            "notes": verdict.notes,
            "other_launches": [
                {
                    "launch": other.name,
                    "status": other.verdict.status,
                    "kind": other.verdict.kind,
                    "rank": other.verdict.rank,
                    "cause": other.verdict.finding and other.verdict.finding.cause,
                    "ready": other.verdict.ready,
                }
                for other in self.others
            ],
        }


def explain(
    paths: list[str], progress: Callable[[int, int | None], None] | None = None
) -> Explanation:
    """`progress` gets the bytes read so far, and the total if that is known."""
    inputs = resolve(paths)
    saved, notes = _saved_launches(inputs), inputs.notes
    bundles: dict[Path, Bundle] = {}
    logs: list[list[Outcome]] = []
    unrecognised, advance = [], counting(inputs.files, progress)
    for path in inputs.files:
        damage = Damage()
        content = _read(Log(path, damage, advance), path, name_of(path))
        if isinstance(content, Bundle):
            bundles[path] = content
        elif isinstance(content, str):
            unrecognised.append(content)
        else:
            logs.append(content)
        notes += damage.notes()
    if not (saved or bundles or logs):
        raise InputError(" ".join([*unrecognised[:3], *notes]))
    notes += unrecognised
    if bundles:
        saved.append(_from_bundles(bundles))

    # Each log, and the probe's own files, may tell of the same failure. The most direct one wins.
    candidates = [_newest_failed(group) for group in (saved, *logs) if group]
    chosen = min(candidates, key=lambda each: (_severity(each), each.weight))
    others = [each for each in chain(saved, *logs) if each is not chosen]
    verdict = replace(chosen.verdict, notes=[*chosen.verdict.notes, *notes])
    newest = next(group[-1] for group in (saved, *logs) if any(each is chosen for each in group))
    recovered = newest is not chosen and newest.verdict.ready and not newest.verdict.finding
    return Explanation(verdict, chosen.name, others, bool(recovered))


def _saved_launches(inputs: Inputs) -> list[Outcome]:
    """Every launch, oldest first, and not only the one that a directory usually stands for."""
    folders: list[Path] = []
    for directory in inputs.directories:
        folders += layout.launch_folders(directory)
        # Bundles that a program wrote through the library lie beside the launch folders.
        folders += [directory] if any(directory.glob(layout.BUNDLES)) else []
    by_run: dict[str, dict[Path, Path]] = {}
    for folder in folders + inputs.folders:
        launch, real = read_launch(folder), folder.resolve()
        by_run.setdefault(launch.run if launch else str(real), {}).setdefault(real, folder)
    runs = sorted(by_run.values(), key=lambda run: max(map(_started, run.values())))
    return [_from_folders(list(run.values())) for run in runs]


def _started(folder: Path) -> str:
    """Digits that sort by age, also for a folder that has been renamed."""
    launch = read_launch(folder)
    newest_bundle = max((path.name for path in folder.glob(layout.BUNDLES)), default="")
    if layout.LAUNCH_FOLDER.fullmatch(folder.name):
        return re.sub(r"\D", "", folder.name)[:14]
    return re.sub(r"\D", "", launch.created_at if launch else newest_bundle)[:14]


def _from_folders(folders: list[Path]) -> Outcome:
    verdict = launch_verdict(folders)
    if verdict.cause is None and (stuck := find_stuck(folders)):
        note = f"It was stuck when it last wrote. {stuck.describe()}"
        verdict = replace(verdict, notes=[note, *verdict.notes])
    # An abort or a silent end has its reason, if anywhere, in the log.
    vague = verdict.cause and verdict.kind == "worker_died" and verdict.cause.signal in (None, 6)
    return Outcome(", ".join(map(str, folders)), verdict, Weight.DEATH if vague else Weight.CAUSE)


def _from_bundles(bundles: dict[Path, Bundle]) -> Outcome:
    """For bundles that somebody has sent without their folder."""
    evidence = SavedEvidence()
    evidence.add_bundles(bundles)
    verdict = conclude(evidence.fatal, evidence.survived, "unknown", evidence.notes)
    return Outcome(", ".join(map(str, bundles)), verdict)


def _severity(outcome: Outcome) -> int:
    """The worst is the lowest."""
    verdict = outcome.verdict
    return {"failed": 0, "degraded": 1}.get(verdict.status, 2 if verdict.concern else 3)


def _newest_failed(oldest_first: list[Outcome]) -> Outcome:
    return min(reversed(oldest_first), key=_severity)


def _read(log: Log, path: Path, name: str) -> Bundle | list[Outcome] | str:
    """For a file that is neither a bundle nor a log, a sentence that says so."""
    head = log.head(4_000)
    if not head.strip():
        return f"{name} has no lines to read."
    if path.suffix == ".crash":
        return _bundle(name, log.head(_MAX_BUNDLE_BYTES + 1))
    if _JSON_START.match(head) or b"```" in head or b"~~~" in head:
        whole = log.head(_MAX_BUNDLE_BYTES + 1)
        texts = [whole] if _JSON_START.match(head) else _FENCED.findall(whole)
        for text in texts:
            if all(key in text for key in _BUNDLE_KEYS) and not re.search(rb"\}\r?\n\{", text):
                return _bundle(name, text)
    outcomes = judge_log(log.lines(thinned), name)
    return outcomes or f"{name} has no line of a vLLM log and no error, and is not a crash bundle."


def _bundle(name: str, content: bytes) -> Bundle:
    if len(content) > _MAX_BUNDLE_BYTES:
        raise InputError(f"{name} is not a crash bundle: none is over 1,000,000 bytes.")
    try:
        return parse_saved(Bundle, content)
    except UnreadableError as error:
        raise InputError(f"Cannot read the crash bundle {name}: {error}.") from None
