"""The causes of slow tokens in summary, compare and stalls, on a simulated engine."""

import json

import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.workload import START_US, command, stall, summary, write_jsonl
from vllm_probe.causes import CAUSES
from vllm_probe.wording import iso_time

CASES = {
    "prefill_interference": (planted.LONG_PROMPTS, "Try --max-num-batched-tokens"),
    "preemption": (planted.FEW_BLOCKS, "--kv-cache-dtype fp8"),
    "queueing": (planted.FEW_SEQS, "(now 2)"),
    "host_contention": (planted.BUSY_HOST, "cores of its own"),
    "gap": (planted.STOPPED_WORKER, "SIGSTOP"),
}


def problems(result):
    return [finding for finding in result["findings"] if finding["problem"]]


@pytest.mark.parametrize("overlap", [0, 0.9])
@pytest.mark.parametrize("kind", CASES)
def test_a_planted_cause_is_the_first_finding_and_latency_is_the_clients(kind, overlap, tmp_path):
    knobs, advised = CASES[kind]
    served = simulate(tmp_path, overlap=overlap, **knobs)
    result = summary(served.folder)
    first = problems(result)[0]
    assert (first["kind"], result["verdict"]) == (kind, CAUSES[kind].headline)
    assert advised in first["advice"]
    assert first["evidence"]
    assert result["scheduler"]["preemptions"] == served.preemptions
    for key, share in (("p50_ms", 0.5), ("p99_ms", 0.99)):
        assert result["inter_token"][key] == pytest.approx(served.inter_token_ms(share), abs=0.01)
        assert result["first_token"][key] == pytest.approx(served.first_token_ms(share), abs=0.01)
    total_ms = result["engine_time"].pop("total_ms")
    assert sum(result["engine_time"].values()) == pytest.approx(total_ms)


@pytest.mark.parametrize(
    "knobs", [{}, {"dp": 2}, {"drafts": 3}, {"overlap": 0.9}, {"cold_ms": 900}]
)
def test_a_healthy_run_is_called_healthy(knobs, tmp_path):
    folder = simulate(tmp_path, **knobs).folder
    assert problems(summary(folder)) == []
    assert command("summary", folder).stdout.startswith(
        "Healthy: nothing held tokens up for long.\n"
    )


def test_the_verdict_comes_first_then_latency_then_causes(tmp_path):
    text = command("summary", simulate(tmp_path, **planted.LONG_PROMPTS).folder, "--details").stdout
    parts = ("New prompts hold up", "between tokens", "A prefill of 6,0", "Try --max", "Phases")
    assert [text.index(part) for part in parts] == sorted(map(text.index, parts))


def test_the_first_releases_records_show_prefill_interference(tmp_path):
    served = simulate(tmp_path, old=True, **planted.LONG_PROMPTS)
    result = summary(served.folder)
    assert problems(result)[0]["kind"] == "prefill_interference"
    assert (result["inter_token"]["estimated"], result["first_token"]) == (True, None)
    for key, share in (("p50_ms", 0.5), ("p99_ms", 0.99)):
        assert result["inter_token"][key] == pytest.approx(served.inter_token_ms(share), rel=0.05)


def test_an_old_healthy_run_says_what_it_cannot_show(tmp_path):
    verdict = summary(simulate(tmp_path, old=True).folder)["verdict"]
    assert verdict.startswith("Healthy, as far as this input shows.")
    assert all(name in verdict for name in ("queue", "preemptions", "a CPU", "API server"))


@pytest.mark.parametrize("old", [False, True])
def test_one_gap_between_decode_steps_is_not_averaged_away(old, tmp_path):
    result = summary(simulate(tmp_path, old=old, requests=400, **planted.GAP).folder)
    assert "no forward ran for 3.00 s" in problems(result)[0]["text"]
    assert result["longest_steps"][0]["cause"] == "gap"
    assert result["bound"]["verdict"] == "device"


def test_a_throttled_container_is_told_from_a_busy_host(tmp_path):
    first = problems(summary(simulate(tmp_path, throttled=True, **planted.BUSY_HOST).folder))[0]
    assert "CPU limit" in first["text"]
    assert "resources.limits.cpu" in first["advice"]


def test_a_period_inside_one_long_step_shows_that_step(tmp_path):
    folder = simulate(tmp_path, pause=("forward", 2.0, 4.0)).folder
    since, until = (iso_time(START_US + s * 1_000_000)[11:19] for s in (3, 5))
    result = summary(folder, "--since", since, "--until", until)
    assert result["records"] == 1
    assert result["inter_token"]["max_ms"] == pytest.approx(4000, rel=0.01)


@pytest.mark.parametrize(("first_step", "cause"), [(0, "cold"), (5000, "slow_forward")])
def test_only_a_launchs_start_is_cold(first_step, cause, tmp_path):
    folder = simulate(tmp_path, first_step=first_step, cold_ms=2000).folder
    write_jsonl(folder / "stalls-node-a-90.jsonl", [stall("slow_forward", first_step)])
    result = summary(folder)
    assert result["longest_steps"][0]["cause"] == cause
    assert (result["slowest"][0]["cause"] == "cold") == (cause == "cold")


