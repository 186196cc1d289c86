"""The table `step_times`: each engine step's time, divided among its causes.

It has a row for each step that overlaps the selected period; `all_step_times` has every step read.
The rows of one engine do not overlap. NULL is what the input cannot say.

| Columns | |
|---|---|
| run, dp_rank, step | The scheduler's step if `from_scheduler`, and else the worker's |
| forward_step, forward_ms | The worker's number for it, and its time there |
| start_us, end_us, end_unix_us, interval_ms | Steady time, and the end's time of day |
| requests, prefill_tokens, decode_tokens, context_len | The batch |
| running, waiting, kv_usage, "limit", preemptions | The scheduler's state |
| streams, token_gap_ms | How many requests got a further token, and after how long |
| resumed | How many got their first token after a preemption |
| held_tokens | The prefill that `prefill_ms` is put down to. It may be the next step's |
| decode_ms, prefill_ms, host_ms, stall_ms | Estimates that add up to `interval_ms` |
| suspended_ms, gap_ms | Parts of `stall_ms`: a process did not run; no forward was under way |
| cause | decode (nothing unusual), prefill, host, suspended, gap, compile, cold, slow_forward |

`decode_ms` is what the step would have taken with its decoding requests alone, and `host_ms` a
worker's wait for a CPU. Only a step that is slow by ledger/slow_rule.py, or that a process was
suspended in, has a `stall_ms`.
"""

from vllm_probe.analysis.read.engine import has_table, make_deliveries, make_host_samples
from vllm_probe.analysis.read.engine_steps import make_engine_steps
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.slow_forwards import SlowForward, slow_forwards

# The median of this many steps is not moved by one slow one.
_MIN_ALIKE = 3
# A part must be this much of a step to be named as its cause.
_CAUSE_SHARE = 0.25
# A sample with less waiting than this changes no figure that is shown.
_MIN_WAIT_SHARE = 0.01
# Below some thousand tokens, context hardly changes what a prefill token costs.
_PREFILL_CONTEXT = 8192
_SLOT_US = 4_000_000

# How long each step shares with each host sample of a kind. They are matched through slots of time,
# because a join on ranges alone would compare every step of an engine with every sample.
_OVERLAPS = f"""
SELECT s.rowid AS id, h.host, h.pid, h.steady_us AS sample_us, h.period_us, h.lost_us,
    least(end_us, steady_us + period_us) - greatest(start_us, steady_us) AS shared_us
FROM (
    SELECT rowid, run, dp_rank, start_us, end_us,
        unnest(range(start_us // {_SLOT_US},
            1 + least(end_us, start_us + 1e12::BIGINT) // {_SLOT_US})) AS slot
    FROM {{steps}}
) s JOIN (
    SELECT *, unnest(range(steady_us // {_SLOT_US}, 1 + (steady_us + period_us) // {_SLOT_US}))
        AS slot
    FROM {{samples}}
) h USING (run, dp_rank, slot)
WHERE slot = greatest(start_us, steady_us) // {_SLOT_US} AND shared_us > 0
"""

# The engine's own process spins while it waits for its workers, so its wait says little. Throttling
# is summed over all CPUs, and can have cost this thread only the time in which it did not run.
_SAMPLES = f"""
CREATE VIEW suspensions AS
SELECT *, suspended_us AS lost_us FROM all_host_samples WHERE suspended_us > 0;
CREATE VIEW cpu_waits AS
SELECT *, greatest(cpu_wait_us,
    least(coalesce(throttled_us, 0), period_us - suspended_us - coalesce(cpu_us, 0))) AS lost_us
FROM all_host_samples WHERE role = 'worker' AND lost_us > {_MIN_WAIT_SHARE} * period_us
"""

# A suspension lies within one step, so that step shares more of its sample than any other does.
_SUSPENDED = f"""
SELECT id, max(us) / 1000 AS suspended_ms FROM (
    SELECT id, sum(least(shared_us, lost_us)) AS us FROM (
        FROM ({_OVERLAPS.format(steps="engine_steps", samples="suspensions")})
        QUALIFY shared_us = max(shared_us) OVER (PARTITION BY host, pid, sample_us)
            AND shared_us > least(period_us - lost_us, lost_us / 2)
    ) GROUP BY id, host, pid
) GROUP BY id
"""

