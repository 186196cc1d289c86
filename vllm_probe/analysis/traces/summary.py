"""What `summary`, `report` and `capture` say about folded traces."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import mean
from typing import Any

import msgspec

from vllm_probe.analysis.summary import near_limit
from vllm_probe.analysis.summary.limits import HOST_BOUND_IDLE_SHARE, graph_size_flag
from vllm_probe.analysis.summary.region_names import region_words
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.analysis.traces.fold import Fold
from vllm_probe.analysis.traces.position import UNCLASSIFIED
from vllm_probe.analysis.traces.steps import Step
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.names import ATTENTION, ATTENTION_KERNEL
from vllm_probe.wording import counted, duration, milliseconds, percent, whole

_KERNELS_IN_JSON = 20
_KERNELS_SHOWN = 3
# A region or a kernel with less of its phase's time has no line among the top kernels.
_SHOWN_SHARE = 0.01
_UNCLASSIFIED_SHARE = 0.05
# A mean says little about steps of which one takes this many times as long as another.
_UNLIKE_STEPS = 2
# So that a table fits 100 columns.
_NAME_CHARACTERS = 48
_NAME_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|^std::enable_if.*?::type ")


class PhaseTimes(msgspec.Struct):
    """The times are means for a step, except the longest."""

    count: int
    graph_steps: int
    mean_tokens: float | None
    mean_ms: float
    kernel_ms: float
    overlap_ms: float
    idle_ms: float
    longest_idle_ms: float
    idle_share: float | None


class Time(msgspec.Struct):
    """Means for a step, and the share of the phase's kernel time."""

    self_ms: float
    share: float | None
    calls: float

    @property
    def cells(self) -> tuple[str | None, ...]:
        return milliseconds(self.self_ms), percent(self.share), whole(self.calls)


class KernelTime(Time):
    name: str


class RegionTime(Time):
    phase: str
    region: str
    kernels: list[KernelTime]


@dataclass(frozen=True)
class TraceSummary:
    scope: Section[Any]
    phases: Section[Any]
    regions: Section[Any]
    kernels: Section[Any]
    ranks: Section[Any]
    near_limit: Section[Any]

    @property
    def findings(self) -> list[Finding]:
        found = (finding for section in vars(self).values() for finding in section.findings)
        return sorted(found, key=lambda finding: (finding.kind != "regions", not finding.problem))

    @property
    def verdict(self) -> str:
        return self.findings[0].text

    def as_json(self) -> dict[str, Any]:
        data = {"verdict": self.verdict, "findings": msgspec.to_builtins(self.findings)}
        return data | {k: v for each in vars(self).values() for k, v in each.as_json().items()}


def summarize_fold(fold: Fold, name_characters: int = _NAME_CHARACTERS) -> TraceSummary:
    rows = _region_times(fold)
    return TraceSummary(
        _scope(fold),
        _phases(fold),
        _regions(fold, rows),
        _kernels(fold, rows, name_characters),
        _ranks(fold),
        _near_limit(fold),
    )


def short_name(kernel: str, characters: int = _NAME_CHARACTERS) -> str:
    name = _NAME_NOISE.sub("", kernel[:1000])
    return name if len(name) <= characters else name[: characters - 3] + "..."


def _scope(fold: Fold) -> Section[Any]:
    kernel_ms = sum(step.kernel_ms for step in fold.steps)
    device = (fold.gpu_name or "a GPU") if fold.on_gpu else "the CPU"
    lines = [
        f"Read {counted(len(fold.steps), 'step')} in {counted(len(fold.traces), 'trace')}, with "
        f"{duration(kernel_ms)} of {'kernels' if fold.on_gpu else 'operators'} on {device}."
    ]
    if len(fold.traces) > 1:
        lines.append("Each figure is a mean over the traces' steps. --rank picks one rank.")
    if any(step.phase == "prefill" and not step.annotated for step in fold.steps):
        lines.append("Where vLLM did not annotate them, the prefill steps include the mixed ones.")
    if unknown_ms := [step.kernel_ms for step in fold.phases.get("unknown", ())]:
        line = "A step's phase is unknown where neither vLLM's annotations nor its kernels show it."
        if max(unknown_ms) > _UNLIKE_STEPS * min(unknown_ms):
            line += (
                f" Those steps have from {duration(min(unknown_ms))} to "
                f"{duration(max(unknown_ms))} of work, so their means may mix prefill and decode."
            )
        lines.append(line)
    data = {"traces": fold.traces, "kernel_ms": kernel_ms, "notes": fold.notes}
    return Section(data, lines=[*lines, *fold.notes])


