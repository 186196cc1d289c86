"""Parses a trace of torch's profiler a piece at a time, so that its JSON is never held whole."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from vllm_probe.analysis.read.blocks import Damage, read_chunks
from vllm_probe.analysis.read.errors import STDIN, InputError
from vllm_probe.formats.capture import FACTS_KEY

# Of JSON, so after unpacking.
MAX_TRACE_BYTES = 2_000_000_000

_PIECE_BYTES = 1_000_000
# Where one event may end and the next begin. It can also match in a string, or in an argument.
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*(?=\{)")
_CUTS_TRIED, _CUT_WITHIN_BYTES = 4, 16_384
# A piece is closed with this event. If it parses as the last one, the cut was between two events.
_END = "the end of a piece"
_END_EVENT = b'{"cat": "%s"}' % _END.encode()
# msgspec's positions count from the start of a piece, and not of the file.
_POSITION = re.compile(r" \(byte \d+\)|(?<=\[)\d+(?=\])")
_RETRY = "Copy it again, or wait until the profiler has finished writing it."

_Microseconds = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]


class Event(msgspec.Struct, gc=False):
    """Something that lasted. Events share their equal names, processes and threads."""

    name: str
    pid: int | str | None
    tid: int | str | None
    start_us: float
    duration_us: float
    correlation: int | None
    operator_id: int | None


class Device(msgspec.Struct):
    id: int | None = None
    name: str | None = None


@dataclass
class Contents:
    # By category.
    events: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    devices: list[Device] = field(default_factory=list)
    rank: int | None = None
    # The JSON under the probe's own key.
    facts: bytes = b""


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    operator_id: int | None = msgspec.field(name="External id", default=None)


class _Event(msgspec.Struct, gc=False):
    # Left as bytes: most events are Python frames, whose names are never needed.
    name: msgspec.Raw = msgspec.Raw(b'""')
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: _Microseconds = 0.0
    dur: _Microseconds | None = None
    args: _Arguments | None = None


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _Piece(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]
    device_properties: list[Device] = []
    distributed_info: _Distributed | None = None
    facts: msgspec.Raw = msgspec.field(name=FACTS_KEY, default=msgspec.Raw())


_DECODER: msgspec.json.Decoder[_Piece | list[_Event]] = msgspec.json.Decoder(
    _Piece | list[_Event], strict=False
)
_NO_ARGUMENTS = _Arguments()


def read_events(path: Path, name: str, categories: frozenset[str]) -> Contents:
    """A trace's events of these categories. Raises InputError, in which the file goes by `name`."""
    contents, names = Contents(), dict[bytes, str]()
    places: dict[int | str | None, int | str | None] = {}
    for piece in _pieces(path, name):
        for each in piece.trace_events:
            if each.cat in categories and each.dur is not None:
                if (text := names.get(json := bytes(each.name))) is None:
                    text = names[json] = str(msgspec.json.decode(json.decode(errors="replace")))
                pid, tid = (
                    places.setdefault(each.pid, each.pid),
                    places.setdefault(each.tid, each.tid),
                )
                ids = each.args or _NO_ARGUMENTS
                contents.events[each.cat].append(
                    Event(text, pid, tid, each.ts, each.dur, ids.correlation, ids.operator_id)
                )
        contents.devices += piece.device_properties
        contents.facts = bytes(piece.facts) or contents.facts
        if piece.distributed_info:
            contents.rank = piece.distributed_info.rank
    return contents


def _pieces(path: Path, name: str) -> Iterator[_Piece]:
    """Each is parsed as a trace of its own, with the file's other keys in the first and last."""
    pending, next_cut = bytearray(), _PIECE_BYTES
    for chunk in _chunks(path, name):
        pending += chunk
        if len(pending) >= next_cut:
            if found := _cut(pending):
                piece, pending = found
                yield piece
            # After a failure it waits for twice as much, which keeps the work linear.
            next_cut = max(_PIECE_BYTES, 2 * len(pending))
    if not pending:
        raise InputError(f"{name} is empty. {_RETRY}")
    try:
        yield _decode(pending)
    except (msgspec.ValidationError, RecursionError) as error:
        reason = _POSITION.sub("", str(error))
        raise InputError(f"{name} is not a trace of torch's profiler: {reason}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reason = _POSITION.sub("", str(error))
        raise InputError(f"{name} is cut short or is not valid JSON: {reason}. {_RETRY}") from error


def _cut(data: bytearray) -> tuple[_Piece, bytearray] | None:
    """The events that are whole, and the rest as the start of a trace; None if no cut is found."""
    is_list = re.match(rb"\s*\[", data)
    opening, closing = (b"[", b"]") if is_list else (b'{"traceEvents": [', b"]}")
    near_end = max(0, len(data) - _CUT_WITHIN_BYTES)
    cuts = [match.end() for match in _BETWEEN_OBJECTS.finditer(data, near_end)]
    for cut in reversed(cuts[-_CUTS_TRIED:]):
        with suppress(msgspec.DecodeError, msgspec.ValidationError, ValueError, RecursionError):
            piece = _decode(b"".join((memoryview(data)[:cut], _END_EVENT, closing)))
            if piece.trace_events and piece.trace_events[-1].cat == _END:
                return piece, bytearray(opening) + data[cut:]
    return None


def _decode(data: bytes | bytearray) -> _Piece:
    parsed = _DECODER.decode(data)
    return parsed if isinstance(parsed, _Piece) else _Piece(parsed)


def _chunks(path: Path, name: str) -> Iterator[bytes]:
    too_large = InputError(
        f"{name} holds more than {MAX_TRACE_BYTES / 1e9:g} GB of JSON, which is the limit for a "
        "trace. Trace fewer steps, or leave out Python's stacks (torch_profiler_with_stack)."
    )
    if str(path) != STDIN and path.stat().st_size > MAX_TRACE_BYTES:
        raise too_large
    size, damage = 0, Damage()
    for chunk in read_chunks(path, damage):
        if (size := size + len(chunk)) > MAX_TRACE_BYTES:
            raise too_large
        yield chunk
    if damage.cut_archives:
        raise InputError(f"{name} is cut short or damaged: its gzip data ends early. {_RETRY}")
