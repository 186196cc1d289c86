"""Faults planted in TP=2 servers on vLLM 0.32. Each class's last test ends its server."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest

from tests import page_checks
from tests.serving import checks, engine_checks
from tests.serving.server import (
    HF_TOKEN,
    ROOT,
    Server,
    probe_command,
    probe_json,
    read_series,
    until,
)

HANG_S = 6


def summary_of(server, tokens=60):
    """Of a request's own forwards, and none before."""
    time.sleep(1)
    since = datetime.now(timezone.utc).isoformat()
    server.new_records(lambda: server.complete(tokens=tokens))
    return probe_json("summary", server.folder, "--since", since)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("restarts")


class TestDenseModel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        settings = {"BI100_PROFILE_HANG_SECONDS": HANG_S, "BI100_PROFILE_NAN_CHECK": 1}
        settings |= {"BI100_PROFILE_DETAIL_EVERY": 1, "HF_TOKEN": HF_TOKEN}
        with Server("0.32", folder, "dense", "-tp", 2, faults=True, **settings) as server:
            server.ready().complete(checks.MARKER)
            yield server

    def test_a_healthy_run_has_no_late_rank(self, server):
        summary = summary_of(server)
        assert (summary["late_rank"], summary["late_rank_basis"]) == (None, "collective_wait")
        checks.assert_regions(server.records(), checks.layer_counts(4, tp=2))

    @pytest.mark.parametrize("rank", [0, 1])
    def test_the_delayed_rank_is_named(self, server, rank):
        with server.fault(rank=rank, do="sleep", seconds=0.03):
            summary = summary_of(server)
        assert (summary["late_rank"], summary["late_rank_basis"]) == (rank, "collective_wait")

    def test_one_slow_forward_gets_a_stack_sample(self, server):
        with server.fault(rank=1, do="sleep", seconds=2, once=True):
            _, records = server.new_records(server.complete)
        slow = [s for s in read_series(server.folder, "stalls") if s["kind"] == "slow_forward"]
        (stall,) = [
            s for s in slow if (s["process"]["tp_rank"], s["step"]) == (1, checks.steps(records)[0])
        ]
        assert "planted_faults.py" in stall["where"]

    def test_an_idle_server_is_not_hung(self, server):
        time.sleep(HANG_S + 2)
        assert server.bundles() == []
        checks.assert_no_faults(server)

    def test_a_copy_of_the_running_servers_folder_reads_as_running(self, server, tmp_path):
        copy = server.copy_folder(tmp_path)
        time.sleep(6)
        verdict = probe_json("explain", copy)
        assert (verdict["status"], verdict["kind"]) == ("running", None)

    def test_a_nan_names_its_module_once_and_serving_goes_on(self, server):
        with server.fault(rank=1, do="nan"):
            assert server.complete(tokens=4)["usage"]["completion_tokens"] == 4
            checks.bundle_within(server, "nan", time.monotonic())
        first = [b for b in server.bundles("nan") if b["process"]["tp_rank"] == 1]
        assert [bundle["module"] for bundle in first] == ["model.layers.1.mlp"]
        checks.assert_explained(server.folder, "nan", 1)

    def test_a_rank_stuck_with_the_gil_is_reported_and_then_cleared(self, server):
        with server.fault(rank=1, do="hold_gil", seconds=HANG_S + 7, once=True):
            request = server.start_request()
            bundle = checks.bundle_within(server, "hang", time.monotonic() + HANG_S)
            assert server.metric("vllm_probe_forward_in_flight_seconds", tp_rank="1") >= HANG_S
        assert bundle["process"]["tp_rank"] == 1
        stacks = {rank["tp_rank"]: rank for rank in bundle["stacks"]}
        assert stacks[1]["holds_gil"]
        assert "in misbehave" in "\n".join(stacks[1]["lines"])
        assert "all_reduce" in "\n".join(stacks[0]["lines"])
        request.result()
        until(lambda: server.bundles("hang")[0]["hang"]["finished_after_seconds"], 5, "note")
        assert len(server.bundles("hang")) == server.metric("vllm_probe_hangs_total") == 1

    def test_sigkill_of_a_rank(self, server):
        request = server.start_request(checks.MARKER, tokens=400)
        time.sleep(1)
        os.kill(server.pid_of(tp_rank=1), signal.SIGKILL)
        bundle = checks.bundle_within(server, "worker_died", time.monotonic())
        assert (bundle["process"]["tp_rank"], bundle["exit_signal"]) == (1, 9)
        assert len(bundle["metrics_tail"]) == 50
        assert request.exception()
        server.process.wait(60)
        assert len(server.bundles("worker_died")) == 1
        checks.assert_explained(server.folder, "worker_died", 1)
        checks.assert_nothing_private(server)


