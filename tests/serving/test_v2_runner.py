"""vLLM 0.35, whose model runner is the one that GPU users run. The last test ends the server."""

import json
import re
import subprocess
import time

import pytest

from tests.serving import checks, dashboard, engine_checks
from tests.serving.prometheus import scraping
from tests.serving.server import HF_TOKEN, ROOT, Server, probe_json, read_series, until


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("v2-tp2")
        settings = {"BI100_PROFILE_NCCL_CHECK": 1, "BI100_PROFILE_MAXMB": 5, "HF_TOKEN": HF_TOKEN}
        flags = ("-tp", 2, *checks.CHUNKED)
        with Server("0.35", folder, "dense", *flags, faults=True, **settings) as server:
            yield server.ready()

    @pytest.fixture(scope="class")
    @classmethod
    def traffic(cls, server):
        assert server.records() == [], "warm-up is left out"
        return checks.mixed_traffic(server)

    def test_every_rank_reports_every_forward_once(self, traffic):
        responses, records = traffic
        checks.assert_every_forward_once(records, responses, [(0, 0, 0), (0, 0, 1)])
        assert {r["metadata"]["phase"] for r in records} >= {"mixed", "decode"}

    def test_steps_and_requests_are_vllms(self, server, traffic):
        engine_checks.assert_records_join_steps(server.folder)
        engine_checks.assert_requests_are_those_answered(server.folder, traffic[0])
        engine_checks.assert_counts_are_vllms(server)

    def test_regions_are_those_of_the_architecture(self, traffic):
        checks.assert_regions(traffic[1], checks.layer_counts(4, tp=2))

    def test_the_log_has_the_same_records(self, server, traffic):
        logged = checks.by_rank(checks.logged_records(server))
        assert logged == checks.by_rank(server.records())
        pid = logged[0, 0, 1][0]["metadata"]["pid"]
        assert f"(VllmWorkerProcess pid={pid}) [BI100_PROFILE_EVENT]" in server.log

    def test_start_up_says_what_is_timed_and_corrects_a_misspelling(self, server):
        assert len(re.findall(r"Mode: eager\. Timed: .*layer\.mlp", server.log)) == 1
        assert server.log.count("Did you mean BI100_PROFILE_MAX_MB?") == 1
        launch = json.loads((server.folder / "launch.json").read_text())
        assert launch["versions"]["vllm"] == "0.35.0"
        assert launch["flags"]["tensor_parallel_size"] == 2

    def test_the_all_reduce_was_measured(self, server):
        check = json.loads((server.folder / "all-reduce-dp0-pp0.json").read_text())
        assert check["status"] == "UNKNOWN"
        assert all(size["sums_correct"] for size in check["sizes"])
        assert server.metric("vllm_probe_all_reduce_status", status="UNKNOWN") == 2
        assert "all-reduce check: UNKNOWN" in server.log

    def test_metrics_stand_beside_vllms_own_and_pass_promtool(self, server, traffic):
        prompt_tokens = server.metric("vllm:prompt_tokens_total")
        assert prompt_tokens > 0
        assert (
            server.metric("vllm_probe_tokens_total", phase="prefill", tp_rank="1") == prompt_tokens
        )
        assert server.metric("process_cpu_seconds_total") > 0
        ours = [line for line in server.request("/metrics").split("\n") if "vllm_probe_" in line]
        subprocess.run(
            ["promtool", "check", "metrics"], input="\n".join([*ours, ""]), text=True, check=True
        )
        checks.assert_no_faults(server)

    def test_a_middleware_that_sleeps_is_reported_at_its_own_line(self, server):
        source = (ROOT / "tests/serving/planted/planted_faults.py").read_text().split("\n")
        line = next(n for n, text in enumerate(source, 1) if "holds the loop" in text)
        server.request("/health", planted="sleep")
        time.sleep(2)
        rows = probe_json("stalls", server.folder)["rows"]
        (row,) = [row for row in rows if row["where"].endswith(f"planted_faults.py:{line}")]
        assert row["count"] == 1
        assert row["max_seconds"] >= 0.25
        assert server.metric("vllm_probe_stalls_total", role="api_server", kind="event_loop") >= 1

    def test_a_long_gc_pass_is_reported_as_gc_and_tied_to_its_forward(self, server):
        server.request("/health", planted="gc")
        with server.fault(rank=1, do="gc", once=True):
            _, records = server.new_records(lambda: server.complete(tokens=2))
        passes = {
            s["process"]["role"]: s
            for s in read_series(server.folder, "stalls")
            if s["kind"] == "gc"
        }
        assert passes["api_server"]["where"] == "gen=2"
        hit = checks.by_rank(records)[0, 0, 1][0]["metadata"]
        assert passes["worker"]["step"] == hit["step"]
        assert hit["gc_us"] >= passes["worker"]["seconds"] * 1e6 - 1

    def test_prometheus_counts_the_forwards_and_answers_the_dashboard(self, server, tmp_path):
        with scraping([server.port], tmp_path) as query:
            checks.mixed_traffic(server)
            forwards = len(checks.by_rank(server.records())[0, 0, 0])

            def counted():
                (row,) = query('sum(vllm_probe_forward_seconds_count{tp_rank="0"})')
                return float(row["value"][1]) == forwards

            until(counted, 5, "forward count")
            assert "Time in all-reduce per forward" not in dashboard.empty_panels(query)

    def test_out_of_memory_on_rank_1_alone(self, server):
        with server.fault(rank=1, do="oom"):
            server.start_request(checks.MARKER)
            bundle = checks.bundle_within(server, "oom", time.monotonic())
        assert bundle["process"]["tp_rank"] == 1
        assert bundle["in_flight"]["scheduled_tokens"] == [bundle["in_flight"]["prefill_tokens"]]
        assert len(bundle["metrics_tail"]) == min(50, len(server.records()) // 2)
        assert bundle["all_reduce_checks"][0]["status"] == "UNKNOWN"
        until(lambda: server.metric("vllm_probe_crashes_total", kind="oom"), 5, "crash metric")
        # It will not exit while the client still waits, so leave it to the fixture's kill.
        server.process.terminate()
        until(lambda: "engine client stopped" in server.log, 30, "stop")
        checks.assert_explained(server.folder, "oom", 1)
        checks.assert_explained(server.log_path, "oom", 1)
        checks.assert_nothing_private(server)


@pytest.mark.extended
@pytest.mark.parametrize("tp", [1, 2])
def test_a_mixture_of_experts_and_an_unwritable_directory(tmp_path, tp):
    settings = {"BI100_PROFILE_DIR": "/proc/read-only", "TMPDIR": tmp_path}
    # vLLM's own sockets stay in /tmp: a path for one has at most 107 characters.
    with Server(
        "0.35", tmp_path, "moe", "-tp", tp, VLLM_RPC_BASE_PATH="/tmp", **settings
    ) as server:
        server.ready()
        (server.directory,) = tmp_path.glob("vllm-probe-*")
        _, records = server.new_records(lambda: server.complete(tokens=3))
        checks.assert_regions(records, checks.layer_counts(2, feed_forward="layer.moe", tp=tp))
        assert "Cannot write to '/proc/read-only'" in server.log
        assert server.metric("vllm_probe_errors_total", feature="files", tp_rank="0") == 1
        server.stop()
    assert server.bundles() == []
    checks.assert_explained(server.folder, None, None)
