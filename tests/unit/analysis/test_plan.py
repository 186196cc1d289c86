"""`plan` and tested advice, against engine_model.py: another simulation, which plays the server."""

import json
import random
import shlex
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.live import replay
from tests.unit.analysis.workload import RUN, command, summary
from vllm_probe.analysis.plan import serve_command
from vllm_probe.analysis.read.paths import resolve
from vllm_probe.analysis.read.selection import ALL_TIME
from vllm_probe.analysis.simulate.capacity import most_per_s
from vllm_probe.analysis.simulate.planner import Planner
from vllm_probe.analysis.simulate.recorded import FOR_PLANS, load_recorded
from vllm_probe.analysis.simulate.traffic import traffic_of
from vllm_probe.formats import layout
from vllm_probe.formats.request import RequestRow

RELEASED = Path(__file__).parents[2] / "fixtures/formats/v1"
LOAD = {"requests": 150, "prompt_tokens": (100, 1200), "per_second": 10, "max_num_seqs": 64}
OVERLOAD = {"requests": 300, "prompt_tokens": (900, 900), "per_second": 40, "max_num_seqs": 8}
# That simulation counts single tokens, so its cache must be large against a block.
FEW_BLOCKS = {"kv_tokens": 3200, "prompt_tokens": (400, 800)}
FIGURES = ("first_token", "p50_ms"), ("first_token", "p99_ms"), ("inter_token", "p99_ms")
KNOBS = {"--max-num-batched-tokens": "max_num_batched_tokens", "--max-num-seqs": "max_num_seqs"}


def simulate(directory, flags=None, **knobs):
    """That simulation admits a request only if its whole prompt fits, as vLLM now does."""
    flags = {"scheduler_reserve_full_isl": True, "max_model_len": 256} | (flags or {})
    return planted.simulate(directory, flags=flags, **knobs)


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def true_figures(served):
    return [served.first_token_ms(0.5), served.first_token_ms(0.99), served.inter_token_ms(0.99)]


def three(figures):
    return [figures[name][key] for name, key in FIGURES]


def assert_inside(served, low, high):
    for ends in zip(three(low), true_figures(served), three(high), strict=True):
        assert list(ends) == sorted(ends)


def problems(result):
    return [finding for finding in result["findings"] if finding["problem"]]


def edit(folder, pattern, **keys):
    (path,) = folder.glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("load"), **LOAD).folder


@pytest.mark.parametrize(
    ("options", "knobs"),
    [
        (("--max-num-seqs", 6), {"max_num_seqs": 6}),
        (("--max_num_batched_tokens=256",), {"max_num_batched_tokens": 256}),
        (("--long-prefill-token-threshold", "0.25K"), {"long_prefill_token_threshold": 256}),
        (("--num-gpu-blocks-override", 400), {"kv_tokens": 6300}),
        (("--rate", 1.5), {"per_second": 15}),
    ],
)
def test_a_what_if_holds_what_then_happens(folder, options, knobs, tmp_path):
    plan, served = as_json("plan", folder, *options), simulate(tmp_path, **LOAD | knobs)
    assert three(plan["replayed"]) == pytest.approx(three(plan["recorded"]), rel=0.1)
    assert three(plan["predicted"]) == pytest.approx(true_figures(served), rel=0.2)
    assert three(plan["predicted"]) != pytest.approx(three(plan["recorded"]), rel=0.2)
    assert_inside(served, plan["low"], plan["high"])


def test_more_replicas_share_the_rate(folder):
    one, three_ = (as_json("plan", folder, "--rate", 3, "--replicas", n) for n in (1, 3))
    recorded = one["recorded"]
    assert one["predicted"]["first_token"]["p50_ms"] > 5 * recorded["first_token"]["p50_ms"]
    assert "queue grows" in " ".join(one["notes"])
    assert [each["kind"] for each in one["findings"]][:1] != []
    assert three_["predicted"]["request_mean_ms"] == pytest.approx(
        recorded["request_mean_ms"], rel=0.2
    )


