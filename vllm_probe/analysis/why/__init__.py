"""Where the time of one request went, or of those in flight at a moment."""

from collections import defaultdict

from vllm_probe.analysis import advice
from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.errors import InputError, NotHeldError
from vllm_probe.analysis.read.failures import find_failures
from vllm_probe.analysis.read.losses import describe_losses, find_losses
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import Recording, load
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.read.step_times import make_step_times
from vllm_probe.analysis.why.causes import describe_step, explain_part, explain_wait_in_api_server
from vllm_probe.analysis.why.parts import Steps, divide, waits_in_api_server
from vllm_probe.analysis.why.search import Found, was_pruned
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.stall import Stall
from vllm_probe.stalls.pause import SUSPENDED_SERVER
from vllm_probe.wording import duration, iso_time, time_of_day

_MAX_REQUESTS = 500
_SHOWN = 3
_DELAYS = ("queued", "other_prefills", "preempted", "stalls")
# Most of a long answer's time is decoding, however slow it felt. So a delay of this share and
# length is its main cause, even if it is not the largest part.
_MAIN_SHARE, _MAIN_MS = 0.2, 100
_STEP = """step, interval_ms, requests, streams, prefill_tokens, decode_tokens, held_tokens,
    running, waiting, kv_usage, "limit", decode_ms, prefill_ms, host_ms, stall_ms, cause,
    host_ms + stall_ms AS lost_ms, end_unix_us - s.end_us + s.start_us AS unix_us"""
_STEPS = f"""
SELECT s.run, dp_rank, {_STEP}, s.start_us - offset_us AS start_us, s.end_us - offset_us AS end_us
FROM all_step_times s JOIN saved_scheduler_offsets o ON s.run = o.run AND clock = dp_rank::VARCHAR
WHERE from_scheduler AND s.end_us - offset_us >= $first AND s.start_us - offset_us <= $last
ORDER BY s.end_us
"""
_STEPS_AT = f"""
SELECT {_STEP} FROM all_step_times s WHERE end_unix_us >= $first AND unix_us <= $last
ORDER BY interval_ms DESC, end_us LIMIT {_SHOWN}
"""
_LATE_STEPS = (
    "FROM late_steps WHERE late_ms > 0 AND end_us BETWEEN $first AND $last ORDER BY end_us"
)
_PAUSES = {"event_loop": "the API server's event loop was held", "gc": "garbage collection ran"}


def explain_requests(database: Database, found: Found, notes: list[str]) -> Row:
    """What `why --json` prints. The longest request comes first."""
    rows = sorted(found.rows, key=lambda row: (-row.end_us, row.monotonic_us))
    if len(rows) > _MAX_REQUESTS:
        notes.append(f"These are the {_MAX_REQUESTS} longest of {len(rows):,} requests.")
        del rows[_MAX_REQUESTS:]
    wall = [Period(row.time_unix_us, row.time_unix_us + row.end_us) for row in rows]
    wall += [found.moment] if found.moment else []
    steady = _hull([Period(row.monotonic_us, row.monotonic_us + row.end_us) for row in rows])
    period = _hull(wall)
    # The monotonic clock finds a request's files even if the wall clock was set meanwhile.
    inputs = found.spans.keeping(
        lambda span: span.overlaps(period) or span.overlaps_monotonic(steady)
    )
    recording = load(database, inputs, may_be_empty=True)
    make_step_times(recording)
    _check_held(found, rows, notes)

    by_engine = defaultdict(list)
    for step in recording.database.stream(_STEPS, first=steady.first_us, last=steady.last_us):
        by_engine[step["run"], step["dp_rank"]].append(step)
    steps = defaultdict(lambda: Steps([]), {key: Steps(own) for key, own in by_engine.items()})
    late = defaultdict(list)
    for step in recording.database.stream(_LATE_STEPS, first=steady.first_us, last=steady.last_us):
        late[step["run"], step["dp_rank"]].append(step)
    requests = [
        _request(row, steps[row.run, row.dp_rank], late[row.run, row.dp_rank], recording)
        for row in rows
    ]
    requests.sort(key=lambda request: -request["total_ms"])
    lost = describe_losses(find_losses(inputs.folders, period))
    failures = [failure.text for failure in find_failures(Inputs(inputs.folders))]
    moment = found.moment and _moment(recording, found.moment)
    return {
        "requests": requests,
        "moment": moment,
        "notes": failures + lost + notes + recording.notes,
    }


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


def _request(row: RequestRow, steps: Steps, late_steps: list[Row], recording: Recording) -> Row:
    """The engine's times, with the waits of its first and last tokens in the API server added."""
    first_ms, last_ms, longest = waits_in_api_server(row, late_steps)
    total_ms, parts = round(row.end_us / 1000 + last_ms, 3), divide(row, steps)
    parts["other"] = round(parts["other"] + last_ms, 3)
    largest, delay = (max(names, key=lambda name: parts[name]) for names in (parts, _DELAYS))
    delay = "other" if last_ms > parts[delay] else delay
    main = delay if parts[delay] >= max(_MAIN_MS, _MAIN_SHARE * total_ms) else largest
    explained = dict.fromkeys([main, largest, *[delay] * (parts[delay] >= 1000 * advice.FREEZE_S)])
    causes = {name: explain_part(name, row, steps, recording.flags) for name in explained}
    life = Period(row.time_unix_us, row.time_unix_us + round(1000 * total_ms))
    shown_from_ms = _MAIN_MS if "other" in causes else 1000 * advice.FREEZE_S
    if longest and longest["late_ms"] >= shown_from_ms:
        causes["other"] = explain_wait_in_api_server(longest, _during(recording.stalls, life))
    return {
        "run": row.run,
        "dp_rank": row.dp_rank,
        "arrived": iso_time(row.time_unix_us),
        "total_ms": total_ms,
        "first_token_ms": row.first_token_us and round(row.first_token_us / 1000 + first_ms, 3),
        "prompt_tokens": row.prompt_tokens,
        "output_tokens": row.output_tokens,
        "finish": row.finish,
        "preemptions": row.preemptions,
        "parts_ms": parts,
        "main_cause": main,
        "causes": list(causes.values()),
        "pauses": _pauses(recording.stalls, life),
    }


def _moment(recording: Recording, moment: Period) -> Row:
    steps = recording.database.rows(_STEPS_AT, first=moment.first_us, last=moment.last_us)
    return {
        "time": iso_time(moment.first_us),
        "from_rollups": False,
        "steps": list(map(describe_step, steps)),
        "pauses": _pauses(recording.stalls, moment),
    }


def _during(stalls: list[Stall], period: Period) -> list[Stall]:
    """A period's event-loop holds and collections, longest first. The steps show slow forwards."""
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
