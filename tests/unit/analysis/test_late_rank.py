import pytest

from tests.unit.analysis.workload import (
    RUN,
    START_US,
    command,
    serve,
    summary,
    write_jsonl,
    write_launch,
)


@pytest.fixture
def judge(tmp_path):
    def judge(plant=lambda step: None, *options, edit=lambda record: None, steps=60, **server):
        records = serve(steps, **{"ranks": 2, "noise": 0.03} | server, plant=plant)
        for record in records:
            edit(record)
        result = summary(write_jsonl(tmp_path / "a.jsonl", records), *options)
        return result["late_rank"], result["late_rank_basis"], result["lateness"]

    return judge


def slow_mlp(rank, ms=4, when=lambda number: True):
    def plant(step):
        step.ms[rank]["layer.mlp"] += ms * when(step.number)

    return plant


def late_start(rank, ms=4):
    def plant(step):
        step.start_late_ms[rank] = ms

    return plant


@pytest.mark.parametrize(("ranks", "late"), [(2, 0), (2, 1), (8, 5)])
def test_the_rank_that_waits_least_is_named_with_its_cost_and_region(judge, ranks, late):
    rank, basis, verdict = judge(slow_mlp(late), ranks=ranks, detail_every=128)
    assert (rank, basis, verdict["region"]) == (late, "collective_wait", "layer.mlp")
    assert verdict["cost_ms"] == pytest.approx(4, rel=0.05)


def test_the_layer_is_named_where_layers_are_timed(judge):
    def edit(record):
        for layer in (2, 3):
            ms = 1 + 4 * ((record["tp_rank"], layer) == (1, 3))
            record["regions"][f"L{layer}.mlp"] = {"count": 1, "total_ms": ms, "self_ms": ms}

    verdict = judge(slow_mlp(1), edit=edit)[2]
    assert (verdict["region"], verdict["layer"]) == ("layer.mlp", "L3.mlp")


@pytest.mark.parametrize(("plant", "on_host"), [(late_start(1), True), (slow_mlp(1), False)])
def test_the_advice_is_about_where_the_time_is_lost(tmp_path, plant, on_host):
    result = summary(write_jsonl(tmp_path / "a.jsonl", serve(60, ranks=2, plant=plant)))
    (advice,) = (each["advice"] for each in result["findings"] if each["kind"] == "late_rank")
    assert result["lateness"]["on_host"] is on_host
    assert ("GPU" in advice) is not on_host


def test_a_delay_before_the_step_is_not_put_down_to_a_region(judge):
    rank, basis, verdict = judge(late_start(0))
    assert (rank, basis, verdict["region"]) == (0, "collective_wait", None)
    assert "before the step" in verdict["explanation"]


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_names_none(judge, seed):
    assert judge(seed=seed, noise=0.3, ranks=4)[:2] == (None, "collective_wait")


def test_lateness_must_be_consistent_and_material(judge):
    assert judge(slow_mlp(1, 50, lambda number: number % 3 == 0))[0] is None
    assert judge(slow_mlp(1, 0.1), noise=0)[0] is None
    assert judge(slow_mlp(0, 1.5), clock="host")[0] is None
    assert judge(slow_mlp(0, 20), clock="host")[0] == 0


@pytest.mark.parametrize(
    ("waits", "clock", "late"),
    [((0.4, 0.35), "host", None), ((0.4, 0.02), "host", 0), ((0.4, 0.35), "cuda", 0)],
)
def test_ranks_on_cpus_that_all_wait_for_one_are_not_late_by_less(tmp_path, waits, clock, late):
    folder = write_launch(tmp_path, serve(60, ranks=2, clock=clock, plant=slow_mlp(0, 3)))
    for rank, share in enumerate(waits):
        sample = {"run": RUN, "host": "node-a", "pid": 90 + rank, "role": "worker", "dp_rank": 0}
        sample |= {"tp_rank": rank, "pp_rank": 0, "time_unix_us": START_US, "monotonic_us": 1}
        sample |= {"period_us": 10**6, "cpu_wait_us": round(share * 10**6)}
        write_jsonl(folder / f"host-node-a-{90 + rank}.jsonl", [sample])
    assert summary(folder)["late_rank"] == late


