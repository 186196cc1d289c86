"""What a launch was, and whether somebody stopped it."""

from typing import Any, Literal

from vllm_probe.formats.base import Saved


class Visibility(Saved):
    """Which regions a configuration can time."""

    # Such as `eager`, `compiled`, or `compiled, CUDA graphs`.
    mode: str
    visible: list[str]
    hidden: list[str]
    # Each names a flag that would show more, and its cost.
    advice: list[str]

    def describe(self) -> str:
        hidden = f" Not timed: {', '.join(self.hidden)}." if self.hidden else ""
        timed = f"Mode: {self.mode}. Timed: {', '.join(self.visible) or 'nothing'}.{hidden}"
        return " ".join(
            [timed, "The rest is unattributed, in model.forward's self_ms.", *self.advice]
        )


# A later one happens inside an earlier one, or is what that one waits for.
STARTUP_PHASES = (
    "other", "api_server", "imports", "config", "devices", "kv_cache", "warm_up", "weights",
    "graphs", "compile", "download",
)  # fmt: skip


class Startup(Saved):
    """From the start of the first process until the API server listens."""

    total_s: float
    # They add up to the total.
    phases_s: dict[str, float]
    # Whether each was found in its cache. None where there was none to look for.
    weights_cached: bool | None = None
    compile_cached: bool | None = None


class Launch(Saved):
    format_version: Literal[1] = 1
    # Each node has its own folder. Those of one engine have the same `run`.
    run: str
    created_at: str
    host: str
    # `vllm`, `torch`, `python`, `vllm-probe` and so on.
    versions: dict[str, str]
    # The redacted command line.
    argv: list[str]
    # vLLM's settings in force, flat and redacted, such as `tensor_parallel_size`.
    flags: dict[str, Any]
    # The probe's own, by variable name.
    settings: dict[str, Any]
    # None until a worker has loaded the model.
    visibility: Visibility | None = None
    # The name and the memory of the first worker's GPU.
    gpu_name: str | None = None
    gpu_bytes: int | None = None
    # On Ray's other nodes: the host of `vllm serve`. Only its folder says how the launch ended.
    head_host: str | None = None
    # What start-up showed and no flag says, such as `sampling_defaults` and `torch_threads`.
    observed: dict[str, Any] = {}  # noqa: RUF012
    # None until the server answers requests.
    startup: Startup | None = None


class Stopping(Saved):
    """Left by the process that began an orderly shutdown. It covers processes started earlier."""

    format_version: Literal[1] = 1
    time_unix_us: int
    pid: int
