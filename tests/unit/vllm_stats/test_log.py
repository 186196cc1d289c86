"""A plain log, from a server without the probe."""

import gzip
import json

import pytest

from tests.unit.analysis import shapes
from tests.unit.analysis.workload import command
from tests.unit.vllm_stats.made_up import (
    BEGAN_S,
    CASES,
    READY_S,
    Moment,
    answer,
    first_problem,
    line,
    load_lines,
    start_lines,
    write_log,
)
from vllm_probe.analysis.vllm_stats import log as plain_log

HEALTHY, FULL, FEW = (CASES[name][0] for name in ("healthy", "full cache", "few sequences"))
OOM = [
    "EngineCore encountered a fatal error.",
    "Traceback (most recent call last):",
    '  File "/venv/site-packages/vllm/v1/worker/gpu_worker.py", line 9, in execute_model',
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
]


@pytest.fixture
def of_lines(tmp_path):
    def summary(lines, *options):
        (path := tmp_path / "server.log").write_text("\n".join([*lines, ""]))
        return answer("summary", path, *options)

    return summary


@pytest.mark.parametrize("name", CASES)
def test_each_case_gives_its_finding_and_limit(name, tmp_path):
    moments, kind, limit = CASES[name]
    flags = {"max_num_seqs": 16} if limit == "max_num_seqs" else {}
    result = answer("summary", write_log(tmp_path / "a.log", moments, **flags))
    assert (first_problem(result), result["scheduler"]["limit"]) == (kind, limit)
    assert result["healthy"] is (None if kind is None else False)
    assert "Healthy" not in result["verdict"]
    assert result["first_token"] is None


def test_the_share_of_the_time_and_the_advice(tmp_path):
    result = answer("summary", write_log(tmp_path / "a.log", HEALTHY + FEW, max_num_seqs=16))
    assert result["scheduler"]["limit_share"] == 0.5
    (change,) = result["findings"][0]["changes"]
    assert (change["flag"], change["now"], change["value"]) == ("--max-num-seqs", 16, 64)
    assert result["findings"][0]["cost_s"] == 10 * sum(each.waiting for each in FEW)


@pytest.mark.parametrize(
    ("running", "listed", "limit"),
    [(256, True, "max_num_seqs"), (48, True, "other"), (48, False, "max_num_seqs")],
)
def test_an_unlisted_max_num_seqs_can_only_be_a_default(of_lines, running, listed, limit):
    lines = start_lines() * listed + load_lines([Moment(running, 30)] * 5)
    assert of_lines(lines)["scheduler"]["limit"] == limit


def test_start_up_and_its_phases(of_lines):
    bogus = line(BEGAN_S + 30, "Model loading took 9.5 GiB memory and 14000.0 seconds")
    lines = start_lines()
    startup = of_lines([*lines[:3], bogus, *lines[3:]])["startup"]
    phases_s = {"set_up": 18, "weights": 12, "compile": 25, "graphs": 6, "warm_up": 10}
    assert startup["phases_s"] == phases_s | {"api_server": 8, "other": 1}
    assert startup["total_s"] == 80


def test_a_start_across_the_new_year(of_lines):
    began_s = 1_767_225_570
    lines = start_lines(began_s) + load_lines(FULL, began_s + 80)
    result = of_lines(lines)
    assert (result["startup"]["total_s"], result["period"]["seconds"]) == (80, 120)


def test_the_old_engines_line(of_lines):
    text = (
        "Avg prompt throughput: 90.0 tokens/s, Avg generation throughput: 400.0 tokens/s, Running: "
        "20 reqs, Swapped: 2 reqs, Pending: 9 reqs, GPU KV cache usage: 60.0%, CPU KV cache usage: "
        "1.0%."
    )
    state = of_lines([f"INFO 03-04 05:00:{5 * n:02} metrics.py:3] {text}" for n in range(9)])
    assert (state["scheduler"]["limit"], state["scheduler"]["max_waiting"]) == ("kv_cache", 11)
    assert state["scheduler"]["max_kv_usage"] == 0.6


