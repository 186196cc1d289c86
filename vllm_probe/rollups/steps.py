"""Rolls up a scheduler's steps, once the ledger has settled them."""

from operator import attrgetter

from vllm_probe.formats import layout
from vllm_probe.formats.rollup import SizedSteps, Source
from vllm_probe.ledger.counting import count_steps
from vllm_probe.ledger.sizes import count_sizes
from vllm_probe.ledger.step import Step
from vllm_probe.rollups.roller import Roller

_SUMMED = (
    "interval_us", "preemptions", "prompt_tokens", "cached_tokens", "drafts", "accepted_drafts",
    "grammar_us", "external_tokens", "more_first_tokens",
)  # fmt: skip


class StepRoller(Roller[Step]):
    series = layout.SCHEDULER
    _totals: SizedSteps

    @staticmethod
    def position(step: Step) -> int:
        return step.row.step

    @staticmethod
    def began_us(step: Step) -> int:
        return step.row.time_unix_us

    @staticmethod
    def length_us(step: Step) -> int:
        return step.row.elapsed_us

    def source(self, step: Step) -> Source:
        return Source(step.row.run, step.row.dp_rank, pid=self._pid)

    def _count(self, steps: list[Step]) -> None:
        totals, rows = self._totals, [step.row for step in steps]
        add_gap = totals.token_gaps.add
        for row in rows:
            totals.running_us += row.interval_us * row.running
            totals.kv_usage_us += row.interval_us * row.kv_usage
            totals.own_us += row.schedule_us + row.update_us
            if row.streams:
                add_gap(row.token_gap_us / 1000, row.streams)
            if row.waiting:
                limit, waited_us = row.limit or "other", row.interval_us * row.waiting
                totals.queued_us[limit] = totals.queued_us.get(limit, 0) + waited_us
            if row.first_tokens_us or row.resumed_gaps_us:
                for waited_us in row.first_tokens_us:
                    totals.first_tokens.add(waited_us / 1000)
                for waited_us in row.resumed_gaps_us:
                    add_gap(waited_us / 1000)
        totals.steps += sum(row.requests > 0 for row in rows)
        for name in ("running", "waiting", "kv_usage"):
            most = max(getattr(totals, f"max_{name}"), *map(attrgetter(name), rows))
            setattr(totals, f"max_{name}", most)
        for name in _SUMMED:
            setattr(totals, name, getattr(totals, name) + sum(map(attrgetter(name), rows)))
        count_steps(totals.ledger, steps)
        count_sizes(totals.sizes, steps)
