"""Undo what log collectors wrap around a line: Docker, CRI, kubectl, Fluent Bit and others."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from vllm_probe.analysis.read.blocks import MAX_LINE_BYTES, Damage
from vllm_probe.analysis.read.log_entries import LOKI_LABELS, entry_of, field_at

_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_WRAPPER = re.compile(
    rf"""
      {_TIME}\ (?P<stream>stdout|stderr)\ (?P<part>[PF])(?:\ |$)
    | {_TIME}\ +\{{(?P<labels>(?:\w+="(?:[^"\\]|\\.)*"(?:,\ ?)?)*)\}}(?:\ +|$)
    | (?:{_TIME}|[^\s\[(]{{1,10}}\ +(?:\d\d?\ \d\d:\d\d:\d\d(?:\.\d+)?|{_TIME}\ \S{{1,6}})
        |\d{{10}}\.\d{{6}}|\[\ *\d+\.\d{{6}}\])
        \ (?P<host>[\w.-]+)\ (?P<unit>[\w.@/-]+(?=\[\d+\])|kernel)(?:\[\d+\])?:(?:\ |$)
    | {_TIME}\ \|\ [A-Z]+\ *\|\ [\w.]+\ \|(?:\ |$)
    | (?:{_TIME}|\[{_TIME}\])(?:\s|$)
    | \[pod/(?P<pod>[^\]\s]+)\](?:\ |$)
    | (?P<container>[a-z][\w.-]{{0,127}}(?:[-_]\d+|(?=\ \ )))\ +\|(?:\ |$)
    | >(?:\ |$)
    """,
    re.VERBOSE,
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_BLOB = re.compile(r"\[[\d.]+[KMG]?B? blob data\]")
_YEAR = re.compile(r"\[?(\d{4})-")
# Docker splits a line at 16 KiB. This counts characters, so it is a little less.
_DOCKER_PART = 16_000
# Wrappers nest, but not this deep.
_MAX_DEPTH = 8


class Collected(NamedTuple):
    text: str
    source: str | None
    number: int
    year: int | None = None


def json_value(text: str | bytes) -> Any:
    """The JSON value of a text, or None if it has none."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _labelled(labels: str) -> str:
    found = dict(_LABEL.findall(labels))
    return "/".join(found[key] for key in LOKI_LABELS if key in found)


def _year(text: str, start: int = 0) -> int | None:
    return int(match[1]) if (match := _YEAR.match(text, start)) else None


def _is_last_part(text: str, fields: dict[str, Any], forwarded: bool) -> bool:
    """Whether the `log` of Docker's or Fluent Bit's JSON ends a line."""
    if tag := fields.get("_p") or fields.get("logtag"):
        return bool(tag != "P")
    if "partial_last" in fields:
        return bool(fields["partial_last"] != "false")
    # Docker leaves the newline off all parts but the last. A forwarder may take it off that too.
    as_docker_wrote = not forwarded and "stream" in fields and "kubernetes" not in fields
    return text.endswith("\n") or not (as_docker_wrote or len(text) >= _DOCKER_PART)


class Unwrapper:
    """Takes a file's lines in order, and joins those that a container runtime split."""

    def __init__(self, damage: Damage) -> None:
        self.damage = damage
        self._parts: dict[tuple[str | None, str], tuple[Collected, list[str], int]] = {}

    @property
    def joining(self) -> bool:
        return bool(self._parts)

    def feed(self, line: Collected, depth: int = 0) -> Iterator[Collected]:
        text, source, number, year = line
        start = 0
        while match := _WRAPPER.match(text, start):
            year = year or _year(text, start)
            start = match.end()
            if match["part"]:
                part = Collected(text[start:], source, number, year)
                yield from self._join(part, match["stream"], match["part"] == "F", depth)
                return
            if match["labels"]:
                source = _labelled(match["labels"]) or source
            elif match["host"]:
                source = f"{match['host']}/{match['unit']}"
            else:
                source = match["pod"] or match["container"] or source
        line = Collected(text[start:], source, number, year)
        if _BLOB.fullmatch(line.text):
            self.damage.hidden_by_journal += 1
        elif line.text.startswith("{"):
            yield from self._from_json(line, depth, forwarded=bool(start or depth))
        else:
            yield line

    def finish(self) -> Iterator[Collected]:
        """The lines whose last part never came."""
        while self._parts:
            key, (first, _, _) = next(iter(self._parts.items()))
            yield from self._join(first._replace(text=""), key[1], True, _MAX_DEPTH)

    def _inner(self, line: Collected, depth: int) -> Iterator[Collected]:
        for text in line.text.removesuffix("\n").split("\n"):
            inner = line._replace(text=text.removesuffix("\r"))
            yield from self.feed(inner, depth + 1) if depth < _MAX_DEPTH else [inner]

    def _join(self, part: Collected, stream: str, last: bool, depth: int) -> Iterator[Collected]:
        key = (part.source, stream)
        first, texts, length = self._parts.pop(key, (part._replace(text=""), [], 0))
        length += len(part.text)
        texts.append(part.text)
        if length > MAX_LINE_BYTES:
            texts.clear()
        if not last:
            self._parts[key] = (first, texts, length)
        elif length > MAX_LINE_BYTES:
            self.damage.overlong_lines += 1
        else:
            yield from self._inner(first._replace(text="".join(texts)), depth)

    def _from_json(self, line: Collected, depth: int, forwarded: bool) -> Iterator[Collected]:
        match value := json_value(line.text):
            case {"log": str(text)} | {"message": str(text), "logtag": _}:
                source = field_at(value, "kubernetes.pod_name") or line.source
                source = source or value.get("container_name")
                year = line.year or _year(str(value.get("time")))
                part = Collected(text, str(source) if source else None, line.number, year)
                stream = str(value.get("stream") or value.get("source"))
                yield from self._join(part, stream, _is_last_part(text, value, forwarded), depth)
            case dict() if entry := entry_of(value):
                self.damage.hidden_by_journal += entry.text is None
                year = time.year if (time := entry.utc) else line.year
                inner = Collected(entry.text or "", entry.source or line.source, line.number, year)
                yield from self._inner(inner, depth)
            case _:
                yield line