def test_the_newest_line_has_fields_in_between(of_lines):
    more = "Deferred: 20 reqs, Finished: 4 reqs, KV fetch: 0 waiting to start, 20 in progress, GPU"
    lines = [each.replace("GPU", more) for each in load_lines([Moment(16, 20)] * 4)]
    result = of_lines(start_lines(max_num_seqs=16) + lines)
    assert (result["scheduler"]["limit"], result["findings"][0]["changes"]) == ("other", [])


def test_slow_paths_are_facts_with_advice(of_lines):
    warnings = [
        "Using default MoE config. Performance might be sub-optimal! Config file not found at x",
        "Detected that the model can run with awq_marlin, however you specified quantization=awq "
        "explicitly, so forcing awq.",
        "Triton kernel JIT compilation during inference: a_kernel.",
    ]
    lines = start_lines(enforce_eager=True) + [line(READY_S, w, "WARNING") for w in warnings]
    result = of_lines(lines + load_lines(HEALTHY))
    found = [each for each in result["findings"] if each["kind"] == "slow_path"]
    assert len(found) == 4
    assert all(each["advice"] for each in found)
    assert first_problem(result) is None


def test_the_newest_start_is_judged_and_times_reach_the_others(of_lines):
    later_s = BEGAN_S + 600
    lines = start_lines(max_num_seqs=16) + load_lines(FEW)
    lines += start_lines(later_s, max_num_seqs=64) + load_lines(HEALTHY, later_s + 80)
    newest = of_lines(lines)
    assert first_problem(newest) is None
    assert "Requests wait in the queue" in newest["findings"][0]["text"]
    assert first_problem(of_lines(lines, "--until", "05:05")) == "queueing"
    assert first_problem(of_lines(lines, "--since", "1m")) is None


def test_a_death_comes_first(of_lines):
    ended = [line(READY_S + 130, text, "ERROR") for text in OOM]
    result = of_lines(start_lines() + load_lines(FULL) + ended)
    assert [each["kind"] for each in result["findings"][:2]] == ["crash", "preemption"]


def test_requests_that_run_and_give_nothing_are_stuck(of_lines):
    still = Moment(requests=0, between_s=1e9)
    found = of_lines(load_lines(HEALTHY + [still] * 15))["findings"]
    assert [each["kind"] for each in found] == ["crash", "stuck"]
    assert first_problem(of_lines(load_lines(HEALTHY + [still] * 15 + HEALTHY))) is None


@pytest.mark.parametrize(
    ("moments", "kind", "limit"),
    [
        (
            [Moment(256, 240, 0.4, prompt_tokens=9000, between_s=0.2)] * 3,
            "queueing",
            "max_num_seqs",
        ),
        ([Moment(0, 22, 0, requests=0)] * 20, "stuck", "other"),
        ([Moment(2, requests=0, between_s=5)] * 5, "unexplained", None),
    ],
)
def test_a_default_limit_a_queue_that_never_starts_and_a_crawl(of_lines, moments, kind, limit):
    result = of_lines(load_lines(moments))
    assert (first_problem(result), result["scheduler"]["limit"]) == (kind, limit)


def test_a_hint_about_eager_mode_is_not_eager_mode(of_lines):
    hint = "Capturing cudagraphs. To run the model in eager mode, set 'enforce_eager=True' or use"
    assert of_lines([line(BEGAN_S, hint), *load_lines(HEALTHY)])["findings"] == []


def test_lines_that_are_cut_down_or_out_of_order(of_lines):
    lines = load_lines(FULL)
    cut = of_lines(["Running:" + each.partition("Running:")[2] for each in lines])
    assert (cut["scheduler"]["limit"], cut["output_tokens_per_second"]) == ("kv_cache", None)
    rates = [of_lines(own)["output_tokens_per_second"] for own in (lines, lines[6:] + lines[:6])]
    assert rates[0] == rates[1]