@pytest.mark.extended
class TestRestartWithExperts:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        settings = {"BI100_PROFILE_FILTER": "layer.*, model.*,full_attn.*", "HF_TOKEN": HF_TOKEN}
        flags = ("-tp", 2, "--disable-log-stats")
        shutil.copytree(ROOT / "tests/fixtures/formats/v1/segfault", folder / "vllm-probe")
        with Server("0.32", folder, "moe", *flags, faults=True, **settings) as server:
            yield server.ready()

    def test_the_launch_before_is_recalled(self, server):
        assert "The previous launch failed: worker_died in rank 0" in server.log

    def test_regions_are_the_architectures_less_the_filtered(self, server):
        _, records = server.new_records(server.complete)
        checks.assert_regions(records, checks.layer_counts(2, feed_forward="layer.moe"))

    def test_steps_and_requests_are_seen_while_vllms_statistics_stay_off(self, server):
        responses, _ = checks.mixed_traffic(server)
        engine_checks.assert_records_join_steps(server.folder)
        engine_checks.assert_requests_are_those_answered(server.folder, responses)
        assert [sample for sample in server.metrics() if sample.name.startswith("vllm:")] == []

    @pytest.mark.parametrize("rank", [0, 1])
    def test_without_the_all_reduce_arrival_names_the_late_rank(self, server, rank):
        with server.fault(rank=rank, place="before_step", do="sleep", seconds=0.03):
            summary = summary_of(server)
        assert (summary["late_rank"], summary["late_rank_basis"]) == (rank, "arrival")

    def test_the_page_works_by_touch_and_keys_at_every_width(self, server, tmp_path):
        server.new_records(lambda: server.complete(tokens=30))
        assert probe_command("report", server.folder, "-o", tmp_path / "page.html").returncode == 0
        page_checks.check_page(tmp_path / "page.html")

    def test_an_exception_inside_the_probe_is_counted_and_serving_goes_on(self, server):
        with server.fault(rank=0, do="break_probe", once=True):
            response, records = server.new_records(server.complete)
        assert response["usage"]["completion_tokens"] == 8
        assert list(checks.by_rank(records)) == [(0, 0, 1)]
        assert server.metric("vllm_probe_errors_total", feature="records", tp_rank="0") >= 1
        assert server.metric("vllm_probe_dropped_total", what="records", tp_rank="0") == 8
        assert server.log.count("'records' failed") == 1

    def test_a_segfault(self, server):
        with server.fault(rank=0, do="segfault"):
            server.start_request(checks.MARKER)
            bundle = checks.bundle_within(server, "worker_died", time.monotonic())
        assert (bundle["process"]["tp_rank"], bundle["exit_signal"]) == (0, signal.SIGSEGV)
        assert bundle["in_flight"]["phase"] == "prefill"
        assert "in misbehave" in "\n".join(bundle["stacks"][0]["lines"])
        server.process.wait(60)
        checks.assert_explained(server.directory, "worker_died", 0)
        assert "worker_died" in probe_command("explain", server.log_path).stdout
        checks.assert_nothing_private(server)


@pytest.mark.extended
def test_a_kv_cache_too_small_to_start(tmp_path):
    flags = ("-tp", 2, "--kv-cache-memory-bytes", 300_000)
    with Server("0.32", tmp_path, "dense", *flags, VLLM_CPU_KVCACHE_SPACE=None) as server:
        assert server.process.wait(600) != 0
    (bundle,) = server.bundles()
    assert bundle["process"]["startup_phase"] == "initialize_kv_caches"
    # The engine sizes the cache for all ranks, so none of them is to blame.
    checks.assert_explained(server.folder, "kv_cache", None)
    checks.assert_explained(server.log_path, "kv_cache", None)


@pytest.mark.extended
def test_a_stop_that_lands_in_an_old_forward_is_a_hang(tmp_path):
    with Server("0.32", tmp_path, "dense", "-tp", 2, faults=True) as server:
        with server.ready().fault(rank=0, do="sleep", seconds=300):
            server.start_request(timeout_s=25)
            time.sleep(12)
            server.stop()
        (bundle,) = server.bundles()
    assert bundle["hang"]["ended_by_stop"]
    checks.assert_explained(server.folder, "hang", 0)


@pytest.mark.extended
def test_a_graceful_drain_of_an_old_forward_is_a_normal_stop(tmp_path):
    with Server("0.32", tmp_path, "dense", "--shutdown-timeout", 60, faults=True) as server:
        with server.ready().fault(rank=0, do="sleep", seconds=16, once=True):
            request = server.start_request()
            time.sleep(12)
            server.stop()
        assert request.result()["usage"]["completion_tokens"] == 4
    assert (server.bundles(), len(server.records())) == ([], 4)
    assert probe_json("explain", server.folder)["status"] == "stopped"


@pytest.mark.extended
def test_a_server_under_load_survives_50_suspensions_past_the_hang_limit(tmp_path):
    times, settings = 50, {"BI100_PROFILE_HANG_SECONDS": 2}
    with Server("0.32", tmp_path, "dense", "-tp", 2, faults=True, **settings) as server:
        server.ready().complete()
        done = threading.Event()

        def load():
            responses = []
            while not done.is_set():
                responses.append(server.complete(tokens=40))
            return responses

        with ThreadPoolExecutor(3) as clients:
            loads = [clients.submit(load) for _ in range(3)]
            try:
                for _ in range(times):
                    time.sleep(0.4)
                    server.signal_all(signal.SIGSTOP)
                    time.sleep(2.3)
                    server.signal_all(signal.SIGCONT)
            finally:
                done.set()
        responses = [response for load in loads for response in load.result()]
        time.sleep(2)
        assert server.bundles() == []
        for records in checks.by_rank(server.records()).values():
            checks.assert_tokens_add_up(records[8:], responses)
            assert sum(checks.forward_ms(record) > 2000 for record in records) > times / 4
        checks.assert_no_faults(server)

        with server.fault(rank=1, do="hold_gil", seconds=10, once=True):
            server.start_request()
            bundle = checks.bundle_within(server, "hang", time.monotonic() + 2)
    (stuck,) = [rank for rank in bundle["stacks"] if rank["holds_gil"]]
    assert (stuck["tp_rank"], "in misbehave" in "\n".join(stuck["lines"])) == (1, True)


@pytest.mark.extended
@pytest.mark.parametrize("role", ["engine", "api_server"])
def test_the_death_of_another_kind_of_process(tmp_path, role):
    with Server("0.32", tmp_path) as server:
        server.ready().new_records(server.complete)
        os.kill(server.pid_of(role), signal.SIGKILL)
        bundle = checks.bundle_within(server, "worker_died", time.monotonic())
    assert bundle["process"]["role"] == role
