"""The scheduler's state: its queue, the KV cache, the prefix cache, drafts, and its own time."""

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.engine import make_scheduler
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.wording import milliseconds

# The means are over time, and so a long step counts for more.
_QUERY = """
SELECT count(*) AS steps, sum(preemptions) AS preemptions,
    weighted_avg(running, interval_us) AS mean_running, max(running) AS max_running,
    weighted_avg(waiting, interval_us) AS mean_waiting, max(waiting) AS max_waiting,
    weighted_avg(kv_usage, interval_us) AS mean_kv_usage, max(kv_usage) AS max_kv_usage,
    sum(prompt_tokens) AS prompt_tokens, sum(cached_tokens) AS cached_tokens,
    sum(drafts) AS drafts, sum(accepted_drafts) AS accepted_drafts,
    avg(schedule_us + update_us) / 1000 AS own_ms,
    sum(schedule_us + update_us) / nullif(sum(interval_us), 0) AS own_share,
    avg(grammar_us) / 1000 AS grammar_ms, count(DISTINCT (run, dp_rank)) AS engines
FROM scheduler
"""


def section(recording: Recording) -> Section:
    make_scheduler(recording)
    row = recording.database.row(_QUERY)
    return describe(row if row["steps"] and row["own_share"] is not None else None)


def describe(row: Row | None) -> Section:
    return Section({"scheduler": row}, lines=_lines(row) if row else ())


def _lines(row: Row) -> list[str]:
    each = " in an engine" if row["engines"] > 1 else ""
    lines = [
        f"Requests{each}: {row['mean_running']:,.1f} running on average (at most "
        f"{row['max_running']:,}), {row['mean_waiting']:,.1f} waiting (at most "
        f"{row['max_waiting']:,}).",
        f"KV cache: {row['mean_kv_usage']:.0%} used on average (at most "
        f"{row['max_kv_usage']:.0%}). Preemptions: {row['preemptions']:,}.",
    ]
    if row["cached_tokens"] and row["prompt_tokens"]:
        share = row["cached_tokens"] / row["prompt_tokens"]
        lines.append(f"Prefix cache: {share:.0%} of {row['prompt_tokens']:,} prompt tokens hit.")
    if row["drafts"]:
        share = row["accepted_drafts"] / row["drafts"]
        lines.append(f"Speculative decoding: {share:.0%} of {row['drafts']:,} drafts accepted.")
    own = f"The scheduler itself takes {milliseconds(row['own_ms'])} ms a step"
    own += f" ({row['own_share']:.1%} of the time)"
    if row["grammar_ms"]:
        own += f", and structured output's masks {milliseconds(row['grammar_ms'])} ms"
    return [*lines, f"{own}."]
