"""A period's longest requests, each as `why` would explain it."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from vllm_probe.analysis.read.engine import make_deliveries, make_requests
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import Recording, load
from vllm_probe.analysis.read.selection import Period, Window
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.analysis.why import Request, explain_rows, files_for
from vllm_probe.analysis.why.search import was_pruned
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow
from vllm_probe.ledger.finished import STAMPED_WITHIN_US, as_one

SHOWN = 10
_KEY = "run, dp_rank, id, monotonic_us"
_LONGEST = f"""
WITH ended AS (
    SELECT {_KEY}, max(end_us) AS took_us, monotonic_us + took_us AS ended_us FROM all_requests
    WHERE {{selected}} GROUP BY {_KEY}
), longest AS (
    SELECT e.*, count(*) OVER () AS among,
        took_us + coalesce(if(ended_us - d.monotonic_us <= {STAMPED_WITHIN_US}, late_us, 0), 0)
            AS felt_us
    FROM ended e ASOF LEFT JOIN saved_deliveries d
        ON e.run = d.run AND e.dp_rank = d.dp_rank AND ended_us >= d.monotonic_us
    ORDER BY felt_us DESC, e.monotonic_us, id LIMIT {SHOWN}
)
FROM all_requests JOIN longest USING ({_KEY}) ORDER BY {_KEY}, queued_us
"""


class _Row(RequestRow, kw_only=True):
    steady_us: int
    felt_us: int
    among: int


class Slow(NamedTuple):
    row: RequestRow
    # Its arrival on the recording's steady clock.
    steady_us: int
    total_ms: float
    # None if some of the steps that it waited through are not held.
    explained: Request | None


class Slowest(NamedTuple):
    requests: list[Slow]
    # How many requests they were chosen from.
    among: int


def slowest_requests(recording: Recording, whole: Period | None = None) -> Slowest:
    """Give `whole` if the recording has only the end of that period, as when rollups answer."""
    if not (folders := recording.inputs.folders):
        return Slowest([], 0)
    spans = Spans(Inputs(folders))
    source = _requests_alone(recording, spans, whole) if whole else recording
    make_requests(source)
    make_deliveries(source)
    query = _LONGEST.format(selected=source.window.sql("time_unix_us", "steady_us", "end_us"))
    rows, key = source.database.read(_Row, query), attrgetter(*_KEY.split(", "))
    siblings = [list(own) for _, own in groupby(rows, key)]
    merged = list(map(as_one, siblings))
    explained = {key(row): request for row, request in _explain(recording, spans, merged)}
    found = []
    for row, (first, *_) in zip(merged, siblings, strict=True):
        request = explained.get(key(row))
        total_ms = request.total_ms if request else first.felt_us / 1000
        found.append(Slow(row, row.time_unix_us if whole else first.steady_us, total_ms, request))
    return Slowest(sorted(found, key=lambda slow: -slow.total_ms), rows[0].among if rows else 0)


def _requests_alone(recording: Recording, spans: Spans, period: Period) -> Recording:
    inputs = spans.keeping(
        lambda span: span.path.name.startswith(layout.REQUESTS) and span.overlaps(period)
    )
    loaded = load(recording.database, inputs, may_be_empty=True, schema="requests_alone")
    return replace(loaded, window=Window(period))


def _explain(
    recording: Recording, spans: Spans, rows: list[RequestRow]
) -> list[tuple[RequestRow, Request]]:
    """Requests that need the same files are read together, and no file between them is."""
    if (held := spans.held(layout.SCHEDULER)) is None:
        return []
    first_us = held.first_us if was_pruned(spans) else 0
    together: dict[frozenset[Path], list[RequestRow]] = defaultdict(list)
    for row in rows:
        if row.time_unix_us >= first_us:
            together[files_for(spans, [row]).left_out].append(row)
    found: list[tuple[RequestRow, Request]] = []
    for left_out, own in together.items():
        inputs = replace(spans.inputs, left_out=left_out)
        near = load(recording.database, inputs, may_be_empty=True, schema="near")
        found += zip(own, explain_rows(near, own)[0], strict=True)
        recording.database.run("DROP SCHEMA near CASCADE")
    return found
