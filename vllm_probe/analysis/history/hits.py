"""A lasting fall in the prefix cache's hits."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_probe.analysis.history.change_points import change_points
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.scheduler import FALL_IN_HITS, hit_share
from vllm_probe.analysis.vllm_stats.hits import count_fall
from vllm_probe.analysis.vllm_stats.load import Load, Reading
from vllm_probe.causes import describe
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.prefix_cache import CAUSE
from vllm_probe.formats.totals import Totals
from vllm_probe.wording import date_and_time, duration, iso_time

# Other traffic hits less too, so a fall is a problem only if first tokens are so much later.
_LATER_TIMES = 1.2
# What vLLM's own counters would have gained, in each of 200 parts of the period.
_COUNTS = """
SELECT min(time_unix_us) / 1e6 AS time_s, sum(prompt_tokens) AS cache_queries,
    sum(cached_tokens) AS cache_hits, sum(began) AS requests, sum(began) AS first_tokens,
    sum(interval_us * coalesce(prefills, sign(prefill_tokens))) / 1e6 AS prefill_s,
    sum(interval_us * running) / 1e6 AS inference_s
FROM scheduler, (SELECT min(time_unix_us) AS first_us, max(time_unix_us) AS last_us FROM scheduler)
GROUP BY floor(200.0 * (time_unix_us - first_us) / (1 + last_us - first_us)) ORDER BY time_s
"""


def fall_within(recording: Recording) -> list[Finding]:
    """By the rule for vLLM's own statistics, as the ledger has no cost for all-new prompts."""
    reader = raw_reader(recording)
    load, totals = Load(reader.flags), Totals(unseen={CAUSE.kind})
    for row in recording.database.rows(_COUNTS):
        counts = {name: float(value or 0) for name, value in row.items()}
        load.add(Reading(counts.pop("time_s"), counts=counts))
    count_fall(totals, load)
    if not CAUSE.is_finding(totals):
        return []
    advice = "Look for what changed then in the prompts or the routing."
    return [replace(describe(CAUSE, totals, reader.flags, reader.write_time), advice=advice)]


def fall_in_hits(hours: Sequence[RollupSums]) -> Finding | None:
    shares = {"hits": [hit_share(hour.steps) for hour in hours]}
    cuts = [0, *change_points(shares, {"hits": FALL_IN_HITS})]
    if len(cuts) < 2:
        return None
    before, after = (
        RollupSums([rollup for hour in own for rollup in hour.rollups])
        for own in (hours[cuts[-2] : cuts[-1]], hours[cuts[-1] :])
    )
    earlier, later = (hit_share(each.steps) or 0 for each in (before, after))
    if earlier - later < FALL_IN_HITS or not after.period:
        return None
    began_us = after.period.first_us
    text = (
        f"Since about {date_and_time(began_us)}, {later:.0%} of the prompt tokens hit the prefix "
        f"cache, against {earlier:.0%} before."
    )
    was_ms, is_ms = (each.steps.first_tokens.quantile_ms(0.5) or 0 for each in (before, after))
    if is_ms < _LATER_TIMES * was_ms or not was_ms:
        return Finding("trend", text, problem=False)
    return Finding(
        "trend",
        f"{text} The first-token p50 went from {duration(was_ms)} to {duration(is_ms)}.",
        advice="Look for what changed then in the prompts or the routing. `vllm-probe summary "
        f"PATH --since {str(iso_time(began_us))[:16]}` says why they miss, if that shows.",
        headline="The prefix cache hits less than it did, and first tokens come later.",
    )
