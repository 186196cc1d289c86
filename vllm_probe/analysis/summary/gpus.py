"""Which GPU is throttled, faulty, or at a lower clock than its peers.

Every report judges a GPU here, and deploy/alerts.yaml has the same two limits.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

import msgspec

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.placement import Placement, rank_names
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats import layout
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.rollup import Gpus, GpuTotals
from vllm_probe.rollups.samples import count_gpu_sample
from vllm_probe.wording import percent, whole

THROTTLED_SHARE = 0.1
# At the power cap, healthy cards of one model are up to some 6% below their median clock.
SLOWER_CLOCK_RATIO = 0.9
_MIN_SAMPLES = 3
_MAX_GPUS_NAMED = 3
_HEADLINE = "A GPU is throttled, slow or faulty."
_REPLACE = "Drain this node, and have the GPU reset or replaced. No vLLM flag helps."
COOLING_ADVICE = (
    "Check its cooling, power limit and clock settings with `nvidia-smi -q -d "
    "PERFORMANCE,POWER,TEMPERATURE`, or use another GPU. No vLLM flag helps."
)


class Gpu(Placement):
    """One GPU in one run. Its clock and throttling are those while it was busy."""

    host: str
    uuid: str
    name: str
    samples: int
    clock_mhz: float | None
    # A busy card is often at its power cap. That is in the share, but does not make it `throttled`.
    throttled: bool
    throttled_share: float | None
    throttle_reasons: list[str]
    max_temperature_celsius: int | None
    ecc_uncorrected: int | None
    peer_clock_mhz: float | None = None
    slower: bool = False


class GpuHealth(msgspec.Struct):
    gpus: list[Gpu]


def section(recording: Recording) -> Section[GpuHealth]:
    by_node: dict[tuple[str, str], Gpus] = defaultdict(Gpus)
    for sample in recording.series(layout.GPU, GpuSample):
        count_gpu_sample(by_node[sample.run, sample.host], sample)
    if not by_node and any("AMD" in (launch.gpu_name or "") for launch in recording.launches):
        text = "On ROCm the probe reads no clocks, throttling or ECC errors. See `amd-smi metric`."
        return Section(GpuHealth([]), lines=[text])
    return describe(health(by_node))


def describe(gpus: list[Gpu]) -> Section[GpuHealth]:
    rows = [
        (
            rank,
            gpu.uuid,
            whole(gpu.clock_mhz),
            whole(gpu.peer_clock_mhz),
            percent(gpu.throttled_share),
            ", ".join(gpu.throttle_reasons),
            gpu.max_temperature_celsius,
        )
        for rank, gpu in zip(rank_names(gpus), gpus, strict=True)
    ]
    headers = ("rank", "UUID", "MHz", "peers' MHz", "throttled", "reasons", "max °C")
    return Section(GpuHealth(gpus), _findings(gpus), Table("GPUs, while busy", headers, rows))


def health(by_node: dict[tuple[str, str], Gpus]) -> list[Gpu]:
    """The keys are a run and a host."""
    gpus = [
        _gpu(run, host, uuid, totals)
        for (run, host), node in by_node.items()
        for uuid, totals in node.by_uuid.items()
    ]
    for gpu in gpus:
        _compare_clock(gpu, (each for each in gpus if each is not gpu and each.run == gpu.run))
    return sorted(gpus, key=lambda gpu: gpu.place)


def worse_than(gpus: Sequence[Gpu], usual: Sequence[Gpu]) -> str | None:
    """Says which of `gpus` is slower than the `usual` ones, or is throttled as they are not."""
    usually_throttled = 2 * sum(gpu.throttled for gpu in usual) > len(usual)
    for gpu in sorted(gpus, key=lambda gpu: gpu.clock_mhz or 0):
        gpu = msgspec.structs.replace(gpu, ecc_uncorrected=None)
        _compare_clock(gpu, usual)
        if gpu.slower or (gpu.throttled and not usually_throttled):
            return _describe_faults(gpu)
    return None


def _gpu(run: str, host: str, uuid: str, totals: GpuTotals) -> Gpu:
    faulty = max((n for reason, n in totals.reasons.items() if reason != "power_cap"), default=0)
    return Gpu(
        run,
        *totals.ranks,
        host,
        uuid,
        totals.name,
        totals.samples,
        _median_mhz(totals.clocks_mhz),
        throttled=faulty >= max(_MIN_SAMPLES, THROTTLED_SHARE * totals.busy),
        throttled_share=round(totals.throttled / totals.busy, 6) if totals.busy else None,
        throttle_reasons=[reason for reason, _ in Counter(totals.reasons).most_common()],
        max_temperature_celsius=totals.max_temperature_celsius,
        ecc_uncorrected=totals.max_ecc_uncorrected,
    )


def _median_mhz(counts: dict[int, int]) -> float | None:
    """Two weeks have a million samples of each GPU, so they are not listed."""
    clocks = sorted(counts)
    up_to = list(accumulate(counts[mhz] for mhz in clocks))
    if not up_to or up_to[-1] < _MIN_SAMPLES:
        return None
    return sum(clocks[bisect_right(up_to, n // 2)] for n in (up_to[-1] - 1, up_to[-1])) / 2


def _compare_clock(gpu: Gpu, others: Iterable[Gpu]) -> None:
    clocks = [other.clock_mhz for other in others if other.clock_mhz and other.name == gpu.name]
    gpu.peer_clock_mhz = usual = median(clocks) if clocks else None
    gpu.slower = bool(gpu.clock_mhz and usual and gpu.clock_mhz < SLOWER_CLOCK_RATIO * usual)


def _describe_faults(gpu: Gpu) -> str:
    faults = []
    if gpu.throttled or (gpu.slower and (gpu.throttled_share or 0) >= THROTTLED_SHARE):
        reasons = ", ".join(gpu.throttle_reasons)
        faults.append(f"is throttled ({reasons}) for {gpu.throttled_share:.0%} of its busy time")
    if gpu.slower:
        faults.append(
            f"is slower than its peers ({gpu.clock_mhz:.0f} MHz against {gpu.peer_clock_mhz:.0f})"
        )
    if gpu.ecc_uncorrected:
        faults.append(f"reports uncorrected ECC errors ({gpu.ecc_uncorrected})")
    return f"{gpu.uuid} (rank {gpu.tp_rank} on {gpu.host}) {' and '.join(faults)}."


def _findings(gpus: list[Gpu]) -> list[Finding]:
    faulty = [gpu for gpu in gpus if gpu.throttled or gpu.slower or gpu.ecc_uncorrected]
    faulty.sort(key=lambda gpu: (not gpu.ecc_uncorrected, not gpu.slower))
    found = []
    for gpu in faulty[:_MAX_GPUS_NAMED]:
        advice = _REPLACE if gpu.ecc_uncorrected else COOLING_ADVICE
        found.append(Finding("gpu", _describe_faults(gpu), advice=advice, headline=_HEADLINE))
    if more := faulty[_MAX_GPUS_NAMED:]:
        found.append(Finding("gpu", f"Other GPUs with such faults: {len(more)}."))
    return found
