"""What `summary`, `report` and `capture` say about folded traces."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from statistics import mean

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.summary import near_limit
from vllm_probe.analysis.summary.limits import HOST_BOUND_IDLE_SHARE
from vllm_probe.analysis.summary.region_names import region_words
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.analysis.traces.fold import Fold, FoldedStep
from vllm_probe.analysis.traces.position import UNCLASSIFIED
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.names import ATTENTION, ATTENTION_KERNEL
from vllm_probe.formats.releases import release_has
from vllm_probe.wording import counted, duration, milliseconds, percent, whole

_KERNELS_IN_JSON = 20
_KERNELS_SHOWN = 3
# A region or a kernel with less of its phase's time has no line among the top kernels.
_SHOWN_SHARE = 0.01
_UNCLASSIFIED_SHARE = 0.05
# So that a table fits 100 columns.
_NAME_CHARACTERS = 48
_NAME_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|^std::enable_if.*?::type ")


@dataclass(frozen=True)
class TraceSummary:
    scope: Section
    phases: Section
    regions: Section
    kernels: Section
    ranks: Section
    near_limit: Section

    @property
    def findings(self) -> list[Finding]:
        found = (finding for section in vars(self).values() for finding in section.findings)
        return sorted(found, key=lambda finding: (finding.kind != "regions", not finding.problem))

    @property
    def verdict(self) -> str:
        return self.findings[0].text

    def as_json(self) -> Row:
        found = [asdict(finding) for finding in self.findings]
        data = {key: value for each in vars(self).values() for key, value in each.as_json().items()}
        return {"verdict": self.verdict, "findings": found} | data


def summarize_fold(fold: Fold, name_characters: int = _NAME_CHARACTERS) -> TraceSummary:
    rows = _region_rows(fold)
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


def _scope(fold: Fold) -> Section:
    kernel_ms = sum(step.kernel_ms for step in fold.steps)
    device = (fold.gpu_name or "a GPU") if fold.on_gpu else "the CPU"
    lines = [
        f"Read {counted(len(fold.steps), 'step')} in {counted(len(fold.traces), 'trace')}, with "
        f"{duration(kernel_ms)} of {'kernels' if fold.on_gpu else 'operators'} on {device}."
    ]
    if len(fold.traces) > 1:
        lines.append("Each figure is a mean over the traces' steps. --rank picks one rank.")
    if "unknown" in fold.phases:
        lines.append("A step's phase is unknown where vLLM did not annotate it.")
    data = {"traces": fold.traces, "kernel_ms": kernel_ms, "notes": fold.notes}
    return Section(data, lines=[*lines, *fold.notes])


def _ranks(fold: Fold) -> Section:
    if len(fold.traces) < 2:
        return Section({})
    rows = [
        (
            trace["rank"],
            whole(trace["steps"]),
            milliseconds((trace["kernel_ms"] - trace["all_reduce_ms"]) / trace["steps"]),
            milliseconds(trace["all_reduce_ms"] / trace["steps"]),
        )
        for trace in sorted(fold.traces, key=lambda trace: trace["rank"] or 0)
    ]
    table = Table("Ranks, mean per step", ("rank", "steps", "own work ms", "all-reduce ms"), rows)
    line = "An all-reduce includes the wait for the other ranks, so a late rank has the shortest."
    return Section({}, table=table, lines=[line] * any(t["all_reduce_ms"] for t in fold.traces))


def _phase_row(steps: list[FoldedStep]) -> Row:
    tokens = [step.tokens for step in steps if step.tokens is not None]
    elapsed_ms, idle_ms = mean(s.elapsed_ms for s in steps), mean(s.idle_ms for s in steps)
    kernel_ms = mean(step.kernel_ms for step in steps)
    return {
        "count": len(steps),
        "graph_steps": sum(step.replayed for step in steps),
        "mean_tokens": mean(tokens) if len(tokens) == len(steps) else None,
        "mean_ms": elapsed_ms,
        "kernel_ms": kernel_ms,
        "overlap_ms": round(max(kernel_ms + idle_ms - elapsed_ms, 0), 6),
        "idle_ms": idle_ms,
        "longest_idle_ms": max(step.longest_idle_ms for step in steps),
        "idle_share": idle_ms / elapsed_ms if elapsed_ms else None,
    }


def _phases(fold: Fold) -> Section:
    rows = {phase: _phase_row(steps) for phase, steps in fold.phases.items()}
    busy, idle = ("kernels", "idle") if fold.on_gpu else ("regions", "outside")
    table = Table(
        "Steps, mean of each",
        ("phase", "steps", "in graphs", "tokens", "ms", f"{busy} ms", f"{idle} ms", idle),
        [
            (
                phase,
                *(whole(row[key]) for key in ("count", "graph_steps", "mean_tokens")),
                *(milliseconds(row[key]) for key in ("mean_ms", "kernel_ms", "idle_ms")),
                percent(row["idle_share"]),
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
        f"In {_a_step(phase)}, {duration(row['overlap_ms'])} of the kernels' time runs beside "
        "other kernels, on other streams. So the regions add up to more than the GPU's busy time."
        for phase, row in rows.items()
        if fold.on_gpu and row["overlap_ms"] > _SHOWN_SHARE * row["kernel_ms"]
    ]
    found = _idle_findings(*next(iter(rows.items())), fold.vllm_version) if fold.on_gpu else []
    return Section({"phases": rows}, found, table, [line, *overlaps])


def _idle_findings(phase: str, row: Row, version: str | None) -> list[Finding]:
    if row["idle_share"] is None:
        return []
    text = (
        f"The GPU is idle for {row['idle_share']:.0%} of {_a_step(phase)} "
        f"({duration(row['idle_ms'])} of {duration(row['mean_ms'])})."
    )
    if row["idle_share"] < HOST_BOUND_IDLE_SHARE:
        return [Finding("idle", text, problem=False)]
    if row["longest_idle_ms"] > row["count"] * row["idle_ms"] / 2:
        text += (
            f" Most of that is one pause of {duration(row['longest_idle_ms'])}, which may be the "
            "profiler's own. Trace more steps to tell."
        )
        return [Finding("idle", text, problem=False)]
    advice = "Check it without the profiler: `vllm-probe summary` on the launch folder."
    if not row["graph_steps"]:
        sizes = "--max-cudagraph-capture-size", "--cuda-graph-sizes"
        size = next((flag for flag in sizes if release_has(version, flag)), "the largest graph")
        advice += (
            " These steps replay no CUDA graph. Leave out --enforce-eager if it is on, or else "
            f"raise {size} to their tokens. The price: some GPU memory."
        )
    return [Finding("bound", f"{text} It waits for the host to launch work.", advice=advice)]


def _a_step(phase: str) -> str:
    return "a step" if phase == "unknown" else f"a {phase} step"


def _region_rows(fold: Fold) -> list[Row]:
    """Each phase's regions, the largest first. `unclassified` is there even at zero."""
    kernels: dict[tuple[str, str], Counter[str]] = {}
    for phase in fold.phases:
        kernels[phase, UNCLASSIFIED] = Counter()
    for (phase, region, name), ms in fold.kernel_ms.items():
        kernels.setdefault((phase, region), Counter())[name] = ms
    rows = []
    for phase, steps in fold.phases.items():
        phase_ms, count = sum(step.kernel_ms for step in steps), len(steps)
        own = {region: each for (of, region), each in kernels.items() if of == phase}
        for region, each in sorted(own.items(), key=lambda item: -item[1].total()):
            top = [
                {
                    "name": name,
                    "self_ms": ms / count,
                    "share": ms / phase_ms if phase_ms else None,
                    "calls": fold.calls[phase, region, name] / count,
                }
                for name, ms in each.most_common(_KERNELS_IN_JSON)
            ]
            rows.append(
                {
                    "phase": phase,
                    "region": region,
                    "self_ms": each.total() / count,
                    "share": each.total() / phase_ms if phase_ms else None,
                    "calls": sum(fold.calls[phase, region, name] for name in each) / count,
                    "kernels": top,
                }
            )
    return rows


