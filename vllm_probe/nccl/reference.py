"""What healthy hardware reaches. docs/ranks.md gives the sources."""

import math
import re
from bisect import bisect_left
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# From here on the link sets an all-reduce's time; below, launch and hop latency do.
LARGE_BYTES = 16 * MIB
FULL_NODE = 8


class _Curve(NamedTuple):
    """Bus bandwidth in GB/s of eight healthy GPUs on NVLink, at each of _CURVE_BYTES."""

    ceiling: float
    busbw: tuple[float, ...]
    # The top without reduction in the switch (NVLS), which smaller groups do not gain from.
    ring_top: float
    # No more than this is expected, so that eight GPUs in a ring are still OK at their top.
    cap: float


_CURVE_BYTES = (32 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, GIB, 16 * GIB)
_A100 = _Curve(300, (1.3, 7.5, 18.0, 72.3, 106, 172, 194, 229, 235), ring_top=235, cap=235)
_H200 = _Curve(450, (1.4, 11.7, 39.9, 107, 220, 347, 436, 464, 482), ring_top=364.5, cap=450)
_B200 = _Curve(900, (1.2, 9.5, 36.1, 76.5, 255, 401, 646, 723, 846), ring_top=675, cap=840)
# Other cards get the A100's curve, which has no NVLS in it, scaled to their ceiling.
_CURVES = {"h100": _H200, "h200": _H200, "b200": _B200}
# The lowest share of the line rate that NCCL's maintainers have called good: 28 GB/s of 64.
_PCIE_SHARE = 28 / 64

# One way, in GB/s.
_NVLINK = {"v100": 150, "a100": 300, "a800": 200, "h800": 200, "b200": 900}
_NVLINK |= dict.fromkeys(("h100", "h200", "h20"), 450)
_PCIE = {"v100": 16}
_PCIE |= dict.fromkeys(("a100", "a800", "3090", "4090", "l40s", "l4", "a10", "biv100"), 32)
_PCIE |= dict.fromkeys(("h100", "h200", "h20", "h800", "b200", "5090"), 64)


# The least and the most that a link can be, where a card's name leaves that open or is not listed.
# A plug-in A100 or H100 has one to three bridges of 100 GB/s, and the slowest bridge has 50.
_BRIDGED = 100, 450
_ANY_LINK = {"nvlink": (50, 900), "pcie": (16, 64)}
_OTHER_CARDS: dict[str, list[tuple[str, float]]] = {
    "nvlink": [(r"a(40|5000|5500|6000)|3090", 56), (r"gh200", 450), (r"g?b300|gb200", 900)],
    "pcie": [
        (r"t4|p4|p40|p100|[12]0[678]0|titan|quadro", 16),
        (r"a(16|30|40|10g|[456][05]00)|l20|l40|ada|[34]0[789]0d?|mi2[15]0x?|7900", 32),
        (r"50[789]0d?|blackwell|g?b300|mi3\d\dx", 64),
    ],
}


def possible_ceilings(gpu: str, link: str, world_size: int) -> tuple[float, float]:
    """The least and the most that the link can carry, for a card of which only a name is known."""
    words, ceiling = _words(gpu), expected_bandwidth(gpu, link)
    plugs_in_too = link == "nvlink" and model_of(gpu) in ("a100", "a800", "h100", "h800", "h200")
    # A bridge joins two cards, so more than that are on a board.
    if plugs_in_too and world_size == 2 and not re.search(r"sxm|hbm3|nvidia h200$", gpu.lower()):
        return _BRIDGED[0], ceiling or _BRIDGED[1]
    if ceiling:
        return ceiling, ceiling
    for names, ceiling in _OTHER_CARDS[link] if "laptop" not in words else ():
        if any(re.fullmatch(names, word) for word in words) and (
            ceiling > 56 or link == "pcie" or world_size == 2
        ):
            return ceiling, ceiling
    # With bridged pairs, a larger group's traffic crosses PCIe.
    return _ANY_LINK["pcie" if world_size > 2 else link][0], _ANY_LINK[link][1]


