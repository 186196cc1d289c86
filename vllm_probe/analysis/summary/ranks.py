"""Each rank's times, and the rank that the others wait for."""

from itertools import groupby
from statistics import median

import msgspec

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.gpus import Gpu
from vllm_probe.analysis.summary.late_rank import BASES, NO_PEERS, Lateness, late_rank
from vllm_probe.analysis.summary.placement import Placement, rank_names
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration, milliseconds, whole

_MAX_RANKS_SHOWN = 64
_SLOWER_RATIO = 1.25
_MIN_FORWARDS = 20
ADVICE = (
    "Compare that rank's GPU with its peers' in `nvidia-smi` (clock, temperature, other "
    "processes), and its worker's CPU cores. If the lag follows the GPU, replace it or use another "
    "node. No vLLM flag helps."
)
_HOST_ADVICE = (
    "Look at that rank's worker process: whether other work shares its CPU cores, whether it runs "
    "on another NUMA node than its device, and what `vllm-probe stalls` shows for it. No vLLM flag "
    "helps."
)
_ONLY_IN_ROLLUPS = "Each rank's lateness is measured from raw records, and those have been pruned."


class Rank(Placement):
    host: str | None
    pid: int | None
    count: int
    p50_ms: float | None
    gc_ms: float | None


class Ranks(msgspec.Struct):
    ranks: list[Rank]
    late_rank: int | None
    late_rank_basis: str | None
    lateness: Lateness


def section(database: Database, gpus: list[Gpu]) -> Section[Ranks]:
    # One row for each process of each run, so that pods and restarts stay apart.
    query = """
        SELECT run, dp_rank, pp_rank, tp_rank, min(host) AS host, min(pid) AS pid,
            count(*) AS count, median(forward_ms) AS p50_ms, sum(gc_ms) AS gc_ms
        FROM forwards WHERE kind = 'record' GROUP BY run, dp_rank, pp_rank, tp_rank
        ORDER BY run, dp_rank, pp_rank, tp_rank"""
    return describe(database.read(Rank, query), late_rank(database), gpus)


def describe(ranks: list[Rank], late: Lateness, gpus: list[Gpu]) -> Section[Ranks]:
    peers = len({(rank.group, rank.tp_rank) for rank in ranks}) > len({r.group for r in ranks})
    if peers and late.explanation == NO_PEERS:
        late = msgspec.structs.replace(late, explanation=_ONLY_IN_ROLLUPS)
    data = Ranks(ranks, late.tp_rank, late.basis, late)
    if len(ranks) < 2:
        return Section(data)
    text = _slower_than_peers(ranks) if late.tp_rank is None else _where(late, ranks, gpus)
    found = [finding(text, _HOST_ADVICE if late.on_host else ADVICE)] if text else []
    return Section(data, found, _table(ranks, late), [late.explanation] * peers)


def finding(text: str, advice: str = ADVICE) -> Finding:
    return Finding("late_rank", text, advice=advice, headline="One rank is slower than its peers.")


def _where(late: Lateness, ranks: list[Rank], gpus: list[Gpu]) -> str:
    text, place = late.explanation, (late.run, late.dp_rank, late.pp_rank, late.tp_rank)
    if len({rank.group for rank in ranks}) > 1:
        text += f" That is in run {late.run}, DP rank {late.dp_rank}, stage {late.pp_rank}."
    return text + "".join(f" Its GPU is {gpu.uuid}." for gpu in gpus if gpu.place == place)


def _slower_than_peers(ranks: list[Rank]) -> str | None:
    """Ranks of one group run the same batches, so their times compare where no wait was timed."""
    timed = [(rank.p50_ms, rank) for rank in ranks if rank.count >= _MIN_FORWARDS and rank.p50_ms]
    timed.sort(key=lambda pair: (pair[1].group, -pair[0]))
    for _, ((slowest_ms, slowest), *peers) in groupby(timed, lambda pair: pair[1].group):
        # A rank with other steps than its peers may have had other batches.
        peers_ms = [ms for ms, peer in peers if abs(peer.count / slowest.count - 1) < 0.1]
        if peers_ms and slowest_ms >= _SLOWER_RATIO * peers_ms[0]:
            return (
                f"Rank {rank_names([slowest, *ranks], 1)[0]} takes {duration(slowest_ms)} for a "
                f"forward, {slowest_ms / median(peers_ms) - 1:.0%} longer than its peers."
            )
    return None


def _table(ranks: list[Rank], late: Lateness) -> Table:
    late_ms = {(each.basis, each.place): each.late_ms for each in late.ranks}
    cut = f" (the first {_MAX_RANKS_SHOWN} of {len(ranks):,})" * (len(ranks) > _MAX_RANKS_SHOWN)
    return Table(
        f"Ranks{cut}",
        ("rank", "forwards", "p50 ms", "GC ms", "waited for, ms", "starts late, ms"),
        [
            (
                name,
                whole(rank.count),
                *map(milliseconds, (rank.p50_ms, rank.gc_ms)),
                *(milliseconds(late_ms.get((basis, rank.place))) for basis in BASES),
            )
            for name, rank in zip(rank_names(ranks, _MAX_RANKS_SHOWN), ranks, strict=False)
        ],
    )
