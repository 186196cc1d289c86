"""Grades an all-reduce's timings against healthy hardware, and lists the likely causes."""

from dataclasses import replace
from typing import Any

from vllm_probe.formats.check import Check, Rank, Size, Status
from vllm_probe.gpu.topology import GpuLinks
from vllm_probe.nccl.fabric import Fabric, detect_fabric
from vllm_probe.nccl.reference import (
    LARGE_BYTES,
    MIB,
    bus_factor,
    healthy_busbw,
    model_of,
    status_of,
)
from vllm_probe.nccl.text import ratio_text, size_text
from vllm_probe.nccl.timing import Timing

_BUSY = "Another job is using these GPUs, or one is throttled: see `nvidia-smi -q -d PERFORMANCE`."
_SETTINGS = "NCCL_P2P_DISABLE, NCCL_P2P_LEVEL, NCCL_ALGO or NCCL_PROTO rules out the fast path."
_SLOW = {
    "nvlink": [
        "NVLinks are down, or the traffic goes over PCIe: see `nvidia-smi nvlink --status` and "
        "`nvidia-smi topo -m`, and that nvidia-fabricmanager is running.",
        _SETTINGS,
        _BUSY,
    ],
    "pcie": [
        "A slot runs with fewer lanes or at an older generation: see LnkSta in `lspci -vv`.",
        "The traffic crosses CPU sockets, or ACS or the IOMMU sends it through the CPU: see "
        "`nvidia-smi topo -m`.",
        _SETTINGS,
        _BUSY,
    ],
}
_WRONG_SUMS = [
    "Peer-to-peer copies are corrupted, often by ACS or the IOMMU: try NCCL_P2P_DISABLE=1, and "
    "in vLLM --disable-custom-all-reduce.",
    "A GPU or link is faulty: look for Xid in `dmesg`, and at `nvidia-smi -q -d ECC`.",
]
_UNFINISHED = [
    "ACS or the IOMMU blocks peer-to-peer copies: if it passes with NCCL_P2P_DISABLE=1, look for "
    "`ACSCtl: SrcValid+` in `lspci -vvv`.",
    "/dev/shm is too small, or on NVSwitch nvidia-fabricmanager is not running.",
    "Across nodes: one never started, a firewall is in the way, or NCCL_SOCKET_IFNAME names the "
    "wrong interface. NCCL_DEBUG=INFO shows how far it got.",
    "The machine is slow to start torch: give a longer --deadline.",
]
_NO_GPU = [
    "A GPU is missing, busy or full, or the driver is too old for the test: see `nvidia-smi`.",
    *_WRONG_SUMS[1:],
]


def unfinished(reason: str, world_size: int) -> Check:
    """The result of a measurement that failed or hung."""
    return _failed(reason, _UNFINISHED, source="command", world_size=world_size)


def failed_test(error: str, **facts: Any) -> Check:
    """The result of an nccl-tests run that ended in this error."""
    causes = _NO_GPU if "CUDA failure" in error else _UNFINISHED[:-1]
    return _failed(f"The test failed: {error}", causes, source="nccl-tests", **facts)


def _failed(reason: str, causes: list[str], **facts: Any) -> Check:
    return Check(status="MAJOR", reason=reason, likely_causes=causes, sizes=[], **facts)


def grade_measured(ranks: list[GpuLinks], timings: list[Timing], **facts: Any) -> Check:
    named = [Rank(host=links.host, gpu=links.gpu, gpu_uuid=links.uuid) for links in ranks]
    return grade(detect_fabric(ranks), timings, ranks=named, **facts)


