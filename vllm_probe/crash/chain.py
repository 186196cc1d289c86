"""An exception with its causes, read without running more of its code than `__str__`."""

import linecache
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise

from vllm_probe.redact.redactor import Redactor
from vllm_probe.redact.signals import suppress_all_but_signals
from vllm_probe.stacks import Frame, parse_frame

TRACEBACK_START = "Traceback (most recent call last):"
BETWEEN_CAUSES = "The above exception led to the following one:"

_MAX_LINKS = 12
_MAX_FRAMES = 120


def causes(error: BaseException) -> list[BaseException]:
    """The chain, innermost cause first. Of a very long one, the two ends."""
    found: dict[int, BaseException] = {}
    pending = [error]
    while pending and len(found) < 10_000:
        link = pending.pop()
        if id(link) in found:
            continue
        found[id(link)] = link
        with suppress_all_but_signals():
            inner = link.__cause__
            if inner is None and not link.__suppress_context__:
                inner = link.__context__
            # An exception group's members, Ray's task error and Dynamo's backend failure.
            held = [inner, getattr(link, "cause", None), getattr(link, "inner_exception", None)]
            members = getattr(link, "exceptions", ())
            held += members[:_MAX_LINKS] if isinstance(members, tuple) else ()
            pending += [other for other in held if isinstance(other, BaseException)]
    links = list(found.values())[::-1]
    return links if len(links) <= _MAX_LINKS else links[: _MAX_LINKS - 3] + links[-3:]


def traceback_lines(
    error: BaseException, redactor: Redactor, message_of: Callable[[BaseException], str]
) -> list[str]:
    """The traceback as Python prints it, redacted. No frame's variables are read."""
    lines: list[str] = []
    for link in causes(error):
        if lines:
            lines += ["", BETWEEN_CAUSES, ""]
        with suppress_all_but_signals():
            if link.__traceback__ is not None:
                lines.append(TRACEBACK_START)
                lines += [redactor.text(line, 400) for line in _frames(link)]
        message = redactor.text(message_of(link), 4_000)
        lines += f"{type(link).__name__}: {message}".splitlines()
    return lines


def innermost_frames(lines: list[str]) -> list[tuple[Frame, str]]:
    """The frames of a saved traceback's innermost cause, each with its line of code, if any."""
    frames = []
    for line, following in pairwise([*lines, ""]):
        if frame := parse_frame(line):
            frames.append((frame, following.strip() if following.startswith("    ") else ""))
        elif frames and not line.startswith(" "):
            break
    return frames


def _frames(error: BaseException) -> Iterator[str]:
    frames = deque(enumerate(traceback.walk_tb(error.__traceback__)), maxlen=_MAX_FRAMES)
    if skipped := frames[0][0]:
        yield f"  [{skipped} outer frames left out]"
    for _, (frame, number) in frames:
        code = frame.f_code
        yield f'  File "{code.co_filename}", line {number}, in {code.co_name}'
        if source := linecache.getline(code.co_filename, number or 0).strip():
            yield f"    {source}"