def test_a_rank_that_becomes_late_near_the_end_is_named(judge):
    rank, _, verdict = judge(slow_mlp(1, when=lambda number: number >= 300), steps=400)
    assert (rank, verdict["region"]) == (1, "layer.mlp")
    assert "from about step 300 to 399" in verdict["explanation"]


def test_ranks_that_are_late_in_turn_are_not_taken_for_healthy(judge):
    def plant(step):
        step.ms[step.number // 50]["layer.mlp"] += 4 + step.number // 50

    rank, _, verdict = judge(plant, steps=100)
    assert rank == 1
    assert "Other ranks late for some or all of the run: 1." in verdict["explanation"]


@pytest.mark.parametrize("late", [0, 1])
def test_without_the_all_reduce_arrival_tells(judge, late):
    rank, basis, verdict = judge(late_start(late), hidden=["tp.all_reduce"])
    assert (rank, basis, verdict["cost_ms"]) == (late, "arrival", pytest.approx(4, abs=0.02))


def test_arrival_does_not_vouch_for_the_inside_of_a_forward(judge):
    rank, basis, verdict = judge(slow_mlp(1), hidden=["tp.all_reduce"])
    assert (rank, basis) == (None, "arrival")
    assert "cannot be seen" in verdict["explanation"]


def test_a_scaled_all_reduce_is_not_judged(judge):
    def edit(record):
        record["regions"]["tp.all_reduce"] |= {"count": 64, "timed_count": 4}

    assert judge(slow_mlp(1), edit=edit)[:2] == (None, "arrival")


def enters_late(record, ms, device_idle_ms):
    if record["tp_rank"] == 1:
        record["metadata"]["time_unix_us"] += round(1000 * ms)
        record["metadata"]["device_gap_us"] += round(1000 * device_idle_ms)


@pytest.mark.parametrize("hidden", [[], ["tp.all_reduce"]])
def test_entering_late_is_harmless_while_the_device_has_work(judge, hidden):
    rank, _, verdict = judge(edit=lambda record: enters_late(record, 4, 0), hidden=hidden)
    assert (rank, verdict["cost_ms"]) == (None, None)
    assert [r["late_ms"] for r in verdict["ranks"] if r["basis"] == "arrival"] == [-4, 4]
    assert ("its device does not wait" in verdict["explanation"]) == bool(hidden)


def test_entering_late_costs_what_the_device_waits(judge):
    rank, basis, verdict = judge(edit=lambda r: enters_late(r, 4, 1.5), hidden=["tp.all_reduce"])
    assert (rank, basis, verdict["cost_ms"]) == (1, "arrival", pytest.approx(1.5, abs=0.02))


@pytest.mark.parametrize(("enters_ms", "prepares_ms"), [(4, 0), (0, 4)])
def test_a_device_that_waits_while_its_batch_is_prepared_is_late(judge, enters_ms, prepares_ms):
    def edit(record):
        enters_late(record, enters_ms, 0)
        if record["tp_rank"] == 1:
            record["regions"]["step.execute"]["total_ms"] += 3
            record["regions"]["step.execute"]["self_ms"] += 3
            record["regions"]["step.execute"]["host_ms"] += prepares_ms

    rank, basis, verdict = judge(edit=edit, hidden=["tp.all_reduce"])
    assert (rank, basis, verdict["cost_ms"]) == (1, "arrival", pytest.approx(3, abs=0.02))


def test_a_slow_region_is_named_though_the_host_is_harmlessly_late_too(judge):
    verdict = judge(slow_mlp(1), edit=lambda record: enters_late(record, 4, 0))[2]
    assert (verdict["tp_rank"], verdict["region"]) == (1, "layer.mlp")


def test_without_the_device_s_gaps_no_gpu_rank_is_named_by_arrival(judge):
    def edit(record):
        del record["metadata"]["device_gap_us"]

    assert judge(late_start(1), edit=edit, hidden=["tp.all_reduce"])[:2] == (None, None)


def test_on_a_cpu_entering_late_is_enough(judge):
    assert judge(late_start(1), clock="host", hidden=["tp.all_reduce"])[:2] == (1, "arrival")


@pytest.mark.parametrize("graph", ["full", "piecewise", None])
@pytest.mark.parametrize("extra_ms", [0, 4], ids=["healthy", "uneven"])
def test_an_all_reduce_beside_a_graph_replay_is_not_taken_for_all(judge, graph, extra_ms):
    def edit(record):
        record["metadata"]["graph"] = graph

    rank, basis, verdict = judge(slow_mlp(1, extra_ms), edit=edit)
    assert (rank, basis) == (None, "arrival")
    assert "cannot be seen" in verdict["explanation"]


def test_clocks_of_different_hosts_are_not_compared(judge):
    def edit(record):
        if record["tp_rank"] % 2:
            record["metadata"]["host"] = "node-b"
            record["metadata"]["time_unix_us"] += 500_000

    rank, basis, verdict = judge(edit=edit, hidden=["tp.all_reduce"])
    assert (rank, basis) == (None, None)
    assert "Cannot tell" in verdict["explanation"]
    rank, basis, verdict = judge(edit=edit, hidden=["tp.all_reduce"], ranks=4)
    assert (rank, basis) == (None, "arrival")
    assert "different hosts were not compared" in verdict["explanation"]
    assert judge(slow_mlp(1), edit=edit)[:2] == (1, "collective_wait")


@pytest.mark.parametrize("key", ["pp_rank", "dp_rank"])
def test_other_stages_and_engines_are_no_peers(judge, key):
    def edit(record):
        record["metadata"][key], record["tp_rank"] = record["tp_rank"], 0

    assert judge(late_start(1), edit=edit)[:2] == (None, None)


def test_one_rank_or_a_few_steps_cannot_tell(judge):
    assert judge(ranks=1)[:2] == judge(slow_mlp(1), steps=3)[:2] == (None, None)


def test_narrowing_to_one_rank_keeps_the_verdict(judge):
    assert judge(slow_mlp(1), "--rank", "0")[0] == 1


def gpus(tmp_path, usual_reasons=(), **faults):
    folder = write_launch(tmp_path, serve(20, ranks=4))
    for rank in range(4):
        sample = {"run": RUN, "host": "node-a", "tp_rank": rank, "pp_rank": 0, "dp_rank": 0}
        sample |= {"uuid": f"GPU-{rank}", "name": "H100", "sm_clock_mhz": 1980 - 15 * rank}
        sample |= {"utilization_percent": 95, "throttle_reasons": usual_reasons} | (
            faults if rank == 2 else {}
        )
        samples = [sample | {"time_unix_us": START_US + n * 10**6} for n in range(10)]
        write_jsonl(folder / f"gpu-node-a-{90 + rank}.jsonl", samples)
    return [each["text"] for each in summary(folder)["findings"] if each["kind"] == "gpu"]


def test_a_throttled_gpu_is_named_by_uuid(tmp_path):
    assert gpus(tmp_path, throttle_reasons=["hw_thermal"]) == [
        "GPU-2 (rank 2 on node-a) is throttled (hw_thermal) for 100% of its busy time."
    ]


def test_a_gpu_slower_than_its_peers_is_named_by_uuid(tmp_path):
    assert gpus(tmp_path, sm_clock_mhz=1200) == [
        "GPU-2 (rank 2 on node-a) is slower than its peers (1200 MHz against 1965)."
    ]


def test_the_power_cap_counts_only_with_a_lower_clock_than_the_peers(tmp_path):
    assert gpus(tmp_path, ["power_cap"]) == []
    assert gpus(tmp_path, throttle_reasons=["power_cap"], sm_clock_mhz=1850) == []
    (text,) = gpus(tmp_path, ["power_cap"], sm_clock_mhz=1500)
    assert text.startswith("GPU-2 (rank 2 on node-a) is throttled (power_cap)")


def test_on_rocm_the_lack_of_readings_is_said(tmp_path):
    folder = write_launch(tmp_path, serve(20), gpu_name="AMD Instinct MI300X")
    assert "no clocks, throttling or ECC" in command("summary", folder, "--details").stdout


@pytest.mark.parametrize(
    "harmless",
    [
        {},
        {"sm_clock_mhz": 345, "utilization_percent": 0},
        {"sm_clock_mhz": 1410, "name": "A100"},
        {"sm_clock_mhz": None, "throttle_reasons": None},
    ],
)
def test_healthy_idle_and_unlike_gpus_are_not_named(tmp_path, harmless):
    assert gpus(tmp_path, **harmless) == []
