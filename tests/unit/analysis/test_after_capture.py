"""What a capture did to a server's speed: in `capture` itself, in the trend and in `fleet`."""

import math
import random
from types import SimpleNamespace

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
from tests.unit.analysis.test_fleet import fleet, write_fleet
from tests.unit.analysis.workload import summary
from vllm_probe.analysis import capture as asking
from vllm_probe.analysis.history.captures import captures_of
from vllm_probe.analysis.traces.fold import Fold
from vllm_probe.formats import layout
from vllm_probe.formats.base import Process
from vllm_probe.formats.capture import CaptureAnswer
from vllm_probe.formats.rollup import HOUR_S, decode_lines, encode_line
from vllm_probe.rollups.merging import coarsen

SECOND_US = 10**6


def save_answer(folder, at_us, **changes):
    process = Process(role="worker", host="pod-0", pid=90, tp_rank=0, dp_rank=0)
    facts = {"state": "saved", "began_unix_us": at_us, "ended_unix_us": at_us + SECOND_US}
    answer = CaptureAnswer(id=str(at_us), process=process, **facts | changes)
    path = layout.capture_answer_file(folder, answer.id, process.host, process.pid)
    path.write_text(answer.model_dump_json())
    return answer


AT_US = MONDAY_US + MINUTE_US


@pytest.fixture
def speed(tmp_path, monkeypatch):
    """What `capture` measures of a server that took one at AT_US."""
    now = SimpleNamespace(time_ns=lambda: 1000 * (AT_US + SECOND_US), sleep=bool)
    monkeypatch.setattr(asking, "time", now)

    def speed(replica, first_us=MONDAY_US, end_us=AT_US + 5 * SECOND_US, earlier_us=None):
        folder = replica.write(tmp_path, range(first_us, end_us, 50_000), raw=True, rollups=False)
        if earlier_us:
            save_answer(folder, earlier_us)
        earlier = captures_of([folder])
        saved = [(folder, save_answer(folder, AT_US))]
        return asking.Capture(10, saved, [], earlier).measure_speed()

    return speed


@pytest.mark.parametrize(("factor", "verdict"), [(1.15, "slower"), (0.85, "faster")])
def test_a_change_at_the_capture_is_measured(speed, factor, verdict):
    for change in speed(Replica(slow=slower(None, factor, AT_US))).values():
        assert change.verdict == verdict
        assert change.low_percent < 100 * (factor - 1) < change.high_percent


class SlowLaunches(Replica):
    """From the capture on its host takes longer, and its GPU hides that."""

    def rows(self, times_us):
        for series, pid, row in super().rows(times_us):
            if series == layout.RECORDS and row[0].time_unix_us >= AT_US:
                for region in row[1].regions.values():
                    region.host_ms *= 1.3
            yield series, pid, row


def test_slower_launches_show_in_the_hosts_time_alone(speed):
    measured = speed(SlowLaunches())
    assert [measured[key].verdict for key in ("forward", "host")] == ["within_noise", "slower"]
    answer = SimpleNamespace(paused_ms=1, ended_by="steps", events=1)
    on_gpu = Fold(traces=[SimpleNamespace(steps=1)], on_gpu=True)
    notes = " ".join(asking.Capture(1, [(None, answer)], [], []).notes(on_gpu, measured))
    assert f"on the host was {measured['host'].change_percent:+.1f}%" in notes
    assert "until the server restarts" in notes


def test_the_traced_steps_and_other_traffic_are_no_change(speed):
    replica = Replica(
        slow=slower(None, 5, AT_US, AT_US + SECOND_US),
        traffic=lambda at_us: Traffic() if at_us < AT_US else Traffic(34, 2000),
    )
    assert speed(replica)["forward"].verdict == "within_noise"


