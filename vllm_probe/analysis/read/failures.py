"""Whether the servers that a report is about died, as `explain` would say it."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.paths import Inputs, group_by_run, last_beat_us
from vllm_probe.analysis.read.selection import ALL_TIME, Period
from vllm_probe.crash.brief import FAILURE_TAG, one_line
from vllm_probe.crash.finding import Verdict
from vllm_probe.crash.verdict import MAX_EARLIER_LAUNCHES, launch_verdict
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import QUIET_S, liveness
from vllm_probe.wording import iso_time

# With no period given, an earlier launch's death counts for so long after it.
_RECENT_US = 3600 * 10**6
_TAG = FAILURE_TAG.encode()
# A log that is wrapped in JSON escapes the quotes.
_LOGGED = re.compile(
    re.escape(_TAG) + rb'\{\\*"event\\*": \\*"(\w+)\\*"(?:, \\*"kind\\*": \\*"(\w+))?'
)
_MORE = "Run `vllm-probe explain` on it for more."


@dataclass(frozen=True)
class Failure:
    text: str
    advice: str = _MORE
    # Whether a later launch has taken its place.
    restarted: bool = False

    def as_json(self) -> Row:
        return {"text": self.text, "advice": self.advice, "restarted": self.restarted}


def find_failures(inputs: Inputs, period: Period = ALL_TIME) -> list[Failure]:
    """Those of the launches that were read, and then the recent ones of their directories."""
    found = []
    for folders in group_by_run(inputs.folders):
        verdict = launch_verdict(folders)
        if verdict.status == "failed":
            if (verdict.unix_us or 0) <= period.last_us:
                found.append(describe_failure(verdict))
        elif bundles := [path for folder in folders for path in folder.glob(layout.BUNDLES)]:
            what = verdict.describe() if verdict.cause else "it hung, or failed as it stopped"
            text = f"The server left a crash bundle, though it did not die of that: {what}."
            written = (int(path.stat().st_mtime * 1e6) for path in bundles)
            if any(period.overlaps(us, us) for us in written):
                found.append(Failure(text))
    if period == ALL_TIME:
        period = period._replace(first_us=(last_beat_us(inputs.folders) or 0) - _RECENT_US)
    for directory in inputs.directories:
        others = [f for f in layout.launch_folders(directory) if f not in inputs.folders]
        for folders in reversed(group_by_run(others[-MAX_EARLIER_LAUNCHES:])):
            if (last_beat_us(folders) or 0) < period.first_us - QUIET_S * 10**6:
                continue
            verdict = launch_verdict(folders)
            # A start that failed, and was put right, cost no request anything.
            served_and_died = verdict.status == "failed" and verdict.ready is not False
            if served_and_died and period.overlaps(verdict.unix_us or 0, verdict.unix_us or 0):
                found.append(describe_failure(verdict, folders[0].name))
    return found


def describe_failure(verdict: Verdict, earlier_launch: str | None = None) -> Failure:
    subject = f"An earlier launch, {earlier_launch}," if earlier_launch else "The server"
    cause = verdict.cause
    assert cause is not None
    # A kill has no time of its own. Its evidence has that of the last heartbeat.
    is_timed = verdict.unix_us and not cause.source.endswith(layout.HEARTBEAT)
    when = f" at {str(iso_time(verdict.unix_us))[:19]}Z" if is_timed else ""
    # A death's evidence is a sentence of the probe's own, and an error's is the error.
    account = f"{cause.meaning} First cause: {cause.describe()}"
    if cause.kind == "worker_died" and not cause.raised_at:
        account = one_line(cause.evidence, 300)
    text = f"{subject} failed{when}. {account}"
    advice = " ".join([*verdict.advice[:1], _MORE])
    return Failure(" ".join(text.split()), advice, restarted=bool(earlier_launch))


def unknown_after_us(folders: Iterable[Path], period: Period) -> int | None:
    """The last heartbeat of a launch that has gone quiet with no mark of a stop.

    It may have been killed, and it may be a copy of one that still runs. Only the lock on the
    original folder can tell, on its own host.
    """
    for group in group_by_run(folders):
        beat_us = last_beat_us(group)
        is_quiet = beat_us and abs(time.time() - beat_us / 1e6) > QUIET_S
        if (
            is_quiet
            and period.last_us >= (beat_us or 0)
            and not any((folder / layout.STOPPING).exists() for folder in group)
            and all(liveness(folder) == "unknown" for folder in group)
        ):
            return beat_us
    return None


class LoggedFailures:
    """Finds the probe's own lines about failures in a log, a block at a time."""

    def __init__(self) -> None:
        self._kinds: list[str] = []

    def add(self, block: bytes) -> None:
        for event, kind in _LOGGED.findall(block) if _TAG in block else ():
            if event == b"finished" and "hang" in self._kinds:
                self._kinds.remove("hang")
            elif kind and kind.decode() not in self._kinds:
                self._kinds.append(kind.decode())

    @property
    def failures(self) -> list[Failure]:
        return [Failure(f"Its log reports a failure of kind {kind}.") for kind in self._kinds[:1]]
