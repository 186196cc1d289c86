"""Asks a running server for a capture, through its launch folders, and waits for the traces."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_probe.analysis.compare.around_capture import (
    BEFORE_S,
    STRETCH_S,
    SpeedChange,
    Usual,
    read_forwards,
)
from vllm_probe.analysis.history.captures import captures_of
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import read_launch, resolve
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.traces.fold import Fold
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.capture import (
    MAX_SECONDS,
    MAX_STEPS,
    CaptureAnswer,
    CaptureRequest,
    read_request,
)
from vllm_probe.formats.files import write_whole
from vllm_probe.formats.heartbeat import is_running
from vllm_probe.formats.reading import read_matching
from vllm_probe.formats.state import State
from vllm_probe.wording import counted, duration, signed_percent

_POLL_S = 0.1
# For a rank that has begun: starting the profiler, one long last step, and saving the trace.
_FINISH_S = MAX_SECONDS + 50
# CUPTI may still be detaching after a session, and a new one would race with that.
_REST_S = 2.0
# Once some ranks are done, those that have not begun belong to an engine with no requests.
_OTHER_RANKS_S = 3.0
# A worker writes its records in batches.
_WRITTEN_AFTER_S = 0.8
_ENDED_BY = {
    "events": "it reached its budget of events, which keeps the pause short",
    "time": f"{MAX_SECONDS} s passed",
    "idle": "the server went idle",
    "profiler": "vLLM's own profiler was started",
}
_TRACER_STAYS = (
    "This is the launch's first capture. The GPU's tracer (CUPTI, or ROCm's) stays attached until "
    "the server restarts, and may slow each kernel launch from now on."
)

# Wakes a launch's idle workers, where it can. A busy one looks for a request by itself.
Wake = Callable[[Path], None]
_Answers = dict[tuple[str, int], tuple[Path, CaptureAnswer]]


@dataclass
class Capture:
    steps: int
    # The answer of each rank that saved a trace, and its folder.
    saved: list[tuple[Path, CaptureAnswer]]
    # One sentence for each rank that gave no trace.
    missing: list[str]
    # The launch's captures before this one.
    earlier: list[Period]

    @property
    def traces(self) -> list[Path]:
        return [
            layout.capture_trace_file(folder, each.id, each.process.host, each.process.pid)
            for folder, each in self.saved
        ]

    def facts(self) -> Row:
        """`capture` in the command's JSON, without the change of speed."""
        answers = [answer for _, answer in self.saved]
        early = (answer.ended_by for answer in answers if answer.ended_by != "steps")
        return {
            "paused_ms": max(answer.paused_ms or 0 for answer in answers),
            "ended_by": next(early, "steps"),
            "events": max(answer.events or 0 for answer in answers) or None,
        }

    def notes(self, fold: Fold, speed: dict[str, SpeedChange | None]) -> list[str]:
        facts = self.facts()
        notes = [
            "Starting the profiler, saving its trace and freeing it paused the server for "
            f"{duration(facts['paused_ms'])}."
        ]
        if (most := max(trace.steps for trace in fold.traces)) < self.steps:
            why = _ENDED_BY.get(facts["ended_by"], f"the server went idle, or {_ENDED_BY['time']}")
            notes.append(f"It has {counted(most, 'step')} and not {self.steps}: {why}.")
        notes.append(_describe_speed("the time of similar forwards", speed["forward"]))
        if fold.on_gpu:
            if speed["host"]:
                notes.append(_describe_speed("their time on the host", speed["host"]))
            notes.append(
                "The tracer stays attached to the GPU until the server restarts."
                + " It was attached before this capture too." * bool(self.earlier)
            )
        return notes + self.missing

    def measure_speed(self) -> dict[str, SpeedChange | None]:
        """Watch the server for a few seconds, and compare its forwards with those before.

        Gives the change of a `forward` and of its `host` time, each None if too few steps tell.
        """
        began_us = min(answer.began_unix_us or 0 for _, answer in self.saved)
        since_us = max([began_us - BEFORE_S * 10**6, *(each.last_us for each in self.earlier)])
        before = read_forwards(self._records(), Period(since_us, began_us))
        usual, on_host = (Usual.of(each, began_us) for each in before)
        if usual is None:
            return {"forward": None, "host": None}
        # This process does nothing meanwhile, as it may share the server's CPUs.
        start_us = time.time_ns() // 1000
        time.sleep(STRETCH_S + _WRITTEN_AFTER_S)
        after = read_forwards(self._records(), Period(start_us, start_us + STRETCH_S * 10**6))
        return {
            "forward": usual.judge(after[0]),
            "host": on_host.judge(after[1]) if on_host else None,
        }

    def _records(self) -> list[Path]:
        """The record files of each engine's first rank, whose forwards stand for the others'."""
        files = []
        for folder, answer in self.saved:
            if not (process := answer.process).tp_rank:
                own = layout.process_file(folder, layout.RECORDS, process.host, process.pid, ".")
                series = layout.series_files(folder, layout.RECORDS)
                files += [path for path in series if path.name.startswith(own.name)]
        return files