def _ranks(fold: Fold) -> Section[Any]:
    if len(fold.traces) < 2:
        return Section({})
    rows = [
        (
            trace.rank,
            whole(trace.steps),
            milliseconds((trace.kernel_ms - trace.all_reduce_ms) / trace.steps),
            milliseconds(trace.all_reduce_ms / trace.steps),
        )
        for trace in sorted(fold.traces, key=lambda trace: trace.rank or 0)
    ]
    table = Table("Ranks, mean per step", ("rank", "steps", "own work ms", "all-reduce ms"), rows)
    line = "An all-reduce includes the wait for the other ranks, so a late rank has the shortest."
    return Section({}, table=table, lines=[line] * any(t.all_reduce_ms for t in fold.traces))


def _phase_times(steps: list[Step]) -> PhaseTimes:
    tokens = [step.tokens for step in steps if step.tokens is not None]
    kernel_ms, idle_ms = mean(s.kernel_ms for s in steps), mean(s.idle_ms for s in steps)
    elapsed_ms = kernel_ms + idle_ms
    return PhaseTimes(
        count=len(steps),
        graph_steps=sum(step.replayed for step in steps),
        mean_tokens=mean(tokens) if len(tokens) == len(steps) else None,
        mean_ms=elapsed_ms,
        kernel_ms=kernel_ms,
        overlap_ms=round(mean(step.overlap_ms for step in steps), 6),
        idle_ms=idle_ms,
        longest_idle_ms=max(step.longest_idle_ms for step in steps),
        idle_share=idle_ms / elapsed_ms if elapsed_ms else None,
    )


def _phases(fold: Fold) -> Section[Any]:
    rows = {phase: _phase_times(steps) for phase, steps in fold.phases.items()}
    busy, idle = ("kernels", "idle") if fold.on_gpu else ("regions", "outside")
    table = Table(
        "Steps, mean of each",
        ("phase", "steps", "in graphs", "tokens", "ms", f"{busy} ms", f"{idle} ms", idle),
        [
            (
                phase,
                *map(whole, (row.count, row.graph_steps, row.mean_tokens)),
                *map(milliseconds, (row.mean_ms, row.kernel_ms, row.idle_ms)),
                percent(row.idle_share),
            )
            for phase, row in rows.items()
        ],
    )
    line = (
        "The profiler slows the host, so the GPU is idle for longer than it usually is."
        if fold.on_gpu
        else "Outside is the time in no operator or region: Python, and waiting for the engine."
    )
    overlaps = [
        f"In {_a_step(phase)}, kernels overlap by {duration(row.overlap_ms)}, on other streams or "
        "by an early launch. That time counts once, for the kernel that ends first."
        for phase, row in rows.items()
        if fold.on_gpu and row.overlap_ms > _SHOWN_SHARE * row.kernel_ms
    ]
    found = _idle_findings(*next(iter(rows.items())), fold.vllm_version) if fold.on_gpu else []
    return Section({"phases": rows}, found, table, [line, *overlaps])


def _idle_findings(phase: str, row: PhaseTimes, version: str | None) -> list[Finding]:
    if row.idle_share is None:
        return []
    text = (
        f"The GPU is idle for {row.idle_share:.0%} of {_a_step(phase)} "
        f"({duration(row.idle_ms)} of {duration(row.mean_ms)})."
    )
    if row.idle_share < HOST_BOUND_IDLE_SHARE:
        return [Finding("idle", text, problem=False)]
    if row.longest_idle_ms > row.count * row.idle_ms / 2:
        text += (
            f" Most of that is one pause of {duration(row.longest_idle_ms)}, which may be the "
            "profiler's own. Trace more steps to tell."
        )
        return [Finding("idle", text, problem=False)]
    advice = "Check it without the profiler: `vllm-probe summary` on the launch folder."
    if not row.graph_steps:
        size = graph_size_flag(version, phase) or "the largest graph"
        advice += (
            " These steps replay no CUDA graph. Leave out --enforce-eager if it is on, or else "
            f"raise {size} to their size. The price: some GPU memory."
        )
    return [Finding("bound", f"{text} It waits for the host to launch work.", advice=advice)]


def _a_step(phase: str) -> str:
    return "a step" if phase == "unknown" else f"a {phase} step"


