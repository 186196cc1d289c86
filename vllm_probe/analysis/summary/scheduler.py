"""The scheduler's state: its queue, the KV cache, the prefix cache, drafts, and its own time."""

from msgspec import Struct

from vllm_probe.analysis.read.engine import make_scheduler
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.rollup import Steps
from vllm_probe.formats.scheduler import QUEUE_LIMITS
from vllm_probe.wording import milliseconds

# From this much of the prompt tokens, fewer hits are named.
FALL_IN_HITS = 0.15
# What a rollup would count of these rows.
_STEPS = """
SELECT count(*) FILTER (requests > 0) AS steps, sum(interval_us * running) AS running_us,
    sum(interval_us * kv_usage) AS kv_usage_us, sum(schedule_us + update_us) AS own_us,
    max(COLUMNS('^(running|waiting|kv_usage)$')) AS 'max_\\1',
    sum(COLUMNS('^(interval_us|preemptions|prompt_tokens|cached_tokens|external_tokens|.*drafts|grammar_us)$'))
FROM scheduler HAVING count(*) > 0
"""
_QUEUED = """
SELECT coalesce("limit", 'other'), sum(interval_us * waiting) FROM scheduler GROUP BY ALL
"""


class Scheduler(Struct):
    """The means are over time, and so a long step counts for more."""

    steps: int
    engines: int
    preemptions: int
    # What kept requests waiting for longest; None if none waited.
    limit: str | None
    mean_running: float
    max_running: int
    mean_waiting: float
    max_waiting: int
    mean_kv_usage: float
    max_kv_usage: float
    prompt_tokens: int
    cached_tokens: int
    drafts: int
    accepted_drafts: int
    own_ms: float
    own_share: float
    grammar_ms: float
    # The prompt tokens that a KV connector brought. They are not among `cached_tokens`.
    external_tokens: int


class SchedulerData(Struct):
    scheduler: Scheduler | None


def measure_steps(recording: Recording) -> Steps:
    make_scheduler(recording)
    steps = next(iter(recording.database.read(Steps, _STEPS)), Steps())
    steps.queued_us = dict(recording.database.connection.execute(_QUEUED).fetchall())
    return steps


def section(recording: Recording) -> Section[SchedulerData]:
    steps, engines = (
        measure_steps(recording),
        "SELECT count(DISTINCT (run, dp_rank)) FROM scheduler",
    )
    return describe(steps, recording.database.value(engines), raw_reader(recording).flags)


def describe(steps: Steps, engines: int, flags: Flags) -> Section[SchedulerData]:
    if not steps.interval_us:
        return Section(SchedulerData(None))
    queued_us = {limit: us for limit in QUEUE_LIMITS if (us := steps.queued_us.get(limit))}
    running, waiting, kv_usage, own_share = (
        round(us / steps.interval_us, 6)
        for us in (steps.running_us, sum(steps.queued_us.values()), steps.kv_usage_us, steps.own_us)
    )
    own_ms, grammar_ms = (
        round(us / max(1, steps.steps) / 1000, 6) for us in (steps.own_us, steps.grammar_us)
    )
    limit = max(queued_us, key=queued_us.__getitem__, default=None)
    state = Scheduler(
        steps.steps, engines, steps.preemptions, limit,
        running, steps.max_running, waiting, steps.max_waiting, kv_usage, steps.max_kv_usage,
        steps.prompt_tokens, steps.cached_tokens, steps.drafts, steps.accepted_drafts,
        own_ms, own_share, grammar_ms, steps.external_tokens,
    )  # fmt: skip
    hits = _describe_hits(state, flags)
    return Section(SchedulerData(state), lines=[*hits, *_lines(state)], brief=hits)


def hit_share(counts: Steps | Scheduler | None) -> float | None:
    if counts is None or counts.prompt_tokens <= 0:
        return None
    return round(counts.cached_tokens / counts.prompt_tokens, 6)


def _describe_hits(state: Scheduler, flags: Flags) -> list[str]:
    """A pooling model with no cache could not use one."""
    if (share := hit_share(state)) is None:
        return []
    text = f"Prefix cache: {share:.0%} of {state.prompt_tokens:,} prompt tokens hit"
    if flags.enable_prefix_caching is False:
        text = "Prefix cache: off"
    if state.external_tokens:
        text += f", and {state.external_tokens / state.prompt_tokens:.0%} came by a KV connector"
    return [f"{text}."] * (flags.enable_prefix_caching is not False or not flags.is_pooling)


def _lines(state: Scheduler) -> list[str]:
    each = " in an engine" if state.engines > 1 else ""
    lines = [
        f"Requests{each}: {state.mean_running:,.1f} running on average (at most "
        f"{state.max_running:,}), {state.mean_waiting:,.1f} waiting (at most "
        f"{state.max_waiting:,}).",
        f"KV cache: {state.mean_kv_usage:.0%} used on average (at most "
        f"{state.max_kv_usage:.0%}). Preemptions: {state.preemptions:,}.",
    ]
    if state.drafts:
        share = state.accepted_drafts / state.drafts
        lines.append(f"Speculative decoding: {share:.0%} of {state.drafts:,} drafts accepted.")
    own = f"The scheduler itself takes {milliseconds(state.own_ms)} ms a step"
    own += f" ({state.own_share:.1%} of the time)"
    if state.grammar_ms:
        own += f", and structured output's masks {milliseconds(state.grammar_ms)} ms"
    return [*lines, f"{own}."]
