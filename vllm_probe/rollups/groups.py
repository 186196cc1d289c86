"""Adds forwards up by the size of their batch. Every comparison of speed starts from these sums.

A key holds a band of tokens, one of context and one of requests. Saved rollups depend on the band
of tokens staying as it is.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from math import ceil, log, log2
from operator import mul
from typing import Generic, TypeVar

from vllm_probe.formats.record import Metadata
from vllm_probe.formats.rollup import SCALE, Group
from vllm_probe.formats.sketch import BUCKETS_PER_LOG
from vllm_probe.ledger.cost import Work

# Below some hundred tokens, context hardly costs time.
CONTEXT_FLOOR = 128
DECODE_BANDS_PER_DOUBLING, _OTHER_BANDS_PER_DOUBLING = 4, 2
_CONTEXT_STEP, _REQUESTS_STEP = 1000, 1_000_000
# Where the bands of the longest context begin, and those of the mean. Older rollups use lower ones.
_LONGEST_BANDS, _MEAN_BANDS = 100, 300
# Fewer forwards of one size do not show which of them was the usual one.
_MIN_FOR_SPREAD = 3

_Name = TypeVar("_Name", bound=Hashable)


def token_band(key: int) -> int:
    return key % _CONTEXT_STEP


@lru_cache(4096)
def _size(decoding: bool, tokens: int, requests: int) -> tuple[int, float, float]:
    """A batch's key without its context, and the scaled logarithms of its tokens and requests.

    A decode batch's tokens say how many requests it has, so those are left out.
    """
    if decoding:
        return int(DECODE_BANDS_PER_DOUBLING * log2(tokens)), SCALE * log(tokens), 0.0
    key = int(_OTHER_BANDS_PER_DOUBLING * log2(tokens)) + _REQUESTS_STEP * requests.bit_length()
    return key, SCALE * log(tokens), SCALE * log(max(requests, 1))


def count_forwards(groups: dict[int, Group], facts: Metadata, times_ms: Sequence[float]) -> int:
    """Add forwards of one batch to its group, and return that group's key."""
    decode, prefill = facts.decode_tokens or 0, facts.prefill_tokens or 0
    tokens, longest = decode + prefill or 1, (facts.context_len or 0) + CONTEXT_FLOOR
    key, log_tokens, log_requests = _size(facts.phase == "decode", tokens, facts.requests or 0)
    context, attention = facts.decode_context or 0, facts.prefill_attention or 0
    if summed := facts.decode_context is not None:
        band = _MEAN_BANDS + int(2 * log2((context + attention) / tokens + CONTEXT_FLOOR))
    else:
        band = _LONGEST_BANDS + int(2 * log2(longest))
    key += _CONTEXT_STEP * band
    group = groups.get(key) or groups.setdefault(key, Group())
    count, logs = len(times_ms), list(map(log, times_ms))
    group.count += count
    group.log_ms += SCALE * sum(logs)
    group.log_ms_squared += SCALE * sum(map(mul, logs, logs))
    group.log_tokens += count * log_tokens
    group.log_context += count * SCALE * log(longest)
    group.log_requests += count * log_requests
    if summed:
        group.decode_tokens += count * decode
        group.decode_context += count * context
        group.prefill_tokens += count * prefill
        group.prefill_attention += count * attention
    return key


def work_of(facts: Metadata) -> Work:
    decode, prefill = facts.decode_tokens or 0, facts.prefill_tokens or 0
    if facts.decode_context is not None:
        return Work(decode, facts.decode_context, prefill, facts.prefill_attention or 0)
    return guess_work(facts.phase, decode + prefill, facts.requests or 1, facts.context_len or 0)


def guess_work(phase: str, tokens: float, requests: float, longest: float) -> Work:
    """The work of a batch of which only the longest context is known.

    The others' may grow with it or not, so it is given both for each request and once.
    """
    tokens = max(1, tokens)
    if phase == "decode":
        return Work(tokens, tokens * longest, 0, longest)
    reading = requests if phase == "mixed" else tokens
    return Work(requests, reading * longest, tokens, tokens * tokens / 2)


class Spreads(Generic[_Name]):
    """How far single forwards lay from the usual time of their batch. Tails are judged by this.

    The cost model allows for the context. It does not know the steps that padding makes, so each
    exact size is then set against its own median.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[_Name, int], dict[int, int]] = {}

    def add(self, name: _Name, facts: Metadata, times_ms: Sequence[float], usual_ms: float) -> None:
        size = facts.padded_tokens or (facts.decode_tokens or 0) + (facts.prefill_tokens or 0)
        counts = self._counts.get((name, size)) or self._counts.setdefault((name, size), {})
        for ms in times_ms:
            bucket = ceil(BUCKETS_PER_LOG * log(ms / usual_ms))
            counts[bucket] = counts.get(bucket, 0) + 1

    def around_medians(self) -> Iterator[tuple[_Name, dict[int, int]]]:
        """Counts by a sketch's buckets, with the median in bucket 0. A name can come again."""
        for (name, _), counts in self._counts.items():
            if (forwards := sum(counts.values())) < _MIN_FOR_SPREAD:
                continue
            below = 0
            for middle in sorted(counts):
                if (below := below + counts[middle]) > forwards / 2:
                    yield name, {bucket - middle: count for bucket, count in counts.items()}
                    break
