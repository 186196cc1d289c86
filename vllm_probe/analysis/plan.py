"""`plan`: how much more a replica can take, its best flags, and what one change would do."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from msgspec import Struct, to_builtins

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.reader import findings_of
from vllm_probe.analysis.read.selection import Period, Selection
from vllm_probe.analysis.simulate.advice import overload_finding
from vllm_probe.analysis.simulate.capacity import (
    STEADY_REQUESTS,
    most_per_s,
    replicas_for,
    sustainable_per_s,
)
from vllm_probe.analysis.simulate.outcome import quantile
from vllm_probe.analysis.simulate.planner import Planner, Scenario
from vllm_probe.analysis.simulate.recorded import (
    FOR_ADVICE,
    FOR_PLANS,
    TooFewRequestsError,
    load_recorded,
)
from vllm_probe.analysis.simulate.search import Search
from vllm_probe.analysis.simulate.server import CACHE_FLAGS, CannotReplayError, Changes
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.causes.finding import Change, Finding
from vllm_probe.causes.flags import Flags, option
from vllm_probe.causes.prediction import Figures, Prediction
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.slo import MET_SHARE, Slo
from vllm_probe.wording import counted, rate

# From this share of a server's limit, a little more cost makes a far longer queue.
_NEAR_LIMIT = 0.85
# It is mentioned if this share of the steps is beyond this many times the largest seen.
_UNSEEN_SHARE, _UNSEEN_RATIO = 0.05, 1.5
# The page's plot has these shares of that limit.
_LOADS = (0.2, 0.4, 0.55, 0.7, 0.8, 0.9, 0.95)
# What a higher and a lower value of each flag cost.
_PRICES = {
    "seqs": ("larger batches, so more time between tokens", "a longer queue at busy moments"),
    "tokens": ("longer waits between tokens", "a long prompt's first token comes later"),
    "cache": ("more memory", "more preemptions"),
    "cache_dtype": ("a little accuracy",) * 2,
}


class Capacity(Struct):
    """Requests a second, for one replica."""

    arrivals_per_s: float
    sustainable_per_s: float
    low_per_s: float
    high_per_s: float
    # The share by which the arrivals can grow; negative if they are too many already.
    headroom: float
    # None if the targets are missed at any load.
    replicas: int | None


class LoadCurve(Struct):
    """At each rate, the times within which MET_SHARE of the requests stay, by a target's name."""

    today_per_s: float
    per_s: list[float]
    times_ms: dict[str, list[float]]
    targets: dict[str, float]


@dataclass
class Plan:
    slo: Slo | None
    scenario: Scenario | None
    notes: list[str]
    # Why there are no figures, if there are none.
    declined: str | None = None
    requests: int = 0
    recorded: Figures | None = None
    replayed: Figures | None = None
    capacity: Capacity | None = None
    overloaded: Finding | None = None
    # The best flags, or those that were asked about, and the command line that has them.
    changes: list[Change] = field(default_factory=list)
    command: str | None = None
    predicted: Prediction | None = None
    predicted_capacity: Capacity | None = None
    # What would still hold requests up then.
    findings: list[Finding] = field(default_factory=list)

    @property
    def meets_targets(self) -> bool:
        return bool(self.recorded and (self.recorded.met_share or 0) >= MET_SHARE)

    def as_json(self) -> Row:
        found: Row = to_builtins(replace(self, slo=None, scenario=None))
        predicted, asked = found["predicted"] or {}, self.scenario or Scenario()
        del found["scenario"]
        return found | {
            "slo": self.slo and self.slo.given,
            "rate": asked.rate,
            "replicas": asked.replicas,
            "low": predicted.pop("low", None),
            "high": predicted.pop("high", None),
        }


