"""A plain vLLM log: its periodic statistics, for each pod, start and engine."""

import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.lines import Excerpt, Log, LogLine
from vllm_probe.analysis.read.pipes import PROBE_MARKS
from vllm_probe.analysis.read.selection import ALL_TIME, Period
from vllm_probe.analysis.vllm_stats.limits import Queue
from vllm_probe.analysis.vllm_stats.load import Load, Reading, Sums
from vllm_probe.analysis.vllm_stats.log_start import PLATFORM, LogStart

_FIELD = re.compile(r"(?:^|[,:] )([A-Za-z][A-Za-z -]{0,40}): (\d{1,12}(?:\.\d+)?)")
# People cut the throughputs off when they share a log.
_STATISTICS = re.compile(
    r"(?:Engine (\d+): |(\d+) Engines Aggregated: )?(?:Avg prompt throughput: |Running: \d+ reqs)"
)
_POSITIONS = re.compile(r"Per-position acceptance rate: ((?:\d\.\d+(?:, )?)+)")
_OLD_HITS = re.compile(r"Prefix cache hit rate: GPU: (\d+(?:\.\d+)?)%")
_OLD_PREEMPTIONS = re.compile(r"Sequence group .* total_num_cumulative_preemption=(\d{1,12})")
_RATES = {"Avg prompt throughput": "prompt_tokens", "Avg generation throughput": "output_tokens"}
_USUAL_INTERVAL_S = 10
# A start's first line comes no longer than this before its version and flags.
_IMPORTS_S = 300
_HALF_YEAR_S = 183 * 86_400
_MAX_STARTS, _MAX_SOURCES = 50, 1000
_TAIL_LINES = 20_000

# A block of 128 KiB is parsed whole if it is among these first or last, or follows a start.
_WHOLE_BLOCKS = 8
_STARTS = (b"non-default args: ", b"API server version ")
_WANTED = (
    *(b", Running: ", b"SpecDecoding metrics: ", b"compilation during inference"),
    *(b"total_num_cumulative_preemption", b"Prefix cache hit rate: GPU"),
)
# After so many readings, only a few of each block's are parsed, and stand for the rest.
_ALL_READINGS, _READINGS_A_BLOCK = 20_000, 4


class HasRecordsError(Exception):
    """The log has the probe's own lines, which say more."""


@dataclass
class _Engine:
    load: Load
    last_s: float | None = None
    gap_s: float = _USUAL_INTERVAL_S
    last_text: str = ""


@dataclass
class Start:
    """One start of one pod's server."""

    facts: LogStart
    engines: dict[str, _Engine] = field(default_factory=dict)
    # Lines about drafts and preemptions do not name their engine, and follow its statistics.
    latest: Load | None = None
    hit_share: float | None = None
    preemptions: int = 0
    platform_s: float | None = None