# Where the next step was scheduled before this one ended, its work can lie in this one's interval.
_SHAPED = f"""
CREATE TABLE shaped_steps AS
SELECT s.*, hash(run, dp_rank) AS engine, (end_us - start_us) / 1000 AS interval_ms,
    least(coalesce(suspended_ms, 0), interval_ms) AS suspended_ms,
    interval_ms - least(coalesce(suspended_ms, 0), interval_ms) AS awake_ms,
    coalesce(next_prefill_tokens, 0) AS next_tokens, coalesce(next_forward_ms, 0) AS next_ms,
    floor(4 * octaves(decode_tokens))::INTEGER AS decode_size,
    hash(engine, decode_size, floor(octaves(coalesce(context_len, 0) + 128.0))) AS decode_shape,
    coalesce(nullif(prefill_tokens, 0), next_prefill_tokens, 0) AS held_tokens,
    floor(octaves(greatest(prefill_tokens, next_prefill_tokens)))::INTEGER AS prefill_size,
    floor(octaves(coalesce(context_len, 0) + {_PREFILL_CONTEXT}.0))::INTEGER AS prefill_context
FROM engine_steps s LEFT JOIN ({_SUSPENDED}) ON id = s.rowid LEFT JOIN (
    SELECT run AS r, dp_rank AS d, step - 1 AS previous, prefill_tokens AS next_prefill_tokens,
        forward_ms AS next_forward_ms
    FROM engine_steps WHERE began_us < start_us
) ON r = run AND d = dp_rank AND previous = step
"""

# A size that is too rare to have a usual time takes that of the nearest one. `growth` allows for
# its being larger. A prefill token costs less the more of them a step has, so what smaller steps
# took for each token bounds a larger one; and no token costs more than a whole decode step.
_USUAL = f"""
CREATE VIEW plain_steps AS FROM shaped_steps WHERE decode_tokens > 0 AND held_tokens = 0;
CREATE TABLE usual_by_shape AS
SELECT decode_shape, median(awake_ms) AS shape_ms FROM plain_steps
GROUP BY ALL HAVING count(*) >= {_MIN_ALIKE};
CREATE TABLE usual_by_size AS
WITH known AS (
    SELECT engine, decode_size AS size, quantile_disc(awake_ms, 0.5) AS ms,
        count(*) < {_MIN_ALIKE} AS rare
    FROM plain_steps GROUP BY engine, size
)
SELECT engine, decode_size, ms AS size_ms, greatest(1, 2 ** ((decode_size - size) / 4)) AS growth
FROM (SELECT DISTINCT engine, decode_size FROM shaped_steps) JOIN known USING (engine)
QUALIFY row_number() OVER (
    PARTITION BY engine, decode_size ORDER BY rare, abs(decode_size - size), size) = 1;
CREATE TABLE usual_prefills AS
WITH known AS (
    SELECT engine, prefill_context, prefill_size AS size,
        median(greatest(awake_ms, forward_ms) / prefill_tokens) AS token_ms
    FROM shaped_steps WHERE prefill_tokens > 0 GROUP BY ALL HAVING count(*) >= {_MIN_ALIKE}
)
SELECT engine, prefill_context, prefill_size, arg_max(token_ms, size) AS token_ms
FROM (SELECT DISTINCT engine, prefill_context, prefill_size FROM shaped_steps WHERE held_tokens > 0)
    JOIN known USING (engine, prefill_context)
WHERE size <= prefill_size GROUP BY ALL
"""

_SPLIT = """
CREATE TABLE split_steps AS
WITH expected AS (
    SELECT s.*, coalesce(shape_ms, size_ms) AS alone_ms,
        (run, dp_rank, forward_step) IN (
            SELECT (run, dp_rank, step) FROM slow_forwards WHERE compiling) AS compiling,
        if(decode_tokens > 0, coalesce(shape_ms, size_ms * growth), 0) + if(held_tokens = 0, 0,
            (prefill_tokens + next_tokens) * coalesce(token_ms, size_ms)) AS expected_ms
    FROM shaped_steps s LEFT JOIN usual_by_shape USING (decode_shape)
        LEFT JOIN usual_by_size USING (engine, decode_size)
        LEFT JOIN usual_prefills USING (engine, prefill_context, prefill_size)
), worked AS (
    SELECT *, CASE
            WHEN compiling THEN least(awake_ms, coalesce(alone_ms, 0))
            WHEN expected_ms > 0 AND awake_ms >= slow_from_ms(expected_ms) THEN expected_ms
            ELSE awake_ms
        END AS work_ms
    FROM expected
)
SELECT *, awake_ms - work_ms AS extra_ms, CASE
        WHEN held_tokens = 0 THEN work_ms
        WHEN coalesce(decode_tokens, 0) = 0 THEN 0
        ELSE least(work_ms,
            coalesce(alone_ms, work_ms * decode_tokens / (decode_tokens + held_tokens)))
    END AS own_ms
FROM worked
"""

