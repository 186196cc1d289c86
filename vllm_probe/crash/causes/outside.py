"""A server that was ended from outside."""

from vllm_probe.crash.causes.cause import Causes

CAUSES = Causes()
CAUSES.add(
    "time_limit",
    "The batch scheduler ended the job at its time limit.",
    r"""due to time limit|walltime \d+ exceeded|TERM_RUNLIMIT""",
    "Ask for more time (`--time` in Slurm). vLLM itself did not fail.",
)
CAUSES.add(
    "evicted",
    "The scheduler took the job off its node.",
    r"""due to (preemption|node failure|job requeue)|reason: (evicted|preempt)|TERM_PREEMPT
    the node was low on resource""",
    "Start it again, on nodes or at a priority that cannot be preempted. For an eviction, raise "
    "the pod's requests for what the node was short of. vLLM itself did not fail.",
)
CAUSES.add(
    "health_check_kill",
    "Kubernetes restarted the container, because its health check failed.",
    r"""failed (liveness|startup) probe""",
    "If it was still starting, give it a startupProbe that allows for the whole download and "
    "compile. If it had been serving, look for a hang before this line.",
)
