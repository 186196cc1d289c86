"""A worker's place among the ranks, and what the ranks do together at start-up."""

import time
from functools import partial
from typing import Any

from vllm_probe.adapters.all_reduce import PEER_DEADLINE_S, CheckSkipped, measure_all_reduce
from vllm_probe.adapters.startup import startup_phase
from vllm_probe.agent.agent import Agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.check import Check
from vllm_probe.formats.files import write_whole
from vllm_probe.nccl.lockstep import GroupOutOfStep
from vllm_probe.nccl.text import describe

_RUN_KEY = "vllm_probe/run"


def predict(process: Process, parallel: Any, rank: int) -> None:
    """Set the ranks from the configuration, for a process whose groups cannot be asked."""
    stage, process.tp_rank = divmod(rank, parallel.tensor_parallel_size)
    process.pp_rank = stage % parallel.pipeline_parallel_size
    process.dp_rank = dp_rank_of(parallel)


def dp_rank_of(parallel: Any) -> int:
    # Dense DP ranks run as separate engines, each with data_parallel_rank 0.
    return int(getattr(parallel, "data_parallel_index", getattr(parallel, "data_parallel_rank", 0)))


def identify(agent: Agent) -> None:
    """Set the ranks, and take rank 0's run.

    That goes through torch's store, since a collective would hang on a node where the probe is off.
    """
    import torch.distributed
    from vllm.distributed import get_pp_group, get_tp_group

    identity = agent.identity
    identity.process.tp_rank = get_tp_group().rank_in_group
    identity.process.pp_rank = get_pp_group().rank_in_group
    store = torch.distributed.distributed_c10d._get_default_store()
    if torch.distributed.get_rank() == 0:
        # A script's second engine starts its steps at 0 again, so it needs a run of its own.
        earlier, launch = _earlier_engines(agent), agent.head.launch
        identity.run = f"{launch}.{earlier + 1}" if earlier else launch
        store.set(_RUN_KEY, identity.run)
        store.add(f"{_RUN_KEY}/set", 1)
        return
    deadline = time.monotonic() + PEER_DEADLINE_S
    while not store.add(f"{_RUN_KEY}/set", 0):
        if time.monotonic() > deadline:
            agent.log.warning(
                "Rank 0 has no probe, so this node's records have a run of their own."
            )
            return
        time.sleep(0.02)
    identity.run = store.get(_RUN_KEY).decode()


def _earlier_engines(agent: Agent) -> int:
    place = {"tp_rank", "pp_rank", "dp_rank"}
    own = agent.identity.process.model_dump(include=place)
    states = (peer.state() for peer in agent.peers.members() if peer is not agent.peers.own)
    return sum(state.process.model_dump(include=place) == own for state in states if state)


def check_all_reduce(worker: Any, device: Any, agent: Agent, recorder: Recorder) -> None:
    """Call it before the weights load, so that its memory is not charged to the KV cache."""
    process, phase = agent.identity.process, "all_reduce_check"
    dp_rank, pp_rank = process.dp_rank or 0, process.pp_rank or 0
    try:
        with startup_phase(agent, phase, lambda _: None):
            check = measure_all_reduce(
                worker,
                device,
                run=agent.identity.run,
                dp_rank=dp_rank,
                pp_rank=pp_rank,
                watched=partial(recorder.run_watched, phase),
            )
    except CheckSkipped as skipped:
        alone = worker.parallel_config.tensor_parallel_size == 1
        (agent.log.info if alone else agent.log.warning)(str(skipped))
        return
    except GroupOutOfStep as fatal:
        if isinstance(fatal.__cause__, Exception):
            agent.failures.error(fatal.__cause__)
        raise
    _count(agent, check)
    if process.tp_rank == 0:
        say = agent.log.warning if check.status in ("MINOR", "MAJOR") else agent.log.info
        say(describe(check))
    # Each node's folder needs a copy, for its own bundles.
    if process.tp_rank == 0 or worker.local_rank == 0:
        data = check.model_dump_json(indent=2).encode()
        agent.folder.put(
            agent.features.files,
            lambda folder: write_whole(layout.check_file(folder, dp_rank, pp_rank), data),
        )


def _count(agent: Agent, check: Check) -> None:
    counters = agent.counters
    counters.set("all_reduce_status", (check.status,), 1)
    counters.set("all_reduce_bus_bytes_per_second", (), check.sizes[-1].busbw_gb_per_sec * 1e9)
    if check.latency_us is not None:
        counters.set("all_reduce_latency_seconds", (), check.latency_us / 1e6)
