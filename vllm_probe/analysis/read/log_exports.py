"""Turns what a log service exported into a plain log, oldest first.

Each line keeps its time and its source, in prefixes like kubectl's.
"""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from vllm_probe.analysis.read.blocks import MAX_LINE_BYTES, Damage
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.log_entries import Entry, entry_of, spelled, unix_ns
from vllm_probe.analysis.read.log_order import falls_and_rises, is_newest_first, turned_round
from vllm_probe.analysis.read.log_wrappers import json_value

MAX_HELD_BYTES = 256 * 1024 * 1024
_HEAD_BYTES = 256 * 1024
_LINES_IN_CHUNK = 1000
# The command, or a title, may have been saved above an export.
_ABOVE = rb"((?:.{0,1000}\n){0,3}?)"
# Under these keys, a service's answer lists its entries.
_LISTS = ("events", "logEvents", "results", "entries", "result")
_JSON = rb'(?=[\[{]\s*\n|\[ *[\[{"]|\{.{0,2000}?"(?:%b)" ?: ?\[)' % "|".join(_LISTS).encode()
_NEXT_DOCUMENT = re.compile(r'\s*(?=\{\s*"|\[\s*[\[{"\]])')
_JOURNAL_FIELD = re.compile(rb"(\w+)(?:=(.*?)\r?\n|\n([\s\S]{8}))|\s*\n")
# CloudWatch counts in milliseconds. That tells this line from others that begin with a time.
_TAILED = rb"(\d{4}-\d\d-\d\dT[\d:]{8}(?:\.\d{3}000)?\+00:00) (\S+)(?: |(?=\r?$))"


def _from_json(data: bytes) -> list[Entry]:
    """One document, or several in a row, as pages and `json-pretty` are."""
    text, decoder, end = data.decode(errors="replace"), json.JSONDecoder(strict=False), 0
    entries: list[Entry] = []
    while start := _NEXT_DOCUMENT.match(text, end):
        document, end = decoder.raw_decode(text, start.end())
        entries += _entries_in(document)
    rest = text[end:].strip()
    return [*entries, Entry(rest)] if entries and rest else entries


def _entries_in(value: Any) -> Iterator[Entry]:
    match value:
        case {"stream": labels, "values": [*rows]}:
            for row in rows:
                if isinstance(row, list):
                    fields = dict(zip(("timestamp", "line"), row, strict=False))
                    yield from _entries_in(fields | {"labels": labels})
        case dict() if entry := entry_of(value):
            yield entry
        case dict():
            for key in (*_LISTS, "data"):
                if isinstance(value.get(key), list | dict):
                    yield from _entries_in(value[key])
        # A row of `aws logs get-query-results`.
        case [{"field": _}, *_]:
            cells = (cell for cell in value if isinstance(cell, dict))
            yield from _entries_in({str(cell.get("field")): cell.get("value") for cell in cells})
        # What `--query 'events[].[timestamp,message]'` and `--query 'events[].message'` leave.
        case [int(time), str(text)]:
            yield Entry(text, unix_ns(time))
        case str():
            yield Entry(value)
        case list():
            for item in value:
                yield from _entries_in(item)


def _from_csv(data: bytes) -> Iterator[Entry]:
    csv.field_size_limit(MAX_LINE_BYTES)
    # A spreadsheet may have saved it again with its own separator.
    delimiter = max(",;\t", key=data[: data.find(b"\n")].decode(errors="replace").count)
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="replace", newline="")
    rows = csv.reader(text, delimiter=delimiter, strict=True)
    columns = spelled([column.strip() for column in next(rows)])
    for cells in filter(any, rows):
        if any(cells[len(columns) :]):
            raise ValueError(f"line {rows.line_num} has more cells than there are columns")
        row: dict[str, Any] = {
            column: cell if cell.strip() else ""
            for column, cell in zip(columns, cells, strict=False)
        }
        # Google's console gives each field of a JSON line a column.
        payload = {
            column.partition(".")[2]: cell
            for column, cell in row.items()
            if cell and column.startswith("jsonPayload.")
        }
        if entry := entry_of(row | {"jsonPayload": payload} if payload else row):
            yield entry


