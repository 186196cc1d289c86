"""Finds a request, or a moment, among the launches of a directory, reading few of their files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.engine import engines, read_saved_blocks
from vllm_probe.analysis.read.errors import InputError, NotHeldError
from vllm_probe.analysis.read.failures import find_failures
from vllm_probe.analysis.read.losses import describe_losses, find_losses
from vllm_probe.analysis.read.paths import Inputs, group_by_run, resolve, server_directories
from vllm_probe.analysis.read.selection import ALL_TIME, Period, moment_us
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.formats import layout
from vllm_probe.formats.reading import UnreadableError, parse_saved
from vllm_probe.formats.request import RequestRow, hash_id, without_prefix
from vllm_probe.formats.request_index import read_index
from vllm_probe.formats.stall import Stall
from vllm_probe.wording import iso_time

_ROW = msgspec.json.Decoder(RequestRow)
_STEPS = (layout.SCHEDULER, layout.RECORDS)
# The probe counts steps from 0, and older tools from 1.
_FIRST_STEP = 1
_MAX_CLOCK_US, _MAX_DURATION_US = 10**17, 10**12


@dataclass(frozen=True)
class Found:
    """The launch that has them, the requests, and the moment if one was asked for."""

    spans: Spans
    rows: list[RequestRow]
    moment: Period | None = None


class _Numbered(msgspec.Struct):
    step: int = 0
    forward_index: int = 0


def find_request(paths: Sequence[str], request_id: str) -> Found:
    """Every request with this id, in the newest launch that has one."""
    searched, request_id = _launches(paths), request_id.strip()
    for inputs in searched:
        # An X-Request-Id may itself begin like a response's id.
        hashes = {
            hash_id(name, key)
            for key in _id_keys(inputs)
            for name in (request_id, without_prefix(request_id))
        }
        files = [
            path
            for path in inputs.series(layout.REQUESTS)
            if (index := read_index(path)) is None or index.may_hold(hashes)
        ]
        if rows := [row for row in _rows(files, hashes) if row.id in hashes]:
            return Found(Spans(inputs), rows)
    why = _why_unknown([Spans(inputs) for inputs in searched])
    raise InputError(" ".join([why, *_what_is_missing(searched[0], ALL_TIME)]))


def find_moment(paths: Sequence[str], text: str, notes: list[str]) -> Found:
    """The requests in flight at a time. One without a fraction stands for its whole second."""
    searched = [(spans, spans.held(*_STEPS)) for spans in map(Spans, _launches(paths))]
    periods = [held for _, held in searched if held]
    if not periods:
        why = _not_recorded([spans for spans, _ in searched]) or "Was the server sent a request?"
        raise NotHeldError(f"This input has no steps. {why}")
    whole = Period(min(p.first_us for p in periods), max(p.last_us for p in periods))
    first_us = moment_us("--at", text, whole, notes)
    moment = Period(first_us, first_us + (999_999 if first_us % 1_000_000 == 0 else 0))
    for spans, held in searched:
        if held and held.overlaps(*(waited := _with_held_loop(spans.inputs, moment))):
            files = spans.keeping(lambda span: span.overlaps(waited)).series(layout.REQUESTS)
            rows = [
                row
                for row in _rows(files)
                if waited.overlaps(row.time_unix_us, row.time_unix_us + row.end_us)
            ]
            return Found(spans, rows, moment)
    later = [spans for spans, held in searched if held and held.first_us > moment.last_us]
    reason = "No step is saved for that time: the server was idle, or not running."
    if later and was_pruned(later[-1]):
        reason = "That time has been pruned, to keep the files within BI100_PROFILE_MAX_MB."
    elif len(later) == len(periods):
        reason = "That is before the first step of any launch that is kept here."
    if missing := [
        text for spans, _ in searched[:1] for text in _what_is_missing(spans.inputs, moment)
    ]:
        reason = " ".join(["No step is saved for that time.", *missing])
    raise NotHeldError(f"--at {iso_time(first_us)}: {reason} {_describe_held(periods)}")


def _with_held_loop(inputs: Inputs, moment: Period) -> Period:
    """Reach back to when the API server stopped, if it was held then. The requests that the engine
    has ended since were still waiting for their last tokens."""
    first_us = moment.first_us
    for path in inputs.series(layout.STALLS):
        for line in b"".join(read_saved_blocks(path, Damage())).splitlines():
            with suppress(UnreadableError):
                stall = parse_saved(Stall, line)
                end_us = stall.time_unix_us + 1e6 * stall.seconds
                if stall.kind == "event_loop" and moment.first_us <= end_us:
                    first_us = min(first_us, stall.time_unix_us)
    return moment._replace(first_us=first_us)


def _what_is_missing(inputs: Inputs, period: Period) -> list[str]:
    """A request that was running at a death is never saved."""
    failures = [failure.text for failure in find_failures(inputs, period)]
    return failures + describe_losses(find_losses(inputs.folders, period))


def was_pruned(spans: Spans) -> bool:
    """Whether some process's oldest file begins later than its first step."""
    processes = spans.files[layout.SCHEDULER] or spans.files[layout.RECORDS]
    for files in processes:
        block = next(read_saved_blocks(files[0].path, Damage()), b"")
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            first = msgspec.json.decode(block.partition(b"\n")[0], type=_Numbered)
            if max(first.step, first.forward_index) > _FIRST_STEP:
                return True
    return False


