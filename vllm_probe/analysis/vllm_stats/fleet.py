"""Which replica has a problem, gets more traffic, or is slower with no more load than its peers."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from msgspec import to_builtins

from vllm_probe.analysis.summary import headline
from vllm_probe.analysis.vllm_stats.figures import main_sums, measure
from vllm_probe.analysis.vllm_stats.findings import Judged
from vllm_probe.analysis.vllm_stats.load import computed_tokens, ratio
from vllm_probe.analysis.vllm_stats.summary import StatsSummary
from vllm_probe.analysis.vllm_stats.together import busier
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import counted, duration

# With no batch sizes to match, only a large difference is more than the traffic's.
_SLOWER_TIMES, _NO_MORE_TIMES = 1.3, 1.15
_LEAST_TOKENS, _LEAST_REPLICAS = 500, 3


@dataclass(frozen=True)
class StatsFleet:
    summary: StatsSummary
    # Those with the most costly problem first.
    replicas: list[Judged]
    # By a replica's name.
    slow: dict[str, Finding]
    busier: dict[str, Finding]

    @property
    def findings(self) -> list[Finding]:
        return [*self.slow.values(), *self.summary.problems, *self.busier.values()]

    @property
    def verdict(self) -> str:
        if self.findings:
            return headline(self.findings[0])
        if len(self.replicas) == 1:
            return self.summary.verdict
        engines = counted(len(self.replicas), "engine")
        return f"No problem shows in vLLM's own statistics of {engines}, and none stands out."

    def as_json(self) -> dict[str, Any]:
        replicas = [
            {
                "name": (name := each.replica.name),
                "model": each.replica.model,
                "outlier": name in self.slow,
                "traffic": {"more_traffic": self.busier[name].text} if name in self.busier else {},
                "limit": each.limit,
                "finding": to_builtins(each.problem),
                **to_builtins(measure([each.replica])),
            }
            for each in self.replicas
        ]
        own = self.summary.as_json()
        return {
            "verdict": self.verdict,
            "findings": to_builtins(self.findings),
            "replicas": replicas,
            **{key: own[key] for key in ("source", "cannot_show", "period", "notes")},
        }


@dataclass(frozen=True)
class _Work:
    name: str
    requests: float
    kv_usage: float
    # Those that it computed, for each output token.
    prompt_tokens: float
    between_s: float | None


def judge_fleet(summary: StatsSummary) -> StatsFleet:
    by_model = defaultdict(list)
    for each in summary.judged:
        by_model[each.replica.model].append(_work(each))
    slow, busy = dict[str, Finding](), busier(summary.judged)
    for group in by_model.values():
        for own in group:
            slow |= _slow(own, [each for each in group if each is not own])
    ranked = sorted(
        summary.judged,
        key=lambda each: (
            each.replica.name not in slow,
            -((each.problem.cost_s or 0) + 1 if each.problem else 0),
            each.replica.name not in busy,
        ),
    )
    return StatsFleet(summary, ranked, slow, busy)


def _work(judged: Judged) -> _Work:
    state, counts = judged.replica.load.sums, main_sums(judged.replica)
    running, waiting, usage = (
        ratio(state, name, "weight_s") or 0 for name in ("running", "waiting", "kv_usage")
    )
    # A scrape's state is of a moment, and says nothing of the load under which it counted.
    is_known = counts is state and counts.get("inter_tokens", 0) >= _LEAST_TOKENS
    return _Work(
        judged.replica.name,
        running + waiting,
        usage,
        computed_tokens(counts) / max(1, counts.get("output_tokens", 0)),
        ratio(counts, "inter_token_s", "inter_tokens") if is_known else None,
    )


def _slow(own: _Work, peers: list[_Work]) -> dict[str, Finding]:
    """A slower replica holds each request for longer, so it may run that many more at once."""
    peers = [each for each in peers if each.between_s]
    if not own.between_s or len(peers) < _LEAST_REPLICAS - 1:
        return {}
    usual = median_low(each.between_s or 0 for each in peers)
    times = own.between_s / usual
    has_more = any(
        getattr(own, name) > most * _NO_MORE_TIMES * median_low(getattr(e, name) for e in peers)
        for name, most in (("requests", times), ("kv_usage", times), ("prompt_tokens", 1))
    )
    if times < _SLOWER_TIMES or has_more:
        return {}
    text = (
        f"{own.name} takes {duration(1000 * own.between_s)} between tokens, against its peers' "
        f"{duration(1000 * usual)}, with no more traffic."
    )
    advice = (
        "Check that it has their card and flags, and look at its GPU's clocks and its node's other "
        "work. With the probe, `fleet` names the cause."
    )
    verdict = f"{own.name} is {times - 1:.0%} slower than its peers, with no more traffic."
    return {own.name: Finding("outlier", text, advice=advice, headline=verdict)}
