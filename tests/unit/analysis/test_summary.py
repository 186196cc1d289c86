import pytest

from tests.unit.analysis.workload import (
    START_US,
    as_older_tools_wrote,
    command,
    log_line,
    serve,
    stall,
    summary,
    write_jsonl,
    write_launch,
    write_lines,
)
from vllm_probe.ledger.slow_rule import REPORT_THRESHOLD_S, slow_from_s


@pytest.fixture
def of(tmp_path):
    return lambda records, *options: summary(write_jsonl(tmp_path / "a.jsonl", records), *options)


def region(result, name, phase="decode"):
    return next(r for r in result["regions"] if (r["phase"], r["region"]) == (phase, name))


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def test_phases_and_tokens_count_each_step_s_tokens_once(of):
    result = of(serve(100, ranks=2, prefill_every=10))
    decode, prefill = result["phases"]["decode"], result["phases"]["prefill"]
    assert (result["records"], decode["count"], prefill["count"]) == (200, 180, 20)
    assert (decode["p50_ms"], decode["p99_ms"], prefill["p50_ms"]) == (10, 10, 41)
    assert (decode["steps"], decode["tokens"], prefill["tokens"]) == (90, 720, 2560)
    assert decode["tokens_per_second"] == 800
    assert decode["time_share"] == pytest.approx(900 / 1310)
    assert result["period"] == {
        "start": "2026-01-02T03:04:05.001Z",
        "end": "2026-01-02T03:04:06.410Z",
        "seconds": 1.409,
    }
    assert result["tokens_per_second"] == pytest.approx(3280 / 1.409)
    assert not result["sampled"]


def test_tokens_repeat_across_pipeline_stages_but_not_across_engines(of):
    def copy(**ranks):
        return serve(10, plant=lambda step: step.metadata.update(ranks))

    assert of(serve(10) + copy(pp_rank=1, pid=7))["phases"]["decode"]["tokens"] == 80
    assert of(serve(10) + copy(dp_rank=1, pid=7))["phases"]["decode"]["tokens"] == 160


def test_quantiles(of):
    result = of(
        serve(101, plant=lambda step: step.ms[0].update({"step.sample": 0.4 + step.number}))
    )
    assert [result["phases"]["decode"][key] for key in ("p50_ms", "p99_ms", "max_ms")] == [
        60,
        109,
        110,
    ]


def test_batch_sizes(of):
    rows = of(serve(60, batches=(1, 8, 24)))["batch_sizes"]
    assert [(r["min_tokens"], r["max_tokens"], r["p50_ms"]) for r in rows] == [
        (1, 1, 9.125),
        (5, 8, 10),
        (17, 32, 12),
    ]
    assert sum(row["count"] for row in rows) == 60


def test_regions_come_from_warm_detail_forwards(of):
    def cold(step):
        step.ms[0]["layer.mlp"] += 500 * (step.number == 0)

    result = of(serve(300, detail_every=128, plant=cold))
    mlp = region(result, "layer.mlp")
    assert (mlp["forwards"], mlp["self_ms"], mlp["share"]) == (17, 4.05, 0.405)
    assert sum(row["share"] for row in result["regions"]) == pytest.approx(1)
    assert result["visibility"]["unattributed_share"] == 0.05
    assert "attention layers (`layer.full_attn`) 27%" in result["findings"][-1]["text"]


def test_a_phase_s_only_forward_is_used_though_cold(of):
    assert region(of(serve(5, prefill_every=10)), "layer.mlp", "prefill")["self_ms"] == 18


def test_per_layer_regions_are_in_no_sum_and_scaled_ones_are_marked(of, tmp_path):
    records = serve(10)
    for record in records:
        record["regions"]["L3.mlp"] = {"count": 1, "total_ms": 2, "self_ms": 2, "host_ms": 0}
        record["regions"]["layer.mlp"] |= {"count": 32, "timed_count": 2}
    result = of(records)
    assert (region(result, "L3.mlp")["self_ms"], region(result, "L3.mlp")["share"]) == (2, None)
    assert sum(row["share"] or 0 for row in result["regions"]) == pytest.approx(1)
    assert result["visibility"]["scaled"] == ["layer.mlp"]
    assert "layer.mlp (scaled)" in command("summary", tmp_path / "a.jsonl", "--details").stdout


