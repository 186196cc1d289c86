"""Another mix of contexts is no slowdown and hides none, whichever command judges it.

Every batch here has one request with the same long context, so only the sum tells the mixes apart.
"""

import random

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
from tests.unit.analysis.test_fleet import fleet, outliers
from tests.unit.analysis.test_history import compare
from tests.unit.analysis.workload import summary
from vllm_probe.formats import layout

MINUTES = bursts(MONDAY_US, MONDAY_US + 6 * MINUTE_US, MINUTE_US, 100)


def mix(context):
    return lambda _: Traffic(context=context, longest=30_000)


def write_mixes(directory, seed, slow=None, **options):
    contexts = random.Random(seed).sample((700, 1200, 2000, 3000, 4500), 5)
    for number, context in enumerate(contexts):
        replica = Replica(f"pod-{number}", seed, traffic=mix(context), **options)
        replica.slow = slower(None, 1.1 if context == slow else 1)
        replica.write(directory / replica.name, MINUTES)
    return [f"pod-{number}" for number, context in enumerate(contexts) if context == slow]


@pytest.mark.parametrize(("seed", "slow"), [(0, None), (1, None), (2, 700), (3, 2000), (4, 4500)])
def test_fleet_names_the_replica_that_is_10_percent_slower_and_no_other(seed, slow, tmp_path):
    planted = write_mixes(tmp_path, seed, slow)
    result = fleet(tmp_path)
    assert outliers(result) == planted
    for row in result["replicas"]:
        true_percent = 10 * (row["name"] in planted)
        assert row["low_percent"] < true_percent < row["high_percent"]
        assert row["slowdown_percent"] == pytest.approx(true_percent, abs=2)


def test_the_longest_context_alone_cannot_tell_the_mixes_apart_and_fleet_says_so(tmp_path):
    write_mixes(tmp_path, 0, sums=False)
    result = fleet(tmp_path)
    assert result["replicas"][0]["slowdown_percent"] > 10
    assert any("longest context" in note for note in result["notes"])


def gates(directory, base, new, status, times_us=MINUTES):
    """The result from raw records, and that from rollups."""
    folders = [each.write(directory / each.name, times_us, raw=True) for each in (base, new)]
    raw = compare(*folders, "--fail-above", 5, status=status)
    for folder in folders:
        for path in layout.series_files(folder, layout.RECORDS):
            path.unlink()
    rolled = compare(*folders, "--fail-above", 5, status=status)
    assert (raw["new"]["rollups"], rolled["new"]["rollups"]["reason"]) == (None, "pruned")
    return raw, rolled


@pytest.mark.parametrize(("contexts", "factor"), [((1500, 3500), 1), ((3500, 1500), 1.1)])
def test_compare_judges_the_speed_and_not_the_mix(contexts, factor, tmp_path):
    base = Replica("base", traffic=mix(contexts[0]))
    new = Replica("new", traffic=mix(contexts[1]), slow=slower(None, factor))
    for result in gates(tmp_path, base, new, status=int(factor > 1)):
        assert result["matched_share"] > 0.7
        for row in result["changes"]:
            if (row["phase"], row["statistic"]) == ("decode", "mean"):
                assert row["low_percent"] < 100 * (factor - 1) < row["high_percent"]


@pytest.mark.parametrize("old", ["base", "new"])
def test_a_side_without_the_sums_is_compared_by_the_longest_context(old, tmp_path):
    base = Replica("base", sums=old != "base")
    new = Replica("new", sums=old != "new", traffic=lambda _: Traffic(context=2200))
    new.slow = slower("layer.mlp", 1.2)
    for result in gates(tmp_path, base, new, status=1):
        assert {row["region"] for row in result["regressions"]} == {"layer.mlp"}
        assert result["regressions"][0]["change_percent"] == pytest.approx(20, abs=2)
        assert "longest context" in result["notes"][-1]


@pytest.mark.parametrize("recurring", [True, False], ids=["throughout", "one burst"])
def test_raw_records_and_rollups_agree_on_a_slower_tail(recurring, tmp_path):
    def slow(at_us, *_):
        if recurring:
            return 2.4 if random.Random(at_us).random() < 0.02 else 1
        return 2.4 if at_us // MINUTE_US % 60 == 3 and at_us % 140_000 == 0 else 1

    steady = {"detail_every": 10**6, "traffic": lambda _: Traffic(4, prefill_share=0)}
    times_us = bursts(MONDAY_US, MONDAY_US + 6 * MINUTE_US, MINUTE_US, 400)
    base, new = Replica("base", **steady), Replica("new", slow=slow, **steady)
    for result in gates(tmp_path, base, new, int(recurring), times_us):
        (p99,) = (
            r for r in result["changes"] if (r["region"], r["statistic"]) == ("forward", "p99")
        )
        assert p99["change_percent"] == pytest.approx(130, abs=20)
        assert all(row["statistic"] != "mean" for row in result["regressions"])


@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_trend_judges_the_speed_and_not_the_mix(factor, tmp_path):
    noon_us = MONDAY_US + 12 * HOUR_US
    replica = Replica(
        traffic=lambda at_us: mix(1500 if at_us < noon_us else 3500)(at_us),
        slow=slower(None, factor, noon_us),
    )
    replica.write(tmp_path, bursts(MONDAY_US, MONDAY_US + DAY_US, HOUR_US, 100))
    changes = summary(tmp_path)["trend"]["changes"]
    assert [each["began_unix_us"] for each in changes] == [noon_us] * (factor > 1)
    assert all(each["change_percent"] == pytest.approx(10, abs=2) for each in changes)
