"""Which kind of failure an error is."""

import re

from vllm_probe.crash.chain import causes
from vllm_probe.crash.redact import text_of
from vllm_probe.crash.signatures import SIGNATURES

_RULES = [(kind, re.compile("|".join(patterns))) for kind, patterns in SIGNATURES]


def classify_crash(message: str | BaseException) -> str:
    if isinstance(message, BaseException):
        texts = [f"{type(link).__name__}: {text_of(link)[:16000]}" for link in causes(message)]
    else:
        texts = [text_of(message)[:16000]]
    for text in texts:
        for kind, rule in _RULES:
            if rule.search(text.lower()):
                return kind
    return "other"


def telling_line(text: str, kind: str) -> str | None:
    """The first line of `text` that is of this kind by itself."""
    lines = [line for line in text.splitlines()[:400] if not line.startswith("  ")]
    return next((line for line in lines if kind != "other" and classify_crash(line) == kind), None)


def is_echo(message: str) -> bool:
    """Whether an error only says that something else failed."""
    return bool(re.search("root cause|^cancelled$|executor failed", message[:2000].lower()))
