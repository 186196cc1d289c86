"""Each run's own figure, where the input has several, so that unlike ones are not pooled unsaid."""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration, milliseconds, whole

_UNLIKE_RATIO = 1.5
_MIN_FORWARDS = 5
_MAX_SHOWN = 32


class RunTime(Struct):
    run: str
    phase: str
    count: int
    p50_ms: float


class Runs(Struct):
    by_run: list[RunTime]


def section(database: Database, runs: int, phase: str | None) -> Section[Runs]:
    """`phase` is the one with the most time."""
    query = """SELECT run, phase, count(*) AS count, median(forward_ms) AS p50_ms FROM forwards
        WHERE phase = $phase AND forward_ms > 0 GROUP BY ALL"""
    return describe(database.read(RunTime, query, phase=phase) if runs > 1 else [], runs)


def describe(rows: list[RunTime], runs: int) -> Section[Runs]:
    rows = sorted(rows, key=lambda row: (-row.p50_ms, row.run)) if runs > 1 else []
    judged, found = [row for row in rows if row.count >= _MIN_FORWARDS], []
    if judged and judged[0].p50_ms >= _UNLIKE_RATIO * judged[-1].p50_ms:
        slow, fast = judged[0], judged[-1]
        text = (
            f"These figures pool {runs:,} runs that are not alike: the median forward takes "
            f"{duration(slow.p50_ms)} in {slow.run} and {duration(fast.p50_ms)} in "
            f"{fast.run}."
        )
        change = "Give one run at a time, or give two to `vllm-probe compare`."
        found.append(Finding("unlike_runs", text, advice=change))
    table = Table(
        "Runs that these figures pool",
        ("run", "phase", "forwards", "p50 ms"),
        [
            (row.run, row.phase, whole(row.count), milliseconds(row.p50_ms))
            for row in rows[:_MAX_SHOWN]
        ],
    )
    return Section(Runs(rows), found, table)