def _describe_speed(subject: str, change: SpeedChange | None) -> str:
    if change is None:
        return (
            "There were too few similar steps, in the minute before the capture or just after it, "
            "to tell whether it slowed the server."
        )
    percents = change.change_percent, change.low_percent, change.high_percent
    size, low, high = map(signed_percent, percents)
    if change.verdict == "within_noise":
        return f"After the capture, any change in {subject} is within noise: {low} to {high}."
    advice = " If that lasts, restart the server." if change.verdict == "slower" else ""
    return (
        f"In {STRETCH_S} s after the capture, {subject} was {size} against before it "
        f"({low} to {high}).{advice}"
    )


def take_capture(
    path: str, steps: int, wait_s: float, wake: Wake, warn: Callable[[str], None]
) -> Capture:
    """Raises InputError, with the reason, if no rank gives a trace.

    Before a launch's first capture on a GPU, `warn` is told what that leaves behind.
    """
    if not 1 <= steps <= MAX_STEPS:
        raise InputError(f"--steps must be from 1 to {MAX_STEPS}, since a trace slows the server.")
    folders = _running_folders(path)
    workers = _workers(folders)
    if not workers:
        raise InputError(f"{folders[0]} has no worker yet. Wait until the server is ready.")
    if _has_gpu(folders, workers.values()) and not captures_of(folders):
        warn(_TRACER_STAYS)
    _let_the_last_capture_end(folders)
    earlier = captures_of(folders)
    request = CaptureRequest(
        id=time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) + secrets.token_hex(2),
        steps=steps,
        expires_unix_us=time.time_ns() // 1000 + round(wait_s * 1e6),
    )
    with _asking(folders, request, wake):
        answers = _wait_for_answers(folders, request, len(workers), wait_s)
    saved = [(folder, answer) for folder, answer in answers.values() if answer.state == "saved"]
    missing = {
        key: _why_no_trace(answers[key][1] if key in answers else None, wait_s)
        for key in workers
        if key not in answers or answers[key][1].state != "saved"
    }
    if not saved:
        raise InputError(f"No capture: {'; '.join(dict.fromkeys(missing.values()))}.")
    notes = [f"No trace from {_name(workers[key])}: {why}." for key, why in missing.items()]
    return Capture(steps, saved, notes, earlier)


def _has_gpu(folders: list[Path], workers: Iterable[Process]) -> bool:
    named = (launch.gpu_name for launch in map(read_launch, folders) if launch)
    return any(named) or any(worker.gpu_uuid for worker in workers)


