"""What a source of vLLM's own statistics gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from vllm_probe.analysis.vllm_stats.load import Load
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.launch import Startup
from vllm_probe.wording import date_and_time

SINCE_START = "since the server's start"
_IN_UTC = partial(date_and_time, seconds=True)


@dataclass
class Replica:
    """One engine, from one start."""

    name: str
    load: Load
    model: str | None = None
    # A scrape's counters reach further back than its state. `counted_when` says how far.
    counted: Load | None = None
    counted_when: str = ""
    startup: Startup | None = None
    # vLLM's own warnings of slow paths.
    remarks: list[Finding] = field(default_factory=list)
    # For a server whose scrape has the probe's metrics. These replace what the load would give.
    probe_findings: list[Finding] | None = None


@dataclass
class Source:
    kind: Literal["url", "scrapes", "prometheus", "log"]
    replicas: list[Replica]
    # What was read, to follow "Read".
    what: str
    notes: list[str] = field(default_factory=list)
    write_time: Callable[[int], str] = field(default_factory=lambda: _IN_UTC)
    # Nothing changes between two scrapes, so only a longer standstill than this is the engine's.
    stuck_after_s: float = 130
    # What concerns no one replica, such as a log's failure or a URL that cannot be read.
    remarks: list[Finding] = field(default_factory=list)
    # Starts that have ended, where a later one serves.
    earlier: list[Replica] = field(default_factory=list)
