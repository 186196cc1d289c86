"""The present state of some servers, from their metrics."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from vllm_probe.analysis.read import engine as saved
from vllm_probe.analysis.read.endpoint import Endpoint, ScrapeError
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.failures import Failure
from vllm_probe.analysis.read.metrics_reader import MetricsReader
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.probe_metrics import Counts, Metrics, dropped, parse
from vllm_probe.analysis.read.selection import ALL_TIME, Selection
from vllm_probe.analysis.read.stuck import STUCK_S, Stuck
from vllm_probe.analysis.summary import from_metrics
from vllm_probe.analysis.summary.incidents import failure_finding, stuck_finding
from vllm_probe.analysis.summary.targets import Met, measure, with_targets
from vllm_probe.analysis.top.history import History, Period
from vllm_probe.analysis.top.row import Row
from vllm_probe.analysis.vllm_stats import scrapes
from vllm_probe.analysis.vllm_stats.findings import judge
from vllm_probe.analysis.vllm_stats.prometheus import Prometheus
from vllm_probe.analysis.vllm_stats.replica import Source
from vllm_probe.analysis.vllm_stats.sources import identify
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.slo import Slo

WINDOW_S = 30
# Prometheus and a log have a reading only every 10 s or more. They are read again this often.
LATELY, _AGAIN_S = Selection(since="3m"), 10
_MAX_READERS = 32
_API_SERVER = -1
# A few requests that met their targets are no reason to hide what holds up the others.
_FEWEST_TO_MEET = 20


class Snapshot(NamedTuple):
    """A server's metrics text, the Unix time at which it was true, and what its folder adds."""

    text: bytes
    time_s: float
    flags: Flags | None = None
    stuck: Stuck | None = None
    running: bool = True
    failures: Sequence[Failure] = ()
    inputs: Inputs | None = None


@dataclass(frozen=True)
class Engine:
    """One line of the view."""

    name: str
    # None if the server could not be read.
    row: Row | None = None
    findings: list[Finding] = field(default_factory=list)
    # What limits the figures, to follow the name.
    note: str | None = None
    # Whether reading it again in some seconds would say more.
    is_live: bool = False
    is_pooling: bool = False
    has_probe: bool = True
    met: Met | None = None


