"""Whether a replica gets more work than its peers. That makes its tokens slow, and is no fault."""

from statistics import median_low
from typing import NamedTuple

from vllm_probe.analysis.fleet.replicas import Replica
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import Forwards
from vllm_probe.rollups.forwards import NOT_SERVING

_MORE_FROM = 1.3
# Fewer prefills than this, as in the sample that a log holds, differ that much by chance.
_MIN_PREFILLS = 100


class Traffic(NamedTuple):
    # For each decode token.
    prefill_tokens: float | None
    prefills: int
    decode_batch: float | None
    # Not known from a log.
    decode_tokens_per_second: float | None


def measure_traffic(replica: Replica) -> Traffic:
    totals, kept_s = replica.totals.kept
    prefill_tokens = decode_tokens = prefills = decodes = 0
    for rollup in totals.by_source(layout.RECORDS).get(replica.totals.first_ranks[0], ()):
        for name, phase in rollup.read(Forwards).phases.items():
            for batches in phase.sizes.values() if name not in NOT_SERVING else ():
                prefill_tokens += batches.prefill_tokens
                decode_tokens += batches.decode_tokens
                prefills += batches.forwards if batches.prefill_tokens else 0
                decodes += batches.forwards if batches.decode_tokens else 0
    seconds = replica.launch and kept_s
    return Traffic(
        prefill_tokens / decode_tokens if decode_tokens else None,
        prefills,
        decode_tokens / decodes if decodes else None,
        decode_tokens / seconds if seconds else None,
    )


def usual_traffic(group: list[Traffic]) -> Traffic:
    """The lower median, so that of two replicas the busier is set against the other."""
    columns = (
        [value for value in column if value is not None] for column in zip(*group, strict=True)
    )
    return Traffic(*(median_low(column) if column else None for column in columns))  # type: ignore[arg-type]


def describe_traffic(own: Traffic, usual: Traffic) -> dict[str, str]:
    """`more_prefill` and `more_traffic`, where they hold, each in a sentence."""
    found = {}
    if own.prefills >= _MIN_PREFILLS and _is_more(own.prefill_tokens, usual.prefill_tokens):
        found["more_prefill"] = (
            f"It gets more prefill: {own.prefill_tokens:,.1f} prompt tokens for each output token, "
            f"against {usual.prefill_tokens:,.1f}."
        )
    if _is_more(own.decode_tokens_per_second, usual.decode_tokens_per_second):
        found["more_traffic"] = (
            f"It gets more traffic: {own.decode_tokens_per_second:,.0f} output tokens/s, against "
            f"{usual.decode_tokens_per_second:,.0f}."
        )
    elif _is_more(own.decode_batch, usual.decode_batch):
        found["more_traffic"] = (
            f"It gets more traffic: {own.decode_batch:,.1f} requests decode in a step, against "
            f"{usual.decode_batch:,.1f}."
        )
    return found


def _is_more(own: float | None, usual: float | None) -> bool:
    return bool(own and usual is not None and own >= _MORE_FROM * usual)
