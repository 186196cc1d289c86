"""A capture: the request for it, each rank's answer, and what the probe adds to the trace."""

import time
from pathlib import Path
from typing import Literal

from pydantic import Field

from vllm_probe.formats import layout
from vllm_probe.formats.base import Process, Saved
from vllm_probe.formats.reading import read_or_none

MAX_STEPS = 50
# Tracing ends at the first step that begins after this long.
MAX_SECONDS = 10
# It also ends at an estimate of this many events, since the pause and the memory grow with each.
MAX_EVENTS = 100_000
# The key of `TraceFacts` in a trace, and the start of each step's annotation, before its number.
FACTS_KEY = "vllm_probe"
STEP_ANNOTATION = "vllm_probe step "


class CaptureRequest(Saved):
    format_version: Literal[1] = 1
    # It becomes part of file names.
    id: str = Field(pattern=r"^[0-9A-Za-z]{1,32}$")
    steps: int = Field(ge=1, le=MAX_STEPS)
    # No rank begins after this.
    expires_unix_us: int


class CaptureAnswer(Saved):
    format_version: Literal[1] = 1
    id: str
    process: Process
    state: Literal["waiting", "tracing", "saved", "refused"]
    # Why it was refused.
    reason: str | None = None
    began_unix_us: int | None = None
    # For how long starting the profiler, stopping it, exporting and freeing held the server.
    paused_ms: float | None = None
    # When the trace was saved or given up, and so the capture's work was over.
    ended_unix_us: int | None = None
    # What ended the tracing: `steps`, `events`, `time`, `idle`, or vLLM's own `profiler`.
    ended_by: str | None = None
    # How many events the saved trace has.
    events: int | None = None


class TracedStep(Saved):
    step: int
    phase: str
    tokens: int
    # A profiler's first step is slow, and in it ranks wait for each other's profiler to start.
    warm_up: bool = False
    # vLLM's estimates, under the keys that a record's metadata has for them.
    work: dict[str, int] = {}  # noqa: RUF012


class TraceFacts(Saved):
    format_version: Literal[1] = 1
    process: Process
    # vLLM's flags of these names.
    dtype: str | None = None
    quantization: str | None = None
    steps: list[TracedStep] = []  # noqa: RUF012


def read_request(folder: Path) -> CaptureRequest | None:
    """The request that stands now, if any."""
    request = read_or_none(CaptureRequest, folder / layout.CAPTURE_REQUEST)
    return request if request and time.time_ns() // 1000 < request.expires_unix_us else None
