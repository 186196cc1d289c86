import random

import pytest
from msgspec.structs import replace

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.test_one_answer import workload
from tests.unit.ledger.test_ledger import SECOND, rows_of
from vllm_probe.analysis.why.parts import divide
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import Slo
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.request_parts import by_cause, by_sum
from vllm_probe.ledger.requests import Requests
from vllm_probe.ledger.step import of_host_sample


def settle(step_rows, request_rows, samples=(), slo=None):
    ledger = Ledger(lambda _: None, requests=Requests(slo, divides_all=True))
    ledger.add_requests(request_rows)
    ledger.add_steps(step_rows)
    for sample in samples:
        ledger.add_interruptions(of_host_sample(sample, sample.monotonic_us))
    steps = ledger.settle()
    return steps, [each for step in steps for each in step.finished or ()]


def assert_parts_are_whys(knobs, within_us):
    engine = planted.Simulation("run", 0, random.Random(0), **knobs)
    engine.serve()
    steps, finished = settle(
        engine.rows, map(engine.request_row, engine.all_requests), engine.samples
    )
    assert len(finished) == len(engine.all_requests)
    for each in finished:
        assert sum(each.parts_us.values()) == pytest.approx(each.row.end_us)
        step_by_step = divide(each.row, steps).parts_us
        assert by_sum(each.parts_us) == pytest.approx(by_sum(step_by_step), abs=within_us)
        for cause, us in by_cause(step_by_step).items():
            assert by_cause(each.parts_us).get(cause, 0) == pytest.approx(us, abs=within_us)


@pytest.mark.parametrize("seed", range(16))
def test_running_sums_give_the_parts_that_why_finds_step_by_step(seed):
    knobs = {k: v for k, v in workload(seed).items() if k not in ("seed", "flags")}
    assert_parts_are_whys(knobs, 500)


def test_a_request_that_outlasts_the_kept_points_is_still_divided():
    knobs = {"requests": 12, "output_tokens": (3000, 4000), "max_num_seqs": 2, "long_every": 3}
    assert_parts_are_whys(knobs, 30_000)


def request(**changed):
    row = RequestRow("run", 0, "a", 0, 0, 0, SECOND, 9, 200, "length", 0, 0, 5000)
    return replace(row, **changed)


def test_samples_are_one_request_that_misses_if_any_does():
    steps = list(rows_of([5000] * 600))
    rows = [request(monotonic_us=steps[0].monotonic_us)]
    rows.append(replace(rows[0], is_sibling=True, end_us=2 * SECOND))
    for e2el, met in ((1500, False), (2500, True)):
        (done,) = settle(steps, rows, slo=Slo(e2el=e2el))[1]
        assert (done.met, done.sequences, done.usage.output_tokens) == (met, 2, 400)


@pytest.mark.parametrize(("ttft", "met"), [(500, False), (1500, None)])
def test_a_client_that_left_counts_only_if_a_target_had_passed(ttft, met):
    steps = list(rows_of([5000] * 600))
    left = {"first_token_us": None, "scheduled_us": None, "output_tokens": 0, "finish": "abort"}
    (done,) = settle(steps, [request(monotonic_us=steps[0].monotonic_us, **left)], slo=Slo(ttft))[1]
    assert (done.met, done.missed_by) == (met, "queueing" if met is False else None)


def test_a_request_from_before_the_steps_that_are_held_is_left_out():
    assert settle(rows_of([5000] * 50, 9 * SECOND), [request()])[1] == []
