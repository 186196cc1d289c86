"""Errors, hangs and stops of an agent in this process, on the simulated device."""

import contextlib
import json
import os
import pickle
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from tests.serving.server import until
from tests.simulated_cuda import ECC_ERROR, ILLEGAL_ACCESS
from vllm_probe.agent import agent as agents
from vllm_probe.agent import hangs
from vllm_probe.crash.verdict import launch_verdict
from vllm_probe.formats import layout


def fail(error):
    raise error


def test_an_error_passes_through_and_its_repeats_are_only_counted(start, termination_log):
    worker, error = start(), RuntimeError("CUDA out of memory, with planted-secret-1")
    for _ in range(3):
        with pytest.raises(RuntimeError) as caught:
            worker.step(fail, error)
        assert caught.value is error
    (bundle,) = worker.bundles()
    assert (bundle["error"]["kind"], bundle["in_flight"]["step"]) == ("oom", 0)
    assert bundle["in_flight"]["scheduled_tokens"] == [1] * 8
    assert worker.metric("crashes_total", "oom") == 3
    summary = termination_log.read_text()
    assert 1 < len(summary.splitlines()) <= 15
    assert "planted-secret-1" not in summary + json.dumps(bundle)


def test_an_errors_bundle_has_the_forwards_just_before_it(start):
    worker = start(free_running=True)
    for _ in range(60):
        worker.step(bool)
    with pytest.raises(ZeroDivisionError):
        worker.step(divmod, 1, 0)
    steps = [record["metadata"]["step"] for record in worker.bundles()[0]["metrics_tail"]]
    assert steps == list(range(10, 60))


def test_a_failed_steps_tensors_are_freed_at_once_and_by_the_serving_thread(start):
    freed_by = []

    class Tensor:
        def __del__(self):
            freed_by.append(threading.current_thread())

    def model():
        activations = Tensor()
        raise MemoryError(f"CUDA out of memory beside a {type(activations).__name__}")

    worker = start()
    with contextlib.suppress(MemoryError):
        worker.step(model)
    assert (len(worker.bundles()), freed_by) == (1, [threading.current_thread()])


def test_an_error_after_the_stop_began_is_no_crash(start):
    worker = start()
    with worker.agent.orderly_stop({}), pytest.raises(ZeroDivisionError):
        worker.step(divmod, 1, 0)
    assert worker.bundles() == []


def test_the_first_out_of_memory_saves_a_snapshot_that_the_failing_thread_took(start):
    worker = start()
    worker.agent.failures._history = SimpleNamespace(snapshot=threading.get_ident)
    with pytest.raises(MemoryError):
        worker.step(fail, MemoryError("CUDA out of memory"))
    (snapshot,) = worker.folder.glob(layout.SNAPSHOTS)
    assert worker.bundles()[0]["memory_snapshot"] == snapshot.name
    assert pickle.loads(snapshot.read_bytes()) == threading.get_ident()


@pytest.mark.parametrize(
    ("fault", "kind", "steps_ahead", "step"),
    [(ILLEGAL_ACCESS, "cuda", None, 1), (ECC_ERROR, "hardware", 2, 4)],
)
def test_a_device_error_that_only_the_probe_sees(start, fault, kind, steps_ahead, step):
    """An engine that is at most two steps ahead has seen all but the last two finish."""
    worker = start(steps_ahead=steps_ahead, HANG_SECONDS=1)
    worker.step(worker.cuda.kernel, 1), worker.cuda.run()
    assert len(worker.records()) == 1
    for _ in range(5):
        worker.step(worker.cuda.kernel, 1)
    worker.cuda.fault = fault
    until(lambda: not worker.recorder.steps.ring.busy, 20, "sleep")
    (bundle,) = worker.bundles()
    assert (bundle["error"]["kind"], bundle["process"]["tp_rank"]) == (kind, 0)
    assert (bundle["in_flight"]["step"], bundle["in_flight"]["waiting_on"]) == (step, "device")
    assert worker.metric("errors_total", "records") == 0
    assert set(worker.cuda.allocator_threads) == {threading.current_thread().name}


def test_a_misused_event_is_the_probes_fault_and_not_the_devices(start):
    worker = start()
    worker.step(worker.cuda.kernel, 1)
    worker.cuda.fault = "operation not permitted when stream is capturing"
    worker.save()
    assert (worker.bundles(), worker.metric("errors_total", "records")) == ([], 1)