def expected_bandwidth(gpu: str, link: str) -> float | None:
    """The one-way ceiling in GB/s of a GPU's `nvlink` or `pcie` link, or None if unknown."""
    link = link.strip().lower()
    # A plug-in card's NVLink is a bridge to its neighbour, not the SXM part's fabric.
    if link == "nvlink" and {"pcie", "nvl"} & set(_words(gpu)):
        return None
    ceiling = {"nvlink": _NVLINK, "pcie": _PCIE}.get(link, {}).get(model_of(gpu) or "")
    return None if ceiling is None else float(ceiling)


def nccl_bandwidth_check(
    *, gpu: str, link: str, measured_gb_per_sec: float, message_bytes: int | None = None
) -> dict[str, Any]:
    """Grades a bus bandwidth against the ceiling or, given a size, a healthy node at that size."""
    if not (_is(measured_gb_per_sec, Real) and 0 <= measured_gb_per_sec < math.inf):
        raise ValueError(
            f"measured_gb_per_sec must be a finite number >= 0, not {measured_gb_per_sec!r}"
        )
    if message_bytes is not None and not (_is(message_bytes, Integral) and message_bytes > 0):
        raise ValueError(f"message_bytes must be a whole number > 0, not {message_bytes!r}")
    expected = expected_bandwidth(gpu, link)
    if expected is not None and message_bytes is not None:
        expected = healthy_busbw(gpu, link.strip().lower(), expected, message_bytes, FULL_NODE)
    ratio = None if expected is None else float(measured_gb_per_sec) / expected
    return {
        "expected_gb_per_sec": expected,
        "measured_gb_per_sec": float(measured_gb_per_sec),
        "ratio": ratio,
        "status": status_of(ratio),
    }


def status_of(ratio: float | None) -> Literal["OK", "MINOR", "MAJOR", "UNKNOWN"]:
    if ratio is None:
        return "UNKNOWN"
    return "OK" if ratio >= 0.8 else "MINOR" if ratio >= 0.5 else "MAJOR"


def bus_factor(world_size: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it for an all-reduce."""
    return 2 * (world_size - 1) / world_size


def healthy_busbw(
    gpu: str, link: str, ceiling: float, message_bytes: int, world_size: int
) -> float | None:
    if link == "pcie":
        # There is no published curve by size, only the plateau.
        return ceiling * _PCIE_SHARE if message_bytes >= LARGE_BYTES else None
    curve = _CURVES.get(model_of(gpu) or "", _A100)
    busbw = _interpolate(curve.busbw, message_bytes)
    if world_size >= FULL_NODE:
        busbw = min(busbw, curve.cap)
    elif message_bytes >= LARGE_BYTES:
        busbw *= curve.ring_top / curve.busbw[-1]
    else:
        # No slower than eight GPUs, which is a lower bus bandwidth by definition.
        busbw *= min(bus_factor(world_size) / bus_factor(FULL_NODE), curve.ring_top / curve.cap)
    scale = ceiling / curve.ceiling
    # A faster link does not shorten a small message's latency.
    return busbw * (scale if message_bytes >= LARGE_BYTES else min(scale, 1))


def model_of(gpu: str) -> str | None:
    """Shorten `NVIDIA H100 80GB HBM3` to `h100`. Whole words only: an A10G is not an A10."""
    words = _words(gpu)
    return None if "laptop" in words else next((word for word in words if word in _PCIE), None)


def _words(gpu: str) -> list[str]:
    # Iluvatar's BI-V100 is not a V100.
    name = re.sub(r"\bbi[ _-]v", "biv", gpu.lower()).replace("rtx", " ")
    return re.findall(r"[a-z0-9]+", name)


def _interpolate(busbw: tuple[float, ...], message_bytes: int) -> float:
    if message_bytes <= _CURVE_BYTES[0]:  # Smaller messages take no less time.
        return busbw[0] * message_bytes / _CURVE_BYTES[0]
    if message_bytes >= _CURVE_BYTES[-1]:
        return float(busbw[-1])
    above = bisect_left(_CURVE_BYTES, message_bytes)
    low, high = _CURVE_BYTES[above - 1 : above + 1]
    share = math.log(message_bytes / low) / math.log(high / low)
    return math.pow(busbw[above - 1], 1 - share) * math.pow(busbw[above], share)


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
