"""Which of the measured changes fail the gate, each attributed to the innermost region."""

from vllm_probe.analysis.compare.changes import Measured
from vllm_probe.analysis.history.baseline import WHOLE_FORWARD
from vllm_probe.formats.names import EXECUTE, MODEL
from vllm_probe.formats.record import is_per_layer

# Innermost first. One of these is listed only if the regions inside it do not explain it.
_CONTAINERS = (MODEL, EXECUTE, WHOLE_FORWARD)
_EXPLAINED_SHARE = 0.5
# The least that a region must add, as a share of the forward, at the mean and in the tail.
_MATERIAL_MEAN, _MATERIAL_TAIL = 0.003, 0.01
# So many regions, each slower by about as much, point away from any one of them.
_MIN_ALIKE_REGIONS = 3
_ALIKE_RATIO = 2


def regressions(changes: list[Measured], threshold_percent: float) -> list[Measured]:
    """Changes above the threshold, whose confidence interval lies above half of it."""
    forward_ms = {
        (change.phase, change.detail): change.base_ms
        for change in changes
        if (change.region, change.statistic) == (WHOLE_FORWARD, "mean")
    }

    def fails(change: Measured) -> bool:
        material = _MATERIAL_MEAN if change.statistic == "mean" else _MATERIAL_TAIL
        return (
            change.change_percent > threshold_percent
            and change.low_percent > threshold_percent / 2
            and change.recurring
            and change.added_ms >= material * forward_ms.get((change.phase, change.detail), 0)
        )

    def precedence(change: Measured) -> tuple[int, bool, bool, bool]:
        depth = _CONTAINERS.index(change.region) if change.region in _CONTAINERS else -1
        return depth, change.statistic != "mean", change.statistic != "p99", change.detail

    listed: dict[tuple[str, str], Measured] = {}
    for change in sorted(filter(fails, changes), key=precedence):
        inner_ms = sum(row.added_ms for row in listed.values() if row.phase == change.phase)
        if change.region not in _CONTAINERS or inner_ms < _EXPLAINED_SHARE * change.added_ms:
            listed.setdefault((change.phase, change.region), change)
    return sorted(listed.values(), key=lambda row: (row.statistic != "mean", -row.added_ms))


def slowed_alike(regressions: list[Measured]) -> bool:
    """Whether regions with most of the added time slowed by about as much as each other.

    A slower CPU, memory or GPU clock does that, and shows as no wait for a CPU.
    """
    means = [r for r in regressions if r.statistic == "mean" and not is_per_layer(r.region)]
    for least in (row.change_percent for row in means):
        alike = [row for row in means if least <= row.change_percent <= _ALIKE_RATIO * least]
        has_most = sum(row.added_ms for row in alike) > sum(row.added_ms for row in means) / 2
        if has_most and len({row.region for row in alike}) >= _MIN_ALIKE_REGIONS:
            return True
    return False
