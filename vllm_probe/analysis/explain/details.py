"""When a failure happened, on which batch and at which stack, from the file that showed it."""

from dataclasses import dataclass, field
from datetime import timezone
from itertools import dropwhile, takewhile
from pathlib import Path

from vllm_probe.analysis.read.lines import Log
from vllm_probe.crash.brief import describe_batch
from vllm_probe.crash.death import read_fatal_stack
from vllm_probe.crash.finding import Finding
from vllm_probe.crash.request_text import without_request_text
from vllm_probe.crash.stacks import serving_stack
from vllm_probe.formats import layout
from vllm_probe.formats.bundle import Bundle
from vllm_probe.formats.reading import UnreadableError, read_saved
from vllm_probe.redact.redactor import redact_secrets
from vllm_probe.stacks import Stack, parse_frame

# How far from an error's line in a log its stack is looked for.
_NEAR_LINES = 600


@dataclass(frozen=True)
class Details:
    """What the file does not say is empty."""

    # The file's name without its directory, and for a log the line.
    source: str
    # When the failure was noticed, in words.
    time: str = ""
    batch: str = ""
    # Outermost first.
    stack: list[str] = field(default_factory=list)


def read_details(cause: Finding) -> Details:
    path = Path(cause.source)
    if path.match(layout.FATAL_STACKS):
        return Details(path.name, stack=_frames(serving_stack(read_fatal_stack(path))))
    name, _, line = cause.source.rpartition(":")
    if line.isdecimal() and Path(name).is_file():
        stack = _logged_stack(Path(name), int(line))
        return Details(f"{Path(name).name}, line {line}", stack=_frames(stack))
    try:
        return _of_bundle(path.name, without_request_text(read_saved(Bundle, path)))
    except UnreadableError:
        return Details(path.name)


def _frames(stack: Stack) -> list[str]:
    return [redact_secrets(str(frame)) for frame in stack]


def _of_bundle(name: str, bundle: Bundle) -> Details:
    owner = bundle.process and (bundle.process.host, bundle.process.pid)
    own = next((each.lines for each in bundle.stacks if (each.host, each.pid) == owner), [])
    return Details(
        name,
        f"{bundle.created_at.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
        describe_batch(bundle.in_flight.model_dump()) if bundle.in_flight else "",
        bundle.error.traceback or _frames(serving_stack("\n".join(own))),
    )


def _logged_stack(path: Path, number: int) -> Stack:
    """A traceback comes before its error's line, and faulthandler's stacks after theirs."""
    lines = dropwhile(lambda line: line.number < number - _NEAR_LINES, Log(path).lines())
    near = list(takewhile(lambda line: line.number <= number + _NEAR_LINES, lines))
    error = next((line for line in near if line.number == number), None)
    if error is None:
        return ()
    own = [line for line in near if (line.source, line.pid) == (error.source, error.pid)]
    if error.text.startswith("Fatal Python error"):
        return serving_stack("\n".join(line.text for line in own if line.number >= number))
    before = (line.text for line in reversed(own) if line.number < number)
    frames = map(parse_frame, takewhile(lambda text: text.startswith(" "), before))
    return tuple(frame for frame in frames if frame)[::-1]
