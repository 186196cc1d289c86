"""A period's requests and settled steps as plain rows, from only the files that hold them."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.rollups import parse_row, raw_files
from vllm_probe.analysis.read.selection import ALL_TIME, LAST_US, Period
from vllm_probe.analysis.read.spans import Spans, ends_before
from vllm_probe.analysis.read.unsaved_steps import settle
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow
from vllm_probe.ledger.finished import LateTokens
from vllm_probe.ledger.step import Step

# More take over three seconds and 300 MB to read.
MAX_REQUESTS = 500_000
_MAX_LENGTH_US = 10**12


def _near(inputs: Inputs, period: Period) -> Inputs:
    return inputs if period == ALL_TIME else Spans(inputs).keeping(lambda s: s.overlaps(period))


def _rows(inputs: Inputs, series: str, period: Period) -> Iterator[list[Any]]:
    """Each file's rows that began in a period, the newest file first."""
    for path in reversed(inputs.series(series)):
        rows = [
            parse_row(series, line)
            for block in read_saved_blocks(path, Damage())
            # Requests are written as they end, so they alone are not in order.
            if series == layout.REQUESTS or not ends_before(block, period.first_us)
            for line in block.splitlines()
            if line.strip()
        ]
        if skipped := sum(row is None for row in rows):
            inputs.notes.append(f"Torn or invalid lines in {path.name}, skipped: {skipped:,}.")
        yield [
            row
            for row in filter(None, rows)
            if period.first_us <= row.time_unix_us <= period.last_us
            and 0 <= row.monotonic_us < LAST_US
        ]


def read_requests(inputs: Inputs, period: Period) -> list[RequestRow]:
    """Those that arrived in a period, in that order, up to about the newest MAX_REQUESTS.

    Their first and last tokens' waits in the API server are added to their times.
    """
    inputs, found = _near(inputs, period), dict[object, RequestRow]()
    for rows in _rows(inputs, layout.REQUESTS, period):
        # A folder may hold a copy of a file.
        found |= {
            (row.run, row.dp_rank, row.id, row.monotonic_us, row.queued_us): row
            for row in rows
            if (row.first_token_us or 0) <= row.end_us < _MAX_LENGTH_US
        }
        if len(found) >= MAX_REQUESTS:
            break
    later = Period(period.first_us, LAST_US)
    late: dict[tuple[str, int], LateTokens] = defaultdict(LateTokens)
    deliveries = (row for rows in _rows(inputs, layout.DELIVERIES, later) for row in rows)
    for each in sorted(deliveries, key=attrgetter("monotonic_us")):
        late[each.run, each.dp_rank].add([(each.monotonic_us, each.late_us)])
    felt = (late[row.run, row.dp_rank].added_to(row) for row in found.values())
    return sorted(felt, key=attrgetter("run", "monotonic_us", "id"))


def read_steps(inputs: Inputs, period: Period) -> list[Step]:
    """Those of a launch with one engine. The records are not read, so no stall has its reason."""
    inputs = _near(inputs, period)
    rows = {row.step: row for rows in _rows(inputs, layout.SCHEDULER, period) for row in rows}
    files = {
        key: paths
        for folder in inputs.folders
        for key, paths in raw_files(inputs, folder).items()
        if key[1] in (layout.HOST, layout.STALLS)
    }
    return settle([rows[step] for step in sorted(rows)], files, parse_row) if rows else []
