"""A start-up that has no end in the log. These are matched with its waits or last lines."""

from vllm_probe.crash.causes.advice import (
    EAGER,
    EVERY_NODE,
    INTERFACE,
    MORE_HOST_MEMORY,
    NO_PEER_TO_PEER,
)
from vllm_probe.crash.causes.cause import Causes

_SHOW_STACK = "`py-spy dump --pid PID` shows what a process is doing."

CAUSES = Causes()
CAUSES.add(
    "waits_for_lock",
    "It was waiting for a lock that another process holds, or that a killed one left behind.",
    r"""(baton release|acquire lock|file ?lock) (at|on) (?P<lock>/\S{1,300}[^\s.,])
    baton release|acquire lock|file ?lock""",
    "If no other process is building or downloading (look in `ps`), stop the server, delete "
    "{lock} and start it again.",
    "If one is, wait for it. Give servers that start together their own cache folders.",
    "{rocm}To do without AITER's kernels and their locks, set VLLM_ROCM_USE_AITER=0.",
    kind="unfinished",
)
CAUSES.add(
    "waits_for_build",
    "It was building or tuning kernels, which can take many minutes on a first start.",
    r"""start build \[|loading jit ops|jit.compiled|building extension|deepgemm warmup
    autotuning process starts""",
    "If a compiler is busy in `top`, wait, and allow for that in any start-up time limit. Keep "
    "~/.cache between starts, so that it builds only once.",
    "If none is, a killed build may have left its lock: delete the build's folder, such as "
    "~/.cache/flashinfer. If the server has gone, set MAX_JOBS=4, as compilers need much memory.",
    "{rocm}To do without AITER's kernels, set VLLM_ROCM_USE_AITER=0.",
    kind="unfinished",
)
CAUSES.add(
    "waits_for_download",
    "It was downloading the weights.",
    r"""\.(safetensors|bin|gguf): +\d\d?%|^fetching \d+ files: +\d\d?%""",
    "If the cache under HF_HOME still grows, wait. Otherwise download the model beforehand with "
    "`hf download`, and check the network and the disk's free space.",
    kind="unfinished",
)
CAUSES.add(
    "waits_for_worker",
    "It had been waiting minutes for a worker, which was compiling or was stuck.",
    r"""broadcast block found in""",
    "If a compiler or a worker is busy in `top`, wait: a first compile can take many minutes. "
    + _SHOW_STACK,
    EAGER,
    NO_PEER_TO_PEER,
    kind="unfinished",
)
CAUSES.add(
    "waits_for_all_reduce",
    "It was setting up the links between its GPUs, which normally takes seconds.",
    r"""vllm is using nccl==|NCCL INFO|generating gpu p2p access cache""",
    NO_PEER_TO_PEER,
    INTERFACE,
    kind="unfinished",
    stages=("workers",),
)
CAUSES.add(
    "waits_for_peers",
    "It was waiting for its other processes or nodes to join.",
    r"""world_size=(?!1 )\d+ rank=\d+|waiting for .{0,40}remote core engine|tcpstore|c10d""",
    EVERY_NODE,
    INTERFACE,
    kind="unfinished",
    stages=("download", "workers"),
)
CAUSES.add(
    "stopped_in_startup",
    "It was told to stop before it was ready.",
    r"""^stopped\b""",
    "If nobody did that by hand, a health check gave up on it. Give the pod a startupProbe that "
    "allows for the whole download and compile, which may take 30 minutes.",
    kind="unfinished",
)
CAUSES.add_kind(
    "ends_in_startup",
    "It may still be starting, or it was killed with no chance to say so.",
    "If it has gone, the usual cause is that the host's memory ran out: look for OOMKilled in "
    "`kubectl describe pod` or `docker inspect`, or for oom-kill in dmesg. " + MORE_HOST_MEMORY,
    "If it still runs, wait: a download or a first compile can be silent for many minutes. "
    + _SHOW_STACK,
    kind="unfinished",
)
