"""What `summary`, `report` and `compare` say of a source of vLLM's own statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any

from msgspec import Struct, to_builtins

from vllm_probe.analysis.read.probe_metrics import quantile
from vllm_probe.analysis.summary import headline, startup, urgency
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.analysis.vllm_stats.findings import Judged, judge
from vllm_probe.analysis.vllm_stats.load import Sums, hit_share, ratio, summed
from vllm_probe.analysis.vllm_stats.reader import buckets
from vllm_probe.analysis.vllm_stats.replica import Replica, Source
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import LATENCY_NAMES, QUEUE_LIMITS, counted, duration, listed, whole

# With fewer first tokens than this while it was watched, the figures are since its start.
_LEAST_FIRST_TOKENS = 10
_PROBE_WOULD = "The probe (BI100_PROFILE=1) shows that, and tests its advice."
_LIMITS = QUEUE_LIMITS | {"other": "a limit that these statistics do not name"}
_BUSIER_TIMES, _LEAST_REQUESTS = 2, 5
_CANNOT_SHOW = {
    "log": "A log cannot show latency, or what makes a step slow.",
    "metrics": "vLLM's metrics cannot show what makes a step or one request slow.",
}


class Estimate(Struct):
    """The quantiles are interpolated in vLLM's buckets, and are None where those do not reach."""

    p50_ms: float | None
    p99_ms: float | None
    mean_ms: float
    count: int
    estimated: bool = True


class Figures(Struct):
    """What the source lacks is None. The means are for one engine, over its readings."""

    inter_token: Estimate | None
    first_token: Estimate | None
    output_tokens_per_second: float | None
    prefix_hit_share: float | None


class Scheduler(Struct):
    engines: int
    limit: str | None
    # Of the time in which it had requests.
    limit_share: float | None
    mean_running: float | None
    max_running: float | None
    mean_waiting: float | None
    max_waiting: float | None
    mean_kv_usage: float | None
    max_kv_usage: float | None
    preemptions: int | None
    drafts: int | None
    accepted_drafts: int | None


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
                known = {
                    "mean": waits.mean_ms,
                    "p50 about": waits.p50_ms,
                    "p99 about": waits.p99_ms,
                }
                texts = (f"{name} {duration(ms)}" for name, ms in known.items() if ms is not None)
                lines.append(f"{LATENCY_NAMES[key].capitalize()}{when}: {', '.join(texts)}.")
        if state.limit:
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
                f" {state.max_running:,.0f} running, "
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
    return StatsSummary(
        source,
        judged,
        [
            *source.failures,
            *merged(judged),
            *(replace(each, problem=False) for each in list(busier(judged).values())[:3]),
            *(
                replace(each, text=f"From its first log line: {each.text}")
                for each in started.findings
            ),
        ],
        measure(source.replicas),
        _scheduler(judged),
        started,
        listed(sorted(when)),
    )


def merged(judged: Sequence[Judged]) -> list[Finding]:
    """One finding of each kind: that of the replica where it cost most."""
    if len(judged) == 1:
        return judged[0].findings
    alike: dict[object, list[tuple[str, Finding]]] = {}
    for each in judged:
        for found in each.findings:
            key = found.kind, found.problem, found.text * (found.kind == "slow_path")
            alike.setdefault(key, []).append((each.replica.name, found))
    findings = []
    for own in alike.values():
        name, worst = max(own, key=lambda pair: pair[1].cost_s or 0)
        where = name if len(own) == 1 else f"{len(own)} of {len(judged)} engines"
        others = f" and {counted(len(own) - 1, 'other')}" * (len(own) > 1)
        text = f"On {name}{others}: {worst.text}"
        cost_s = sum(found.cost_s or 0 for _, found in own) or None
        findings.append(
            replace(worst, text=text, headline=f"On {where}: {headline(worst)}", cost_s=cost_s)
        )
    return sorted(findings, key=urgency)


