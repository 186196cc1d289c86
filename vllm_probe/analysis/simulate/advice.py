"""Tests advice in replays, and leaves one recommendation, with its predicted effect."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.simulate.capacity import (
    OVERLOADED,
    Overload,
    find_overload,
    replicas_for,
    sustainable_per_s,
)
from vllm_probe.analysis.simulate.costs import EXPECTED
from vllm_probe.analysis.simulate.planner import Planner, Scenario
from vllm_probe.analysis.simulate.recorded import FOR_ADVICE, load_recorded
from vllm_probe.analysis.simulate.search import Search, values_toward
from vllm_probe.analysis.simulate.server import MODELLED_FLAGS, CannotReplayError
from vllm_probe.causes.finding import UNTESTED, Finding, Setting
from vllm_probe.causes.flags import NAMES
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import MET_SHARE, Slo
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import counted, duration, rate, time_of_day

# The causes that the scheduler's flags can cure, and that too much work makes too.
SCHEDULING = ("queueing", "preemption", "prefill_interference")
# Only requests this near the worst moment are read.
_NEAR_US = 600_000_000
_MET = "The requests around then met the targets, so this needs no restart."
_UNSEEN = "a replay's gain depends on steps of a size that this run did not have"


def worst_moment_us(totals: Totals) -> int | None:
    """The longest wait of the most costly of those causes. A queue has no single waits."""
    cost = max(map(totals.of, SCHEDULING), key=lambda cost: cost.us)
    return cost.longest[0].time_unix_us if cost.longest else None


def tested(
    findings: Sequence[Finding],
    inputs: Inputs,
    period: Period,
    slo: Slo | None,
    around_us: int | None,
) -> list[Finding]:
    """`findings` are in order of cost. Without `around_us`, the busiest part is replayed."""
    if not any(finding.kind in SCHEDULING for finding in findings):
        return list(findings)
    if around_us is not None:
        first_us, last_us = around_us - _NEAR_US, around_us + _NEAR_US
        period = Period(max(period.first_us, first_us), min(period.last_us, last_us))
    try:
        recorded, rows = load_recorded(inputs, period, FOR_ADVICE, around_us)
        planner = Planner(recorded, slo)
        if overloaded := overload_finding(planner, rows):
            return _with_overload(findings, overloaded)
        planner.check()
    except CannotReplayError as error:
        return [_untested(finding, error) for finding in findings]
    search, result = Search(planner), list[Finding]()
    for finding in findings:
        if not _is_modelled(finding):
            result.append(finding)
        elif (planner.figures.met_share or 0) >= MET_SHARE:
            result.append(replace(finding, advice=_MET, changes=()))
        elif any(change.predicted for each in result for change in each.changes):
            later = "Make the change above first, and then look again."
            result.append(replace(finding, advice=later, changes=()))
        else:
            result.append(_with_best_value(finding, planner, search))
    return result


def _is_modelled(finding: Finding) -> bool:
    """A replay begins with an empty cache, so it would undervalue advice against evictions."""
    changes = finding.changes if finding.kind in SCHEDULING else ()
    return bool(changes) and all(NAMES.get(change.flag) in MODELLED_FLAGS for change in changes)


def _untested(finding: Finding, why: object) -> Finding:
    if not (finding.advice and _is_modelled(finding)):
        return finding
    # Its second sentence is what to do about it, which is for `plan`.
    reason = f"Its effect is untested, because {str(why).partition('. ')[0]}."
    return replace(finding, advice=finding.advice.replace(UNTESTED, reason))


def _with_best_value(finding: Finding, planner: Planner, search: Search) -> Finding:
    """The flag and its direction stay the cause's, as other sources give the same."""
    first, *others = finding.changes
    if first.value is None:
        return finding
    name, flags = NAMES[first.flag], planner.recorded.server.flags
    beside = {NAMES[each.flag]: each.value for each in others if each.value is not None}
    values = values_toward(first, flags)
    tries, advised = [{name: value, **beside} for value in values], {name: first.value, **beside}
    try:
        best = search.best_of(tries, advised=advised)
        predicted = best and planner.predict(Scenario(best))
        # A shorter prefill lies between steps that were seen, so doubt about its cost is no reason
        # to deny a gain. Larger batches lie beyond them, where the expected cost is only a guess.
        may_gain = not best and finding.kind == "prefill_interference"
        if may_gain and (likely := Search(planner, EXPECTED).best_of(tries, advised=advised)):
            return _untested(_with_value(finding, likely[name]), _UNSEEN)
    except CannotReplayError as error:
        return _untested(finding, error)
    replay = f"replay of {counted(len(planner.recorded.traffic.calls), 'request')}"
    if not (best and predicted):
        aim = "clearly met the targets more often" if planner.slo else "was clearly better"
        advice = (
            f"Leave {first.flag} as it is: in a {replay}, no value that was tried "
            f"({', '.join(map(str, values))}) {aim}. `vllm-probe plan` tries other flags, and "
            "says how many replicas this load needs."
        )
        return replace(finding, advice=advice, changes=())
    finding = _with_value(finding, best[name])
    effect = f"In a {replay}, {predicted.describe(planner.figures, planner.replayed)}."
    changes = [replace(each, predicted=predicted) for each in finding.changes]
    return replace(finding, advice=str(finding.advice).replace(UNTESTED, effect), changes=changes)


def _with_value(finding: Finding, value: Setting) -> Finding:
    first, *others = finding.changes
    change = replace(first, value=value)
    advice = str(finding.advice).replace(str(first), str(change))
    return replace(finding, advice=advice, changes=[change, *others])


def overload_finding(planner: Planner, rows: list[RequestRow]) -> Finding | None:
    if not (overload := find_overload(planner, rows)):
        return None
    return Finding(
        "overloaded",
        f"For {duration(1000 * overload.seconds)} from {time_of_day(overload.first.time_unix_us)}, "
        f"{rate(overload.arrivals_per_s)} requests a second arrived. In replays, no flags let this "
        f"server finish more than {rate(overload.most_per_s)}.",
        advice=_more_replicas(planner, overload),
        headline=OVERLOADED,
    )


def _more_replicas(planner: Planner, overload: Overload) -> str:
    sustainable = sustainable_per_s(planner, planner.limits)
    if not (replicas := replicas_for(overload.arrivals_per_s, sustainable)):
        return "Add replicas, but with these flags one misses the targets at any load."
    return (
        f"Run {replicas:,} replicas in all, or send this one at most {rate(sustainable)} requests "
        f"a second{' to meet the targets' * bool(planner.slo)}. The price: more hardware, or "
        "fewer requests served."
    )


def _with_overload(findings: Sequence[Finding], overloaded: Finding) -> list[Finding]:
    """The scheduler's causes are only the ways in which the overload shows."""
    own = [finding for finding in findings if finding.kind in SCHEDULING]
    overloaded = replace(
        overloaded,
        cost_s=sum(finding.cost_s or 0 for finding in own),
        evidence=[finding.text for finding in own],
    )
    others = [finding for finding in findings if finding.kind not in SCHEDULING]
    return sorted([overloaded, *others], key=lambda finding: -(finding.cost_s or 0))
