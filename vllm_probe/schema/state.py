"""What one process last said about itself. Metrics and crash bundles both come from it."""

from typing import Any, Literal

from vllm_probe.schema.base import Process, Saved


class InFlight(Saved):
    """A forward that has begun and not ended. Lengths and flags only, never content."""

    step: int
    time_unix_us: int
    # A record's phase, or `all_reduce_check`.
    phase: str
    requests: int
    prefill_tokens: int
    decode_tokens: int
    context_len: int
    # `device`: the host has left the step, and its last event has not completed.
    waiting_on: Literal["host", "device"] = "host"
    # Known only to the process itself: each request's lengths, and the features in use.
    scheduled_tokens: list[int] | None = None
    context_lens: list[int] | None = None
    features: dict[str, bool] | None = None


class Sample(Saved):
    """One row of a metric in sinks/catalogue.py."""

    name: str
    labels: list[str]
    # A histogram's is each bucket's own count, the overflow bucket, and then the sum.
    value: float | list[float]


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
