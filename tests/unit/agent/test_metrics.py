import gzip
import json
import math
import subprocess
import time
from bisect import bisect_left
from itertools import pairwise

import pytest
import yaml
from prometheus_client import REGISTRY, CollectorRegistry, Counter, make_wsgi_app, multiprocess
from prometheus_client.exposition import generate_latest as unwrapped_encoder
from prometheus_client.openmetrics import parser as openmetrics_parser
from prometheus_client.parser import text_string_to_metric_families

from vllm_probe.adapters.patches import Patches
from vllm_probe.adapters.scrape import export_metrics
from vllm_probe.agent import peers
from vllm_probe.agent.metrics.catalogue import COARSE_BUCKETS, FORWARD_BUCKETS, METRICS
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.metrics.exposition import Reading, StateCollector, saved_readings
from vllm_probe.agent.metrics.forwards import count_automatic, count_manual, forward_seconds
from vllm_probe.cli.serve_metrics import newest_readings
from vllm_probe.formats.record import SCHEMA, Metadata, Record, Region
from vllm_probe.formats.state import State

MODEL = 'a"b\n\\ 100%r é'
OPENMETRICS = "application/openmetrics-text; version=1.0.0"


def state(samples, role="worker", tp_rank=0, **more):
    process = {"role": role, "host": "h", "pid": 1, "tp_rank": tp_rank, "model_name": MODEL}
    fields = {"run": "r", "time_unix_us": 0, "process": process, "metrics": samples, **more}
    return State(**fields).model_dump_json().encode()


def reading(samples, role="worker", tp_rank=0, running=True, in_flight_s=0.0):
    return Reading(
        state(samples, role, tp_rank), running, in_flight_s if role == "worker" else None
    )


def sample(name, *labels, value=1, ranks=None):
    return {"name": name, "labels": labels, "value": value, "ranks": ranks}


def forwards(*seconds, phase="decode", size="1-8", edges=FORWARD_BUCKETS):
    counts = [0] * (len(edges) + 1)
    for each in seconds:
        counts[bisect_left(edges, each)] += 1
    return sample("forward_seconds", phase, size, value=[*counts, sum(seconds)])


def node(ranks, *samples):
    return [reading(list(samples), tp_rank=rank) for rank in range(ranks)]


def scrape(*readings):
    return StateCollector(lambda: list(readings), pytest.fail).text().decode()


