"""What changed between two folded traces, on steps of the same phase and size."""

from statistics import median
from typing import Any

import msgspec

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.traces.fold import Fold
from vllm_probe.analysis.traces.steps import Step
from vllm_probe.analysis.traces.summary import summarize_fold

WHOLE = "forward"
# A smaller change, as a share of the step, is no regression however large for its region.
_LEAST_SHARE = 0.01
_KERNELS_LISTED = 10

_Pairs = list[tuple[list[Step], list[Step]]]


class Shift(msgspec.Struct):
    phase: str
    region: str
    base_ms: float
    new_ms: float


class KernelShift(Shift):
    name: str


class RegionShift(Shift):
    like_shaped: bool
    base_steps: int
    new_steps: int
    change_percent: float | None


class TraceComparison(msgspec.Struct):
    comparable: bool
    threshold_percent: float
    changes: list[RegionShift]
    regressions: list[RegionShift]
    kernel_changes: list[KernelShift]
    # Each side's `summary --json`.
    base: dict[str, Any]
    new: dict[str, Any]
    notes: list[str]


def compare_folds(base: Fold, new: Fold, threshold_percent: float) -> TraceComparison:
    if base.on_gpu != new.on_gpu:
        raise InputError("One trace is of a GPU and the other of a CPU, so they share no kernel.")
    changes, kernels, notes = [], [], []
    for phase in new.phases:
        if phase not in base.phases:
            notes.append(f"Only the new trace has {phase} steps.")
            continue
        before, after = base.phases[phase], new.phases[phase]
        sizes = {step.tokens for step in before} & {step.tokens for step in after} - {None}
        pairs = [
            ([s for s in before if s.tokens == size], [s for s in after if s.tokens == size])
            for size in sizes
        ]
        if not pairs:
            notes.append(
                f"The {phase} steps are not known to have the same tokens on both sides, so a "
                "change may come from the batch. They are not judged."
            )
        changes += _changes(phase, pairs or [(before, after)], like_shaped=bool(pairs))
        kernels += _kernel_changes(phase, base, new)
    notes += [
        f"Only the base has {phase} steps." for phase in base.phases if phase not in new.phases
    ]
    if base.gpu_name != new.gpu_name:
        names = (side.gpu_name or "not named" for side in (base, new))
        notes.append("The GPUs differ: {} and {}.".format(*names))
    notes.append("Steps are matched by tokens alone. Attention also slows with a longer context.")
    kernels.sort(key=lambda row: -abs(row.new_ms - row.base_ms))
    return TraceComparison(
        any(row.like_shaped for row in changes),
        threshold_percent,
        changes,
        _regressions(changes, threshold_percent),
        kernels[:_KERNELS_LISTED],
        summarize_fold(base).as_json(),
        summarize_fold(new).as_json(),
        notes,
    )


def _changes(phase: str, pairs: _Pairs, like_shaped: bool) -> list[RegionShift]:
    """Each size has the same weight on both sides, and counts by its median step."""
    weights, sides = [min(map(len, pair)) for pair in pairs], list(zip(*pairs, strict=True))
    base_steps, new_steps = (sum(map(len, side)) for side in sides)

    def change(region: str) -> RegionShift:
        def ms(step: Step) -> float:
            return step.kernel_ms if region == WHOLE else step.region_ms.get(region, 0)

        base_ms, new_ms = (
            sum(w * median(map(ms, steps)) for w, steps in zip(weights, side, strict=True))
            / sum(weights)
            for side in sides
        )
        more = 100 * (new_ms / base_ms - 1) if base_ms else None
        return RegionShift(phase, region, base_ms, new_ms, like_shaped, base_steps, new_steps, more)

    regions = {name for pair in pairs for side in pair for s in side for name in s.region_ms}
    return [change(WHOLE), *sorted(map(change, regions), key=lambda r: (-r.new_ms, r.region))]


def _regressions(changes: list[RegionShift], threshold_percent: float) -> list[RegionShift]:
    """The whole step is listed only where no region explains it."""
    step_ms = {row.phase: row.base_ms for row in changes if row.region == WHOLE}
    slower = [
        row
        for row in changes
        if row.like_shaped
        and row.new_ms > row.base_ms * (1 + threshold_percent / 100)
        and row.new_ms - row.base_ms >= _LEAST_SHARE * step_ms[row.phase]
    ]
    explained = {row.phase for row in slower if row.region != WHOLE}
    return [row for row in slower if row.region != WHOLE or row.phase not in explained]


def _kernel_changes(phase: str, base: Fold, new: Fold) -> list[KernelShift]:
    base_steps, new_steps = len(base.phases[phase]), len(new.phases[phase])
    rows = [
        KernelShift(
            *key[:2], base.kernel_ms[key] / base_steps, new.kernel_ms[key] / new_steps, key[2]
        )
        for key in sorted(base.kernel_ms.keys() | new.kernel_ms.keys())
        if key[0] == phase
    ]
    return [row for row in rows if round(row.new_ms - row.base_ms, 3)]