def _launches(paths: Sequence[str]) -> list[Inputs]:
    """Newest first. Folders that are named one by one are taken for the nodes of one launch."""
    inside, named = [], []
    for path in map(Path, paths):
        inputs = resolve([path])
        if not inputs.folders:
            raise InputError(
                f"{path} is not a folder. Requests are saved only in the launch folder, so give "
                "that, or the server's BI100_PROFILE_DIR (./vllm-probe by default)."
            )
        for directory in server_directories(path):
            found = layout.launch_folders(directory)
            inside += found
            named += [] if found else [directory]
    groups = group_by_run(dict.fromkeys(inside))[::-1]
    return [Inputs(folders) for folders in [list(dict.fromkeys(named)), *groups] if folders]


def _id_keys(inputs: Inputs) -> Iterator[bytes]:
    for engine in engines(inputs):
        with suppress(ValueError):
            yield bytes.fromhex(engine.id_key)[:64]


def _rows(files: Iterable[Path], hashes: Iterable[str] = ('"id"',)) -> list[RequestRow]:
    """The valid rows whose text has one of `hashes`. A copy of a row is left out."""
    wanted, rows = [each.encode() for each in hashes], {}
    for path in files:
        for block in read_saved_blocks(path, Damage()):
            for line in block.split(b"\n") if any(each in block for each in wanted) else ():
                if any(each in line for each in wanted) and (row := _parse(line)):
                    rows[row.run, row.dp_rank, row.id, row.monotonic_us, row.queued_us] = row
    return list(rows.values())


def _parse(line: bytes) -> RequestRow | None:
    try:
        row = _ROW.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    times_valid = all(0 <= us < _MAX_CLOCK_US for us in (row.time_unix_us, row.monotonic_us))
    return row if times_valid and row.end_us < _MAX_DURATION_US else None


def _why_unknown(searched: list[Spans]) -> str:
    with_requests = [spans for spans in searched if spans.held(layout.REQUESTS)]
    if not with_requests:
        why = _not_recorded(searched) or (
            "They are saved as they end. vLLM 0.6.3, and folders from the probe's first release, "
            "have none. `--at TIME` shows the steps."
        )
        return f"This input has no requests. {why}"
    text = (
        "No request has this id. Give the response's `id`, or the X-Request-Id that was sent. A "
        "request is saved only when it ends."
    )
    if any(map(was_pruned, with_requests)):
        text += " Older files have been pruned, so it may have ended before those that are left."
    periods = [held for spans in with_requests if (held := spans.held(layout.REQUESTS, *_STEPS))]
    return f"{text} {_describe_held(periods)}"


def _not_recorded(searched: list[Spans]) -> str:
    """What the newest launch said that it was not recording."""
    return " ".join(spot.text for spot in find_blind_spots(searched[0].inputs.folders))


def _describe_held(periods: list[Period]) -> str:
    first, last = min(p.first_us for p in periods), max(p.last_us for p in periods)
    among = f", in {len(periods)} launches" if len(periods) > 1 else ""
    return f"What is held runs {Period(first, last).describe()} (UTC){among}."
