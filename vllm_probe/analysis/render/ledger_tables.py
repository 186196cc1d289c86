"""Runs the ledger, and makes the tables `request_rows` and `step_rows` of what it gives.

Their columns are public: add, never rename. What is not known is NULL.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby, starmap
from operator import attrgetter, itemgetter

import msgspec

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.engine import engines
from vllm_probe.analysis.read.raw_reader import (
    SavedEngine,
    cause_name,
    saved_engines,
    settled_steps,
)
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.selection import Period
from vllm_probe.causes import CAUSES, FEATURES
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import Slo
from vllm_probe.ledger import parts
from vllm_probe.ledger.finished import UNKNOWN, Finished, LateTokens, as_one, meets
from vllm_probe.ledger.request_parts import SUMS, by_cause, by_sum, main_cause
from vllm_probe.ledger.step import Step

_ROWS_AT_ONCE = 4096
_BATCH_BYTES = 16 * 1024 * 1024
# A request is taken a moment before its first step begins, and may be aborted just after its last.
_BESIDE_A_STEP_US = 10_000
_OF_ENGINE = "run = $run AND dp_rank = $dp_rank"
# What `stalls` cost is under `api_server`.
_CAUSES = {kind: f"cause_{kind}_ms" for kind in sorted(CAUSES) if kind != "stalls"}
# These cost a request time, and make no step longer.
_WAITS = ("api_server", "preemption", "prefill_interference", "queueing")
_STEP_CAUSES = {kind: column for kind, column in _CAUSES.items() if kind not in _WAITS}
_ORDINARY = {parts.COLD: "cold_ms", parts.PAUSED: "paused_ms"}


def _columns(**names: str) -> dict[str, str]:
    return {name: sql_type for sql_type, own in names.items() for name in own.split()}


_KEY = _columns(VARCHAR="run id", INTEGER="dp_rank", BIGINT="monotonic_us")
_FELT = _KEY | _columns(
    VARCHAR="route adapter group finish",
    BIGINT="time_unix_us sequences prompt_tokens cached_tokens output_tokens preemptions",
    DOUBLE="first_token_ms per_token_ms total_ms",
    BOOLEAN="met has_steps",
)
_SPENT_MS = [*(f"{name}_ms" for name in SUMS), *_CAUSES.values(), "engine_ms"]
_SPENT = _KEY | _columns(DOUBLE=" ".join(_SPENT_MS), VARCHAR="main_cause main_kind missed_by")
_STEP_MS = ["total_ms", "decode_ms", "prefill_ms", *_ORDINARY.values(), *_STEP_CAUSES.values()]
_STEP = _columns(
    VARCHAR="run limit main_cause",
    INTEGER="dp_rank",
    BIGINT="engine_step time_unix_us requests prefill_tokens decode_tokens running waiting "
    "preemptions",
    DOUBLE=" ".join(["kv_usage", *_STEP_MS]),
)
_VIEWS = f"""
CREATE VIEW request_rows AS
SELECT run, dp_rank, id, make_timestamp(time_unix_us) AS arrived_utc, time_unix_us, route, adapter,
    "group", sequences, prompt_tokens, cached_tokens, output_tokens, first_token_ms,
    round(per_token_ms, 3) AS per_token_ms, total_ms, finish, preemptions,
    {", ".join(f"round({name}, 3) AS {name}" for name in _SPENT_MS)}, main_cause, main_kind, met,
    if(NOT met, coalesce(missed_by, '{UNKNOWN}'), NULL) AS missed_by
FROM felt LEFT JOIN (SELECT *, true AS has_steps FROM spent) USING ({", ".join(_KEY)}, has_steps)
ORDER BY time_unix_us, run, dp_rank, id;
CREATE VIEW step_rows AS
SELECT run, dp_rank, engine_step, make_timestamp(time_unix_us) AS started_utc, time_unix_us,
    requests, prefill_tokens, decode_tokens, running, waiting, kv_usage, "limit", preemptions,
    {", ".join(f"round({name}, 3) AS {name}" for name in _STEP_MS)}, main_cause
