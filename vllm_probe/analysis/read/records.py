"""Finds the records in a file or log, and passes them on as JSON lines for DuckDB to parse."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from io import BytesIO
from itertools import islice
from pathlib import Path

import msgspec

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.errors import STDIN
from vllm_probe.analysis.read.failures import LoggedFailures
from vllm_probe.analysis.read.lines import EVENT_TAG, Log, LogLine
from vllm_probe.analysis.read.log_wrappers import json_value

_RECORD_START = EVENT_TAG.encode() + b"{"
_SCHEMA = re.compile(rb'"bi100-profile-event-v\d+"')
_CLOCK = re.compile(rb"\d\d:\d\d:\d\d(?:\.\d+)?")
_TIMER = re.compile(r"\[BI100_PROFILE\] (?:([A-Za-z][\w.-]{0,63}) (\d{1,12}(?:\.\d+)?) ms$)?")
_TIMER_TORN = re.compile(r"\[BI100_PROFILE\] [\w.-]+ [\d.]+(?: m|\s*ms.+)?$")
# vLLM's older engine runs rank 0 in the driver, and each other rank in a process with such a name.
_WORKERS_BESIDE_DRIVER = ("VllmWorkerProcess", "RayWorkerWrapper")
_LARGE_BYTES = 8 * 1024 * 1024
_NOON = b"12:00:00"
_SPACE = ord(" ")
_MAX_HEADS, _MAX_HEAD_BYTES = 4096, 1000


class Writer(msgspec.Struct, frozen=True):
    """Where a record came from. Hand-flushed records have nothing else to tell them apart."""

    file: int
    # From a log line, not from a file of records.
    logged: bool
    source: str | None
    pid: int | None
    # One of a driver's workers, whose timer lines do not say which rank it is.
    beside_driver: bool = False


class _DockerLine(msgspec.Struct):
    log: str


_DOCKER = msgspec.json.Decoder(_DockerLine)


@dataclass
class RecordFinder:
    # Takes whole lines, and the writer of those that have no `_writer` key.
    emit: Callable[[bytes, int], None]
    damage: Damage = field(default_factory=Damage)
    # Numbered from 0, in the order met.
    writers: dict[Writer, int] = field(default_factory=dict)
    logs: list[Path] = field(default_factory=list)
    # Records too damaged to hand on.
    torn: int = 0
    logged: LoggedFailures = field(default_factory=LoggedFailures)

    def read(
        self, path: Path, file: int, folder: str | None, advance: Callable[[int], None]
    ) -> None:
        log = Log(path, self.damage, advance)
        bare = self.file_writer(file, folder)
        named_jsonl = ".jsonl" in path.suffixes and not log.is_document()
        quick_pass = partial(self._quick_pass, log, named_jsonl, file, bare)
        for line in log.lines(quick_pass):
            self._emit_from(line, file, bare)
        if any(writer.logged for writer in islice(self.writers, bare, None)):
            self.logs.append(path)

    def file_writer(self, file: int, folder: str | None) -> int:
        return self._number(Writer(file, False, folder, None))

    def _number(self, writer: Writer) -> int:
        return self.writers.setdefault(writer, len(self.writers))

    def _emit_whole(self, block: bytes, writer: int) -> None:
        """Emit the lines that are not torn. DuckDB before 2.0 loses the line after a torn one."""
        if not all(line.endswith(b"}\n") for line in BytesIO(block)):
            lines = [line for line in map(bytes.strip, BytesIO(block)) if line]
            whole = [line + b"\n" for line in lines if line.endswith(b"}")]
            self.torn += len(lines) - len(whole)
            block = b"".join(whole)
        self.emit(block, writer)

    def _opening(self, file: int, line: LogLine, beside_driver: bool = False) -> bytes:
        writer = Writer(file, True, line.source, line.pid, beside_driver)
        return b'{"_writer":%d,' % self._number(writer)

    def _emit_from(self, line: LogLine, file: int, bare: int) -> None:
        before, *records = line.text.split(EVENT_TAG.rstrip())
        if len(records) > 1 and json_value(whole := line.text.partition(EVENT_TAG)[2]):
            records = [whole]
        for record in map(str.strip, records):
            if record.startswith("{"):
                self._emit_whole(self._opening(file, line) + record[1:].encode() + b"\n", bare)
            # A message may mention the tag, but only a record begins with it.
            elif not before:
                self.torn += 1
        if records:
            return
        if before.startswith("{") and _SCHEMA.search(encoded := before.encode()):
            self._emit_whole(encoded + b"\n", bare)
        elif (timer := _TIMER.search(before)) and timer[1]:
            regions = {timer[1]: {"count": 1, "total_ms": float(timer[2])}}
            fields = {"_timer": True, "tp_rank": line.tp_rank, "regions": regions}
            beside_driver = line.tp_rank is None and line.process in _WORKERS_BESIDE_DRIVER
            opening = self._opening(file, line, beside_driver)
            self.emit(opening + msgspec.json.encode(fields)[1:] + b"\n", bare)
        elif timer and _TIMER_TORN.search(before):
            self.torn += 1

    def _quick_pass(
        self, log: Log, named_jsonl: bool, file: int, bare: int, blocks: Iterable[bytes]
    ) -> Iterator[bytes]:
        """Emit the records that lie whole on a line, and yield the other lines.

        The full reader costs more than parsing the record does. Here it reads each distinct
        beginning of a line once.
        """
        # Heads differ mostly in their time, and those of one second not at all.
        read_head = lru_cache(_MAX_HEADS)(partial(self._opening_after, file))
        opening_after = lru_cache(_MAX_HEADS)(lambda head: read_head(_CLOCK.sub(_NOON, head)))
        jsonl = joining = False
        for block in blocks:
            jsonl = b"[BI100_PROFILE" not in block and (
                jsonl or ((named_jsonl or block.startswith(b"{")) and bool(_SCHEMA.search(block)))
            )
            if jsonl:
                self._emit_whole(block, bare)
                continue
            self.logged.add(block)
            found: list[bytes] = []
            in_docker = block.startswith(b'{"log":')
            for line in BytesIO(block):
                head, _, rest = (_docker_text(line) if in_docker else line).partition(_RECORD_START)
                # A header or a tag inside the record, each ending in "] ", is a second message.
                if (
                    rest.endswith((b"}\n", b"}\r\n"))
                    and (_SPACE not in rest or b"] " not in rest)
                    and not joining
                    and len(head) <= _MAX_HEAD_BYTES
                    and (opening := opening_after(head))
                ):
                    found += opening, rest
                    continue
                if found:
                    self.emit(b"".join(found), bare)
                    found = []
                yield line
                joining = log.joining
            self.emit(b"".join(found), bare)

    def _opening_after(self, file: int, head: bytes) -> bytes | None:
        """How to mark a record that follows `head`, or None if it needs the full reader."""
        # JSON is escaped, and CRI's P is a part.
        if re.search(rb'[{"]|std(?:out|err) P ', head):
            return None
        lines = list(Log(head + _RECORD_START + b"}").lines())
        alone = len(lines) == 1 and lines[0].text == EVENT_TAG + "{}"
        return self._opening(file, lines[0]) if alone else None


def torn_lines_if_plain(path: Path) -> int | None:
    """For a large file of plain records, 1 if its last line is torn and 0 if not. Else None."""
    try:
        if str(path) == STDIN or not path.is_file() or path.stat().st_size < _LARGE_BYTES:
            return None
        with path.open("rb") as file:
            first = file.readline(_LARGE_BYTES)
            file.seek(-64, os.SEEK_END)
            end = file.read().rstrip()
    except OSError:
        return None
    return (
        int(not end.endswith(b"}")) if end and first[:1] == b"{" and _SCHEMA.search(first) else None
    )


def _docker_text(line: bytes) -> bytes:
    try:
        return _DOCKER.decode(line).log.encode()
    except (msgspec.DecodeError, ValueError, RecursionError):
        return b""