def make_plan(
    paths: Sequence[str],
    selection: Selection,
    slo: Slo | None,
    scenario: Scenario | None,
    on_replay: Callable[[], object] = bool,
) -> Plan:
    """Without a scenario, it is the capacity and the best flags."""
    part = History(paths).select(selection)
    plan = Plan(slo_of(part.inputs, slo), scenario, [])
    try:
        recorded, rows = load_recorded(part.inputs, part.period, FOR_PLANS)
        planner = Planner(recorded, plan.slo, on_replay)
        plan.requests = len(planner.recorded.traffic.calls)
        plan.recorded, plan.replayed = planner.figures, planner.replayed
        plan.notes += _describe_recording(planner, rows)
        planner.check()
        if scenario is None:
            plan.capacity, plan.overloaded = (
                capacity_of(planner, Scenario()),
                overload_finding(planner, rows),
            )
            best = {} if plan.meets_targets or plan.overloaded else Search(planner).best_flags()
            scenario = Scenario(best) if best else None
        if scenario is not None:
            _predict(plan, planner, scenario)
    except TooFewRequestsError as error:
        advice = "Record for longer, or give a longer period."
        raise InputError(
            " ".join([f"Cannot plan, because {error}.", advice, *part.notes])
        ) from None
    except CannotReplayError as error:
        plan.declined = f"No prediction, because {error}."
    plan.notes += part.notes
    return plan


def capacity_of(planner: Planner, scenario: Scenario) -> Capacity:
    limits, traffic = planner.limits_with(scenario.changes), planner.recorded.traffic
    arrivals, expected = traffic.per_s * scenario.rate, sustainable_per_s(planner, limits)
    ends = [expected, *(sustainable_per_s(planner, limits, lean) for lean in planner.leans(limits))]
    # Other requests of the same kind would differ from these by chance.
    chance = 1 + (2 if planner.slo else 1) * len(traffic.calls) ** -0.5
    return Capacity(
        round(arrivals, 4),
        round(expected, 4),
        round(min(ends) / chance, 4),
        round(max(ends) * chance, 4),
        round(scenario.replicas * expected / arrivals - 1, 4),
        replicas_for(arrivals, expected),
    )


def load_curve(inputs: Inputs, period: Period, slo: Slo | None) -> LoadCurve | None:
    """None where `plan` would give no figure."""
    bounds = FOR_ADVICE._replace(least_requests=FOR_PLANS.least_requests)
    try:
        planner = Planner(load_recorded(inputs, period, bounds)[0], slo)
        planner.check()
        traffic, most = planner.recorded.traffic, most_per_s(planner, planner.limits)
        rates, steady = [share * most for share in _LOADS], traffic.steady(STEADY_REQUESTS)
        served = [planner.replay(steady.at_rate(each), planner.limits).requests for each in rates]
    except CannotReplayError:
        return None
    targets = slo.given if slo else {}
    fields = {"ttft": "first_token_us", "tpot": "per_token_us"}
    fields |= {"e2el": "total_us"} if "e2el" in targets else {}
    times_ms = {
        name: [quantile(sorted(getattr(r, key) / 1000 for r in own), MET_SHARE) for own in served]
        for name, key in fields.items()
    }
    return LoadCurve(traffic.per_s, rates, times_ms, targets)


def _predict(plan: Plan, planner: Planner, scenario: Scenario) -> None:
    server, rows = planner.recorded.server, planner.steps(scenario)
    plan.predicted = predicted = planner.predict(scenario)
    plan.changes = [_change(server.flags, *each, predicted) for each in scenario.changes.items()]
    plan.command = serve_command(server.launch.argv, scenario.changes) if plan.changes else None
    plan.predicted_capacity = capacity_of(planner, scenario)
    found = findings_of(planner.reader(scenario, rows))
    plan.findings = [replace(each, advice=None, changes=()) for each in found]
    plan.notes[:0] = _warnings(planner, scenario, rows)


