"""Chooses what the timelines draw: a bounded number of real waits and forwards."""

from msgspec import Struct

from vllm_probe.analysis.read.engine import make_requests
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US

# zoom.js draws 300 slices of what is in view, so these hold the detail for a closer look.
_STEP_SLICES, _REQUEST_SLICES = 2400, 1200
# So many of the longest are always drawn, even if they fall in one slice.
LONGEST = 5
# The longest of a slice stands for it alone, unless it is this many times the median.
_SPREAD = 1.5
# The steps of a request's prefill that are searched for the longest.
_MAX_PREFILL_STEPS = 64

_STEP = """run, dp_rank, step, forward_step, requests, prefill_tokens, decode_tokens, held_tokens,
    running, waiting, kv_usage, preemptions, end_unix_us - (end_us - start_us) AS step_unix_us"""

_TOKEN_GAPS = f"""
SELECT *, out_us - (1000 * ms)::BIGINT AS at_us,
    if(series IN ('api_server', 'preempted'), out_unix_us - (1000 * ms)::BIGINT, step_unix_us)
        AS unix_us
FROM (
    SELECT {_STEP}, end_us + late_us AS out_us, end_unix_us + late_us AS out_unix_us, streams,
        if(added_ms >= greatest(token_gap_ms, {API_DELAY_FROM_US / 1000}), 'api_server', cause)
            AS series,
        token_gap_ms + greatest(0, coalesce(added_ms, 0)) AS ms
    FROM (
        SELECT s.*, added_ms, (1000 * coalesce(waited_ms, 0))::BIGINT AS late_us
        FROM step_times s LEFT JOIN late_steps USING (run, dp_rank, step)
    ) WHERE token_gap_ms IS NOT NULL
    UNION ALL
    SELECT {_STEP}, end_us, end_unix_us, 1, 'preempted', unnest(resumed_gaps_us) / 1000
    FROM step_times JOIN (
        SELECT run, dp_rank, step, resumed_gaps_us FROM scheduler WHERE len(resumed_gaps_us) > 0
    ) USING (run, dp_rank, step)
)
"""

# A request that was not mostly in the queue gets the cause of the longest step that it waited for.
# One that arrives during a step waits for that one too, and under async scheduling for the next.
_FIRST_TOKENS = f"""
WITH drawn AS (SELECT *, row_number() OVER () AS dot FROM ({{chosen}})),
awaited AS (
    SELECT *, unnest(range(
        greatest(first_step - 2, first_token_step - {_MAX_PREFILL_STEPS}), first_token_step + 1
    )) AS step FROM drawn
), longest AS (
    SELECT dot, {_STEP}, cause FROM awaited JOIN all_step_times USING (run, dp_rank, step)
    QUALIFY row_number() OVER (
        PARTITION BY dot ORDER BY end_us - greatest(start_us, at_us) DESC, step) = 1
)
SELECT * REPLACE (CASE WHEN queue_ms > ms / 2 THEN 'queued'
    WHEN coalesce(late_ms, 0) + coalesce(sent_us / 1000, 0) > ms / 2 THEN 'api_server'
    ELSE coalesce(cause, 'unknown') END AS series)
FROM drawn LEFT JOIN longest USING (dot, run, dp_rank) ORDER BY at_us, ms
"""

# A slice whose engine was busy throughout ends where the next one begins.
_LOAD = f"""
WITH steps AS (FROM step_times WHERE from_scheduler),
extent AS (SELECT min(start_us) AS first, max(end_us) + 1 - first AS span FROM steps)
SELECT min(start_us) AS at_us, min(end_unix_us - (end_us - start_us)) AS unix_us,
    (max(end_us) - at_us) / 1000 AS ms, max(running) AS running, max(waiting) AS waiting,
    max(kv_usage) AS kv_usage, sum(preemptions)::BIGINT AS preemptions,
    arg_max("limit", waiting) AS "limit"
FROM steps, extent GROUP BY floor((start_us - first) / span * {_REQUEST_SLICES})
ORDER BY at_us
"""

# The longest collection on any rank, in each dot's step.
_WITH_COLLECTIONS = """
FROM ({dots}) LEFT JOIN (
    SELECT run, dp_rank, step AS forward_step, max(gc_ms) AS gc_ms,
        arg_max(tp_rank, gc_ms) AS gc_rank
    FROM every_rank WHERE gc_ms > 0 GROUP BY ALL
) USING (run, dp_rank, forward_step) ORDER BY at_us, ms
"""


