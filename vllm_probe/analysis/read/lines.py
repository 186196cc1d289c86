"""The one log reader: a saved log, in any shape, as the lines that the server wrote."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.errors import name_of
from vllm_probe.analysis.read.log_exports import Converter
from vllm_probe.analysis.read.log_wrappers import Collected, Unwrapper, json_value

EVENT_TAG = "[BI100_PROFILE_EVENT] "

# Terminal escapes, also after syslog, an editor or a web form has mangled the ESC.
_ESCAPE = re.compile(
    r"(?:\x1b|#033|\ufffd|\^\[|ESC)\[[0-9;?]*[A-Za-z]| ?\[(?:[01];)?(?:[01]|3[1-79]|90)m(?!s\b)"
)
_RAY_REPEAT = re.compile(r" \[repeated \d+x across cluster\](?: \(Ray deduplicates logs.*)?$")
_HEADER = (
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) (?P<day>\d\d-\d\d) "
    r"(?P<header>\d\d:\d\d:\d\d(?:[.,]\d+)? \[?[^\s\[\]]{1,300}:\d+)\[?\] ?"
)
_PREFIX = re.compile(
    r"\((?:(?P<process>[A-Za-z][^\s]{0,200}(?: rank=\d+| [A-Z]{2,3}\d\w*)?) )?pid=(?P<pid>\d{1,10})"
    r"(?:, ip=[^\s)]{1,64})?\) ?"
    r"|\((?P<daemon>raylet|gcs_server)(?:, ip=[^\s)]{1,64})?\) ?"
    r"|\[rank(?P<rank>\d{1,6})\]: ?"
    r"|\[\d{4}-\d\d-\d\d [\d:.]{8,18}(?: [A-Z]{2}\d+)*? TP(?P<tp>\d{1,6})[ \w]{0,40}\] ?"
    r"|\[?(?P<torch_level>[IWEF])\d{3,4} \d\d:\d\d:\d\d\.\d+ (?:\d+ )?[\w./-]{1,300}:\d+\] ?"
    # VLLM_LOGGING_PREFIX puts a word of the operator's before the level.
    r"|[^\s(]{0,64}?" + _HEADER
)
_STAMP = re.compile(r"(?P<year>\d{4})-(?P<day>\d\d-\d\d)[ T](?P<time>\d\d:\d\d:\d\d)")
# A logging format of the operator's own: a time, a level, and names on either side of that.
_CUSTOM = re.compile(
    rf"""(?!INFO:\ )(?:\[?{_STAMP.pattern}[\d.,:Z+-]{{0,16}}\]?\ )?(?:[-|]\ )?
    (?:(?:\[[\w.:\ -]{{1,100}}\]|[a-z\d_][\w.:-]{{0,100}}|Main\w+)\ +(?:[-|]\ )?){{0,3}}
    \[?(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)
    (?:(?P<basic>:[a-z_][\w.]{{0,100}}:)|(?:\ *\]:?|\ +[-|])\ |\ +)
    (?:\d{{4}}-\d\d-\d\d[\ T][\d:.,]{{8,18}}\ (?:[-|]\ )?)?
    (?:\[?(?P<place>(?:vllm|uvicorn)(?:\.[a-z\d_.:]{{1,200}})?|[\w./]{{1,200}}\.py:\d+)
       (?:\]:?|:|\ [-|])\ (?:[-|]\ )?){{0,2}}""",
    re.VERBOSE,
)
# Where another message begins in the middle of a line: after a progress bar, or a lost newline.
_NEXT_MESSAGE = re.compile(
    r"\((?:Worker|VllmWorker|EngineCore|APIServer|ApiServer|RayWorker)\w{0,64}"
    r"(?: rank=\d+| [A-Z]{2,3}\d\w{0,64})? pid=\d+(?:, ip=[^\s)]{1,64})?\) |" + _HEADER
)
_TP_RANK = re.compile(r"(?:[_ ]TP| rank=)(\d{1,6})")
_TORCH_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}


@dataclass(slots=True)
class LogLine:
    # The message, with its indentation, and without colours, wrappers, prefixes and header.
    text: str
    # The line of the file on which it began, from 1. If `Log.is_document()`, the line of the
    # plain log that the file stands for, so that numbers always rise.
    number: int
    level: str | None = None
    # The pod or container; from journald, the host and unit.
    source: str | None = None
    # Such as `Worker_TP1`.
    process: str | None = None
    pid: int | None = None
    # Where the prefix has only a global rank (`[rank1]:`, `VllmWorker rank=1`), that one.
    tp_rank: int | None = None
    # The time and the place in vLLM's header, such as `03:04:05 [core.py:12`.
    header: str | None = field(default=None, compare=False)
    # The month and day in that header, such as `01-02`.
    day: str | None = field(default=None, compare=False)
    # From a collector's time, which may be in another zone than the header's.
    year: int | None = field(default=None, compare=False)
    # Whether its format is not vLLM's. The further lines of such a message have no level.
    custom: bool = field(default=False, compare=False)

    @property
    def second_of_day(self) -> int | None:
        if self.header is None:
            return None
        hours, minutes, seconds = map(int, self.header[:8].split(":"))
        return 3600 * hours + 60 * minutes + seconds


class Excerpt(NamedTuple):
    """Some of a block's lines, by their place in it, and how many the block has."""

    lines: dict[int, bytes]
    length: int


