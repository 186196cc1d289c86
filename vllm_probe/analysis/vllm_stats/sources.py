"""Tells a URL, a scrape or a plain log from the probe's own files, and reads it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from vllm_probe.analysis.explain.log import judge_log
from vllm_probe.analysis.read.archive_names import ARCHIVES
from vllm_probe.analysis.read.blocks import counting, first_bytes
from vllm_probe.analysis.read.endpoint import Endpoint, ScrapeError, is_url
from vllm_probe.analysis.read.errors import STDIN, InputError
from vllm_probe.analysis.read.failures import describe_failure
from vllm_probe.analysis.read.paths import resolve
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.selection import ALL_TIME, Selection
from vllm_probe.analysis.summary.incidents import failure_finding
from vllm_probe.analysis.vllm_stats import scrapes
from vllm_probe.analysis.vllm_stats.load import Load
from vllm_probe.analysis.vllm_stats.log import HasRecordsError, PlainLog, Start
from vllm_probe.analysis.vllm_stats.prometheus import NotPrometheusError, Prometheus
from vllm_probe.analysis.vllm_stats.replica import Replica, Source
from vllm_probe.analysis.vllm_stats.starts import with_starts
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import date_and_time, listed

_NO_HISTORY = "Give a Prometheus server that scrapes it, or its log."


def read_source(
    paths: Sequence[str],
    selection: Selection,
    labels: Sequence[str] = (),
    progress: Progress | None = None,
    *,
    apart: bool = False,
    every_start: bool = True,
) -> Source | None:
    """None for what the probe wrote.

    With `apart`, no two files are taken for one server's. Without `every_start`, a period has only
    each server's newest start.
    """
    urls = [path for path in paths if is_url(path) and not Path(path).exists()]
    if urls and len(urls) < len(paths):
        raise InputError("Give either URLs or files and folders, and not both.")
    selection.check()
    if urls:
        source = _together(_read_urls(urls, selection, labels))
    elif labels:
        raise InputError("--label selects from a Prometheus server. Give its URL.")
    elif (found := _read_files(paths, selection, progress, apart)) is None:
        return None
    else:
        source = found
    source = with_starts(source, every=selection.has_times and every_start)
    if selection.phase is not None or selection.rank is not None:
        raise InputError("vLLM's own statistics have no phases or ranks. Those need the probe.")
    return source


def _read_urls(urls: Sequence[str], selection: Selection, labels: Sequence[str]) -> list[Source]:
    """At the same time, so that all are watched for the same seconds."""

    def read(endpoint: Endpoint) -> Source | str:
        try:
            return _read_url(endpoint, selection, labels)
        except ScrapeError as error:
            return f"Cannot read {endpoint.name}: {error}."

    with ThreadPoolExecutor(min(len(urls), 128)) as pool:
        read_ = list(pool.map(read, map(Endpoint, dict.fromkeys(urls))))
    faults = [each for each in read_ if isinstance(each, str)]
    sources = [each for each in read_ if not isinstance(each, str)]
    if not sources:
        raise InputError(" ".join(faults[:3]))
    for text in faults:
        verdict = f"{len(faults)} of {len(read_)} servers cannot be read."
        sources[0].remarks.append(Finding("unread", text, headline=verdict))
    return sources


def _read_url(endpoint: Endpoint, selection: Selection, labels: Sequence[str]) -> Source:
    found = identify(endpoint)
    if isinstance(found, Prometheus):
        return found.read(found.period(selection), labels)
    if selection.has_times or labels:
        raise InputError(f"{endpoint.name} is vLLM, which keeps no history. {_NO_HISTORY}")
    if not scrapes.page_of(found).engines:
        raise InputError(
            f"{endpoint.name} has only the probe's metrics. Run `vllm-probe top` on it."
        )
    return scrapes.watch(endpoint, found)


def identify(endpoint: Endpoint) -> bytes | Prometheus:
    """vLLM's page of metrics, or else the Prometheus server that is there. Raises ScrapeError."""
    reply = endpoint.get()
    if not reply.fault and (b"vllm_probe_" in reply.body or scrapes.page_of(reply.body).engines):
        return reply.body
    try:
        return Prometheus(endpoint)
    except NotPrometheusError:
        raise ScrapeError(
            reply.fault
            or "it has no metrics of vLLM, and is no Prometheus server. Give the port that vLLM "
            "serves on; with --disable-log-stats it has no metrics"
        ) from None


