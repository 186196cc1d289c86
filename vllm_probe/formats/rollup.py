"""A rollup: what one series of one process came to, in a minute, an hour or a day.

docs/formats.md explains the files. Two rollups merge field by field: see rollups/merging.py.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import field

from vllm_probe.formats import layout
from vllm_probe.formats.sketch import Sketch
from vllm_probe.formats.totals import Totals

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
# Sums of logarithms and of shares are saved in whole numbers of this part, to be short.
SCALE = 10_000
# They are rounded when saved, and must stay whole through a merge, as earlier releases expect.
Scaled = int | float


class Worst(msgspec.Struct, omit_defaults=True, gc=False):
    """One of a period's slowest steps."""

    time_unix_us: int
    ms: float
    # A forward's is `gc`, `cold`, `region` or `unknown`, and an engine step's `prefill` or `gap`.
    # Either is `none` if it was not slow.
    cause: str
    # The whole record, or the scheduler's whole row.
    row: msgspec.Raw
    usual_ms: float | None = None
    region: str | None = None

    @property
    def excess_ms(self) -> float:
        return self.ms - (self.usual_ms or 0)


class Batches(msgspec.Struct, array_like=True, gc=False):
    """The forwards of one phase and size band."""

    forwards: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    times: Sketch = field(default_factory=Sketch)

    def merge(self, other: "Batches") -> None:
        self.times.merge(other.times)
        self.forwards += other.forwards
        self.prefill_tokens += other.prefill_tokens
        self.decode_tokens += other.decode_tokens


class RegionTimes(msgspec.Struct, array_like=True, gc=False):
    """One region, over the detail forwards that have it."""

    self_times: Sketch = field(default_factory=Sketch)
    calls: int = 0
    total_ms: float = 0.0
    host_ms: float = 0.0
    # Forwards in which it was scaled up from a few timed calls.
    scaled: int = 0

    def merge(self, other: "RegionTimes") -> None:
        self.self_times.merge(other.self_times)
        self.calls += other.calls
        self.total_ms += other.total_ms
        self.host_ms += other.host_ms
        self.scaled += other.scaled


class Group(msgspec.Struct, array_like=True, gc=False):
    """Sums over forwards whose batches are of about the same size.

    The means of logarithms are hardly moved by one stall. They and the shares use SCALE.
    """

    count: int = 0
    log_ms: Scaled = 0
    log_ms_squared: Scaled = 0
    log_tokens: Scaled = 0
    # Of each batch's longest context.
    log_context: Scaled = 0
    log_requests: Scaled = 0
    # Each region's self time, as a share of its forward.
    shares: dict[str, Scaled] = {}
    # The batches' work. All 0 if their records have only the longest context.
    decode_tokens: int = 0
    decode_context: int = 0
    prefill_tokens: int = 0
    prefill_attention: int = 0
    # Forwards, by how many of a sketch's buckets they were slower than usual for their batch.
    spread: dict[int, int] = {}

    def merge(self, other: "Group", times: int = 1) -> None:
        """With `times` -1, this takes `other` out again."""
        self.count += times * other.count
        self.log_ms += times * other.log_ms
        self.log_ms_squared += times * other.log_ms_squared
        self.log_tokens += times * other.log_tokens
        self.log_context += times * other.log_context
        self.log_requests += times * other.log_requests
        self.decode_tokens += times * other.decode_tokens
        self.decode_context += times * other.decode_context
        self.prefill_tokens += times * other.prefill_tokens
        self.prefill_attention += times * other.prefill_attention
        add_by_key(self.shares, other.shares, times)
        add_by_key(self.spread, other.spread, times)


def add_by_key(into: dict[Any, Any], other: dict[Any, Any], times: float = 1) -> None:
    for key, value in other.items():
        into[key] = into.get(key, 0) + times * value


class Phase(msgspec.Struct, omit_defaults=True, gc=False):
    # By the most tokens in the band: 1, 2, 4 and so on; 0 if the batch is not known.
    sizes: dict[int, Batches] = {}
    detail_times: Sketch = field(default_factory=Sketch)
    regions: dict[str, RegionTimes] = {}
    # By rollups/groups.py's key. Tensor-parallel ranks share their batches, so only rank 0 has any.
    shapes: dict[int, Group] = {}
    detail_shapes: dict[int, Group] = {}


class Forwards(msgspec.Struct, omit_defaults=True, gc=False):
    phases: dict[str, Phase] = {}
    gc_us: int = 0
    # Forwards that were slow for their batch, and the time by which they were.
    slow: int = 0
    slow_ms: float = 0.0
    worst: list[Worst] = []


class Steps(msgspec.Struct, omit_defaults=True, gc=False):
    """The scheduler's steps."""

    steps: int = 0
    interval_us: int = 0
    # Each step's figure times its interval.
    running_us: int = 0
    kv_usage_us: float = 0.0
    # By what kept the waiting requests out.
    queued_us: dict[str, int] = {}
    max_running: int = 0
    max_waiting: int = 0
    max_kv_usage: float = 0.0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    external_tokens: int = 0
    more_first_tokens: int = 0
    own_us: int = 0
    grammar_us: int = 0
    token_gaps: Sketch = field(default_factory=Sketch)
    first_tokens: Sketch = field(default_factory=Sketch)
    ledger: Totals = field(default_factory=Totals)
    # Release 0.1.0 wrote these three in place of `ledger`: what streams waited by `prefill` and
    # `gap`, the size of each such prefill times that wait, and the longest waits.
    delay_us: dict[str, float] = {}
    delaying_tokens_us: float = 0.0
    worst: list[Worst] = []