class Dot(Struct):
    """A wait or a forward, with its start on the steady clock and on the wall clock."""

    ms: float
    at_us: int
    unix_us: int | None
    series: str = ""
    # Far longer than the median of its plot.
    spike: bool | None = False
    # How many its plot would have, if all were drawn.
    among: int = 0
    # Its step.
    run: str = ""
    dp_rank: int = 0
    forward_step: int | None = None
    tp_rank: int | None = None
    cause: str | None = None
    gc_ms: float | None = None
    gc_rank: int | None = None
    # From `dot_causes.explain`.
    explanation: str | None = None
    requests: int | None = None
    streams: int | None = None
    decode_tokens: int | None = None
    held_tokens: int | None = None
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    limit: str | None = None
    preemptions: int | None = None
    # Its request.
    prompt_tokens: int = 0
    queue_ms: float | None = None


def token_gaps(recording: Recording) -> list[Dot]:
    """Waits for a further token, each with the step that ended it. The series is the cause."""
    return _read(recording, _chosen(_TOKEN_GAPS, _STEP_SLICES))


def first_tokens(recording: Recording) -> list[Dot]:
    """Waits for a first token, each with the step that held it longest. The series is the cause."""
    make_requests(recording)
    waits = f"""
        SELECT run, dp_rank, '' AS series, first_token_us / 1000 + coalesce(late_ms, 0) AS ms,
            late_ms, sent_us, steady_us AS at_us, time_unix_us AS unix_us, prompt_tokens,
            first_step, first_token_step, (scheduled_us - queued_us) / 1000 AS queue_ms
        FROM requests LEFT JOIN (
            SELECT run, dp_rank, step AS first_token_step, late_ms FROM late_steps
        ) USING (run, dp_rank, first_token_step)
        WHERE {recording.window.sql("time_unix_us", "steady_us", "first_token_us")}
            AND first_token_us IS NOT NULL"""
    return _read(recording, _FIRST_TOKENS.format(chosen=_chosen(waits, _REQUEST_SLICES)))


def forwards(recording: Recording, phases: list[str], timed: bool) -> list[Dot]:
    """The series is the phase. Without times, `at_us` is the forward's number."""
    source = f"""
        SELECT run, dp_rank, pp_rank, tp_rank, step AS forward_step, requests, decode_tokens,
            prefill_tokens AS held_tokens, phase AS series, forward_ms AS ms,
            time_unix_us AS unix_us, {"steady_us" if timed else "coalesce(step, id)"} AS at_us
        FROM timeline WHERE ms IS NOT NULL AND at_us IS NOT NULL AND phase IN $phases"""
    query = f"""
        SELECT * REPLACE (coalesce(step_unix_us, unix_us) AS unix_us)
        FROM ({_chosen(source, _STEP_SLICES)}) LEFT JOIN (
            SELECT run, dp_rank, forward_step, cause,
                end_unix_us - (end_us - start_us) AS step_unix_us
            FROM step_times
        ) USING (run, dp_rank, forward_step)"""
    return _read(recording, query, phases=phases)


def load(recording: Recording) -> list[Dot]:
    """The most requests and KV-cache use that any engine had in each slice."""
    return recording.database.read(Dot, _LOAD)


def _read(recording: Recording, dots: str, **parameters: object) -> list[Dot]:
    return recording.database.read(Dot, _WITH_COLLECTIONS.format(dots=dots), **parameters)


def _chosen(source: str, slices: int) -> str:
    """The longest of each series in each slice of time, and the median where that is far below.

    A `spike` is slow, by the rule for slow steps, against the median of all.
    """
    return f"""
        WITH dots AS NOT MATERIALIZED ({source}), whole AS (
            SELECT min(at_us) AS first, max(at_us) + 1 - first AS span, count(*) AS among,
                slow_from_ms(median(ms)) AS spike_ms,
                list_min(max(ms, {LONGEST})) AS longest_ms
            FROM dots
        ), sliced AS NOT MATERIALIZED (
            SELECT *, floor((at_us - first) / span * {slices}) AS slice FROM dots, whole
        ), slices AS (
            SELECT series, slice, quantile_disc(ms, 0.5) AS p50_ms, max(ms) AS max_ms
            FROM sliced GROUP BY ALL
        )
        SELECT *, ms >= spike_ms AS spike FROM sliced JOIN slices USING (series, slice)
        WHERE among <= {slices} OR ms >= least(max_ms, longest_ms)
            OR (ms = p50_ms AND max_ms > {_SPREAD} * p50_ms)
        QUALIFY among <= {slices}
            OR row_number() OVER (PARTITION BY series, slice, ms ORDER BY at_us, dp_rank) = 1"""