def _together(sources: list[Source]) -> Source:
    first = sources[0]
    what = listed([each.what for each in sources]) if len(sources) <= 2 else ""
    return replace(
        first,
        replicas=[replica for each in sources for replica in each.replicas],
        what=what or f"{first.what}, and {len(sources) - 1} more",
        notes=list(dict.fromkeys(note for each in sources for note in each.notes)),
        earlier=[replica for each in sources for replica in each.earlier],
        remarks=[remark for each in sources for remark in each.remarks],
    )


def _read_files(
    paths: Sequence[str], selection: Selection, progress: Progress | None, apart: bool
) -> Source | None:
    inputs = resolve(paths)
    if inputs.folders or Path(STDIN) in inputs.files:
        return None
    saved = [path for path in inputs.files if scrapes.IS_SCRAPE.search(first_bytes(path))]
    if saved and saved != inputs.files:
        raise InputError("Give either saved scrapes or logs, and not both.")
    if saved and selection.has_times:
        raise InputError(f"A saved scrape has no time to select by. {_NO_HISTORY}")
    if saved:
        groups = [[path] for path in saved] if apart else [saved]
        return _together([scrapes.read_saved(group, _short_names(saved)) for group in groups])
    advance, names = counting(inputs.files, progress), _short_names(inputs.files)
    try:
        found = [
            source for p in inputs.files if (source := _read_log(p, names[p], selection, advance))
        ]
    except HasRecordsError:
        return None
    if found and len(found) < len(inputs.files):
        found[0].notes.append(f"Files with no statistics: {len(inputs.files) - len(found):,}.")
    return _together(found) if found else None


def _short_names(paths: list[Path]) -> dict[Path, str]:
    """Without the directories that all share, since a page goes to other people."""
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    return {path: ARCHIVES.get(str(path)) or os.path.relpath(path, shared) for path in paths}


def _read_log(
    path: Path, log_name: str, selection: Selection, advance: Callable[[int], None]
) -> Source | None:
    """Each pod's starts that served. None if no start became ready."""
    log = whole = PlainLog(path, ALL_TIME, advance)
    if not any(s.engines or s.facts.startup for own in log.starts.values() for s in own):
        return None
    source = Source("log", [], f"the log {log_name}", log.damage.notes(), _on_its_clock, 120)
    if selection.has_times:
        if not log.held:
            raise InputError(
                f"The lines of {path} have no time, so --since and --until cannot apply."
            )
        log = PlainLog(path, selection.window(log.held, log.held.last_us, source.notes).period)
    for pod, starts in log.starts.items():
        name = log_name if pod is None or len(log.starts) == 1 else pod
        served = [_replicas(start, name) for start in starts if start.engines]
        if not served and not selection.has_times:
            served = [_replicas(start, name) for start in starts if start.facts.startup]
        source.earlier += [replica for own in served[:-1] for replica in own]
        source.replicas += [replica for own in served[-1:] for replica in own]
    if not source.replicas:
        assert whole.held
        first, last = map(_on_its_clock, whole.held)
        raise InputError(
            f"No statistics match {selection.describe()}. {path} runs from {first} to {last}."
        )
    if selection.until is None:
        source.remarks += _failures(log, path)
    if log.is_sampled:
        source.notes.append("This log is long, so its figures are from a sample of its lines.")
    return source


def _on_its_clock(unix_us: int) -> str:
    return date_and_time(unix_us, seconds=True)[5:]


def _replicas(start: Start, name: str) -> list[Replica]:
    facts = start.facts
    loads = {number: each.load for number, each in start.engines.items()} or {"": Load(facts.flags)}
    return [
        Replica(
            f"{name} engine={int(number or 0)}" if len(loads) > 1 else name,
            load,
            facts.model,
            startup=facts.startup,
            remarks=facts.slow_paths,
        )
        for number, load in loads.items()
    ]


def _failures(log: PlainLog, path: Path) -> list[Finding]:
    """Of the starts at the log's end. One that a later start has put right is not a problem."""
    verdicts = [outcome.verdict for outcome in judge_log(log.tail, str(path))]
    for verdict in [each for each in verdicts if each.status == "failed"][-1:]:
        is_earlier = verdict is not verdicts[-1]
        found = failure_finding(replace(describe_failure(verdict), restarted=is_earlier))
        text = f"In an earlier start: {found.text}" if is_earlier else found.text
        return [replace(found, text=text, problem=not is_earlier or bool(verdict.ready))]
    return []
