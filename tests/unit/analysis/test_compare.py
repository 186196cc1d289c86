import json
import random

import pytest

from tests.unit.analysis.workload import (
    as_older_tools_wrote,
    command,
    serve,
    summary,
    write_jsonl,
    write_launch,
    write_lines,
)

TRAFFIC = {"noise": 0.05, "batches": (1, 8, 32), "contexts": (100, 1500), "prefill_every": 25}


@pytest.fixture
def gate(tmp_path):
    def gate(base, new, status=0):
        paths = write_jsonl(tmp_path / "a.jsonl", base), write_jsonl(tmp_path / "b.jsonl", new)
        return json.loads(
            command("compare", *paths, "--fail-above", 5, "--json", status=status).stdout
        )

    return gate


def slower(region, factor, share=1.0):
    rng = random.Random(7)

    def plant(step):
        if rng.random() < share:
            for own in step.ms:
                own[region] *= factor

    return plant


def named(result):
    return {row["region"] for row in result["regressions"]}


@pytest.mark.parametrize("region", ["layer.mlp", "tp.all_reduce", "step.sample"])
def test_ten_percent_in_one_region_is_found_and_named(gate, region):
    server = TRAFFIC | {"steps": 600, "detail_every": 8}
    result = gate(serve(**server), serve(**server, seed=1, plant=slower(region, 1.1)), status=1)
    assert named(result) == {region}
    found = next(row for row in result["regressions"] if row["phase"] == "decode")
    assert found["statistic"] == "mean"
    assert 2.5 < found["low_percent"] < 10 < found["high_percent"] < 15


def test_a_slowdown_on_one_rank_is_not_blamed_on_the_others_wait(gate):
    def plant(step):
        step.ms[1]["layer.mlp"] *= 1.1

    server = {"steps": 100, "ranks": 2, "noise": 0.01}
    assert named(gate(serve(**server), serve(**server, seed=1, plant=plant), 1)) == {"layer.mlp"}


@pytest.mark.parametrize(
    ("factors", "alike"), [((1.3, 1.3, 1.3), True), ((1.3, 1, 1), False), ((3, 1.1, 1.1), False)]
)
def test_regions_that_slow_alike_point_to_a_common_cause(gate, tmp_path, factors, alike):
    def plant(step):
        regions = ("layer.mlp", "layer.full_attn", "layer.input_norm")
        for region, factor in zip(regions, factors, strict=True):
            step.ms[0][region] *= factor

    assert gate(serve(100), serve(100, plant=plant), status=1)["slowed_alike"] == alike
    text = command("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl").stdout
    assert ("Look for a common cause" in " ".join(text.split())) == alike


def test_without_layers_the_slowdown_goes_to_the_innermost_region_there_is(gate):
    server = TRAFFIC | {"detail_every": 0}
    result = gate(serve(**server), serve(**server, seed=1, plant=slower("layer.mlp", 1.3)), 1)
    assert named(result) == {"model.forward"}


@pytest.mark.parametrize(("factor", "share", "noise"), [(1.1, 0.04, 0.005), (3, 0.025, 0.05)])
def test_a_slowdown_in_the_tail_alone_is_found_and_named(gate, factor, share, noise):
    server = {"steps": 1500, "noise": noise, "batches": (4, 16)}
    new = serve(**server, seed=1, plant=slower("layer.mlp", factor, share))
    [found] = gate(serve(**server), new, status=1)["regressions"]
    assert (found["region"], found["statistic"][0]) == ("layer.mlp", "p")


def noisy_neighbour(seed):
    """Times that wander and have a heavy tail, as on a shared machine."""
    rng, level = random.Random(seed), 0.0

    def plant(step):
        nonlocal level
        level = 0.95 * level + rng.gauss(0, 0.02)
        spike = rng.paretovariate(2) if rng.random() < 0.03 else 1
        step.ms[0] = {name: ms * (1 + level) * spike for name, ms in step.ms[0].items()}

    return plant