def grade(fabric: Fabric, timings: list[Timing], *, world_size: int, **facts: Any) -> Check:
    """Grade each size and the whole. `facts` are further fields of the check."""
    if fabric.least_ceiling:
        return _grade_either(fabric, timings, world_size=world_size, **facts)
    sizes = [_size(fabric, timing, world_size) for timing in sorted(timings, key=lambda t: t[:2])]
    status, reason = _verdict(fabric, sizes)
    causes = list(fabric.faults)
    if any(size.sums_correct is False for size in sizes):
        causes += _WRONG_SUMS
    elif status in ("MINOR", "MAJOR") and fabric.link:
        causes += _SLOW[fabric.link]
    return Check(
        status=status,
        reason=reason,
        likely_causes=causes,
        world_size=world_size,
        gpu=fabric.gpu,
        link=fabric.link,
        latency_us=sizes[0].latency_us if sizes[0].bytes <= MIB else None,
        sizes=sizes,
        **facts,
    )


def _grade_either(fabric: Fabric, timings: list[Timing], **facts: Any) -> Check:
    """A grade stands only if it holds for the fastest and the slowest link that this may be."""
    fastest = replace(fabric, least_ceiling=None)
    strict = grade(fastest, timings, **facts)
    lenient = grade(replace(fastest, ceiling=fabric.least_ceiling), timings, **facts)
    if strict.status in ("OK", "UNKNOWN"):
        return strict
    if lenient.status == "MAJOR":
        return lenient
    hint = "A bridged PCIe pair is slower than SXM cards: add SXM to --gpu if they are those. "
    hint = hint if fabric.link == "nvlink" and model_of(fabric.gpu or "") else ""
    unknown = (
        f"Cannot tell: the link of {fabric.gpu} may carry from {fabric.least_ceiling:g} to "
        f"{fabric.ceiling:g} GB/s, which makes this {lenient.status} or {strict.status}. "
        f"{hint}`vllm-probe nccl-check` on the node itself asks NVML."
    )
    return grade(Fabric(fabric.gpu, fabric.link, unknown=unknown), timings, **facts)


def _size(fabric: Fabric, timing: Timing, world_size: int) -> Size:
    algbw = timing.size_bytes / timing.seconds / 1e9
    busbw = timing.busbw_gb_per_sec or algbw * bus_factor(world_size)
    expected = None
    if fabric.gpu and fabric.link and fabric.ceiling:
        expected = healthy_busbw(
            fabric.gpu, fabric.link, fabric.ceiling, timing.size_bytes, world_size
        )
    ratio = busbw / expected if expected else None
    return Size(
        bytes=timing.size_bytes,
        latency_us=timing.seconds * 1e6,
        busbw_gb_per_sec=busbw,
        expected_gb_per_sec=expected,
        ratio=ratio,
        status="MAJOR" if timing.sums_correct is False else status_of(ratio),
        sums_correct=timing.sums_correct,
    )


def _verdict(fabric: Fabric, sizes: list[Size]) -> tuple[Status, str]:
    """The largest size decides, since it shows the link. Others can lower OK to MINOR."""
    for size in sizes:
        if size.sums_correct is False:
            return "MAJOR", f"The sums were wrong at {size_text(size.bytes)}."
    if fabric.ceiling is None:
        return "UNKNOWN", fabric.unknown
    largest = sizes[-1]
    if largest.ratio is None:
        return "UNKNOWN", f"PCIe has a reference only from {size_text(LARGE_BYTES)}."
    if largest.status == "OK":
        small = [size for size in sizes if size.bytes < LARGE_BYTES]
        poor = [size for size in sizes if size.status == "MAJOR"]
        # One slow small message is noise: it takes microseconds, and the host launches it.
        if poor and (poor[-1].bytes >= LARGE_BYTES or 2 * len(poor) > len(small)):
            return "MINOR", f"The largest size is healthy. {_share(poor[-1])}"
    return largest.status, _share(largest)


def _share(size: Size) -> str:
    return (
        f"At {size_text(size.bytes)} it reaches {ratio_text(size.ratio or 0)} of the "
        f"{size.expected_gb_per_sec:.4g} GB/s expected of healthy hardware."
    )
