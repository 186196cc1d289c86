"""One verdict from launch folders, crash bundles and logs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from vllm_probe.analysis.explain.log import LogVerdict, log_verdicts
from vllm_probe.analysis.explain.thinning import thinned
from vllm_probe.analysis.read.blocks import Damage, counting
from vllm_probe.analysis.read.errors import STDIN, InputError
from vllm_probe.analysis.read.lines import Log
from vllm_probe.analysis.read.paths import launches, read_launch, resolve, server_directories
from vllm_probe.analysis.read.stuck import find_stuck
from vllm_probe.crash.evidence import SavedEvidence
from vllm_probe.crash.finding import JSON_KEYS, Verdict
from vllm_probe.crash.ranking import Weight, conclude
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
class Launch:
    name: str
    verdict: Verdict
    weight: Weight = Weight.CAUSE


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    # The folder, file or part of a log that the verdict is about.
    launch: str
    others: list[Launch] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        verdict = self.verdict
        cause = (
            finding.as_json()
            if (finding := verdict.cause or verdict.concern)
            else dict.fromkeys(JSON_KEYS)
        )
        return {
            **cause,
            "kind": verdict.kind,
            "meaning": (finding and finding.meaning) or None,
            "ready": verdict.ready,
            "evidence": verdict.evidence,
            "status": verdict.status,
            "last_written": verdict.last_written,
            "launch": self.launch,
            "consequences": [each.as_json() for each in verdict.consequences],
            "advice": verdict.advice,
            "notes": verdict.notes,
            "other_launches": [
                {
                    "launch": other.name,
                    "status": other.verdict.status,
                    "kind": other.verdict.kind,
                    "rank": other.verdict.rank,
                    "cause": (of_it := other.verdict.cause or other.verdict.concern)
                    and of_it.cause,
                    "ready": other.verdict.ready,
                }
                for other in self.others
            ],
        }


def explain(
    paths: list[str], progress: Callable[[int, int | None], None] | None = None
) -> Explanation:
    """`progress` gets the bytes read so far, and the total if that is known."""
    notes: list[str] = []
    saved, files = _saved_launches(paths, notes)
    bundles: dict[Path, Bundle] = {}
    logs: list[list[Launch]] = []
    unrecognised, advance = [], counting(files, progress)
    for path in files:
        damage = Damage()
        content = _read(Log(path, damage, advance), path)
        if isinstance(content, Bundle):
            bundles[path] = content
        elif isinstance(content, str):
            unrecognised.append(content)
        else:
            logs.append([_from_log(path, each, len(content)) for each in content])
        notes += damage.notes()
    if not (saved or bundles or logs):
        raise InputError(" ".join([*unrecognised[:3], *notes]))
    notes += unrecognised
    if bundles:
        saved.append(_from_bundles(bundles))

    # Each log, and the probe's own files, may tell of the same failure. The most direct one wins.
    candidates = [_newest_failed(group) for group in (saved, *logs) if group]
    chosen = min(candidates, key=lambda launch: (_severity(launch), launch.weight))
    others = [launch for launch in chain(saved, *logs) if launch is not chosen]
    verdict = replace(chosen.verdict, notes=[*chosen.verdict.notes, *notes])
    return Explanation(verdict, chosen.name, others)


def _saved_launches(paths: list[str], notes: list[str]) -> tuple[list[Launch], list[Path]]:
    by_run: dict[str, list[Path]] = {}
    files: list[Path] = []
    for path in map(Path, paths):
        inputs = resolve([path])
        files += inputs.files
        # Every launch is read here, so which one `resolve` chose is of no interest.
        notes += inputs.notes
        found: list[Path] = []
        for directory in server_directories(path) if inputs.folders else ():
            folders = [folder for group in launches(directory) for folder in group]
            # Bundles that a program wrote through the library lie beside the launch folders.
            found += [*folders, *[directory] * (not folders or any(directory.glob(layout.BUNDLES)))]
        for folder in found:
            launch = read_launch(folder)
            group = by_run.setdefault(launch.run if launch else str(folder.resolve()), [])
            if not any(folder.samefile(known) for known in group):
                group.append(folder)
    groups = sorted(by_run.values(), key=lambda folders: max(map(_started, folders)))
    return [_from_folders(folders) for folders in groups], list(dict.fromkeys(files))


def _started(folder: Path) -> str:
    """Digits that sort by age, also for a folder that has been renamed."""
    launch = read_launch(folder)
    newest_bundle = max((path.name for path in folder.glob(layout.BUNDLES)), default="")
    if layout.LAUNCH_FOLDER.fullmatch(folder.name):
        return re.sub(r"\D", "", folder.name)[:14]
    return re.sub(r"\D", "", launch.created_at if launch else newest_bundle)[:14]


def _from_folders(folders: list[Path]) -> Launch:
    verdict = launch_verdict(folders)
    if verdict.cause is None and (stuck := find_stuck(folders)):
        note = f"It was stuck when it last wrote. {stuck.describe()}"
        verdict = replace(verdict, notes=[note, *verdict.notes])
    # An abort or a silent end has its reason, if anywhere, in the log.
    vague = verdict.cause and verdict.kind == "worker_died" and verdict.cause.signal in (None, 6)
    return Launch(", ".join(map(str, folders)), verdict, Weight.DEATH if vague else Weight.CAUSE)


def _from_bundles(bundles: dict[Path, Bundle]) -> Launch:
    """For bundles that somebody has sent without their folder."""
    evidence = SavedEvidence()
    evidence.add_bundles(bundles)
    verdict = conclude(evidence.fatal, evidence.survived, "unknown", evidence.notes)
    return Launch(", ".join(map(str, bundles)), verdict)


def _from_log(path: Path, found: LogVerdict, launches_in_log: int) -> Launch:
    name = _name(path) + (f", from line {found.first_line}" if launches_in_log > 1 else "")
    return Launch(name, found.verdict, found.weight)


def _name(path: Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


def _severity(launch: Launch) -> int:
    return {"failed": 0, "degraded": 1}.get(launch.verdict.status, 3 - bool(launch.verdict.concern))


def _newest_failed(oldest_first: list[Launch]) -> Launch:
    return min(reversed(oldest_first), key=_severity)


def _read(log: Log, path: Path) -> Bundle | list[LogVerdict] | str:
    """For a file that is neither a bundle nor a log, a sentence that says so."""
    head = log.head(4_000)
    if not head.strip():
        return f"{_name(path)} has no lines to read."
    if path.suffix == ".crash":
        return _bundle(path, log.head(_MAX_BUNDLE_BYTES + 1))
    if _JSON_START.match(head) or b"```" in head or b"~~~" in head:
        whole = log.head(_MAX_BUNDLE_BYTES + 1)
        texts = [whole] if _JSON_START.match(head) else _FENCED.findall(whole)
        for text in texts:
            if all(key in text for key in _BUNDLE_KEYS) and not re.search(rb"\}\r?\n\{", text):
                return _bundle(path, text)
    verdicts = log_verdicts(log.lines(iter if log.is_document() else thinned), _name(path))
    return verdicts or (
        f"{_name(path)} has no line of a vLLM log and no error, and it is not a crash bundle."
    )


def _bundle(path: Path, content: bytes) -> Bundle:
    if len(content) > _MAX_BUNDLE_BYTES:
        raise InputError(f"{_name(path)} is not a crash bundle: none is over 1,000,000 bytes.")
    try:
        return parse_saved(Bundle, content)
    except UnreadableError as error:
        raise InputError(f"Cannot read the crash bundle {_name(path)}: {error}.") from None