def test_a_hang_on_the_device_is_reported_though_the_host_is_idle(start, termination_log):
    worker = start(HANG_SECONDS=1)
    worker.step(worker.cuda.kernel, 4)
    (bundle,) = until(worker.bundles, 20, "bundle")
    assert (bundle["error"]["kind"], bundle["in_flight"]["waiting_on"]) == ("hang", "device")
    assert "hang" in until(termination_log.read_text, 10, "termination log")
    worker.cuda.run()
    until(lambda: worker.bundles()[0]["hang"]["finished_after_seconds"], 10, "note")
    until(lambda: not termination_log.read_text(), 10, "withdrawal")
    assert worker.metric("hangs_total") == 1


@pytest.mark.parametrize("finishes", [True, False], ids=["drained", "killed"])
def test_a_stop_in_an_old_forward_is_a_hang_only_if_it_never_ends(start, monkeypatch, finishes):
    monkeypatch.setattr(hangs, "HUNG_AT_STOP_S", 0.1)
    worker = start()
    worker.step(worker.cuda.kernel, 4)
    time.sleep(0.2)
    with worker.agent.orderly_stop({}):
        assert worker.bundles() == []
        if finishes:
            worker.cuda.run(), worker.save()
    assert [b["hang"]["ended_by_stop"] for b in worker.bundles()] == ([] if finishes else [True])
    agents.leave()
    verdict = launch_verdict([worker.folder])
    assert (verdict.status, verdict.kind) == (("stopped", None) if finishes else ("failed", "hang"))


@pytest.fixture
def blocked(start):
    """A worker whose directory has stopped answering: opening a pipe waits for its reader."""
    worker = start(free_running=True)
    process = worker.agent.identity.process
    path = layout.process_file(worker.folder, layout.RECORDS, process.host, process.pid, ".jsonl")
    os.mkfifo(path)
    worker.step(bool)
    worker.export()

    def unblock():
        # Deleted first, so that the writer counts what went into it and makes an ordinary file.
        pipe = os.open(path, os.O_PATH)
        path.unlink()
        reader = os.open(f"/proc/self/fd/{pipe}", os.O_RDONLY | os.O_NONBLOCK)
        until(lambda: not worker.agent.folder._writer.busy, 30, "empty queue")
        os.close(reader), os.close(pipe)

    yield worker, unblock
    if path.is_fifo():
        unblock()


def test_a_blocked_directory_holds_an_exception_for_under_2_s(blocked, caplog, termination_log):
    worker, unblock = blocked
    began_s = time.monotonic()
    with pytest.raises(MemoryError):
        worker.step(fail, MemoryError("CUDA out of memory"))
    assert time.monotonic() - began_s < 2
    assert worker.bundles() == []
    assert "failure of kind oom" in caplog.text
    assert "failure of kind oom" in termination_log.read_text()
    assert worker.metric("crashes_total", "oom") == 1
    unblock()
    assert [bundle["error"]["kind"] for bundle in worker.bundles()] == ["oom"]


def test_a_blocked_directory_holds_all_stages_of_a_stop_for_under_2_s(blocked):
    worker, _ = blocked
    began_s = time.monotonic()
    with worker.agent.orderly_stop({}), worker.agent.orderly_stop({}):
        pass
    agents.leave()
    assert time.monotonic() - began_s < 2
    assert not (worker.folder / layout.STOPPING).exists()


def test_with_a_blocked_directory_the_metrics_go_on_and_lost_records_are_counted(blocked):
    worker, unblock = blocked
    for _ in range(400):
        worker.step(bool)
        worker.export()
    until(lambda: worker.metric("tokens_total", "decode") == 401 * 8, 10, "count of every token")
    assert worker.metric("dropped_total", "records") > 0
    unblock()
    assert len(worker.records()) + worker.metric("dropped_total", "records") == 401


def test_a_signals_exception_ends_the_wait_for_a_bundle(start):
    def stop(*_):
        raise SystemExit

    class Slow(Exception):
        def __str__(self):
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait(30)
            return "slow"

    worker, released = start(), threading.Event()
    before = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(SystemExit):
            worker.step(fail, Slow())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        released.set()
        until(worker.bundles, 20, "bundle")
        worker.save()
        signal.signal(signal.SIGTERM, before)
