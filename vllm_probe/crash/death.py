"""What an exit code and a fatal-signal stack say about a process that raised nothing."""

import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_probe.crash.stacks import innermost

_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}


@dataclass(frozen=True)
class Death:
    kind: str
    signal: int | None
    # Reads on from the process's name.
    account: str


def read_fatal_stack(path: Path) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(300_000).strip()
    except OSError:
        return ""


def signal_name(number: int) -> str:
    with suppress(ValueError):
        return f"signal {number} ({signal.Signals(number).name})"
    return f"signal {number}"


def signal_in(text: str) -> int | None:
    """The signal that a line about a death names, in any of the usual ways."""
    if match := re.search(r"(?:exit ?code:? ?-|signal |': -)(\d{1,2})\b", text):
        return int(match[1])
    if match := re.search(r"\b(SIG[A-Z]{3,4}) received", text):
        return next((int(known) for known in signal.Signals if known.name == match[1]), None)
    words = {**_SIGNALS, "Segfault": signal.SIGSEGV, "Killed": signal.SIGKILL}
    return next((int(number) for word, number in words.items() if word in text), None)


def diagnose(exit_code: int | None, fatal_stack: str, *, oom_killed: bool = False) -> Death:
    fatal = _FATAL.search(fatal_stack)
    number: int | None = None
    if exit_code is not None and exit_code < 0:
        number = -exit_code
    elif fatal and fatal[1].strip() in _SIGNALS:
        number = int(_SIGNALS[fatal[1].strip()])

    if number is not None:
        account = f"was killed by {signal_name(number)}"
    else:
        account = "died" if exit_code is None else f"exited with code {exit_code}"
    if fatal:
        account += f": {fatal[1].strip()}"
    if frame := innermost(fatal_stack):
        account += f" at {frame}"

    # The kernel's OOM killer sends only SIGKILL; after any other end its victim was someone else.
    if oom_killed and not fatal and exit_code in (None, -signal.SIGKILL):
        return Death("oom", number, f"{account}, and the cgroup's count of OOM kills rose")
    return Death("shm" if number == signal.SIGBUS else "worker_died", number, account)
