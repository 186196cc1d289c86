"""What one replica's statistics show to be wrong."""

from dataclasses import dataclass, replace

from vllm_probe.analysis.simulate.advice import SCHEDULING
from vllm_probe.analysis.simulate.capacity import MIN_BACKLOG, OVERLOADED
from vllm_probe.analysis.summary import urgency
from vllm_probe.analysis.vllm_stats.limits import Growth
from vllm_probe.analysis.vllm_stats.load import Load, Sums
from vllm_probe.analysis.vllm_stats.reader import LoadReader
from vllm_probe.analysis.vllm_stats.replica import SINCE_START, Replica, Source
from vllm_probe.causes import CAUSES, diagnose
from vllm_probe.causes.finding import Finding
from vllm_probe.ledger import parts
from vllm_probe.wording import counted, duration

# A GPU is bound by arithmetic from about so many tokens a step, and larger steps gain little.
_LARGE_STEP_TOKENS = 256
_LEAST_GROWTH_S = 4
# Below this share of the requests' time, the queue is not said to have had a limit.
_LEAST_LIMIT_SHARE = 0.02
_FAILED_SHARE, _ABORTED_SHARE, _CUT_SHARE, _LEAST_ENDED = 0.02, 0.1, 0.2, 3
_PUBLIC_LIMITS = ("kv_cache", "max_num_seqs")


@dataclass(frozen=True)
class Judged:
    replica: Replica
    # The most urgent first.
    findings: list[Finding]
    # The requests' time in the queue, and the engine's time with a queue, by `scheduler.limit`.
    queued_s: Sums
    limited_s: Sums

    @property
    def problem(self) -> Finding | None:
        return next((each for each in self.findings if each.problem), None)

    @property
    def limit(self) -> str | None:
        return max(self.queued_s, key=self.queued_s.__getitem__, default=None)


def judge(replica: Replica, source: Source) -> Judged:
    now = LoadReader(replica.load, source.write_time)
    found, (queued_s, limited_s) = _findings(now, source), _limits(now)
    if replica.counted:
        longer = LoadReader(replica.counted, source.write_time, now)
        found += _beside(found, _findings(longer, source), replica)
        queued_s = queued_s or _limits(longer)[0]
    if replica.probe_findings is not None:
        # The probe sees these directly, apart from a fall in hits.
        seen = {*CAUSES, "overloaded"} - {"prefix_cache"}
        seen |= {each.kind for each in replica.probe_findings}
        found = [*replica.probe_findings, *(each for each in found if each.kind not in seen)]
    # A stable sort, so that what is wrong now stays before what was wrong earlier.
    found = sorted([*found, *replica.remarks], key=lambda each: urgency(each)[:2])
    return Judged(replica, found, queued_s, limited_s)


def _findings(reader: LoadReader, source: Source) -> list[Finding]:
    load, totals = reader.load, reader.totals
    is_moment = "weight_s" in load.sums and not load.sums["seconds"]
    found = diagnose(totals, reader.flags, reader.write_time, has_costs=not is_moment)
    if reader.guessed_seqs and totals.parts.get(parts.queued_for("max_num_seqs")):
        guess = (
            f"This source does not give --max-num-seqs. It is taken to be {reader.guessed_seqs}, "
            "as no more ran while requests waited."
        )
        found = [
            replace(f, evidence=[*f.evidence, guess]) if f.kind == "queueing" else f for f in found
        ]
    found = [*_stuck(load, source), *_with_overload(found, reader), *_ended_badly(load.sums)]
    for kind, cause in CAUSES.items():
        note = cause.note and cause.note(totals, reader.flags)
        if note and all(each.kind != kind for each in found):
            found.append(Finding(kind, note, problem=False))
    return found


def _beside(present: list[Finding], counted_: list[Finding], replica: Replica) -> list[Finding]:
    """What the counters add to what the state showed."""
    named = {each.kind for each in present if each.problem}
    if named & {*SCHEDULING, "overloaded"}:
        named |= set(SCHEDULING)
    # The longer period has more drafts and requests to judge by.
    present[:] = [
        each for each in present if each.problem or all(each.kind != c.kind for c in counted_)
    ]
    when, added = replica.counted_when, []
    for each in counted_:
        if each.kind in named:
            continue
        headline = each.headline
        if each.kind in SCHEDULING and when == SINCE_START:
            headline = f"Earlier, though not now: {headline}"
        text = f"{when.capitalize()}: {each.text}"
        added.append(replace(each, text=text, headline=headline))
    return added


