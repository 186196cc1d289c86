"""Keeps the parts of an exception's message that cannot have come from a request.

Any exception raised while serving may quote a prompt, a stop string, a schema or an id, in any
form. So nothing is searched for and removed. A part is kept only if it is written in the code that
raised it, or is one of the wordings of Python, torch and CUDA below.
"""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType

from vllm_probe.redact.patterns import Span
from vllm_probe.redact.redactor import REDACTED, text_of
from vllm_probe.stacks import shorten

_MAX_CHARACTERS = 16_000
# A message is often built a call or two above the `raise`.
_FRAMES_READ = 3
_MIN_PHRASE = 5

# One regular expression a line. `#` is a size or a count. No number here can be a token's id.
_WORDINGS = r"""
(?:CUDA|HIP|XPU|NPU) out of memory|out of memory|Tried to allocate # [KMGT]iB
GPU # has a total capacity of # [KMGT]iB of which # (?:bytes|[KMGT]iB) is free
(?:Including non-PyTorch memory, this process|Process #) has # [KMGT]iB memory in use
Of the allocated memory # [KMGT]iB is allocated by PyTorch
with # [KMGT]iB allocated in private pools
and # [KMGT]iB is reserved by PyTorch but unallocated|std::bad_alloc
\[enforce fail at alloc_cpu\.cpp:#\] err == 0|Error code 12 \(Cannot allocate memory\)
DefaultCPUAllocator: (?:can't allocate memory|not enough memory): you tried to allocate # bytes
(?:CUDA|HIP)(?: driver| runtime)? [Ee]rror|Triton Error \[(?:CUDA|HIP)\]|cuDNN error
an illegal (?:memory access|instruction) was encountered|device-side assert triggered
misaligned address|unspecified launch failure|the launch timed out and was terminated
uncorrectable (?:ECC error encountered|NVLink error detected during the execution)
invalid (?:argument|configuration argument|resource handle|device (?:function|ordinal))
no kernel image is available for execution on the device|too many resources requested for launch
operation (?:not permitted when stream is capturing|failed due to a previous error during capture)
unknown error|hardware stack error|GPU (?:is lost|has fallen off the bus)|context is destroyed
CU(?:BLAS|DNN)_STATUS_(?:(?:ALLOC|EXECUTION)_FAILED|INTERNAL_ERROR|INVALID_VALUE|BAD_PARAM)
CU(?:BLAS|DNN)_STATUS_NOT_(?:INITIALIZED|SUPPORTED)|Memory access fault by GPU
[NR]CCL (?:error|communicator was aborted)|nccl(?:System|Internal|Remote|UnhandledCuda)Error
unhandled (?:system|cuda) error|internal error|invalid usage|failed to recv|Read error
remote process exited or there was a network error|Connection closed by (?:remote )?peer
Watchdog caught collective operation timeout|ran for # milliseconds before timing out
Timed out waiting #ms for (?:recv|send) operation to complete
Application timeout caused pair closure
probability tensor contains either `inf`, `nan` or element < 0
Expected all tensors to be on the same device|index out of range in self
is out of bounds for dimension # with size #|is invalid for input of size #
The (?:expanded )?size of (?:tensor a|the tensor) \(#\) must match the
(?:size of tensor b|existing size) \(#\) at non-singleton dimension #
mat1 and mat2 shapes cannot be multiplied \(#x# and #x#\)|could not broadcast input array
(?:list|tuple|string)(?: assignment)? index out of range|pop from (?:an )?empty (?:list|deque|set)
'(?:NoneType|bool|int|float|str|bytes|list|tuple|set|dict|Tensor)'
object (?:has no attribute|is not (?:callable|iterable|subscriptable))
(?:float |integer )?division (?:or modulo )?by zero|maximum recursion depth exceeded
(?:not enough|too many) values to unpack|unsupported operand type\(s\)|unhashable type
(?:dictionary|Set) changed size during iteration|got an unexpected keyword argument
invalid literal for int\(\) with base #|could not convert string to float
No module named|cannot import name|is not defined|codec can't (?:en|de)code
Fatal Python error|Segmentation fault|Bus error|Aborted|Illegal instruction|died unexpectedly
The actor died|The actor is dead because its worker process has died|\[Errno #\]
"""
# Each is searched for alone, so that one cannot hide another that overlaps it.
_KNOWN = [
    re.compile(rf"(?<!\w)(?:{pattern})(?!\w)")
    for pattern in (
        *_WORDINGS.strip().replace("#", r"\d{1,20}(?:\.\d{1,3})?").splitlines(),
        "|".join(re.escape(os.strerror(number)) for number in errno.errorcode),
    )
]
_QUOTED_NAME = re.compile(r"'([\w.]{1,80})'")
_PLACEHOLDER = re.compile(r"%[-.\d]*[sdrf]|\{[^{}]{0,40}\}")
_SEPARATOR = re.compile(r"[.,:;]?\s{0,2}")


def safe_message(error: BaseException) -> str:
    """The exception's message, with `<redacted>` for all that is not known to be the code's own."""
    constants: set[str] = set()
    names: set[str] = set()
    for code in _raising_code(error):
        constants.update(each for each in code.co_consts if type(each) is str)
        names.update(code.co_names)
    text = text_of(error)
    if text in constants:
        return text
    head = text[:_MAX_CHARACTERS]
    quoted = (m.span() for m in _QUOTED_NAME.finditer(head) if m[1] in names or m[1] in constants)
    return _keeping(text, [*_known_spans(head), *_phrase_spans(head, constants), *quoted])


def safe_text(text: str) -> str:
    """As `safe_message`, for a message whose code is not at hand."""
    return _keeping(text, list(_known_spans(text[:_MAX_CHARACTERS])))


def describe_error(error: BaseException) -> str:
    """An exception's type, safe message and place, for one of the probe's own log lines."""
    text = f"{type(error).__name__}: {safe_message(error)[:300]}".removesuffix(": ")
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
        text += f" (at {shorten(frame.f_code.co_filename)}:{line})"
    return text


def _raising_code(error: BaseException) -> Iterator[CodeType]:
    """The code of imported modules. A request's template or grammar may have made any other.

    It reads no file, since the serving thread gets here when a feature of the probe fails.
    """
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-_FRAMES_READ:]:
        module = sys.modules.get(str(frame.f_globals.get("__name__")))
        if getattr(module, "__dict__", {}).get("__file__") == frame.f_code.co_filename:
            yield frame.f_code


def _known_spans(text: str) -> Iterator[Span]:
    return (match.span() for pattern in _KNOWN for match in pattern.finditer(text))


def _phrase_spans(text: str, constants: set[str]) -> Iterator[Span]:
    """Each phrase counts once, or a common one would show its places in a quoted prompt."""
    for phrase in {part for each in constants for part in _PLACEHOLDER.split(each)}:
        if len(phrase) >= _MIN_PHRASE and " " in phrase and (at := text.find(phrase)) >= 0:
            yield at, at + len(phrase)


def _keeping(text: str, spans: list[Span]) -> str:
    pieces, position = list[str](), 0
    for first, last in sorted(spans):
        if last > position:
            pieces += _instead_of(text[position:first]), text[max(first, position) : last]
            position = last
    return "".join(pieces) + _instead_of(text[position:])


def _instead_of(gap: str) -> str:
    if _SEPARATOR.fullmatch(gap):
        return gap
    before = next((each for each in (": ", ". ", " ") if gap.startswith(each)), "")
    return before + REDACTED + (gap[-1] if gap[-1] in " \n" else "")
