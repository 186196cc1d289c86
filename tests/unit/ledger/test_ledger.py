"""The ledger alone, against what a simulated engine's clients waited."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.test_one_answer import workload
from vllm_probe.agent.segment import Segment
from vllm_probe.causes import diagnose
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger import parts
from vllm_probe.ledger.counting import count_deliveries, count_steps
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.step import Interruption, of_host_sample

SECOND = 1_000_000


def served(seed=0, **knobs):
    engine = planted.Simulation("run", 0, random.Random(seed), **knobs)
    engine.serve()
    return engine


def settle(engine, rows_at_once=10**9, forwards=True, **changed):
    times_us = {
        r["forward_index"]: r["regions"]["step.execute"]["total_ms"] / 0.00095
        for r in engine.records
    }
    ledger, steps = Ledger(times_us.get if forwards else {}.get), []
    ledger.add_requests(replace(engine.request_row(r), **changed) for r in engine.all_requests)
    for sample in engine.samples:
        ledger.add_interruptions(of_host_sample(sample, sample.monotonic_us))
    for first in range(0, len(engine.rows), rows_at_once):
        ledger.add_steps(rows := engine.rows[first : first + rows_at_once])
        steps += ledger.settle(rows[-1].monotonic_us + rows[-1].elapsed_us)
    return steps + ledger.settle()


def costs_s(steps):
    totals = count_steps(Totals(), steps)
    return {
        part: cost.us / 1e6
        for part, cost in totals.parts.items()
        if cost.us >= 1e5 and "ordinary" not in part
    }


def rows_of(times_us, start_us=0, **fields):
    """Decode steps, one after the other."""
    for number, us in enumerate(times_us):
        row = SchedulerStep(
            "run",
            0,
            100 + number,
            start_us,
            start_us,
            us,
            us,
            0,
            0,
            4,
            0,
            0.1,
            4,
            0,
            4,
            4,
            us,
            decode_context=400,
        )
        yield msgspec.structs.replace(row, **{k: v(number) for k, v in fields.items()})
        start_us += us


def arrived(at_us, sent_us, queued_us):
    return RequestRow("run", 0, "", 0, at_us, queued_us, 0, 9, 0, "", sent_us=sent_us)


def settled(rows, arrivals=(), interruptions=(), forward_us=5000):
    ledger = Ledger(lambda step: forward_us)
    ledger.add_steps(rows)
    ledger.add_requests(arrivals)
    ledger.add_interruptions(interruptions)
    return ledger.settle()


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_add_up_to_what_the_clients_waited(seed):
    engine = served(**workload(seed))
    steps = settle(engine)
    for step in steps:
        own_us = [step.decode_us, step.prefill_us, *step.lost.values()]
        assert min(own_us) >= -1e-6
        assert sum(own_us) == pytest.approx(step.row.interval_us)
    waited_us = 1000 * sum(request.total_ms for request in engine.all_requests)
    assert count_steps(Totals(), steps).request_us == pytest.approx(waited_us, rel=0.002)


@pytest.mark.parametrize("seed", range(6))
def test_the_size_of_the_batches_does_not_change_the_result(seed):
    engine = served(**workload(seed))
    assert costs_s(settle(engine, rows_at_once=7)) == pytest.approx(costs_s(settle(engine)))


@pytest.mark.parametrize("is_told", [True, False])
def test_the_tokenizers_time_is_the_api_servers(is_told):
    engine = served(**planted.HUGE_PROMPTS, **planted.LONG_PROMPTS)
    steps = settle(engine, **{} if is_told else {"sent_us": None})
    true_s = sum(request.sent_us - request.arrival_us for request in engine.all_requests) / 1e6
    assert costs_s(steps)[parts.API_INPUT] == pytest.approx(true_s, rel=0.001 if is_told else 0.05)


@pytest.mark.parametrize("is_told", [True, False])
def test_a_wait_behind_a_frozen_step_is_not_the_api_servers(is_told):
    steps = settle(served(**planted.STOPPED_WORKER), **{} if is_told else {"sent_us": None})
    assert parts.API_INPUT not in costs_s(steps)


def test_a_request_that_an_idle_engine_did_not_take_is_unexplained():
    rows = [*rows_of([5000] * 50), *rows_of([5000] * 50, 9 * SECOND, step=lambda n: 150 + n)]
    arrival = arrived(3 * SECOND, 900, 6 * SECOND)
    assert costs_s(settled(rows, [arrival])) == pytest.approx({parts.NO_STEP: 6}, rel=0.001)


def test_a_wait_for_a_cpu_does_not_take_the_time_of_a_queue():
    totals = count_steps(Totals(), settle(served(cpu_wait_share=0.6, **planted.FEW_SEQS)))
    assert diagnose(totals, Flags())[0].kind == "queueing"


def test_lost_rows_are_no_wait():
    rows = [*rows_of([5000] * 50), *rows_of([5000] * 50, 9 * SECOND, step=lambda n: 2000 + n)]
    assert costs_s(settled(rows, [arrived(3 * SECOND, 0, 0)])) == {}


def test_a_slow_step_is_unexplained_where_the_workers_times_are_not_known():
    engine = served(pause=("gap", 2.0, 3.0))
    known, unknown = costs_s(settle(engine)), costs_s(settle(engine, forwards=False))
    assert unknown[parts.SLOW_STEP] == pytest.approx(known[parts.NO_FORWARD])
    assert parts.NO_FORWARD not in unknown


def test_long_contexts_are_not_slow_steps():
    """A GPU's step follows the summed context. Here that makes it five times as long."""
    contexts = [
        2000 + 400_000 * (number // 200 % 2) + 50 * (number % 200) for number in range(2000)
    ]
    rows = rows_of(
        [4000 + context // 25 for context in contexts], decode_context=contexts.__getitem__
    )
    assert costs_s(settled(rows)) == {}


def test_a_compile_and_a_collection_are_named():
    times_us = [5000] * 300 + [2 * SECOND] + [5000] * 300 + [SECOND] + [5000] * 300
    stops = [
        Interruption(3_500_000, 1_500_000, 2 * SECOND, parts.COMPILE),
        Interruption(5_990_000, 5_010_000, 980_000, parts.GC_BETWEEN_FORWARDS),
    ]
    expected = {parts.COMPILE: 4 * 1.995, parts.GC_BETWEEN_FORWARDS: 4 * 0.995}
    assert costs_s(settled(rows_of(times_us), interruptions=stops)) == pytest.approx(expected)


@pytest.mark.parametrize(("limit", "kinds"), [("paused", []), ("kv_cache", ["preemption"])])
def test_a_pause_that_was_asked_for_is_no_fault_and_a_jam_is(limit, kinds):
    *rows, wait = rows_of([5000] * 300 + [60 * SECOND])
    idle = dict.fromkeys(("requests", "decode_tokens", "streams", "running"), 0)
    wait = msgspec.structs.replace(wait, **idle, waiting=5, limit=limit)
    totals = count_steps(Totals(), settled([*rows, wait]))
    assert [finding.kind for finding in diagnose(totals, Flags())] == kinds
    assert totals.request_us == 4 * 1.5 * SECOND + 5 * 60 * SECOND


def test_a_lag_that_builds_up_slowly_is_counted():
    rows = [Delivery("run", 0, 0, 0, 2000 * (n + 1), 2000 * n, 8) for n in range(2000)]
    cost = count_deliveries(Totals(), rows)[parts.API_OUTPUT]
    assert (cost.us, cost.freezes) == (pytest.approx(8 * 3.9 * SECOND, rel=0.001), 0)


def test_shared_memory_gives_the_latest_times_and_never_anothers():
    segment = Segment.private()
    for step in range(20_000):
        segment.forward_us.put(step, step)
        segment.post([Interruption(step, 0, 1, parts.THROTTLED)])
    assert [segment.forward_us.get(step) for step in (0, 19_999, 20_000)] == [None, 19_999, None]
    count, found = segment.interruptions_after(19_998)
    assert (count, found[-1], len(found)) == (
        20_000,
        Interruption(19_999, 0, 1, parts.THROTTLED),
        2,
    )
