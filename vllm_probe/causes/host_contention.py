"""A worker is ready to run, and has no CPU."""

import math

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.finding import UNTESTED, Change
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import duration


def explain(totals: Totals, flags: Flags) -> Explanation:
    part = totals.costliest(CAUSE.kind)[0]
    throttled = part != "busy"
    reason = "the container reached its CPU limit" if throttled else "the host was busy"
    evidence = [
        (wait.time_unix_us, f"a step waited about {duration(wait.us / 1000)} for a CPU.")
        for wait in totals.of(CAUSE.kind).longest
    ]
    text = f"The worker waited for a CPU, because {reason}."
    threads, limit = flags.torch_threads or 0, flags.cpu_limit
    if part == "thread_pools" and limit and threads > math.ceil(limit):
        text += f" Its pool of {threads} threads used up the limit of {limit:g} CPUs."
        # The engine and the API server need a CPU each.
        each = max(1, int(limit - 2) // (flags.tensor_parallel_size or 1))
        change = Change("OMP_NUM_THREADS", threads, each, "CPU work has fewer threads")
        advice = (
            f"Set OMP_NUM_THREADS={each}, as the pool is sized for the node and not for the "
            f"container. {UNTESTED} The price: {change.price}."
        )
        return Explanation(text, Advice(advice, [change]), evidence)
    return Explanation(text, Advice(more_cpu(throttled)), evidence)


def more_cpu(throttled: bool) -> str:
    """`throttled` says that the cgroup's CPU limit, and not other work, took the CPU away."""
    if throttled:
        return (
            "Raise or remove the container's CPU limit (resources.limits.cpu, or docker's "
            "`--cpus`). vLLM needs a core for each worker, one for the engine and one for the API "
            "server. The price: fewer cores for other containers."
        )
    return (
        "Move other work off this host, or give vLLM cores of its own (taskset, docker's "
        "`--cpuset-cpus`, or a higher resources.requests.cpu). No vLLM flag helps. The price: "
        "fewer cores for that work."
    )


CAUSE = Cause(
    kind="host_contention",
    headline="Tokens are slow because the server waits for a CPU.",
    pooling_headline="Requests are slow because the server waits for a CPU.",
    name="waits for a CPU",
    share=0.15,
    explain=explain,
    alert="VllmHostContention",
    meaning="A worker was ready to run, and had no CPU",
    cure="Raise the container's CPU limit, or move other work off the host",
)