def _change(flags: Flags, name: str, value: object, predicted: Prediction) -> Change:
    assert isinstance(value, int | float | str)
    now = getattr(flags, name)
    kind = "cache" if name in CACHE_FLAGS else "seqs" if name.endswith("seqs") else "tokens"
    # A limit that was not set gets lower, and a size that was not set gets larger.
    is_lower = value and value < now if now and name != "cache_dtype" else kind != "cache"
    return Change(
        option(name), now, value, _PRICES.get(name, _PRICES[kind])[bool(is_lower)], predicted
    )


def serve_command(argv: list[str], changes: Changes) -> str:
    """The recorded command line, with these flags in the place of its own."""
    given = argv[argv.index("serve") + 1 :] if "serve" in argv else ["MODEL"]
    flags, kept, is_value = set(map(option, changes)), [], False
    for word in given:
        flag, has_value, _ = word.partition("=")
        is_changed = re.sub("^--no-", "--", flag.replace("_", "-")) in flags
        if not (is_changed or (is_value and not word.startswith("-"))):
            kept.append(word)
        is_value = is_changed and not has_value
    for name, value in changes.items():
        kept += [option(name)] if value is True else [option(name), str(value)]
    return shlex.join(["vllm", "serve", *kept])


def _describe_recording(planner: Planner, rows: list[RequestRow]) -> list[str]:
    recorded, count = planner.recorded, len(planner.recorded.traffic.calls)
    which = counted(count, "request")
    if count < 0.95 * len(rows):
        which = f"the busiest {count:,} of {counted(len(rows), 'request')}"
    notes = [*recorded.notes, f"Replayed {which}, {recorded.period.describe()}."]
    if clients := recorded.traffic.clients:
        notes.insert(
            0,
            f"This traffic is from {counted(clients, 'client')} that each wait for an answer, so a "
            "faster server gets more of it. Capacity is for requests that come at random times.",
        )
    if recorded.server.flags.is_multimodal_model:
        notes.insert(0, "Images and audio count only as their tokens.")
    return notes


def _warnings(planner: Planner, scenario: Scenario, rows: list[SchedulerStep]) -> list[str]:
    traffic, costs, notes = planner.recorded.traffic, planner.recorded.costs, []
    arrivals = traffic.per_s * scenario.rate / scenario.replicas
    most = most_per_s(planner, planner.limits_with(scenario.changes))
    if not traffic.clients and arrivals >= _NEAR_LIMIT * most:
        load = (
            f"A replica would get {rate(arrivals)} requests a second, and can finish {rate(most)}"
        )
        notes.append(
            f"{load}. Its queue grows for as long as that lasts, so first tokens would soon be "
            "later than shown."
            if arrivals >= most
            else f"{load}. So near its limit, slightly slower steps make a far longer queue."
        )
    for curve, own, what in (
        (costs.decode, [r for r in rows if not r.prefill_tokens], "decoding requests"),
        (costs.prefill, [r for r in rows if r.prefill_tokens], "tokens"),
    ):
        sizes = [row.prefill_tokens + row.decode_tokens for row in own]
        is_unseen = [size > _UNSEEN_RATIO * curve.sizes[-1] for size in sizes]
        if own and fmean(is_unseen) >= _UNSEEN_SHARE:
            notes.append(
                f"Steps would have up to {max(sizes):,} {what}, and none with over about "
                f"{curve.sizes[-1]:,.0f} was seen, so the range is wider."
            )
    if scenario.rate != 1:
        how = f"the same requests in {'less' if scenario.rate > 1 else 'more'} time"
        how = (
            counted(traffic.at_rate(scenario.rate).clients or 0, "client")
            if traffic.clients
            else how
        )
        notes.append(f"--rate {scenario.rate:g} is replayed as {how}.")
    if scenario.replicas > 1:
        notes.append("The replicas take turns at requests, and each has a cache of its own.")
    if "cache_dtype" in scenario.changes:
        notes.append("Only the KV cache's size is taken to change with its dtype, not its speed.")
    return notes
