"""A worker's part in a capture that touches the launch folder. None of it is for vLLM's threads."""

import gzip
import io
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from vllm_probe.agent.volume import volume_of
from vllm_probe.formats import layout
from vllm_probe.formats.capture import FACTS_KEY, CaptureAnswer, TraceFacts
from vllm_probe.formats.files import DRAFT_SUFFIX, write_whole
from vllm_probe.timing.profiler import Session

_MAX_TRACE_BYTES = 256_000_000
_BLOCK_BYTES = 256 * 1024


class TooLargeError(Exception):
    """The message says what to do about it."""


def agree_on_first_step(folder: Path, capture: str, dp_rank: int, proposal: int) -> int:
    """The first rank's proposal holds for all of an engine's ranks.

    Otherwise one would trace its wait for another that is starting or stopping its profiler.
    """
    path = layout.capture_start_file(folder, capture, dp_rank)
    draft = write_whole(
        path.with_name(f"{path.name}.{os.getpid()}{DRAFT_SUFFIX}"), b"%d" % proposal
    )
    # Either another rank was first, or this file system has no links.
    with suppress(OSError):
        os.link(draft, path)
    draft.unlink()
    try:
        return int(path.read_bytes())
    except (OSError, ValueError):
        return proposal


def write_answer(answer: CaptureAnswer, folder: Path) -> None:
    path = layout.capture_answer_file(folder, answer.id, answer.process.host, answer.process.pid)
    write_whole(path, answer.model_dump_json().encode())


def save_trace(
    session: Session,
    facts: TraceFacts,
    path: Path,
    max_packed_bytes: int,
    paused: Callable[[float], None],
) -> int:
    """Save a stopped session, and return how many events it had. Raises TooLargeError or OSError.

    The session is freed whatever happens. `paused` gets the seconds for which the export and the
    freeing held the server up: the first keeps the GIL, and the second the allocator's locks too.
    """
    with ExitStack() as cleanup:
        began_s = time.monotonic()
        try:
            directory = tempfile.TemporaryDirectory(prefix="vllm-probe-capture-")
            plain = Path(cleanup.enter_context(directory)) / "trace.json"
            session.export(plain)
        finally:
            session.free()
            paused(time.monotonic() - began_s)
        if (size := plain.stat().st_size) > _MAX_TRACE_BYTES:
            raise TooLargeError(
                f"its trace has {size / 1e6:,.0f} MB, and the limit is "
                f"{_MAX_TRACE_BYTES / 1e6:,.0f} MB. Ask for fewer --steps"
            )
        _add_facts(plain, facts)
        packed, events = _pack(plain)
    if len(packed) > max_packed_bytes:
        raise TooLargeError(
            f"its trace takes {len(packed) / 1e6:,.2f} MB, and this rank's part of the directory's "
            f"cap is {max_packed_bytes / 1e6:,.2f} MB. Ask for fewer --steps, or raise "
            "BI100_PROFILE_MAX_MB"
        )
    if not volume_of(path).has_room(len(packed)):
        raise TooLargeError("the directory's volume is nearly full. Free some of it, and ask again")
    write_whole(path, packed)
    return events


def _add_facts(trace: Path, facts: TraceFacts) -> None:
    """Add them as the trace's last key. torch's own way to do so corrupts JSON's escapes."""
    with trace.open("r+b") as file:
        start = file.seek(max(0, trace.stat().st_size - _BLOCK_BYTES))
        file.seek(start + file.read().rindex(b"}"))
        file.write(f', "{FACTS_KEY}": {facts.model_dump_json(exclude_none=True)}}}'.encode())
        file.truncate()


def _pack(trace: Path) -> tuple[bytes, int]:
    """The gzipped trace, and its number of events. It is never in memory whole."""
    packed, events = io.BytesIO(), 0
    with trace.open("rb") as file, gzip.open(packed, "wb", compresslevel=3) as stream:
        while block := file.read(_BLOCK_BYTES) + file.readline():
            events += block.count(b'"dur":')
            stream.write(block)
    return packed.getvalue(), events
