"""Runs the ledger on a recording's raw rows.

It also makes the view `step_times`: the rows of `engine_steps` in the selected period, each with
its `cause`, the prefill that it waited for (`held_tokens`), its `host_ms` and its `suspended_ms`.
`all_step_times` has every step read.
"""

from collections.abc import Iterator
from functools import cache
from itertools import starmap
from typing import NamedTuple

import msgspec

from vllm_probe.analysis.read.engine import make_deliveries, make_host_samples, make_requests
from vllm_probe.analysis.read.engine_steps import make_engine_steps
from vllm_probe.analysis.read.reader import flags_of
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.selection import Window
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger import parts
from vllm_probe.ledger.added import FIGURES, KEYS, REGIONS
from vllm_probe.ledger.counting import count_deliveries, count_stalls, count_steps
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.requests import Requests
from vllm_probe.ledger.step import Step, of_host_sample, of_stall
from vllm_probe.wording import time_of_day

_ROWS_AT_ONCE = 4096
_OF_ENGINE = "run = $run AND dp_rank = $dp_rank"
# Rows without the summed contexts take the longest context for every request's.
_STEPS = f"""
SELECT step, end_unix_us - end_us + began_us, began_us, end_us - began_us, end_us - start_us,
    coalesce(running, requests, 0), coalesce(waiting, 0), coalesce(kv_usage, 0),
    coalesce(requests, 0), coalesce(prefill_tokens, 0), coalesce(decode_tokens, 0),
    coalesce(streams, 0), resumed_us, "limit", coalesce(preemptions, 0),
    coalesce(decode_context, decode_tokens::BIGINT * context_len), prefill_attention,
    coalesce(prompt_tokens, 0), coalesce(cached_tokens, 0), coalesce(began, 0)
FROM engine_steps WHERE {_OF_ENGINE} ORDER BY step
"""
# What a row has only while a feature is in use. The others are quicker to read without these.
_OF_FEATURES = (
    "counts", "options", "drafts", "accepted_drafts", "drafted_by_position", "accepted_by_position",
    "blocked", "unencoded", "held", "adapters", "running_requests", "waiting_requests",
    "beside_bulk",
)  # fmt: skip
_FEATURES = f"""
SELECT step, {", ".join(_OF_FEATURES)} FROM saved_scheduler
WHERE {_OF_ENGINE} AND step BETWEEN $first AND $last AND (
    options + drafts + unencoded + held + adapters > 0 OR running_requests IS NOT NULL
    OR counts IS NOT NULL OR blocked IS NOT NULL
)"""
# A record's `x_us` is the column `x_ms`.
_KEYS = [key if key == "peer_tokens" else f"1000 * {key.replace('_us', '_ms')}" for key in KEYS]
_FIGURES = f"""
SELECT engine_step, unnest({list(FIGURES)}) AS name,
    unnest([{", ".join(_KEYS + [f"1000 * regions['{name}'].total_ms" for name in REGIONS])}]) AS n
FROM timed WHERE {_OF_ENGINE} AND tp_rank = 0 AND engine_step IS NOT NULL
    AND (layered OR coalesce({", ".join(_KEYS)}) IS NOT NULL)
"""
_REQUESTS = f"""
SELECT * EXCLUDE (steady_us) REPLACE (monotonic_us + $offset_us AS monotonic_us) FROM all_requests
WHERE {_OF_ENGINE} ORDER BY monotonic_us, is_sibling
"""
_ENGINES = """
SELECT run, dp_rank, bool_or(from_scheduler) AS from_scheduler,
    bool_or(decode_context IS NOT NULL) AS has_sums, arg_min(offset_us, step) AS offset_us,
    if(bool_or(from_scheduler), 0, coalesce(min(step) FILTER (
        (run, dp_rank, step) IN (SELECT (run, dp_rank, step) FROM cold_steps)
    ), -1000)) AS first_step
FROM engine_steps GROUP BY ALL ORDER BY ALL
"""
_VIEWS = """
CREATE VIEW all_step_times AS
SELECT s.*, (end_us - start_us) / 1000 AS interval_ms, coalesce(cause, 'decode') AS cause,
    coalesce(c.held_tokens, prefill_tokens) AS held_tokens, coalesce(host_ms, 0) AS host_ms,
    coalesce(suspended_ms, 0) AS suspended_ms
FROM engine_steps s LEFT JOIN step_causes c
    ON s.run = c.run AND s.dp_rank = c.dp_rank AND s.step = c.step;
CREATE VIEW step_times AS FROM all_step_times WHERE {selected}
"""
# A step's `cause`, where it is not its main part's.
_CAUSE_NAMES = {
    parts.DECODE: "decode",
    parts.PREFILL: "prefill",
    parts.COLD: "cold",
    parts.PAUSED: "paused",
    parts.BUSY_HOST: "host",
    parts.THROTTLED: "host",
    parts.SUSPENDED: "suspended",
    parts.THREAD_POOLS: "host",
    parts.COMPILE: "compile",
}


