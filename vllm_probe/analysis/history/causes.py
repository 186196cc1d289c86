"""Why the same batches take longer on one replica than on its peers, or now than before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from vllm_probe.analysis.history.baseline import Change, RegionChange
from vllm_probe.analysis.history.captures import Captured
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.differences import Difference
from vllm_probe.analysis.summary import gpus, ranks
from vllm_probe.analysis.summary.late_rank import is_late
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.causes.host_contention import more_cpu
from vllm_probe.formats.names import ALL_REDUCE
from vllm_probe.formats.rollup import Phase
from vllm_probe.wording import date_and_time, milliseconds, setting_value

# A cause must account for this much of the added time.
_EXPLAINED_SHARE = 0.5
_MIN_DETAIL_FORWARDS = 10
_MAX_DIFFERENCES = 6
_CAPTURE = "Run `vllm-probe capture` on it and on a good server, and `compare` the two traces."


@dataclass(frozen=True)
class Cause:
    # `busy_host`, `gpu`, `rank`, `capture`, `flags` or `region`.
    kind: str
    text: str
    advice: str
    region: str | None = None


def changed_region(detail: Change) -> tuple[str, RegionChange] | None:
    """The region with most of the change, if one stands out."""
    if not detail.regions or detail.new_forwards < _MIN_DETAIL_FORWARDS:
        return None
    (name, own), *rest = sorted(detail.regions.items(), key=lambda each: -abs(each[1].added_ms))
    others = [other for _, other in rest]
    if abs(own.added_ms) < _EXPLAINED_SHARE * sum(abs(each.added_ms) for each in (own, *others)):
        return None
    # When everything slows alike, the largest region has most of that and is no cause.
    added_ms, base_ms = sum(each.added_ms for each in others), sum(each.base_ms for each in others)
    return None if others and abs(own.ratio - 1) < 2 * abs(added_ms / base_ms) else (name, own)


def find_causes(
    slow: RollupSums,
    usual: Sequence[RollupSums],
    whole: Change,
    detail: Change,
    differences: list[Difference],
    captured: Captured,
) -> list[Cause]:
    """The most basic first: a busy host or a slow GPU also shows in regions."""
    found = [_busy_host(slow, usual, whole), _slow_gpu(slow, usual), _late_rank(slow, usual, whole)]
    found.append(_capture(slow, whole, captured))
    if not any(found) and (region := changed_region(detail)) and region[1].ratio > 1:
        name, (base_ms, new_ms, _) = region
        text = (
            f"The time is in {region_name(name)}: {milliseconds(new_ms)} ms a forward against "
            f"{milliseconds(base_ms)}, {new_ms / base_ms - 1:.1%} more."
        )
        found.append(Cause("region", text, _CAPTURE, name))
    # A setting that differs is the likelier reason for a slow region, and easier to try.
    found.insert(4, _differences(differences))
    return [cause for cause in found if cause]


def _busy_host(slow: RollupSums, usual: Sequence[RollupSums], whole: Change) -> Cause | None:
    share, others = slow.cpu_wait_share, [each.cpu_wait_share or 0 for each in usual]
    if not (slow.host and share) or share - median(others) < _EXPLAINED_SHARE * (
        1 - 1 / whole.ratio
    ):
        return None
    throttled = slow.is_throttled
    reason = "Its container reached its CPU limit" if throttled else "Its host is busy"
    text = f"{reason}: the worker waited for a CPU for {share:.0%} of the time that it had work."
    return Cause("busy_host", text, more_cpu(throttled))


def _slow_gpu(slow: RollupSums, usual: Sequence[RollupSums]) -> Cause | None:
    text = gpus.worse_than(slow.gpus, [gpu for each in usual for gpu in each.gpus])
    return Cause("gpu", text, gpus.COOLING_ADVICE) if text else None


def _late_rank(slow: RollupSums, usual: Sequence[RollupSums], whole: Change) -> Cause | None:
    """The rank that waits least in the all-reduce is the one that the others wait for."""
    late = latest_rank(slow)
    usual_share = median(found[0] if (found := latest_rank(each)) else 0 for each in usual[:9])
    if late is None or late[0] - usual_share < _EXPLAINED_SHARE * (1 - 1 / whole.ratio):
        return None
    share, rank, own, peer = late
    added_ms = {
        name: _median_ms(own, name) - _median_ms(peer, name)
        for name in own.regions.keys() & peer.regions.keys()
    }
    region = max(added_ms, key=lambda name: (added_ms[name], name))
    text = f"Its other ranks wait for rank {rank} for {share:.0%} of a forward."
    if added_ms[region] < _EXPLAINED_SHARE * -added_ms[ALL_REDUCE]:
        return Cause("rank", text, ranks.ADVICE)
    return Cause("rank", f"{text} It is slow in {region_name(region)}.", ranks.ADVICE, region)


def latest_rank(totals: RollupSums) -> tuple[float, int, Phase, Phase] | None:
    """The share of a forward by which a rank is late; that rank; its times, and a peer's."""
    groups: dict[object, list[tuple[float, int, Phase]]] = defaultdict(list)
    for source, forwards in totals.forwards.items():
        for name, phase in forwards.phases.items():
            waits = phase.regions.get(ALL_REDUCE)
            # A scaled-up all-reduce leaves out the first collective, where the wait lands.
            if waits and not waits.scaled and waits.self_times.count >= _MIN_DETAIL_FORWARDS:
                group = groups[source.run, source.dp_rank, source.pp_rank, name]
                group.append((_median_ms(phase, ALL_REDUCE), source.tp_rank, phase))
    found = []
    for group in groups.values():
        (least_ms, rank, own), *peers = sorted(group, key=lambda entry: entry[:2])
        if peers and (forward_ms := own.detail_times.quantile_ms(0.5)):
            peer_ms, _, peer = peers[len(peers) // 2]
            if is_late(peer_ms - least_ms, forward_ms):
                found.append(((peer_ms - least_ms) / forward_ms, rank, own, peer))
    return max(found, key=lambda entry: entry[0], default=None)


def _median_ms(phase: Phase, region: str) -> float:
    return phase.regions[region].self_times.quantile_ms(0.5) or 0


def _capture(slow: RollupSums, whole: Change, captured: Captured) -> Cause | None:
    if not (found := captured.began_at(slow.groups, whole)):
        return None
    capture, step = found
    text = (
        f"It began at the `vllm-probe capture` of {date_and_time(capture.first_us)}: similar "
        f"forwards took {step.ratio - 1:.1%} longer after that than before."
    )
    return Cause("capture", text, "Restart the server: on a GPU, only that detaches the tracer.")


def _differences(differences: list[Difference]) -> Cause | None:
    if not differences:
        return None
    text = f"It differs in {describe_differences(differences)}."
    return Cause("flags", text, "Undo those differences one at a time, and compare again.")


def describe_differences(differences: list[Difference]) -> str:
    named = [
        f"{row.name} ({setting_value(row.new) or 'unset'}, not "
        f"{setting_value(row.base) or 'unset'})"
        for row in differences[:_MAX_DIFFERENCES]
    ]
    more = len(differences) - len(named)
    return ", ".join(named) + (f" and {more} more" if more else "")
