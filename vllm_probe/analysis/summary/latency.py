"""Latency as users felt it: the time between a request's tokens, and the wait for its first.

The quantiles are those of `vllm bench serve`: over every gap of every stream, interpolated. They
include the time for which tokens waited in the API server.
"""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.losses import is_kept_sql
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import LATENCY_NAMES, listed, milliseconds, whole

# Each row of `{gaps}` stands for `n` equal values.
_QUANTILES = """
WITH placed AS (
    SELECT ms, sum(n) OVER (ORDER BY ms) AS upto, sum(n) OVER () AS total
    FROM (SELECT ms, sum(n)::BIGINT AS n FROM ({gaps}) WHERE n > 0 AND ms >= 0 GROUP BY ms)
)
SELECT {p50} AS p50_ms, {p99} AS p99_ms, max(ms) AS max_ms, max(total) AS count FROM placed
HAVING count(*) > 0
"""
_QUANTILE = """min(ms) FILTER (upto > floor({q} * (total - 1))) * (1 - {q} * (max(total) - 1) % 1)
    + min(ms) FILTER (upto > ceil({q} * (total - 1))) * ({q} * (max(total) - 1) % 1)"""


_LATE = "JOIN late_steps USING (run, dp_rank, step)"


class Waits(Struct):
    p50_ms: float
    p99_ms: float
    max_ms: float
    count: int
    # From the workers' steps, as the input has no scheduler rows.
    estimated: bool = False


class Latency(Struct):
    """What the input cannot show is None."""

    inter_token: Waits | None = None
    first_token: Waits | None = None
    output_tokens_per_second: float | None = None
    # A model that embeds, classifies or scores has these in place of those.
    result: Waits | None = None
    requests_per_second: float | None = None
    prompt_tokens_per_second: float | None = None

    @classmethod
    def of_pooling(
        cls, result: Waits | None, prompt_tokens: int, seconds: float | None
    ) -> "Latency":
        if not (result and seconds):
            return cls(result=result)
        rates = (round(count / seconds, 6) for count in (result.count, prompt_tokens))
        return cls(None, None, None, result, *rates)

    @property
    def rates(self) -> list[tuple[float, str]]:
        named = {
            "output tokens/s": self.output_tokens_per_second,
            "requests/s": self.requests_per_second,
            "input tokens/s": self.prompt_tokens_per_second,
        }
        return [(rate, name) for name, rate in named.items() if rate]

    def named(self) -> list[tuple[str, Waits]]:
        pairs = ((name, getattr(self, key)) for key, name in LATENCY_NAMES.items())
        return [(name, waits) for name, waits in pairs if waits]


class _Steps(Struct):
    estimated: bool
    all_read: bool | None
    tokens: int | None
    last_us: int | None
    runs: int
    seconds: float | None


def section(recording: Recording) -> Section[Latency]:
    return describe(measure_latency(recording))


def measure_latency(recording: Recording) -> Latency:
    is_pooling = raw_reader(recording).flags.is_pooling
    database = recording.database
    is_kept = is_kept_sql("end_unix_us", recording.losses)
    steps = database.read_one(
        _Steps,
        f"""
        SELECT coalesce(bool_or(NOT from_scheduler), false) AS estimated,
            bool_and(streams IS NOT NULL) AS all_read,
            sum(streams + coalesce(resumed, 0)) FILTER ({is_kept}) AS tokens,
            arg_max(end_unix_us, end_us) AS last_us,
            count(DISTINCT run) AS runs, (max(end_us) - min(start_us)) / 1e6 AS seconds
        FROM step_times""",
    )
    # Some of the workers' steps say nothing of the gaps between all of them.
    if steps.estimated and (recording.sampled or recording.selection.phase is not None):
        return Latency()
    between = _quantiles(
        database,
        f"""SELECT token_gap_ms AS ms, streams - coalesce(late_streams, 0) AS n
        FROM step_times LEFT {_LATE}
        UNION ALL SELECT greatest(0, token_gap_ms + added_ms), late_streams FROM step_times {_LATE}
        UNION ALL SELECT unnest(resumed_gaps_us) / 1000, 1 FROM scheduler""",
    )
    first = _quantiles(
        database,
        f"""SELECT unnest(first_tokens_us) / 1000 + coalesce(late_ms, 0) AS ms, 1 AS n
        FROM scheduler LEFT {_LATE}""",
    )
    rate, seconds = None, recording.kept_seconds(steps.last_us, steps.seconds)
    if is_pooling:
        tokens = database.value("SELECT coalesce(sum(prompt_tokens), 0) FROM scheduler")
        # What lost rows held is not known, and the time between two runs is no part of either.
        is_whole = steps.runs == 1 and not recording.losses
        return Latency.of_pooling(first, tokens, seconds if is_whole else None)
    # The time between two runs is no part of either.
    if steps.all_read and steps.runs == 1 and seconds and steps.tokens and between:
        more = database.value(f"""
            SELECT sum(len(first_tokens_us) + more_first_tokens + accepted_drafts) FROM scheduler
            WHERE {is_kept_sql("time_unix_us + elapsed_us", recording.losses)}""")
        rate = round((steps.tokens + (more or 0)) / seconds, 6)
    if between:
        between.estimated = steps.estimated
    return Latency(between, first, rate)


def _quantiles(database: Database, gaps: str) -> Waits | None:
    p50, p99 = _QUANTILE.format(q=0.5), _QUANTILE.format(q=0.99)
    return next(iter(database.read(Waits, _QUANTILES.format(gaps=gaps, p50=p50, p99=p99))), None)


def describe(latency: Latency) -> Section[Latency]:
    rows = [
        (
            name + " (estimate)" * waits.estimated,
            *map(milliseconds, (waits.p50_ms, waits.p99_ms, waits.max_ms)),
            whole(waits.count),
        )
        for name, waits in latency.named()
    ]
    table = Table("Latency as users felt it", ("wait", "p50 ms", "p99 ms", "max ms", "count"), rows)
    rates = listed([f"{rate:,.1f} {name}" for rate, name in latency.rates])
    lines = [f"{rates}."] * bool(rates)
    if latency.inter_token and latency.inter_token.estimated:
        lines.append(
            "Estimated from the workers' steps. This input has no scheduler rows, so it cannot "
            "show first tokens or a preempted request's wait."
        )
    return Section(latency, table=table, lines=lines)
