"""The findings of several engines together."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from vllm_probe.analysis.summary import headline, urgency
from vllm_probe.analysis.vllm_stats.findings import Judged
from vllm_probe.analysis.vllm_stats.load import ratio
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import counted

_BUSIER_TIMES, _LEAST_REQUESTS = 2, 5


def merged(judged: Sequence[Judged]) -> list[Finding]:
    """One finding of each kind: that of the replica where it cost most."""
    if len(judged) == 1:
        return judged[0].findings
    alike: dict[object, list[tuple[str, Finding]]] = {}
    for each in judged:
        for found in each.findings:
            key = found.kind, found.problem, found.text * (found.kind == "slow_path")
            alike.setdefault(key, []).append((each.replica.name, found))
    findings = []
    for own in alike.values():
        name, worst = max(own, key=lambda pair: pair[1].cost_s or 0)
        where = name if len(own) == 1 else f"{len(own)} of {len(judged)} engines"
        others = f" and {counted(len(own) - 1, 'other')}" * (len(own) > 1)
        text = f"On {name}{others}: {worst.text}"
        cost_s = sum(found.cost_s or 0 for _, found in own) or None
        findings.append(
            replace(worst, text=text, headline=f"On {where}: {headline(worst)}", cost_s=cost_s)
        )
    return sorted(findings, key=urgency)


def busier(judged: Sequence[Judged]) -> dict[str, Finding]:
    """By name, the replicas that hold far more requests than their peers."""
    held: dict[str | None, dict[str, float]] = {}
    for replica in (each.replica for each in judged):
        means = (ratio(replica.load.sums, name, "weight_s") or 0 for name in ("running", "waiting"))
        held.setdefault(replica.model, {})[replica.name] = sum(means)
    found = {}
    for group in held.values():
        usual = median_low(group.values())
        for name, requests in group.items():
            if requests >= max(_LEAST_REQUESTS, _BUSIER_TIMES * usual):
                found[name] = Finding(
                    "imbalance",
                    f"{name} holds {requests:,.1f} requests, and its peers {usual:,.1f}.",
                    advice="Look at the load balancer.",
                    headline=f"{name} holds far more requests than its peers.",
                )
    return found
