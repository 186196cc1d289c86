"""Keeps the value of a variable or a flag only where it is known to be harmless.

A secret can have any name, so a list of secrets' names always misses one. What is kept here still
goes through the redactor, for such things as the signature in a model's URL.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm_probe.redact.redactor import REDACTED, redact_argv

# How the name of a choice, a model, a place or a device ends.
_TEXT_NAME = re.compile(
    r"(?:^|_)(?:mode|backend|dtype|format|policy|type|impl|method|algo|strategy|role|cls|parser"
    r"|runner|convert|task|quantization|level|layout|connector|middleware|plugins|proto|debug"
    r"|model|model_name|model_weights|tokenizer|revision|generation_config|dir|root|home|path"
    r"|host|host_ip|ifname|hca|devices?|location|bind|affinity|alloc_conf|arch_list|capabilities"
    r"|subsys|net|tls|provider|version|ld_preload|q)$|^(?:config|bi100_profile\w*)$"
)
# How the name of a quantity ends. Under any other name, a long number may be a key.
_NUMBER_NAME = re.compile(
    r"(?:^|_)(?:max|min|num)_|(?:sizes?|len|length|blocks|override|threshold|timeout|seconds"
    r"|interval|port|bytes|space|threads|channels|count|rank|seed|limit|_m?s|_sec|_[mg]b)$"
)
_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,6})?[kKmMgG]?")
_SMALL = re.compile(r"-?\d{1,3}(?:\.\d{1,6})?|true|false|none|auto|on|off|", re.IGNORECASE)
_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]{0,80})(?:=(.*))?", re.DOTALL)


def harmless_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same names, with `<redacted>` for each text that is not known to be harmless."""
    return {name: _value(name, value) for name, value in values.items()}


def harmless_argv(argv: list[str]) -> list[str]:
    """A command line with its flags, its subcommand and model, and its harmless values."""
    kept, flag = [], None
    for place, word in enumerate(redact_argv(argv)):
        if match := _FLAG.fullmatch(word):
            flag = match[1]
            kept.append(word if match[2] is None else f"{flag}={_value(flag, match[2])}")
        elif flag is None:
            # Another program's arguments can be anything, such as a prompt.
            kept.append(word if place == 0 or (place <= 2 and argv[1] == "serve") else REDACTED)
        else:
            kept.append(_value(flag, word))
    return kept


def _value(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return harmless_values(value)
    if isinstance(value, list):
        return [_value(name, item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.dumps(harmless_values(json.loads(value)))
    name = re.sub(r"[.-]", "_", name.lstrip("-").lower())
    known = (
        _TEXT_NAME.search(name)
        or _SMALL.fullmatch(value)
        or (_NUMBER_NAME.search(name) and _NUMBER.fullmatch(value))
    )
    return value if known else REDACTED
