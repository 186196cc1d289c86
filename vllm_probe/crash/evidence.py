"""Turns crash bundles, fatal-signal stacks and saved states into evidence."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_probe.crash.brief import describe_threads, error_line, process_name, sentence
from vllm_probe.crash.chain import innermost_frames
from vllm_probe.crash.death import diagnose, read_fatal_stack
from vllm_probe.crash.diagnosis import diagnose_bundle, diagnose_error
from vllm_probe.crash.finding import MAX_EVIDENCE, Finding
from vllm_probe.crash.ranking import Evidence, Weight, may_follow_a_stop, weigh
from vllm_probe.crash.request_text import without_request_text
from vllm_probe.crash.serving import HUNG_AT_STOP_S
from vllm_probe.crash.stacks import RankStacks, stuck_rank
from vllm_probe.crash.stages import stage_of_phase
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.bundle import Bundle, Stacks
from vllm_probe.formats.heartbeat import Heartbeat
from vllm_probe.formats.state import State
from vllm_probe.redact.redactor import redact_secrets


@dataclass
class SavedEvidence:
    """Collects the evidence in one launch's files."""

    # When an orderly stop began, if one did.
    stop_unix_s: float | None = None
    notes: list[str] = field(default_factory=list)
    fatal: list[Evidence] = field(default_factory=list)
    # What serving went on after.
    survived: list[Evidence] = field(default_factory=list)

    def add_bundles(self, bundles: Mapping[Path, Bundle]) -> None:
        for path, bundle in bundles.items():
            evidence = _of_bundle(path, bundle)
            if bundle.hang and (took := bundle.hang.finished_after_seconds) is not None:
                self.notes.append(
                    f"A forward stalled, and finished after {took:.0f} s ({path.name})."
                )
            elif bundle.event == "nan":
                self.survived.append(evidence)
            else:
                excusable = bundle.event == "error" and may_follow_a_stop(evidence)
                self._add(evidence, excusable=excusable)
                self.notes += _unread_stacks(bundle.stacks)

    def add_fatal_stacks(
        self, paths: Iterable[Path], states: Mapping[Path, State], heartbeats: Collection[Heartbeat]
    ) -> None:
        """Add the deaths that no bundle reports. Call this after `add_bundles`."""
        last_s = max(
            [self.stop_unix_s or 0]
            + [each.unix_s or 0 for each in self.fatal]
            + [each.time_unix_us / 1e6 for each in heartbeats]
            + [each.time_unix_us / 1e6 for each in states.values()]
        )
        reported = [each.process for each in self.fatal if each.death and each.process]
        owners = {
            layout.fatal_stack_file(path.parent, state.process.host, state.process.pid): state
            for path, state in states.items()
        }
        for path in paths:
            # By name, since a process that died at once has a bundle and no state file.
            if any(path == layout.fatal_stack_file(path.parent, *each) for each in reported):
                continue
            if stack := read_fatal_stack(path):
                state = owners.get(path)
                # Copying a folder changes its files' times, so a saved time sets a limit. Older
                # releases had no heartbeat, and saved each state every second until the death.
                limit_s = state.time_unix_us / 1e6 if state and not heartbeats else last_s
                unix_s = min(path.stat().st_mtime, limit_s + 1)
                evidence = _of_fatal_stack(path, stack, state, unix_s)
                self._add(evidence, excusable=state is None or not self.began_after_stop(state))

    def add_hang_at_stop(self, states: Mapping[Path, State]) -> None:
        """For a stop that killed the workers before any process could write a bundle."""
        workers = {path: s for path, s in states.items() if s.process.tp_rank is not None}
        path = max(workers, key=lambda path: forward_age_s(workers[path]), default=None)
        if path is None or (age_s := forward_age_s(workers[path])) <= HUNG_AT_STOP_S:
            return
        ranks = [RankStacks(state, state.stacks, holds_gil=False) for state in workers.values()]
        stuck = stuck_rank(ranks, alone=True)
        text = f"The server was told to stop during a forward that had already taken {age_s:.0f} s"
        finding = finding_of("hang", text, stuck.state.process if stuck else None, path)
        self.fatal.append(Evidence(finding, Weight.CAUSE))

    def began_after_stop(self, state: State) -> bool:
        started_s = (state.process.started_unix_us or 0) / 1e6
        return self.stop_unix_s is not None and started_s > self.stop_unix_s

    def _add(self, evidence: Evidence, *, excusable: bool) -> None:
        stop_s = self.stop_unix_s
        if excusable and stop_s is not None and (evidence.unix_s or 0) >= stop_s:
            self.notes.append(f"While it was stopping: {evidence.finding.describe()}")
        else:
            self.fatal.append(evidence)