FROM divided_steps
"""
# The times of which no step is held: before the first, where rows were lost, and after the last.
_GAPS = f"""
WITH steps AS (
    SELECT step, monotonic_us + elapsed_us AS end_us, end_us - interval_us AS start_us,
        lag(step, 1, -1) OVER earlier AS previous, lag(end_us, 1, 0) OVER earlier AS previous_us
    FROM saved_scheduler WHERE {_OF_ENGINE} WINDOW earlier AS (ORDER BY step)
)
SELECT previous_us, start_us FROM steps WHERE step > previous + 1
UNION ALL SELECT coalesce(max(end_us), 0), {2**62} FROM steps ORDER BY 2
"""
# Older folders do not mark a request's further rows, and its first row may be missing.
_MARK_SIBLINGS = f"""
UPDATE saved_requests SET is_sibling = NOT is_sibling WHERE is_sibling = (rowid IN (
    SELECT arg_min(rowid, queued_us + if(is_sibling, {2**50}, 0)) FROM saved_requests
    GROUP BY {", ".join(_KEY)}
))"""
_REQUESTS = f"""
FROM saved_requests WHERE {_OF_ENGINE} ORDER BY monotonic_us, id, is_sibling, queued_us
"""


class _Filling:
    """A new table, which takes its rows through a scratch file of bounded size."""

    def __init__(self, database: Database, name: str, columns: dict[str, str]) -> None:
        self._database, self._name = database.another_connection(), name
        self._types = ", ".join(f"\"{column}\": '{kind}'" for column, kind in columns.items())
        self._lines, self._encoder = bytearray(), msgspec.json.Encoder()
        declared = ", ".join(f'"{column}" {kind}' for column, kind in columns.items())
        self._database.run(f"CREATE TABLE {name} ({declared})")

    def add(self, row: Row) -> None:
        self._encoder.encode_into(row, self._lines, -1)
        self._lines += b"\n"
        if len(self._lines) > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._lines:
            return
        path = self._database.scratch / f"{self._name}.jsonl"
        path.write_bytes(self._lines)
        self._lines.clear()
        self._database.run(
            f"""INSERT INTO {self._name} FROM read_json($path, format = 'newline_delimited',
                hive_partitioning = false, columns = {{{self._types}}})""",
            path=str(path),
        )


def make_ledger_tables(recording: Recording, period: Period) -> None:
    """Of the steps that overlap a period, and the requests that ended in it."""
    database, saved = recording.database, saved_engines(recording)
    database.run(_MARK_SIBLINGS)
    steps, spent = _Filling(database, "divided_steps", _STEP), _Filling(database, "spent", _SPENT)
    for engine in saved:
        if not engine.from_scheduler:
            continue
        seen = _seen_causes(recording, engine)
        of_request = {column: 0.0 for kind, column in _CAUSES.items() if kind in seen}
        of_step = {column: 0.0 for column in _STEP_MS if column in of_request}
        of_step |= dict.fromkeys(_ORDINARY.values(), 0.0)
        for settled in settled_steps(recording, engine, divides_all=True):
            for step in settled:
                if period.overlaps(step.unix_us, step.unix_us + step.row.interval_us):
                    steps.add(_step(step, of_step))
                for done in step.finished or ():
                    spent.add(of_request | _spent(done, engine.offset_us or 0))
    felt = _Filling(database, "felt", _FELT)
    for row in _felt_requests(recording, period):
        felt.add(row)
    for table in (steps, spent, felt):
        table.flush()
    database.run(_VIEWS)


def _seen_causes(recording: Recording, engine: SavedEngine) -> set[str]:
    """Those that took no time, if the ledger gives them none."""
    seen = set(CAUSES) - FEATURES
    for each in engines(recording.inputs):
        if (each.run, each.dp_rank) == (engine.run, engine.dp_rank):
            seen.update(each.sees)
    waits = f"SELECT count(cpu_wait_us) FROM all_host_samples WHERE {_OF_ENGINE}"
    if not recording.database.value(waits, run=engine.run, dp_rank=engine.dp_rank):
        seen.remove("host_contention")
    return seen


def _step(step: Step, zeros: dict[str, float]) -> Row:
    row = step.row
    found: Row = {
        "run": row.run,
        "dp_rank": row.dp_rank,
        "engine_step": row.step,
        "time_unix_us": step.unix_us,
        "requests": row.requests,
        "prefill_tokens": row.prefill_tokens,
        "decode_tokens": row.decode_tokens,
        "running": row.running,
        "waiting": row.waiting,
        "kv_usage": row.kv_usage,
        "limit": row.limit,
        "preemptions": row.preemptions,
        "total_ms": row.interval_us / 1000,
        "decode_ms": step.decode_us / 1000,
        "prefill_ms": step.prefill_us / 1000,
        "main_cause": cause_name(step),
        **zeros,
    }
    for part, us in step.lost.items():
        column = _ORDINARY.get(part) or _STEP_CAUSES[parts.cause_of(part)]
        found[column] = found.get(column, 0) + us / 1000
    return found


def _spent(done: Finished, offset_us: int) -> Row:
    row, parts_us = done.row, done.parts_us
    assert parts_us is not None
    name, kind = main_cause(parts_us, FEATURES)
    return {
        "run": row.run,
        "dp_rank": row.dp_rank,
        "id": row.id,
        "monotonic_us": row.monotonic_us - offset_us,
        **{f"{name}_ms": us / 1000 for name, us in by_sum(parts_us).items()},
        **{_CAUSES[kind]: us / 1000 for kind, us in by_cause(parts_us).items()},
        "engine_ms": (done.usage.input_us + done.usage.output_us) / 1000,
        "main_cause": name,
        "main_kind": kind,
        "missed_by": done.missed_by,
    }


def _felt_requests(recording: Recording, period: Period) -> Iterator[Row]:
    """What the requests' own rows say. They are kept for longer than steps."""
    database = recording.database.another_connection()
    deliveries = (
        f"SELECT monotonic_us, late_us FROM saved_deliveries WHERE {_OF_ENGINE} ORDER BY ALL"
    )
    for key in database.rows("SELECT DISTINCT run, dp_rank FROM saved_requests"):
        late = LateTokens()
        late.add(database.connection.execute(deliveries, key).fetchall())
        gaps = database.connection.execute(_GAPS, key).fetchall()
        for _, own in groupby(_request_rows(database, key), attrgetter("monotonic_us", "id")):
            rows = list(own)
            end_us = max(row.time_unix_us + row.end_us for row in rows)
            if period.overlaps(end_us, end_us):
                yield _felt(rows, late, recording.slo) | {"has_steps": _has_steps(rows, gaps)}


