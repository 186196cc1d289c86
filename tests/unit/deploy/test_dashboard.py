"""The dashboard, against a real Prometheus that scrapes what the probe's own code exports."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import combinations

import msgspec
import pytest

from tests.serving import dashboard
from tests.serving.prometheus import scraping
from tests.serving.server import until
from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.live import replay
from tests.unit.deploy.test_deploy import BUDGET, QUERIES, evaluate, judged, selector, series
from vllm_probe.agent.metrics.catalogue import METRICS
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.metrics.exposition import Reading, StateCollector
from vllm_probe.agent.metrics.forwards import count_automatic, forward_seconds
from vllm_probe.causes import FEATURES
from vllm_probe.formats import layout
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.formats.slo import MET_SHARE
from vllm_probe.ledger.parts import MISSED_PREFIXES

MODEL = "org/model-2.5 (fp8+kv)"
PANELS = {panel["title"]: panel for panel in dashboard.PANELS}
# What a simulated engine cannot give: GPUs, collectives, the host, faults and cache hits.
MADE_UP = {
    "gpu_clock_hertz": ("GPU-0",),
    "gpu_throttled": ("GPU-0", "power_cap"),
    "gpu_lost": ("GPU-1",),
    "gpu_temperature_celsius": ("GPU-0",),
    "gpu_power_watts": ("GPU-0",),
    "gpu_ecc_errors_total": ("GPU-0", "corrected"),
    "device_memory_bytes": ("used",),
    "device_gap_seconds_total": (),
    "sample_gap_seconds_total": (),
    "region_seconds_total": ("decode", "tp.all_reduce"),
    "region_forwards_total": ("decode", "tp.all_reduce"),
    "all_reduce_bus_bytes_per_second": (),
    "all_reduce_status": ("OK",),
    "busy_seconds_total": (),
    "cpu_wait_seconds_total": (),
    "gc_seconds_total": (),
    "stall_seconds_total": ("gc",),
    "overhead_seconds_total": ("serving",),
    "crashes_total": ("oom",),
    "hangs_total": (),
    "dropped_total": ("records",),
    "errors_total": ("gpu",),
    "omitted_series": (),
    "evidence_total": ("cached_tokens",),
}


def simulated_samples(directory):
    """Of an engine that misses its prefix cache, and so its targets."""
    settings = {"BI100_PROFILE_SLO": "ttft:150"}
    served = planted.simulate(directory, settings=settings, **planted.FEATURES["prefix_cache"])
    replay(served)
    (state,), counters = served.folder.glob(layout.STATES), Counters()
    for each in served.engines[0].records:
        records = [msgspec.convert(each, Record)]
        facts = [msgspec.convert(each["metadata"], Metadata)]
        count_automatic(counters, facts, records, forward_seconds(records))
    return json.loads(state.read_text())["metrics"] + counters.samples()


def times(sample, count):
    if METRICS[sample["name"]].kind == "gauge":
        return sample
    value = sample["value"]
    return sample | {"value": [count * n for n in value] if type(value) is list else count * value}


@contextlib.contextmanager
def exporting(samples):
    """Yields the port of a server that does the samples' work again every second."""
    process = {"role": "worker", "model_name": MODEL, "tp_rank": 0, "pp_rank": 0, "dp_rank": 0}
    began_s = time.monotonic()

    def read():
        metrics = [times(each, round(time.monotonic() - began_s) + 1) for each in samples]
        return [Reading(json.dumps({"process": process, "metrics": metrics}).encode(), True, 0, 0)]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(StateCollector(read, pytest.fail).text())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_every_query_has_data_for_all_servers_and_for_one(tmp_path):
    samples = simulated_samples(tmp_path)
    made_up = [{"name": name, "labels": labels, "value": 1} for name, labels in MADE_UP.items()]
    no_gpu = [each for each in made_up if not each["name"].startswith("gpu_")]
    with (
        exporting(samples + made_up) as whole,
        exporting(samples + no_gpu) as other,
        scraping([whole, other], tmp_path, *dashboard.RULE_FILES) as prometheus,
    ):
        with contextlib.suppress(AssertionError):
            until(lambda: not dashboard.empty_queries(prometheus), 20, "data")
        assert dashboard.empty_queries(prometheus) == []
        one, without_gpu = (f"127.0.0.1:{port}" for port in (whole, other))
        assert dashboard.choices(prometheus) == {
            "model_name": [MODEL],
            "instance": sorted([one, without_gpu]),
            "group_by": ["route"],
        }
        assert dashboard.empty_queries(prometheus, model_name=MODEL, instance=one) == []
        assert dashboard.empty_panels(prometheus, instance=without_gpu) == [
            title
            for title, panel in PANELS.items()
            if all("vllm_probe_gpu_" in target["expr"] for target in panel["targets"])
        ]
        assert dashboard.empty_panels(prometheus, model_name="another") == list(PANELS)


