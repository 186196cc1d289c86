"""A worker's agent in this process, with its real threads and files, on the simulated device."""

import gc
import json
import os
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

import vllm_probe
from tests.rig import read_series
from tests.serving.server import until
from vllm_probe.adapters.patches import Patches
from vllm_probe.adapters.v1_steps import wrap_steps
from vllm_probe.agent import agent as agents
from vllm_probe.agent import exporter
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.structure import Target
from vllm_probe.timing.tape import make_timer


def saved(worker, series=layout.RECORDS):
    """What has reached the files by itself."""
    return read_series(worker.folder, series)


def slow_forwards(worker):
    """Other stalls come by chance, such as a long collection of an earlier test's garbage."""
    return [stall for stall in saved(worker, layout.STALLS) if stall["kind"] == "slow_forward"]


def test_the_last_forward_is_read_after_the_server_has_gone_idle(start):
    worker = start()
    worker.step(worker.cuda.kernel, 4)
    assert worker.records() == []
    worker.cuda.run()
    (record,) = until(lambda: saved(worker), 10, "record")
    assert (record["regions"]["step.execute"]["total_ms"], worker.cuda.waits) == (4, 0)


def test_a_model_on_a_stream_that_is_still_busy_is_read_once_it_has_finished(start):
    worker = start(free_running=True)
    model, side = worker.model, worker.cuda.Stream()

    def on_the_side(*args, **kwargs):
        with worker.cuda.stream(side):
            return model(*args, **kwargs)

    worker.model = on_the_side
    worker.step(worker.cuda.kernel, 1000)
    worker.save()
    (record,) = until(lambda: saved(worker), 10, "record")
    assert (record["model_forward_event_count"], worker.metric("errors_total", "records")) == (1, 0)


def test_a_region_on_a_stream_that_is_still_busy_is_read_once_it_has_finished(start):
    worker = start(free_running=True)

    def on_the_side():
        with worker.cuda.stream(worker.cuda.Stream()), vllm_probe.bi100_timer("copy"):
            worker.cuda.kernel(1000)

    worker.step(on_the_side)
    worker.save()
    (record,) = until(lambda: saved(worker), 10, "record")
    assert record["regions"]["copy"]["count"] == 1
    assert (worker.features_off(), worker.metric("dropped_total", "records")) == ([], 0)


def test_an_idle_agent_has_no_deadline_but_the_heartbeat_and_wakes_for_the_next_forward(start):
    worker = start(free_running=True)
    ring = worker.recorder.steps.ring
    for count in (1, 2):
        worker.step(worker.cuda.kernel, 1)
        assert ring.busy
        until(lambda n=count: len(saved(worker)) == n, 10, "record")
        until(lambda: not ring.busy, 10, "sleep")
    assert worker.on_agent_thread(worker.agent.exporter.run) is None

    def names():
        return sorted(t.name for t in threading.enumerate() if t.name.startswith("vllm-probe"))

    until(lambda: names() == ["vllm-probe-agent", "vllm-probe-files"], 10, "end of other threads")


def test_a_state_that_has_not_changed_is_not_written_again(start, monkeypatch):
    worker = start()
    monkeypatch.setattr(worker.agent.state, "_save_every_s", 0.01)
    (path,) = until(lambda: list(worker.folder.glob(layout.STATES)), 10, "state")
    gc.disable()
    try:
        worker.save()
        time.sleep(1.5)
        written = path.read_bytes()
        time.sleep(1.5)
        assert path.read_bytes() == written
        worker.agent.counters.add("hangs_total")
        until(lambda: b"hangs_total" in path.read_bytes(), 10, "new state")
    finally:
        gc.enable()


def test_setting_the_clock_changes_the_time_of_day_and_no_duration(start, monkeypatch):
    worker = start(free_running=True)
    worker.step(bool)
    monkeypatch.setattr("vllm_probe.timing.steps.time_ns", lambda: time.time_ns() + 3600 * 10**9)
    worker.step(bool)
    first, second = (record["metadata"] for record in worker.records())
    assert second["time_unix_us"] - first["time_unix_us"] > 3600e6
    assert 0 < second["monotonic_us"] - first["monotonic_us"] < 600e6


