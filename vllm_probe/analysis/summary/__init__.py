"""What `summary` and `report` say about a recording.

Each section is a module that holds its query, its findings and its table. The terminal, the JSON
and the page only lay those out, so they cannot disagree.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import to_builtins

from vllm_probe.analysis.read.costs import fit_costs
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary import (
    all_reduce,
    batch_sizes,
    delays,
    engine_time,
    estimate,
    gpus,
    groups,
    incidents,
    latency,
    limits,
    near_limit,
    phases,
    ranks,
    regions,
    runs,
    scheduler,
    scope,
    slow_steps,
    startup,
    timer_lines,
)
from vllm_probe.analysis.summary.section import Section
from vllm_probe.analysis.summary.targets import Targets, with_targets
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import listed

# A server that is dead or stuck comes before whatever made it slow.
FAILURES = ("crash", "stuck", "restarted")
_FIRST = (*FAILURES, "not_recording", "unlike_runs")
# The order of problems whose cost is not known, and then of plain facts. Other kinds come last.
_ORDER = (
    "lost_data", "all_reduce", "late_rank", "gpu", "trend", "groups", "bound", "slow_forward",
    "stalls", "speculation", "padding", "time", "estimate", "regions", "near_limit", "visibility",
    "startup",
)  # fmt: skip
_UNSEEN = {
    "queueing": "the queue",
    "preemption": "preemptions",
    "host_contention": "waits for a CPU",
    "api_server": "waits in the API server",
}
# The verdict, for the findings that causes/ does not make.
_HEADLINES = {
    "stuck": "The server is stuck: it gives no tokens.",
    "crash": "The server failed or hung.",
    "restarted": "The server failed, and was started again.",
    "not_recording": "The probe is not recording some workers, so these figures leave them out.",
    "unlike_runs": "This input mixes runs that are not alike, so its figures describe none.",
    "trend": "The same work has become slower than it was.",
}


def headline(finding: Finding) -> str:
    return finding.headline or _HEADLINES.get(finding.kind, finding.text)


def urgency(finding: Finding) -> tuple[bool, int, float, int]:
    """Sorts findings into the order in which they are shown."""
    first, order = (
        kinds.index(finding.kind) if finding.kind in kinds else len(kinds)
        for kinds in (_FIRST, _ORDER)
    )
    return not finding.problem, first, -(finding.cost_s or 0), order


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The sections, in the order in which they are shown."""

    scope: Section[scope.Scope]
    latency: Section[latency.Latency]
    targets: Section[Targets] = field(default_factory=lambda: Section(Targets()))
    delays: Section[delays.DelaysData]
    groups: Section[groups.Groups]
    # history/trend.py makes it.
    trend: Section[Any] = field(default_factory=lambda: Section({"trend": None}))
    runs: Section[runs.Runs]
    scheduler: Section[scheduler.SchedulerData]
    engine_time: Section[engine_time.EngineTimeData]
    phases: Section[phases.Phases]
    estimate: Section[estimate.Estimates]
    limits: Section[limits.Limits]
    batch_sizes: Section[batch_sizes.BatchSizes]
    regions: Section[regions.Regions]
    near_limit: Section[near_limit.NearLimit]
    timer_lines: Section[timer_lines.Timers]
    ranks: Section[ranks.Ranks]
    gpus: Section[gpus.GpuHealth]
    all_reduce: Section[all_reduce.Grades]
    slow_steps: Section[slow_steps.SlowSteps]
    startup: Section[startup.StartupData]
    incidents: Section[incidents.Incidents]

    def sections_except(self, *shown: Section[Any]) -> list[Section[Any]]:
        """What a view has no place of its own for, so that no view can leave a section out."""
        return [each for each in vars(self).values() if not any(each is other for other in shown)]

    @property
    def findings(self) -> list[Finding]:
        found = [finding for section in vars(self).values() for finding in section.findings]
        return sorted(with_targets(found, self.targets.data.slo), key=urgency)

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.problem]

    @property
    def facts(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.problem]

    @property
    def healthy(self) -> bool | None:
        """None if no problem shows, but the input lacks something that could show one."""
        if self.problems:
            return False
        scope = self.scope.data
        partial = scope.sampled or scope.lost or self.incidents.data.unknown_after
        return True if self.delays.data.delays and not partial else None

    @property
    def verdict(self) -> str:
        lost = self.scope.data.lost
        if problems := self.problems:
            return headline(problems[0]) + " Some data was lost, too." * bool(lost)
        if lost:
            return (
                "Data was lost, so this cannot say that all was well. No problem shows in the rest."
            )
        if (last := self.incidents.data.unknown_after) and not self.scope.data.sampled:
            return (
                f"No problem shows up to {last}, where this input ends with no mark of a stop. "
                "If that server has gone, it was killed."
            )
        if not (self.healthy and self.delays.data.delays):
            lacks = "has only some" if self.scope.data.sampled else "has none"
            return f"No problem shows, but this input {lacks} of the engine's steps."
        if (met := self.targets.data.slo) and met.are_met:
            return "Healthy: the server meets its targets, so it needs no restart."
        costs = self.delays.data.delays.cost_s
        if unseen := [name for kind, name in _UNSEEN.items() if costs[kind] is None]:
            names = listed(unseen, "or")
            return f"Healthy, as far as this input shows. It has no record of {names}."
        held = "requests" if self.latency.data.result else "tokens"
        return f"Healthy: nothing held {held} up for long."

    @property
    def own_verdict(self) -> str:
        """The verdict, leaving out the deaths of earlier launches."""
        own = [each for each in self.incidents.findings if each.kind != "restarted"]
        return replace(self, incidents=replace(self.incidents, findings=own)).verdict

    def as_json(self) -> dict[str, Any]:
        found = to_builtins(self.findings)
        data = {key: value for each in vars(self).values() for key, value in each.as_json().items()}
        return {"verdict": self.verdict, "healthy": self.healthy, "findings": found} | data


def summarize(recording: Recording, layers: int | None = None) -> Summary:
    """The ledger runs on one core, so the sections about forwards are made meanwhile."""
    forwards = replace(recording, database=recording.database.another_connection())
    database = forwards.database
    with ThreadPoolExecutor(1) as pool:
        # Until this has ended, only its thread may use `recording`.
        waits = pool.submit(latency.section, recording)
        read, models = scope.measure_scope(forwards), fit_costs(database)
        limited, cards = limits.section(forwards), gpus.section(forwards)
        by_phase = phases.section(database, limited.data.bound)
        names = list(by_phase.data.phases)
        return Summary(
            scope=scope.describe(read),
            runs=runs.section(database, read.runs, by_phase.data.main),
            phases=by_phase,
            estimate=estimate.section(database),
            limits=limited,
            batch_sizes=batch_sizes.section(database, names),
            regions=regions.section(forwards, by_phase.data, read.timer_lines > 0),
            near_limit=near_limit.section(forwards, names),
            timer_lines=timer_lines.section(database, read.timer_lines > 0, layers),
            gpus=cards,
            latency=waits.result(),
            ranks=ranks.section(database, cards.data.gpus),
            delays=delays.section(raw_reader(recording)),
            groups=groups.section(raw_reader(recording)),
            scheduler=scheduler.section(recording),
            engine_time=engine_time.section(recording),
            all_reduce=all_reduce.section(recording),
            slow_steps=slow_steps.section(recording, models, read.runs > 1),
            startup=startup.section(recording.inputs),
            incidents=incidents.section(recording),
        )