@pytest.mark.parametrize("seed", range(4))
def test_two_samples_of_one_workload_pass(gate, seed):
    base, new = (
        serve(800, **TRAFFIC, detail_every=16, seed=n, plant=noisy_neighbour(n))
        for n in (seed, seed + 100)
    )
    result = gate(base, new)
    assert (result["comparable"], result["regressions"]) == (True, [])


def test_one_burst_is_a_stall_and_no_regression(gate):
    def burst(step):
        step.ms[0]["layer.mlp"] += 100 * (500 <= step.number < 520)

    result = gate(serve(1001, noise=0.01), serve(1001, noise=0.01, seed=1, plant=burst))
    assert result["interval"]["split_ms"]["stalls"] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    "heavier",
    [{"batches": (1, 8, 32, 32, 32, 32, 33, 90)}, {"contexts": (900, 4000)}, {"prefill_every": 3}],
)
def test_other_traffic_is_no_regression(gate, heavier):
    result = gate(serve(500, **TRAFFIC), serve(500, **TRAFFIC | heavier, seed=1))
    assert result["regressions"] == []
    assert result["interval"]["split_ms"]["same_shape"] == pytest.approx(0, abs=0.15)


def test_lighter_traffic_does_not_hide_a_regression(gate):
    lighter = serve(400, batches=(8, 8, 8, 64), noise=0.02, plant=slower("layer.mlp", 1.1))
    result = gate(serve(400, batches=(8, 64, 64, 64), noise=0.02, seed=1), lighter, status=1)
    assert result["interval"]["change_ms"] < 0
    assert named(result) == {"layer.mlp"}


def test_the_change_in_the_interval_is_split_into_its_causes(gate):
    def plant(step):
        step.ms[0]["layer.mlp"] += 1
        step.gap_ms = 1.5 + 50 * (step.number == 30)
        step.ms[0]["step.execute"] += 150 * (step.number == 60)

    result = gate(serve(101, batches=(8,)), serve(101, batches=(8,), plant=plant), status=1)
    interval = result["interval"]
    assert (interval["base"]["p50_ms"], interval["base"]["p99_ms"]) == (11, 11)
    assert (interval["new"]["p50_ms"], interval["new"]["p99_ms"]) == (12.5, 63.5)
    expected = {
        "same_shape": 1,
        "batch_mix": 0,
        "gaps": 0.5,
        "stalls": 2,
        "same_shape_or_mix": None,
    }
    assert interval["split_ms"] == pytest.approx(expected, abs=5e-3)
    assert interval["change_ms"] == 3.5


def waiting(us):
    return serve(101, plant=lambda step: step.metadata.update(sample_gap_us=us))


def test_the_wait_before_sampling_is_in_the_interval_and_in_its_gaps(gate, tmp_path):
    interval = gate(waiting(1000), waiting(5000))["interval"]
    assert [interval[side]["mean_ms"] for side in ("base", "new")] == [12, 16]
    assert [interval[side]["sample_gap_ms"] for side in ("base", "new")] == [1, 5]
    assert {key: ms for key, ms in interval["split_ms"].items() if ms} == {"gaps": 4}
    assert interval["change_ms"] == 4
    text = command("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl").stdout
    assert "model and sampling: 1.00 -> 5.00 ms." in text


def test_a_wait_that_only_one_input_records_is_no_change(gate):
    result = gate(serve(101), waiting(5000))
    assert result["interval"]["change_ms"] == 0
    assert "Only one input records the wait" in result["notes"][0]


@pytest.mark.parametrize(("extra_ms", "part"), [(19, "same_shape"), (21, "stalls")])
def test_a_stall_is_what_summary_calls_a_slow_step(gate, tmp_path, extra_ms, part):
    def plant(step):
        step.ms[0]["step.sample"] += extra_ms * (step.number == 50)

    split = gate(serve(101), serve(101, plant=plant))["interval"]["split_ms"]
    assert {key: ms for key, ms in split.items() if abs(ms or 0) > 0.005} == pytest.approx(
        {part: extra_ms / 100}, abs=0.005
    )
    assert summary(tmp_path / "b.jsonl")["slow_steps"]["count"] == (part == "stalls")


