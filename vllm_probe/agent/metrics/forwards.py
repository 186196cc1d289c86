"""What records add to the metrics. They are counted in groups, a column at a time."""

import math
from collections.abc import Iterator
from functools import lru_cache
from operator import add, attrgetter
from typing import Any

from vllm_probe.agent.metrics.catalogue import LARGEST_SIZE, SHAPE_METRICS, SIZE_BANDS
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.formats.names import EXECUTE, MODEL, SAMPLE, SERVING_PHASES
from vllm_probe.formats.record import Metadata, Record, is_per_layer
from vllm_probe.rollups.groups import CONTEXT_FLOOR, DECODE_BANDS_PER_DOUBLING

# The phase of a hand-flushed record that names no serving phase.
MANUAL = "manual"


def size_band(tokens: int) -> str:
    for most, band in SIZE_BANDS:
        if tokens <= most:
            return band
    return LARGEST_SIZE


def forward_seconds(records: list[Record], key: str = "total_ms") -> list[float]:
    """Each forward's time, for records with the same regions. Empty if none of those gives it."""
    regions = records[0].regions
    if EXECUTE in regions and SAMPLE in regions:
        halves = (_column(records, name, key) for name in (EXECUTE, SAMPLE))
        return [ms / 1000 for ms in map(add, *halves)]
    name = next((name for name in (EXECUTE, SAMPLE, MODEL) if name in regions), None)
    return [ms / 1000 for ms in _column(records, name, key)] if name else []


def _column(records: list[Record], region: str, key: str) -> Iterator[Any]:
    return map(attrgetter(key), [record.regions[region] for record in records])


def count_automatic(
    counters: Counters, facts: list[Metadata], records: list[Record], seconds: list[float]
) -> None:
    """Count forwards that have the same phase, size band and regions."""
    first, size = facts[0], "any"
    if first.phase in SERVING_PHASES:
        size = size_band((first.prefill_tokens or 0) + (first.decode_tokens or 0))
        counters.add("tokens_total", ("prefill",), sum(_known(facts, "prefill_tokens")))
        counters.add("tokens_total", ("decode",), sum(_known(facts, "decode_tokens")))
    for gap in ("device_gap", "sample_gap"):
        if gaps_us := _known(facts, f"{gap}_us"):
            counters.add(f"{gap}_seconds_total", (), sum(gaps_us) / 1e6)
    _count(counters, records, seconds, first.phase, size)
    if first.phase == "decode" and not (first.detail or records[0].tp_rank or first.pp_rank):
        _count_shapes(counters, facts, seconds)


def _count_shapes(counters: Counters, facts: list[Metadata], seconds: list[float]) -> None:
    """Replicas are compared by these. Only rank 0 counts them, as all ranks take the same time."""
    sums: dict[tuple[int, int], list[float]] = {}
    for each, taken_s in zip(facts, seconds, strict=False):
        requests, context = each.requests or 1, each.decode_context
        if context is None:
            context = requests * (each.context_len or 0)
        shape = each.decode_tokens or 1, (context // requests + CONTEXT_FLOOR).bit_length()
        own = sums.get(shape) or sums.setdefault(shape, [0, 0, 0])
        own[0] += taken_s
        own[1] += 1
        own[2] += context
    for shape, own in sums.items():
        for name, amount in zip(SHAPE_METRICS, own, strict=True):
            counters.add(name, _shape_labels(*shape), amount)


@lru_cache(1024)
def _shape_labels(tokens: int, context_bits: int) -> tuple[str, str]:
    """The ranges of a decode batch's tokens, such as `16-19`, and of its requests' mean context."""
    band = int(DECODE_BANDS_PER_DOUBLING * math.log2(tokens))
    least, beyond = (math.ceil(2 ** (k / DECODE_BANDS_PER_DOUBLING)) for k in (band, band + 1))
    context = f"{2 ** (context_bits - 1) - CONTEXT_FLOOR}-{2**context_bits - CONTEXT_FLOOR - 1}"
    return "-".join(dict.fromkeys((str(least), str(beyond - 1)))), context


def count_manual(counters: Counters, record: Record) -> None:
    # The caller's metadata is free text, and must not become a label.
    phase = next((name for name in SERVING_PHASES if name == record.metadata.get("phase")), MANUAL)
    _count(counters, [record], forward_seconds([record]), phase, "any")


def _known(items: Any, name: str) -> list[Any]:
    return [value for value in map(attrgetter(name), items) if value is not None]


def _count(
    counters: Counters, records: list[Record], seconds: list[float], phase: str, size: str
) -> None:
    if seconds:
        counters.observe("forward_seconds", (phase, size), seconds)
        counters.add("host_seconds_total", (phase,), sum(forward_seconds(records, "host_ms")))
    if gaps_ms := _known(records, "host_gap_since_previous_flush_ms"):
        counters.add("host_gap_seconds_total", (), sum(gaps_ms) / 1000)
    for record in records:
        for row in record.counters:
            counters.add("events_total", (str(row["name"]),), int(row["count"]))
    # Warm-up comes first, and would use up the rows that serving needs.
    if phase in ("startup", "dummy"):
        return
    for name in records[0].regions:
        if not is_per_layer(name):
            self_ms = sum(_column(records, name, "self_ms"))
            counters.add("region_seconds_total", (phase, name), self_ms / 1000)
            counters.add("region_forwards_total", (phase, name), len(records))