def _running_folders(path: str) -> list[Path]:
    if not Path(path).is_dir() and Path(path).exists():
        raise InputError(
            f"{path} is a file. Give the running server's BI100_PROFILE_DIR; `vllm-probe summary` "
            "reads a saved trace."
        )
    folders = resolve([path], prefer=lambda each: any(map(_is_serving, each))).folders
    if not (running := list(filter(_is_serving, folders))):
        raise InputError(f"No server is running in {path}. A capture needs one that is.")
    return running


def _is_serving(folder: Path) -> bool:
    return is_running(folder) and not (folder / layout.STOPPING).exists()


def _workers(folders: list[Path]) -> dict[tuple[str, int], Process]:
    return {
        (state.process.host, state.process.pid): state.process
        for state in read_matching(State, folders, layout.STATES).values()
        if state.process.tp_rank is not None
    }


def _name(process: Process) -> str:
    ranks = {"DP": process.dp_rank, "PP": process.pp_rank}
    parts = [f"{label}{rank}" for label, rank in ranks.items() if rank]
    return " ".join(["rank", *parts, f"TP{process.tp_rank}"])


def _let_the_last_capture_end(folders: list[Path]) -> None:
    if any(map(read_request, folders)):
        raise InputError(
            "Another capture of this server is under way. Ask again when it has ended."
        )
    with suppress(OSError):
        written = [p.stat().st_mtime for f in folders for p in f.glob(layout.CAPTURE_ANSWERS)]
        time.sleep(min(max(max(written, default=0) + _REST_S - time.time(), 0), _REST_S))


@contextmanager
def _asking(folders: list[Path], request: CaptureRequest, wake: Wake) -> Iterator[None]:
    """The request is withdrawn at the end, also after Ctrl-C."""
    try:
        for folder in folders:
            try:
                path = write_whole(
                    folder / layout.CAPTURE_REQUEST, request.model_dump_json().encode()
                )
                # The server may run as another user.
                path.chmod(0o644)
            except OSError as error:
                raise InputError(
                    f"Cannot write to {folder} ({error.strerror}). Only someone who can write the "
                    "launch folder can ask for a capture: run this as the server's user."
                ) from error
            wake(folder)
        yield
    finally:
        for folder in folders:
            with suppress(OSError):
                if (standing := read_request(folder)) is None or standing.id == request.id:
                    (folder / layout.CAPTURE_REQUEST).unlink()
            wake(folder)


def _wait_for_answers(
    folders: list[Path], request: CaptureRequest, workers: int, wait_s: float
) -> _Answers:
    begin_by_s = time.monotonic() + wait_s
    pattern = layout.CAPTURE_ANSWERS.replace("*", f"{request.id}-*")
    while True:
        time.sleep(_POLL_S)
        answers = {
            (answer.process.host, answer.process.pid): (folder, answer)
            for folder in folders
            for answer in read_matching(CaptureAnswer, folder, pattern).values()
        }
        states, now_s = [answer.state for _, answer in answers.values()], time.monotonic()
        done = states.count("saved") + states.count("refused")
        if done:
            begin_by_s = min(begin_by_s, now_s + _OTHER_RANKS_S)
        if done >= workers or now_s > begin_by_s + _FINISH_S * ("tracing" in states):
            return answers
        if not all(map(_is_serving, folders)):
            raise InputError("The server ended during the capture. Run `vllm-probe explain` on it.")


def _why_no_trace(answer: CaptureAnswer | None, wait_s: float) -> str:
    if answer is None:
        return (
            f"the server did not answer in {wait_s:g} s. It is idle or stuck, or this folder is a "
            "copy, or its vllm-probe is from before `capture`. Send it requests meanwhile"
        )
    if answer.state == "waiting":
        return (
            f"the server was idle, and ran no step in the {wait_s:g} s that it had. Send it "
            "requests meanwhile, or raise --wait"
        )
    if answer.state == "tracing":
        return "the trace began and has not ended. It will be in the launch folder when it does"
    return str(answer.reason)
