"""An entry of the table of causes.

- `patterns` has a regular expression on each line, of which one must be found in the error. Case
  does not count, and white space is one space. Bound every gap, to keep matching linear.
- A named group gives a fact. facts.py works out a few more from those and from the settings.
- A sentence of advice is left out if it names a fact that is not known, or a flag that the
  server's vLLM does not have (see formats/releases.py). `{setting:now}` adds " (now 8)" or nothing.
  An empty fact, such as `{gpu}`, `{cpu}`, `{nvidia}` or `{rocm}`, only says which servers a
  sentence is for. So do `{setting:set}` and `{setting:unset}`.
"""

from dataclasses import dataclass, replace
from typing import Any

from vllm_probe.crash.stages import Stage


@dataclass(frozen=True)
class Cause:
    name: str
    sentence: str
    # Empty for any error that meets the other conditions.
    patterns: str
    advice: tuple[str, ...]
    # The kinds, stages and signals to which it is limited, if any. A kind is as signatures.py
    # gives it; `unfinished` is a start-up's last line, and `refused` a request's error.
    kind: str | None = None
    stages: tuple[Stage, ...] = ()
    signals: tuple[int, ...] = ()
    # A regular expression that one of the traceback's frames must match.
    frame: str = ""
    # One of facts.py's `memory_facts` that must be known. `sentence` may then name those.
    fact: str = ""
    # Whether any feature may be behind it, so that the one in its traceback is named first.
    vague: bool = False


class Causes(list[Cause]):
    """One file's entries. `conditions` are the fields of a `Cause` from `kind` on."""

    def add(self, name: str, sentence: str, patterns: str, *advice: str, **conditions: Any) -> None:
        self.append(Cause(name, sentence, patterns, advice, **conditions))

    def add_kind(self, name: str, sentence: str, *advice: str, **conditions: Any) -> None:
        """Add an entry for any error of a kind, whatever its wording."""
        self.add(name, sentence, "", *advice, **conditions)

    def also(self, patterns: str, **conditions: Any) -> None:
        """Add the entry before it again, under other conditions."""
        self.append(replace(self[-1], patterns=patterns, **conditions))
