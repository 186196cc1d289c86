"""What is wrong with an engine at present."""

from vllm_probe.analysis.read.reader import findings_of
from vllm_probe.analysis.read.stuck import STUCK_S, Stuck
from vllm_probe.analysis.summary.incidents import stuck_finding
from vllm_probe.analysis.top.counts import Counts
from vllm_probe.analysis.top.metrics_reader import MetricsReader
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
