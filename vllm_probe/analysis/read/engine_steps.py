"""The table `engine_steps`: each engine's time, cut at the end of every step.

The scheduler's rows give it, with the forward's time from the workers' records. For an engine that
has none, as in a log or an older folder, the records alone do, and what they cannot say is NULL.
"""

from vllm_probe.analysis.read.engine import has_table, make_scheduler
from vllm_probe.analysis.read.recording import Recording

# A phase's first forward runs cold only if it is among this many at a launch's start.
_COLD_STEPS = 16

# A pruned folder, or the tail of a log, does not begin at the launch's start.
_COLD = f"""
CREATE TABLE cold_steps AS
SELECT DISTINCT run, dp_rank, pp_rank, step FROM (
    SELECT run, dp_rank, pp_rank, first_step AS step FROM firsts
    WINDOW process AS (PARTITION BY run, dp_rank, pp_rank, tp_rank)
    QUALIFY min(first_step) OVER process <= 1
        AND first_step < min(first_step) FILTER (is_serving(phase)) OVER process + {_COLD_STEPS}
)
"""

# One rank speaks for each pipeline stage: the all-reduce makes its peers end with it, and they may
# be on hosts whose clocks differ.
_STAGES = """
CREATE VIEW stage_forwards AS
SELECT run, dp_rank, pp_rank, step, engine_step, phase, time_unix_us, steady_us, requests,
    prefill_tokens, decode_tokens, context_len, decode_context, prefill_attention,
    (1000 * step_ms(forward_ms, sample_gap_ms))::BIGINT AS forward_us,
    (1000 * coalesce(device_gap_ms, greatest(
        host_gap_since_previous_flush_ms + host_model_start_to_flush_ms - forward_ms, 0
    )))::BIGINT AS idle_us
FROM timed SEMI JOIN (
    SELECT run, dp_rank, pp_rank, min(tp_rank) AS tp_rank FROM firsts GROUP BY ALL
) USING (run, dp_rank, pp_rank, tp_rank)
WHERE automatic AND steady_us IS NOT NULL AND forward_ms IS NOT NULL AND phase <> 'startup'
"""

_FROM_SCHEDULER = """
WITH worked AS (
    SELECT run, dp_rank, engine_step AS step, min(step) AS forward_step,
        sum(forward_us) / 1000 AS forward_ms, max(context_len) AS context_len
    FROM stage_forwards WHERE engine_step IS NOT NULL GROUP BY run, dp_rank, engine_step
)
SELECT run, dp_rank, step, forward_step, true AS from_scheduler,
    steady_us + elapsed_us - interval_us AS start_us, steady_us + elapsed_us AS end_us,
    time_unix_us + elapsed_us AS end_unix_us, steady_us AS began_us, forward_ms,
    requests, prefill_tokens, decode_tokens, context_len, running, waiting, kv_usage, "limit",
    preemptions, streams, if(streams > 0, token_gap_us / 1000, NULL) AS token_gap_ms,
    len(resumed_gaps_us) AS resumed, list_max(resumed_gaps_us) AS resumed_us, decode_context,
    prefill_attention, steady_us - monotonic_us AS offset_us, prompt_tokens, cached_tokens, began
FROM all_scheduler LEFT JOIN worked USING (run, dp_rank, step)
"""

# Under async scheduling the host enters a step while the device is still on the one before. So a
# step ends its forward's time after the later of its entry and the previous step's end, which is
# what the running sum and maximum give. A step that decodes had a request running since that end;
# before any other, the engine may have been idle. In a pipeline the last stage gives the tokens,
# and a request's next token needs all stages. Drafts make several tokens of one request.
_FROM_RECORDS = """
WITH own AS (
    FROM stage_forwards ANTI JOIN (SELECT DISTINCT run, dp_rank FROM saved_scheduler)
        USING (run, dp_rank)
), last_stages AS (
    SELECT run, dp_rank, max(pp_rank) AS pp_rank FROM firsts GROUP BY ALL
), earlier_stages AS (
    SELECT run, dp_rank, step, min(steady_us) AS entered_us, sum(forward_us)::BIGINT AS earlier_us
    FROM own ANTI JOIN last_stages USING (run, dp_rank, pp_rank) GROUP BY ALL
), summed AS (
    SELECT *, (sum(forward_us) OVER steps)::BIGINT AS total_us,
        step = lag(step) OVER steps + 1 AS follows
    FROM own SEMI JOIN last_stages USING (run, dp_rank, pp_rank)
    WINDOW steps AS ({steps} UNBOUNDED PRECEDING)
), cut AS (
    SELECT *, total_us - forward_us + max(steady_us - total_us + forward_us)
        OVER ({steps} BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS previous_us
    FROM summed
), begun AS (
    SELECT *, greatest(previous_us, steady_us) + forward_us AS end_us, CASE
            WHEN decode_tokens > 0 AND follows THEN previous_us
            WHEN decode_tokens > 0
                THEN greatest(previous_us, end_us - forward_us - coalesce(idle_us, 0))
            ELSE greatest(previous_us, least(entered_us, end_us - forward_us))
        END AS start_us,
        least(decode_tokens::BIGINT, requests::BIGINT - coalesce(prefill_tokens > 0, false)::BIGINT)
            AS decoding
    FROM cut LEFT JOIN earlier_stages USING (run, dp_rank, step) WHERE is_serving(phase)
)
SELECT run, dp_rank, step, step AS forward_step, false AS from_scheduler, start_us, end_us,
    time_unix_us + end_us - steady_us AS end_unix_us, start_us AS began_us,
    (forward_us + coalesce(earlier_us, 0)) / 1000 AS forward_ms,
    requests, prefill_tokens, decode_tokens, context_len, decode_context, prefill_attention,
    if(decode_tokens IS NULL, NULL, greatest(decoding, 0)) AS streams,
    if(streams > 0, (end_us - least(start_us, entered_us)) / 1000, NULL) AS token_gap_ms
FROM begun
""".format(steps="PARTITION BY run, dp_rank ORDER BY step ROWS")


def make_engine_steps(recording: Recording) -> None:
    if has_table(recording, "engine_steps"):
        return
    make_scheduler(recording)
    database = recording.database
    database.run(f"{_COLD}; {_STAGES}; CREATE TABLE engine_steps AS {_FROM_SCHEDULER}")
    if database.rows(
        """SELECT 1 FROM firsts ANTI JOIN (SELECT DISTINCT run, dp_rank FROM saved_scheduler)
        USING (run, dp_rank) WHERE automatic LIMIT 1"""
    ):
        database.run(f"INSERT INTO engine_steps BY NAME {_FROM_RECORDS}")