class StepSums(msgspec.Struct, array_like=True, gc=False):
    """Sums over an engine's steps of about one size. A replay's costs are fitted to these."""

    count: int = 0
    us: int = 0
    decode_tokens: int = 0
    decode_context: int = 0
    prefill_tokens: int = 0
    prefill_attention: int = 0


class SizedSteps(Steps, omit_defaults=True, gc=False):
    """All that is saved of them. Most readers decode only `Steps`, which is quicker."""

    # By ledger/sizes.py's key.
    sizes: dict[int, StepSums] = {}


class HostTimes(msgspec.Struct, omit_defaults=True, gc=False):
    """How the host treated a serving thread while it had work."""

    role: str = ""
    # The time for which the kernel counted waits.
    measured_us: int = 0
    cpu_wait_us: int = 0
    throttled_us: int = 0
    # The wait, or what throttling can have cost this thread if that is more.
    lost_us: int = 0
    suspended_us: int = 0


class GpuTotals(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    # Its DP, PP and TP rank.
    ranks: tuple[int, int, int]
    samples: int = 0
    # The samples in which it had work, and what those showed.
    busy: int = 0
    throttled: int = 0
    clocks_mhz: dict[int, int] = {}
    reasons: dict[str, int] = {}
    max_temperature_celsius: int | None = None
    max_ecc_uncorrected: int | None = None


class Gpus(msgspec.Struct, gc=False):
    by_uuid: dict[str, GpuTotals] = {}


class ApiDelays(msgspec.Struct, omit_defaults=True, gc=False):
    """The waits of tokens in an API server."""

    # What each stream waited beyond the engine's own time between tokens, where that was long.
    added: Sketch = field(default_factory=Sketch)
    max_late_us: int = 0
    ledger: Totals = field(default_factory=Totals)


Summed = TypeVar("Summed", Forwards, Steps, SizedSteps, HostTimes, Gpus, ApiDelays)
_Format = TypeVar("_Format", bound=msgspec.Struct)
TOTALS: dict[str, type[Any]] = {
    layout.RECORDS: Forwards,
    layout.SCHEDULER: SizedSteps,
    layout.HOST: HostTimes,
    layout.GPU: Gpus,
    layout.DELIVERIES: ApiDelays,
}


class Source(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """Whose rows they are. What a series does not say is empty or 0."""

    run: str
    dp_rank: int = 0
    pp_rank: int = 0
    tp_rank: int = 0
    host: str = ""
    pid: int = 0


class Rollup(msgspec.Struct, gc=False):
    format_version: Literal[1]
    series: Literal["records", "scheduler", "host", "gpu", "deliveries"]
    source: Source
    # It counts exactly the rows whose position is above `after`, up to `last`. A position is a
    # record's `forward_index`, a scheduler's `step`, or another row's `monotonic_us`. So a
    # reader knows which raw rows are counted already, whatever the wall clock did.
    after: int
    last: int
    # Its rows began within one period of this length. Several rollups can share a period.
    period_s: int
    # When its first row began and its last ended.
    first_us: int
    last_us: int
    # One of TOTALS, still encoded, as a reader needs only some of them.
    totals: msgspec.Raw

    def read(self, format: type[_Format]) -> _Format:
        return msgspec.json.decode(self.totals, type=format)


_DECODER = msgspec.json.Decoder(Rollup)
_CHECKSUM = b',"crc32":"%08x"}'
_CHECKSUM_BYTES = len(_CHECKSUM % 0)
_LINE_START = re.compile(rb'(?=\{"format_version":\d+,"series":)')
_VERSION = re.compile(rb'\{"format_version":(\d{1,9}),')
DAMAGED, NEWER = "damaged", "newer"


def encode_line(rollup: Rollup) -> bytes:
    """Its last key is a checksum of what precedes it, since a changed digit is still JSON."""
    text = msgspec.json.encode(rollup)[:-1]
    return text + _CHECKSUM % zlib.crc32(text) + b"\n"


def decode_lines(data: bytes) -> Iterator[Rollup | str]:
    """Each rollup of a file, or DAMAGED or NEWER in its place."""
    for line in data.split(b"\n"):
        found = _decode(line)
        if found is DAMAGED:
            # A line that has lost its end must not take the next one with it.
            yield from filter(None, map(_decode, _LINE_START.split(line)))
        elif found:
            yield found


def _decode(line: bytes) -> Rollup | str | None:
    if not (line := line.strip()):
        return None
    version = _VERSION.match(line)
    if version and int(version[1]) > 1:
        return NEWER
    if line[-_CHECKSUM_BYTES:] != _CHECKSUM % zlib.crc32(memoryview(line)[:-_CHECKSUM_BYTES]):
        return DAMAGED
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError:
        return DAMAGED
