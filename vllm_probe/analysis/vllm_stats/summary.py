"""What `summary`, `report` and `compare` say of a source of vLLM's own statistics."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import to_builtins

from vllm_probe.analysis.summary import headline, startup
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.analysis.vllm_stats.figures import (
    Figures,
    Scheduler,
    engines_table,
    main_sums,
    measure,
    measure_scheduler,
)
from vllm_probe.analysis.vllm_stats.findings import Judged, judge
from vllm_probe.analysis.vllm_stats.load import Sums, summed
from vllm_probe.analysis.vllm_stats.replica import Source
from vllm_probe.analysis.vllm_stats.together import busier, merged
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import LATENCY_NAMES, QUEUE_LIMITS, counted, duration, listed, whole

_PROBE_WOULD = "The probe (BI100_PROFILE=1) shows that, and tests its advice."
_LIMITS = QUEUE_LIMITS | {"other": "a limit that these statistics do not name"}
_CANNOT_SHOW = {
    "log": "A log cannot show latency, or what makes a step slow.",
    "metrics": "vLLM's metrics cannot show what makes a step or one request slow.",
}


@dataclass(frozen=True)
class StatsSummary:
    source: Source
    judged: list[Judged]
    findings: list[Finding]
    figures: Figures
    scheduler: Scheduler
    startup: Section[startup.StartupData]
    # The period of the latency, where that is not the readings'.
    counted_when: str

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.findings if each.problem]

    @property
    def facts(self) -> list[Finding]:
        return [each for each in self.findings if not each.problem]

    @property
    def healthy(self) -> bool | None:
        """Never True, since most causes do not show here."""
        return False if self.problems else None

    @property
    def verdict(self) -> str:
        if self.problems:
            return headline(self.problems[0])
        sums = self.sums(counted_too=True)
        if not any(
            sums.get(name)
            for name in ("running", "prompt_tokens", "output_tokens", "drafts", "first_tokens")
        ):
            return "This input shows no request being served, so there is nothing to judge."
        if self.scheduler.mean_running is None:
            return "No problem shows, but this input has nothing of the queue or the KV cache."
        return "No problem shows in vLLM's own statistics, which leave most causes out."

    @property
    def cannot_show(self) -> str:
        if any(each.probe_findings is not None for each in self.source.replicas):
            return "This server runs the probe. `summary` of its folder has more, and tests advice."
        return f"{_CANNOT_SHOW.get(self.source.kind, _CANNOT_SHOW['metrics'])} {_PROBE_WOULD}"

    def sums(self, *, counted_too: bool = False) -> Sums:
        loads = [each.load for each in self.source.replicas]
        loads += [each.counted for each in self.source.replicas if each.counted and counted_too]
        return summed(load.sums for load in loads)

    @property
    def period(self) -> dict[str, object] | None:
        loads = [each.load for each in self.source.replicas]
        firsts = [load.first_s for load in loads if load.first_s]
        lasts = [load.last_s for load in loads if load.last_s]
        if not (firsts and lasts):
            return None
        start, end = (self.source.write_time(round(1e6 * s)) for s in (min(firsts), max(lasts)))
        return {"start": start, "end": end, "seconds": round(max(lasts) - min(firsts), 3)}

    @property
    def read(self) -> str:
        engines = f": {len(self.judged):,} engines" * (len(self.judged) > 1)
        period = self.period if self.source.kind != "url" else None
        clock = "on the log's clock" if self.source.kind == "log" else "UTC"
        times = f", from {period['start']} to {period['end']} {clock}" if period else ""
        return f"Read {self.source.what}{times}{engines}."

    @property
    def lines(self) -> list[str]:
        """The figures in sentences."""
        figures, state, lines = self.figures, self.scheduler, []
        when = f", {self.counted_when}" * bool(self.counted_when)
        for key in ("inter_token", "first_token"):
            if waits := getattr(figures, key):
                texts = [f"mean {duration(waits.mean_ms)}"]
                texts += [
                    f"{q} {low:,g} to {high:,g} ms" for q, (low, high) in waits.buckets_ms.items()
                ]
                lines.append(f"{LATENCY_NAMES[key].capitalize()}{when}: {', '.join(texts)}.")
        if state.limit and (state.limit_share or state.limit != "other"):
            some = f"For {state.limit_share:.0%} of the time, r" if state.limit_share else "R"
            lines.append(f"{some}equests waited for {_LIMITS[state.limit]}.")
        return [*lines, *filter(None, [" ".join(self._state())])]

    def _state(self) -> list[str]:
        figures, state, texts = self.figures, self.scheduler, []
        if state.mean_running is not None:
            is_one = sum(s.readings for r in self.source.replicas for s in r.load.slices) == 1
            when = "At that moment" if is_one else "At most" + " in an engine" * (state.engines > 1)
            usage = (
                "" if state.max_kv_usage is None else f", KV cache {state.max_kv_usage:.0%} full"
            )
            texts.append(
                f"{when}: "
                f"{state.max_running:,.0f} running, "
                f"{state.max_waiting:,.0f} waiting{usage}."
            )
        if state.preemptions:
            texts.append(f"{counted(state.preemptions, 'preemption')}.")
        if figures.output_tokens_per_second:
            texts.append(f"{figures.output_tokens_per_second:,.1f} output tokens/s.")
        if all(each.load.flags.enable_prefix_caching is False for each in self.source.replicas):
            texts.append("Prefix cache: off.")
        elif figures.prefix_hit_share is not None:
            texts.append(f"Prefix cache: {figures.prefix_hit_share:.0%} of prompt tokens hit.")
        return texts

    @property
    def tables(self) -> list[Section[Any]]:
        sums = summed(main_sums(each) for each in self.source.replicas)
        ended = [
            (name.removeprefix("ended_"), whole(count))
            for name, count in sums.items()
            if name.startswith("ended_") and count
        ]
        return [
            Section(None, table=engines_table(self.judged)),
            Section(None, table=Table("How requests ended", ("reason", "requests"), ended)),
            self.startup,
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "healthy": self.healthy,
            "findings": to_builtins(self.findings),
            "source": self.source.kind,
            "cannot_show": self.cannot_show,
            "period": self.period,
            "notes": self.source.notes,
            **to_builtins(self.figures),
            "scheduler": to_builtins(self.scheduler),
            **self.startup.as_json(),
        }


def summarize(source: Source) -> StatsSummary:
    judged = [judge(replica, source) for replica in source.replicas]
    started = startup.describe(next((r.startup for r in source.replicas[::-1] if r.startup), None))
    when = {each.counted_when for each in source.replicas if main_sums(each) is not each.load.sums}
    found = [
        *source.remarks,
        *merged(judged),
        *(replace(each, problem=False) for each in list(busier(judged).values())[:3]),
        *(replace(each, text=f"From its first log line: {each.text}") for each in started.findings),
    ]
    return StatsSummary(
        source,
        judged,
        sorted(found, key=lambda each: not each.problem),
        measure(source.replicas),
        measure_scheduler(judged),
        started,
        listed(sorted(when)),
    )
