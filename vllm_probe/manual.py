"""What the five bi100_* functions do while the probe is on."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from time import perf_counter_ns
from typing import Any

from vllm_probe.agent import log
from vllm_probe.agent.agent import current_agent
from vllm_probe.agent.records import tape_record
from vllm_probe.redact.messages import describe_error
from vllm_probe.settings import Settings, in_vendor_warm_up
from vllm_probe.timing.clocks import Clock, CudaClock, HostClock, cuda_clock
from vllm_probe.timing.steps import ForwardTape
from vllm_probe.timing.sync import SyncTimer
from vllm_probe.timing.tape import (
    MAX_REGIONS,
    Edge,
    Outside,
    Tape,
    Timer,
    Value,
    current,
    make_timer,
)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_TEXT = re.compile(r"[^\ud800-\udfff]{0,64}")


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TypeError(
            f"{name!r:.80} is not a name: use an ASCII letter, then up to 63 letters, digits, "
            "'_', '.' or '-'"
        )
    return str.__str__(name)


def _checked_metadata(metadata: dict[str, Any]) -> dict[str, Value]:
    checked: dict[str, Value] = {}
    for key, value in metadata.items():
        _checked_name(key)
        # Subclasses, such as enums, become the plain value that JSON will show.
        if isinstance(value, int):
            checked[key] = value if isinstance(value, bool) else int(value)
        elif isinstance(value, str) and _TEXT.fullmatch(value):
            checked[key] = str.__str__(value)
        else:
            raise TypeError(
                f"metadata {key!r} must be a bool, an int or a string of at most 64 characters"
            )
    return checked


def in_startup() -> bool:
    agent = current_agent()
    return bool(agent and agent.identity.process.startup_phase) or in_vendor_warm_up()


class Manual:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._keeps = lru_cache(maxsize=4096)(settings.keeps)
        self._host_clock = HostClock()
        self._cuda_clocks: dict[int, CudaClock] = {}
        # Each thread's regions outside any transaction.
        self._loose = threading.local()
        self._previous_end_ns = 0

    def silenced(self) -> bool:
        return not self.settings.include_startup and in_startup()

    def event_enabled(self) -> bool:
        return self.settings.mode == "event" and not self.silenced()

    def timer(self, name: object) -> Timer:
        name = _checked_name(name)
        if not self._keeps(name):
            return nullcontext()
        return self.unfiltered_timer(name, outside=self._mark_loose)

    def unfiltered_timer(
        self, name: str, alias: str | None = None, outside: Outside | None = None
    ) -> Timer:
        if self.settings.mode == "sync":
            return SyncTimer(name, alias, self._settle, log.print_region)
        return make_timer(name, alias, outside)

    def count(self, name: object, metadata: dict[str, Any]) -> None:
        name = _checked_name(name)
        if taken := metadata.keys() & {"name", "count"}:
            raise TypeError(f"metadata key {min(taken)!r} is one of the counter row's own")
        checked = _checked_metadata(metadata)
        if self._keeps(name):
            self._tape().count(name, checked)

    @contextmanager
    def transaction(self, name: str) -> Iterator[None]:
        outer = current.get()
        if outer.open:
            with self._joined(outer):
                yield
            return
        tape = Tape(self._clock())
        token = current.set(tape)
        try:
            yield
        finally:
            tape.close()
            current.reset(token)
        if not tape.flushed:
            raise RuntimeError(f"{name} returned without calling bi100_profile_flush")

    @contextmanager
    def _joined(self, tape: Tape) -> Iterator[None]:
        marks, counts = tape.marks, tape.counts
        kept_marks, kept_counts = len(marks), len(counts)
        try:
            yield
        except BaseException:
            if tape.marks is marks:
                del marks[kept_marks:], counts[kept_counts:]
            else:
                # It flushed on the way, so all that the tape holds now is its own.
                tape.rewind()
            raise

    def flush(self, tp_rank: object, metadata: dict[str, Any]) -> dict[str, Any] | None:
        if isinstance(tp_rank, bool) or not isinstance(tp_rank, int) or not 0 <= tp_rank <= 255:
            raise TypeError(f"tp_rank must be an int from 0 to 255, not {tp_rank!r:.80}")
        checked = _checked_metadata(metadata)
        tape = self._tape()
        tape.flushed = True
        if isinstance(tape, ForwardTape):
            tape.extra = {**(tape.extra or {}), **checked}
            return None
        try:
            return self._report(tape, int(tp_rank), checked)
        finally:
            tape.rewind()

    def _report(
        self, tape: Tape, tp_rank: int, metadata: dict[str, Value]
    ) -> dict[str, Any] | None:
        if tape.error:
            why = describe_error(tape.error)
            log.warn_once(f"A forward's record is lost: a timer failed with {why}")
            return None
        if not tape.marks or tape.clock.capturing():
            return None
        events = tape.marks[2::3]
        tape.clock.wait(events)
        end_ns = perf_counter_ns()
        try:
            record = tape_record(tape, tape.marks, tp_rank, metadata, end_ns, self._previous_end_ns)
        except Exception as error:
            why = describe_error(error)
            log.warn_once(f"A forward's record is lost: reading it failed with {why}")
            return None
        tape.clock.recycle(events)
        if not record.regions:
            return None
        if tape.dropped:
            log.warn_once(f"A record holds only the first {MAX_REGIONS} regions and counts.")
        self._previous_end_ns = end_ns
        if (agent := current_agent()) and agent.exporter:
            agent.exporter.keep_flushed(record, tape.dropped)
        return log.print_record(record)

    def _tape(self) -> Tape:
        tape = current.get()
        if tape.open:
            return tape
        loose: Tape | None = getattr(self._loose, "tape", None)
        if loose is None or not (loose.marks or loose.counts or loose.error):
            loose = self._loose.tape = Tape(self._clock())
        return loose

    def _mark_loose(self, edge: Edge) -> None:
        if not self.silenced():
            self._tape().mark(edge)

    def _clock(self) -> Clock:
        if (agent := current_agent()) and agent.recorder:
            return agent.recorder.device_clock
        # Only a program that already uses CUDA is timed on it: starting it would break forks.
        torch = sys.modules.get("torch")
        cuda = getattr(torch, "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return self._host_clock
        device = cuda.current_device()
        if device not in self._cuda_clocks:
            self._cuda_clocks[device] = cuda_clock(torch, device)
        return self._cuda_clocks[device]

    def _settle(self) -> bool:
        clock = self._clock()
        if self.silenced() or clock.capturing():
            return False
        if isinstance(clock, CudaClock):
            clock.cuda.synchronize()
        return True
