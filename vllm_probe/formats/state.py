"""What one process last said about itself. Metrics and crash bundles both come from it."""

from typing import Any, Literal

from pydantic import Field

from vllm_probe.formats.base import Process, Saved


class InFlight(Saved):
    """A forward that has begun and not ended. Lengths and flags only, never content."""

    step: int
    time_unix_us: int
    # A record's phase, or `all_reduce_check`.
    phase: str
    # None, with the phase `unknown`, if the batch could not be read.
    requests: int | None = None
    prefill_tokens: int | None = None
    decode_tokens: int | None = None
    context_len: int | None = None
    # Its age when this was written, by a clock that is never set. Older files lack it.
    seconds: float | None = None
    # `device`: the host has left the step, and its last event has not completed.
    waiting_on: Literal["host", "device"] = "host"
    # Known only to the process itself: each request's lengths, and the features in use.
    scheduled_tokens: list[int] | None = None
    context_lens: list[int] | None = None
    features: dict[str, bool] | None = None


class Sample(Saved):
    """One row of a metric in agent/metrics/catalogue.py."""

    name: str
    labels: list[str]
    # A histogram's is each bucket's own count, the overflow bucket, and then the sum.
    value: float | list[float]
    # The tp, pp and dp rank that the row is about, where that is not the process that wrote it.
    ranks: list[int | None] | None = None


BlindSpotReason = Literal[
    "unsupported_vllm",
    "vllm_changed",
    "worker_not_attached",
    "no_records",
    "probe_failed",
    "unreliable_times",
]


class BlindSpot(Saved):
    """Something that the probe is on for, and is not recording."""

    # A BlindSpotReason. A later release may have more.
    reason: str
    # What is lost and why, in whole sentences.
    text: str
    # Whether some worker's forwards are lost, and not only a feature.
    no_records: bool


class StartupNotes(Saved):
    """What one process saw of start-up. launch.json gets the whole."""

    # Each phase's name, start and end, in seconds on the monotonic clock.
    spans: list[tuple[str, float, float]] = []  # noqa: RUF012
    weights_cached: bool | None = None
    compile_cached: bool | None = None
    observed: dict[str, Any] = {}  # noqa: RUF012


class State(Saved):
    format_version: Literal[1] = 1
    run: str
    time_unix_us: int
    process: Process
    in_flight: InFlight | None = None
    # The last 50 records, oldest first.
    forwards: list[dict[str, Any]] = []  # noqa: RUF012
    metrics: list[Sample] = []  # noqa: RUF012
    # Every thread's stack, as faulthandler lays it out, while some forward is overdue.
    stacks: str | None = None
    # The cgroup's count of out-of-memory kills when the process started.
    oom_kills_at_start: int | None = None
    blind_spots: list[BlindSpot] = []  # noqa: RUF012
    startup: StartupNotes = Field(default_factory=StartupNotes)
