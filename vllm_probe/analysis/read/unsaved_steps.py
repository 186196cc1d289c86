"""Settles the steps that no saved rollup counts, such as a running server's last minute."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from vllm_probe.analysis.read.blocks import Damage
from vllm_probe.analysis.read.engine import read_saved_blocks
from vllm_probe.formats import layout
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.slo import Slo
from vllm_probe.ledger.added import figures_of, has_figures
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.requests import Requests
from vllm_probe.ledger.step import Step, of_host_sample, of_stall
from vllm_probe.rollups.forwards import forward_ms

# A folder's raw files in the order written, by process and series.
Files = dict[tuple[str, str], list[Path]]

_MONOTONIC = re.compile(rb'"monotonic_us": ?(\d{1,18})')


def settle(
    rows: list[SchedulerStep],
    files: Files,
    parse: Callable[[str, bytes], Any],
    slo: Slo | None = None,
) -> list[Step]:
    """Like the server, this sees one host's workers. `slo` has the server's own targets."""
    first = rows[0]

    def since_first(series: str) -> Iterator[Any]:
        for paths in (paths for (_, own), paths in files.items() if own == series):
            # A folder may hold a copy of a file.
            lines = dict.fromkeys(_lines_since(paths, first.monotonic_us))
            yield from filter(None, (parse(series, line) for line in lines))

    @cache
    def records() -> list[Any]:
        own = (each for each in since_first(layout.RECORDS) if not each.tp_rank)
        return [each for each in own if getattr(each.metadata, "dp_rank", None) == first.dp_rank]

    @cache
    def forwards_us() -> dict[int, float]:
        by_step: dict[int, dict[int, float]] = defaultdict(dict)
        for record in records():
            facts = record.metadata
            by_step[facts.engine_step][facts.pp_rank] = forward_ms(record.regions) or 0
        return {step: 1000 * sum(stages.values()) for step, stages in by_step.items()}

    ledger = Ledger(lambda step: forwards_us().get(step), requests=Requests(slo))
    ledger.add_steps(rows)
    for sample in (each for each in since_first(layout.HOST) if each.dp_rank == first.dp_rank):
        ledger.add_interruptions(of_host_sample(sample, sample.monotonic_us))
    for stall in since_first(layout.STALLS):
        if (stall.process.dp_rank or 0) == first.dp_rank:
            start_us = stall.time_unix_us - first.time_unix_us + first.monotonic_us
            ledger.add_interruptions(of_stall(stall, start_us))
    own = (row for row in since_first(layout.REQUESTS) if row.dp_rank == first.dp_rank)
    ledger.add_requests(sorted(own, key=attrgetter("monotonic_us", "is_sibling")))
    late = (row for row in since_first(layout.DELIVERIES) if row.dp_rank == first.dp_rank)
    ledger.requests.late.add(sorted((row.monotonic_us, row.late_us) for row in late))
    for record in records():
        if has_figures(record.metadata, record.regions):
            ledger.add_figures(figures_of(record.metadata, record.regions))
    return ledger.settle()


def _lines_since(paths: list[Path], monotonic_us: int) -> Iterator[bytes]:
    """The lines of one process's blocks, back to the one that begins before a moment."""
    for path in reversed(paths):
        for block in reversed(list(read_saved_blocks(path, Damage()))):
            yield from block.splitlines()
            if (match := _MONOTONIC.search(block)) and int(match[1]) < monotonic_us:
                return
