"""The verdict on a launch, from the folders of all its nodes."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from vllm_probe.crash.evidence import SavedEvidence, finding_of, forward_age_s
from vllm_probe.crash.finding import Finding, Status, Verdict
from vllm_probe.crash.ranking import Evidence, Weight, conclude
from vllm_probe.crash.serving import HUNG_AT_STOP_S
from vllm_probe.formats import layout
from vllm_probe.formats.bundle import Bundle
from vllm_probe.formats.heartbeat import Heartbeat, is_running, liveness, mark_ended
from vllm_probe.formats.launch import Launch, Stopping
from vllm_probe.formats.reading import read_matching, read_or_none
from vllm_probe.formats.state import State

# A shared directory also holds other servers' launches.
MAX_EARLIER_LAUNCHES = 16


def launch_verdict(folders: list[Path]) -> Verdict:
    """`folders` belong to one engine, one for each node."""
    notes: list[str] = []
    # The locks come first: a launch that stops while it is being read must show its stop mark.
    lives = {folder: liveness(folder) for folder in folders}
    ended = [folder for folder in folders if lives[folder] == "ended"]
    all_ended = len(ended) == len(folders)
    states = read_matching(State, folders, layout.STATES, notes)
    heartbeats = read_matching(Heartbeat, folders, layout.HEARTBEAT, notes)
    evidence = SavedEvidence(_stop_unix_s(folders, notes), notes)
    bundles = read_matching(Bundle, folders, layout.BUNDLES, notes)
    evidence.add_bundles(bundles)
    stacks = [path for folder in folders for path in sorted(folder.glob(layout.FATAL_STACKS))]
    evidence.add_fatal_stacks(stacks, states, heartbeats.values())

    # A node that has ended stopped writing before the others.
    saved: dict[Path, State | Heartbeat] = {**states, **heartbeats}
    times_us = [s.time_unix_us for path, s in saved.items() if not ended or path.parent in ended]
    last_written = _utc(max(times_us)) if times_us else None

    status: Status = "unknown"
    if _was_stopped(evidence, states):
        status = "stopped"
        # An unfinished forward may be a drain. Older releases left no way to tell.
        older = any(s.in_flight and s.in_flight.seconds is None for s in states.values())
        if not evidence.fatal and (all_ended or (older and not heartbeats)):
            evidence.add_hang_at_stop(states)
    elif "running" not in lives.values() and all(heads := list(map(_head_host, folders))):
        notes.append(
            f"Ray ends this node's workers without notice. Add the folder from {heads[0]}, which "
            "says how the launch ended."
        )
    elif ended and evidence.stop_unix_s is None:
        if not evidence.fatal:
            who = "The whole launch" if all_ended else "One of its nodes"
            text = f"{who} was killed: its processes have gone, with no orderly stop."
            _add_kill(evidence, states, ended[0], f"{text} It last reported at {last_written}.")
    elif last_written and not ended:
        status = "running"

    unread = [p for f in folders for p in sorted(f.glob(layout.BUNDLES)) if p not in bundles]
    if unread and not evidence.fatal:
        text = "It left a crash bundle that cannot be read."
        evidence.fatal.append(Evidence(Finding("other", text, source=str(unread[0])), Weight.ECHO))
    if "running" in lives.values():
        notes.append("Some of its processes are still running.")
    age_s = max(map(forward_age_s, states.values()), default=0)
    if age_s > HUNG_AT_STOP_S and all(each.finding.kind != "hang" for each in evidence.fatal):
        notes.append(f"A forward had been unfinished for {age_s:.0f} s when it was last saved.")
    verdict = conclude(evidence.fatal, evidence.survived, status, notes)
    unix_us = verdict.unix_us or (max(times_us) if last_written else None)
    ready = _was_ready(verdict, folders, states)
    return replace(verdict, last_written=last_written, unix_us=unix_us, ready=ready)


def _was_ready(verdict: Verdict, folders: list[Path], states: Mapping[Path, State]) -> bool | None:
    if verdict.cause and verdict.cause.stage:
        return verdict.cause.stage == "serving"
    if any(state.process.startup_phase for state in states.values()):
        return False
    has_workers = any(state.process.tp_rank is not None for state in states.values())
    return has_workers or any(layout.series_files(f, layout.REQUESTS) for f in folders) or None


def previous_failure(folder: Path) -> str | None:
    """The sentence that the launch in `folder` logs if the one before it did not end well.

    It also saves in that launch's folder that its processes have gone.
    """
    earlier = [f for f in layout.launch_folders(folder.parent) if f.name < folder.name]
    for previous in reversed(earlier[-MAX_EARLIER_LAUNCHES:]):
        if _head_host(previous):
            continue
        if liveness(previous) == "ended":
            mark_ended(previous)
        verdict = launch_verdict([previous])
        more = f"For more, run: vllm-probe explain {previous}"
        if verdict.status == "failed":
            return f"The previous launch failed: {verdict.describe()} {more}"
        if verdict.status != "running":
            return None
        if not is_running(previous):
            return f"The previous launch saved no orderly stop. It {verdict.describe()}. {more}"
    return None


def _head_host(folder: Path) -> str | None:
    launch = read_or_none(Launch, folder / layout.LAUNCH)
    return launch.head_host if launch else None


def _stop_unix_s(folders: list[Path], notes: list[str]) -> float | None:
    marks = read_matching(Stopping, folders, layout.STOPPING, notes)
    # A full disk can leave a mark empty, and then the file's own time is that of the stop.
    paths = [path for folder in folders for path in folder.glob(layout.STOPPING)]
    times_s = [marks[p].time_unix_us / 1e6 if p in marks else p.stat().st_mtime for p in paths]
    return max(times_s, default=None)


def _was_stopped(evidence: SavedEvidence, states: Mapping[Path, State]) -> bool:
    """A stop covers the processes that began before it."""
    if evidence.stop_unix_s is None:
        return False
    clock_set_back = any(s.time_unix_us < (s.process.started_unix_us or 0) for s in states.values())
    return clock_set_back or not any(map(evidence.began_after_stop, states.values()))


def _add_kill(
    evidence: SavedEvidence, states: Mapping[Path, State], folder: Path, text: str
) -> None:
    """Judge a launch whose processes have all gone, with no stop mark and no bundle."""
    roles = {state.process.role for state in states.values()}
    busy = any(state.in_flight for state in states.values())
    if "script" in roles or not (busy or roles & {"api_server", "launcher"}):
        evidence.notes.append(
            "It ended with no mark of an orderly stop. A script that gets SIGTERM leaves none, "
            "so this cannot be told from a kill."
        )
        return
    finding = finding_of("worker_died", text, None, folder / layout.HEARTBEAT)
    evidence.fatal.append(Evidence(finding, Weight.UNNAMED_DEATH))


def _utc(unix_us: int) -> str | None:
    try:
        return f"{datetime(1970, 1, 1) + timedelta(microseconds=unix_us):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        return None
