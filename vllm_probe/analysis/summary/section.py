"""What each part of a summary gives to the terminal, the JSON and the page."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_probe.analysis.read.database import Row
from vllm_probe.causes.finding import Finding


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    # None stands for what is not known.
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section:
    # Top-level keys of `summary --json`. The rest is worded from them.
    data: Row
    findings: Sequence[Finding] = ()
    table: Table | None = None
    # Sentences that go under the table.
    lines: Sequence[str] = ()
