"""Keeps an error's cause when its message has to go, because it may quote a request."""

import re
import traceback
from itertools import pairwise
from typing import Any

from vllm_probe.crash.chain import BETWEEN_CAUSES, TRACEBACK_START, causes
from vllm_probe.crash.classify import classify_crash
from vllm_probe.crash.diagnosis import Diagnosis, diagnose_bundle, diagnose_error
from vllm_probe.formats.bundle import Bundle
from vllm_probe.redact.messages import safe_text
from vllm_probe.redact.redactor import text_of
from vllm_probe.stacks import parse_frame

_SIZE = re.compile(r"[\d.]{1,12}")
_TYPE = re.compile(r"\w{1,80}: ")


def known_cause(error: BaseException) -> dict[str, Any]:
    """The keys of a bundle's `error` that stand in for the whole message of a serving error."""
    links = causes(error)
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for link in links
        for frame, line in traceback.walk_tb(link.__traceback__)
    ]
    texts = [f"{type(link).__name__}: {text_of(link)}" for link in links]
    return _keys(diagnose_error(texts, classify_crash(error), stage="serving", frames=frames))


def without_request_text(bundle: Bundle) -> Bundle:
    """A bundle as it may be shown. Release 0.1 saved a serving error's whole message."""
    error, process = bundle.error, bundle.process
    if bundle.event != "error" or error.text_removed or not process or process.startup_phase:
        return bundle
    lines, message_begins = [], True
    for before, line in pairwise(["", *error.traceback]):
        if line in ("", TRACEBACK_START, BETWEEN_CAUSES):
            # An empty line also occurs inside a message.
            message_begins = message_begins or bool(line)
            lines.append(line)
        elif message_begins and (parse_frame(line) or (parse_frame(before) and line[0] == " ")):
            lines.append(line)
        else:
            named = _TYPE.match(line) if message_begins else None
            name = named[0] if named else ""
            message_begins = message_begins and not named
            lines.append(name + safe_text(line.removeprefix(name)))
    keys = _keys(diagnose_bundle(bundle.model_dump())[0])
    error = error.model_copy(
        update=keys | {"message": safe_text(error.message), "traceback": lines}
    )
    return bundle.model_copy(update={"error": error})


def _keys(diagnosis: Diagnosis | None) -> dict[str, Any]:
    facts = diagnosis.facts if diagnosis else {}
    return {
        "text_removed": True,
        "cause": diagnosis.cause.name if diagnosis else None,
        "facts": {name: value for name, value in facts.items() if _SIZE.fullmatch(value)},
    }
