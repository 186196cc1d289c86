"""Each request's share of the steps' time, and its totals by group."""

import json

import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.live import replay
from tests.unit.analysis.workload import command
from vllm_probe.formats import layout

SETTINGS = {"BI100_PROFILE_GROUP_HEADER": "x-tenant"}


def summary(folder):
    return json.loads(command("summary", folder, "--json").stdout)


def shares(result):
    return {each["name"]: each["share"] for each in result["groups"] if each["by"] == "header"}


def more_requests(number, request):
    return "a" if number % 4 else "b"


def longer_answers(number, request):
    request.prompt_tokens, request.output_tokens = (48, 150) if number % 2 else (16, 50)
    return "a" if number % 2 else "b"


def longer_prompts(number, request):
    request.prompt_tokens, request.output_tokens = 6000 if number % 2 else 2000, 1
    return "a" if number % 2 else "b"


@pytest.mark.parametrize("tenant", [more_requests, longer_answers, longer_prompts])
def test_three_times_the_work_reads_three_times_the_share(tenant, tmp_path):
    served = simulate(tmp_path, settings=SETTINGS, requests=300, tenant=tenant)
    raw = summary(served.folder)
    assert shares(raw)["a"] / shares(raw)["b"] == pytest.approx(3, rel=0.1)
    assert "time by x-tenant: a 7" in " ".join(command("summary", served.folder).stdout.split())
    replay(served)
    for series in (layout.RECORDS, layout.SCHEDULER, layout.REQUESTS):
        for path in layout.series_files(served.folder, series):
            path.unlink()
    assert shares(summary(served.folder)) == pytest.approx(shares(raw), abs=0.002)


@pytest.mark.parametrize(
    "knobs", [{}, {"overlap": 0.9}, planted.FEW_BLOCKS, planted.STOPPED_WORKER, planted.BUSY_HOST]
)
def test_the_shares_add_up_to_the_busy_time(knobs, tmp_path):
    served = simulate(tmp_path, tenant=lambda number, _: "a" if number % 2 else None, **knobs)
    result = summary(served.folder)
    busy_s = sum(row.interval_us for row in served.engines[0].rows) / 1e6
    assert result["usage"]["engine_s"] == pytest.approx(busy_s, rel=1e-4)
    assert sum(shares(result).values()) == pytest.approx(1, abs=1e-4)
    assert set(shares(result)) == {"a", "(none)"}


def test_a_token_costs_what_the_simulated_engine_charges(tmp_path):
    knobs = {"per_second": 0.2, "prompt_tokens": (4000, 4000), "requests": 20}
    usage = summary(simulate(tmp_path, **knobs).folder)["usage"]
    assert usage["input_s_per_million"] == pytest.approx(52, rel=0.1)
    assert usage["output_s_per_million"] == pytest.approx(8000, rel=0.15)


def test_what_running_requests_used_does_not_go_to_the_finished(tmp_path):
    def tenant(number, request):
        request.output_tokens = 600 if number < 4 else 50
        return "long" if number < 4 else "short"

    folder = simulate(tmp_path, tenant=tenant, per_second=6, requests=24).folder
    (whole,) = (each for each in summary(folder)["groups"] if each["name"] == "short")
    (path,) = layout.series_files(folder, layout.REQUESTS)
    path.write_text("".join(line for line in path.open() if '"long"' not in line))
    assert summary(folder)["usage"]["engine_s"] == pytest.approx(whole["engine_s"], rel=0.3)


def test_a_groups_name_stays_text(tmp_path):
    name = "[bold]x\x1b[2J"
    folder = simulate(tmp_path, tenant=lambda number, _: name if number % 2 else "b").folder
    shown = command("summary", folder, "--details").stdout
    assert "[bold]x" in shown
    assert "\x1b" not in shown
