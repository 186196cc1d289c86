"""Where the time of one request went, or of those in flight at a moment."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from operator import attrgetter
from statistics import median

from msgspec import Struct, structs

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.errors import InputError, NotHeldError
from vllm_probe.analysis.read.failures import find_failures
from vllm_probe.analysis.read.losses import describe_losses, find_losses
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.raw_reader import cause_name, saved_engines, settled_steps
from vllm_probe.analysis.read.reader import flags_of
from vllm_probe.analysis.read.recording import Recording, load
from vllm_probe.analysis.read.selection import ALL_TIME, Period
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.analysis.simulate.advice import SCHEDULING, tested
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.analysis.why.parts import Spent, divide
from vllm_probe.analysis.why.search import Found, was_pruned
from vllm_probe.causes import CAUSES, FEATURES, describe
from vllm_probe.causes.finding import Change, Finding
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.stall import SUSPENDED_SERVER, Stall
from vllm_probe.formats.totals import FREEZE_US, Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.counting import count_stalls, output_part
from vllm_probe.ledger.finished import as_one, by_request
from vllm_probe.ledger.request_parts import DELAYS, MAIN_SHARE, SUMS, main_cause
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.ledger.step import Step
from vllm_probe.wording import (
    counted,
    describe_batch,
    describe_step_cause,
    duration,
    iso_time,
    time_of_day,
)

_MAX_REQUESTS = 500
_SHOWN = 3
_PAUSES = {"event_loop": "the API server's event loop was held", "gc": "garbage collection ran"}


class Behind(Struct):
    """What lies behind one of SUMS. `kind` is its costliest cause, if it has any."""

    part: str
    evidence: Sequence[str]
    advice: str | None = None
    kind: str | None = None
    changes: Sequence[Change] = ()


class Request(Struct):
    run: str
    dp_rank: int
    arrived: str
    total_ms: float
    first_token_ms: float | None
    prompt_tokens: int
    output_tokens: int
    finish: str
    preemptions: int
    parts_ms: dict[str, float]
    # The same time by the causes of findings, without what was ordinary.
    causes_ms: dict[str, float]
    main_cause: str
    causes: list[Behind]
    pauses: list[str]

    @property
    def mostly(self) -> tuple[str, float]:
        """What held it up most, and for how long."""
        kind = self.causes[0].kind
        if kind and CAUSES[kind].needs_hook:
            return CAUSES[kind].name, self.causes_ms[kind]
        return SUMS[self.main_cause], self.parts_ms[self.main_cause]


class Moment(Struct):
    time: str | None
    from_rollups: bool
    steps: list[str]
    pauses: list[str]


class Answer(Struct):
    """What `why --json` prints. The longest request comes first."""

    requests: list[Request]
    moment: Moment | None
    notes: list[str]


class _LateStep(Struct):
    """A step whose tokens waited in the API server. `end_us` is on its engine's monotonic clock."""

    run: str
    dp_rank: int
    end_us: int
    time_unix_us: int
    late_ms: float
    added_ms: float
    detokenize_us: int


def explain_requests(database: Database, found: Found, notes: list[str]) -> Answer:
    rows = list(map(as_one, by_request(found.rows)))
    rows.sort(key=lambda row: (-row.end_us, row.monotonic_us))
    if len(rows) > _MAX_REQUESTS:
        notes.append(f"These are the {_MAX_REQUESTS} longest of {len(rows):,} requests.")
        del rows[_MAX_REQUESTS:]
    inputs = files_for(found.spans, rows, found.moment)
    recording = load(database, inputs, may_be_empty=True)
    _check_held(found, rows, notes)
    requests, steps = explain_rows(recording, rows)
    requests.sort(key=lambda request: -request.total_ms)
    for request in requests[:1]:
        _test_advice(request.causes, found.spans.inputs, rows[0].time_unix_us)
    lost = describe_losses(find_losses(inputs.folders, _wall_period(rows, found.moment)))
    failures = [failure.text for failure in find_failures(Inputs(inputs.folders))]
    moment = None
    if at := found.moment:
        during = [s for s in steps if at.overlaps(s.unix_us, s.unix_us + s.row.interval_us)]
        moment = Moment(
            iso_time(at.first_us), False, _longest(during), _pauses(recording.stalls, at)
        )
    return Answer(requests, moment, failures + lost + notes + recording.notes)