def _stuck(load: Load, source: Source) -> list[Finding]:
    queue = load.last.queue
    if load.still_s < source.stuck_after_s:
        if source.kind != "log" or not (queue and queue.running and load.last.has_no_tokens):
            return []
        text = (
            f"Its last statistics have {counted(queue.running, 'request')} running and no token. "
            "That is a hang, a long prefill, or aborted requests that vLLM still counts."
        )
        return [Finding("stuck", text, problem=False)]
    # Some releases go on counting an aborted request as running, until the next one comes.
    advice = (
        "Send it one request. If that gets no answer, run `vllm-probe explain` on its log and "
        "`py-spy dump` on its processes, and then restart it."
    )
    text = f"For {load.still_s:,.0f} s, vLLM has had requests and counted no new token."
    return [Finding("stuck", text, advice=advice, headline="The server seems to be stuck.")]


def _with_overload(found: list[Finding], reader: LoadReader) -> list[Finding]:
    """A full KV cache is left as it is, since more room may well be enough."""
    growth, first = reader.load.limits.growth, next(iter(found), None)
    if not (growth and first and first.kind == "queueing"):
        return found
    span_s, tokens = growth.last_s - growth.first_s, growth.cost.mean("step_tokens") or 0
    if (
        growth.last - growth.first < MIN_BACKLOG
        or span_s < _LEAST_GROWTH_S
        or tokens < _LARGE_STEP_TOKENS
    ):
        return found
    how_many = _how_many(reader.load, growth)
    overloaded = Finding(
        "overloaded",
        f"The queue grew steadily from {growth.first:,.0f} requests to {growth.last:,.0f}, in "
        f"{duration(1000 * span_s)} from {reader.write_time(round(1e6 * growth.first_s))}. Steps "
        "were large already, so larger ones would finish little more.",
        evidence=[first.text, *first.evidence],
        advice=f"{how_many} That is untested. The price: more hardware, or fewer requests served.",
        cost_s=first.cost_s,
        headline=OVERLOADED,
    )
    return [overloaded, *found[1:]]


def _how_many(load: Load, growth: Growth) -> str:
    first_s, last_s, backlog = growth.first_s, growth.last_s, growth.last - growth.first
    during = [each.sums for each in load.slices if first_s < (each.time_s or 0) <= last_s]
    if not (finished := sum(each.get("requests", 0) for each in during)):
        return "Add a replica, or send this one less."
    per_s = finished / sum(each["seconds"] for each in during)
    arrivals = per_s + backlog / (last_s - first_s)
    return (
        f"Add replicas, or send this one less: about {arrivals:,.1f} requests a second arrived, "
        f"and {per_s:,.1f} finished."
    )


def _ended_badly(sums: Sums) -> list[Finding]:
    ended = sum(count for name, count in sums.items() if name.startswith("ended_"))
    failed, aborted = sums.get("ended_error", 0), sums.get("ended_abort", 0)
    of, found = f"of {counted(ended, 'request')}", []
    if failed >= max(_LEAST_ENDED, _FAILED_SHARE * ended):
        advice = "Run `vllm-probe explain` on the server's log."
        text = f"{failed:,.0f} {of} ended in an error."
        found.append(Finding("failed_requests", text, advice=advice, headline="Requests fail."))
    if aborted >= max(_LEAST_ENDED, _ABORTED_SHARE * ended):
        text = f"{aborted:,.0f} {of} were aborted, as when clients give up."
        found.append(Finding("aborted_requests", text, problem=False))
    if (cut := sums.get("ended_length", 0)) >= max(_LEAST_ENDED, _CUT_SHARE * ended):
        text = f"{cut:,.0f} {of} were cut off at their max_tokens or at --max-model-len."
        found.append(Finding("cut_requests", text, problem=False))
    return found


def _limits(reader: LoadReader) -> tuple[Sums, Sums]:
    """Whether prompts filled a step's budget is a guess, so that limit is called `other`."""
    totals, queued_s, limited_s = reader.totals, Sums(), Sums()
    costs = totals.by_reason("queueing") | totals.by_reason("preemption")
    least = CAUSES["queueing"].share if "unseen" in costs else _LEAST_LIMIT_SHARE
    if sum(cost.us for cost in costs.values()) < least * totals.request_us:
        return queued_s, limited_s
    for limit, cost in costs.items():
        name, waited = limit if limit in _PUBLIC_LIMITS else "other", reader.waited.get(limit)
        if cost.us:
            queued_s[name] = queued_s.get(name, 0) + cost.us / 1e6
        if waited:
            limited_s[name] = limited_s.get(name, 0) + waited.seconds
    return queued_s, limited_s