def test_the_capacity_is_the_rate_at_which_the_targets_begin_to_be_missed(tmp_path):
    slo, folder = (
        ("--slo", "ttft:250,tpot:25"),
        simulate(tmp_path, **LOAD | {"requests": 600}).folder,
    )
    capacity = as_json("plan", folder, *slo)["capacity"]
    assert capacity["arrivals_per_s"] == pytest.approx(10, rel=0.15)
    assert capacity["low_per_s"] < capacity["sustainable_per_s"] < capacity["high_per_s"]
    shares = []
    for times in (0.8, 1.2):
        knobs = {"requests": 1000, "per_second": times * capacity["sustainable_per_s"], "seed": 1}
        later = simulate(tmp_path / str(times), **LOAD | knobs).folder
        shares.append(summary(later, *slo)["slo"]["met_share"])
    assert shares[0] >= 0.95 > shares[1]
    assert as_json("plan", folder, "--slo", "tpot:1")["capacity"]["replicas"] is None


@pytest.mark.parametrize("case", [planted.LONG_PROMPTS, planted.FEW_SEQS, FEW_BLOCKS])
def test_advice_does_what_it_predicts_and_is_not_reversed(case, tmp_path):
    flags = {"num_gpu_blocks_override": 200, "worker_cls": "CPU"} if "kv_tokens" in case else {}
    before = simulate(tmp_path, flags, **case).folder
    first, *others = problems(summary(before))
    (change,) = first["changes"]
    assert not any(each["changes"] for each in others)
    knob = KNOBS.get(change["flag"])
    knobs = {knob: change["value"]} if knob else {"kv_tokens": 16 * change["value"]}
    served = simulate(tmp_path, flags, run="20260102T040405Z-0123abce", **case | knobs)
    assert_inside(served, change["predicted"]["low"], change["predicted"]["high"])
    for later in (c for each in summary(served.folder)["findings"] for c in each["changes"]):
        if later["flag"] == change["flag"]:
            assert (later["value"] > later["now"]) == (change["value"] > change["now"])
    checked = as_json("compare", before, served.folder)["prediction"]
    assert (checked["predicted"], checked["outside"]) == (change["predicted"], [])
    assert "within what was predicted" in command("compare", before, served.folder).stdout


def test_compare_says_where_a_prediction_missed_and_that_the_traffic_changed(tmp_path):
    before = simulate(tmp_path / "a", **planted.FEW_SEQS).folder
    after = simulate(tmp_path / "b", max_num_seqs=16, per_second=60).folder
    checked = as_json("compare", before, after)["prediction"]
    assert "first-token p99" in checked["outside"]
    assert "the base's traffic" in checked["notes"][0]
    assert as_json("compare", before, before)["prediction"] is None


def test_a_change_that_does_not_help_is_not_offered(tmp_path):
    """Here a larger batch only slows every token by as much as it shortens the queue."""
    knobs = {"max_num_seqs": 2, "step_ms": 0.5, "token_ms": 4, "prompt_tokens": (2, 2)}
    first = problems(summary(simulate(tmp_path, per_second=4, **knobs).folder))[0]
    assert (first["kind"], first["changes"]) == ("queueing", [])
    assert first["advice"].startswith("Leave --max-num-seqs as it is")


def test_a_gain_at_sizes_that_were_never_seen_is_untested_and_not_denied(tmp_path):
    knobs = {"requests": 8, "long_every": 3, "per_second": 3, "output_tokens": (5, 10)}
    before = simulate(tmp_path / "a", **knobs)
    first = problems(summary(before.folder))[0]
    (change,) = first["changes"]
    assert "untested, because a replay's gain depends on steps of a size" in first["advice"]
    assert change["predicted"] is None
    after = simulate(tmp_path / "b", max_num_batched_tokens=change["value"], **knobs)
    assert after.inter_token_ms(0.99) < before.inter_token_ms(0.99) / 2


@pytest.mark.parametrize("flags", [{}, {"max_num_seqs": 64}, {"max_num_batched_tokens": 512}])
def test_too_much_work_is_called_that_whatever_the_flags(flags, tmp_path):
    served = simulate(tmp_path, **OVERLOAD | flags)
    result, plan = summary(served.folder), as_json("plan", served.folder)
    assert problems(result)[0]["kind"] == plan["overloaded"]["kind"] == "overloaded"
    assert not any(each["changes"] for each in result["findings"])
    assert f"Run {plan['capacity']['replicas']} replicas" in problems(result)[0]["advice"]
    assert (plan["capacity"]["replicas"] > 1, plan["changes"]) == (True, [])
    why = as_json("why", served.folder, "--request", served.requests[-1].id)
    assert "replicas" in why["requests"][0]["causes"][0]["advice"]


