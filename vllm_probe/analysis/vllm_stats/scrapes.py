"""vLLM's own /metrics: watched at a URL for a few seconds, or as saved scrapes."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.endpoint import Endpoint, ScrapeError
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.stuck import STUCK_S
from vllm_probe.analysis.summary.from_metrics import findings_between
from vllm_probe.analysis.vllm_stats import series
from vllm_probe.analysis.vllm_stats.load import Load, Reading
from vllm_probe.analysis.vllm_stats.replica import SINCE_START, Replica, Source
from vllm_probe.analysis.vllm_stats.series import EngineKey, Scrape
from vllm_probe.causes.flags import Flags
from vllm_probe.wording import counted

WATCH_S, EVERY_S, _IDLE_S = 5.0, 0.5, 2.0
_MAX_SCRAPES = 20_000
_USED = "|".join([*series.GAUGES, *series.COUNTERS, *series.BUCKETS, series.SETTINGS])
# The parser is slow, so it is given only these lines. A pasted one may be indented or quoted.
_SAMPLE = re.compile(
    rf"^[ \t>]*(({series.PREFIX}(?:{_USED}))(?:\{{.*\}})?)[ \t]+(\S+)(?:[ \t]+\d+)?[ \t\r]*$",
    re.MULTILINE,
)
# Either changes when the server starts again.
_BORN = re.compile(
    r"^(?:process_start_time_seconds|vllm:prompt_tokens_created\S*) (\S+)", re.MULTILINE
)
IS_SCRAPE = re.compile(rf"^[ \t>]*{series.PREFIX}\w+(?:\{{.*\}})? +[\d.]".encode(), re.MULTILINE)


@dataclass
class Page:
    """One reply of /metrics."""

    engines: dict[EngineKey, Scrape] = field(default_factory=dict)
    settings: list[dict[str, str]] = field(default_factory=list)
    # When its server started, if it says.
    born: str | None = None

    def follows(self, earlier: "Page") -> bool:
        """Whether the same start of the same server gave both."""
        own = (e.was_reset_since(earlier.engines.get(key, e)) for key, e in self.engines.items())
        return self.born == earlier.born and not any(own)

    def flags(self, key: EngineKey) -> Flags:
        return series.flags_for(key, [*self.settings], self.engines[key])


def pages(texts: Iterable[str]) -> Iterator[Page]:
    """A file may hold many scrapes, so a series that comes again begins the next."""
    page, seen = Page(), set[str]()
    parsed: dict[str, dict[str, str] | None] = {}
    born = None
    for text in texts:
        page.born = born = born or _born(text)
        for whole, name, value in _SAMPLE.findall(text.replace("\xa0", " ")):
            if whole in seen:
                yield page
                page, seen = Page(born=born), set()
            seen.add(whole)
            if whole not in parsed:
                parsed[whole] = _labels(whole)
            if (labels := parsed[whole]) is None:
                continue
            if name.endswith(series.SETTINGS):
                page.settings.append(labels)
            elif (figure := series.figure_of(name, labels)) and _is_number(value):
                scrape = page.engines.setdefault(series.engine_key(labels), Scrape())
                series.put(scrape, figure, float(value))
    yield page


def page_of(body: bytes) -> Page:
    return next(pages([body.decode(errors="replace")]))


def _born(text: str) -> str | None:
    found = _BORN.search(text)
    return f"{float(found[1]):.0f}" if found and _is_number(found[1]) else None


def _labels(sample: str) -> dict[str, str] | None:
    try:
        return next(iter(text_string_to_metric_families(f"{sample} 0"))).samples[0].labels
    except (ValueError, LookupError, StopIteration):
        return None


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\d+\.?\d*(?:[eE][+-]?\d+)?", text))


def watch(endpoint: Endpoint, first: bytes) -> Source:
    """A server whose requests stand still is watched for longer, to see whether it is stuck."""
    began_s, last = time.time(), first
    timed = [(began_s, page_of(first))]
    while time.time() - began_s < _watch_s(timed[0][1], timed[-1][1]):
        time.sleep(EVERY_S)
        last = endpoint.fetch()
        timed.append((time.time(), page := page_of(last)))
        if not (page.engines and page.follows(timed[-2][1])):
            raise ScrapeError(
                "it restarted, or several servers answer in turn behind a load balancer. Give "
                "each replica's own address"
            )
    replicas = timed_replicas(timed, endpoint.name)
    _add_probe_findings(replicas, first, last)
    how = f"for {time.time() - began_s:.0f} s"
    return Source("url", replicas, f"/metrics of {endpoint.name} {how}", stuck_after_s=STUCK_S)


def _watch_s(first: Page, last: Page) -> float:
    if first.engines != last.engines:
        return WATCH_S
    # Requests that end within one step never show as running, so even an idle server is watched.
    is_busy = any(
        each.queue and (each.queue.running or each.queue.waiting) for each in first.engines.values()
    )
    return STUCK_S + 2 * EVERY_S if is_busy else _IDLE_S


def timed_replicas(timed: Sequence[tuple[float, Page]], name: str) -> list[Replica]:
    """Of pages of one server, each with its Unix time."""
    last, replicas = timed[-1][1], []
    names = series.name_engines(list(last.engines), name)
    for key, own_name in zip(last.engines, names, strict=True):
        own = [(time_s, page.engines[key]) for time_s, page in timed if key in page.engines]
        flags = last.flags(key)
        load = Load(flags, own[0][1].counters)
        for (earlier_s, earlier), (time_s, scrape) in pairwise(own):
            load.add(scrape.reading(earlier, time_s, time_s - earlier_s))
        if not own[1:]:
            load.add(Reading(queue=own[0][1].queue))
        since_start = _counters(flags, [own[-1][1]])
        replicas.append(Replica(own_name, load, _model(key), since_start, SINCE_START))
    return replicas


def _counters(flags: Flags, scrapes: list[Scrape]) -> Load:
    """What was counted between these, or up to the only one."""
    load = Load(flags, scrapes[0].counters if scrapes[1:] else None)
    for earlier, scrape in pairwise(scrapes) if scrapes[1:] else [(None, scrapes[0])]:
        load.add(Reading(counts=scrape.reading(earlier, None, 0).counts))
    return load


def _model(key: EngineKey) -> str | None:
    return dict(key).get("model_name")


def _add_probe_findings(replicas: list[Replica], first: bytes, last: bytes) -> None:
    """vLLM lists its engines in the order of their ranks."""
    found = findings_between(first, last)
    if len(found) == len(replicas):
        for replica, own in zip(replicas, found, strict=True):
            replica.probe_findings = own


def read_saved(paths: Sequence[Path], names: dict[Path, str]) -> Source:
    """Scrapes have no time, so those of one start of a server go in the order of their counters."""
    damage, total = Damage(), 0
    starts: defaultdict[str | None, list[tuple[Path, Page]]] = defaultdict(list)
    for path in paths:
        for page in pages(block.decode(errors="replace") for block in read_blocks(path, damage)):
            if (total := total + 1) > _MAX_SCRAPES:
                raise InputError(
                    f"That is over {_MAX_SCRAPES:,} scrapes. Give fewer, or a Prometheus server."
                )
            starts[page.born].append((path, page))
    replicas = [replica for own in starts.values() for replica in _saved_replicas(own, names)]
    if not replicas:
        raise InputError(
            f"{paths[0]} has none of the metrics of vLLM's that say how it serves, such as "
            "vllm:num_requests_running. Save the whole page: curl -s http://HOST:8000/metrics"
        )
    return Source("scrapes", replicas, counted(total, "saved scrape"), damage.notes())


def _saved_replicas(saved: list[tuple[Path, Page]], names: dict[Path, str]) -> Iterator[Replica]:
    keys = list({key: None for _, page in saved for key in page.engines})
    for key, name in zip(keys, series.name_engines(keys, names[saved[-1][0]]), strict=True):
        own = [page for _, page in saved if key in page.engines]
        if len({path for path, _ in saved}) == len(saved):
            own.sort(key=lambda page: sum(page.engines[key].counters.values()))
        # The last one in a file may be cut short.
        flags = next((page for page in own[::-1] if page.settings), own[-1]).flags(key)
        scrapes = [page.engines[key] for page in own]
        moments = Load(flags, scrapes[-1].counters)
        for scrape in scrapes:
            moments.add(Reading(queue=scrape.queue))
        if scrapes[0].counters == scrapes[-1].counters:
            scrapes = scrapes[-1:]
        when = "between the first scrape and the last" if scrapes[1:] else SINCE_START
        yield Replica(name, moments, _model(key), _counters(flags, scrapes), when)
