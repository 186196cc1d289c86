import os
import shutil
import time
from pathlib import Path

import pytest

from vllm_probe.agent import retention
from vllm_probe.agent.retention import Retention
from vllm_probe.formats.heartbeat import HeartbeatWriter

STOPPED = ("launch.json", "heartbeat.json", "stopping.json", "records-h-1.jsonl")
KILLED = ("launch.json", "heartbeat.json", "state-h-1.json")
CRASHED = (*KILLED, "crash_1.crash")


def launch(directory, number, ages_s):
    folder = directory / f"20260101T000000Z-{number:08x}"
    folder.mkdir()
    for name, age_s in ages_s.items():
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (time.time() - age_s,) * 2)
    return folder


def test_a_users_own_temporary_file_is_never_deleted(tmp_path):
    own = {"notes.tmp": 9000, ".download.iso.partial": 9000}
    current = launch(tmp_path, 1, {"records-h-1.000001.jsonl.gz": 9000, **own})
    Retention(tmp_path, 0).prune(current)
    assert names(current) == set(own)


def test_the_oldest_records_go_first_and_a_failures_evidence_last(tmp_path):
    failed = launch(
        tmp_path,
        1,
        {
            "records-h-1.000001.jsonl.gz": 9500,
            "records-h-1.000002.jsonl.gz": 9030,
            "records-h-1.jsonl": 9000,
            "crash_1.crash": 9000,
            "notes.txt": 99999,
        },
    )
    stopped = launch(tmp_path, 2, {"records-h-2.jsonl": 5000, "stopping.json": 5000})
    current = launch(tmp_path, 3, {"records-h-3.000001.jsonl.gz": 70, "records-h-3.jsonl": 0})
    (tmp_path / "records-h-9.jsonl").write_bytes(bytes(10_000))
    order = []
    for max_bytes in range(800, -1, -100):
        before = set(tmp_path.glob("*/*"))
        Retention(tmp_path, max_bytes).prune(current)
        order += [path.name for path in before - set(tmp_path.glob("*/*"))]
    assert order == [
        "records-h-1.000001.jsonl.gz",
        "records-h-2.jsonl",
        "stopping.json",
        "records-h-3.000001.jsonl.gz",
        "records-h-1.000002.jsonl.gz",
        "records-h-1.jsonl",
        "crash_1.crash",
    ]
    assert not stopped.exists()
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {
        failed / "notes.txt",
        current / "records-h-3.jsonl",
        tmp_path / "records-h-9.jsonl",
    }


def test_requests_outlive_later_records_within_a_fifth_of_the_cap(tmp_path):
    requests = {f"requests-h-1.00000{n}.jsonl.gz": 9000 - n for n in range(1, 4)}
    records = {f"records-h-1.{n:06d}.jsonl.gz": 900 - n for n in range(1, 12)}
    current = launch(tmp_path, 1, requests | records)
    Retention(tmp_path, 1000).prune(current)
    assert names(current) == {*list(requests)[1:], *list(records)[3:]}


def ended(directory, number, names):
    """A higher number ended later."""
    return launch(directory, number, dict.fromkeys(names, 100_000 - number))


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def current(tmp_path):
    return launch(tmp_path, 9999, {})


def test_an_ended_folder_is_listed_again_only_if_it_changes(tmp_path, current, monkeypatch):
    folders = [ended(tmp_path, number, CRASHED) for number in range(20)]
    pruner = Retention(tmp_path, 10**6)
    pruner.prune(current)
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path) or iterdir(path))
    pruner.prune(current)
    assert listed == [current]
    os.utime(folders[3], (0, 0))
    pruner.prune(current)
    assert listed == [current, folders[3], current]


def test_what_somebody_else_deleted_is_no_longer_counted(tmp_path, current):
    kept = ended(tmp_path, 1, STOPPED)
    emptied, removed = (ended(tmp_path, number, CRASHED) for number in (2, 3))
    os.utime(emptied, (0, 0))
    pruner = Retention(tmp_path, 1200)
    pruner.prune(current)
    shutil.rmtree(removed)
    (emptied / "crash_1.crash").unlink()
    (current / "records-h-9.jsonl").write_bytes(bytes(500))
    pruner.prune(current)
    assert names(kept) == set(STOPPED)


def test_a_pile_of_tiny_folders_loses_stops_first_and_bundles_last(tmp_path, current, monkeypatch):
    kinds = (CRASHED, KILLED, STOPPED, CRASHED, KILLED, STOPPED)
    folders = [ended(tmp_path, number, kind) for number, kind in enumerate(kinds)]
    pruner, order = Retention(tmp_path, 10**6), []
    for limit in range(6, 0, -1):
        monkeypatch.setattr(retention, "MAX_ENDED_LAUNCHES", limit)
        pruner.prune(current)
        order += [n for n, folder in enumerate(folders) if not folder.exists() and n not in order]
        assert len(order) == 6 - limit
    assert order == [2, 5, 1, 4, 0]
    assert names(folders[3]) == set(CRASHED)
    assert current.exists()


def test_an_empty_folder_goes_unless_it_is_new(tmp_path, current):
    old, new = launch(tmp_path, 1, {}), launch(tmp_path, 2, {})
    os.utime(old, (0, 0))
    Retention(tmp_path, 10**6).prune(current)
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.parametrize(
    "draft",
    [
        ".k3j2h1_q.partial",
        ".memory-h-1.snapshot.pickle.1.partial",
        "heartbeat.json.1-2.tmp",
        "records-h-1.000002.jsonl.tmp",
    ],
)
def test_a_draft_counts_and_goes_first_unless_it_is_being_written(tmp_path, draft):
    records = {f"records-h-1.00000{number}.jsonl.gz": 9000 - number for number in (1, 2)}
    current = launch(tmp_path, 1, {**records, draft: 0})
    Retention(tmp_path, 200).prune(current)
    assert names(current) == {draft, "records-h-1.000002.jsonl.gz"}
    os.utime(current / draft, (time.time() - 600,) * 2)
    Retention(tmp_path, 100).prune(current)
    assert names(current) == {"records-h-1.000002.jsonl.gz"}


def test_an_idle_server_keeps_its_open_files_until_it_ends(tmp_path, current):
    other = launch(tmp_path, 1, dict.fromkeys(("launch.json", "records-h-1.jsonl"), 9000))
    heartbeat, pruner = HeartbeatWriter(), Retention(tmp_path, 0)
    heartbeat.beat(other, "run", "h")
    os.utime(other / "heartbeat.json", (0, 0))
    pruner.prune(current)
    assert names(other) == {"launch.json", "heartbeat.json", "records-h-1.jsonl"}
    heartbeat.close()
    pruner.prune(current)
    assert not other.exists()


def test_a_missing_directory_is_no_error(tmp_path):
    Retention(tmp_path / "gone", 0).prune(tmp_path / "gone" / "launch")
    assert names(tmp_path) == set()