def parse(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def values(text, name, label):
    return {s.labels[label]: s.value for s in parse(text) if s.name == f"vllm_probe_{name}"}


def record(metadata, **times_ms):
    regions = {name: Region(1, ms, ms / 2, 1) for name, ms in times_ms.items()}
    counters = [{"name": "hit", "block": 16, "count": 3}]
    return Record(SCHEMA, 1, 0, 0, metadata, regions, len(regions), 0, counters, None, None)


def test_records_become_metrics_in_base_units():
    counters = Counters()
    facts = Metadata("r", "h", 1, 0, 0, 0, 0, "mixed", "cuda", False, sample_gap_us=1500)
    facts.prefill_tokens, facts.decode_tokens = 60, 4
    for times_ms in (
        {"step.execute": 8, "step.sample": 2, "L3.mlp": 1},
        {"step.execute": 30, "layer.mlp": 6},
    ):
        records = [record(facts, **times_ms)]
        count_automatic(counters, [facts], records, forward_seconds(records))
    found = scrape(reading(counters.samples()))
    buckets = values(found, "forward_seconds_bucket", "le")
    assert [buckets[le] for le in ("0.005", "0.01", "0.025", "0.05", "+Inf")] == [0, 1, 1, 2, 2]
    assert values(found, "forward_seconds_sum", "size") == {"9-64": 0.04}
    assert values(found, "tokens_total", "phase") == {"prefill": 120, "decode": 8}
    assert values(found, "region_seconds_total", "region")["layer.mlp"] == 0.003
    assert values(found, "region_forwards_total", "region") == {
        "step.execute": 2,
        "step.sample": 1,
        "layer.mlp": 1,
    }
    assert values(found, "events_total", "counter") == {"hit": 6}
    assert values(found, "sample_gap_seconds_total", "tp_rank") == {"0": 0.003}


def test_a_callers_metadata_never_becomes_a_label():
    counters = Counters()
    count_manual(counters, record({"phase": "user text"}, **{"model.forward": 5}))
    assert values(scrape(reading(counters.samples())), "forward_seconds_count", "phase") == {
        "manual": 1
    }


# An engine has these rows only for the causes that it has met.
OF_DELAYS = ("delay_reason_seconds_total", "delay_state_total", "evidence_total", "advice_info")
GROUPS = ("group_tokens_total", "group_requests_total", "group_seconds_total")
TARGETS = ("slo_requests_total", "slo_missed_total")
SHAPES = ("decode_shape_seconds_total", "decode_shape_forwards_total", "decode_shape_context_total")


def full_node(leave_out=()):
    """Eight ranks, an engine and an API server, with each metric at its cap on rows."""

    def rows(names):
        return [
            forwards(1, phase=f"phase{row % 7}", size=f"size{row}")
            if name == "forward_seconds"
            else sample(name, value=forwards(1)["value"])
            if METRICS[name].kind == "histogram"
            else sample(name, *(f"{key}{row}" for key in METRICS[name].labels if key != "role"))
            for name in names
            if name not in ("forward_in_flight_seconds", "omitted_series", *leave_out)
            for row in range(METRICS[name].max_rows)
        ]

    everywhere = ("stall", "gc", "errors", "crashes", "dropped", "hangs", "overhead")
    front = rows(name for name in METRICS if name.startswith(everywhere))
    names = [name for name in METRICS if name != "startup_seconds"]
    scheduling = names[names.index("first_token_seconds") : names.index("busy_seconds_total")]
    host = rows(name for name in names if name.startswith(("busy", "cpu")))
    each_rank = rows(name for name in names if name not in (*scheduling, *SHAPES))
    return [
        *node(1, *each_rank, *rows(SHAPES)),
        *node(8, *each_rank)[1:],
        reading([*front, *host, *rows(scheduling)], "engine", None),
        reading([*front, *rows(["startup_seconds"])], "api_server", None),
    ]


def test_every_row_full_at_tp8_stays_under_3000_series_and_says_what_it_left_out():
    text = scrape(*full_node())
    samples = parse(text)
    assert 2980 < len(samples) <= 3000
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)

    def rows(name):
        return {(*s.labels.values(),) for s in samples if s.name == f"vllm_probe_{name}"}

    regions = rows("region_seconds_total")
    assert regions == rows("region_forwards_total")
    assert len(regions) == 8 * len(values(text, "region_seconds_total", "region"))
    omitted = 8 * 12 - len(rows("events_total")) + 2 * (8 * 54 - len(regions))
    for name in (*SHAPES, "startup_seconds", *GROUPS, *OF_DELAYS):
        omitted += METRICS[name].max_rows - len(rows(name))
    assert values(text, "omitted_series", "model_name") == {MODEL: omitted}


def tp8_without_faults(*leave_out):
    """Its readings without the decode shapes, and with them."""
    faults = ("errors_total", "dropped_total", "crashes_total", "hangs_total", "gpu_lost")
    first, second, *_, engine, api_server = full_node(
        (*faults, "not_recording", "forward_seconds", "startup_seconds", *OF_DELAYS, *leave_out)
    )
    with_shapes, others = (json.loads(worker.state)["metrics"] for worker in (first, second))
    shapes = [
        forwards(1, phase=phase, size=size)
        for phase in ("prefill", "decode", "mixed")
        for size in ("1-8", "9-64", "65-512", "513+")
    ]
    readings = [*node(8, *others, *shapes), engine, api_server]
    return readings, [*node(1, *with_shapes, *shapes), *readings[1:]]