class PlainLog:
    """Raises HasRecordsError as soon as it meets a line of the probe's."""

    def __init__(
        self, path: Path, period: Period = ALL_TIME, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        self.damage, self._period = Damage(), period
        self.starts: dict[str | None, deque[Start]] = {}
        # The log's end, where a failure would be.
        self.tail: deque[LogLine] = deque(maxlen=_TAIL_LINES)
        self.held: Period | None = None
        self.is_sampled = False
        self._readings, self._stands_for = 0, 1.0
        self._last_s: float | None = None
        log = Log(path, self.damage, advance)
        for line in log.lines(self._thinned):
            self._feed(line)

    def _thinned(self, blocks: Iterable[bytes]) -> Iterator[bytes | Excerpt]:
        held, whole_left, draw = deque[bytes](), _WHOLE_BLOCKS, random.Random(0)
        for block in blocks:
            if any(mark in block for mark in PROBE_MARKS):
                raise HasRecordsError
            held.append(block)
            if any(mark in block for mark in _STARTS):
                whole_left = _WHOLE_BLOCKS
            if whole_left:
                whole_left -= 1
                self._stands_for = 1
                while held:
                    yield held.popleft()
            elif len(held) > _WHOLE_BLOCKS:
                yield self._excerpt(held.popleft(), draw)
        self._stands_for = 1
        yield from held

    def _excerpt(self, block: bytes, draw: random.Random) -> Excerpt:
        """Its lines are numbered from its start, as no message quotes one."""
        first, size, self._stands_for = 0, len(block), 1
        is_enough = self._readings > _ALL_READINGS and self._period == ALL_TIME
        if is_enough and (count := block.count(_WANTED[0])) > _READINGS_A_BLOCK:
            self._stands_for, self.is_sampled = count / _READINGS_A_BLOCK, True
            size = round(size / self._stands_for)
            first = draw.randrange(len(block) - size + 1)
        places = sorted(p for text in _WANTED for p in _places(block, text, first, first + size))
        starts = dict.fromkeys(block.rfind(b"\n", 0, place) + 1 for place in places)
        lines = (block[start : block.find(b"\n", start)] for start in starts)
        return Excerpt(dict(enumerate(lines)), block.count(b"\n"))

    def _feed(self, line: LogLine) -> None:
        text, time_s = line.text, self._time_of(line)
        self.tail.append(line)
        if line.source not in self.starts:
            if len(self.starts) >= _MAX_SOURCES:
                return
            self.starts[line.source] = deque([Start(LogStart())], _MAX_STARTS)
        starts = self.starts[line.source]
        start = starts[-1]
        if match := _STATISTICS.search(text):
            start.facts.is_ready = True
            self._read_statistics(start, match, text, time_s)
        elif "SpecDecoding metrics: " in text:
            if start.latest:
                start.latest.count({k: v * self._stands_for for k, v in _drafts(text).items()})
        elif match := _OLD_HITS.match(text):
            start.hit_share = min(1, float(match[1]) / 100)
        elif match := _OLD_PREEMPTIONS.match(text):
            if start.latest:
                start.latest.count({"preemptions": max(0, int(match[1]) - start.preemptions)})
            start.preemptions = int(match[1])
        else:
            if PLATFORM.match(text) and not _is_recent(start.platform_s, time_s):
                start.platform_s = time_s
            if start.facts.is_ended_by(text):
                is_its_own = start.facts.is_ready and _is_recent(start.platform_s, time_s)
                starts.append(start := Start(LogStart(start.platform_s if is_its_own else time_s)))
            was_ready = start.facts.is_ready
            if time_s and not was_ready:
                start.facts.began_s = min(start.facts.began_s or time_s, time_s)
            start.facts.feed(text, time_s)
            # Its own workers detect the platform too.
            if start.facts.is_ready and not was_ready:
                start.platform_s = None

    def _read_statistics(
        self, start: Start, match: re.Match[str], text: str, time_s: float | None
    ) -> None:
        figures = {name: float(value) for name, value in _FIELD.findall(text[match.start() :])}
        waiting = figures.get("Waiting", figures.get("Pending"))
        usages = (value for name, value in figures.items() if name.endswith("KV cache usage"))
        start.latest = None
        # A torn line, or one from outside the period.
        if waiting is None or "Running" not in figures or (usage := next(usages, None)) is None:
            return
        if time_s and not self._period.overlaps(round(1e6 * time_s), round(1e6 * time_s)):
            return
        name = match[1] or ""
        if name not in start.engines:
            start.engines[name] = _Engine(Load(start.facts.flags, None, start.facts.lists_flags))
        engine = start.engines[name]
        # A collector may deliver a line twice.
        if time_s and (time_s, text) == (engine.last_s, engine.last_text):
            return
        # An idle server logs nothing, so one long gap is not the interval.
        gap_s = time_s - engine.last_s if time_s and engine.last_s else 0
        gap_s = gap_s if gap_s > 0 else engine.gap_s
        seconds = min(gap_s, engine.gap_s + 1) * self._stands_for
        engine.last_s, engine.gap_s, engine.last_text = time_s, gap_s, text
        counts = {own: seconds * figures[name] for name, own in _RATES.items() if name in figures}
        counts |= {"preemptions": figures["Preemptions"]} if "Preemptions" in figures else {}
        each, swapped = max(1, int(match[2] or 1)), figures.get("Swapped", 0)
        queue = Queue(
            figures["Running"] / each,
            (waiting + swapped) / each,
            min(1, usage / 100),
            min(waiting, figures.get("Deferred", 0)) / each,
            swapped,
        )
        hits = figures.get("Prefix cache hit rate")
        share = start.hit_share if hits is None else min(1, hits / 100)
        engine.load.add(Reading(time_s, seconds, counts, queue, share))
        start.latest = engine.load
        self._readings += 1

    def _time_of(self, line: LogLine) -> float | None:
        """vLLM logs no year and no zone. The year is the latest that fits, and the zone UTC."""
        if line.day is None or (second := line.second_of_day) is None:
            return None
        near_s = self._last_s or time.time() - _HALF_YEAR_S + 86_400
        if (day_s := _day_s(line.day, line.year, int(near_s // 86_400))) is None:
            return None
        self._last_s = time_s = day_s + second
        first_us, last_us = self.held or (10**6 * time_s, 0)
        self.held = Period(min(first_us, 10**6 * time_s), max(last_us, 10**6 * time_s))
        return time_s


@lru_cache(64)
def _day_s(day: str, year: int | None, near_day: int) -> int | None:
    near_s, found = 86_400 * near_day, []
    near_year = year or datetime.fromtimestamp(near_s, timezone.utc).year
    for each in [year] if year else range(near_year - 4, near_year + 2):
        try:
            found.append(datetime(each, int(day[:2]), int(day[3:]), tzinfo=timezone.utc))
        except ValueError:
            continue
    return min((int(d.timestamp()) for d in found), key=lambda s: abs(s - near_s), default=None)


def _is_recent(earlier_s: float | None, time_s: float | None) -> bool:
    return bool(earlier_s and time_s and 0 <= time_s - earlier_s <= _IMPORTS_S)


def _places(block: bytes, text: bytes, first: int, end: int) -> Iterator[int]:
    place = first - 1
    while (place := block.find(text, place + 1, end + len(text) - 1)) >= 0:
        yield place


def _drafts(text: str) -> Sums:
    """The line has no number of drafts, but that follows from the rates by position."""
    figures = {name: float(value) for name, value in _FIELD.findall(text)}
    if not ({"Accepted", "Drafted"} <= figures.keys() and (found := _POSITIONS.search(text))):
        return {}
    shares = list(map(float, re.findall(r"[\d.]+", found[1])))
    accepted, drafted = figures["Accepted"], figures["Drafted"]
    drafts = accepted / sum(shares) if sum(shares) else drafted / len(shares)
    by_position = {f"accepted_at_{n}": drafts * share for n, share in enumerate(shares)}
    return {"drafts": drafts, "drafted_tokens": drafted, "accepted_tokens": accepted} | by_position
