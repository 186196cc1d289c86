"""The probe's rows against the outputs of vLLM's own scheduler, which scheduler_host.py drives."""

import json
import subprocess

import msgspec
import pytest

from tests.serving.server import ROOT, model_arguments, vllm_environment
from vllm_probe.analysis.simulate.costs import EXPECTED, Curve, StepCosts
from vllm_probe.analysis.simulate.outcome import Outcome
from vllm_probe.analysis.simulate.recorded import served
from vllm_probe.analysis.simulate.scheduler import Limits, Replay
from vllm_probe.analysis.simulate.traffic import traffic_of
from vllm_probe.formats.request import RequestRow

PREEMPTING = ["few blocks", "few blocks async", "few blocks chunked", "drafts few blocks"]
PIPELINES = ["pipeline", "pipeline async"]
OTHERS = [
    "plain", "async", "chunked", "chunked async", "few seqs", "drafts", "aborts",
    "aborts async few blocks", "shared prefix", "few active", "hybrid", "blocked head",
    "drafts async", "jam", "jam async",
]  # fmt: skip
PAUSES = ["pause", "pause async", "sleep", "sleep async"]
UPSET_US = 2_000_000
EVERY = [*PREEMPTING, *PIPELINES, *OTHERS]


@pytest.fixture(scope="module", params=["0.35", "0.32"])
def cases(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduler")
    environment = vllm_environment(request.param, PYTHONPATH=ROOT, BI100_PROFILE=None)
    command = ["python", ROOT / "tests/serving/scheduler_host.py"]
    command += [model_arguments("dense", folder)[0], "found.json"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    found = json.loads((folder / "found.json").read_text())
    for case in found.values():
        case["steps"] = [row for row in case["rows"] if row["requests"]]
        case["waits"] = [row for row in case["rows"] if not row["requests"]]
    return found


def total(rows, key):
    return sum(row.get(key, 0) for row in rows)


def gaps_us(case):
    """The probe's times between tokens, and the true ones."""
    saved = [
        gap
        for step in case["steps"]
        for gap in [step["token_gap_us"]] * step["streams"] + step.get("resumed_gaps_us", [])
    ]
    true = [gap for request in case["truth"]["requests"].values() for gap in request["gaps_us"]]
    return sorted(saved), sorted(true)


@pytest.mark.parametrize("name", EVERY)
def test_each_request_has_one_row_with_its_true_figures(cases, name):
    rows, truth = cases[name]["requests"], cases[name]["truth"]["requests"]
    assert sorted(row["id"] for row in rows) == sorted(truth)
    for row in rows:
        true = truth[row["id"]]
        for key in ("prompt_tokens", "output_tokens", "finish", "first_token_us"):
            assert row.get(key) == true[key], key
        assert row.get("preemptions", 0) == true["preemptions"]
        if row["finish"] != "abort":
            assert row["queued_us"] <= row["scheduled_us"] < row["first_token_us"]
            assert row["end_us"] == true["last_token_us"]


@pytest.mark.parametrize("name", EVERY)
def test_steps_add_up_to_the_schedulers_own_counts(cases, name):
    steps, truth = cases[name]["steps"], cases[name]["truth"]
    requests = truth["requests"].values()
    rows = cases[name]["rows"]
    assert [row["step"] for row in rows] == list(range(len(rows)))
    assert total(rows, "preemptions") == total(requests, "preemptions")
    assert cases[name]["metrics"]["preemptions_total"] == total(requests, "preemptions")
    assert total(steps, "drafts") == truth.get("drafts", 0)
    assert total(steps, "accepted_drafts") == truth.get("accepted_drafts", 0)
    assert sorted(us for step in steps for us in step.get("first_tokens_us", ())) == sorted(
        request["first_token_us"] for request in requests if request["output_tokens"]
    )
    assert (cases[name]["off"], cases[name]["no_step_s"]) == ([], None)


@pytest.mark.parametrize("name", [*EVERY, *PAUSES, "reset"])
def test_each_batch_has_its_true_sums_in_its_row_and_in_the_workers(cases, name):
    for step, batch in zip(cases[name]["steps"], cases[name]["truth"]["batches"], strict=True):
        true = {key: int(value) for key, value in batch["true"].items()}
        assert {key: step.get(key, 0) for key in true} == true
        assert ("prefills" in step, "decode_context" in step) == (true["prefills"] > 0, True)
        assert batch["told"]["engine_step"] == step["step"]
        for key in true.keys() & batch["told"]:
            assert batch["told"][key] == true[key]


@pytest.mark.parametrize("name", ["chunked", "chunked async", "drafts", "shared prefix"])
def test_a_worker_finds_the_same_sums_when_the_engine_sends_none(cases, name):
    for batch in cases[name]["truth"]["batches"]:
        assert batch["alone"] == batch["told"] | {"engine_step": -1}


@pytest.mark.parametrize("name", EVERY)
def test_times_between_tokens_are_the_true_ones(cases, name):
    saved, true = gaps_us(cases[name])
    assert saved == true


@pytest.mark.parametrize("name", [*EVERY, *PAUSES, "reset"])
def test_intervals_do_not_overlap_and_cover_the_work(cases, name):
    previous_end_us = 0
    for row in cases[name]["rows"]:
        end_us = row["monotonic_us"] + row["elapsed_us"]
        assert end_us - row["interval_us"] >= previous_end_us
        previous_end_us = end_us
    for step in cases[name]["steps"]:
        work_us = 5000 + 100 * (step["prefill_tokens"] + step["decode_tokens"])
        # The engine's sleep after one empty step is too short for a row of its own.
        assert step["interval_us"] in (work_us, work_us + 1000)


@pytest.mark.parametrize("name", ["jam", "jam async"])
def test_a_jam_has_ten_rows_a_second_and_is_neither_idle_nor_stuck(cases, name):
    waits, seen = cases[name]["waits"], cases[name]["seen"]
    assert (waits[0]["monotonic_us"], total(waits, "interval_us")) == (seen["from_us"], UPSET_US)
    assert len(waits) == 20
    keys = ("running", "waiting", "kv_usage", "limit", "prefill_tokens", "decode_tokens")
    assert {tuple(map(wait.get, keys)) for wait in waits} == {(0, 5, 1, "kv_cache", 0, 0)}
    assert (seen["waiting"], seen["kv_usage"], seen["no_step_s"]) == (5, 1, None)


@pytest.mark.parametrize("name", PAUSES)
def test_a_pause_has_its_own_rows_and_is_in_no_steps_time(cases, name):
    steps, waits, seen = (cases[name][key] for key in ("steps", "waits", "seen"))
    assert {wait["limit"] for wait in waits} == {"paused"}
    assert (waits[0]["monotonic_us"], total(waits, "interval_us")) == (seen["from_us"], UPSET_US)
    assert [waits[-1]["running"], waits[-1]["waiting"]] == seen["counts"]
    assert seen["no_step_s"] is None
    resuming = next(step for step in steps if step["step"] > waits[-1]["step"])
    assert resuming["streams"] > 0
    assert resuming["token_gap_us"] == resuming["interval_us"]


@pytest.mark.parametrize("name", ["sleep", "sleep async", "reset"])
def test_a_reset_of_the_cache_is_no_lack_of_cache(cases, name):
    case = cases[name]
    assert total(case["truth"]["requests"].values(), "preemptions") > 0
    assert total(case["rows"], "preemptions") == total(case["requests"], "preemptions") == 0
    assert not any(
        row.get("limit") == "kv_cache" or "resumed_gaps_us" in row for row in case["rows"]
    )
    assert case["metrics"]["output_tokens_total"] == total(case["requests"], "output_tokens")


def test_the_engines_file_has_vllms_own_sizes(cases):
    assert cases["hybrid"]["engine"]["kv_tokens"] == cases["hybrid"]["truth"]["kv_tokens"]
    assert cases["few active"]["engine"]["max_num_active_seqs"] == 2
    assert cases["few seqs"]["engine"]["max_num_active_seqs"] is None


def test_a_hybrid_cache_that_refuses_nothing_is_not_the_limit(cases):
    assert cases["hybrid"]["truth"]["refusals"] == 0
    limits = {step.get("limit") for step in cases["hybrid"]["steps"]}
    assert "token_budget" in limits
    assert limits <= {None, "token_budget", "max_num_seqs"}


def test_a_blocked_request_does_not_hide_the_limit_of_those_behind_it(cases):
    for step in cases["blocked head"]["steps"]:
        assert step["limit"] == ("kv_cache" if step["waiting"] > 1 else "other")


@pytest.mark.parametrize("name", PREEMPTING)
def test_a_preempted_requests_longest_wait_is_put_down_to_the_preemption(cases, name):
    truth = cases[name]["truth"]["requests"]
    rows = [row for row in cases[name]["requests"] if row.get("preemptions")]
    decoding = [row for row in rows if row["preempted_us"][-1][0] >= row["first_token_us"]]
    assert decoding
    for row in decoding:
        waits_us = [end - start for start, end in row["preempted_us"]]
        assert max(truth[row["id"]]["gaps_us"]) in waits_us


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("few seqs", "max_num_seqs"),
        ("few active", "max_num_seqs"),
        ("few blocks", "kv_cache"),
        ("few blocks async", "kv_cache"),
        ("chunked", "token_budget"),
        ("chunked async", "token_budget"),
    ],
)
def test_the_limit_that_keeps_requests_waiting_is_named(cases, name, limit):
    assert {step.get("limit") for step in cases[name]["steps"]} == {None, limit}