class SavedEngine(msgspec.Struct, frozen=True):
    run: str
    dp_rank: int
    from_scheduler: bool
    has_sums: bool
    # What turns its monotonic clock into steady time.
    offset_us: int | None
    first_step: int


class EngineTime(msgspec.Struct):
    total_ms: float = 0
    decode_ms: float = 0
    prefill_ms: float = 0
    host_ms: float = 0
    stall_ms: float = 0


class _StepCause(msgspec.Struct):
    run: str
    dp_rank: int
    step: int
    cause: str
    held_tokens: int
    host_ms: float
    suspended_ms: float


class _Key(NamedTuple):
    run: str
    dp_rank: int


def cause_name(step: Step) -> str:
    cause = _CAUSE_NAMES.get(step.main_part) or parts.cause_of(step.main_part)
    return "prefill" if cause == "prefix_cache" else cause


class RawReader:
    """A `Reader` of the selected period. Use `raw_reader`, as a recording can have only one."""

    write_time = staticmethod(time_of_day)

    def __init__(self, recording: Recording) -> None:
        database, window = recording.database, recording.window
        self.flags = flags_of(recording.inputs)
        self.totals = totals = Totals()
        self._prefill_us = self._stalled_us = 0.0
        causes: list[_StepCause] = []
        engines = saved_engines(recording)
        for steps in (steps for each in engines for steps in settled_steps(recording, each)):
            mixed = (s for s in steps if 4 * s.decode_us < 3 * s.row.interval_us)
            causes += (_cause(step) for step in mixed if step.main_part != parts.DECODE)
            if window != Window():
                steps = [
                    s for s in steps if window.overlaps(s.unix_us, s.start_us, s.row.interval_us)
                ]
            self._count(steps)
        count_deliveries(totals, database.read(Delivery, "FROM deliveries"))
        count_stalls(totals, recording.stalls)
        if not any(engine.from_scheduler for engine in engines):
            totals.unseen |= {"queueing", "preemption"}
        if not database.value("SELECT EXISTS (FROM all_requests)"):
            totals.unseen.add("api_server")
        if not database.value("SELECT count(cpu_wait_us) FROM all_host_samples"):
            totals.unseen.add("host_contention")
        database.create_from("step_causes", _StepCause, causes)
        length_us = "(end_us - start_us)"
        selected = window.sql(f"end_unix_us - {length_us}", "start_us", length_us)
        database.run(_VIEWS.format(selected=selected))

    @property
    def engine_time(self) -> EngineTime:
        busy_us, cpu_wait_us = self.totals.busy_us, self.totals.cpu_wait_us
        decode_us = busy_us - self._prefill_us - cpu_wait_us - self._stalled_us
        all_us = busy_us, decode_us, self._prefill_us, cpu_wait_us, self._stalled_us
        return EngineTime(*(max(0, round(us / 1000, 3)) for us in all_us))

    def _count(self, steps: list[Step]) -> None:
        count_steps(self.totals, steps)
        self._prefill_us += sum([step.all_prefill_us for step in steps])
        self._stalled_us += sum([step.stalled_us for step in steps if step.stalls])


