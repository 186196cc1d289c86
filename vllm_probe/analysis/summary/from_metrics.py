"""What is wrong with an engine, by the probe's metrics."""

from vllm_probe.analysis.read.metrics_reader import MetricsReader
from vllm_probe.analysis.read.probe_metrics import Counts, parse
from vllm_probe.analysis.read.reader import findings_of
from vllm_probe.analysis.read.stuck import STUCK_S, Stuck
from vllm_probe.analysis.summary.incidents import stuck_finding
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags


def judge(counts: Counts, api_server: Counts, flags: Flags) -> list[Finding]:
    """The most urgent first."""
    found = []
    if (no_step_s := counts.value("no_step_seconds") or 0) >= STUCK_S:
        found.append(stuck_finding(Stuck(0, no_step_s)))
    crashes = (
        pair for own in (counts, api_server) for pair in own.by_label("crashes_total").items()
    )
    if kinds := list(dict.fromkeys(kind for kind, count in crashes if count)):
        text = f"It reported a failure: {', '.join(kinds)}."
        found.append(Finding("crash", text, advice="Run `vllm-probe explain` for the cause."))
    found += findings_of(MetricsReader(counts, api_server, flags))
    if counts.value("all_reduce_status", "MAJOR"):
        text = "The all-reduce check at start-up gave MAJOR."
        advice = "Run `vllm-probe summary` for the causes."
        found.append(Finding("all_reduce", text, advice=advice))
    return found


def findings_between(first: bytes, last: bytes) -> list[list[Finding]]:
    """For each engine in two scrapes. One that did nothing between is judged from its start."""
    try:
        earlier, metrics = parse(first), parse(last)
    except (ValueError, KeyError):
        return []
    found = []
    for rank in sorted(rank for rank in metrics.engines if rank is not None):
        own, api_server = (metrics.engines.get(key, Counts()) for key in (rank, None))
        if own.value("request_seconds_total") is None:
            continue
        gained = own.since(earlier.engines.get(rank, Counts()))
        if (gained.value("request_seconds_total") or 0) > 0:
            own, api_server = gained, api_server.since(earlier.engines.get(None, Counts()))
        found.append(judge(own, api_server, metrics.flags_of(own)))
    return found
