"""Whether a capture left the server slower: similar forwards just after it, against those before.

A server's speed wanders from second to second, by more than its forwards' spread would suggest. So
the time before the capture is cut into stretches as long as the one after it, and a change counts
only beyond what those differ among themselves.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

import msgspec

from vllm_probe.analysis.history.baseline import Baseline, Groups, Kind, percent_range, t99
from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats.names import EXECUTE, MODEL, SAMPLE, SERVING_PHASES
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.rollups.forwards import forward_ms
from vllm_probe.rollups.groups import count_forwards

STRETCH_S, BEFORE_S = 3, 60
_STRETCH_US = STRETCH_S * 10**6
_MIN_STRETCHES, _MIN_FORWARDS = 5, 10
# In natural logarithms. No server is known to be steadier than this.
_LEAST_NOISE = 0.01
_RECORD = msgspec.json.Decoder(Record)

# A forward, and its time.
Timed = tuple[Metadata, float]


class SpeedChange(msgspec.Struct):
    # `slower`, `faster` or `within_noise`.
    verdict: str
    change_percent: float
    low_percent: float
    high_percent: float
    forwards_before: int
    forwards_after: int


@dataclass(frozen=True)
class Usual:
    """The forwards before a capture, and how far one more stretch of them could be expected."""

    groups: Groups
    noise: float

    @classmethod
    def of(cls, forwards: list[Timed], until_us: int) -> "Usual | None":
        """None if too few stretches have forwards that are like the others'."""
        by_stretch = defaultdict(list)
        for facts, ms in forwards:
            by_stretch[(until_us - facts.time_unix_us) // _STRETCH_US].append((facts, ms))
        stretches = list(map(_groups, by_stretch.values()))
        pooled, logs = Groups.pooled(stretches), []
        for own in stretches:
            pooled.add(own, -1)
            change = Baseline(pooled).change(own)
            pooled.add(own)
            if change.new_forwards >= _MIN_FORWARDS:
                logs.append(math.log(change.ratio))
        if len(logs) < _MIN_STRETCHES:
            return None
        return cls(pooled, max(_LEAST_NOISE, t99(len(logs) - 1) * stdev(logs)))

    def judge(self, forwards: list[Timed]) -> SpeedChange | None:
        """The change of one stretch's forwards. None if too few of them are like the usual."""
        change = Baseline(self.groups).change(_groups(forwards))
        if min(change.base_forwards, change.new_forwards) < _MIN_FORWARDS:
            return None
        noise = max(change.margin, self.noise + change.doubt)
        percent, low, high = percent_range(change.ratio, noise)
        verdict = "slower" if low > 0 else "faster" if high < 0 else "within_noise"
        return SpeedChange(verdict, percent, low, high, change.base_forwards, change.new_forwards)


def read_forwards(files: list[Path], period: Period) -> tuple[list[Timed], list[Timed]]:
    """The forwards that began in a period, with their times and with their times on the host.

    A tracer slows launches, which a GPU can hide.
    """
    forwards, on_host = [], []
    for line in _recent_lines(files, period.first_us):
        with suppress(ValueError, msgspec.DecodeError):
            record = _RECORD.decode(line)
            facts, regions = msgspec.convert(record.metadata, Metadata), record.regions
            if period.first_us <= facts.time_unix_us < period.last_us:
                outermost = regions.keys() & {EXECUTE, SAMPLE} or regions.keys() & {MODEL}
                forwards.append((facts, forward_ms(regions) or 0))
                on_host.append((facts, sum(regions[name].host_ms or 0 for name in outermost)))
    return forwards, on_host


def _recent_lines(files: list[Path], since_us: int) -> Iterator[bytes]:
    for path in files:
        # A file that has just been packed has another name, under which it is read.
        with suppress(OSError):
            if path.stat().st_mtime < since_us / 1e6:
                continue
        for block in read_saved_blocks(path, Damage()):
            yield from block.splitlines()


def _groups(forwards: list[Timed]) -> Groups:
    groups = Groups()
    for facts, ms in forwards:
        if ms and facts.phase in SERVING_PHASES:
            kind = Kind(facts.phase, facts.detail, facts.pp_rank)
            count_forwards(groups.setdefault(kind, {}), facts, [ms])
    return groups