def test_it_says_what_the_configuration_hides(tmp_path):
    seen = {"mode": "compiled, CUDA graphs", "visible": ["model.forward"], "hidden": ["layer.mlp"]}
    advice = ["BI100_PROFILE_GRAPHS=1 shows attention, for about 1%."]
    folder = write_launch(tmp_path, serve(30, detail_every=0), visibility=seen | {"advice": advice})
    result = summary(folder)
    assert result["visibility"]["unattributed_share"] == 1
    assert "layer.mlp" not in [row["region"] for row in result["regions"]]
    assert advice[0] in result["findings"][-1]["text"]
    assert "It cannot see layer.mlp." in command("summary", folder, "--details").stdout


def test_without_automatic_regions_it_says_what_is_left(tmp_path):
    seen = {"mode": "eager", "visible": [], "hidden": [], "advice": []}
    folder = write_launch(tmp_path, serve(3), visibility=seen)
    assert "sees only hand-placed timers." in command("summary", folder, "--details").stdout


def test_host_or_device_bound(of):
    assert of(serve(30))["bound"]["verdict"] == "device"
    result = of(serve(30, plant=lambda step: setattr(step, "gap_ms", 10)))
    assert (result["bound"]["verdict"], result["bound"]["device_idle_share"]) == ("host", 0.5)
    assert kinds(result)[0] == "bound"


def test_waiting_for_requests_is_not_host_bound(of):
    def idle(step):
        step.gap_ms = 5000 if step.phase == "prefill" else 1

    result = of(serve(50, prefill_every=10, plant=idle))
    assert result["bound"]["device_idle_share"] == pytest.approx(1 / 11, abs=1e-6)


def test_slow_kernel_launches_are_host_bound_but_not_in_sync_mode(of, tmp_path):
    records = serve(30, detail_every=0)
    for record in records:
        record["regions"]["model.forward"]["host_ms"] = 8.9
    assert of(records)["bound"]["verdict"] == "host"
    folder = write_launch(tmp_path, records, settings={"BI100_PROFILE_MODE": "sync"})
    assert summary(folder)["bound"]["verdict"] is None


def test_a_cpu_is_neither_host_nor_device_bound(of):
    bound = of(serve(30, clock="host"))["bound"]
    assert (bound["verdict"], bound["device_idle_share"]) == (None, None)


def test_padding(of):
    result = of(
        serve(10, ranks=2, batches=(5,), plant=lambda s: s.metadata.update(padded_tokens=8))
    )
    assert result["padding"] == {"tokens": 50, "padded_tokens": 80, "waste_share": 0.375}
    assert "padding" in kinds(result)
    assert of(serve(10))["padding"] is None
    to_a_peer = serve(10, plant=lambda s: s.metadata.update(padded_tokens=256, peer_tokens=256))
    assert of(to_a_peer)["padding"] is None


def test_the_slowest_steps_each_get_their_cause(tmp_path):
    def plant(step):
        both = step.ms
        if step.number == 0:
            for own in both:
                own["model.forward"] += 200
        if step.number == 31:
            both[1]["step.execute"] += 90
            step.gc_ms[1] = 88
        if step.number == 42:
            both[0]["layer.full_attn"] += 80
        if step.number == 53:
            both[1]["layer.mlp"] += 70
        if step.number == 64:
            step.start_late_ms[1] = 60
        if step.number == 75:
            for own in both:
                own["step.sample"] += 50
        if step.number == 86:
            for own in both:
                own.update({name: 6 + ms for name, ms in own.items()})

    folder = write_launch(tmp_path, serve(200, ranks=2, batches=(8, 512), plant=plant, seed=4))
    stack = ["vllm/attention.py:9 in forward", "triton/compiler/compiler.py:3 in make_ptx"]
    write_jsonl(folder / "stalls-node-a-90.jsonl", [stall("slow_forward", 42, stack=stack)])
    result = summary(folder)
    assert [(r["step"], r["cause"], r["tp_rank"], r["region"]) for r in result["slowest"]] == [
        (0, "cold", None, None),
        (31, "gc", 1, None),
        (42, "compile", 0, None),
        (53, "rank_wait", 1, "layer.mlp"),
        (64, "rank_wait", 1, None),
        (75, "region", None, "step.sample"),
        (86, "unknown", None, None),
    ]
    # Steps 53, 75 and 86 are large batches that usually take 73 ms, so they are under three times.
    assert [row["step"] for row in result["slowest"] if row["slow"]] == [0, 31, 42, 64]
    assert result["slow_steps"]["excess_ms"] == pytest.approx(200 + 90 + 80 + 60, rel=0.005)
    assert "Step 31" in result["findings"][0]["text"]


