"""Adds up what the causes give as evidence, in `Totals.counts`."""

from vllm_probe.formats.options import OPTIONS
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger import parts
from vllm_probe.ledger.added import batch_size_of
from vllm_probe.ledger.step import Step

# The counts by a draft's position. Later positions are left out.
DRAFTED, ACCEPTED = ([f"{name}_{n}" for n in range(1, 17)] for name in ("drafted", "accepted"))
# The evicted tokens that a cache of so many times the size would have kept.
LARGER_CACHES = {2: "twice_cache_tokens", 4: "four_times_cache_tokens"}
_ROW_COUNTS = frozenset((*OPTIONS, *parts.MISSED_PREFIXES, *LARGER_CACHES.values()))


def count_evidence(totals: Totals, step: Step) -> None:
    row = step.row
    if row.prompt_tokens:
        totals.count("requests", row.began)
        totals.count("prompt_tokens", row.prompt_tokens)
        totals.count("cached_tokens", row.cached_tokens)
        for name in _ROW_COUNTS.intersection(row.counts or ()):
            totals.count(name, (row.counts or {})[name])
    if step.plain_us:
        _count_drafting(totals, step)


def _count_drafting(totals: Totals, step: Step) -> None:
    """The times are summed over the streams, as costs are."""
    row = step.row
    size, spent_us = batch_size_of(row.streams), step.decode_us
    spent_us += (step.added or {}).get(parts.DRAFTS, 0)
    totals.count("drafting_streams", row.streams)
    totals.count("drafting_plain_s", row.streams * step.plain_us / 1e6)
    totals.count(f"drafting_spent_s_{size}", row.streams * spent_us / 1e6)
    worth_us = (row.streams + row.accepted_drafts) * step.plain_us
    totals.count(f"drafting_worth_s_{size}", worth_us / 1e6)
    for names, counts in ((DRAFTED, row.drafted_by_position), (ACCEPTED, row.accepted_by_position)):
        for name, count in zip(names, counts, strict=False):
            totals.count(name, count)
