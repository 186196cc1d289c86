"""Rollups as the agent writes them, and as pruning keeps them."""

import os
import time

from tests.rig import read_series
from tests.unit.analysis.replica_model import DAY_US, HOUR_US, MINUTE_US, Replica, bursts
from tests.unit.analysis.workload import summary
from vllm_probe import bi100_profile_flush, bi100_timer
from vllm_probe.agent import retention, rollups
from vllm_probe.agent.retention import Retention
from vllm_probe.formats import layout
from vllm_probe.rollups.forwards import ForwardRoller


def counted(folder):
    saved = read_series(folder, layout.ROLLUPS)
    return [(each["after"], each["last"]) for each in saved if each["series"] == layout.RECORDS]


def test_automatic_and_hand_flushed_records_are_counted_without_their_raw_file(start):
    worker = start()
    for _ in range(30):
        worker.step(bool)
    worker.cuda.synchronize()
    worker.save()
    with bi100_timer("vendor.part"):
        pass
    bi100_profile_flush(tp_rank=0, phase="vendor")
    assert len(worker.records()) == 31
    for path in worker.folder.glob("records-*"):
        path.unlink()
    phases = summary(worker.folder)["phases"]
    assert {name: row["count"] for name, row in phases.items()} == {"decode": 30, "vendor": 1}


def test_a_server_that_falls_idle_writes_its_last_minute_and_then_asks_for_no_wake_up(
    start, monkeypatch
):
    monkeypatch.setattr(rollups, "_LONGEST_WAIT_S", 0)
    worker = start()
    worker.step(bool)
    worker.cuda.synchronize()
    agent = worker.agent
    worker.export()
    assert worker.on_agent_thread(lambda: [agent.rollups.run()]) == [None]
    worker.wait_for_files()
    assert counted(worker.folder) == [(-1, 0)]


def test_a_fault_in_the_rollups_leaves_the_records(start, monkeypatch):
    monkeypatch.setattr(ForwardRoller, "_count", None)
    worker = start()
    worker.step(bool)
    worker.cuda.synchronize()
    assert len(worker.records()) == 1
    assert worker.metric("errors_total", "rollups") == 1


def stopped_launch(directory, days_ago, hours=3):
    first_us = (time.time_ns() // 1000 - days_ago * DAY_US) // DAY_US * DAY_US
    times_us = bursts(first_us, first_us + hours * HOUR_US, 10 * MINUTE_US, 20)
    folder = Replica().write(directory, times_us, raw=True)
    (folder / layout.STOPPING).write_text("{}")
    for path in folder.iterdir():
        os.utime(path, (times_us[-1] / 1e6,) * 2)
    return folder


def size(directory):
    return sum(path.stat().st_size for path in directory.glob("*/*"))


def test_rollups_are_merged_into_hours_and_then_days_as_they_age(tmp_path):
    old, recent, fresh = (stopped_launch(tmp_path, days) for days in (40, 2, 1))
    for path in fresh.iterdir():
        os.utime(path, (time.time() - 600,) * 2)
    Retention(tmp_path, 10**9).prune(tmp_path / "current")
    assert counted(old) == [(-1, 359)]
    assert counted(recent) == [(-1, 119), (119, 239), (239, 359)]
    assert len(counted(fresh)) == 18


def test_raw_records_go_first_then_detail_and_only_then_the_oldest_history(tmp_path):
    folders = [stopped_launch(tmp_path, days) for days in (4, 3, 2)]
    seen = []
    for max_bytes in (400_000, 180_000, 32_000):
        Retention(tmp_path, max_bytes).prune(tmp_path / "current")
        assert size(tmp_path) <= max_bytes
        raw = sum(bool(layout.series_files(folder, layout.RECORDS)) for folder in folders)
        seen.append((raw, [len(counted(folder)) for folder in folders]))
    assert seen == [(0, [3, 3, 3]), (0, [1, 1, 1]), (0, [0, 0, 1])]
    assert (folders[-1] / layout.LAUNCH).exists()
    assert summary(tmp_path)["records"] == 360


def test_under_a_small_cap_rollups_that_each_fill_a_file_are_merged_and_not_lost(tmp_path):
    now_us = time.time_ns() // 1000
    folder = Replica().write(tmp_path, bursts(now_us - HOUR_US, now_us, MINUTE_US, 100))
    whole = folder / "rollups-pod-0-90.jsonl"
    for number, line in enumerate(whole.read_bytes().splitlines(keepends=True)):
        whole.with_suffix(f".{number:06d}.jsonl").write_bytes(line)
    whole.unlink()
    assert size(tmp_path) > 400_000
    Retention(tmp_path, 300_000).prune(folder)
    assert size(tmp_path) <= 300_000
    assert summary(tmp_path)["records"] == 6000


def test_a_crash_loop_does_not_push_out_history(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_ENDED_LAUNCHES", 2)
    served = stopped_launch(tmp_path, 2)
    for number in range(4):
        (folder := tmp_path / f"29990101T000000Z-{number:08x}").mkdir()
        (folder / "crash_1.crash").write_text("{}")
        os.utime(folder / "crash_1.crash", (time.time() - 600 + number,) * 2)
    Retention(tmp_path, 10**9).prune(tmp_path / "current")
    assert len(layout.launch_folders(tmp_path)) == 3
    assert counted(served)