def busier(judged: Sequence[Judged]) -> dict[str, Finding]:
    """By name, the replicas that hold far more requests than their peers."""
    held: dict[str | None, dict[str, float]] = {}
    for replica in (each.replica for each in judged):
        means = (ratio(replica.load.sums, name, "weight_s") or 0 for name in ("running", "waiting"))
        held.setdefault(replica.model, {})[replica.name] = sum(means)
    found = {}
    for group in held.values():
        usual = median_low(group.values())
        for name, requests in group.items():
            if requests >= max(_LEAST_REQUESTS, _BUSIER_TIMES * usual):
                found[name] = Finding(
                    "imbalance",
                    f"{name} holds {requests:,.1f} requests, and its peers {usual:,.1f}.",
                    advice="Look at the load balancer.",
                    headline=f"{name} holds far more requests than its peers.",
                )
    return found


def main_sums(replica: Replica) -> Sums:
    """The counts that latency and hits are taken from."""
    sums = replica.load.sums
    is_enough = sums.get("first_tokens", 0) >= _LEAST_FIRST_TOKENS
    return sums if is_enough or not replica.counted else replica.counted.sums


def measure(replicas: Sequence[Replica]) -> Figures:
    sums = summed(map(main_sums, replicas))
    if (hits := hit_share(sums)) is None:
        hits = hit_share(summed(each.load.sums for each in replicas))
    timed = [r.load for r in replicas if r.load.seconds and "output_tokens" in r.load.sums]
    per_s = None
    if timed:
        # Engines serve side by side, and a log's starts one after another.
        span_s = max(e.last_s or e.seconds for e in timed) - min(e.first_s or 0 for e in timed)
        seconds = min(span_s, sum(load.seconds for load in timed))
        seconds = max(seconds, *(load.seconds for load in timed))
        per_s = round(sum(load.sums["output_tokens"] for load in timed) / seconds, 3)
    between, first = estimate(sums, "inter_token"), estimate(sums, "first_token")
    return Figures(between, first, per_s, hits and round(hits, 6))


def estimate(sums: Sums, name: str) -> Estimate | None:
    if (mean_s := ratio(sums, f"{name}_s", f"{name}s")) is None:
        return None
    edges = buckets(sums, name)
    p50_ms, p99_ms = (
        None if (s := quantile(edges, share)) is None or s == float("inf") else round(1000 * s, 3)
        for share in (0.5, 0.99)
    )
    return Estimate(p50_ms, p99_ms, round(1000 * mean_s, 3), round(sums[f"{name}s"]))


def _scheduler(judged: Sequence[Judged]) -> Scheduler:
    loads = [each.replica.load for each in judged]
    state = summed(load.sums for load in loads)
    counts = summed((each.replica.counted or each.replica.load).sums for each in judged)
    queued_s, limited_s = summed(e.queued_s for e in judged), summed(e.limited_s for e in judged)
    limit, share = max(queued_s, key=queued_s.__getitem__, default=None), None
    if limit in limited_s and state.get("seconds") and state.get("busy_s"):
        share = round(min(1, limited_s[limit] / state["busy_s"]), 6)
    means_and_peaks: list[Any] = []
    for name in ("running", "waiting", "kv_usage"):
        mean = ratio(state, name, "weight_s")
        peak = max((load.most[name] for load in loads), default=0)
        means_and_peaks += [None, None] if mean is None else [round(mean, 6), peak]
    totals: list[Any] = [
        round(counts[name]) if name in counts else None
        for name in ("preemptions", "drafted_tokens", "accepted_tokens")
    ]
    return Scheduler(len(judged), limit, share, *means_and_peaks, *totals)


def engines_table(judged: Sequence[Judged], most: int | None = None) -> Table:
    rows = []
    for each in judged[:most]:
        sums, figures = each.replica.load.sums, measure([each.replica])
        running, waiting, usage = (
            ratio(sums, n, "weight_s") for n in ("running", "waiting", "kv_usage")
        )
        rows.append(
            (
                each.replica.name,
                *(None if mean is None else f"{mean:,.1f}" for mean in (running, waiting)),
                *(None if s is None else f"{s:.0%}" for s in (usage, figures.prefix_hit_share)),
                whole(figures.output_tokens_per_second),
                *(w and f"{w.mean_ms:,.1f}" for w in (figures.inter_token, figures.first_token)),
                each.limit,
            )
        )
    cut = f"; the first {most}" * (len(judged) > len(rows))
    headers = ("engine", "running", "waiting", "KV", "hits", "tokens/s", "between ms", "first ms")
    return Table(f"Each engine's means{cut}", (*headers, "limit"), rows)