def test_pods_and_engines_in_one_log_stay_apart(tmp_path):
    pods = {"a": HEALTHY, "b": FULL, "c": HEALTHY}
    own = ([f"[pod/{pod}/vllm] {each}" for each in load_lines(pods[pod])] for pod in pods)
    (path := tmp_path / "pods.log").write_text("\n".join(map("\n".join, zip(*own, strict=True))))
    replicas = answer("fleet", path)["replicas"]
    assert [(each["name"], each["limit"]) for each in replicas[:2]] == [
        ("b/vllm", "kv_cache"),
        ("a/vllm", None),
    ]
    path.write_text("\n".join(load_lines(HEALTHY) + load_lines(FULL, engine=1)))
    assert answer("summary", path)["verdict"].startswith("On pods.log engine=1: The KV cache")


SAVED = {
    "docker": lambda lines: shapes.text(shapes.docker(lines)),
    "cri": lambda lines: shapes.text(shapes.cri(lines)),
    "gcloud": lambda lines: json.dumps(shapes.gcloud(lines), indent=2),
    "newest first": lambda lines: shapes.text(lines[::-1]),
    "windows": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
    "each line twice": lambda lines: shapes.text(lines[:7] + sorted(lines[7:] * 2)),
}


@pytest.mark.parametrize("shape", SAVED)
def test_a_log_as_people_save_it(shape, of_lines, tmp_path):
    lines = start_lines(max_num_seqs=16) + load_lines(FEW)
    saved = SAVED[shape](lines)
    (path := tmp_path / "saved").write_bytes(saved.encode() if isinstance(saved, str) else saved)
    assert answer("summary", path) == of_lines(lines)


def test_standard_input(tmp_path):
    path = write_log(tmp_path / "a.log", FULL)
    assert answer("summary", "-", stdin=path.read_bytes()) == answer("summary", path)
    assert "the log standard input" in command("summary", "-", stdin=path.read_bytes()).stdout


def test_a_sample_of_a_long_log_gives_the_whole_ones_figures(tmp_path, monkeypatch):
    path = write_log(tmp_path / "a.log", (HEALTHY[:1] + FEW[:2]) * 7000, max_num_seqs=16)
    whole = answer("summary", path, "--since", "30d")
    monkeypatch.setattr(plain_log, "_ALL_READINGS", 100)
    sampled = answer("summary", path)
    assert "a sample of its lines" in sampled["notes"][0]
    assert not whole["notes"]
    cost_s = sampled["findings"][0]["cost_s"]
    assert cost_s == pytest.approx(whole["findings"][0]["cost_s"], rel=0.05)


def test_explain_points_to_summary_only_if_the_load_shows_a_problem(tmp_path):
    for moments, points in ((FULL, True), (HEALTHY, False)):
        path = write_log(tmp_path / "a.log", moments)
        assert ("vllm-probe summary" in command("explain", path).stdout) == points
        assert (
            any("vllm-probe summary" in each for each in answer("explain", path)["advice"])
            == points
        )


def test_top_and_compare(tmp_path):
    bad = write_log(tmp_path / "bad.log", FEW, max_num_seqs=16)
    good = write_log(tmp_path / "good.log", HEALTHY, max_num_seqs=64)
    assert "--max-num-seqs 64 (now 16)" in command("top", bad).stdout
    assert command("top", good).stdout.startswith("No problem shows, but")
    result = answer("compare", good, bad)
    assert result["verdict"].startswith("New: Requests wait in the queue")
    assert [(d["name"], d["base"], d["new"]) for d in result["differences"]] == [
        ("max_num_seqs", 64, 16)
    ]
    assert "cannot judge" in command("compare", good, bad, "--fail-above", 5, status=2).stderr


def test_no_secret_of_the_flags_is_shown(tmp_path):
    path = write_log(tmp_path / "a.log", FULL)
    command("report", path, "-o", page := tmp_path / "page.html")
    shown = [command("summary", path, option).stdout for option in ("--details", "--json")]
    assert "hunter2" not in "".join([*shown, page.read_text()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--since", "2020-01-01T00:00:00", "--until", "2020-01-02T00:00"), "runs from 03-04"),
        (("--phase", "decode"), "no phases or ranks"),
        (("--label", "pod=a"), "Prometheus"),
    ],
)
def test_options_that_cannot_apply(tmp_path, options, message):
    path = write_log(tmp_path / "a.log", FULL)
    assert message in command("summary", path, *options, status=2).stderr