class Log:
    """A file, a .gz, `-` for standard input, or bytes already in memory. It can be read once.

    A service's export, or a log that runs newest first, is first turned into a plain log. `head`
    and a prefilter get that log's bytes.

    What cannot be read is counted in `damage`, and `advance` is told each time how many more
    bytes have been read. Reading raises InputError if the file cannot be opened or converted.
    """

    def __init__(
        self,
        source: Path | str | bytes,
        damage: Damage | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.damage = Damage() if damage is None else damage
        name = "The log" if isinstance(source, bytes) else name_of(source)
        self._converter = Converter(name, self.damage)
        self._blocks: Iterator[bytes] = (
            self._converter.convert(iter([source]))
            if isinstance(source, bytes)
            else read_blocks(source, self.damage, advance, self._converter.convert)
        )
        self._head = b""
        self._unwrapper = Unwrapper(self.damage)

    @property
    def joining(self) -> bool:
        """Whether a line that a container runtime split is still waiting for its last part."""
        return self._unwrapper.joining

    def head(self, size: int) -> bytes:
        """The first `size` bytes or more, or all of a shorter file. `lines` still gives them."""
        while len(self._head) < size and (block := next(self._blocks, None)) is not None:
            self._head += block
        return self._head

    def is_document(self) -> bool:
        """Whether it is a service's export or runs newest first, and so is held in memory."""
        self.head(1)
        return self._converter.converted

    def lines(
        self, prefilter: Callable[[Iterable[bytes]], Iterable[bytes | Excerpt]] = iter
    ) -> Iterator[LogLine]:
        """Every message that is not blank, oldest first.

        `prefilter` gets the raw bytes first, in blocks of whole lines, and yields those to parse.
        """
        texts = _numbered(prefilter(chain(filter(None, [self._head]), self._blocks)))
        for line, raw in _unwrapped(texts, self._unwrapper):
            for text in line.text.split("\r"):
                if "across cluster]" in text:
                    text, repeats = _RAY_REPEAT.subn("", text)
                    self.damage.repeated_by_ray += repeats
                outer = LogLine("", line.number, source=line.source, year=line.year)
                yield from _messages(text, outer, raw)


def _numbered(blocks: Iterable[bytes | Excerpt]) -> Iterator[tuple[int, str]]:
    first = 1
    for block in blocks:
        if isinstance(block, Excerpt):
            for index, line in block.lines.items():
                yield first + index, line.decode(errors="replace").removesuffix("\r")
            first += block.length
        else:
            for text in block.decode(errors="replace").removesuffix("\n").split("\n"):
                yield first, text.removesuffix("\r")
                first += 1


def _unwrapped(
    texts: Iterable[tuple[int, str]], unwrapper: Unwrapper
) -> Iterator[tuple[Collected, str]]:
    """Each line, and the line of the file that it came out of."""
    for number, text in texts:
        # Compose and stern colour their own prefixes.
        if text.startswith("\x1b"):
            text = _ESCAPE.sub("", text)
        # A copy from k9s has the sides of its window.
        elif text.startswith("│"):
            text = text.strip("│").removeprefix(" ")
        for line in unwrapper.feed(Collected(text, None, number)):
            yield line, text
    yield from ((line, "") for line in unwrapper.finish())


def _messages(text: str, outer: LogLine, raw: str = "", nested: bool = False) -> Iterator[LogLine]:
    record = text.find(EVENT_TAG)
    # A whole record is data, whatever its strings look like.
    whole = record >= 0 and json_value(text[record + len(EVENT_TAG) :]) is not None
    tail = text[record:] if whole else ""
    # A log copied out of a web page has no-break spaces.
    text = _ESCAPE.sub("", text[:record] if whole else text).replace("\xa0", " ")
    start = 0
    while True:
        line = replace(outer)
        start = _take_prefixes(text, start, line)
        if line.level is None and (custom := _CUSTOM.match(text, start)):
            start = _take_custom(custom, raw, line)
        fields = json_value(text[start:]) if text.startswith("{", start) and not nested else None
        if isinstance(fields, dict) and isinstance(fields.get("message"), str):
            yield from _formatted(fields, line)
            return
        following = _NEXT_MESSAGE.search(text, start + 1)
        line.text = (text[start : following.start()] if following else text[start:] + tail).rstrip()
        # A single word in front of the first prefix is the operator's VLLM_LOGGING_PREFIX.
        if line.text and not (following and start == 0 and " " not in line.text):
            yield line
        if not following:
            return
        start = following.start()


def _take_prefixes(text: str, start: int, line: LogLine) -> int:
    """Fill in who wrote the line, and return where its message begins."""
    while match := _PREFIX.match(text, start):
        start = match.end()
        if match["pid"]:
            # The probe's own `(VllmWorkerProcess pid=N)` must not hide the host's better name.
            if line.process is None or match["process"] not in (None, "VllmWorkerProcess"):
                line.process = match["process"]
                rank = _TP_RANK.search(line.process or "")
                line.tp_rank = int(rank[1]) if rank else None
            line.pid = int(match["pid"])
        elif (number := match["rank"] or match["tp"]) and line.tp_rank is None:
            line.tp_rank = int(number)
        line.process = match["daemon"] or line.process
        line.level = match["level"] or _TORCH_LEVELS.get(match["torch_level"]) or line.level
        line.header, line.day = match["header"] or line.header, match["day"] or line.day
    return start


def _take_custom(match: re.Match[str], raw: str, line: LogLine) -> int:
    """The same for a custom format. `raw` still has a time that was taken off as a wrapper."""
    stamp = match if match["time"] else _STAMP.search(raw)
    # A shell script's `[ERROR]` has none of these.
    if not (stamp or match["basic"] or match["place"]):
        return match.start()
    # A launcher that logs vLLM's lines gives them all one level, which is not theirs.
    if _PREFIX.match(match.string, match.end()):
        return _take_prefixes(match.string, match.end(), line)
    if _NEXT_MESSAGE.match(match.string, match.start("level")):
        return match.start()
    line.level, line.custom = match["level"], True
    if stamp:
        line.header = f"{stamp['time']} [{match['place'] or ''}"
        line.day, line.year = stamp["day"], int(stamp["year"])
    return match.end()


def _formatted(fields: dict[str, object], line: LogLine) -> Iterator[LogLine]:
    """The lines in one object from a JSON log formatter."""
    if isinstance(level := fields.get("levelname", fields.get("level")), str):
        line.level = level.upper()
    if isinstance(process := fields.get("processName"), str) and line.process is None:
        line.process = process
        line.tp_rank = int(rank[1]) if (rank := _TP_RANK.search(process)) else None
    if isinstance(pid := fields.get("process"), int):
        line.pid = pid
    for key in ("message", "exc_info", "exception", "stack_info"):
        if isinstance(value := fields.get(key), str):
            for text in value.split("\n"):
                yield from _messages(text, line, nested=True)