@pytest.mark.parametrize("name", ["plain", "async", "chunked", "shared prefix"])
def test_prefill_is_the_prompts_less_what_was_cached(cases, name):
    steps, rows = cases[name]["steps"], cases[name]["requests"]
    cached = total(steps, "cached_tokens")
    assert cached == total(rows, "cached_tokens") == (29 * 32 if name == "shared prefix" else 0)
    assert total(steps, "prefill_tokens") == total(rows, "prompt_tokens") - cached


def test_a_fault_turns_off_the_watch_alone_and_every_request_is_served(cases):
    case = cases["broken"]
    assert (case["off"], case["no_step_s"], case["steps"]) == (["scheduler"], None, [])
    assert {request["finish"] for request in case["truth"]["requests"].values()} == {"length"}


def replay(case):
    """The saved requests under the host's own costs. Returns the rows, and both sides' figures."""
    rows = [msgspec.convert(row | {"sent_us": 0}, RequestRow) for row in case["requests"]]
    rows.sort(key=lambda row: row.monotonic_us)
    engine, truth, steps = case["engine"], case["truth"], []
    limits = Limits(
        *(engine[key] for key in ("max_num_batched_tokens", "max_num_seqs", "kv_blocks")),
        engine["kv_block_tokens"],
        truth["threshold"],
        steps_at_once=1 + truth["asynchronous"],
    )
    curve = Curve([1], [5100], 0, 0, 0, token_us=100)
    traffic = traffic_of(rows, limits.block_tokens, caching=True)
    outcome = Replay(traffic, limits, StepCosts(curve, curve), EXPECTED, steps).run()
    real = Outcome(served(rows), other_gaps=[(us, 1) for us in gaps_us(case)[1]])
    return msgspec.to_builtins(steps), outcome.figures(None), real.figures(None)