def raw_reader(recording: Recording) -> RawReader:
    if not isinstance(recording.reader, RawReader):
        recording.reader = RawReader(recording)
    return recording.reader


def saved_engines(recording: Recording) -> list[SavedEngine]:
    for make in (make_engine_steps, make_host_samples, make_deliveries, make_requests):
        make(recording)
    return recording.database.read(SavedEngine, _ENGINES)


def settled_steps(
    recording: Recording, engine: SavedEngine, divides_all: bool = False
) -> Iterator[list[Step]]:
    """Every step read of one engine, in order and on the steady clock.

    With `divides_all`, each of a step's finished requests has its parts.
    """
    database, key = recording.database, _Key(engine.run, engine.dp_rank)

    @cache
    def forwards_us() -> dict[int, float]:
        sql = f"SELECT step, 1000 * forward_ms FROM engine_steps WHERE {_OF_ENGINE}"
        return dict(database.connection.execute(sql, key._asdict()).fetchall())

    offset_us = engine.offset_us or 0
    ledger = Ledger(
        lambda n: forwards_us().get(n),
        engine.first_step,
        engine.has_sums,
        offset_us,
        Requests(recording.slo, divides_all),
    )
    samples = (
        f"SELECT * REPLACE (steady_us AS monotonic_us) FROM all_host_samples WHERE {_OF_ENGINE}"
    )
    for sample in database.read(HostSample, samples, **key._asdict()):
        ledger.add_interruptions(of_host_sample(sample, sample.monotonic_us))
    for stall in recording.stalls:
        if (stall.run, stall.process.dp_rank or 0) == key:
            ledger.add_interruptions(of_stall(stall, recording.steady_us(stall)))
    rows = database.connection.execute(_REQUESTS, key._asdict() | {"offset_us": offset_us})
    while batch := rows.fetchmany(_ROWS_AT_ONCE):
        ledger.add_requests(starmap(RequestRow, batch))
    late = f"""SELECT monotonic_us + {offset_us:d}, late_us FROM all_deliveries
        WHERE {_OF_ENGINE} ORDER BY ALL"""
    ledger.requests.late.add(database.connection.execute(late, key._asdict()).fetchall())
    figures = f"FROM ({_FIGURES}) WHERE n > 0"
    ledger.add_figures(database.connection.execute(figures, key._asdict()).fetchall())
    # A connection of its own, so that other queries can run between its rows.
    rows = database.another_connection().connection.execute(_STEPS, key._asdict())
    while batch := rows.fetchmany(_ROWS_AT_ONCE):
        steps = {
            step: SchedulerStep(
                *key, step, unix_us, began_us, elapsed_us, interval_us, 0, 0, running, waiting,
                kv_usage, requests, prefill, decode, streams, 0,
                (resumed_us,) if resumed_us else (), (), limit, preemptions, prompt, cached,
                decode_context=context, prefill_attention=attention, began=began,
            )
            for (
                step, unix_us, began_us, elapsed_us, interval_us, running, waiting, kv_usage,
                requests, prefill, decode, streams, resumed_us, limit, preemptions, context,
                attention, prompt, cached, began,
            ) in batch
        }  # fmt: skip
        numbers = key._asdict() | {"first": batch[0][0], "last": batch[-1][0]}
        for step, *values in database.connection.execute(_FEATURES, numbers).fetchall():
            for name, value in zip(_OF_FEATURES, values, strict=True) if step in steps else ():
                setattr(steps[step], name, value)
        ledger.add_steps(steps.values())
        yield ledger.settle(batch[-1][2] + batch[-1][3])
    yield ledger.settle()


def _cause(step: Step) -> _StepCause:
    row, times_ms = step.row, (step.cpu_wait_us / 1000, step.lost.get(parts.SUSPENDED, 0) / 1000)
    return _StepCause(row.run, row.dp_rank, row.step, cause_name(step), step.held_tokens, *times_ms)
