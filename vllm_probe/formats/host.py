"""How the host treated one process's serving thread, over about a second in which it had work."""

import msgspec

from vllm_probe.formats.record import Count


class HostSample(msgspec.Struct, omit_defaults=True, gc=False):
    """What the kernel does not report is left out."""

    run: str
    host: str
    pid: int
    # `worker` or `engine`. With one GPU the worker's process is the engine's too.
    role: str
    dp_rank: Count
    # The period's start, on both clocks, and its length.
    time_unix_us: int
    monotonic_us: int
    period_us: Count
    tp_rank: Count | None = None
    pp_rank: Count | None = None
    # The thread's time on a CPU, and its time ready to run with no CPU to run on.
    cpu_us: Count | None = None
    cpu_wait_us: Count | None = None
    # Time for which the cgroup's CPU limit held its processes back, summed over all CPUs. Most
    # kernels count this thread's share in `cpu_wait_us` too.
    throttled_us: Count | None = None
    # Time in which the whole process did not run: SIGSTOP, a debugger, or a frozen container.
    suspended_us: Count = 0
    # While it was throttled: the time on a CPU of the process's other threads.
    other_threads_us: Count | None = None
