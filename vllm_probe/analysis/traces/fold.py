"""Reads traces, and adds each step's kernels up by region. Several traces are a server's ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.paths import read_launch
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.analysis.read.torch_trace import Trace, read_trace
from vllm_probe.analysis.traces.steps import Step, steps_of
from vllm_probe.formats.names import ALL_REDUCE


@dataclass
class TraceTotals:
    file: str
    rank: int | None
    gpu_name: str | None
    steps: int
    kernel_ms: float
    all_reduce_ms: float


@dataclass
class Fold:
    traces: list[TraceTotals] = field(default_factory=list)
    # Of all the ranks.
    steps: list[Step] = field(default_factory=list)
    # Both are by phase, region and the kernel's name.
    kernel_ms: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    calls: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    on_gpu: bool = True
    # vLLM's `dtype` and `quantization`, which only a capture has.
    flags: dict[str, str | None] = field(default_factory=dict)
    # Known for a capture that is still in its launch folder.
    vllm_version: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def gpu_name(self) -> str | None:
        return self.traces[0].gpu_name

    @property
    def phases(self) -> dict[str, list[Step]]:
        """The steps of each phase, the phase with the most time first."""
        phases: dict[str, list[Step]] = {}
        for step in self.steps:
            phases.setdefault(step.phase, []).append(step)
        return dict(sorted(phases.items(), key=lambda item: -sum(s.kernel_ms for s in item[1])))


def fold(paths: Sequence[Path], selection: Selection | None = None) -> Fold:
    """Raises InputError if no trace has a step of vLLM's, or if none is selected."""
    selection = selection or Selection()
    if selection.has_times:
        raise InputError("--since and --until do not apply to a trace.")
    result, unusable, ranks, phases = Fold(), [], set(), set()
    for path in paths:
        trace = read_trace(path)
        if launch := read_launch(path.parent):
            result.vllm_version = launch.versions.get("vllm")
        steps = steps_of(trace)
        if not steps:
            unusable.append(_why_no_steps(trace))
            continue
        if result.traces and (trace.on_gpu, trace.gpu_name) != (result.on_gpu, result.gpu_name):
            raise InputError(
                f"{result.traces[0].file} and {trace.name} are of different devices, so their "
                "steps cannot be pooled. Give one server's traces, or use `vllm-probe compare`."
            )
        ranks.add(trace.rank or 0)
        phases |= {step.phase for step in steps}
        steps = [step for step in steps if selection.phase in (None, step.phase)]
        if steps and selection.rank in (None, trace.rank or 0):
            _add(result, trace, steps)
        # Or two traces would be in memory while the next is read.
        del trace, steps
    if not phases:
        raise InputError(" ".join(unusable[0]))
    if not result.steps:
        raise InputError(
            f"No step matches {selection.describe()}. The traces have phases {sorted(phases)} and "
            f"ranks {sorted(ranks)}."
        )
    if len({trace.rank for trace in result.traces}) < len(result.traces):
        result.notes.append(
            "Some traces have the same rank, so they are of other times or engines."
        )
    result.notes += [f"Left out: {why}" for why, _ in unusable]
    return result


def _why_no_steps(trace: Trace) -> tuple[str, str]:
    """What is wrong, and what to do about it."""
    if trace.on_gpu and not trace.kernels:
        return f"{trace.name} has no kernels.", (
            "Either no request ran, or it is the API server's trace and not a worker's, or the "
            "profiler could not reach the GPU. That happens under Nsight and after an earlier "
            "empty trace; a restart cures it."
        )
    if not trace.kernels:
        return (
            f"{trace.name} has none of the kernels or operators that torch's profiler records.",
            "Give a worker's trace, made while requests ran.",
        )
    if trace.facts:
        return f"{trace.name} has only its warm-up step.", "The server went idle: send more load."
    return (
        f"{trace.name} does not look like a trace of vLLM's model.",
        "It has no annotation of a step, and no attention kernel that the probe knows.",
    )


def _add(result: Fold, trace: Trace, steps: list[Step]) -> None:
    for step in steps:
        _fold_step(result, step)
    kernel_ms = sum(step.kernel_ms for step in steps)
    all_reduce_ms = sum(step.region_ms.get(ALL_REDUCE, 0) for step in steps)
    result.traces.append(
        TraceTotals(trace.name, trace.rank, trace.gpu_name, len(steps), kernel_ms, all_reduce_ms)
    )
    result.on_gpu = trace.on_gpu
    result.notes += trace.notes
    if trace.facts:
        result.flags = {"dtype": trace.facts.dtype, "quantization": trace.facts.quantization}


def _fold_step(result: Fold, step: Step) -> None:
    durations_us: dict[tuple[str, str], list[float]] = {}
    for kernel, region in zip(step.kernels, step.regions, strict=True):
        own_us = kernel.duration_us - kernel.overlap_us
        durations_us.setdefault((region, kernel.name), []).append(own_us)
    for (region, name), each_us in durations_us.items():
        ms = sum(each_us) / 1000
        step.region_ms[region] = step.region_ms.get(region, 0) + ms
        result.kernel_ms[step.phase, region, name] += ms  # type: ignore[assignment]
        result.calls[step.phase, region, name] += len(each_us)
    step.kernels, step.regions = [], []
    result.steps.append(step)
