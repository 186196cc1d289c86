"""Which GPU is throttled, or runs at a lower clock than its peers."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import accumulate
from statistics import median

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats import layout
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.rollup import Gpus
from vllm_probe.rollups.samples import count_gpu_sample
from vllm_probe.wording import percent, rank_name, whole

_MIN_SAMPLES = 3
_THROTTLED_SHARE = 0.1
_SLOWER_CLOCK_RATIO = 0.9
_MAX_GPUS_NAMED = 3
_REPLACE = "Drain this node, and have the GPU reset or replaced. No vLLM flag helps."
COOLING_ADVICE = (
    "Check its cooling, power limit and clock settings with `nvidia-smi -q -d "
    "PERFORMANCE,POWER,TEMPERATURE`, or use another GPU. No vLLM flag helps."
)


def section(recording: Recording) -> Section:
    by_node: dict[tuple[str, str], Gpus] = defaultdict(Gpus)
    for sample in recording.series(layout.GPU, GpuSample):
        count_gpu_sample(by_node[sample.run, sample.host], sample)
    return describe(health(by_node))


def describe(rows: list[Row]) -> Section:
    return Section({"gpus": rows}, _findings(rows), _table(rows))


def health(by_node: dict[tuple[str, str], Gpus]) -> list[Row]:
    """One row for each GPU of each run. The keys are a run and a host."""
    rows: list[Row] = []
    for (run, host), gpus in by_node.items():
        for uuid, gpu in gpus.by_uuid.items():
            share = round(gpu.throttled / gpu.busy, 6) if gpu.busy else None
            rows.append(
                {"run": run, "host": host, "uuid": uuid, "name": gpu.name}
                | dict(zip(("dp_rank", "pp_rank", "tp_rank"), gpu.ranks, strict=True))
                | {
                    "samples": gpu.samples,
                    "clock_mhz": _median_mhz(gpu.clocks_mhz),
                    "throttled": gpu.throttled >= _MIN_SAMPLES and (share or 0) >= _THROTTLED_SHARE,
                    "throttled_share": share,
                    "throttle_reasons": [name for name, _ in Counter(gpu.reasons).most_common()],
                    "max_temperature_celsius": gpu.max_temperature_celsius,
                    "ecc_uncorrected": gpu.max_ecc_uncorrected,
                }
            )
    for row in rows:
        peers = [
            other["clock_mhz"]
            for other in rows
            if other["clock_mhz"]
            and other is not row
            and (other["run"], other["name"]) == (row["run"], row["name"])
        ]
        clock, peer_mhz = row["clock_mhz"], median(peers) if peers else None
        row["peer_clock_mhz"] = peer_mhz
        row["slower"] = bool(clock and peer_mhz and clock < _SLOWER_CLOCK_RATIO * peer_mhz)
    return sorted(rows, key=lambda r: (r["run"], r["dp_rank"], r["pp_rank"], r["tp_rank"]))


def _median_mhz(counts: dict[int, int]) -> float | None:
    """Two weeks have a million samples of each GPU, so they are not listed."""
    clocks = sorted(counts)
    up_to = list(accumulate(counts[mhz] for mhz in clocks))
    if not up_to or up_to[-1] < _MIN_SAMPLES:
        return None
    return sum(clocks[bisect_right(up_to, n // 2)] for n in (up_to[-1] - 1, up_to[-1])) / 2


def describe_throttling(gpu: Row) -> str:
    reasons = ", ".join(gpu["throttle_reasons"])
    return f"is throttled ({reasons}) for {gpu['throttled_share']:.0%} of its busy time"


def _findings(rows: list[Row]) -> list[Finding]:
    found = []
    for gpu in sorted(rows, key=lambda gpu: (not gpu["ecc_uncorrected"], not gpu["slower"])):
        faults = [describe_throttling(gpu)] if gpu["throttled"] else []
        if gpu["slower"]:
            faults.append(
                f"is slower than its peers ({gpu['clock_mhz']:.0f} MHz against "
                f"{gpu['peer_clock_mhz']:.0f})"
            )
        if gpu["ecc_uncorrected"]:
            faults.append(f"reports uncorrected ECC errors ({gpu['ecc_uncorrected']})")
        if faults:
            name = f"{gpu['uuid']} (rank {gpu['tp_rank']} on {gpu['host']})"
            change = _REPLACE if gpu["ecc_uncorrected"] else COOLING_ADVICE
            found.append(Finding("gpu", f"{name} {' and '.join(faults)}.", advice=change))
    if len(found) > _MAX_GPUS_NAMED:
        more = len(found) - _MAX_GPUS_NAMED
        found[_MAX_GPUS_NAMED:] = [Finding("gpu", f"Other GPUs with such faults: {more}.")]
    return found


def _table(rows: list[Row]) -> Table:
    return Table(
        "GPUs, while busy",
        ("rank", "UUID", "MHz", "peers' MHz", "throttled", "reasons", "max °C"),
        [
            (
                rank_name(row, rows),
                row["uuid"],
                whole(row["clock_mhz"]),
                whole(row["peer_clock_mhz"]),
                percent(row["throttled_share"]),
                ", ".join(row["throttle_reasons"]),
                row["max_temperature_celsius"],
            )
            for row in rows
        ],
    )
