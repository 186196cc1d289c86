"""What each part of a summary gives to the terminal, the JSON and the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from vllm_probe.causes.finding import Finding

Data = TypeVar("Data", covariant=True)


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    # None stands for what is not known.
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section(Generic[Data]):
    # A struct whose fields are top-level keys of `summary --json`. The rest is worded from them.
    data: Data
    findings: Sequence[Finding] = ()
    table: Table | None = None
    # Sentences that go under the table.
    lines: Sequence[str] = ()
    # Those of them that the first screen shows too.
    brief: Sequence[str] = ()

    def as_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self.data))
