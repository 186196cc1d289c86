import random
from statistics import fmean

import pytest

from vllm_probe.ledger.cost import CostModel, RunningCosts, Work, can_split


def true_ms(work):
    """A GPU whose decode batches are padded to a multiple of 8, which the model cannot express."""
    tokens = work.decode_tokens + work.prefill_tokens
    tokens += 0 if work.prefill_tokens else -tokens % 8
    fixed = 8 if work.prefill_tokens else 5
    return fixed + 0.03 * tokens + 4e-5 * work.decode_context + 2e-6 * work.prefill_attention


def steps(count, seed=0, contexts=(200, 8000), decoding=(1, 64), prefills=0.2):
    rng = random.Random(seed)
    for _ in range(count):
        requests, chunk = rng.randint(*decoding), rng.randint(16, 2048) * (rng.random() < prefills)
        attention = chunk * (rng.randint(0, 8000) + chunk / 2)
        work = Work(requests, requests * rng.randint(*contexts), chunk, attention)
        yield work, true_ms(work) * rng.lognormvariate(0, 0.02), 1


def mean_error(model, seed=99):
    return fmean(abs(model.expected(work) / true_ms(work) - 1) for work, *_ in steps(300, seed))


def test_it_predicts_steps_that_it_has_not_seen():
    assert mean_error(CostModel.fit(steps(500))) < 0.015


def test_stalls_and_steps_cut_short_do_not_move_the_fit():
    times = [100, 1, 1, 1, 1, 0.01, 1, 1, 1, 4, 1, 1, 1] * 50
    samples = [(work, ms * n, 1) for (work, ms, _), n in zip(steps(650), times, strict=True)]
    assert mean_error(CostModel.fit(samples)) < 0.02


def test_the_estimate_finds_the_share_of_context():
    samples = list(steps(500, prefills=0))
    prices = CostModel.fit(samples).decode
    assert can_split(prices, samples)
    assert (prices.fixed, 200_000 * prices.of_work[1]) == pytest.approx((5, 8), rel=0.05)


@pytest.mark.parametrize(
    "traffic", [{"contexts": (1000, 1000)}, {"decoding": (8, 8)}, {"contexts": (1000, 1010)}]
)
def test_there_is_no_estimate_where_the_terms_move_together(traffic):
    model, work = CostModel.fit(steps(500, **traffic)), Work(8, 8000)
    assert not can_split(model.decode, steps(500, **traffic, prefills=0))
    assert model.expected(work) == pytest.approx(true_ms(work), rel=0.03)


@pytest.mark.parametrize(("floor_ms", "attention_ms", "splits"), [(15, 0, False), (0, 5e-5, True)])
def test_a_floor_under_short_prompts_is_not_taken_for_attention(floor_ms, attention_ms, splits):
    rng, samples = random.Random(0), []
    for number in range(200):
        tokens = rng.randint(20, 200) if number % 5 else rng.randint(1500, 2000)
        ms = 3 + max(floor_ms, 0.125 * tokens) + attention_ms * tokens**2 / 2
        samples.append((Work(0, 0, tokens, tokens**2 / 2), ms * rng.lognormvariate(0, 0.02), 1))
    assert can_split(CostModel.fit(samples).prefill, samples) is splits


def test_one_slow_step_of_a_new_size_is_not_taken_for_its_cost():
    large = Work(16, 16_000)
    model = CostModel.fit([*steps(100, decoding=(1, 4), contexts=(900, 1100)), (large, 6000, 1)])
    assert not model.covers(large)
    assert true_ms(large) < model.at_most(large) < 5 * true_ms(large)


def test_decoding_alone_is_known_when_every_step_has_a_prefill():
    model = CostModel.fit(steps(500, prefills=1))
    assert model.expected(Work(8, 8000)) is None
    assert model.decoding_alone(Work(8, 8000, 2000, 2e6)) == pytest.approx(8.6, rel=0.1)


def test_too_few_steps_say_nothing():
    assert CostModel.fit([(Work(1), 5, 1)] * 2).at_most(Work(1)) is None


def test_running_costs_follow_a_lasting_change_and_not_an_incident():
    running, work = RunningCosts(), Work(8, 8000)

    def after(count, ms, slow):
        for _ in range(count):
            running.learn(work, ms, slow)
        return running.model.expected(work)

    assert after(2000, 5, False) == pytest.approx(5)
    assert after(200, 50, True) == pytest.approx(5, rel=0.02)
    assert after(20_000, 50, True) == pytest.approx(50)