def _from_journal(data: bytes) -> Iterator[Entry]:
    fields: dict[str, str] = {}
    end = 0
    while match := _JOURNAL_FIELD.match(data, end):
        name, value, size = match.groups()
        end = match.end()
        # A value with a control character follows its length.
        if size:
            value = data[end : end + int.from_bytes(size, "little")]
            end += len(value) + 1
        if name:
            fields[name.decode()] = value.decode(errors="replace")
        if not name or end == len(data):
            yield from filter(None, [entry_of(fields)])
            fields = {}
    if end != len(data):
        raise ValueError(f"no field begins at byte {end:,}")


def _from_tail(data: bytes) -> Iterator[Entry]:
    parts = (part.decode(errors="replace") for part in re.split(rb"(?m)^" + _TAILED, data)[1:])
    for time, stream, text in zip(parts, parts, parts, strict=True):
        # `--format json` spreads a message that is JSON over the next lines.
        spread = json_value(text) if text.startswith(("\n{", "\r\n{")) else None
        yield Entry(json.dumps(spread) if spread else text, unix_ns(time), stream)


def _json_with(sign: bytes) -> bytes:
    return rb"%b(?=[\s\S]{0,20000}?(?:%b))" % (_JSON, sign)


def _columns(*names: bytes) -> bytes:
    """A table's first line, with all of these columns."""
    column = rb'(?=(?:.{0,20000}?[,;\t])? ?"?(?i:%b)"? ?(?:[,;\t]|\r?\n))'
    return b"".join(column % name for name in names)


class _Format(NamedTuple):
    name: str
    # How a file begins.
    sign: bytes
    # None for one that is only recognised.
    read: Callable[[bytes], Iterable[Entry]] | None
    # Gives a log that is read at any size.
    command: str
    # For someone who has only the file.
    otherwise: str = ""


_AWS = "aws logs tail GROUP --since 1h --format short"
_GCLOUD = "gcloud logging read 'FILTER AND timestamp>=\"TIME\"' --order=asc "
_GCLOUD += "--format='value(textPayload,jsonPayload.message)'"
_LOKI = "logcli query QUERY --since 1h --forward --limit 0"
_JOURNAL = "journalctl --unit UNIT --all -o short-iso"
_FORMATS = (
    _Format("Logs Insights' JSON", _json_with(rb'"@(?:message|timestamp)"'), _from_json, _AWS),
    _Format(
        "Google Cloud Logging's JSON",
        _json_with(rb'"(?:insertId|textPayload|jsonPayload)"'),
        _from_json,
        _GCLOUD,
    ),
    _Format("journalctl's JSON", _json_with(rb'"(?:__CURSOR|MESSAGE)"'), _from_json, _JOURNAL),
    _Format("Loki's JSON", _json_with(rb'"values": ?\[\s*\[|"line": ?"'), _from_json, _LOKI),
    _Format(
        "CloudWatch's JSON",
        _json_with(rb'"(?:events|logEvents)": ?\[|"ingestionTime"|"timestamp": ?\d{13}\b'),
        _from_json,
        _AWS,
    ),
    _Format(
        "a JSON list of lines",
        rb'(?=\[\s*(?:\[\s*\d{13},\s*)?")'
        + _json_with(rb'[\[,]\s*"[^"\n]{0,300}?(?:INFO|WARNING|ERROR) \d\d-\d\d '),
        _from_json,
        "jq -r 'flatten[] | strings' FILE",
    ),
    _Format("Logs Insights' CSV", _columns(b"@message"), _from_csv, _AWS),
    _Format("Logs Insights' CSV", _columns(b"@timestamp", b"log"), _from_csv, _AWS),
    _Format("CloudWatch's CSV", _columns(b"timestamp", b"message"), _from_csv, _AWS),
    _Format(
        "Google Cloud Logging's CSV",
        _columns(rb"textPayload|text_payload|jsonPayload\.\w+"),
        _from_csv,
        _GCLOUD,
    ),
    _Format("Grafana's CSV", _columns(b"(?-i:Line)", b"(?!Line)[^,;\t\n]+"), _from_csv, _LOKI),
    _Format("journalctl's export format", rb"(?=__CURSOR=)", _from_journal, _JOURNAL),
    _Format(
        "the output of `aws logs tail`",
        # A stream's name is not a level or a process's prefix. Other times may end in 000 by
        # chance, but not on two lines in a row.
        rb"(?=(?:\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}000\+00:00 (?![A-Z]+:? |std(?:out|err) )[\w/]\S*"
        rb"\s.*\n(?:(?!\d{4}-\d\d-\d\dT[\d:]{8}\.).*\n)*){2})",
        _from_tail,
        _AWS,
    ),
    _Format(
        "the YAML that `gcloud logging read` prints by default",
        rb"(?=(?:---\r?\n)?(?:insertId|textPayload|jsonPayload|httpRequest):\s)",
        None,
        "gcloud logging read FILTER --format=json",
        " Or convert it with Mike Farah's yq: `yq -o json FILE > log.json`.",
    ),
    _Format(
        "the AWS CLI's text, table or YAML",
        rb"(?=(?:EVENTS\t\d{13}|\|\s+(?:Get|Filter)LogEvents\s+\||- (?:eventId|ingestionTime): ))",
        None,
        "aws logs filter-log-events --log-group-name GROUP --output json",
    ),
    _Format("journalctl's verbose format", rb"(?=\w+ .{19,40} \[s=\w{32};i=)", None, _JOURNAL),
    _Format("a binary journal", rb"(?=LPKSHHRH)", None, "journalctl --file FILE --all"),
)