def test_a_change_of_mix_is_shown_as_that(gate):
    interval = gate(serve(200, batches=(8,)), serve(200, batches=(8, 72)))["interval"]
    assert interval["split_ms"]["batch_mix"] == interval["change_ms"] == pytest.approx(4, abs=0.7)


@pytest.mark.parametrize("clock", ["cuda", "host"])
@pytest.mark.parametrize("every", [1, 7], ids=["whole", "sampled"])
def test_idle_time_and_unlogged_steps_are_no_part_of_the_interval(gate, clock, every):
    def idle(step):
        step.gap_ms = 9000 if step.phase == "prefill" else 1

    records = serve(200, prefill_every=10, clock=clock, plant=idle)[::every]
    assert gate(records, records)["interval"]["new"]["p99_ms"] == pytest.approx(11)


def test_detail_forwards_are_compared_only_with_detail_forwards(gate):
    def records(every):
        def plant(step):
            step.ms[0]["model.forward"] += 5 * (step.number < 16 or step.number % every == 0)

        return serve(300, detail_every=every, plant=plant)

    assert gate(records(128), records(2))["regressions"] == []


def test_timing_fewer_regions_does_not_make_their_parent_slower(gate):
    assert gate(serve(50), serve(50, hidden=["layer.mlp"]))["regressions"] == []


def test_an_older_tool_s_records_compare_with_each_other_and_with_new_ones(gate):
    def old(**server):
        return [as_older_tools_wrote(record) for record in serve(100, noise=0.02, **server)]

    assert named(gate(old(), old(seed=1, plant=slower("layer.mlp", 1.2)), 1)) == {"layer.mlp"}
    result = gate(old(), serve(100, noise=0.02, seed=1))
    assert result["comparable"]
    assert "no token counts" in result["notes"][0]


def test_timer_lines_compare(tmp_path):
    base, new = (
        write_lines(
            tmp_path / str(ms), [f"[BI100_PROFILE] moe.routed {ms}.00{n} ms" for n in range(9)]
        )
        for ms in (10, 11)
    )
    assert "moe.routed" in command("compare", base, new, "--fail-above", 5, status=1).stdout


def test_a_gate_that_cannot_judge_does_not_pass(gate):
    result = gate(serve(50, batches=(8,)), serve(50, batches=(200,)), status=2)
    assert not result["comparable"]
    assert result["interval"]["split_ms"]["same_shape_or_mix"] == 24


def test_the_text_opens_with_latency_and_lists_what_differs(tmp_path):
    base = write_launch(tmp_path / "a", serve(50), flags={"enforce_eager": False, "dtype": "auto"})
    new = write_launch(
        tmp_path / "b",
        serve(50, plant=slower("layer.mlp", 1.2)),
        flags={"enforce_eager": True, "dtype": "auto"},
        versions={"vllm": "0.36.0"},
    )
    lines = [" ".join(line.split()) for line in command("compare", base, new).stdout.splitlines()]
    assert lines[1] == "between tokens, p50 11.00 -> 11.81 ms (+7.4%) (estimate)"
    assert lines[5:7] == ["Interval between decoding steps", "p50 11.00 -> 11.81 ms (+7.4%)"]
    assert any("(MLP) layers (`layer.mlp`) in decode, 20.0% slower" in line for line in lines)
    assert {"version vllm 0.35.0 0.36.0", "flag enforce_eager false true"} <= set(lines)
    assert not any("dtype" in line for line in lines)
    command("compare", base, new, "--fail-above", 19, status=1)
    command("compare", base, new, "--fail-above", 21)
    command("compare", base, new, "--fail-above", "nan", status=2)
    command("compare", "-", "-", status=2)