def test_a_burst_and_a_limit_that_is_only_too_low_are_no_overload(tmp_path):
    burst = simulate(tmp_path / "a", **OVERLOAD | {"per_second": 2000, "requests": 100})
    low = simulate(tmp_path / "b", requests=200, **planted.FEW_SEQS)
    assert [problems(summary(each.folder))[0]["kind"] for each in (burst, low)] == ["queueing"] * 2


def test_a_server_that_would_keep_up_with_enough_cpu_is_not_overloaded(tmp_path):
    folder = simulate(tmp_path, **OVERLOAD | {"per_second": 15, "cpu_wait_share": 0.6}).folder
    kinds = [finding["kind"] for finding in problems(summary(folder))]
    assert "overloaded" not in kinds
    assert "queueing" in kinds


def test_a_server_that_meets_its_targets_gets_no_restart(tmp_path, monkeypatch):
    folder = simulate(tmp_path, **planted.LONG_PROMPTS).folder
    assert problems(summary(folder))[0]["changes"]
    result = summary(folder, "--slo", "ttft:2000, tpot:100")
    assert (result["healthy"], result["slo"]["met_share"], result["slo"]["requests"]) == (
        True,
        1,
        60,
    )
    assert not any(each["changes"] or each["advice"] for each in result["findings"])
    edit(folder, layout.LAUNCH, settings={"BI100_PROFILE_SLO": "e2el:30000"})
    assert as_json("plan", folder)["changes"] == []
    monkeypatch.setenv("BI100_PROFILE_SLO", "e2el:10")
    assert summary(folder)["slo"]["met_share"] == 0


def test_targets_that_only_the_kept_requests_met_do_not_hide_a_cause(tmp_path):
    served = simulate(
        tmp_path, per_second=0.6, long_every=4, output_tokens=(200, 300), token_ms=0.25
    )
    replay(served)
    for series in (layout.RECORDS, layout.SCHEDULER):
        for path in layout.series_files(served.folder, series):
            path.unlink()
    assert summary(served.folder, "--slo", "ttft:2000")["slo"]["whole"]
    (path,) = layout.series_files(served.folder, layout.REQUESTS)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[-5:]))
    result = summary(served.folder, "--slo", "ttft:2000")
    assert (result["slo"]["met_share"], result["slo"]["whole"]) == (1, False)
    assert problems(result) == problems(summary(served.folder)) != []


def test_missed_targets_are_never_healthy(tmp_path):
    result = summary(simulate(tmp_path).folder, "--slo", "tpot:5")
    assert (result["healthy"], problems(result)[0]["kind"]) == (False, "slo")


def test_a_held_api_server_counts_against_the_targets(tmp_path):
    folder = simulate(tmp_path, held_loop=(1.0, 3.0)).folder
    assert summary(folder, "--slo", "ttft:500")["slo"]["met_share"] < 0.7


def test_the_best_flags_come_as_a_command_that_helps(tmp_path):
    folder = simulate(tmp_path / "a", **LOAD | {"max_num_seqs": 6}).folder
    edit(
        folder, layout.LAUNCH, argv=["/bin/vllm", "serve", "org/m", "--max_num_seqs=6", "-tp", "2"]
    )
    plan = as_json("plan", folder)
    changes = {change["flag"]: change["value"] for change in plan["changes"]}
    words = [str(word) for pair in changes.items() for word in pair]
    assert shlex.split(plan["command"]) == ["vllm", "serve", "org/m", "-tp", "2", *words]
    served = simulate(tmp_path / "b", **LOAD | {KNOBS[flag]: n for flag, n in changes.items()})
    assert_inside(served, plan["low"], plan["high"])
    assert served.first_token_ms(0.99) < plan["recorded"]["first_token"]["p99_ms"] / 2
    assert command("plan", folder).stdout.startswith("This replica gets")


def test_a_saved_command_line_stays_text():
    argv = ["vllm", "serve", "a b; rm -r x", "--max-num-seqs", "4", "--enforce-eager"]
    assert shlex.split(serve_command(argv, {"max_num_seqs": 8})) == [
        *argv[:3],
        argv[5],
        argv[3],
        "8",
    ]