def rename_a_field(output):
    del output.scheduled_cached_reqs


def put_none_among_the_counts(output):
    output.scheduled_cached_reqs.num_computed_tokens = [None]


@pytest.mark.parametrize("spoil", [rename_a_field, put_none_among_the_counts])
def test_a_batch_that_cannot_be_read_costs_only_the_batchs_facts(start, spoil, caplog):
    worker = start(free_running=True, HANG_SECONDS=1)
    spoil(worker.output)
    assert [worker.step(str.upper, text) for text in "ab"] == ["A", "B"]
    facts = [record["metadata"] for record in worker.records()]
    assert [(each["step"], each["phase"]) for each in facts] == [(0, "unknown"), (1, "unknown")]
    assert not {"requests", "prefill_tokens", "decode_tokens", "context_len"} & facts[0].keys()
    assert worker.metric("errors_total", "batch") == 1
    assert caplog.text.count("'batch' failed") == 1
    (bundle,) = worker.step(until, worker.bundles, 20, "hang bundle")
    assert (bundle["error"]["kind"], bundle["in_flight"]["requests"]) == ("hang", None)


def test_a_feature_that_fails_is_off_and_the_records_go_on(start, monkeypatch):
    worker = start(free_running=True)
    monkeypatch.setattr(exporter, "count_automatic", divmod)
    for count in (1, 2, 3):
        worker.step(bool)
        assert len(worker.records()) == count
    assert worker.metric("errors_total", "metrics") == 1
    worker.step(worker.cuda.kernel, 150)
    until(lambda: slow_forwards(worker), 10, "stall")
    assert worker.features_off() == ["metrics"]


def test_with_records_off_the_losses_are_counted_and_nothing_reads_as_hung(start, monkeypatch):
    worker = start(free_running=True, HANG_SECONDS=1)
    monkeypatch.setattr("vllm_probe.agent.records.Record", None)
    for _ in range(3):
        worker.step(bool)
        assert worker.records() == []
    until(lambda: not worker.recorder.steps.ring.busy, 10, "sleep")
    assert (worker.metric("dropped_total", "records"), worker.bundles()) == (3, [])
    assert worker.metric("errors_total", "records") == 1


def test_without_automatic_records_hand_flushed_ones_reach_the_files(start):
    worker = start(AUTO=0)

    @vllm_probe.bi100_profile_transaction
    def model():
        with vllm_probe.bi100_timer("model.forward"):
            worker.cuda.kernel(2)
        return vllm_probe.bi100_profile_flush(tp_rank=0, phase="decode")

    record = worker.step(model)
    assert until(lambda: saved(worker), 10, "record") == [record]
    assert record["metadata"] == {"phase": "decode"}
    assert worker.metric("dropped_total", "records") == 0


def test_sync_mode_waits_for_the_device_and_times_with_the_host(start, caplog):
    worker = start(MODE="sync")
    worker.step(worker.cuda.kernel, 4)
    assert worker.cuda.waits == 6
    (record,) = worker.records()
    assert (record["metadata"]["clock"], record["event_count"]) == ("host", 3)
    for name in record["regions"]:
        assert caplog.text.count(f"[BI100_PROFILE] {name} ") == 1


def test_a_slow_device_step_is_a_stall_though_the_host_had_left_it(start):
    worker = start(DETAIL_EVERY=0)
    times_ms = [5] * 9 + [150, 5, 5, 350, 5]
    for ms in times_ms:
        worker.step(worker.cuda.kernel, ms)
    worker.cuda.run()
    until(lambda: len(slow_forwards(worker)) == 2, 10, "stalls")
    found = [(s["step"], s["seconds"], s["where"]) for s in slow_forwards(worker)]
    assert found == [(9, 0.15, "device"), (12, 0.35, "device")]


