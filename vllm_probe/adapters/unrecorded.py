"""Finds the workers that have not attached, and why, so that no folder is empty unexplained."""

from typing import Any

from vllm_probe.adapters import installed
from vllm_probe.adapters.ranks import dp_rank_of
from vllm_probe.agent.agent import Agent
from vllm_probe.agent.blind_spots import MissingError

# A worker's attribute: "" once its steps are wrapped, and until then why they are not.
PROBLEM = "vllm_probe_problem"
_UNSEEN = "this vLLM starts its workers in a way that the probe does not know"
_DOCTOR = "Run `vllm-probe doctor` there."
_MAX_RANKS_NAMED = 16


def check_table(agent: Agent) -> None:
    """Report what the modules that this process has loaded lack."""
    with agent.features.attendance:
        for entry in installed.missing_from_loaded():
            agent.blind_spots.report_missing(MissingError(entry.complaint, entry.is_vital))


def check_workers(executor: Any, agent: Agent) -> None:
    """Call it once an executor has started its workers. Those that joined report on themselves."""
    with agent.features.attendance:
        parallel = executor.parallel_config
        # A headless node's executor only follows, and cannot call its workers.
        if getattr(parallel, "node_rank_within_dp", 0):
            return
        if len(agent.peers.workers_of(dp_rank_of(parallel))) >= parallel.world_size:
            return
        answers = executor.collective_rpc(_question())
        if absent := [(rank, host, why) for rank, host, why in answers if why]:
            agent.blind_spots.report("worker_not_attached", _describe(absent))


def check_engine(agent: Agent, parallel: Any) -> None:
    """Call it when an API server is ready. It works even if no patch in the engine does."""
    peers = agent.peers
    on_ray = getattr(parallel, "data_parallel_backend", None) == "ray"
    has_own_engine = getattr(parallel, "data_parallel_size_local", 1) and not on_ray
    states = [member.state() for member in peers.members()]
    if not has_own_engine or not peers.shared or peers.some_have_no_segment:
        return
    if not any(state and state.process.role in ("engine", "worker") for state in states):
        text = f"Nothing is recorded: the server is ready, but {_UNSEEN}. Run `vllm-probe doctor`."
        agent.blind_spots.report("worker_not_attached", text)


def _question() -> Any:
    """vLLM sends a nested function by value, so it also runs where the probe is not installed.

    It must not raise: vLLM would then leave the other workers' answers unread.
    """
    attribute, unseen = PROBLEM, _UNSEEN

    def ask(worker):  # type: ignore[no-untyped-def]
        import importlib.util
        import os

        why = getattr(worker, attribute, None)
        if why is None:
            if importlib.util.find_spec("vllm_probe") is None:
                why = "vllm-probe is not installed"
            elif os.environ.get("BI100_PROFILE") != "1":
                why = "BI100_PROFILE=1 is not set"
            elif "vllm_probe" not in os.environ.get("VLLM_PLUGINS", "vllm_probe").split(","):
                why = "VLLM_PLUGINS leaves out vllm_probe"
            else:
                why = unseen
        return getattr(worker, "rank", None), os.uname().nodename, why

    return ask


def _describe(absent: list[tuple[int | None, str, str]]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for rank, host, why in absent[:_MAX_RANKS_NAMED]:
        groups.setdefault((host, why), []).append(str(rank))
    parts = [
        f"{'ranks' if ranks[1:] else 'rank'} {', '.join(ranks)} on {host}, where {why.rstrip('.')}"
        for (host, why), ranks in groups.items()
    ]
    if more := len(absent[_MAX_RANKS_NAMED:]):
        parts.append(f"{more} more")
    return f"Nothing is recorded for {'; nor for '.join(parts)}. {_DOCTOR}"
