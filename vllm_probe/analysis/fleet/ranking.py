"""Sets each replica of a group against its peers, on batches of the same size."""

import math
from dataclasses import dataclass
from statistics import median

from vllm_probe.analysis.fleet.replicas import Replica
from vllm_probe.analysis.history.baseline import Baseline, Change, Groups

# With two, either may be the odd one.
MIN_REPLICAS = 3
OUTLIER_FROM = 0.05
# An outlier also lies so many standard deviations from its peers, which differ among themselves.
_DEVIATIONS = 3.5
# A few peers that differ among themselves must not hide one that is this many times as slow.
_ALWAYS_ODD_FROM = 2
_MIN_FORWARDS = 20
# With less of its work matched, a replica's figure would describe a small part of it.
_MIN_MATCHED_SHARE = 0.1


@dataclass
class Standing:
    replica: Replica
    # Against its usual peers together. Empty where too little of its work is like theirs.
    whole: Change
    # Only for one that is not usual.
    detail: Change
    is_usual: bool = True
    is_outlier: bool = False

    @property
    def log_ratio(self) -> float:
        return math.log(self.whole.ratio)


def rank(replicas: list[Replica]) -> list[Standing]:
    """The slowest first. A first pass finds the odd ones, so that they are no part of the peers."""
    standings = _against(replicas, [])
    if len(judged := [each for each in standings if each.whole]) < MIN_REPLICAS:
        return standings
    middle, limit = _spread([each.log_ratio for each in judged])
    odd = [each.replica for each in judged if abs(each.log_ratio - middle) > limit]
    if len(odd) >= len(judged) / 2:
        return standings
    # A slow one makes the peers that have its batches look fast, and their spread can hide it.
    if not odd and judged[0].whole.ratio >= 1 + OUTLIER_FROM:
        odd = [judged[0].replica]
    standings = _against(replicas, odd) if odd else standings
    usual = [each.log_ratio for each in standings if each.whole and each.is_usual]
    # Each was set against the others, which is further than from the mean of all.
    middle, limit = _spread([ratio * (1 - 1 / len(usual)) for ratio in usual] or [0])
    for each in standings:
        each.is_outlier = bool(
            each.whole
            and not each.is_usual
            and each.log_ratio > max(middle + limit, math.log1p(OUTLIER_FROM))
            and each.log_ratio - each.whole.margin >= OUTLIER_FROM / 2
        )
    return standings


def _spread(log_ratios: list[float]) -> tuple[float, float]:
    """Their median, and the distance from it beyond which one is odd."""
    middle = median(log_ratios)
    deviation = 1.4826 * median(abs(value - middle) for value in log_ratios)
    limit = max(math.log1p(OUTLIER_FROM), _DEVIATIONS * deviation)
    return middle, min(limit, math.log(_ALWAYS_ODD_FROM))


def _against(replicas: list[Replica], odd: list[Replica]) -> list[Standing]:
    """Each is taken out of the peers for its own comparison, which keeps the work linear."""
    peers, standings = Groups.pooled(r.totals.groups for r in replicas if r not in odd), []
    for replica in replicas:
        own, is_usual = replica.totals.groups, replica not in odd
        peers.add(own, -is_usual)
        baseline = Baseline(peers)
        whole, detail = (
            baseline.change(own),
            Change() if is_usual else baseline.change_by_region(own),
        )
        peers.add(own, is_usual)
        matched = min(whole.base_forwards, whole.new_forwards)
        if matched < _MIN_FORWARDS or whole.new_forwards < _MIN_MATCHED_SHARE * own.forwards:
            whole = detail = Change()
        standings.append(Standing(replica, whole, detail, is_usual))
    return sorted(standings, key=lambda s: (-s.log_ratio if s.whole else math.inf, s.replica.name))
