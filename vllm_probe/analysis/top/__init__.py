"""The present state of some servers, from their metrics."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from vllm_probe.analysis.read.failures import Failure
from vllm_probe.analysis.read.stuck import Stuck
from vllm_probe.analysis.summary.incidents import failure_finding, stuck_finding
from vllm_probe.analysis.top import findings
from vllm_probe.analysis.top.counts import Counts, dropped, parse
from vllm_probe.analysis.top.history import History, Period
from vllm_probe.analysis.top.scrape import Endpoint, ScrapeError
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags

WINDOW_S = 30
_MAX_READERS = 32
_API_SERVER = -1


class Snapshot(NamedTuple):
    """A server's metrics text, the Unix time at which it was true, and what its folder adds."""

    text: bytes
    time_s: float
    flags: Flags | None = None
    stuck: Stuck | None = None
    running: bool = True
    failures: Sequence[Failure] = ()


@dataclass(frozen=True)
class Engine:
    """One line of the view."""

    name: str
    # None if the server could not be read.
    period: Period | None = None
    findings: list[Finding] = field(default_factory=list)
    # What limits the figures, to follow the name.
    note: str | None = None
    is_running: bool = False
    is_pooling: bool = False

    @property
    def is_judged(self) -> bool:
        return bool(self.period and self.period.counts.value("request_seconds_total") is not None)

    @property
    def had_work(self) -> bool:
        return bool(self.period and any(self.period.counts.totals.values()))


class Server:
    """`read` raises ScrapeError if the server cannot be read."""

    def __init__(self, name: str, read: Callable[[], Snapshot]) -> None:
        self.name = name
        self._read = read
        self._histories: defaultdict[int | None, History] = defaultdict(lambda: History(WINDOW_S))
        self._process_start: str | None = None

    @classmethod
    def at(cls, url: str) -> "Server":
        endpoint = Endpoint(url)
        return cls(endpoint.name, lambda: Snapshot(endpoint.fetch(), time.time()))

    def engines(self) -> list[Engine]:
        """Read it again. Until there are two readings, the period is since the server's start."""
        try:
            snapshot = self._read()
            metrics = parse(snapshot.text)
        except ScrapeError as error:
            return self._unread(str(error))
        except (ValueError, KeyError, msgspec.DecodeError):
            return self._unread("its reply is not Prometheus's text format")
        if not (metrics.has_probe or metrics.has_vllm or snapshot.failures):
            return self._unread("it has no metrics of vLLM or of the probe")
        if metrics.process_start != self._process_start:
            self._process_start = metrics.process_start
            self._histories.clear()
        shown = dict(metrics.engines)
        unranked = shown.pop(None, Counts())
        shown = shown or {None: unranked}
        engines: list[Engine] = []
        # What has no rank is the API server's, and concerns every engine.
        own = self._histories[_API_SERVER].add(snapshot.time_s, unranked)
        api_server = own.counts if own and snapshot.running else unranked
        for rank in sorted(shown, key=lambda rank: rank or 0):
            period = self._histories[rank].add(snapshot.time_s, shown[rank])
            if period is None or not snapshot.running:
                period = Period(shown[rank])
            limits = {k: round(v) for k, v in period.counts.by_label("scheduler_limit").items()}
            flags = Flags.of(limits, metrics.flags, msgspec.to_builtins(snapshot.flags or Flags()))
            found = findings.judge(period.counts, api_server, flags)
            if snapshot.failures:
                others = [finding for finding in found if finding.kind != "crash"]
                # It is the whole server's, so only its first engine shows it.
                found = others if engines else [failure_finding(snapshot.failures[0]), *others]
            if snapshot.stuck and snapshot.running and not engines:
                others = [finding for finding in found if finding.kind != "stuck"]
                found = [stuck_finding(snapshot.stuck), *others]
            note = None
            if not snapshot.running:
                note = "is not running"
            elif not metrics.has_probe:
                note = "runs without the probe, so causes cannot be seen; set BI100_PROFILE=1"
            elif unranked.by_label("not_recording") or period.counts.by_label("not_recording"):
                note = "is not recording everything; its log and `vllm-probe summary` say why"
            elif any(dropped(counts) for counts in (period.counts, api_server)):
                note = "has lost data, and `vllm-probe summary` says for which period"
            elif period.counts.value("request_seconds_total") is None:
                note = "has no scheduler metrics, so causes cannot be seen"
            name = f"{self.name} DP{rank}" if len(shown) > 1 else self.name
            engines.append(Engine(name, period, found, note, snapshot.running, flags.is_pooling))
        return engines

    def _unread(self, reason: str) -> list[Engine]:
        return [Engine(self.name, note=f"cannot be read: {reason}")]


def read_all(servers: Sequence[Server]) -> list[Engine]:
    """At the same time, so that a server that hangs does not hold up the others."""
    with ThreadPoolExecutor(min(len(servers), _MAX_READERS)) as pool:
        return [engine for engines in pool.map(Server.engines, servers) for engine in engines]