def _has_steps(rows: list[RequestRow], gaps: list[tuple[int, int]]) -> bool:
    """Whether no gap lies within a request's time in the engine."""
    first_us = min(row.monotonic_us + row.queued_us for row in rows) + _BESIDE_A_STEP_US
    last_us = max(row.monotonic_us + row.end_us for row in rows) - _BESIDE_A_STEP_US
    next_gap = gaps[bisect_right(gaps, first_us, 0, len(gaps) - 1, key=itemgetter(1))]
    return last_us <= next_gap[0]


def _request_rows(database: Database, key: Row) -> Iterator[RequestRow]:
    result = database.connection.execute(_REQUESTS, key)
    while batch := result.fetchmany(_ROWS_AT_ONCE):
        yield from starmap(RequestRow, batch)


def _felt(rows: list[RequestRow], late: LateTokens, slo: Slo | None) -> Row:
    """`rows` are one request's samples or inputs. Its tokens are those of them all."""
    row = late.added_to(as_one(rows))
    judged = list(map(late.added_to, rows)) if row.output_tokens else [row]
    first_us, later_tokens = row.first_token_us, row.output_tokens - 1
    has_later = first_us is not None and later_tokens > 0
    return {
        "run": row.run,
        "dp_rank": row.dp_rank,
        "id": row.id,
        "monotonic_us": row.monotonic_us,
        "time_unix_us": row.time_unix_us,
        "route": row.route,
        "adapter": row.adapter,
        "group": row.group,
        "sequences": len(rows),
        "prompt_tokens": sum(each.prompt_tokens for each in rows),
        "cached_tokens": sum(each.cached_tokens for each in rows),
        "output_tokens": sum(each.output_tokens for each in rows),
        "preemptions": sum(each.preemptions for each in rows),
        "first_token_ms": None if first_us is None else first_us / 1000,
        "per_token_ms": (row.end_us - (first_us or 0)) / later_tokens / 1000 if has_later else None,
        "total_ms": row.end_us / 1000,
        "finish": row.finish,
        "met": meets(judged, slo) if slo else None,
    }
