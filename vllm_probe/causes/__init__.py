"""One file for each cause of slow requests. A module that defines `CAUSE` is found by itself.

Every command, the page, the metrics, the alerts and the manual take their causes from here.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import replace

from vllm_probe.causes.cause import Cause
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import duration, time_of_day

_MODULES = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
CAUSES: dict[str, Cause] = {m.CAUSE.kind: m.CAUSE for m in _MODULES if hasattr(m, "CAUSE")}
# The causes that only some servers can have.
FEATURES = frozenset(kind for kind, cause in CAUSES.items() if cause.needs_hook)


def diagnose(
    totals: Totals,
    flags: Flags,
    when: Callable[[int], object] = time_of_day,
    *,
    has_costs: bool = True,
) -> list[Finding]:
    """The causes that are worth a finding, the most costly first. `when` writes a time.

    The totals of a single moment have shares, and no costs in seconds.
    """
    found: list[Finding] = []
    for cause in sorted(CAUSES.values(), key=lambda cause: -totals.of(cause.kind).us):
        if cause.is_finding(totals) and all(cause.told_by != each.kind for each in found):
            finding = describe(cause, totals, flags, when)
            if (cost_us := totals.of(cause.kind).us) > 0 and has_costs:
                share = cost_us / totals.request_us
                part = f"{share:.0%}" if share >= 0.01 else "under 1%"
                cost = (
                    f"In all, that cost requests {duration(cost_us / 1000)}, {part} of their time."
                )
                finding = replace(finding, text=f"{finding.text} {cost}", cost_s=cost_us / 1e6)
            found.append(_in_one_direction(finding, found))
    return found


def describe(
    cause: Cause, totals: Totals, flags: Flags, when: Callable[[int], object] = time_of_day
) -> Finding:
    """What a cause did and what to try, whatever its share."""
    text, (advice, changes), evidence, headline = cause.explain(totals, flags)
    # One request's part of a step can be in two waits, and the longer comes first.
    first_at = dict(reversed(evidence))
    sentences = [
        each if us is None else f"{when(us)}: {each}"
        for us, each in evidence
        if us is None or first_at[us] is each
    ]
    headline = headline or (flags.is_pooling and cause.pooling_headline) or cause.headline
    return Finding(cause.kind, text, True, sentences, advice, None, changes, headline)


def _in_one_direction(finding: Finding, costlier: list[Finding]) -> Finding:
    """Advice must not undo what is advised against a more costly cause."""
    earlier = [change for each in costlier for change in each.changes]
    for change in finding.changes:
        if any(change.undoes(other) for other in earlier):
            text = f"Changing {change.flag} for this would worsen the cause above. Add a replica."
            return replace(finding, advice=text, changes=())
    return finding
