"""The whole agent on a real volume of 20 MB, which something else fills."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.rig import ProbedWorker
from tests.serving.server import ROOT, until
from tests.unit.analysis.workload import command, summary
from tests.volumes import fill, small_volume
from vllm_probe.agent.losses import LossLog
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.loss import Losses
from vllm_probe.formats.reading import read_saved
from vllm_probe.formats.scheduler import Engine
from vllm_probe.timing.clocks import HostClock


@pytest.fixture
def volume(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    with small_volume(tmp_path / "volume") as path:
        yield path


@pytest.fixture
def worker(volume):
    with ProbedWorker(HostClock(), volume / "probe", LOG_EVERY=0) as worker:
        until(lambda: len(list(worker.folder.glob(layout.RESERVES))) == 4, 10, "reserve")
        yield worker


def serve(worker, steps):
    for _ in range(steps):
        worker.step(time.sleep, 0.002)
    worker.save()


def fail(error):
    raise error


def test_crashes_on_a_full_volume_are_explained_from_the_folder(worker, volume):
    serve(worker, 60)
    for error in (RuntimeError("CUDA out of memory"), KeyError(), IndexError()):
        fill(volume)
        with pytest.raises(type(error)):
            worker.step(fail, error)
    assert [len(bundle["metrics_tail"]) for bundle in worker.bundles()] == [50] * 3
    assert json.loads(command("explain", worker.folder, "--json").stdout)["kind"] == "oom"
    assert {path.stat().st_mode & 0o777 for path in worker.folder.glob(layout.BUNDLES)} == {0o600}


def test_a_volume_that_is_full_from_the_start_hides_neither_the_loss_nor_the_crash(volume):
    fill(volume)
    with ProbedWorker(HostClock(), volume / "probe", LOG_EVERY=0) as worker:
        serve(worker, 20)
        assert "the volume was full" in command("summary", worker.folder, status=2).stderr
        with pytest.raises(MemoryError):
            worker.step(fail, MemoryError())
    assert json.loads(command("explain", worker.folder, "--json").stdout)["kind"] == "oom"


def test_a_segfaults_stack_is_saved_on_a_full_volume(volume):
    script = f"""
import ctypes, pathlib
from tests.rig import ProbedWorker
from tests.volumes import fill
from vllm_probe.timing.clocks import HostClock
ProbedWorker(HostClock(), {str(volume / "probe")!r}).save()
fill(pathlib.Path({str(volume)!r}))
ctypes.string_at(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=False)
    (stack,) = volume.glob(f"probe/*/{layout.FATAL_STACKS}")
    assert "in string_at" in stack.read_text()


def test_what_a_full_volume_lost_is_said_while_it_is_full_and_recording_resumes(worker, volume):
    serve(worker, 20)
    filler = fill(volume)
    serve(worker, 30)
    found = summary(worker.folder)
    (lost,) = found["lost"]
    assert (lost["reason"], lost["rows"]["records"], found["healthy"]) == ("disk_full", 30, None)
    assert "cannot judge" in command("stalls", worker.folder, "--allow", "x=0", status=2).stderr
    filler.unlink()
    serve(worker, 20)
    assert len(worker.records()) == 40


def test_a_volume_full_of_old_launches_records_the_new_one(volume):
    for number in range(19):
        old = volume / "probe" / f"20260102T0304{number:02d}Z-0123abcd"
        old.mkdir(parents=True)
        (old / "records-a-1.jsonl").write_bytes(bytes(1_000_000))
        (old / "crash_1.crash").write_text("{}")
        for path in old.iterdir():
            os.utime(path, (number, number))
    fill(volume).rename(old / "records-a-1.000001.jsonl.gz")
    with ProbedWorker(HostClock(), volume / "probe", LOG_EVERY=0) as worker:
        serve(worker, 20)
        assert (len(worker.records()), summary(worker.folder)["lost"]) == (20, [])
    assert len(list(volume.glob(f"probe/*/{layout.BUNDLES}"))) == 19
    assert list(volume.glob(f"probe/*/{layout.RESERVES}")) == []


def test_a_shared_volume_keeps_its_margin_and_loses_nothing(worker, volume):
    (volume / "model.safetensors").write_bytes(bytes(10_000_000))
    least_free = 1e9
    for _ in range(300):
        line = os.urandom(50_000).hex().encode() + b"\n"
        worker.agent.folder.append(layout.GPU, line, Rows.since(0))
        time.sleep(0.02)
        least_free = min(least_free, shutil.disk_usage(volume).free)
    assert least_free > 2_000_000
    assert worker.metric("dropped_total", layout.GPU) == 0


def test_a_neighbour_that_fills_the_volume_costs_no_earlier_bundle(volume):
    old = volume / "probe/20260102T030405Z-0123abcd"
    old.mkdir(parents=True)
    for name, size in (("crash_1.crash", 100_000), ("records-a-1.000001.jsonl.gz", 3_000_000)):
        (old / name).write_bytes(bytes(size))
        os.utime(old / name, (1, 1))
    fill(volume)
    with ProbedWorker(HostClock(), volume / "probe"):
        assert [path.name for path in old.iterdir()] == ["crash_1.crash"]


def test_the_key_of_request_ids_comes_back_while_the_engine_is_busy(start):
    worker = start()
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_blocks": 1, "kv_block_tokens": 1}
    engine = Engine(run="run", host="a", pid=1, dp_rank=0, id_key="00", **limits)
    worker.agent.start_engine(engine, str).await_step(time.perf_counter_ns() // 1000)
    time.sleep(0.3)
    shutil.rmtree(worker.folder, ignore_errors=True)
    until(lambda: list(worker.folder.glob(layout.ENGINES)), 5, "engine's file")


def test_any_number_of_losses_fits_the_file_with_none_forgotten(tmp_path):
    log, now_us = LossLog(Counters()), time.time_ns() // 1000
    for number in range(1000):
        series, at_us = layout.SERIES[number % len(layout.SERIES)], now_us + number * 10**7
        log.add(series, 10**6, "disk_error", at_us, at_us + 1)
    log.save(tmp_path / "lost.json")
    assert (tmp_path / "lost.json").stat().st_size == 8192
    assert sum(loss.rows for loss in read_saved(Losses, tmp_path / "lost.json").losses) == 10**9


def test_making_room_at_start_up_leaves_the_monitors_margin_under_the_cap(volume, monkeypatch):
    monkeypatch.setattr("vllm_probe.agent.monitor.Monitor._prune", lambda _: None)
    old = volume / "probe/20260102T030405Z-0123abcd"
    old.mkdir(parents=True)
    for number in range(180):
        path = old / f"records-a-1.{number:06d}.jsonl.gz"
        path.write_bytes(bytes(100_000))
        os.utime(path, (number, number))
    with ProbedWorker(HostClock(), volume / "probe", MAX_MB=8):
        assert len(list(old.iterdir())) == 70
