"""A start-up that has no end in the log. These are matched with its last lines."""

from vllm_probe.crash.causes.advice import EVERY_NODE, INTERFACE, MORE_HOST_MEMORY, NO_PEER_TO_PEER
from vllm_probe.crash.causes.cause import Causes

CAUSES = Causes()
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
    "`py-spy dump --pid PID` shows what a process is doing.",
    kind="unfinished",
)
