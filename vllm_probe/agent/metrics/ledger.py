"""The ledger's totals as metrics. `top` reads them back, and the alerts are made from them."""

import msgspec

from vllm_probe.agent.metrics.counters import Counters, Labels, Ranks
from vllm_probe.causes import CAUSES, diagnose
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.counting import count_steps
from vllm_probe.ledger.finished import ORDINARY, UNKNOWN
from vllm_probe.ledger.step import Step

# Advice is for the last one to two periods of this length, as the alerts look back five minutes.
_PERIOD_US = 150_000_000
_ADVISE_EVERY_US = 10_000_000


def count_totals(counters: Counters, totals: Totals, ranks: Ranks) -> None:
    counters.add("request_seconds_total", (), totals.request_us / 1e6, ranks)
    for name, amount in totals.counts.items():
        counters.add("evidence_total", (name,), amount, ranks)
    for part, cost in totals.parts.items():
        cause, _, reason = part.partition("/")
        if cause in CAUSES:
            counters.add("delay_seconds_total", (cause,), cost.us / 1e6, ranks)
            counters.add("freezes_total", (cause,), cost.freezes, ranks)
            counters.add("delay_reason_seconds_total", (cause, reason), cost.us / 1e6, ranks)
            for figure, value in cost.weighted.items():
                counters.add("delay_state_total", (cause, reason, figure), value / 1e6, ranks)


def _count_finished(counters: Counters, totals: Totals, ranks: Ranks) -> None:
    if judged := totals.met + sum(totals.missed.values()):
        counters.add("slo_requests_total", (), judged, ranks)
    for cause, requests in totals.missed.items():
        counters.add("slo_missed_total", (cause,), requests, ranks)
    for group, usage in totals.usage.items():
        by, _, name = group.partition("/")
        counters.add("group_requests_total", (by, name), usage.requests, ranks)
        for side, tokens, us in (
            ("input", usage.input_tokens, usage.input_us),
            ("output", usage.output_tokens, usage.output_us),
        ):
            counters.add("group_tokens_total", (by, name, side), tokens, ranks)
            counters.add("group_seconds_total", (by, name, side), us / 1e6, ranks)


class LedgerMetrics:
    def __init__(self, counters: Counters, dp_rank: int, has_targets: bool) -> None:
        self._counters = counters
        self._ranks = None, None, dp_rank
        self._earlier, self._recent, self._since_us = Totals(), Totals(), 0
        self._next_advice_us = 0
        self._shown: set[tuple[str, Labels]] = set()
        # Prometheus sees no increase in a series that begins above 0.
        counters.add("request_seconds_total", (), 0, self._ranks)
        for name in ("delay_seconds_total", "freezes_total"):
            for kind in CAUSES:
                counters.add(name, (kind,), 0, self._ranks)
        if has_targets:
            counters.add("slo_requests_total", (), 0, self._ranks)
            for kind in (*CAUSES, ORDINARY, UNKNOWN):
                counters.add("slo_missed_total", (kind,), 0, self._ranks)

    def count_steps(self, steps: list[Step], flags: Flags, are_last: bool) -> None:
        totals = count_steps(Totals(), steps)
        count_totals(self._counters, totals, self._ranks)
        _count_finished(self._counters, totals, self._ranks)
        self._counters.add("step_seconds_total", (), totals.busy_us / 1e6, self._ranks)
        if (age_us := steps[-1].end_us - self._since_us) >= _PERIOD_US:
            self._earlier = self._recent if age_us < 2 * _PERIOD_US else Totals()
            self._recent, self._since_us = Totals(), steps[-1].end_us
        self._recent.merge(totals)
        if are_last or steps[-1].end_us >= self._next_advice_us:
            self._next_advice_us = steps[-1].end_us + _ADVISE_EVERY_US
            self._show_advice(flags)

    def _show_advice(self, flags: Flags) -> None:
        lately = Totals()
        for totals in (self._earlier, self._recent):
            lately.merge(totals)
        shown: set[tuple[str, Labels]] = {
            ("flags_info", (msgspec.json.encode(flags).decode(),))
        } | {
            ("advice_info", (finding.kind, change.flag))
            for finding in diagnose(lately, flags)
            for change in finding.changes[:1]
        }
        for rows, value in ((self._shown - shown, None), (shown - self._shown, 1)):
            for name, labels in rows:
                self._counters.set(name, labels, value, self._ranks)
        self._shown = shown