def _regions(fold: Fold, rows: list[Row]) -> Section:
    phase, total_ms = rows[0]["phase"], sum(step.kernel_ms for step in fold.steps)
    unknown_ms = sum(step.region_ms.get(UNCLASSIFIED, 0) for step in fold.steps)
    unclassified = unknown_ms / total_ms if total_ms else 0.0
    what = "kernel time" if fold.on_gpu else "operator time"
    shares: Counter[str] = Counter()
    for row in rows:
        if row["phase"] == phase:
            is_attention = row["region"] in (ATTENTION, ATTENTION_KERNEL)
            shares["attention" if is_attention else region_words(row["region"])] += (
                row["share"] or 0
            )
    largest = [f"{name} {share:.0%}" for name, share in shares.most_common(3) if share]
    text = f"The largest parts of {_a_step(phase)}'s {what}: {', '.join(largest) or 'none'}."
    found = [Finding("regions", text, problem=False)]
    if unclassified >= _UNCLASSIFIED_SHARE:
        text = f"{unclassified:.0%} of the {what} fits no region, so the others may read low."
        found.append(Finding("visibility", text, problem=False))
    table = Table(
        "Regions, mean per step",
        ("phase", "region", "ms", "share", "kernels" if fold.on_gpu else "operators"),
        [
            (
                row["phase"],
                row["region"],
                milliseconds(row["self_ms"]),
                percent(row["share"]),
                whole(row["calls"]),
            )
            for row in rows
        ],
    )
    lines = [f"Unclassified: {percent(unclassified)} of all the {what}."]
    if any(row["region"] == ATTENTION for row in rows):
        lines.append(
            f"{ATTENTION} is attention's projections and cache writes, without its kernel."
        )
    return Section({"regions": rows, "unclassified_share": unclassified}, found, table, lines)


def _kernels(fold: Fold, rows: list[Row], name_characters: int) -> Section:
    phase = rows[0]["phase"]
    table = Table(
        f"Top {'kernels' if fold.on_gpu else 'operators'} of {_a_step(phase)}",
        ("region", "ms", "share", "calls", "name"),
        [
            (
                row["region"],
                milliseconds(kernel["self_ms"]),
                percent(kernel["share"]),
                whole(kernel["calls"]),
                short_name(kernel["name"], name_characters),
            )
            for row in rows
            if row["phase"] == phase
            and ((row["share"] or 0) >= _SHOWN_SHARE or row["region"] == UNCLASSIFIED)
            for place, kernel in enumerate(row["kernels"][:_KERNELS_SHOWN])
            if not place or (kernel["share"] or 0) >= _SHOWN_SHARE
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


def _near_limit(fold: Fold) -> Section:
    totals = []
    for phase, steps in fold.phases.items():
        for part, regions in near_limit.PARTS.items():
            flops, moved, ms = f"{part}_flops", f"{part}_bytes", 0.0
            known = [step for step in steps if flops in step.work and moved in step.work]
            for step in known:
                own_ms = sum(step.region_ms.get(region, 0) for region in regions)
                ms += own_ms if regions else step.elapsed_ms - step.idle_ms
            work = (sum(step.work[key] for step in known) for key in (flops, moved))
            totals.append(near_limit.Total(phase, part, *work, ms=ms))  # type: ignore[misc]
    return near_limit.from_totals(totals, fold.gpu_name, fold.flags)