def test_a_forward_that_the_host_is_slow_in_gets_its_stack(start):
    def compile_kernel():
        time.sleep(0.25)

    worker = start(free_running=True, DETAIL_EVERY=0)
    for _ in range(5):
        worker.step(worker.cuda.kernel, 0.1)
    until(lambda: len(worker.records()) == 5, 10, "records")
    worker.step(compile_kernel)
    (stall,) = until(lambda: slow_forwards(worker), 10, "stall")
    assert (stall["step"], stall["coroutine"].rpartition(".")[2]) == (5, "compile_kernel")


def test_a_long_pass_is_tied_to_its_forward(start):
    class Garbage:
        def __del__(self):
            time.sleep(0.15)

    def collect():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)

    worker = start(free_running=True)
    worker.step(bool), worker.step(collect), worker.step(bool)
    facts = [record["metadata"] for record in worker.records()]
    stalls = [s for s in saved(worker, layout.STALLS) if s["where"] == "gen=0"]
    assert [(stall["kind"], stall["step"]) for stall in stalls] == [("gc", 1)]
    assert facts[1]["gc_us"] >= stalls[0]["seconds"] * 1e6 - 1 >= 149_999
    assert worker.metric("gc_seconds_total") >= 0.15


def test_the_directory_stays_under_its_cap(start):
    worker = start(MAX_MB=1, LOG_EVERY=0)
    for number in range(12):
        line = os.urandom(150_000).hex().encode() + b"\n"
        worker.agent.folder.append(layout.RECORDS, line, Rows.since(0))
        until(lambda n=number: any(worker.folder.glob(f"*.{n + 1:06d}.jsonl.gz")), 10, "gzip")
    agents.leave()

    def size():
        return sum(os.stat(path).st_size for path in list(worker.folder.iterdir()))

    until(lambda: not worker.agent.monitor._pruner.busy, 10, "pruning")
    assert 500_000 < size() <= 1_000_000


def test_the_model_name_is_vllms_own_label_and_a_stall_has_no_home_directory(start):
    name = os.path.expanduser("~/models/x")
    worker = start(flags={"served_model_name": name}, DETAIL_EVERY=0)
    (reading,) = worker.agent.readings()
    assert json.loads(reading.state)["process"]["model_name"] == name
    worker.step(worker.cuda.kernel, 2000), worker.cuda.run()
    (stall,) = until(lambda: slow_forwards(worker), 10, "stall")
    assert stall["process"]["model_name"] == "<redacted>/models/x"


def test_only_the_serving_thread_enters_the_allocator(start):
    worker = start(free_running=True)
    worker.cuda.allocated_bytes = worker.cuda.reserved_bytes = 1 << 30
    worker.step(bool)
    assert worker.metric("device_memory_bytes", "allocated") == 1 << 30
    assert set(worker.cuda.allocator_threads) == {threading.current_thread().name}


def test_a_discarded_model_is_freed_with_no_callback(start):
    class Layer:
        forward = bool

    worker, layer = start(free_running=True), Layer()
    wrappers = LayerWrappers([Target(layer, "forward", "layer.mlp")], lambda s: make_timer(s.name))
    worker.recorder.steps.time_layers(wrappers)
    worker.step(lambda: layer.forward())
    assert "layer.mlp" in worker.records()[0]["regions"]
    assert [each.__callback__ for each in weakref.getweakrefs(wrappers)] == [None]
    reference, layer, wrappers = weakref.ref(layer), None, None
    assert reference() is None


def test_an_output_whose_class_cannot_be_patched_is_still_returned(start):
    class Sealed(type):
        def __setattr__(cls, name, value):
            raise TypeError("as for a class written in C")

    worker, result = start(), Sealed("Output", (), {"get_output": print})()
    host = SimpleNamespace(model_config=None, execute_model=lambda _: result)
    wrap_steps(host, worker.recorder, Patches())
    assert host.execute_model(worker.output) is result
    assert worker.metric("errors_total", "async_output") == 1
    assert worker.agent.features.crash.on
