"""One pause: a blocked event loop, a garbage collection, or a forward far slower than usual."""

from typing import Literal

from vllm_probe.formats.base import Process, Saved

# The `coroutine` of a held event loop whose whole process did not run.
SUSPENDED_SERVER = "a suspended API server"


class Stall(Saved):
    format_version: Literal[1] = 1
    kind: Literal["event_loop", "gc", "slow_forward"]
    run: str
    process: Process
    # When it began.
    time_unix_us: int
    seconds: float
    # The coroutine or function, and its `file:line`; or `garbage collection` and `gen=G`.
    coroutine: str
    where: str
    # `file:line in function`, outermost first. Never arguments or values.
    stack: list[str] = []  # noqa: RUF012
    # The forward that it hit, in a worker.
    step: int | None = None
    # For a slow forward, what others of its shape take; None for the first of a shape.
    typical_seconds: float | None = None
