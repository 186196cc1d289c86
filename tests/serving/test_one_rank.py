"""vLLM 0.32 with a real model's weights. The tests run in order, and the later ones do damage."""

import json
import os
import shutil
import signal
import subprocess
import time
from statistics import median

import pytest

from tests.serving import checks
from tests.serving.server import SMOLLM, Server, probe_json, until
from vllm_probe.formats import layout

PROMPTS = ("The capital of France is", "def fibonacci(n):")


def greedy(server):
    answers = [server.complete(prompt, 12, logprobs=1)["choices"][0] for prompt in PROMPTS]
    return [(answer["text"], answer["logprobs"]["token_logprobs"]) for answer in answers]


@pytest.fixture(scope="module")
def unprofiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("off")
    off = {"BI100_PROFILE": 0, "BI100_PROFILE_MODE": "ignored"}
    with Server("0.32", folder, SMOLLM, *checks.CHUNKED, **off) as server:
        return server, greedy(server.ready()), {sample.name for sample in server.metrics()}


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    """A file system that a test can fill, where this user may mount one."""
    folder = tmp_path_factory.mktemp("on") / "vllm-probe"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], check=False)
    yield folder
    if os.path.ismount(folder):
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def server(unprofiled, small_disk):
    settings = {"BI100_PROFILE_DETAIL_EVERY": 2, "BI100_PROFILE_LOG_EVERY": 3}
    with Server("0.32", small_disk.parent, SMOLLM, *checks.CHUNKED, faults=True, **settings) as on:
        yield on.ready()


def test_off_leaves_no_trace(unprofiled):
    off, _, metric_names = unprofiled
    assert [path.name for path in off.cwd.iterdir()] == [off.log_path.name]
    assert "vllm-probe:" not in off.log
    assert not any(name.startswith("vllm_probe") for name in metric_names)


def test_output_and_vllms_metrics_are_the_same_on_and_off(server, unprofiled):
    _, answers, metric_names = unprofiled
    assert "Paris" in answers[0][0]
    assert greedy(server) == answers
    assert {s.name for s in server.metrics() if not s.name.startswith("vllm_probe")} == metric_names


def test_every_forward_is_reported_with_its_layers(server):
    responses, records = checks.mixed_traffic(server)
    checks.assert_every_forward_once(records, responses, [(0, 0, 0)])
    checks.assert_regions(records, checks.layer_counts(30))
    assert checks.unattributed_share(records) <= 0.15
    checks.assert_no_faults(server)


def test_a_thinned_log_has_no_gap_in_its_indexes(server):
    server.new_records(server.complete)
    logged = checks.logged_records(server)
    assert [record["forward_index"] for record in logged] == list(range(len(logged)))
    assert checks.steps(logged) == checks.steps(server.records())[::3]


def test_summary_counts_the_same_records(server):
    summary = probe_json("summary", server.directory)
    decodes = [r for r in server.records() if r["metadata"]["phase"] == "decode"]
    assert (summary["records"], summary["skipped"]) == (len(server.records()), 0)
    assert summary["phases"]["decode"]["count"] == len(decodes)


def test_a_delay_in_one_mlp_appears_there_and_nowhere_else(server):
    def self_times_ms():
        _, records = server.new_records(lambda: server.complete(tokens=13))
        regions = [r["regions"] for r in records[1:] if r["metadata"]["detail"]]
        return {name: median(each[name]["self_ms"] for each in regions) for name in regions[0]}

    before = self_times_ms()
    with server.fault(rank=0, do="sleep", seconds=0.5):
        after = self_times_ms()
    added = {name: after[name] - before[name] for name in before}
    assert added.pop("layer.mlp") == pytest.approx(500, rel=0.1)
    assert max(added.values()) < 50


def test_a_full_disk_loses_records_and_counts_them(server, small_disk):
    if not os.path.ismount(small_disk):
        pytest.skip("needs the right to mount a tmpfs")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(20 << 20))
    response, kept = server.new_records(lambda: server.complete(tokens=30))
    (small_disk / "filler").unlink()
    assert response["usage"]["completion_tokens"] == 30
    assert server.metric("vllm_probe_dropped_total", what="records") == 30 - len(kept) > 0
    assert len(server.new_records(server.complete)[1]) == 8


def test_a_deleted_folder_is_counted_and_made_again(server):
    def rows_in_the_open_file():
        server.new_records(lambda: server.complete(tokens=2))
        paths = layout.series_files(server.folder, layout.RECORDS)
        return sum(path.read_bytes().count(b"\n") for path in paths if path.suffix == ".jsonl")

    lost = until(rows_in_the_open_file, 30, "open file")
    lost += server.metric("vllm_probe_dropped_total", what="records")
    server.folder.rename(server.directory / "doomed")
    shutil.rmtree(server.directory / "doomed")
    assert len(server.new_records(server.complete)[1]) == 8
    assert server.metric("vllm_probe_dropped_total", what="records") == lost
    until((server.folder / "launch.json").exists, 10, "launch.json")


def test_after_sigkill_the_files_hold_all_but_the_last_second(server):
    server.start_request(tokens=400)
    time.sleep(4)
    server.signal_all(signal.SIGKILL)
    killed_us = time.time_ns() // 1000
    server.kill()
    last = server.records()[-1]
    assert killed_us - last["metadata"]["time_unix_us"] - checks.forward_ms(last) * 1000 < 1e6
    steps = checks.steps(server.records())
    assert steps == list(range(steps[0], steps[-1] + 1))
    for path in server.folder.glob("*.json"):
        json.loads(path.read_text())
    until(lambda: probe_json("explain", server.folder)["kind"] == "worker_died", 20, "verdict")