def test_a_server_whose_speed_wanders_is_not_said_to_have_changed(speed):
    def wander(at_us, *_):
        if at_us >= AT_US:
            return 1.15
        return math.exp(random.Random(at_us // (3 * SECOND_US)).gauss(0, 0.1))

    change = speed(Replica(slow=wander))["forward"]
    assert change.change_percent > 10
    assert change.verdict == "within_noise"


@pytest.mark.parametrize(
    "little",
    [
        {"first_us": AT_US - 9 * SECOND_US},
        {"end_us": AT_US + 12 * SECOND_US // 10},
        {"earlier_us": AT_US - 9 * SECOND_US},
    ],
    ids=["before", "after", "since the last capture"],
)
def test_too_few_steps_give_no_figure(speed, little):
    assert speed(Replica(slow=slower(None, 2, AT_US)), **little)["forward"] is None


@pytest.mark.parametrize(
    ("slow_from_min", "traced", "named"),
    [(10, True, True), (0, True, False), (7, True, False), (14, True, False), (10, False, False)],
    ids=["at it", "always slow", "slow before it", "slow later", "refused"],
)
def test_fleet_names_a_capture_only_where_the_slowdown_began(
    tmp_path, slow_from_min, traced, named
):
    times_us = bursts(MONDAY_US, MONDAY_US + 20 * MINUTE_US, MINUTE_US, 100)
    odd = {"slow": slower(None, 1.4, MONDAY_US + slow_from_min * MINUTE_US)}
    write_fleet(tmp_path, odd, count=3, times_us=times_us)
    (folder,) = layout.launch_folders(tmp_path / "pod-2" / "vllm-probe")
    refused = {} if traced else {"state": "refused", "began_unix_us": None}
    save_answer(folder, MONDAY_US + 10 * MINUTE_US + SECOND_US, **refused)
    slowest = fleet(tmp_path)["replicas"][0]
    assert (slowest["name"], slowest["outlier"]) == ("pod-2", True)
    assert (slowest["cause"] == "capture") == named


def test_fleet_names_a_capture_from_before_the_hour_that_it_judges(tmp_path):
    at_us = MONDAY_US + HOUR_US + 10 * SECOND_US
    times_us = bursts(MONDAY_US, MONDAY_US + 3 * HOUR_US, 10 * MINUTE_US, 100)
    write_fleet(tmp_path, {"slow": slower(None, 1.2, at_us)}, count=3, times_us=times_us)
    save_answer(*layout.launch_folders(tmp_path / "pod-2" / "vllm-probe"), at_us)
    assert fleet(tmp_path)["replicas"][0]["cause"] == "capture"


SLOW_FROM_US = MONDAY_US + 12 * HOUR_US + 22 * MINUTE_US
DAY = bursts(MONDAY_US, MONDAY_US + DAY_US, 5 * MINUTE_US, 20)


def merge_into_hours(folder):
    for path in layout.series_files(folder, layout.ROLLUPS):
        hours = coarsen(list(decode_lines(path.read_bytes())), HOUR_S)
        path.write_bytes(b"".join(map(encode_line, hours)))


def trend_causes(directory):
    (change,) = summary(directory)["trend"]["changes"]
    return [cause["kind"] for cause in change["causes"]]


@pytest.mark.parametrize("hourly", [False, True])
@pytest.mark.parametrize(("later_min", "named"), [(0, True), (25, False), (-20, False)])
def test_the_trend_names_a_capture_only_where_the_slowdown_began(
    tmp_path, hourly, later_min, named
):
    folder = Replica(slow=slower(None, 1.15, SLOW_FROM_US)).write(tmp_path, DAY)
    if hourly:
        merge_into_hours(folder)
    save_answer(folder, SLOW_FROM_US + later_min * MINUTE_US)
    assert trend_causes(tmp_path) == ["capture"] * named


def test_a_capture_just_after_a_restart_is_not_blamed_for_what_that_changed(tmp_path):
    Replica().write(tmp_path, [at_us for at_us in DAY if at_us < SLOW_FROM_US])
    later = Replica(slow=slower(None, 1.15), seed=1)
    save_answer(later.write(tmp_path, [us for us in DAY if us > SLOW_FROM_US]), SLOW_FROM_US)
    assert trend_causes(tmp_path) == []