def test_an_all_reduce_that_is_slow_on_every_rank_blames_no_rank(of):
    def plant(step):
        if step.number == 9:
            step.ms[0]["tp.all_reduce"] += 24
            step.ms[1]["tp.all_reduce"] += 19
            for name in ("layer.mlp", "layer.full_attn", "step.sample"):
                step.ms[0][name] += 6
                step.ms[1][name] += 7.6

    [slow] = of(serve(20, ranks=2, plant=plant))["slowest"]
    assert (slow["cause"], slow["region"]) == ("region", "tp.all_reduce")


@pytest.mark.parametrize(("usual_ms", "slow_ms"), [(5, 15), (0.25, 1.25), (400, 1200)])
def test_a_step_is_slow_from_where_the_server_s_rule_says(of, usual_ms, slow_ms):
    assert slow_from_s(usual_ms / 1000, REPORT_THRESHOLD_S) == pytest.approx(slow_ms / 1000)
    records = serve(20)
    for number, record in enumerate(records):
        ms = {7: 0.995 * slow_ms, 9: 1.005 * slow_ms}.get(number, usual_ms)
        record["regions"] = {"step.execute": {"count": 1, "total_ms": ms}}
    result = of(records)
    assert [(row["step"], row["slow"]) for row in result["slowest"]] == [(9, True), (7, False)]
    assert result["slow_steps"]["count"] == 1
    assert "slow_forward" in kinds(result)


def test_a_step_under_the_limit_is_listed_from_half_of_it_and_makes_no_finding(of):
    def plant(step):
        step.ms[0]["layer.mlp"] += {5: 4.9, 9: 15}.get(step.number, 0)

    result = of(serve(20, plant=plant))
    assert [(row["step"], row["cause"]) for row in result["slowest"]] == [(9, "region")]
    assert (result["slow_steps"]["count"], "slow_forward" in kinds(result)) == (0, False)


def test_a_slow_step_is_not_put_down_to_a_late_host_whose_device_had_work(of):
    def plant(step):
        for own in step.ms:
            own["step.sample"] += 50 * (step.number == 9)

    records = serve(20, ranks=2, plant=plant)
    records[2 * 9 + 1]["metadata"]["time_unix_us"] += 40_000
    [slow] = of(records)["slowest"]
    assert (slow["cause"], slow["region"]) == ("region", "step.sample")


def test_the_wait_before_sampling_is_idle_time_and_no_part_of_a_forward(of, tmp_path):
    result = of(serve(30, plant=lambda step: step.metadata.update(sample_gap_us=9000)))
    decode = result["phases"]["decode"]
    assert (decode["p50_ms"], decode["sample_gap_ms"]) == (10, 9)
    assert (result["bound"]["verdict"], result["bound"]["device_idle_share"]) == ("host", 0.5)
    assert "1.00 ms between steps, 9.00 ms before sampling" in result["findings"][0]["text"]
    assert sum(row["share"] for row in result["regions"]) == pytest.approx(1)
    assert (
        "and sampling: 9.00 ms in decode."
        in command("summary", tmp_path / "a.jsonl", "--details").stdout
    )


def test_a_wait_before_sampling_that_was_not_recorded_is_not_zero(of, tmp_path):
    assert of(serve(30))["phases"]["decode"]["sample_gap_ms"] is None
    assert "sampling" not in command("summary", tmp_path / "a.jsonl", "--details").stdout


def test_a_large_batch_is_not_slow_for_its_shape(of):
    assert of(serve(300, batches=(1, 1, 1, 400), contexts=(10, 9000), noise=0.03))["slowest"] == []