def test_a_tp8_server_without_faults_has_every_phase_size_and_region_and_gives_up_only_shapes():
    without_shapes, with_shapes = tp8_without_faults(*GROUPS, *TARGETS)
    assert "omitted_series" not in scrape(*without_shapes)
    text = scrape(*with_shapes)
    assert len(values(text, "region_seconds_total", "region")) == 54
    assert len(values(text, "events_total", "counter")) == 12
    assert 0 < len(values(text, SHAPES[0], "tokens")) < METRICS[SHAPES[0]].max_rows


def test_a_tp8_server_with_every_group_gives_up_counters_then_groups_and_no_region_or_miss():
    text = scrape(*tp8_without_faults()[1])
    assert not values(text, "events_total", "counter")
    assert 0 < len(values(text, GROUPS[-1], "group")) < METRICS[GROUPS[-1]].max_rows
    assert len(values(text, "region_seconds_total", "region")) == 54
    assert len(values(text, "slo_missed_total", "cause")) == METRICS["slo_missed_total"].max_rows


def test_the_edges_keep_the_first_releases_and_are_at_most_a_quarter_apart():
    assert set(COARSE_BUCKETS) < set(FORWARD_BUCKETS)
    assert (FORWARD_BUCKETS[0], FORWARD_BUCKETS[-1]) == (0.001, 60)
    assert all(1 < round(high / low, 9) <= 1.25 for low, high in pairwise(FORWARD_BUCKETS))


