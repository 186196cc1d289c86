"""Finds stalls in a log: asyncio's slow-callback lines, GC lines, and the probe's own rows.

A callback's arguments, result and exception may be somebody's prompt. Only names and places are
taken from a line.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.lines import Log, LogLine
from vllm_probe.analysis.stalls.places import Found
from vllm_probe.formats import layout
from vllm_probe.formats.reading import NewerFormatError, UnreadableError, parse_saved
from vllm_probe.formats.stall import Stall
from vllm_probe.stacks import shorten
from vllm_probe.stalls.pause import GARBAGE_COLLECTION

_EXECUTING = "Executing <"
_TOOK = re.compile(r"> took (\S{1,40}) seconds")
_GC = re.compile(
    r"Garbage collection gen=(?P<gen>\d) collected=\S{1,20} took (?P<s>\S{1,40}) seconds"
    r"|GC took (?P<ms>\S{1,40})ms to complete\..{1,100}? in GC generation (?P<generation>\d)"
)
_NUMBER = re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?(?:e-[0-9]{1,2})?")
_NAME = r"(?:[^\W\d]\w*|<\w+>)(?:\.(?:\w+|<\w+>))*"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TASK = re.compile(
    rf"\w+ \w+ (?:name=(?:{_QUOTED}) )?coro=<<?(?P<name>{_NAME})"
    r"(?:\(\) (?:running|done|created|suspended)?,? ?(?:defined )?at (?P<place>[^>]*?>?:\d+)>)?"
)
_HANDLE = re.compile(
    r"(?:Timer)?Handle (?:cancelled ?)?(?:when=\S+ )?(?:functools\.partial\()*"
    rf"(?:<(?:function |bound method |built-in \w+ |(?=[\w.]+ )))?(?P<name>{_NAME})?"
)
_PLACE = re.compile(r"""[^'"]{1,1000}:\d+""")
# Another service's own prefix, such as gunicorn's `[123]`.
_PID = re.compile(r"\[(\d{1,7})\]|\b(?:pid|process)[=: ] ?(\d{1,7})\b", re.IGNORECASE)
_CLOCK = re.compile(rb"(?<![\d.])(\d\d):(\d\d):(\d\d)([.,]\d+)?")
_UNKNOWN = "unknown"
# asyncio prints three decimals, so a collection can look longer than the stall around it.
_ROUNDING_S = Decimal("0.001")
# While a callback blocks a loop, only it can log. With no times, more lines than this between a
# collection and a stall mean that the loop ran.
_MAX_LINES_IN_STALL = 20
_DAY_S = 86_400


class _Time(NamedTuple):
    of_day_s: float
    resolution_s: float


class _Collection(NamedTuple):
    stall: Found
    line: int
    time: _Time | None


@dataclass
class _Process:
    lines: int = 0
    collections: deque[_Collection] = field(default_factory=deque)
    # The name and place from an `Executing` line whose repr goes on over further lines.
    unfinished: tuple[str, str] | None = None


class StallReader:
    def __init__(self, threshold_s: float) -> None:
        self.damage = Damage()
        self.lines = 0
        self.skipped = 0
        self._threshold_s = Decimal(repr(threshold_s))
        self._seen: set[tuple[object, ...]] = set()

    def read(self, path: Path) -> Iterator[Found]:
        """The stalls that reach the threshold, and the collections outside any stall that do."""
        return (stall for stall in self._all(path) if stall.seconds >= self._threshold_s)

    def _all(self, path: Path) -> Iterator[Found]:
        own_file = path.match(f"{layout.STALLS}-*.jsonl*")
        times: dict[int, _Time] = {}
        processes: dict[tuple[object, ...], _Process] = {}
        for line in Log(path, self.damage).lines(lambda blocks: _note_times(blocks, times)):
            self.lines += 1
            # By its keys as well as by the file's name, since it may come on standard input.
            if own_file or (line.text[0] == "{" and '"coroutine":' in line.text):
                yield from self._saved(line, path)
                continue
            process = processes.setdefault(_writer(line), _Process())
            process.lines += 1
            yield from self._logged(line.text, process, times.pop(line.number, None))
        for process in processes.values():
            self.skipped += process.unfinished is not None
            yield from (each.stall for each in process.collections)

    def _saved(self, line: LogLine, path: Path) -> Iterator[Found]:
        try:
            saved = parse_saved(Stall, line.text)
        except NewerFormatError:
            raise InputError(
                f"{path}, line {line.number}, is in a newer format. Upgrade vllm-probe."
            ) from None
        except UnreadableError:
            self.skipped += 1
            return
        identity = (saved.run, saved.process.host, saved.process.pid, saved.time_unix_us)
        if not 0 <= saved.seconds < 1e9:
            self.skipped += 1
        elif (key := (*identity, saved.kind, saved.where)) not in self._seen:
            self._seen.add(key)
            yield Found.of(saved)

    def _logged(self, text: str, process: _Process, time: _Time | None) -> Iterator[Found]:
        start = text.find(_EXECUTING)
        if start >= 0 or process.unfinished:
            took = _took(text)
            if start >= 0:
                self.skipped += process.unfinished is not None
                body = text[start + len(_EXECUTING) : took.start() if took else None]
                process.unfinished = _identify(body, whole=took is not None)
            if took and process.unfinished:
                named, process.unfinished = process.unfinished, None
                if (seconds := self._seconds(took[1])) is not None:
                    yield from self._match_gc(Found("event_loop", *named, seconds), process, time)
            if took or start >= 0:
                return
        if (gc := _GC.search(text)) and (seconds := self._seconds(gc["s"] or gc["ms"])):
            where = f"gen={gc['gen'] or gc['generation']}"
            stall = Found("gc", GARBAGE_COLLECTION, where, seconds if gc["s"] else seconds / 1000)
            process.collections.append(_Collection(stall, process.lines, time))
            if len(process.collections) > 1000:
                yield process.collections.popleft().stall

    def _seconds(self, text: str) -> Decimal | None:
        if _NUMBER.fullmatch(text):
            return Decimal(text)
        self.skipped += 1
        return None

    def _match_gc(self, stall: Found, process: _Process, time: _Time | None) -> Iterator[Found]:
        """Yield the earlier collections, then the stall, under GC's name if GC explains it."""
        inside: list[Found] = []
        rest = stall.seconds
        while process.collections:
            last = process.collections[-1]
            if time and last.time:
                ago_s = (time.of_day_s - last.time.of_day_s + 1) % _DAY_S - 1
                slack_s = max(time.resolution_s, last.time.resolution_s)
                recent = ago_s <= float(stall.seconds) + slack_s
            else:
                recent = process.lines - last.line - len(inside) <= _MAX_LINES_IN_STALL
            if not recent or last.stall.seconds > rest + _ROUNDING_S:
                break
            rest -= last.stall.seconds
            inside.append(process.collections.pop().stall)
        yield from (each.stall for each in process.collections)
        process.collections.clear()
        if inside and rest < self._threshold_s:
            stall = max(inside, key=lambda each: each.seconds)._replace(seconds=stall.seconds)
        yield stall


def _took(text: str) -> re.Match[str] | None:
    """Match the `took N seconds` that ends asyncio's message, not one quoted in a result."""
    took = _TOOK.match(text, max(text.rfind("> took "), 0))
    if took is None or text[took.end() :][:1] in ("", '"'):
        return took
    # Some formatters add fields after the message.
    head, _, created = text[: took.start()].rpartition(" created at ")
    return took if head and _PLACE.fullmatch(created) else None


def _writer(line: LogLine) -> tuple[object, ...]:
    if line.pid is not None or line.tp_rank is not None:
        return line.source, line.pid, line.tp_rank
    prefix = re.split(r"Executing <|Garbage collection|GC took", line.text[:200], maxsplit=1)[0]
    pid = _PID.search(prefix)
    return line.source, int(pid[1] or pid[2]) if pid else None, None


def _identify(body: str, whole: bool) -> tuple[str, str] | None:
    """The name and place in a task's or handle's repr; None for any other `Executing <`."""
    # Both are read from the end, past the arguments, which can imitate them.
    head, _, created = body.rpartition(" created at ")
    if not (whole and head and _PLACE.fullmatch(created)):
        head, created = body, _UNKNOWN
    if task := _TASK.match(body[:5000]):
        return task["name"], shorten(task["place"] or created)
    if handle := _HANDLE.match(body[:5000]):
        _, found, defined = head.rpartition(") at ")
        place = defined if whole and found and _PLACE.fullmatch(defined) else created
        return handle["name"] or _UNKNOWN, shorten(place)
    return (_UNKNOWN, shorten(created)) if whole else None


def _note_times(blocks: Iterable[bytes], times: dict[int, _Time]) -> Iterator[bytes]:
    """Passes the blocks on, noting the time of day on each `took` line, which parsing strips."""
    first = 1
    for block in blocks:
        if b" took " in block:
            for number, line in enumerate(block.split(b"\n"), first):
                if b" took " not in line:
                    continue
                # A collector's time is the better one: in JSON it comes last, otherwise first.
                in_json = line.startswith(b"{")
                clocks = _CLOCK.findall(line if in_json else line[:200].split(b"Executing")[0])
                if clocks:
                    hours, minutes, seconds, fraction = clocks[-1 if in_json else 0]
                    whole_s = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
                    part_s = float(b"0." + fraction[1:])
                    times[number] = _Time(whole_s + part_s, 0.05 if fraction else 1.0)
        first += block.count(b"\n")
        yield block