class Server:
    """`read` raises ScrapeError or InputError if the server cannot be read."""

    def __init__(self, name: str, read: Callable[[], Snapshot | Source]) -> None:
        self.name = name
        # In place of the targets that it was started with.
        self.slo: Slo | None = None
        self._read = read
        self._histories: defaultdict[int | None, History] = defaultdict(lambda: History(WINDOW_S))
        self._pages: deque[tuple[float, scrapes.Page]] = deque()
        self._process_start: str | None = None
        self._source: tuple[float, list[Engine]] | None = None

    @classmethod
    def at(cls, url: str, labels: Sequence[str] = ()) -> "Server":
        endpoint = Endpoint(url)

        def read() -> Snapshot | Source:
            found = identify(endpoint)
            if isinstance(found, Prometheus):
                return found.read(found.period(LATELY), labels)
            return Snapshot(found, time.time())

        return cls(endpoint.name, read)

    def engines(self) -> list[Engine]:
        """Read it again. Until there are two readings, the period is since the server's start."""
        if self._source and time.monotonic() - self._source[0] < _AGAIN_S:
            return self._source[1]
        try:
            snapshot = self._read()
            if isinstance(snapshot, Source):
                self._source = time.monotonic(), _engines_of(snapshot)
                return self._source[1]
            metrics = parse(snapshot.text)
        except (ScrapeError, InputError) as error:
            return self._unread(str(error).removesuffix("."))
        except (ValueError, KeyError, msgspec.DecodeError):
            return self._unread("its reply is not Prometheus's text format")
        if metrics.process_start != self._process_start:
            self._process_start = metrics.process_start
            self._histories.clear()
        engines = (
            self._of_probe(snapshot, metrics) if metrics.has_probe or snapshot.failures else []
        )
        is_judged = any(
            each.value("request_seconds_total") is not None for each in metrics.engines.values()
        )
        if is_judged or not (own := self._of_vllm(snapshot)):
            return engines or self._unread("it has no metrics of vLLM or of the probe")
        found = [finding for engine in engines for finding in engine.findings]
        own[0] = replace(own[0], findings=[*found, *own[0].findings])
        return (
            [replace(each, note=engines[0].note, has_probe=True) for each in own]
            if engines
            else own
        )

    def _of_vllm(self, snapshot: Snapshot) -> list[Engine]:
        pages, page = self._pages, scrapes.page_of(snapshot.text)
        if pages and not page.follows(pages[-1][1]):
            pages.clear()
        pages.append((snapshot.time_s, page))
        while len(pages) > 2 and snapshot.time_s - pages[1][0] >= WINDOW_S:
            pages.popleft()
        replicas = scrapes.timed_replicas(list(pages), self.name)
        if len(pages) > 1:
            replicas = [replace(each, counted=None) for each in replicas]
        source = Source("url", replicas, "", stuck_after_s=STUCK_S)
        return [replace(each, is_live=True) for each in _engines_of(source)]

    def _of_probe(self, snapshot: Snapshot, metrics: Metrics) -> list[Engine]:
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
            flags = metrics.flags_of(period.counts, msgspec.to_builtins(snapshot.flags or Flags()))
            found = from_metrics.judge(period.counts, api_server, flags)
            met = self._met(snapshot, period, flags, rank)
            if met and (met.are_missed or met.requests >= _FEWEST_TO_MEET):
                found = [each for each in with_targets(found, met) if each.problem]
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
            elif unranked.by_label("not_recording") or period.counts.by_label("not_recording"):
                note = "is not recording everything; its log and `vllm-probe summary` say why"
            elif any(dropped(counts) for counts in (period.counts, api_server)):
                note = "has lost data, and `vllm-probe summary` says for which period"
            elif period.counts.value("request_seconds_total") is None:
                note = "has no scheduler metrics of the probe's, so most causes cannot be seen"
            elif self.slo and not met:
                note = "was not started with these targets, so only its folder can show them"
            name = f"{self.name} DP{rank}" if len(shown) > 1 else self.name
            row = Row.of_probe(period, flags.is_pooling)
            engines.append(
                Engine(name, row, found, note, snapshot.running, flags.is_pooling, met=met)
            )
        return engines

    def _met(
        self, snapshot: Snapshot, period: Period, flags: Flags, rank: int | None
    ) -> Met | None:
        if (slo := flags.targets) and self.slo in (None, slo):
            return Met.of_totals(slo, MetricsReader(period.counts, Counts(), flags).totals)
        if not (self.slo and snapshot.inputs):
            return None
        since_us = round(1e6 * (snapshot.time_s - WINDOW_S)) if snapshot.running else 0
        own = ((each.run, rank) for each in saved.engines(snapshot.inputs) if each.dp_rank == rank)
        lately = ALL_TIME._replace(first_us=since_us)
        return measure(snapshot.inputs, lately, self.slo, None, engine=next(own, None))

    def _unread(self, reason: str) -> list[Engine]:
        return [Engine(self.name, note=f"cannot be read: {reason}")]


def _engines_of(source: Source) -> list[Engine]:
    engines, failures = [], [each for each in source.remarks if each.problem]
    for replica in source.replicas:
        found = [*failures, *(each for each in judge(replica, source).findings if each.problem)]
        engines.append(Engine(replica.name, Row.of_vllm(replica), found, has_probe=False))
        failures = []
    return engines


def read_all(servers: Sequence[Server]) -> list[Engine]:
    """At the same time, so that a server that hangs does not hold up the others."""
    with ThreadPoolExecutor(min(len(servers), _MAX_READERS)) as pool:
        return [engine for engines in pool.map(Server.engines, servers) for engine in engines]
