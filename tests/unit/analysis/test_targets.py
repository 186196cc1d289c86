"""Latency targets, against what the simulated clients saw."""

import json

import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.live import replay
from tests.unit.analysis.workload import command
from vllm_probe.analysis.read.probe_metrics import parse
from vllm_probe.formats import layout

SLO = "ttft:400,tpot:14"
SETTINGS = {"BI100_PROFILE_SLO": SLO}


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def said(*arguments):
    return " ".join(command(*arguments).stdout.split())


def true_share(served):
    def meets(request):
        first_us, last_us = request.chunks_us[0], request.chunks_us[-1]
        per_token_us = (last_us - first_us) / (request.produced - 1)
        return first_us - request.arrival_us <= 400_000 and per_token_us <= 14_000

    return sum(map(meets, served.requests)) / len(served.requests)


def remove(folder, *series):
    for path in (path for each in series for path in layout.series_files(folder, each)):
        path.unlink()


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        (planted.FEW_SEQS, "queueing"),
        (planted.FEW_BLOCKS, "preemption"),
        (planted.LONG_PROMPTS, "prefill_interference"),
        (planted.HUGE_PROMPTS, "api_server"),
        (planted.BUSY_HOST, "host_contention"),
        (planted.GAP, "gap"),
        (planted.FEATURES["lora"], "lora"),
        (planted.FEATURES["sampling"], "sampling"),
        ({"step_ms": 20}, "ordinary"),
    ],
)
def test_every_source_gives_the_same_share_and_the_planted_cause(knobs, cause, tmp_path):
    served = simulate(tmp_path, settings=SETTINGS, **knobs)
    raw = as_json("summary", served.folder)["slo"]
    assert raw["met_share"] == pytest.approx(true_share(served), abs=1e-5)
    assert next(iter(raw["missed_by_cause"])) == cause
    missed = sum(raw["missed_by_cause"].values())
    assert missed == round(raw["requests"] * (1 - raw["met_share"]))
    counts = parse(replay(served)).engines[0]
    assert counts.value("slo_requests_total") == raw["requests"]
    assert counts.value("slo_missed_total", cause) == raw["missed_by_cause"][cause]
    assert f"of {raw['requests']} requests met the targets" in said("top", served.folder)
    remove(served.folder, layout.RECORDS, layout.SCHEDULER, layout.REQUESTS)
    assert as_json("summary", served.folder)["slo"] == raw
    assert as_json("fleet", served.folder)["replicas"][0]["slo"] == raw


def test_the_server_counts_a_wait_in_the_api_server_as_its_clients_did(tmp_path):
    served = simulate(tmp_path, settings=SETTINGS, held_loop=(1.0, 3.0))
    raw = as_json("summary", served.folder)["slo"]
    assert list(raw["missed_by_cause"]) == ["api_server"]
    counts = parse(replay(served)).engines[0]
    assert counts.value("slo_missed_total", "api_server") == raw["missed_by_cause"]["api_server"]


def test_the_last_minute_is_counted_before_its_rollup_is_saved(tmp_path):
    served = simulate(tmp_path, settings=SETTINGS, **planted.FEW_SEQS)
    raw = as_json("summary", served.folder)["slo"]
    assert as_json("fleet", served.folder)["replicas"][0]["slo"] == raw


def test_other_targets_than_the_servers_are_not_read_from_its_counts(tmp_path):
    served = simulate(tmp_path, settings={"BI100_PROFILE_SLO": "e2el:600000"}, **planted.FEW_SEQS)
    replay(served)
    remove(served.folder, layout.RECORDS, layout.SCHEDULER)
    assert as_json("summary", served.folder)["slo"]["met_share"] == 1
    other = as_json("summary", served.folder, "--slo", SLO)["slo"]
    assert other["met_share"] == pytest.approx(true_share(served), abs=1e-5)
    assert other["missed_by_cause"] is None
    assert as_json("fleet", served.folder, "--slo", SLO)["replicas"][0]["slo"] == other
    assert f"{int(100 * other['met_share'])}" in said("top", served.folder, "--slo", SLO)


def test_no_command_advises_a_restart_while_the_targets_are_met(tmp_path):
    settings = {"BI100_PROFILE_SLO": "ttft:2000"}
    folders = []
    for name, own in (("without", {}), ("with", settings)):
        served = simulate(tmp_path / name, settings=own, **planted.LONG_PROMPTS)
        replay(served)
        folders.append(served.folder)
    for name in ("summary", "top", "fleet"):
        assert ["Try --" in said(name, folder) for folder in folders] == [True, False]
    assert ["Try --" in said("compare", folder, folder) for folder in folders] == [True, False]


def test_missed_targets_are_the_verdict_where_no_cause_explains_them(tmp_path):
    served = simulate(tmp_path, settings=SETTINGS, step_ms=20)
    replay(served)
    for name in ("summary", "top", "fleet"):
        assert "Under 95% of the requests meet the targets." in said(name, served.folder)[:120]


def test_a_few_requests_give_no_verdict_on_the_share(tmp_path):
    folder = simulate(tmp_path, settings=SETTINGS, step_ms=20, requests=7).folder
    assert "too few to judge by" in as_json("summary", folder)["verdict"]


def test_compare_judges_both_runs_by_the_same_targets(tmp_path):
    base = simulate(tmp_path / "a", **planted.FEW_SEQS)
    new = simulate(tmp_path / "b", settings=SETTINGS)
    result = as_json("compare", base.folder, new.folder)
    shares = [result[side]["slo"]["met_share"] for side in ("base", "new")]
    assert shares == pytest.approx([true_share(base), 1], abs=1e-5)
    assert as_json("compare", base.folder, new.folder, "--slo", "e2el:1")["new"]["slo"][
        "missed_by_cause"
    ] == {"ordinary": 60}
