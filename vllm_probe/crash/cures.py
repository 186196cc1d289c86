"""All the advice for one error: what its message names, what to turn off, and its entry's."""

import re
from collections.abc import Iterator

from vllm_probe.crash.classify import is_echo
from vllm_probe.crash.diagnosis import Diagnosis
from vllm_probe.crash.facts import Settings, is_set, vendor_in, worded
from vllm_probe.crash.origin import Origin
from vllm_probe.crash.parts import OPTIONS
from vllm_probe.formats.releases import names_in, release_has

_MATCHED_CHARACTERS, _MAX_QUOTED = 2_000, 300
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_REQUEST = re.compile(
    r"(?<![\w-])(?<!not )(?<!n't )(?<!is )(?<!be )(?:set|use|pass|specify|try|add|run|install"
    r"|(?:dis|en)able|remove|unset|export|(?:in|de)crease|reduce|lower|upgrade|consider"
    r"|update|downgrade|switch|convert|provide|by \w+ing) ",
    re.IGNORECASE,
)
# A flag, a variable with its value, or a package.
_SWITCH = re.compile(r"(?<![\w-])--[a-z][\w-]+|\b[A-Z]+_[A-Z0-9_]+(?==)|\bVLLM_\w+|pip install")
# A setting under its name in Python.
_SETTING = re.compile(r"\b[a-z]+_[a-z_]+(?=[=`'])")
_TYPE = re.compile(r"^[\w.]*Error: |^Value error, ")
_PLEA = re.compile(r"\b(?:[Pp]lease|Try|Consider|You (?:can|should|need to)) ")
# What libraries add to every error, what only shows more, and what overrides a safeguard.
_NO_CURE = re.compile(
    r"LAUNCH_BLOCKING|_DSA\b|VERBOSE|DEBUG|TORCH_LOGS|ALLOC_CONF|SERIALIZE|STACKTRACE|BACKTRACE"
    r"|ALLOW_LONG_MAX|suppress_errors|^If this is intentional|^- |[Ff]or debugging"
    r"|\b(?:issue|report|logs?|stack ?trace)\b"
)
# For memory, the table has the figures and vLLM may point the wrong way. The last is no error.
_OWN_ADVICE_ONLY = ("oom", "kv_cache", "unfinished")
_ONLY_AN_ECHO = (
    "This only says that another process failed. Look for that one's error earlier in the log, or "
    "in another node's.",
    "If there is none, it was killed or it crashed: look for oom-kill or a segfault in dmesg, and "
    "for OOMKilled in `kubectl describe pod`.",
)
_MISFIT = re.compile(r"[\w.]*(?:Attribute|Type|Import|Name)Error\b|.{0,80} object has no attribute")
_PLUGIN = re.compile(r"vllm_(?!probe|flash_attn)\w+")


def advice_for(
    diagnosis: Diagnosis | None, kind: str, message: str, origin: Origin, settings: Settings
) -> list[str]:
    """The likeliest cure first. With no diagnosis, the error is an unknown one."""
    settings = {"vendor": vendor_in(f"{settings.get('version')} {message}"), **settings}
    if diagnosis is None and is_echo(message):
        return list(_ONLY_AN_ECHO)
    own = diagnosis.advice(settings) if diagnosis else list(_last_resorts(message, origin))
    is_vague = diagnosis is None or diagnosis.cause.vague
    named = None if kind in _OWN_ADVICE_ONLY else _named_cure(message, own, is_known=not is_vague)
    first = [f"The error says: {named}"] if named else []
    if not is_vague:
        return first + own
    sentences = (sentence for part in origin.features for sentence in part.advice)
    off = worded(sentences, {}, settings, message)
    # An entry's sentence has nothing to add if the same flags have been named.
    said = set(names_in(" ".join(off)))
    own = [each for each in own if not (names := set(names_in(each))) or not names <= said]
    options = _options_in_use(settings, said)
    if diagnosis:
        # A kernel's fault shows far from its source, so the server's options say more than that.
        return first + off + (options + own if kind == "cuda" else own + options)
    in_core = worded(origin.core.advice, {}, settings, message) if origin.core and not off else []
    return first + off + options + in_core + own


def _named_cure(message: str, advice: list[str], *, is_known: bool) -> str | None:
    """The message's first sentence that asks for a change which `advice` lacks.

    Before a known cause's own advice, that takes a flag, a variable or a package.
    """
    given = " ".join(advice)
    for line in message[:_MATCHED_CHARACTERS].replace(",\n", ", ").splitlines():
        for sentence in _SENTENCE_END.split(line.strip()):
            request = _REQUEST.search(sentence)
            if not request or len(sentence) > _MAX_QUOTED or _NO_CURE.search(sentence):
                continue
            asked = sentence[max(0, request.start() - len("pip ")) :]
            names = _SWITCH.findall(asked) + ([] if is_known else _SETTING.findall(asked))
            if any(name in given or name.replace("_", "-") in given for name in names):
                continue
            if names or (not is_known and _PLEA.search(sentence)):
                return _TYPE.sub("", sentence)
    return None


def _options_in_use(settings: Settings, said: set[str]) -> list[str]:
    flags = dict.fromkeys(
        flag
        for name, flag in OPTIONS.items()
        if is_set(settings, name)
        and flag not in said
        and release_has(settings.get("version"), flag)
    )
    in_turn = ", one at a time" if len(flags) > 1 else ""
    return [f"See whether it also fails without {' or '.join(flags)}{in_turn}."] if flags else []


def _last_resorts(message: str, origin: Origin) -> Iterator[str]:
    package = origin.package if origin.package != "transformers_modules" else None
    if package and _PLUGIN.fullmatch(package):
        yield f"Check that the plugin {package} is the release made for this vLLM."
    elif _MISFIT.match(message):
        yield (
            "Such an error often means that the packages' versions do not fit together: `pip "
            "check` lists those that differ from what this vLLM needs."
        )
    whose = f"vLLM's and {package}'s" if package not in (None, "vllm") else "vLLM's"
    yield f"Upgrade vLLM, or search {whose} issues for the message and the last frame."