def test_pruned_steps_leave_advice_untested_and_still_allow_a_plan(tmp_path):
    served = simulate(tmp_path, **LOAD | {"max_num_seqs": 6})
    replay(served)
    tested = problems(summary(served.folder))[0]["changes"][0]
    whole = as_json("plan", served.folder, "--max-num-seqs", 16)
    for series in (layout.RECORDS, layout.SCHEDULER, layout.HOST):
        for path in layout.series_files(served.folder, series):
            path.unlink()
    first = problems(summary(served.folder))[0]
    assert (first["changes"][0]["flag"], first["changes"][0]["predicted"]) == (tested["flag"], None)
    assert "untested" in first["advice"]
    pruned = as_json("plan", served.folder, "--max-num-seqs", 16, "--since", "1h")
    assert three(pruned["predicted"]) == pytest.approx(three(whole["predicted"]), rel=0.1)


def test_a_folder_of_the_last_release_is_replayed_and_its_73_prompts_are_6_requests():
    result = summary(RELEASED / "preempted")
    (change,) = result["findings"][0]["changes"]
    assert (
        change["predicted"]["high"]["inter_token"]["max_ms"] < result["inter_token"]["max_ms"] / 4
    )
    assert "has 6 finished requests" in command("plan", RELEASED / "preempted", status=2).output


@pytest.mark.parametrize(
    ("knobs", "note"),
    [
        ({"slowdown": (6.0, 100.0, 1.3)}, "longer in one part"),
        ({"cpu_wait_share": 0.2}, "waited for a CPU"),
        ({"max_num_seqs": 2, "per_second": 3}, "was seen"),
    ],
)
def test_what_makes_a_prediction_less_sure_is_said_and_widens_it(folder, knobs, note, tmp_path):
    def width(plan):
        return plan["high"]["inter_token"]["mean_ms"] / plan["low"]["inter_token"]["mean_ms"]

    unsure = simulate(tmp_path, **LOAD | knobs).folder
    sure = as_json("plan", folder, "--max-num-seqs", 32)
    rate = 10 / knobs.get("per_second", 10)
    plan = as_json("plan", unsure, "--max-num-seqs", 32, "--rate", rate)
    assert (note in " ".join(plan["notes"]), note in " ".join(sure["notes"])) == (True, False)
    assert width(plan) > 1.1 * width(sure)


def rows_of(arrivals_and_lengths_s):
    return [
        RequestRow(RUN, 0, "", 0, round(1e6 * at), 0, round(1e6 * length), 10, 10, "length")
        for at, length in sorted(arrivals_and_lengths_s)
    ]


@pytest.mark.parametrize("per_s", [2, 20, 200])
def test_clients_that_wait_are_told_from_traffic_that_does_not(per_s):
    draw, waiting, at_random, at_s = random.Random(per_s), [], [], 0
    for _ in range(12):
        own_s = draw.random() / 100
        while own_s < 600 / per_s:
            waiting.append((own_s, length := draw.uniform(6, 18) / per_s))
            own_s += length + draw.uniform(0.001, 0.004)
    for _, length in waiting:
        at_random.append((at_s := at_s + draw.expovariate(per_s), length))
    by_clock = [(n / per_s, 11.99 / per_s + draw.random() / 1000) for n in range(600)]
    found = [
        traffic_of(rows_of(each), 16, False).clients for each in (waiting, at_random, by_clock)
    ]
    assert found == [12, None, None]
    with_samples = [row for row in rows_of(waiting) for _ in range(3)]
    assert traffic_of(with_samples, 16, False).clients == 12


def test_a_plan_says_when_only_the_newest_requests_were_read(folder, monkeypatch):
    assert "only the newest" not in " ".join(as_json("plan", folder, "--rate", 1)["notes"])
    monkeypatch.setattr("vllm_probe.analysis.simulate.recorded.MAX_REQUESTS", 100)
    assert "only the newest" in " ".join(as_json("plan", folder, "--rate", 1)["notes"])