class Converter:
    """Passes a plain log through as it is, unless it runs newest first."""

    def __init__(self, name: str, damage: Damage) -> None:
        self._name = name
        self._damage = damage
        # Whether the log was held in memory and written anew.
        self.converted = False

    def convert(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        first: list[bytes] = []
        while sum(map(len, first)) < _HEAD_BYTES and (chunk := next(chunks, None)):
            first.append(chunk)
        head, chunks = b"".join(first)[:_HEAD_BYTES], chain(first, chunks)
        for form in _FORMATS:
            if match := re.match(_ABOVE + form.sign, head):
                yield from self._exported(form, chunks, match.end(1))
                return
        if is_newest_first(head):
            data = self._held(chunks, "a log that runs newest first", "tac FILE")
            self.converted, chunks = True, _chunks(turned_round(data, head))
        yield from chunks

    def _exported(self, form: _Format, chunks: Iterator[bytes], start: int) -> Iterator[bytes]:
        cure = f"Save the log with `{form.command}`.{form.otherwise}"
        if form.read is None:
            raise InputError(f"{self._name} is {form.name}, which vllm-probe cannot read. {cure}")
        data = self._held(chunks, form.name, form.command)
        try:
            entries = list(form.read(data[start:]))
        except (ValueError, csv.Error, RecursionError) as error:
            raise InputError(
                f"{self._name} is {form.name}, but is cut short or damaged ({error}). {cure}"
            ) from None
        if not entries:
            return _chunks(line.removesuffix(b"\n") for line in io.BytesIO(data))
        self.converted = True
        self._damage.hidden_by_journal += sum(entry.text is None for entry in entries)
        return _chunks(chain(data[:start].splitlines(), _lines(_oldest_first(entries))))

    def _held(self, chunks: Iterator[bytes], what: str, command: str) -> bytes:
        held = io.BytesIO()
        for chunk in chunks:
            held.write(chunk)
            if held.tell() > MAX_HELD_BYTES:
                raise InputError(
                    f"{self._name} is {what}, of which at most {MAX_HELD_BYTES >> 20} MiB can be "
                    f"read. Save a shorter period, or a plain log with `{command}`."
                )
        return held.getvalue()


def _chunks(lines: Iterable[bytes]) -> Iterator[bytes]:
    lines = iter(lines)
    while some := list(islice(lines, _LINES_IN_CHUNK)):
        yield b"\n".join([*some, b""])


def _oldest_first(entries: list[Entry]) -> list[Entry]:
    """Many entries share a time, so a listing that runs backwards is reversed before sorting."""
    times = [entry.unix_ns for entry in entries if entry.unix_ns is not None]
    falls, rises = falls_and_rises(times)
    if falls == rises == 0:
        falls = is_newest_first(b"\n".join(_lines(entries[: 2 * _LINES_IN_CHUNK])))
    if falls > rises:
        entries.reverse()
    entries.sort(key=lambda entry: entry.unix_ns or math.inf)
    return entries


def _lines(entries: Iterable[Entry]) -> Iterator[bytes]:
    for entry in entries:
        prefix = f"{time.isoformat()}Z " if (time := entry.utc) else ""
        prefix += "[pod/{}] ".format(re.sub(r"[\s\]]", "_", entry.source)) if entry.source else ""
        for text in (entry.text or "").removesuffix("\n").split("\n"):
            yield (prefix + text).encode(errors="replace")
