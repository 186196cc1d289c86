"""Divides a trace into steps, and gives each kernel its region."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from vllm_probe.analysis.read.torch_trace import Kernel, Span, Trace
from vllm_probe.analysis.summary.region_names import is_known_region
from vllm_probe.analysis.traces.phase import phase_of, speculates
from vllm_probe.analysis.traces.position import forward_ends, has_layers, regions_of
from vllm_probe.analysis.traces.rules import Kind, kind_of
from vllm_probe.formats.capture import STEP_ANNOTATION
from vllm_probe.formats.names import ALL_REDUCE, ATTENTION_KERNEL

# On a CPU the profiler sees operators, and neither Python nor the kernels that Inductor generates.
BETWEEN_OPERATORS = "(Python and generated code)"

# vLLM's annotation of a step, in its newer forms and its first.
_BY_TOKENS = re.compile(
    r"execute_(?:\d+_)?context_\d+\((?:sq)?(\d{1,9})[^)]*\)_generation_\d+\((?:sq)?(\d{1,9})"
)
_BY_REQUESTS = re.compile(r"execute_new_(\d{1,9})_cached_(\d{1,9})")


@dataclass
class Step:
    phase: str
    tokens: int | None = None
    # vLLM's estimates, which only a capture has.
    work: dict[str, int] = field(default_factory=dict)
    warm_up: bool = False
    annotated: bool = True
    # Each kernel, and its region. Folding empties both, and keeps the sums in `region_ms`.
    kernels: list[Kernel] = field(default_factory=list)
    regions: list[str] = field(default_factory=list)
    region_ms: dict[str, float] = field(default_factory=dict)
    replayed: bool = False
    # The time in which no kernel ran: inside the step, and before it if it decodes.
    idle_ms: float = 0.0
    longest_idle_ms: float = 0.0
    # What the kernels' durations add up to beyond `kernel_ms`.
    overlap_ms: float = 0.0

    @property
    def kernel_ms(self) -> float:
        """The time in which the device was busy."""
        return sum(self.region_ms.values())


def steps_of(trace: Trace) -> list[Step]:
    """The steps that ran a kernel, in order."""
    named = _named_regions(trace)
    kernels = trace.kernels if trace.on_gpu else _with_time_between(trace.kernels, named)
    for stretch in _busy_stretches(kernels):
        _measure_overlaps(stretch)
    begun = list(_annotated_steps(trace))
    starts_us = [span.start_us for span, _ in begun]
    before: list[Kernel] = []
    groups, group = [before, *(step.kernels for _, step in begun)], before
    for kernel in kernels:
        # Sampling comes after the annotation has ended, so only the next one ends a step.
        if kernel.launch_us is not None:
            group = groups[bisect_right(starts_us, kernel.launch_us)]
        group.append(kernel)
    steps = [*_steps_from_kernels(before), *(step for _, step in begun if step.kernels)]
    for step in steps:
        # Before a step that may not decode, the server may just have been waiting for a request.
        follows_work = step is not steps[0] and step.phase in ("decode", "mixed")
        gaps_ms = [kernel.idle_us / 1000 for kernel in step.kernels[0 if follows_work else 1 :]]
        step.idle_ms, step.longest_idle_ms = sum(gaps_ms, 0.0), max(gaps_ms, default=0.0)
        step.overlap_ms = sum(kernel.overlap_us for kernel in step.kernels) / 1000
        step.regions = _regions(step.kernels, named)
        step.replayed = any(kernel.in_graph for kernel in step.kernels)
    return [step for step in steps if not step.warm_up]


def _phase(prefill: int, decode: int) -> str:
    return "mixed" if prefill and decode else "prefill" if prefill else "decode"


def _annotated_steps(trace: Trace) -> Iterator[tuple[Span, Step]]:
    traced = {f"{STEP_ANNOTATION}{s.step}": s for s in trace.facts.steps} if trace.facts else {}
    for span in trace.annotations:
        if traced:
            if own := traced.get(span.name):
                yield span, Step(own.phase, own.tokens, own.work, own.warm_up)
        elif match := _BY_TOKENS.match(span.name):
            prefill, decode = map(int, match.groups())
            if prefill or decode:
                yield span, Step(_phase(prefill, decode), prefill + decode)
        elif match := _BY_REQUESTS.match(span.name):
            new, continuing = map(int, match.groups())
            if new or continuing:
                yield span, Step(_phase(new, continuing), None if new else continuing)


def _steps_from_kernels(kernels: list[Kernel]) -> Iterator[Step]:
    if all(kernel.launch_us is not None for kernel in kernels):
        # On the device, the copy of one step's tokens may come after the next step's first kernels.
        kernels = sorted(kernels, key=attrgetter("launch_us"))
    kinds = _kinds(kernels)
    if not has_layers(kinds):
        return
    has_drafts = speculates(kernels)
    for start, end in pairwise([0, *forward_ends(kinds), len(kinds)]):
        own = kernels[start:end]
        yield Step(phase_of(own, kinds[start:end], has_drafts), annotated=False, kernels=own)


def _kinds(kernels: list[Kernel]) -> tuple[Kind, ...]:
    return tuple([kind_of(kernel.name, kernel.operator) for kernel in kernels])


def _busy_stretches(kernels: list[Kernel]) -> Iterator[list[Kernel]]:
    """The runs of kernels that overlap. It also sets the idle time before each kernel."""
    first, busy_until_us = 0, kernels[0].start_us if kernels else 0.0
    for index, kernel in enumerate(kernels):
        if kernel.start_us >= busy_until_us:
            if index - first > 1:
                yield kernels[first:index]
            first, kernel.idle_us = index, kernel.start_us - busy_until_us
        busy_until_us = max(busy_until_us, kernel.end_us)
    yield kernels[first:]


def _measure_overlaps(kernels: list[Kernel]) -> None:
    """Give each instant to the running kernel that ends first.

    So a kernel that was launched early does not count its wait for the one before it, and a long
    transfer on another stream does not take the time of the kernels that run beside it.
    """
    # The times that are given away, in order.
    taken: list[tuple[float, float]] = []
    for kernel in sorted(kernels, key=attrgetter("end_us")):
        first_us, overlap_us = kernel.start_us, 0.0
        while taken and taken[-1][1] > kernel.start_us:
            from_us, until_us = taken.pop()
            overlap_us += until_us - max(from_us, kernel.start_us)
            first_us = min(first_us, from_us)
        kernel.overlap_us = min(overlap_us, kernel.duration_us)
        taken.append((first_us, kernel.end_us))


def _named_regions(trace: Trace) -> list[Span]:
    """Where a capture named the regions on the host: the innermost one at each moment."""
    spans = [span for span in trace.annotations if trace.facts and is_known_region(span.name)]
    pieces: list[Span] = []
    stack: list[Span] = []
    now_us = 0.0
    for span in [*spans, Span(float("inf"), 0, "")]:
        while stack and now_us < span.start_us:
            until_us = min(stack[-1].end_us, span.start_us)
            if until_us > now_us:
                pieces.append(Span(now_us, until_us, stack[-1].name))
                now_us = until_us
            if stack[-1].end_us <= now_us:
                stack.pop()
        stack.append(span)
        now_us = span.start_us
    return pieces


def _with_time_between(operators: list[Kernel], named: list[Span]) -> list[Kernel]:
    """Add a kernel for the time of each named region that is in no operator."""
    starts_us = [operator.start_us for operator in operators]
    added = []
    for start_us, end_us, _ in named:
        first, last = bisect_right(starts_us, start_us), bisect_right(starts_us, end_us)
        for operator in [*operators[max(first - 1, 0) : last], Kernel(end_us, 0, "", None)]:
            if (gap_us := operator.start_us - start_us) > 0:
                added.append(Kernel(start_us, gap_us, BETWEEN_OPERATORS, start_us))
            start_us = max(start_us, operator.end_us)
    return sorted(operators + added, key=lambda kernel: kernel.start_us)


def _regions(kernels: list[Kernel], named: list[Span]) -> list[str]:
    """What the host named is certain. A replay's kernels go by their names and positions."""
    regions = regions_of(_kinds(kernels))
    if not named:
        return regions
    starts_us, regions = [span.start_us for span in named], list(regions)
    for index, kernel in enumerate(kernels):
        # On a CPU these two operators begin just before their own annotations.
        if kernel.launch_us is None or regions[index] in (ATTENTION_KERNEL, ALL_REDUCE):
            continue
        span = named[bisect_right(starts_us, kernel.launch_us) - 1]
        if span.start_us <= kernel.launch_us < span.end_us:
            regions[index] = span.name
    return regions