def test_the_panels_for_targets_capacity_prefixes_and_groups_give_the_planted_figures(tmp_path):
    def each_second(name, amount, rank="", **labels):
        return series(name, f"0+{60 * amount}x40", rank, **labels)

    inputs = [
        *judged(100, queueing=20, gap=5),
        series("requests", "8x40", "", state="running"),
        series("scheduler_limit", "32x40", "", limit="max_num_seqs"),
        series("scheduler_limit", "1000x40", "", limit="max_num_batched_tokens"),
        each_second("request_seconds_total", 10),
        each_second("delay_reason_seconds_total", 2, cause="lora", reason="slots"),
        each_second("delay_reason_seconds_total", 1, cause="gap", reason="gc"),
    ]
    for rank in (0, 1):
        inputs.append(each_second("tokens_total", 1000, rank, phase="decode"))
        inputs.append(each_second("forward_seconds_count", 10, rank, phase="decode", size="65-512"))
    for name, tokens in (("prompt", 1000), ("cached", 600), ("evicted", 100), ("twice_cache", 50)):
        inputs.append(each_second("evidence_total", tokens, figure=f"{name}_tokens"))
    for by, group, part in (("route", "chat", 3), ("route", "embed", 1), ("header", "team", 2)):
        labels = {"by": by, "group": group}
        inputs.append(each_second("group_requests_total", part, **labels))
        inputs.append(each_second("group_seconds_total", part / 8, side="input", **labels))
        # A scrape over its cap leaves out a group's tokens before its seconds.
        if group != "embed":
            inputs.append(each_second("group_tokens_total", 1000 * part, side="input", **labels))

    def server(**labels):
        return selector(instance="a:8000", **labels)

    engine, by_header = server(dp_rank=0), dashboard.queries("5m", group_by="header")
    expected = {
        ("Requests that met the targets", "A"): {server(): 0.75},
        ("Burn rate", "A"): {server(): 25 / BUDGET},
        ("Misses per minute, by cause", "A"): {
            server(cause="queueing"): 20,
            server(cause="gap"): 5,
        },
        ("Time lost to features, by reason", "A"): {
            server(dp_rank=0, cause="lora", reason="slots"): 0.2
        },
        ("Requests finished per second", "A"): {engine: 4},
        ("How full each scheduler limit is", "A"): {engine: 0.25},
        ("How full each scheduler limit is", "B"): {engine: 0.1},
        ("Prompt tokens that hit", "A"): {engine: 0.6},
        ("Prompt tokens that could have hit, by reason", "A"): {
            server(dp_rank=0, figure="evicted_tokens", reason="evicted"): 0.1
        },
        ("Share of the engines' time", "A"): {
            selector(by="route", group="chat"): 0.75,
            selector(by="route", group="embed"): 0.25,
        },
        ("Engine-seconds for a million tokens", "A"): {server(side="input"): 125},
    }
    checks = [(QUERIES[key], values) for key, values in expected.items()]
    team = selector(by="header", group="team")
    checks.append((by_header["Share of the engines' time", "A"], {team: 0.5}))
    evaluate(tmp_path, inputs, [(20, f"round({query}, 0.01)", values) for query, values in checks])


def test_no_count_of_hits_means_none_unless_the_scrape_left_series_out(tmp_path):
    inputs = [
        series("evidence_total", "0+60x40", "", instance=name, figure="prompt_tokens")
        for name in ("whole", "capped")
    ]
    inputs.append(series("omitted_series", "9x40", "", "", instance="capped"))
    expected = {selector(instance="whole", dp_rank=0): 0}
    evaluate(tmp_path, inputs, [(20, QUERIES["Prompt tokens that hit", "A"], expected)])


def test_the_dashboard_has_the_probes_own_share_features_and_reasons():
    def listed(title, label):
        return set(re.search(f'{label}=~"(.*?)"', QUERIES[title, "A"])[1].split("|"))

    met = PANELS["Requests that met the targets"]["fieldConfig"]["defaults"]
    assert met["thresholds"]["steps"][-1]["value"] == MET_SHARE
    assert listed("Time lost to features, by reason", "cause") == FEATURES
    assert listed("Prompt tokens that could have hit, by reason", "figure") == set(MISSED_PREFIXES)


def test_no_two_panels_share_an_id_a_title_or_a_place():
    def overlap(a, b, start, size):
        return a[start] < b[start] + b[size] and b[start] < a[start] + a[size]

    for one, other in combinations(dashboard.DASHBOARD["panels"], 2):
        a, b = one["gridPos"], other["gridPos"]
        assert one["id"] != other["id"]
        assert one["title"] != other["title"]
        assert not (overlap(a, b, "x", "w") and overlap(a, b, "y", "h")), one["title"]
