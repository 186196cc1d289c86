"""A crash bundle, as it is read back. docs/formats.md explains each key."""

from typing import Any, Literal

from pydantic import AwareDatetime

from vllm_probe.formats.base import Process, Saved
from vllm_probe.formats.state import InFlight


class Error(Saved):
    type: str
    message: str
    kind: str
    traceback: list[str] = []  # noqa: RUF012
    # Whether its messages lack all that could be a request's text. The entry of the table of causes
    # that the whole messages showed is then saved too, with the sizes that its advice needs.
    text_removed: bool = False
    cause: str | None = None
    facts: dict[str, str] = {}  # noqa: RUF012


class Device(Saved):
    # NVML's index where NVML lists the device, and otherwise torch's.
    index: int
    name: str | None = None
    compute_capability: str | None = None
    total_memory_bytes: int | None = None
    free_memory_bytes: int | None = None
    # Torch's allocator, known only for the writing process's own device.
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    own: bool = False
    uuid: str | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    throttle_reasons: list[str] | None = None


class GpuState(Saved):
    available: bool = False
    device_count: int = 0
    devices: list[Device] = []  # noqa: RUF012
    driver_version: str | None = None
    # Why NVML or torch gave no answer.
    problems: list[str] = []  # noqa: RUF012


class Thread(Saved):
    """What /proc shows of one thread."""

    id: int
    name: str
    # The kernel's letter, such as R (running), S (asleep), D (blocked) or T (stopped).
    state: str
    # The kernel function in which it sleeps.
    wchan: str | None = None
    cpu_seconds: float


class Stacks(Saved):
    """Every thread of one process, in faulthandler's layout."""

    host: str
    pid: int
    tp_rank: int | None = None
    pp_rank: int | None = None
    dp_rank: int | None = None
    step: int | None = None
    # In a hang: `collective`, `device`, `running`, `idle` or `unknown`.
    activity: str | None = None
    holds_gil: bool | None = None
    lines: list[str]
    # Why the stacks could not be read from outside, and what /proc showed in their place.
    problem: str | None = None
    threads: list[Thread] = []  # noqa: RUF012


class Hang(Saved):
    seconds: float | None = None
    ended_by_stop: bool = False
    # Set later if the forward did finish.
    finished_after_seconds: float | None = None


class Bundle(Saved):
    format_version: Literal[1]
    created_at: AwareDatetime
    run_id: str | None = None
    output_dir: str | None = None
    error: Error
    gpu_state: GpuState = GpuState()
    environment: dict[str, Any] = {}  # noqa: RUF012
    metrics_tail: list[Any] = []  # noqa: RUF012
    config: Any = None

    # The rest is added for a server. `event` is `error`, `death`, `hang` or `nan`.
    event: str = "error"
    process: Process | None = None
    in_flight: InFlight | None = None
    stacks: list[Stacks] = []  # noqa: RUF012
    exit_code: int | None = None
    exit_signal: int | None = None
    hang: Hang | None = None
    module: str | None = None
    module_position: int | None = None
    memory_snapshot: str | None = None
    all_reduce_checks: list[Any] = []  # noqa: RUF012