def test_a_request_with_several_samples_counts_once_and_costs_them_all(folder):
    recorded, rows = load_recorded(resolve([str(folder)]), ALL_TIME, FOR_PLANS)
    traffic = traffic_of([row for row in rows for _ in range(2)], 16, False)
    one, two = Planner(recorded, None), Planner(replace(recorded, traffic=traffic), None)
    assert traffic.per_s == pytest.approx(recorded.traffic.per_s)
    assert most_per_s(two, two.limits) == pytest.approx(most_per_s(one, one.limits) / 2, rel=0.05)
    assert traffic.steady(600).per_s == pytest.approx(1, rel=0.02)
    assert {len(call) for share in traffic.among(2) for call in share.calls} == {2}
    # One client has both of a request's samples before it sends the next.
    served = two.replay(replace(traffic, clients=1), two.limits).requests
    ends_us = {each.call: each.arrival_us + each.total_us for each in served}
    for each in served[2:]:
        assert each.arrival_us + 1e4 >= ends_us[each.call - 1]


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ({"speculative.method": "ngram"}, (), "speculative decoding"),
        ({"pipeline_parallel_size": 2}, ("--rate", 2), "pipeline parallelism"),
        ({"lora.max_loras": 4}, (), "LoRA"),
        ({}, ("--max-num-batched-tokens", 8), "vLLM would not start"),
        ({"max_model_len": 8192}, ("--num-gpu-blocks-override", 100), "--max-model-len"),
        ({}, ("--kv-cache-memory-bytes", "1G"), "size in bytes"),
        ({"num_gpu_blocks_override": 99}, ("--kv-cache-dtype", "fp8"), "override sets"),
    ],
)
def test_it_declines_with_the_reason(flags, options, reason, tmp_path):
    folder = simulate(tmp_path, flags).folder
    plan = as_json("plan", folder, *options)
    assert reason in plan["declined"]
    assert (plan["predicted"], plan["capacity"]) == (None, None)
    assert command("plan", folder, *options).stdout.startswith(plan["declined"])


def test_a_recording_that_the_replay_does_not_reproduce_gets_no_prediction(tmp_path):
    folder = simulate(tmp_path, pause=("suspended", 1.0, 24.0), **planted.FEW_SEQS).folder
    assert "does not model held requests up" in as_json("plan", folder)["declined"]
    (queueing,) = (each for each in summary(folder)["findings"] if each["kind"] == "queueing")
    assert "untested, because a replay" in queueing["advice"]


def test_the_flags_that_size_a_gpus_cache_come_to_its_blocks(tmp_path):
    folder = simulate(tmp_path, {"dtype": "bfloat16"}, **LOAD | {"kv_tokens": 4096}).folder
    edit(folder, layout.ENGINES, kv_bytes=2**30)
    edit(folder, layout.LAUNCH, gpu_bytes=2**34)
    doubled = (
        ("--num-gpu-blocks-override", 512),
        ("--kv-cache-memory-bytes", "2G"),
        ("--kv-cache-dtype", "fp8"),
        ("--gpu-memory-utilization", 0.92 + 1 / 16 + 1e-9),
    )
    first, *others = (as_json("plan", folder, *options) for options in doubled)
    assert all(other["predicted"] == first["predicted"] != first["replayed"] for other in others)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--until", "2026-01-02T03:04:06"), "and a replay needs 20"),
        (("--tensor-parallel-size", 2), "cannot model --tensor-parallel-size"),
        (("--slo", "ttft:2s"), "'ttft:2s' is not ttft, tpot or e2el"),
        (("--slo", "p99:100"), "'p99:100' is not"),
        (("--slo", "ttft:1,ttft:2"), "twice"),
        (("--slo", ""), "Give any of"),
        (("--max-num-seqs", "many"), "not a whole number"),
        (("--rate", "nan"), "--rate"),
    ],
)
def test_bad_input_gets_a_clear_message(folder, options, message):
    assert message in " ".join(command("plan", folder, *options, status=2).stderr.split())


def test_odd_request_rows_break_nothing(tmp_path):
    folder = simulate(tmp_path, **planted.FEW_SEQS).folder
    (path,) = layout.series_files(folder, layout.REQUESTS)
    rows, draw = [json.loads(line) for line in path.read_text().splitlines()], random.Random(0)
    keys = [f.name for f in msgspec.structs.fields(RequestRow) if "int" in str(f.type)]
    for _ in range(30):
        odd = [row | {draw.choice(keys): draw.choice((0, 1, 2, 40, 2**31 - 1))} for row in rows[:3]]
        path.write_text("".join(json.dumps(row) + "\n" for row in odd + rows[3:]) + '{"torn')
        plan = as_json("plan", folder, "--max-num-seqs", 8)
        assert plan["declined"] or plan["predicted"]
        assert "skipped" in " ".join(plan["notes"])