def assert_in_promql(tmp_path, servers, conditions):
    """Each server is its readings. Each condition is a query that must match exactly one series."""
    inputs = [
        {"series": f'{series[:-1]},instance="{instance}"}}', "values": value}
        for instance, readings in enumerate(servers)
        for line in scrape(*readings).splitlines()
        if not line.startswith("#")
        for series, _, value in [line.rpartition(" ")]
    ]
    cases = [
        {"expr": f"count({condition})", "exp_samples": [{"labels": "{}", "value": 1}]}
        for condition in conditions
    ]
    path = tmp_path / "test.yaml"
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": cases}]
    path.write_text(yaml.safe_dump({"tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def quantile(q, matchers="", by="le"):
    return (
        f"histogram_quantile({q}, sum by ({by}) (vllm_probe_forward_seconds_bucket{{{matchers}}}))"
    )


@pytest.mark.parametrize("fleet", [(1,), (2,), (8,), (1, 4, 8)])
def test_quantiles_are_within_a_quarter_over_ranks_and_replicas(fleet, tmp_path):
    """Each time is a phase of its own. The worst case is a time just above an edge."""
    for times in ([0.001001, 0.00401, 0.0251, 0.1001], [0.5, 0.801, 4, 4.001, 12.6, 59]):
        rows = [forwards(*[each] * 100, phase=str(each)) for each in times]
        conditions = [
            f"abs({quantile(q, matcher)} / {each} - 1) < 0.25"
            for each in times
            for matcher in [f'phase="{each}"']
            for q in (0.01, 0.5, 0.99)
        ]
        assert_in_promql(tmp_path, [node(ranks, *rows) for ranks in fleet], conditions)


def test_queries_on_the_first_releases_series_stay_sound_at_tp8(tmp_path):
    fast, slow = forwards(*[0.03] * 90), forwards(*[4] * 10, size="9-64")
    buckets, count = "vllm_probe_forward_seconds_bucket", "vllm_probe_forward_seconds_count"
    one_rank, one_size = quantile(0.5, 'tp_rank="7"'), quantile(0.5, 'size="9-64"')
    conditions = [
        f'sum({buckets}{{le="0.05"}}) / sum({count}) == 0.9',
        f'sum({buckets}{{le="3.5"}}) / sum({count}) == 0.9',
        f"sum({count}) == 800",
        f"0.025 < {one_rank} <= 0.05",
        f"2 < {one_size} <= 10",
        f"3.5 < {quantile(0.99, by='le, phase')} <= 4",
    ]
    assert_in_promql(tmp_path, [node(8, fast, slow)], conditions)


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_state_with_the_first_releases_edges_exports_just_those(ranks):
    text = scrape(*node(ranks, forwards(0.02, 4, edges=COARSE_BUCKETS)))
    assert values(text, "forward_seconds_bucket", "le") == {
        **dict.fromkeys(("0.0025", "0.005", "0.01", "0.015"), 0),
        **dict.fromkeys(("0.025", "0.05", "0.1", "0.25", "0.5", "2.0"), 1),
        **dict.fromkeys(("10.0", "+Inf"), 2),
    }


def test_several_api_servers_share_one_series():
    one = reading([sample("stalls_total", "gc", value=2)], "api_server", None)
    assert values(scrape(one, one), "stalls_total", "role") == {"api_server": 4}


def test_a_dead_rank_keeps_its_counters_and_loses_its_gauges():
    samples = [sample("hangs_total"), sample("gpu_power_watts", "GPU-1", value=300)]
    text = scrape(
        *(reading(samples, tp_rank=rank, running=not rank, in_flight_s=100.5) for rank in (0, 1))
    )
    assert values(text, "hangs_total", "tp_rank") == {"0": 1, "1": 1}
    assert values(text, "gpu_power_watts", "tp_rank") == {"0": 300}
    assert values(text, "forward_in_flight_seconds", "tp_rank") == {"0": 100.5}


def test_a_gpus_rows_have_its_ranks_labels_and_two_monitors_do_not_add_up():
    def monitor(errors, running):
        row = sample("gpu_ecc_errors_total", "GPU-3", "corrected", value=errors, ranks=[3, 1, 2])
        return reading([row], "api_server", None, running)

    (row,) = parse(scrape(monitor(5, False), monitor(6, True)))
    assert [row.labels[key] for key in ("tp_rank", "pp_rank", "dp_rank")] == ["3", "1", "2"]
    assert row.value == 6


def test_unknown_metrics_and_numbers_that_are_not_finite_are_left_out():
    rows = [sample("from_a_later_release"), sample("gc_seconds_total", value=float("nan"))]
    text = scrape(reading([*rows, sample("hangs_total")], "engine", None))
    assert [each.name for each in parse(text)] == ["vllm_probe_hangs_total"]


def test_an_age_that_is_not_finite_leaves_the_text_valid():
    (row,) = parse(scrape(reading([], in_flight_s=math.inf)))
    assert math.isnan(row.value)


def test_serve_metrics_merges_memory_with_this_hosts_newest_folder(tmp_path, monkeypatch):
    for name, host in (("0000000a", "here"), ("0000000b", "here"), ("0000000c", "elsewhere")):
        folder = tmp_path / f"20260101T000000Z-{name}"
        folder.mkdir()
        for pid in (1, 2):
            process = {"role": "worker", "host": host, "pid": pid}
            (folder / f"state-{host}-{pid}.json").write_bytes(state([], run=name, process=process))
    memory = {"20260101T000000Z-0000000b": {2: Reading(state([], run="memory"), True, 0.0)}}
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    for shared, expected in (({}, ["0000000b"] * 2), (memory, ["0000000b", "memory"])):
        monkeypatch.setattr(peers, "shared_readings", lambda name, of=shared: of.get(name, {}))
        assert sorted(json.loads(r.state)["run"] for r in newest_readings(tmp_path)) == expected


@pytest.mark.parametrize(("saved_s_ago", "expected_s"), [(5, 0.25), (100, 100.25)])
def test_a_saved_forward_ages_only_once_a_newer_save_is_overdue(
    saved_s_ago, expected_s, tmp_path, monkeypatch
):
    flight = {"step": 1, "phase": "decode", "time_unix_us": 0, "seconds": 0.25}
    (tmp_path / "state-h-1.json").write_bytes(state([], in_flight=flight))
    (tmp_path / "state-h-2.json").write_text("{")
    monkeypatch.setattr(time, "time", lambda: saved_s_ago)
    assert {pid: r.in_flight_s for pid, r in saved_readings(tmp_path).items()} == {1: expected_s}


class Exported:
    """The probe's metrics beside one of the host's, behind prometheus_client's own app."""

    def __init__(self):
        self.readings = node(8, forwards(0.02, 4), sample("tokens_total", "decode", value=2e9))
        self.faults = []

    def get(self, query="", registry=REGISTRY, **headers):
        request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/metrics", "QUERY_STRING": query}
        request |= {f"HTTP_{name.upper()}": value for name, value in headers.items()}
        return b"".join(make_wsgi_app(registry)(request, lambda *_: None))


@pytest.fixture
def exported():
    host, patches, found = Counter("host_requests", "The host's."), Patches(), Exported()
    collector, _ = [
        export_metrics(lambda: found.readings, found.faults.append, patches) for _ in range(2)
    ]
    yield found
    patches.undo()
    REGISTRY.unregister(collector)
    REGISTRY.unregister(host)


def ours(samples):
    return sorted(
        (s.name, sorted(s.labels.items()), s.value) for s in samples if "vllm_probe" in s.name
    )


def test_a_scrape_has_the_hosts_metrics_and_the_probes_once_also_with_gzip(exported):
    for text in (exported.get(), gzip.decompress(exported.get(accept_encoding="gzip"))):
        assert b"\nhost_requests_total 0.0\n" in text
        assert ours(parse(text.decode())) == ours(parse(scrape(*exported.readings)))
    assert b"vllm_probe" not in exported.get(registry=CollectorRegistry())


@pytest.mark.parametrize("ranks", [2, 8])
def test_openmetrics_is_valid_and_agrees_with_the_registrys_own_objects(exported, ranks):
    del exported.readings[ranks:]
    text = exported.get(accept=OPENMETRICS).decode()
    families = openmetrics_parser.text_string_to_metric_families(text)
    samples = [each for family in families for each in family.samples]
    assert "host_requests_total" in {each.name for each in samples}
    assert values(text, "tokens_total", "tp_rank") == dict.fromkeys("01234567"[:ranks], 2e9)
    assert ours(samples) == ours(parse(unwrapped_encoder(REGISTRY).decode()))


def test_a_scrape_by_name_gives_only_those_names(exported):
    for name, series in (("host_requests_total", 1), ("vllm_probe_tokens_total", 8)):
        assert [s.name for s in parse(exported.get(f"name[]={name}").decode())] == [name] * series


def test_a_scrape_that_asks_for_escaped_names_gets_them(exported):
    text = exported.get(accept="text/plain; version=1.0.0; escaping=dots")
    assert b"vllm__probe__tokens" in text
    assert b"vllm_probe" not in text


def test_the_registry_of_several_api_servers_has_the_probes_metrics(exported, tmp_path):
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(tmp_path))
    assert exported.get(registry=registry).decode() == scrape(*exported.readings)


@pytest.mark.parametrize(
    "broken",
    [
        Reading(b"{", True, None),
        reading([sample("tokens_total", "one label", "too many")]),
        reading([sample("forward_seconds", "decode", "1-8", value=[1, 2, 3])]),
    ],
)
def test_a_fault_of_the_probes_leaves_the_hosts_metrics(exported, broken):
    exported.readings = [broken]
    for text in (exported.get(), exported.get(accept=OPENMETRICS), unwrapped_encoder(REGISTRY)):
        assert b"host_requests_total" in text
        assert b"vllm_probe" not in text
    assert len(exported.faults) == 3
