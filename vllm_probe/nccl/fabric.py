"""Works out what joins a group's GPUs, and the most that this link can carry."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_probe.gpu.topology import GpuLinks
from vllm_probe.nccl.reference import FULL_NODE, expected_bandwidth, model_of, possible_ceilings

Link = Literal["nvlink", "pcie"]
SEVERAL_HOSTS = "The ranks are on several hosts, and there is no reference for the network."
ONE_RANK = "One rank sends nothing over any link."


@dataclass
class Fabric:
    """The kind of GPU and link that a measurement is compared with."""

    gpu: str | None = None
    link: Link | None = None
    # One way, in GB/s. None where there is no sound reference, and then `unknown` says why.
    ceiling: float | None = None
    unknown: str = ""
    # Faults that NVML shows directly.
    faults: list[str] = field(default_factory=list)
    # Where the card's variant is not known: the ceiling of the slowest that it may be.
    least_ceiling: float | None = None


def look_up_fabric(gpu: str, link: Link, world_size: int) -> Fabric:
    """Look up a GPU and a link in the table of ceilings."""
    ceiling = expected_bandwidth(gpu, link)
    if ceiling is None:
        return Fabric(gpu, link, unknown=f"There is no reference for {gpu} on {link}.")
    if link == "nvlink" and model_of(gpu) == "v100" and world_size < FULL_NODE:
        return Fabric(gpu, link, unknown="Part of a V100 mesh has only some of its NVLinks.")
    return Fabric(gpu, link, ceiling)


def named_fabric(gpu: str, link: Link, world_size: int) -> Fabric:
    """For saved output, which gives no more than the GPU's name."""
    least, most = possible_ceilings(gpu, link, world_size)
    if least < most:
        return Fabric(gpu, link, most, least_ceiling=least)
    if expected_bandwidth(gpu, link):
        return look_up_fabric(gpu, link, world_size)
    return Fabric(gpu, link, most)


def detect_fabric(ranks: list[GpuLinks]) -> Fabric:
    """Work out the fabric from each rank's links."""
    if not ranks:
        return Fabric(unknown="The ranks could not exchange what they run on.")
    gpu = ranks[0].gpu
    if len(ranks) == 1:
        return Fabric(gpu, unknown=ONE_RANK)
    if ranks[0].device == "cpu":
        return Fabric(unknown="There is no reference for an all-reduce between CPUs.")
    if len({links.host for links in ranks}) > 1:
        return Fabric(gpu, unknown=SEVERAL_HOSTS)
    if gpu is None or any(links.gpu is None for links in ranks):
        return Fabric(unknown="NVML did not name the GPUs; only NVIDIA's have a reference.")
    if any(links.gpu != gpu for links in ranks):
        return Fabric(unknown="The ranks have different kinds of GPU.")
    if any((links.uuid or "").startswith("MIG-") for links in ranks):
        return Fabric(gpu, unknown="There is no reference for MIG instances.")
    buses = {links.bus for links in ranks}
    usable = [
        links.switch_links + sum(n for bus, n in links.peer_links.items() if bus in buses)
        for links in ranks
    ]
    if any(usable):
        return _nvlink(gpu, ranks, usable)
    # An SXM part's links are wired on the board; a plug-in card's are down for want of a bridge.
    if expected_bandwidth(gpu, "nvlink") and all(
        s.nvlinks_down and not s.peer_links for s in ranks
    ):
        fabric = look_up_fabric(gpu, "nvlink", len(ranks))
        fabric.faults = ["NVML says that every NVLink is down."]
        return fabric
    return _pcie(gpu, ranks)


def _nvlink(gpu: str, ranks: list[GpuLinks], usable: list[int]) -> Fabric:
    active = [links.switch_links + sum(links.peer_links.values()) for links in ranks]
    if usable != active:
        return Fabric(
            gpu,
            "nvlink",
            unknown="Some NVLinks lead to GPUs outside the group; that layout has no reference.",
        )
    # The table's ceiling, not the active links': a link that is down must lower the grade.
    fabric = look_up_fabric(gpu, "nvlink", len(ranks))
    fabric.faults = [
        f"Rank {rank} ({links.uuid}) has {count} active NVLinks where another has {max(active)}."
        for rank, (links, count) in enumerate(zip(ranks, active, strict=True))
        if count < max(active)
    ]
    return fabric


def _pcie(gpu: str, ranks: list[GpuLinks]) -> Fabric:
    fabric = look_up_fabric(gpu, "pcie", len(ranks))
    # 16 lanes carry 16 GB/s in generation 3, and twice as much in each later one.
    rates = [
        r.pcie_max_width * 2.0 ** (r.pcie_generation - 3)
        for r in ranks
        if r.pcie_generation and r.pcie_max_width
    ]
    if len(rates) == len(ranks):
        fabric = Fabric(gpu, "pcie", min(rates))
    fabric.faults = [
        f"Rank {rank} ({r.uuid}) runs on {r.pcie_width} of {r.pcie_max_width} PCIe lanes."
        for rank, r in enumerate(ranks)
        if r.pcie_width and r.pcie_max_width and r.pcie_width < r.pcie_max_width
    ]
    if expected_bandwidth(gpu, "nvlink"):
        fabric.faults.append(f"{gpu} has NVLink, but none joins these ranks.")
    return fabric