def _region_times(fold: Fold) -> list[RegionTime]:
    """Each phase's regions, the largest first. `unclassified` is there even at zero."""
    rows = []
    for phase, steps in fold.phases.items():
        phase_ms, count = sum(step.kernel_ms for step in steps), len(steps)
        regions: dict[str, list[KernelTime]] = {UNCLASSIFIED: []}
        for key, ms in fold.kernel_ms.most_common():
            if key[0] == phase:
                share = ms / phase_ms if phase_ms else None
                kernel = KernelTime(ms / count, share, fold.calls[key] / count, key[2])
                regions.setdefault(key[1], []).append(kernel)
        own = []
        for region, kernels in regions.items():
            self_ms, calls = sum(k.self_ms for k in kernels), sum(k.calls for k in kernels)
            share = count * self_ms / phase_ms if phase_ms else None
            own.append(RegionTime(self_ms, share, calls, phase, region, kernels[:_KERNELS_IN_JSON]))
        rows += sorted(own, key=lambda row: -row.self_ms)
    return rows


def _regions(fold: Fold, rows: list[RegionTime]) -> Section[Any]:
    phase, total_ms = rows[0].phase, sum(step.kernel_ms for step in fold.steps)
    unknown_ms = sum(step.region_ms.get(UNCLASSIFIED, 0) for step in fold.steps)
    unclassified = unknown_ms / total_ms if total_ms else 0.0
    what = "kernel time" if fold.on_gpu else "operator time"
    shares: dict[str, float] = defaultdict(float)
    for row in rows:
        if row.phase == phase:
            is_attention = row.region in (ATTENTION, ATTENTION_KERNEL)
            shares["attention" if is_attention else region_words(row.region)] += row.share or 0
    largest = [f"{name} {share:.0%}" for name, share in Counter(shares).most_common(3) if share]
    text = f"The largest parts of {_a_step(phase)}'s {what}: {', '.join(largest) or 'none'}."
    found = [Finding("regions", text, problem=False)]
    if unclassified >= _UNCLASSIFIED_SHARE:
        text = f"{unclassified:.0%} of the {what} fits no region, so the others may read low."
        found.append(Finding("visibility", text, problem=False))
    table = Table(
        "Regions, mean per step",
        ("phase", "region", "ms", "share", "kernels" if fold.on_gpu else "operators"),
        [(row.phase, row.region, *row.cells) for row in rows],
    )
    lines = [f"Unclassified: {percent(unclassified)} of all the {what}."]
    if any(row.region == ATTENTION for row in rows):
        lines.append(
            f"{ATTENTION} is attention's projections and cache writes, without its kernel."
        )
    return Section({"regions": rows, "unclassified_share": unclassified}, found, table, lines)


def _kernels(fold: Fold, rows: list[RegionTime], name_characters: int) -> Section[Any]:
    phase = rows[0].phase
    table = Table(
        f"Top {'kernels' if fold.on_gpu else 'operators'} of {_a_step(phase)}",
        ("region", "ms", "share", "calls", "name"),
        [
            (row.region, *kernel.cells, short_name(kernel.name, name_characters))
            for row in rows
            if row.phase == phase
            and ((row.share or 0) >= _SHOWN_SHARE or row.region == UNCLASSIFIED)
            for place, kernel in enumerate(row.kernels[:_KERNELS_SHOWN])
            if not place or (kernel.share or 0) >= _SHOWN_SHARE
        ],
    )
    total_ms, calls = Counter[str](), Counter[str]()
    for key, ms in fold.kernel_ms.items():
        total_ms[key[2]] += ms
        calls[key[2]] += fold.calls[key]
    totals = [{"name": n, "total_ms": ms, "calls": calls[n]} for n, ms in total_ms.most_common(200)]
    others = len(fold.phases) > 1
    lines = ["--phase shows another phase's, and --json has the whole names."] * others
    return Section({"kernels": totals}, table=table, lines=lines)


def _near_limit(fold: Fold) -> Section[Any]:
    totals = []
    for phase, steps in fold.phases.items():
        for part, regions in near_limit.PARTS.items():
            flops, moved, ms = f"{part}_flops", f"{part}_bytes", 0.0
            known = [step for step in steps if flops in step.work and moved in step.work]
            for step in known:
                own_ms = sum(step.region_ms.get(region, 0) for region in regions)
                ms += own_ms if regions else step.kernel_ms
            work = (sum(step.work[key] for step in known) for key in (flops, moved))
            totals.append(near_limit.Total(phase, part, *work, ms=ms))  # type: ignore[misc]
    return near_limit.from_totals(totals, fold.gpu_name, fold.flags)
