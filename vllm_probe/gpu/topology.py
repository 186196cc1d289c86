"""How a rank's GPU is connected to the others, according to NVML."""

import socket
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from vllm_probe.gpu.nvml import GpuLostError, GpuReader, device_uuid, query

_MAX_NVLINKS = 36
_REMOTE_SWITCH = 2


@dataclass
class GpuLinks:
    """One rank's host, GPU and links. It is sent to every other rank, so it is kept small."""

    host: str
    # Torch's device type.
    device: str
    gpu: str | None = None
    uuid: str | None = None
    bus: str | None = None
    # Active NVLinks: how many end at a switch, and how many at each other GPU, by its bus.
    switch_links: int = 0
    peer_links: dict[str, int] = field(default_factory=dict)
    nvlinks_down: int = 0
    # The most that the card and its slot allow; an idle link slows down to save power.
    pcie_generation: int | None = None
    pcie_max_width: int | None = None
    pcie_width: int | None = None


def read_links(device: Any) -> GpuLinks:
    """Describe a torch device. If NVML cannot, the result names no GPU and has no links."""
    links = GpuLinks(socket.gethostname()[:64], device.type, uuid=device_uuid(device))
    if links.uuid:
        with suppress(pynvml.NVMLError, GpuLostError):
            return _with_links(links, GpuReader(links.uuid))
    return links


def _with_links(known: GpuLinks, reader: GpuReader) -> GpuLinks:
    handle = reader.handle
    links = replace(
        known,
        peer_links={},
        gpu=reader.name[:64],
        bus=_bus(query("nvmlDeviceGetPciInfo", handle)),
        pcie_generation=query("nvmlDeviceGetMaxPcieLinkGeneration", handle),
        pcie_max_width=query("nvmlDeviceGetMaxPcieLinkWidth", handle),
        pcie_width=query("nvmlDeviceGetCurrPcieLinkWidth", handle),
    )
    for link in range(_MAX_NVLINKS):
        active = query("nvmlDeviceGetNvLinkState", handle, link)
        if not active:
            links.nvlinks_down += active is not None
            continue
        remote = _bus(query("nvmlDeviceGetNvLinkRemotePciInfo", handle, link))
        kind = query("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        # A virtual machine is not shown the switch's address.
        if kind == _REMOTE_SWITCH or remote is None:
            links.switch_links += 1
        else:
            links.peer_links[remote] = links.peer_links.get(remote, 0) + 1
    return links


def _bus(pci: Any) -> str | None:
    if pci is None or (pci.bus, pci.device) == (0xFF, 0xFF):
        return None
    return f"{pci.domain:x}:{pci.bus:x}:{pci.device:x}"
