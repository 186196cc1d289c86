"""The trend over days, and two periods set against each other."""

import json
import math

import pytest

from tests.unit.analysis.replica_model import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    MONDAY_US,
    Replica,
    Traffic,
    bursts,
    slower,
)
from tests.unit.analysis.workload import command, summary
from vllm_probe.analysis.read import history
from vllm_probe.wording import iso_time

DAY_9_US = MONDAY_US + 8 * DAY_US + 14 * HOUR_US + 20 * MINUTE_US
END_US = MONDAY_US + 14 * DAY_US


def days(first_us=MONDAY_US, end_us=END_US):
    return bursts(first_us, end_us, 30 * MINUTE_US, 24)


def daily(at_us):
    return Traffic(requests=24 * (1 + 0.6 * math.sin(2 * math.pi * at_us / DAY_US)))


def compare(*arguments, status=0):
    return json.loads(command("compare", *arguments, "--json", status=status).stdout)


def trend_findings(result):
    return [finding for finding in result["findings"] if finding["kind"] == "trend"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """An upgrade on day 9 of 14 makes the MLP 5% slower."""
    directory = tmp_path_factory.mktemp("upgraded")
    before = Replica(traffic=daily, launch={"versions": {"driver": "570.86.15"}})
    before.write(directory, days(end_us=DAY_9_US))
    launch = {"versions": {"vllm": "0.35.0", "driver": "580.65.06"}, "gpu_name": "NVIDIA H200"}
    launch["flags"] = {"max_num_seqs": 128}
    after = Replica(traffic=daily, slow=slower("layer.mlp", 1.05), launch=launch)
    after.write(directory, days(DAY_9_US))
    return directory


def test_a_5_percent_slower_mlp_from_day_9_is_found_and_dated_within_an_hour(tmp_path):
    Replica(traffic=daily, slow=slower("layer.mlp", 1.05, DAY_9_US)).write(tmp_path, days())
    result = summary(tmp_path)
    (change,) = result["trend"]["changes"]
    assert abs(change["began_unix_us"] - DAY_9_US) <= HOUR_US
    assert change["region"] == "layer.mlp"
    assert change["region_change_percent"] == pytest.approx(5, abs=0.5)
    assert len(result["trend"]["periods"]) == 14
    (finding,) = trend_findings(result)
    assert finding["problem"]
    assert "feed-forward (MLP)" in finding["text"]


@pytest.mark.parametrize(
    "replica",
    [
        Replica(traffic=lambda at: daily(at) if at < DAY_9_US else Traffic(60, 4000, 0.3, 1500)),
        Replica(traffic=lambda at: Traffic(24, 1500) if at < DAY_9_US else Traffic(27, 1900)),
        Replica(slow=slower(None, 3, DAY_9_US, DAY_9_US + 2 * HOUR_US)),
        Replica(slow=lambda at, *_: 1 + 0.03 * math.sin(2 * math.pi * at / DAY_US)),
    ],
    ids=["a new mix", "slightly larger batches", "a bad two hours", "a daily swing"],
)
def test_these_are_no_lasting_change(replica, tmp_path):
    replica.write(tmp_path, days(MONDAY_US + 6 * DAY_US, MONDAY_US + 11 * DAY_US))
    assert summary(tmp_path)["trend"]["changes"] == []


@pytest.mark.parametrize(
    ("later", "is_problem"),
    [(Traffic(24, 1500, 0.3, 2000), True), (Traffic(24, 1500, 0.3, 200), False)],
)
def test_a_fall_in_hits_is_dated_and_is_a_problem_if_first_tokens_are_later(
    tmp_path, later, is_problem
):
    before = Traffic(24, 1500, 0.3, 200, cached=1800)
    replica = Replica(traffic=lambda at: before if at < DAY_9_US else later)
    replica.write(tmp_path, days(DAY_9_US - DAY_US, DAY_9_US + DAY_US))
    result = summary(tmp_path)
    (finding,) = trend_findings(result)
    assert finding["problem"] == is_problem
    assert finding["text"].startswith(("Since about 2026-01-13 14:", "Since about 2026-01-13 15:"))
    shares = [row["prefix_hit_share"] for row in result["trend"]["periods"]]
    assert (round(shares[0], 1), shares[-1]) == (0.9, 0)


def test_a_slowdown_is_seen_through_a_change_of_traffic_at_the_same_time(tmp_path):
    replica = Replica(
        traffic=lambda at: Traffic() if at < DAY_9_US else Traffic(36, 2200, 0.2),
        slow=slower("layer.mlp", 1.05, DAY_9_US),
    )
    replica.write(tmp_path, days(DAY_9_US - 2 * DAY_US, DAY_9_US + 2 * DAY_US))
    (change,) = summary(tmp_path)["trend"]["changes"]
    assert (change["region"], round(change["region_change_percent"])) == ("layer.mlp", 5)


def test_a_slowdown_that_was_undone_is_a_fact_and_no_problem(tmp_path):
    replica = Replica(slow=slower("layer.full_attn", 1.2, DAY_9_US, DAY_9_US + DAY_US))
    replica.write(tmp_path, days(DAY_9_US - 2 * DAY_US, DAY_9_US + 2 * DAY_US))
    result = summary(tmp_path)
    assert [(c["slower"], c["lasts"]) for c in result["trend"]["changes"]] == [
        (True, False),
        (False, True),
    ]
    assert not any(finding["problem"] for finding in trend_findings(result))


def test_the_trend_spans_restarts_and_names_what_one_changed(upgraded, tmp_path):
    (finding,) = trend_findings(summary(upgraded))
    assert "Since about 2026-01-13 14:20" in finding["text"]
    assert "vllm (0.35.0, not 0.32.0)" in finding["evidence"][0]
    advised = finding["advice"].split("`")[1].split()[3:]
    assert (
        compare(upgraded, *advised, "--fail-above", 3, status=1)["regressions"][0]["region"]
        == "layer.mlp"
    )
    command("report", upgraded, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert 'id="trend-plot"' in page
    assert "come from rollups" in page
    assert str(upgraded) not in page


def test_a_period_reaches_into_earlier_launches_but_not_another_models(tmp_path):
    hours = [MONDAY_US + hour * HOUR_US for hour in range(4)]
    for start_us, model in zip(hours, "abaa", strict=True):
        replica = Replica(launch={"flags": {"model": model}})
        replica.write(tmp_path, bursts(start_us, start_us + 1, 1, 50), raw=True)
    assert summary(tmp_path)["records"] == 50
    assert summary(tmp_path, "--since", "90m")["records"] == 100
    whole = summary(tmp_path, "--since", "1d")
    assert whole["records"] == 150
    assert "another model or parallel layout: 1" in whole["notes"][0]


def test_last_week_against_today_lists_what_changed(upgraded):
    periods = ("--base-since", "8d", "--base-until", "7d", "--since", "1d")
    result = compare(upgraded, *periods, "--fail-above", 3, status=1)
    assert {row["region"] for row in result["regressions"]} == {"layer.mlp"}
    assert all(row["low_percent"] < 5 < row["high_percent"] for row in result["regressions"])
    assert [(row["kind"], row["name"]) for row in result["differences"]] == [
        ("version", "driver"),
        ("version", "vllm"),
        ("flag", "max_num_seqs"),
        ("gpu", "GPU"),
    ]
    assert "come from rollups" in command("compare", upgraded, *periods).stdout


def test_two_periods_at_the_same_speed_pass_the_gate(upgraded):
    periods = ("--base-since", "13d", "--base-until", "12d", "--since", "8d", "--until", "7d")
    assert compare(upgraded, *periods, "--fail-above", 1)["differences"] == []


@pytest.mark.parametrize(
    ("raw", "rollups", "most_raw"),
    [(True, True, 10**6), (False, True, 10**6), (True, False, 10**6), (True, False, 10)],
    ids=["raw", "pruned", "first release", "first release, large"],
)
def test_two_periods_of_one_launch(raw, rollups, most_raw, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_RAW_RECORDS", most_raw)
    middle_us = MONDAY_US + 5 * MINUTE_US
    replica = Replica(slow=slower("layer.mlp", 1.2, middle_us))
    times_us = bursts(MONDAY_US + 10**6, MONDAY_US + 10 * MINUTE_US, MINUTE_US, 200)
    replica.write(tmp_path, times_us, raw=raw, rollups=rollups)
    result = compare(tmp_path, "--since", iso_time(middle_us))
    assert (result["base"]["records"], result["new"]["records"]) == (1000, 1000)
    assert result["regressions"][0]["region"] == "layer.mlp"
    assert result["regressions"][0]["change_percent"] == pytest.approx(20, abs=2)
    assert bool(result["new"]["rollups"]) == (not raw or most_raw == 10)


def test_the_base_period_may_be_the_later_one(upgraded):
    result = compare(upgraded, "--base-since", "1d", "--since", "8d", "--until", "7d")
    (mlp, *_) = [row for row in result["changes"] if row["region"] == "layer.mlp"]
    assert mlp["change_percent"] == pytest.approx(-4.8, abs=1)


def test_two_periods_of_one_file_of_records(tmp_path):
    middle_us = MONDAY_US + MINUTE_US // 2
    replica = Replica(slow=slower("layer.mlp", 1.2, middle_us))
    folder = replica.write(
        tmp_path, bursts(MONDAY_US, MONDAY_US + 2 * MINUTE_US, MINUTE_US, 500), raw=True
    )
    result = compare(next(folder.glob("records-*")), "--since", iso_time(middle_us))
    assert (result["base"]["records"], result["new"]["records"]) == (500, 500)
    assert result["regressions"][0]["region"] == "layer.mlp"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a second PATH"),
        (("--base-since", "soon", "--since", "1d"), "--base-since 'soon' is not a time"),
        (("--base-since", "30d", "--base-until", "20d"), "No record matches --base-since 30d"),
        (("--base-since", "1d", "--base-until", "2d"), "--base-until 2d is earlier"),
        (
            (
                "--base-since",
                "2026-01-06T00:00:00.1",
                "--base-until",
                "2026-01-06T00:00:00.2",
                "--until",
                "2026-01-06T00:00:00.3",
            ),
            "Both periods lie in one rollup",
        ),
    ],
)
def test_periods_that_cannot_be_compared_are_refused(arguments, message, upgraded):
    assert message in command("compare", upgraded, *arguments, status=2).stderr
