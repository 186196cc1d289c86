"""Targets and groups on a real server with a known step cost, with clients as witnesses."""

import csv
import json
import subprocess
import time
from dataclasses import replace
from itertools import cycle

import pytest

from scripts.paced import paced_server, send, traffic
from tests import page_checks
from tests.serving import dashboard
from tests.serving.prometheus import scraping
from tests.serving.server import API_KEY, SMOLLM, probe_command, probe_json, until, vllm_environment
from vllm_probe.agent.metrics.catalogue import MAX_VALUES

TARGETS = "ttft:300", "tpot:40"
BENCHED = 100
# They need a GPU, several ranks or replicas, or trouble that this server does not have.
MAY_BE_EMPTY = {
    "SM clock", "Throttled and lost GPUs", "Temperature", "Power", "Device memory",
    "ECC errors since the driver loaded", "Time in all-reduce per forward",
    "Start-up all-reduce bus bandwidth", "Slower than its peers, on batches of the same size",
    "Failures since start", "Items dropped since start", "Its own faults since start",
    "Time lost to stalls", "Time lost to features, by reason",
    "Prompt tokens that could have hit, by reason",
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"BI100_PROFILE_SLO": ",".join(TARGETS), "BI100_PROFILE_GROUP_HEADER": "X-Tenant"}
    with paced_server(tmp_path_factory.mktemp("targets"), "--max-num-seqs", 4, **settings) as own:
        own.ready().complete([100] * 40)
        yield own


def settled(server):
    """The counters, once the ledger has seen every request that vLLM has finished."""
    until(
        lambda: (
            server.metric("vllm_probe_group_requests_total", by="route")
            == server.metric("vllm:request_success_total")
        ),
        40,
        "count of every request",
    )
    return [server.metric(f"vllm_probe_slo_{name}_total") for name in ("requests", "missed")]


def bench_serve(server, result):
    """Open-loop load near the server's limit. Returns the share that was goodput."""
    command = [
        *("vllm", "bench", "serve", "--base-url", server.url, "--model", server.model),
        *("--tokenizer", SMOLLM, "--dataset-name", "random", "--ignore-eos"),
        *("--random-input-len", 32, "--random-output-len", 20),
        # The sleeping model has no tokenizer.
        *("--extra-body", json.dumps({"prompt": [100] * 32})),
        *("--num-prompts", BENCHED, "--request-rate", 10, "--goodput", *TARGETS),
        *("--ready-check-timeout-sec", 0, "--save-result", "--result-filename", result),
    ]
    environment = vllm_environment("0.32", BI100_PROFILE=None, OPENAI_API_KEY=API_KEY)
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    figures = json.loads(result.read_text())
    assert figures["completed"] == BENCHED, done.stdout[-3000:]
    return figures["request_goodput"] / figures["request_throughput"]


@pytest.mark.extended
def test_the_share_within_the_targets_is_vllms_goodput(server, tmp_path):
    before, since = settled(server), ("--since", time.time())
    goodput = bench_serve(server, tmp_path / "result.json")
    requests, missed = (b - a for a, b in zip(before, settled(server), strict=True))
    slo = probe_json("summary", server.folder, *since)["slo"]
    print(f"vllm bench serve: {goodput:.0%}; the probe: {slo}")
    assert 0.05 < goodput < 0.95
    assert slo["met_share"] == pytest.approx(goodput, abs=0.0301)
    assert (slo["requests"], slo["met_share"]) == (requests, pytest.approx(1 - missed / requests))
    assert next(iter(slo["missed_by_cause"])) == "queueing"
    done = probe_command("export", server.folder, *since, "-o", tmp_path / "run.csv")
    assert done.returncode == 0, done.stderr
    with (tmp_path / "run.requests.csv").open() as file:
        assert len(list(csv.DictReader(file))) == BENCHED
    assert probe_command("report", server.folder, "-o", tmp_path / "page.html").returncode == 0
    page_checks.check_page(tmp_path / "page.html")


def test_tenants_show_in_the_summary_the_metrics_and_the_dashboard(server, tmp_path):
    # They keep the batch full, so that a token costs the same for both.
    load = [
        replace(each, output_tokens=tokens, headers={"X-Tenant": tenant})
        for each, (tenant, tokens) in zip(
            traffic(48, per_s=40, prompt=30, spread=0), cycle([("<a>", 48), ('"b"', 16)])
        )
    ]
    before = settled(server)
    with scraping([server.port], tmp_path, *dashboard.RULE_FILES) as prometheus:
        replies, period = send(server, load)
        requests, missed = (b - a for a, b in zip(before, settled(server), strict=True))
        until(lambda: set(dashboard.empty_panels(prometheus)) <= MAY_BE_EMPTY, 30, "full dashboard")
    summary = probe_json("summary", server.folder, *period)
    seconds = {each["name"]: each["engine_s"] for each in summary["groups"]}
    print(f"Engine seconds: {seconds}")
    assert seconds["/v1/completions"] == pytest.approx(
        summary["engine_time"]["total_ms"] / 1000, rel=0.01
    )
    assert seconds["<a>"] / seconds['"b"'] == pytest.approx(3, rel=0.1)
    for name in ("<a>", '"b"'):
        counted = server.metric("vllm_probe_group_seconds_total", by="header", group=name)
        assert counted == pytest.approx(seconds[name], rel=0.01)
    slo = summary["slo"]
    assert (slo["requests"], sum(slo["missed_by_cause"].values())) == (len(replies), missed)
    assert requests == len(replies)

    flood = enumerate(traffic(2 * MAX_VALUES, per_s=100, prompt=4, output=2, spread=0))
    send(server, [replace(each, headers={"X-Tenant": f"{n}" * 200}) for n, each in flood], 4)
    settled(server)
    names = {s.labels["group"] for s in server.metrics() if s.labels.get("by") == "header"}
    assert len(names) <= MAX_VALUES + 1
    assert "(other)" in names
    assert max(map(len, names)) <= 48
