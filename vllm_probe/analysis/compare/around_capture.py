"""Whether a capture left the server slower: similar forwards just after it, against those before.

A server's speed wanders from second to second, by more than its forwards' spread would suggest. So
the time before the capture is cut into stretches as long as the one after it, and a change counts
only beyond what those differ among themselves.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

import msgspec

from vllm_probe.analysis.history.baseline import Baseline, Groups, Kind, percent_range, t99
from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.selection import Period
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.rollups.forwards import NOT_SERVING, Forward, forward_ms
from vllm_probe.rollups.groups import count_forwards

STRETCH_S, BEFORE_S = 3, 60
_STRETCH_US = STRETCH_S * 10**6
_MIN_STRETCHES, _MIN_FORWARDS = 5, 10
# In natural logarithms. No server is known to be steadier than this.
_LEAST_NOISE = 0.01
_RECORD = msgspec.json.Decoder(Record)


@dataclass(frozen=True)
class Usual:
    """The forwards before a capture, and how far one more stretch of them could be expected."""

    groups: Groups
    noise: float

    @classmethod
    def of(cls, forwards: list[Forward], until_us: int) -> "Usual | None":
        """None if too few stretches have forwards that are like the others'."""
        by_stretch: dict[int, list[Forward]] = {}
        for forward in forwards:
            number = (until_us - forward[0].time_unix_us) // _STRETCH_US
            by_stretch.setdefault(number, []).append(forward)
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

    def judge(self, forwards: list[Forward]) -> Row | None:
        """The change of one stretch's forwards. None if too few of them are like the usual."""
        change = Baseline(self.groups).change(_groups(forwards))
        if min(change.base_forwards, change.new_forwards) < _MIN_FORWARDS:
            return None
        noise = max(change.margin, self.noise + change.doubt)
        percent, low, high = percent_range(change.ratio, noise)
        return {
            "verdict": "slower" if low > 0 else "faster" if high < 0 else "within_noise",
            "change_percent": percent,
            "low_percent": low,
            "high_percent": high,
            "forwards_before": change.base_forwards,
            "forwards_after": change.new_forwards,
        }


def read_forwards(files: list[Path], period: Period) -> list[Forward]:
    """The automatic records in these files whose forwards began in a period."""
    forwards = []
    for line in _recent_lines(files, period.first_us):
        with suppress(ValueError, msgspec.DecodeError):
            record = _RECORD.decode(line)
            began_us = record.metadata.get("time_unix_us")
            if isinstance(began_us, int) and period.first_us <= began_us < period.last_us:
                forwards.append((msgspec.convert(record.metadata, Metadata), record))
    return forwards


def by_host_time(forwards: list[Forward]) -> list[Forward]:
    """The same forwards, as the host spent them. A tracer slows launches, which a GPU can hide."""
    replace = msgspec.structs.replace
    return [
        (
            facts,
            replace(
                record,
                regions={n: replace(r, total_ms=r.host_ms or 0) for n, r in record.regions.items()},
            ),
        )
        for facts, record in forwards
    ]


def _recent_lines(files: list[Path], since_us: int) -> Iterator[bytes]:
    for path in files:
        # A file that has just been packed has another name, under which it is read.
        with suppress(OSError):
            if path.stat().st_mtime < since_us / 1e6:
                continue
        for block in read_saved_blocks(path, Damage()):
            yield from block.splitlines()


def _groups(forwards: list[Forward]) -> Groups:
    groups = Groups()
    for facts, record in forwards:
        has_batch = facts.decode_tokens or facts.prefill_tokens
        if has_batch and facts.phase not in NOT_SERVING and (ms := forward_ms(record.regions)):
            kind = Kind(facts.phase, facts.detail, facts.pp_rank)
            count_forwards(groups.setdefault(kind, {}), facts, [ms])
    return groups