@pytest.mark.parametrize("mode", ["", " async"])
@pytest.mark.parametrize(
    "name", ["plain", "chunked", "threshold", "few seqs", "prefixes", "evicted prefixes"]
)
def test_without_preemption_a_replay_has_the_same_batches_step_for_step(cases, name, mode):
    case = cases[f"replay {name}{mode}"]
    keys = "requests", "prefill_tokens", "decode_tokens", "decode_context", "prefill_attention"
    replayed, real = (
        [[step.get(key, 0) for key in (*keys, "running", "waiting")] for step in steps]
        for steps in (replay(case)[0], case["steps"])
    )
    assert total(case["steps"], "preemptions") == 0
    assert replayed == real


@pytest.mark.parametrize("mode", ["", " async"])
@pytest.mark.parametrize("name", ["few blocks", "few blocks chunked", "few blocks and prefixes"])
def test_with_preemption_a_replay_has_the_same_figures(cases, name, mode):
    case = cases[f"replay {name}{mode}"]
    steps, replayed, real = replay(case)
    assert total(steps, "preemptions") == pytest.approx(total(case["rows"], "preemptions"), rel=0.1)
    assert total(steps, "preemptions") > 5
    assert replayed.values[:4] == pytest.approx(real.values[:4], rel=0.02)


def test_a_row_says_what_it_shares_even_where_the_cache_had_lost_that(cases):
    roomy, small = (
        cases[f"replay {name}"]["requests"] for name in ("prefixes", "evicted prefixes")
    )
    assert total(roomy, "shared_tokens") == pytest.approx(total(roomy, "cached_tokens"), rel=0.01)
    assert total(small, "shared_tokens") > 1.5 * total(small, "cached_tokens") > 0
