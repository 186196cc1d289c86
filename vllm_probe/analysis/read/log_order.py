"""Tells a log that runs newest first from its first lines, and turns it round."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

_Time = TypeVar("_Time", int, bytes)

_CLOCK = rb"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_ISO = rb"\d{4}-\d\d-\d\d[T ]" + _CLOCK
# A collector's time: first on the line, or a field of the line's JSON. Syslog's month is left
# out, since it does not sort.
_STAMP = re.compile(
    rb"(?:\[pod/\S+ |\[|[A-Z][a-z]{2} )?(%b)|[^\s\[({]{1,10} ([ \d]\d %b)|(\d{10}\.\d{6}) "
    rb'|\{.*?"(?:__REALTIME_TIMESTAMP|@?timestamp|asctime)" ?: ?"?(%b|\d{10,19})'
    % (_ISO, _CLOCK, _ISO)
)
_HEADER_TIME = re.compile(rb"(?:DEBUG|INFO|WARNING|ERROR) (\d\d-\d\d %b)" % _CLOCK)
_TRACEBACK = b"Traceback (most recent call last):"
_FRAME = re.compile(rb'File \\*"')
# Pieces of a log that were pasted out of order make its time fall once or twice.
_ENOUGH_FALLS = 3


def falls_and_rises(times: Sequence[_Time]) -> tuple[int, int]:
    return sum(a > b for a, b in pairwise(times)), sum(a < b for a, b in pairwise(times))


def is_newest_first(head: bytes) -> bool:
    lines = head.split(b"\n")
    falls, rises = by_collector = falls_and_rises(_stamps(lines))
    if not any(by_collector):
        falls, rises = falls_and_rises(_HEADER_TIME.findall(head))
    if falls >= _ENOUGH_FALLS or rises:
        return falls >= 4 * rises
    # The times say little, but a traceback has its frames below its first line.
    if any(by_collector):
        lines = list(filter(_STAMP.match, lines))
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    if any(_FRAME.search(line) for index in starts for line in lines[index : index + 5]):
        return False
    return any(by_collector) or any(index and _FRAME.search(lines[index - 1]) for index in starts)


def turned_round(log: bytes, head: bytes) -> list[bytes]:
    """Its lines, last first. Below a collector's time, one message may go on for several."""
    lines = log.removesuffix(b"\n").split(b"\n")
    if not _stamps(head.split(b"\n")):
        return lines[::-1]
    turned: list[bytes] = []
    end = len(lines)
    for index in reversed(range(end)):
        if not index or _STAMP.match(lines[index]):
            turned += lines[index:end]
            end = index
    return turned


def _stamps(lines: list[bytes]) -> list[bytes]:
    """The collector's times, unless too few lines have one for there to be a collector."""
    stamps = [match[match.lastindex or 0] for match in map(_STAMP.match, lines) if match]
    return stamps if 2 * len(stamps) > sum(map(bool, lines)) else []