def files_for(spans: Spans, rows: list[RequestRow], moment: Period | None = None) -> Inputs:
    """The monotonic clock finds a request's files even if the wall clock was set meanwhile."""
    wall = _wall_period(rows, moment)
    steady = _hull([Period(row.monotonic_us, row.monotonic_us + row.end_us) for row in rows])
    return spans.keeping(lambda span: span.overlaps(wall) or span.overlaps_monotonic(steady))


def explain_rows(recording: Recording, rows: list[RequestRow]) -> tuple[list[Request], list[Step]]:
    """A request for each row, with advice that has not been tested; and every step read."""
    steps: dict[tuple[str, int], list[Step]] = defaultdict(list)
    offsets_us: dict[tuple[str, int], int] = {}
    for engine in saved_engines(recording):
        offsets_us[engine.run, engine.dp_rank] = engine.offset_us or 0
        for settled in settled_steps(recording, engine):
            steps[engine.run, engine.dp_rank] += settled
    late = recording.database.read(_LateStep, "FROM late_steps WHERE late_ms > 0 ORDER BY end_us")
    flags, requests = flags_of(recording.inputs), []
    for row in rows:
        key = row.run, row.dp_rank
        steady_us = row.monotonic_us + offsets_us.get(key, 0)
        spent = divide(structs.replace(row, monotonic_us=steady_us), steps[key])
        own_late = [each for each in late if (each.run, each.dp_rank) == key]
        requests.append(_request(row, spent, own_late, recording.stalls, flags))
    return requests, [step for own in steps.values() for step in own]


def _wall_period(rows: list[RequestRow], moment: Period | None) -> Period:
    lives = [Period(row.time_unix_us, row.time_unix_us + row.end_us) for row in rows]
    return _hull([*lives, moment] if moment else lives)


def _test_advice(causes: list[Behind], inputs: Inputs, around_us: int) -> None:
    """A flag changes every request, so it is tested on all the traffic around this one."""
    own = [each for each in causes if each.kind in SCHEDULING]
    found = [Finding(str(c.kind), "", advice=c.advice, changes=c.changes) for c in own]
    found = tested(found, inputs, ALL_TIME, slo_of(inputs, None), around_us)
    # An overload takes the place of them all.
    for cause, finding in zip(own, cycle(found), strict=False):
        cause.advice, cause.changes = f"{finding.text} {finding.advice}".strip(), finding.changes


def _hull(periods: list[Period]) -> Period:
    firsts, lasts = zip(*periods or [Period(0, 0)], strict=True)
    return Period(min(firsts), max(lasts))


def _check_held(found: Found, rows: list[RequestRow], notes: list[str]) -> None:
    held = found.spans.held(layout.SCHEDULER)
    if not found.spans.held(layout.REQUESTS):
        notes.append("This launch has no requests saved, so only its steps are shown.")
    elif found.moment and not rows:
        notes.append("A request is saved when it ends, so one that is still running is missing.")
    elif held is None:
        raise InputError("This launch's scheduler files are missing or damaged; `why` needs them.")
    elif any(row.time_unix_us < held.first_us for row in rows) and was_pruned(found.spans):
        left = f"What is held runs {held.describe()} (UTC)."
        if all(row.time_unix_us + row.end_us < held.first_us for row in rows):
            raise NotHeldError(f"The request is known, but its steps have been pruned. {left}")
        notes.append(f"Some steps have been pruned, and their time counts as other waits. {left}")


