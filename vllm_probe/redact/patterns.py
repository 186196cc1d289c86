"""Finds secrets and users' content in a text, by their form or by the name before them.

Every search starts with a literal, which `re` finds quickly, and none backtracks over more than a
bounded stretch: the time is linear in the text, whatever is in it.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise

from vllm_probe.redact.urls import credential_spans

Span = tuple[int, int]

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
_SECRET_NAME = re.compile(
    r"secret(?!ar)|passw(?:or)?d|passphrase|credential|connection_?string"
    r"|(?:api|access|private|auth|account|license|encryption|signing|master|subscription|session"
    r"|admin|app|client|service|ssh|wandb|openai|anthropic|hf|watermark(?:_config)?)"
    r"_?keys?(?:_|$)"
    r"|(?:hf|hub|access|auth|api|bearer|session|github|refresh|security)_?token(?:_|$)"
    r"|(?:access|auth|api|bearer)_?tokens$|(?:^|_)(?:auth|authorization|cookies?|jwt)$"
    r"|_(?:pwd|pass)$"
)
# The name says where a secret is kept, or the last word has its other meaning.
_HARMLESS_NAME = re.compile(
    r"_(?:path|file|dir)$|(?:^|_)(?:forward|backward|first|second|single|compile|fusion|pre|post"
    r"|custom|graph|grad|inductor|multi|one|two)_pass$"
)
_MODEL_TOKEN = re.compile(
    r"(?:^|_)(?:[be]os|eo[tdi]|pad|unk|sep|cls|mask|stop|start|end|first|last|next|new|per|image"
    r"|video|audio|special|draft|bonus|think|placeholder|max|min|num|output|input|unexpected)_token$"
)
_CONTENT_NAME = re.compile(
    r"(?:^|_)(?:req(?:uest)?_ids?|input_ids|prompts?(?:_text)?)$"
    r"|^(?:(?:prompt|output|input|new|sampled|spec|draft|all)_)?token_ids$"
)
# vLLM's flags that take a secret. Its parser accepts any unambiguous start of a flag.
_SECRET_FLAGS = ("api-key", "hf-token")
# This one takes a JSON object, in which only `key` is secret.
_WATERMARK_FLAG = "watermark-config"


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name[-100:]).strip("_").lower()


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    words = _words(name)
    if _HARMLESS_NAME.search(words):
        return False
    if words.endswith("token"):
        return not _MODEL_TOKEN.search(words)
    return bool(_SECRET_NAME.search(words)) or (name.isupper() and words.endswith("_key"))


def is_secret_name(name: str) -> bool:
    return _is_secret_name(name[-100:])


def is_secret_flag(flag: str) -> bool:
    """Whether a command-line flag takes a secret, be it abbreviated or dotted (`--a.b.c`)."""
    name, *keys = flag.lstrip("-").split(".")
    return (
        (flag.startswith("--") and _abbreviates(name, *_SECRET_FLAGS))
        or is_secret_name(flag)
        or any(is_secret_field(parent, key) for parent, key in pairwise([name, *keys]))
    )


def is_secret_field(parent: str, name: str) -> bool:
    """Whether the field `name` is a secret in the object or flag called `parent`."""
    return is_secret_name(name) or (name == "key" and _abbreviates(parent, _WATERMARK_FLAG))


def _abbreviates(name: str, *flags: str) -> bool:
    start = name.lstrip("-").replace("_", "-")
    return bool(start) and any(flag.startswith(start) for flag in flags)


def is_content_name(name: str) -> bool:
    return bool(_CONTENT_NAME.search(_words(name)))


def _word(literal: str) -> str:
    """A literal at the start of a word, or after an escape such as \\n or %20."""
    return rf"{literal}(?:(?<![A-Za-z0-9]{literal})|(?<=\\[nrt]{literal})|(?<=%..{literal}))"


def _compile(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.ASCII) for pattern in patterns]


# The secret is the group if there is one, and otherwise the whole match.
_CASED_SHAPES = _compile(
    r"hf_(?:[A-Za-z0-9]{20,}|(?=[A-Za-z]{0,19}\d)[A-Za-z0-9]{8,}\b|(?:oauth|jwt)_[\w.-]{20,})",
    _word("sk-") + r"[\w-]{8,}",
    r"gh[pousr]_[A-Za-z0-9]{16,}",
    _word("github_pat_") + r"\w{16,}",
    _word("glpat-") + r"[\w-]{16,}",
    _word("nvapi-") + r"[\w-]{16,}",
    r"xox[abprs]-[\w-]{10,}",
    r"A(?:KIA|SIA)[A-Z0-9]{16,}",
    r"AIza[\w-]{30,}",
    _word("eyJ") + r"[\w-]{8,}(?:\.[\w-]*){0,4}",
    # The end of the block may have been cut off.
    r"-----BEGIN [A-Z0-9 ]{1,40}-----(?:[^-]|-(?!----)){0,20000}(?:-----END [A-Z0-9 ]{1,40}-----)?",
)
_LOWERED_SHAPES = _compile(
    _word("bearer") + r"(?:[ \t]{1,8}|%20)"
    r"(?!(?:tokens?|auth|authentication|scheme)(?![\w.~+/=-]))([\w.~+/=%-]+)",
    r"sig(?<=[?&;_-]sig)(?:nature)?=([^\s&'\"]+)",
    r"key=(?<=[?&]key=)([^\s&'\"]+)",
    r"watermark[^{(\n]{0,16}[{(][^{}()]{0,400}?\bkey\\?['\"]? ?[:=] ?\\?['\"]?(\d+)",
)
# Base64 has a digit, padding or a capital inside; the English word after "basic" has none.
_BASIC = re.compile(_word("basic") + r"[ \t]{1,8}([a-z0-9+/]{4,}={0,2})", re.ASCII)
_BASE64 = re.compile(r"[0-9+=]|.[A-Z].*[a-z]|[a-z][A-Z]")

# A client chooses its id, and may put any character in it.
_ID = r"[^\s'\"]{0,400}[^\s'\".,:;)\]}]"
_WORDY_PREFIXES = ("pool-", "pooling-", "score-", "rerank-", "classify-", "resp_")
_CONTENT_SHAPES = _compile(
    "chatcmpl-" + _ID,
    *(_word(prefix) + _ID for prefix in ("cmpl-", "embd-")),
    # These are ordinary words too, and an id after one has a digit or an @.
    *(_word(prefix) + r"(?=[^\s'\"]{0,80}[\d@])" + _ID for prefix in _WORDY_PREFIXES),
    r"nans detected in logits: (\{[^\n]*)",
    _word("req") + rf"(?:uest)?(?: id)?:? ['\"]?((?=[^\s'\"]{{0,80}}[\d@]){_ID})",
    r"token(?:s| ids?):? (\[[\d, -]+\]?)",
    r"token id:? (\d+)",
    # Longer than any tensor's shape.
    r"\[(?:-?\d{1,7}, ?){8}[\d, -]*\]?",
)

_NAME_END = (
    r"[\w.-]{0,40}(?![\w.-])(?=(?:\\{0,3}['\"])?\]?[ \t]{0,8}[:=]|\\{0,3}['\"], ?b?\\{0,3}['\"])"
)
_SECRET_STEMS = ("token", "key", "secret", "pass", "pwd", "credential", "auth", "cookie", "jwt")
_SECRET_NAMES = _compile(*(stem + _NAME_END for stem in (*_SECRET_STEMS, "connection")))
_CONTENT_NAMES = _compile(*(stem + _NAME_END for stem in ("_id", "prompt")))
_NAME_START = re.compile(r"[\w.-]*", re.ASCII)
_FLAG = re.compile(r"--(?<![\w-]--)[a-z][\w.+-]{1,120}(?=[ \t=]|\\?['\"],)", re.ASCII)

_QUOTED = r"""[bru]?(?:"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|\\{1,3}["'].*?(?:\\["']|$))"""
_ASSIGNMENT = re.compile(r"(?:\\{0,3}['\"])?\]?[ \t]{0,8}(?::(?!:)|=>?(?!=))[ \t]*")
_PAIR = re.compile(r"\\{0,3}['\"], ?")
_STRING = re.compile(_QUOTED, re.DOTALL)
_NOTHING = re.compile(r"(?:none|null|true|false|<redacted>|\[\]|''|\"\")(?![^\s,;&)\]}'\"\\])")
_OPENING = re.compile(r"(?:[a-z_.]{1,40}(?=\())?[\[({]")
_BRACKET = re.compile(_QUOTED + r"|[\[\](){}]", re.DOTALL)
_BARE = re.compile(
    r"(?:(?:bearer|basic|token|digest|negotiate) +)?(?:[^\s,;&]+|[,;&](?!\s|$|[\w-]{1,40}=))+"
)
_REST_OF_LINE = re.compile(r"[^\r\n]+")
_YAML_BLOCK = re.compile(r"[|>]?-?(?:\r?\n(?:[ \t]*- |[ \t]+(?![\w-]+:(?:\s|$)))[^\r\n]+)+")
_FLAG_VALUES = re.compile(rf"[ \t]+((?:{_QUOTED}|\S+)(?:[ \t]+(?!-)(?:{_QUOTED}|\S+))*)")
_LISTED_VALUES = re.compile(
    rf"\\?['\"],\s*((?!\\?['\"]--){_QUOTED}(?:,\s*(?!\\?['\"]-){_QUOTED})*)"
)


def secret_spans(text: str) -> Iterator[Span]:
    lowered = _lower(text)
    yield from _shapes(_CASED_SHAPES, text)
    yield from _shapes(_LOWERED_SHAPES, lowered)
    yield from credential_spans(text)
    for match in _BASIC.finditer(lowered):
        if _BASE64.search(text[match.start(1) : match.end(1)][:64]):
            yield match.span(1)
    yield from _named_values(_SECRET_NAMES, is_secret_name, text, lowered)
    yield from _flag_values(lowered)


def content_spans(text: str) -> Iterator[Span]:
    """Find request ids, token ids, and prompts that are labelled as such."""
    lowered = _lower(text)
    yield from _shapes(_CONTENT_SHAPES, lowered)
    yield from _named_values(_CONTENT_NAMES, is_content_name, text, lowered)


def _lower(text: str) -> str:
    # The dotted capital I is the one character that lowers to two, which would shift the spans.
    return text.replace("\u0130", "I").lower()


def _shapes(patterns: list[re.Pattern[str]], text: str) -> Iterator[Span]:
    for pattern in patterns:
        for match in pattern.finditer(text):
            yield match.span(pattern.groups)


def _named_values(
    patterns: list[re.Pattern[str]], wanted: Callable[[str], bool], text: str, lowered: str
) -> Iterator[Span]:
    for pattern in patterns:
        position = 0
        while match := pattern.search(lowered, position):
            stem, position = match.span()
            before = _NAME_START.match(text[max(0, stem - 60) : stem][::-1])
            start = stem - (before.end() if before else 0)
            if wanted(text[start:position]) and (span := _value(lowered, start, position)):
                yield span
                position = span[1]


def _value(text: str, name_start: int, name_end: int) -> Span | None:
    separator = _ASSIGNMENT.match(text, name_end)
    if not separator and "(" in text[max(0, name_start - 3) : name_start]:
        separator = _PAIR.match(text, name_end)
    if not separator or _NOTHING.match(text, start := separator.end()):
        return None
    if match := _STRING.match(text, start):
        quote = text[start]
        if quote in "'\"" and match.end() - start > 2 and text[match.end() - 1] == quote:
            return start + 1, match.end() - 1
        return match.span()
    if match := _OPENING.match(text, start):
        return start, _closing(text, match.end())
    whole_line = text.endswith(("cookie", "authorization"), 0, name_end)
    match = _YAML_BLOCK.match(text, start) or (_REST_OF_LINE if whole_line else _BARE).match(
        text, start
    )
    return match.span() if match else None


def _closing(text: str, start: int) -> int:
    depth = 1
    for count, match in enumerate(_BRACKET.finditer(text, start)):
        depth += (match[0] in "[({") - (match[0] in "])}")
        if depth == 0:
            return match.end()
        if count > 10_000:
            break
    return len(text)


def _flag_values(text: str) -> Iterator[Span]:
    position = 0
    while match := _FLAG.search(text, position):
        position = match.end()
        if not is_secret_flag(match[0]):
            continue
        if text[position] == "=":
            span = _value(text, match.start(), position)
        else:
            values = _FLAG_VALUES.match(text, position) or _LISTED_VALUES.match(text, position)
            span = values.span(1) if values and not values[1].startswith("--") else None
        if span:
            yield span
            position = span[1]