def test_a_compile_in_the_only_step_of_its_shape_is_found(tmp_path):
    folder = write_launch(tmp_path, serve(20, prefill_every=100))
    stack = ["torch/_inductor/compile_fx.py:5 in compile_fx"]
    write_jsonl(folder / "stalls-node-a-90.jsonl", [stall("slow_forward", 0, stack=stack)])
    [slow] = summary(folder)["slowest"]
    assert (slow["step"], slow["cause"], slow["typical_ms"]) == (0, "compile", None)


def test_running_compiled_code_is_no_compile(tmp_path):
    def plant(step):
        step.ms[0]["layer.mlp"] += 50 * (step.number == 9)

    folder = write_launch(tmp_path, serve(20, plant=plant))
    stack = [
        "torch/_dynamo/eval_frame.py:1 in compile_wrapper",
        "torch/_inductor/utils.py:2 in run",
    ]
    write_jsonl(folder / "stalls-node-a-90.jsonl", [stall("slow_forward", 9, stack=stack)])
    assert summary(folder)["slowest"][0]["cause"] == "region"


def test_event_loop_holds_and_bundles_are_findings(tmp_path):
    folder = write_launch(tmp_path, serve(100))
    write_jsonl(folder / "stalls-node-a-1.jsonl", [stall("event_loop", where="auth.py:7"), {}])
    (folder / "crash_20260102T030405Z-00000000.crash").write_text("{}")
    result = summary(folder)
    assert kinds(result)[:2] == ["crash", "stalls"]
    assert "auth.py:7" in result["findings"][1]["text"]
    assert summary(folder, "--until", "2026-01-02T03:04:05.4Z")["event_loop_stalls"] is None


def test_a_sampled_log_says_so_and_has_no_throughput(tmp_path):
    log = write_lines(tmp_path / "log", map(log_line, serve(91)[::10]))
    result = summary(log)
    assert (result["sampled"], result["tokens_per_second"]) == (True, None)
    assert result["coverage"] == pytest.approx(10 / 91, abs=1e-6)
    assert "Sampled" in command("summary", log).stdout


