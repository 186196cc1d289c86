"""Times the phases of start-up. Each process notes its own, and the API server adds them up."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from vllm_probe.formats.launch import STARTUP_PHASES, Startup
from vllm_probe.formats.state import StartupNotes

# Only a process that starts many engines in turn has more.
_MAX_SPANS = 256


def process_start_s() -> float:
    """On the monotonic clock. psutil's figure rests on the boot time, which is in whole seconds."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age_s


def note_span(notes: StartupNotes, phase: str, began_s: float, ended_s: float) -> None:
    if len(notes.spans) < _MAX_SPANS:
        notes.spans.append((phase, began_s, ended_s))


@contextmanager
def timed_phase(notes: StartupNotes, phase: str) -> Iterator[None]:
    began_s = time.monotonic()
    try:
        yield
    finally:
        note_span(notes, phase, began_s, time.monotonic())


def add_up(notes: Sequence[StartupNotes], ended_s: float) -> Startup:
    """Processes work side by side and phases nest. A moment goes to the last phase under way."""
    # A worker of Ray's may be far older than the process that configured the engine.
    fronts = (each.spans for each in notes if any(span[0] == "config" for span in each.spans))
    zero_s = min(span[1] for own in fronts for span in own)
    spans = [(name, max(zero_s, a), max(zero_s, b)) for each in notes for name, a, b in each.spans]
    # What is left once every other process is done is the API server's own work.
    spans.append(("api_server", max(until_s for _, _, until_s in spans), ended_s))
    edges = sorted({ended_s, *(min(at, ended_s) for _, *moments in spans for at in moments)})
    phases_s = dict.fromkeys(STARTUP_PHASES, 0.0)
    for first_s, last_s in pairwise(edges):
        open_phases = (phase for phase, began_s, until_s in spans if began_s <= first_s < until_s)
        phases_s[max(open_phases, key=STARTUP_PHASES.index, default="other")] += last_s - first_s
    return Startup(
        total_s=round(ended_s - edges[0], 3),
        phases_s={phase: round(seconds, 3) for phase, seconds in phases_s.items() if seconds},
        weights_cached=_all_hit(each.weights_cached for each in notes),
        compile_cached=_all_hit(each.compile_cached for each in notes),
    )


def _all_hit(hits: Iterable[bool | None]) -> bool | None:
    return min((hit for hit in hits if hit is not None), default=None)
