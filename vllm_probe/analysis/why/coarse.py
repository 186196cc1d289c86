"""What rollups still say about a moment whose steps and requests have been pruned."""

from collections.abc import Sequence

from vllm_probe.analysis.history import worst
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.history import History, within
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.reader import findings_of, flags_of
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.read.selection import Period, Selection
from vllm_probe.analysis.why import Answer, Moment
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.wording import counted, date_and_time, duration, iso_time

_SHOWN = 3


def explain_pruned_moment(paths: Sequence[str], text: str) -> Answer | None:
    """None unless rollups hold that moment and raw rows do not."""
    history, notes = History(paths), list[str]()
    at_us = history.period(Selection(since=text), notes).first_us
    moment = Period(at_us, at_us + 999_999)
    for launch in (each for server in history.servers for each in reversed(server)):
        # A small cap cuts a minute into several rollups.
        minute = Period(at_us - at_us % 60_000_000, at_us - at_us % 60_000_000 + 59_999_999)
        if launch.overlaps(moment) and launch.is_pruned(minute):
            totals = RollupSums(within(launch.rollups(), minute))
            if totals.period:
                flags = flags_of(Inputs(launch.folders))
                notes.append(
                    "That moment's steps and requests have been pruned, so this is coarser: it is "
                    f"from the rollups that run {totals.period.describe()}."
                )
                return Answer(
                    [], Moment(iso_time(at_us), True, _sentences(totals, flags), []), notes
                )
    return None


def _sentences(totals: RollupSums, flags: Flags) -> list[str]:
    found = [
        f"Waits {name}: {duration(waits.p50_ms)} at the median, {duration(waits.p99_ms)} at p99, "
        f"and {duration(waits.max_ms)} at most."
        for name, waits in totals.latency(flags.is_pooling).named()
    ]
    if (steps := totals.steps).steps:
        found.append(
            f"At most {counted(steps.max_running, 'request')} ran and {steps.max_waiting:,} "
            f"waited. The KV cache was at most {steps.max_kv_usage:.0%} full."
        )
    for finding in findings_of(RollupReader(totals.rollups, flags)):
        found += [f"{finding.text} {finding.advice}", *finding.evidence]
    found += [
        f"{date_and_time(row.time_unix_us or 0, seconds=True)}: a {row.phase} forward took "
        f"{duration(row.forward_ms)}: {row.explanation}."
        for row in worst.slow_forwards(totals, list(totals.by_source(layout.RECORDS)))[:_SHOWN]
    ]
    return found or ["No forward was slow."]