def forward_age_s(state: State) -> float:
    """How long the process's unfinished forward had run when the state was saved, or 0."""
    in_flight = state.in_flight
    # A warm-up forward may compile for minutes.
    if in_flight is None or in_flight.phase == "startup":
        return 0
    if in_flight.seconds is not None:
        return in_flight.seconds
    return (state.time_unix_us - in_flight.time_unix_us) / 1e6


def finding_of(
    kind: str, text: str, process: Process | None, source: Path, signal: int | None = None
) -> Finding:
    stage = stage_of_phase(process.startup_phase) if process else None
    finding = Finding(kind, text, signal=signal, source=str(source))
    finding = finding.diagnosed(diagnose_error([text], kind, stage=stage, signal=signal), stage, {})
    if process is None:
        return finding
    who = f"{process_name(process.model_dump())}, pid {process.pid} on {process.host}"
    if process.startup_phase:
        who += f", during {process.startup_phase}"
    return replace(
        finding, who=who, rank=process.tp_rank, pp_rank=process.pp_rank, dp_rank=process.dp_rank
    )


def _of_bundle(path: Path, bundle: Bundle) -> Evidence:
    bundle = without_request_text(bundle)
    process, death = bundle.process, bundle.event == "death"
    if bundle.event == "hang" and process and process.tp_rank is None:
        process = None
    text = error_line(bundle.error.model_dump(), raised=bundle.event == "error")
    diagnosis, stage, settings = diagnose_bundle(bundle.model_dump())
    # An error of no kind has no telling line, so all of its message is needed.
    if bundle.event == "error" and bundle.error.kind == "other":
        text = f"{bundle.error.type}: {bundle.error.message}".strip()[:MAX_EVIDENCE]
    finding = finding_of(bundle.error.kind, text, process, path, bundle.exit_signal)
    inner = innermost_frames(bundle.error.traceback)
    frames, code = [frame for frame, _ in inner], inner[-1][1] if inner else ""
    finding = finding.diagnosed(diagnosis, stage, settings, frames, code)
    step = bundle.in_flight.step if bundle.in_flight else 0
    nan_place = step, finding.pp_rank or 0, bundle.module_position or 0
    return Evidence(
        finding,
        weigh(finding, bundle.error.message, death=death),
        unix_s=bundle.created_at.timestamp(),
        order=nan_place if bundle.event == "nan" else (),
        process=(process.host, process.pid) if process else None,
        death=death,
        exit_code=bundle.exit_code,
    )


def _of_fatal_stack(path: Path, stack: str, state: State | None, unix_s: float) -> Evidence:
    death, process = diagnose(None, stack), state.process if state else None
    text = redact_secrets(sentence(process.model_dump() if process else None, death.account))
    finding = finding_of(death.kind, text, process, path, death.signal)
    identity = (process.host, process.pid) if process else None
    return Evidence(finding, weigh(finding, text, death=True), unix_s, (), identity, death=True)


def _unread_stacks(stacks: list[Stacks]) -> list[str]:
    """Why a rank's stacks are missing, and what /proc showed of its first threads."""
    notes = list(dict.fromkeys(each.problem for each in stacks if each.problem))
    for each in (stack.model_dump() for stack in stacks if stack.threads):
        notes.append(f"Threads of {process_name(each)}: {describe_threads(each['threads'])}")
    return notes