# A sample gives only a sum. It goes first to the steps that stalled, as throttling stops a process
# for many steps' time at once, and the rest evenly to all. The worker that waited longest counts.
_WAITED = f"""
WITH shared AS (
    SELECT o.*, shared_us * extra_ms / interval_ms AS extra_us,
        shared_us * work_ms / interval_ms AS work_us
    FROM ({_OVERLAPS.format(steps="split_steps", samples="cpu_waits")}) o
        JOIN split_steps s ON id = s.rowid
), samples AS (
    SELECT host, pid, sample_us,
        coalesce(least(1, max(lost_us) / nullif(sum(extra_us), 0)), 0) AS of_extra,
        least(1, greatest(0, max(lost_us) - sum(extra_us)) / greatest(sum(work_us), 1)) AS of_work
    FROM shared GROUP BY ALL
), workers AS (
    SELECT id, sum(of_extra * extra_us) / 1000 AS in_extra, sum(of_work * work_us) / 1000 AS in_work
    FROM shared JOIN samples USING (host, pid, sample_us) GROUP BY id, host, pid
)
SELECT id, max(in_extra) AS in_extra, max(in_work) AS in_work FROM workers GROUP BY id
"""

_STEP_TIMES = f"""
CREATE TABLE all_step_times AS
WITH parts AS (
    SELECT s.*, c.step IS NOT NULL AS cold,
        greatest(0, 1 - coalesce(in_work / nullif(work_ms, 0), 0)) AS on_cpu,
        own_ms * on_cpu AS decode_ms, (work_ms - own_ms) * on_cpu AS prefill_ms,
        greatest(0, extra_ms - coalesce(in_extra, 0)) AS slow_ms,
        work_ms * (1 - on_cpu) + extra_ms - slow_ms AS host_ms,
        slow_ms + suspended_ms AS stall_ms,
        least(slow_ms, greatest(0, awake_ms - forward_ms - next_ms)) AS gap_ms
    FROM split_steps s LEFT JOIN ({_WAITED}) ON id = s.rowid
        LEFT JOIN (SELECT DISTINCT run, dp_rank, step FROM cold_steps) c
            ON c.run = s.run AND c.dp_rank = s.dp_rank AND c.step = forward_step
)
SELECT run, dp_rank, step, from_scheduler, forward_step, forward_ms, start_us, end_us, end_unix_us,
    interval_ms, requests, prefill_tokens, decode_tokens, context_len, running, waiting, kv_usage,
    "limit", preemptions, streams, token_gap_ms, resumed,
    greatest(prefill_tokens, next_tokens) AS held_tokens,
    decode_ms, prefill_ms, host_ms, stall_ms, suspended_ms, gap_ms,
    CASE
        WHEN greatest(prefill_ms, host_ms, stall_ms) <= {_CAUSE_SHARE} * interval_ms THEN 'decode'
        WHEN prefill_ms >= greatest(host_ms, stall_ms) THEN 'prefill'
        WHEN host_ms >= stall_ms THEN 'host'
        WHEN suspended_ms >= slow_ms THEN 'suspended'
        WHEN compiling THEN 'compile'
        WHEN cold THEN 'cold'
        WHEN gap_ms >= slow_ms / 2 THEN 'gap'
        ELSE 'slow_forward'
    END AS cause
FROM parts
"""


def make_step_times(recording: Recording) -> None:
    """Make `step_times`, and the tables of engine.py but `requests`. A second call does nothing."""
    if has_table(recording, "all_step_times"):
        return
    make_engine_steps(recording)
    make_host_samples(recording)
    make_deliveries(recording)
    slow = [SlowForward.of(stall) for stall in slow_forwards(recording.stalls)]
    recording.database.create_from("slow_forwards", SlowForward, slow)
    length_us = "(end_us - start_us)"
    recording.database.run(f"""
        {_SAMPLES}; {_SHAPED}; {_USUAL}; {_SPLIT}; {_STEP_TIMES};
        DROP TABLE engine_steps; DROP TABLE shaped_steps; DROP TABLE split_steps;
        CREATE VIEW step_times AS FROM all_step_times
        WHERE {recording.window.sql(f"end_unix_us - {length_us}", "start_us", length_us)}""")
