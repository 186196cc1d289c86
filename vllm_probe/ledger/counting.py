"""Adds settled steps, and what an API server saw, to `Totals`."""

from collections.abc import Iterable

from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.options import GRAMMAR, names_of
from vllm_probe.formats.stall import SUSPENDED_SERVER, Stall
from vllm_probe.formats.totals import Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.evidence import count_evidence
from vllm_probe.ledger.finished import Finished
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.ledger.step import Step

# A step's wait for a CPU is worth showing as evidence from this length.
_NOTED_WAIT_US = 2000
_QUEUES = frozenset(parts.BLOCKED.values())


def count_steps(totals: Totals, steps: Iterable[Step]) -> Totals:
    """Every request in the engine spends each step's time, running or waiting."""
    decode_us, cpu_waits_us = 0.0, dict.fromkeys(parts.CPU_WAITS, 0.0)
    for step in steps:
        row = step.row
        totals.busy_us += row.interval_us
        totals.cpu_wait_us += step.cpu_wait_us
        if row.prompt_tokens or row.drafts:
            count_evidence(totals, step)
        for request in step.finished or ():
            _count_finished(totals, request)
        is_notable = step.held_tokens or step.stalls or step.cpu_wait_us > _NOTED_WAIT_US
        has_features = step.added or row.unencoded or row.running_requests is not None
        if is_notable or has_features or row.waiting or step.arrivals or not row.requests:
            _count_step(totals, step)
        else:
            decode_us += row.running * step.decode_us
            cpu_waits_us[step.cpu_part] += row.running * step.cpu_wait_us
    for part, us in {parts.DECODE: decode_us, **cpu_waits_us}.items():
        if us:
            totals[part].us += us
    return totals


def _count_finished(totals: Totals, request: Finished) -> None:
    row = request.row
    totals.use(f"route/{row.route or ''}", request.usage)
    for by, name in (("adapter", row.adapter), ("header", row.group)):
        if name:
            totals.use(f"{by}/{name}", request.usage)
    totals.met += bool(request.met)
    if cause := request.missed_by:
        totals.missed[cause] = totals.missed.get(cause, 0) + 1


def _count_step(totals: Totals, step: Step) -> None:
    row = step.row
    present, waiting = row.request_counts
    running = present - min(row.unencoded, present)
    decoding = min(row.beside_bulk or row.streams, running)
    held = decoding * step.interferes
    totals[parts.DECODE if row.requests else parts.NO_STEP].us += running * step.decode_us
    totals[parts.PREFILL].us += (running - held) * step.prefill_us
    if held:
        count_wait(totals, parts.OTHERS_PREFILL, step, step.prefill_us, held)
    working_us, queued = row.interval_us - step.stalled_us, waiting
    if running < present:
        count_wait(totals, parts.ENCODER_BUDGET, step, working_us, present - running)
    for reason, count in (row.blocked or {}).items():
        if reason in parts.BLOCKED and (count := min(count, queued)):
            count_wait(totals, parts.BLOCKED[reason], step, working_us, count)
            queued -= count
    # A queue is its own cause, even if the steps meanwhile waited for a CPU. Only their stalls and
    # what features added to them are not.
    if queued:
        count_wait(totals, parts.queued_for(row.limit), step, working_us - step.added_us, queued)
    for part, us in (step.added or {}).items():
        # Encoding is ordinary work for the requests that it is done for.
        own = (running - decoding) * (part == parts.ENCODING)
        totals[parts.PREFILL].us += own * us
        if others := running - own + queued:
            count_wait(totals, part, step, us, others)
    if step.cpu_wait_us:
        count_wait(totals, step.cpu_part, step, step.cpu_wait_us, running)
    for part, us in (step.stalls or {}).items():
        count_wait(totals, part, step, us, present + waiting)
    totals.preemptions += row.preemptions
    for gap_us in row.resumed_gaps_us:
        totals[parts.KV_CACHE].note(Wait(step.unix_us + row.interval_us - gap_us, gap_us))
    for arrival in step.arrivals or ():
        count_arrival(totals, *arrival)


def count_arrival(totals: Totals, part: str, wait: Wait, behind: Step | None) -> None:
    totals[part].add(wait.us, **(_state(part, behind) if behind else {}))
    if not (behind or parts.cause_of(part) == "ordinary"):
        # One long prompt, or one slow download of an image, says nothing about the server.
        totals[part].note(wait, may_freeze=False)


def count_wait(totals: Totals, part: str, step: Step, us: float, requests: int) -> None:
    """Some requests each spent `us` of a step on a part."""
    cost, cause = totals[part], parts.cause_of(part)
    cost.add(requests * us, **_state(part, step))
    if cause not in ("ordinary", "queueing", "preemption") and part not in _QUEUES:
        # Work that takes long freezes nothing if no request decodes beside it.
        is_work = part == parts.OTHERS_PREFILL or part in (step.added or ())
        may_freeze = step.row.streams > 0 if is_work else part not in parts.CPU_WAITS
        cost.note(Wait(step.unix_us, us, requests, step.held_tokens, step.decode_us), may_freeze)


def _state(part: str, step: Step) -> dict[str, float]:
    """What the advice against a part depends on."""
    row = step.row
    if part == parts.OTHERS_PREFILL:
        return {
            "tokens": step.held_tokens,
            "floor_tokens": step.floor_tokens,
            "running": row.running,
        }
    if part == parts.KV_CACHE or parts.cause_of(part) == "queueing":
        return {"running": row.running, "waiting": row.waiting, "kv_usage": row.kv_usage}
    if part == parts.PEER:
        return {"tokens": step.peer_tokens, "running": row.running}
    if part == parts.SAMPLING:
        return dict.fromkeys(names_of(row.options & ~GRAMMAR), 1)
    if parts.cause_of(part) == "lora":
        return {"adapters": row.adapters}
    if part == parts.BLOCKED["kv_held"]:
        return {"held": row.held, "kv_usage": row.kv_usage}
    return {}


def count_deliveries(totals: Totals, rows: Iterable[Delivery]) -> Totals:
    """While tokens wait long in an API server, each rise of that wait is a stream's loss."""
    for row in rows:
        if row.late_us >= API_DELAY_FROM_US and row.added_us > 0:
            cost = totals[output_part(row.detokenize_us, row.added_us)]
            cost.add(row.outputs * row.added_us)
            # The wait may have built up over many steps, and no stream then froze.
            wait = Wait(row.time_unix_us, row.late_us, row.outputs)
            cost.note(wait, may_freeze=2 * row.added_us > row.late_us)
    return totals


def output_part(detokenize_us: float, added_us: float) -> str:
    """The part for a rise in the tokens' wait in the API server."""
    return parts.DETOKENIZING if 2 * detokenize_us > added_us > 0 else parts.API_OUTPUT


def count_stalls(totals: Totals, stalls: Iterable[Stall]) -> Totals:
    for stall in stalls:
        if stall.kind == "event_loop":
            totals.held_loop.add(us := 1e6 * stall.seconds)
            where = SUSPENDED_SERVER if stall.coroutine == SUSPENDED_SERVER else stall.where
            totals.held_loop.note(Wait(stall.time_unix_us, us, where=where))
    return totals