@pytest.mark.parametrize(
    ("options", "records"),
    [
        (["--phase", "prefill"], 2),
        (["--rank", "1"], 100),
        (["--since", "2026-01-02T03:04:06Z"], 24),
        (["--since", "2026-01-02 04:04:06+01:00"], 24),
        (["--since", "2026-01-02T03:04:06"], 24),
        (["--until", START_US // 10**6 + 1], 178),
        (["--since", "0.1s"], 22),
        (["--since", "0.1s", "--until", "0.05s", "--rank", "0", "--phase", "decode"], 6),
    ],
)
def test_options_narrow_it(of, options, records):
    result = of(serve(100, ranks=2, prefill_every=100), *options)
    assert (
        result["records"] == sum(phase["count"] for phase in result["phases"].values()) == records
    )
    assert not result["sampled"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--phase", "x' OR '1'='1"], "phases ['decode']"),
        (["--rank", "4"], "ranks [0]"),
        (["--since", "2030-01-01"], "from 2026-01-02T03:04:05.001Z"),
        (["--since", "yesterday"], "is not a time"),
        (["--until", "10"], "is not a time"),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(tmp_path, options, message):
    assert (
        message in command("summary", write_launch(tmp_path, serve(3)), *options, status=2).stderr
    )


def test_an_older_tool_s_records_leave_out_what_they_lack(tmp_path):
    records = [as_older_tools_wrote(record) for record in serve(20)]
    records[-1]["metadata"] = {"phase": "decode", "step": "last", "requests": "many"}
    lines = [log_line(record).partition("] ")[2].partition(") ")[2] for record in records]
    result = summary(log := write_lines(tmp_path / "log", lines))
    decode, mlp = result["phases"]["decode"], region(result, "layer.mlp")
    assert (decode["count"], decode["p50_ms"], decode["tokens"]) == (20, 9, None)
    assert (mlp["total_ms"], mlp["share"], mlp["self_ms"], mlp["host_ms"]) == (
        4.05,
        0.45,
        None,
        None,
    )
    assert result["period"] is result["padding"] is result["bound"]["verdict"] is None
    assert result["visibility"]["unattributed_share"] is None
    assert "no time" in command("summary", log, "--since", "5m", status=2).stderr


def test_records_without_a_forward_s_time_still_give_regions(of):
    regions = {"my.kernel": {"count": 2, "total_ms": 3}}
    result = of([record | {"metadata": {}, "regions": regions} for record in serve(3)])
    assert (result["phases"]["unknown"]["count"], result["phases"]["unknown"]["p50_ms"]) == (
        3,
        None,
    )
    assert region(result, "my.kernel", "unknown")["total_ms"] == 3


def test_timer_lines(tmp_path):
    lines = [
        f"INFO 01-02 03:04:05 a.py:1] [BI100_PROFILE] moe.routed {ms}.000 ms" for ms in (1, 1, 4)
    ]
    lines += ["[BI100_PROFILE] model.forward 8.500 ms", "[BI100_PROFILE] moe.routed 1.2"]
    result = summary(write_lines(tmp_path / "a", lines))
    routed = region(result, "moe.routed", "unknown")
    assert (routed["forwards"], routed["total_ms"], routed["share"]) == (3, 2, None)
    assert (result["records"], result["timer_lines"], result["skipped"]) == (0, 4, 1)
    assert result["phases"]["unknown"]["p50_ms"] == 8.5
    both = summary(write_lines(tmp_path / "b", lines + list(map(log_line, serve(5)))))
    assert (both["records"], list(both["phases"])) == (5, ["decode"])


def test_timer_lines_leave_prefills_out_of_the_shares(tmp_path):
    lines = [
        f"[BI100_PROFILE] {name} ms"
        for moe_ms in [500] * 3 + [10] * 9
        for name in ("layer.input_norm 1.000", f"moe.routed {moe_ms}.000")
    ]
    path = write_lines(tmp_path / "a", lines)
    routed = summary(path, "--layers", "3")["timers"][0]
    assert (routed["per_forward_ms"], routed["slow_calls"]) == (30, 3)
    assert routed["share"] == pytest.approx(10 / 11)
    assert summary(path)["timers"][0]["per_forward_ms"] is None


def test_text_from_a_log_stays_text_in_the_terminal(tmp_path):
    phase = "[red]x[/]\x1b[2J\u202e:smile:'); DROP TABLE parsed; --\nforged"
    folder = write_launch(tmp_path, serve(9, plant=lambda step: step.metadata.update(phase=phase)))
    output = command("summary", folder, "--details").stdout
    assert r"[red]x[/]\x1b[2J\u202e:smile:'); DROP TABLE parsed; --\nforged" in output
    assert not any(bad in output for bad in ("\x1b", "\u202e", "\nforged"))
    assert summary(folder, "--phase", phase)["phases"][phase]["count"] == 9


def test_the_text_opens_with_the_verdict_and_states_the_period(tmp_path):
    lines = command("summary", write_launch(tmp_path, serve(10))).stdout.splitlines()
    assert lines[0].startswith("Healthy")
    period = "10 records, 2026-01-02T03:04:05.001Z to 2026-01-02T03:04:05.110Z"
    for opening in ("* A decode forward takes 10.00 ms (p99 10.00).", period):
        assert any(line.startswith(opening) for line in lines)


def test_a_pipelines_wait_for_its_other_stages_is_not_host_bound(of):
    def idle(step):
        step.gap_ms = 10

    def second_stage(step):
        step.gap_ms, step.metadata["pp_rank"] = 10, 1

    assert of(serve(50, plant=idle))["bound"]["verdict"] == "host"
    assert of(serve(50, plant=second_stage))["bound"]["verdict"] is None


def test_a_rank_far_slower_than_its_peers_is_a_finding_without_a_timed_wait(of):
    records = serve(50, ranks=4, detail_every=0)
    for record in records[2::4]:
        record["regions"]["step.execute"]["total_ms"] += 5.2
    assert "Rank TP2 takes 15.2 ms for a forward, 52% longer" in of(records)["findings"][0]["text"]


def test_a_major_all_reduce_is_a_finding(tmp_path):
    folder = write_launch(tmp_path, serve(20, ranks=2))
    check = {"source": "server", "status": "MAJOR", "reason": "Too slow.", "world_size": 2}
    write_jsonl(folder / "all-reduce-dp0-pp0.json", [check | {"sizes": []}])
    assert summary(folder)["findings"][0]["kind"] == "all_reduce"