def _request(
    row: RequestRow, spent: Spent, late: list[_LateStep], stalls: list[Stall], flags: Flags
) -> Request:
    """The engine's times, with the waits of its first and last tokens in the API server added."""
    first_us, last_us = (
        row.monotonic_us + us for us in (row.first_token_us or row.end_us, row.end_us)
    )
    end = attrgetter("end_us")
    own = late[bisect_left(late, first_us, key=end) : bisect_right(late, last_us, key=end)]
    first_ms, last_ms = (
        {s.end_us: s.late_ms for s in own}.get(us, 0) for us in (first_us, last_us)
    )
    total_ms, other = round(row.end_us / 1000 + last_ms, 3), spent.totals["other"]
    life = Period(row.time_unix_us, row.time_unix_us + round(1000 * total_ms))
    longest = max(own, key=attrgetter("late_ms"), default=None)
    was_late = longest and 1000 * longest.late_ms >= API_DELAY_FROM_US
    slowest = max(own, key=attrgetter("added_ms"), default=None)
    output = (
        output_part(slowest.detokenize_us, 1000 * slowest.added_ms) if slowest else parts.API_OUTPUT
    )
    other[output if was_late else parts.HANDOVER].add(1000 * last_ms)
    if longest and was_late:
        other[output].note(Wait(longest.time_unix_us, 1000 * longest.late_ms))
    count_stalls(other, _during(stalls, life))
    parts_ms = {name: round(spent.totals[name].request_us / 1000, 3) for name in SUMS}
    whole = Totals()
    for totals in spent.totals.values():
        whole.merge(totals)
    largest, delay = (max(names, key=parts_ms.__getitem__) for names in (SUMS, DELAYS))
    main, feature = main_cause(spent.parts_us, FEATURES)
    frozen = [delay] * (1000 * parts_ms[delay] >= FREEZE_US)
    frozen += ["other"] * bool(other[output].freezes)
    causes = [_behind(name, spent, flags) for name in dict.fromkeys([main, largest, *frozen])]
    if feature and feature in FEATURES:
        whole.counts = spent.evidence.counts
        found = describe(CAUSES[feature], whole, flags)
        others = (each for each in causes[1:] if each.kind != feature)
        causes = [
            Behind(main, [found.text, *found.evidence], found.advice, feature, found.changes),
            *others,
        ]
    return Request(
        row.run,
        row.dp_rank,
        str(iso_time(row.time_unix_us)),
        total_ms,
        row.first_token_us and round(row.first_token_us / 1000 + first_ms, 3),
        row.prompt_tokens,
        row.output_tokens,
        row.finish,
        row.preemptions,
        parts_ms,
        {kind: round(us / 1000, 3) for kind in CAUSES if (us := whole.of(kind).us)},
        main,
        causes,
        _pauses(stalls, life),
    )


def _behind(name: str, spent: Spent, flags: Flags) -> Behind:
    totals, steps = spent.totals[name], spent.steps[name]
    if name == "decode" and steps:
        usual = duration(median(step.decode_us for step in steps) / 1000)
        return Behind(name, [f"{counted(len(steps), 'step')}, of about {usual} each."])
    costs = {kind: totals.of(kind) for kind in CAUSES}
    kind = max(costs, key=lambda kind: (costs[kind].us, costs[kind].freezes))
    # A small delay within a sum that is mostly ordinary is nothing to act on.
    if not (costs[kind].freezes or costs[kind].us > MAIN_SHARE * totals.request_us):
        return Behind(name, _longest(steps))
    finding = describe(CAUSES[kind], totals, flags)
    from_steps = name in ("other_prefills", "stalls") and not CAUSES[kind].needs_hook
    evidence = _longest(steps) if from_steps else [finding.text, *finding.evidence]
    return Behind(name, evidence, finding.advice, kind, finding.changes)


def _longest(steps: list[Step]) -> list[str]:
    """A step far shorter than the longest explains nothing."""
    distinct = {id(step): step for step in steps}.values()
    longest = sorted(distinct, key=lambda step: -step.row.interval_us)[:_SHOWN]
    shown = [step for step in longest if 20 * step.row.interval_us >= longest[0].row.interval_us]
    return list(map(_describe_step, shown))


def _describe_step(step: Step) -> str:
    row, cause = step.row, cause_name(step)
    batch = describe_batch(row.decode_tokens, row.streams, row.requests, step.held_tokens)
    text = (
        f"{time_of_day(step.unix_us)}: a step of {duration(row.interval_us / 1000)}, with {batch}."
    )
    if cause in ("decode", "prefill"):
        return text
    lost_ms = step.lost[step.main_part] / 1000
    return f"{text} {duration(lost_ms)} of it was {describe_step_cause(cause)}."


def _during(stalls: list[Stall], period: Period) -> list[Stall]:
    """A period's event-loop stalls and collections, longest first. Steps show slow forwards."""
    during = [
        stall
        for stall in stalls
        if stall.kind in _PAUSES
        and period.overlaps(stall.time_unix_us, stall.time_unix_us + round(1e6 * stall.seconds))
    ]
    return sorted(during, key=lambda stall: -stall.seconds)


def _pauses(stalls: list[Stall], period: Period) -> list[str]:
    return [_describe_pause(stall) for stall in _during(stalls, period)[:_SHOWN]]


def _describe_pause(stall: Stall) -> str:
    when, length = time_of_day(stall.time_unix_us), duration(1000 * stall.seconds)
    if stall.coroutine == SUSPENDED_SERVER:
        return f"{when}: the API server was suspended for {length}."
    return f"{when}: {_PAUSES[stall.kind]} for {length} ({stall.where})."