def test_unlike_runs_are_not_pooled_silently(tmp_path):
    fast = simulate(tmp_path).folder
    slow = simulate(tmp_path, run="20260102T040405Z-0123abcd", step_ms=48).folder
    result = summary(fast, slow)
    assert problems(result)[0]["kind"] == "unlike_runs"
    assert [row["run"] for row in result["by_run"]] == [slow.name, fast.name]


def test_a_period_without_detail_forwards_says_so(tmp_path):
    visibility = {"mode": "eager", "visible": ["layer.mlp"], "hidden": [], "advice": []}
    folder = simulate(tmp_path, first_step=130, requests=1).folder
    launch = json.loads((folder / "launch.json").read_text())
    write_jsonl(folder / "launch.json", [launch | {"visibility": visibility}])
    text = command("summary", folder, "--details").stdout
    assert "No decode forward here was timed in detail" in text
    assert "attributed" not in text


def test_a_launch_that_stands_still_is_called_stuck(tmp_path):
    folder = simulate(tmp_path).folder
    worker = {"role": "worker", "host": "node-a", "pid": 90, "tp_rank": 0}
    waiting = [{"process": worker, "suspended": True, "no_step_seconds": 24.2}]
    beat = {"run": folder.name, "host": "node-a", "pid": 1, "time_unix_us": START_US + 10**8}
    write_jsonl(folder / "heartbeat.json", [beat | {"waiting": waiting}])
    first = problems(summary(folder))[0]
    assert first["text"].startswith("No step has finished for 24 s")
    assert "kill -CONT 90" in first["advice"]
    assert "No step has finished for 24 s" in command("explain", folder).stdout


@pytest.mark.parametrize(
    ("kind", "change", "figure"),
    [
        ("prefill_interference", {"max_num_batched_tokens": 1024}, ("inter_token", "max_ms")),
        ("preemption", {"kv_tokens": 512}, ("first_token", "p99_ms")),
        ("queueing", {"max_num_seqs": 32}, ("first_token", "p99_ms")),
    ],
)
def test_compare_shows_what_following_the_advice_gained(kind, change, figure, tmp_path):
    knobs = CASES[kind][0]
    base, new = simulate(tmp_path / "a", **knobs), simulate(tmp_path / "b", **knobs | change)
    result = json.loads(command("compare", base.folder, new.folder, "--json").stdout)
    name, key = figure
    assert result["new"][name][key] < 0.5 * result["base"][name][key]
    assert result["base"]["findings"][0]["kind"] == kind
    assert result["base"]["inter_token"]["p99_ms"] == pytest.approx(base.inter_token_ms(0.99))


def test_compare_blames_a_busy_host_and_no_layer(tmp_path):
    base = simulate(tmp_path / "a", requests=200).folder
    busy = simulate(tmp_path / "b", requests=200, **planted.BUSY_HOST).folder
    done = command("compare", base, busy, "--fail-above", 5, status=2)
    assert "its worker waited for a CPU for 50% of the time" in done.stdout
    assert "Regression" not in done.stdout
    assert "host was busy" in done.stderr
    slower = simulate(tmp_path / "c", requests=200, step_ms=16).folder
    assert "Regression" in command("compare", base, slower, "--fail-above", 5, status=1).stdout


def test_stalls_files_a_long_prefill_under_the_prefill_and_not_its_stack(tmp_path):
    folder = simulate(tmp_path, long_every=60).folder
    step = summary(folder)["longest_steps"][0]
    seen = stall("slow_forward", step["step"], time_unix_us=step["time_unix_us"], where="mlp.py:9")
    write_jsonl(folder / "stalls-node-a-90.jsonl", [seen])
    held_up = f"a prefill of 6,000 tokens held up {step['streams']} decoding requests"
    text = command("stalls", folder).stdout
    assert held_up in text
    assert "mlp.py" not in text
    assert summary(folder)["slowest"][0]["explanation"] == held_up


@pytest.mark.parametrize(
    ("options", "places"),
    [
        (("--since", "03:04:08"), ["late.py:1"]),
        (("--until", "2026-01-02T03:04:06"), ["early.py:1"]),
        (("--since", "1h"), ["early.py:1", "late.py:1"]),
    ],
)
def test_stalls_takes_the_times_that_summary_takes(options, places, tmp_path):
    folder = simulate(tmp_path).folder
    early = stall("event_loop", where="early.py:1")
    late = stall("event_loop", where="late.py:1", time_unix_us=START_US + 2_900_000)
    write_jsonl(folder / "stalls-node-a-90.jsonl", [early, late])
    rows = json.loads(command("stalls", folder, *options, "--json").stdout)["rows"]
    assert [row["where"] for row in rows] == places
