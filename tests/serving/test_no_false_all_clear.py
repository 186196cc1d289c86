"""A freeze, a set clock, a kill and a full disk, with a streaming client as the witness."""

import contextlib
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.demo_client import latency, user
from tests.serving import checks
from tests.serving.server import Server, probe_command, probe_json, until
from tests.serving.test_slow_tokens import stopped
from tests.serving.wall_clock import WallClock
from tests.volumes import fill, small_volume
from vllm_probe.formats import layout

pytestmark = pytest.mark.extended
FROZEN_S = 6


def streams_during(server, disturb, tokens=150):
    """Three users' replies, with `disturb` called once they are all getting tokens."""
    users = [user((time.time(), n), 1, 12, tokens) for n in range(3)]
    before = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(server.client.run, users)
        until(lambda: server.metric("vllm:generation_tokens_total") > before + 30, 60, "tokens")
        disturb()
        return replies.result()


def freeze(pid):
    with stopped(pid):
        time.sleep(FROZEN_S)


def first_line(*arguments):
    return probe_command(*arguments).stdout.partition("\n")[0]


def from_rollups_alone(folder, directory):
    copy = shutil.copytree(folder, directory / folder.name)
    for path in (path for series in layout.SERIES for path in layout.series_files(copy, series)):
        path.unlink()
    return copy


class TestFrozen:
    @pytest.fixture(scope="class")
    def server(self, tmp_path_factory):
        with Server("0.32", tmp_path_factory.mktemp("frozen")) as server:
            server.ready().complete_all(["Once"] * 3, [20] * 3)
            yield server

    @pytest.mark.parametrize(
        ("role", "rank", "kind"),
        [("api_server", None, "api_server"), ("engine", None, "gap"), ("worker", 0, "gap")],
    )
    def test_a_suspended_process_shows_as_its_users_felt_it(self, server, role, rank, kind):
        time.sleep(2)
        since, pid = ("--since", time.time()), server.pid_of(role, rank)
        replies = streams_during(server, lambda: freeze(pid))
        time.sleep(2)
        felt_ms = latency(replies)["inter_token"]["max_ms"]
        summary = probe_json("summary", server.directory, *since)
        assert felt_ms > 950 * FROZEN_S
        assert summary["inter_token"]["max_ms"] == pytest.approx(felt_ms, rel=0.1)
        assert (summary["healthy"], summary["findings"][0]["kind"]) == (False, kind)
        assert "SIGSTOP" in summary["findings"][0]["advice"]
        (request,) = probe_json("why", server.directory, "--request", replies[0].id)["requests"]
        assert request["total_ms"] == pytest.approx(replies[0].total_ms, rel=0.1)
        assert any("SIGSTOP" in (cause["advice"] or "") for cause in request["causes"])
        gate = probe_command("stalls", server.directory, *since, "--allow", "none=0")
        assert (gate.returncode, "suspended" in gate.stdout) == (1, True)
        checks.assert_no_faults(server)

    def test_a_request_that_an_idle_api_server_left_unread(self, server):
        time.sleep(2)
        since = "--since", time.time()
        with ThreadPoolExecutor(1) as pool, stopped(server.pid_of("api_server")):
            reply = pool.submit(server.client.stream, *user(0, 1, 12, 10))
            time.sleep(3)
        time.sleep(2)
        summary = probe_json("summary", server.directory, *since)
        waited_s = summary["event_loop_stalls"]["max_seconds"]
        assert summary["findings"][0]["kind"] == "stalls"
        assert waited_s == pytest.approx(reply.result().first_token_ms / 1000, rel=0.1)

    def test_an_api_server_that_is_suspended_now_comes_first(self, server):
        with stopped(server.pid_of("api_server")):
            assert probe_json("summary", server.directory)["findings"][0]["kind"] == "stuck"
            assert "stuck" in first_line("top", server.directory)


def test_a_set_clock_invents_no_wait_and_a_kill_comes_first(tmp_path):
    clock = WallClock(tmp_path)
    with Server("0.32", tmp_path, **clock.variables) as server, ThreadPoolExecutor(1) as pool:
        replies = server.ready().client.run([user(0, 2, 12, 20)])
        time.sleep(1)
        before = server.copy_folder(tmp_path / "before")
        for ahead_s in (3600, 0):
            # The API server stamps the request's arrival, and the engine reads that afterwards.
            with stopped(server.pid_of("engine")):
                reply = pool.submit(server.client.run, [user(ahead_s, 1, 12, 20)])
                time.sleep(0.7)
                clock.set_ahead(ahead_s)
            replies += reply.result() + server.client.run([user(ahead_s + 1, 1, 12, 20)])
        time.sleep(2)
        summary, felt = probe_json("summary", server.directory), latency(replies)
        assert summary["first_token"]["count"] == len(replies)
        for key in ("first_token", "inter_token"):
            assert summary[key]["max_ms"] == pytest.approx(felt[key]["max_ms"], rel=0.1, abs=50)
        waited_s = sum(reply.first_token_ms for reply in replies) / 1000
        assert server.metric("vllm_probe_first_token_seconds_sum") == pytest.approx(
            waited_s, rel=0.2
        )
        with contextlib.suppress(Exception):
            streams_during(server, lambda: server.signal_all(signal.SIGKILL))
    assert_death_comes_first(server, before)


def assert_death_comes_first(server, base):
    summary = probe_json("summary", server.directory)
    assert (summary["healthy"], summary["findings"][0]["kind"]) == (False, "crash")
    for command in ("top", "fleet", "stalls"):
        assert "failed" in first_line(command, server.directory), command
    gate = probe_command("compare", base, server.directory, "--fail-above", 1000)
    assert (gate.returncode, gate.stdout[:26]) == (1, "New run: The server failed")
    assert probe_command("report", server.directory, "-o", server.cwd / "page.html").returncode == 0
    assert '<section id="verdict" class="failed">' in (server.cwd / "page.html").read_text()


def test_rollups_show_a_suspended_api_server(tmp_path):
    with Server("0.32", tmp_path) as server:
        server.ready().complete()
        replies = streams_during(server, lambda: freeze(server.process.pid))
        server.stop()
    summary = probe_json("summary", from_rollups_alone(server.folder, tmp_path / "pruned"))
    assert (summary["rollups"]["reason"], summary["findings"][0]["kind"]) == (
        "pruned",
        "api_server",
    )
    felt_ms = latency(replies)["inter_token"]["max_ms"]
    assert summary["inter_token"]["max_ms"] == pytest.approx(felt_ms, rel=0.1)


def test_a_small_volume_loses_records_and_says_so_but_keeps_the_crash(tmp_path):
    with small_volume(tmp_path / "volume") as volume:
        for number in range(19):
            old = volume / "probe" / f"20260102T0304{number:02d}Z-0123abcd"
            old.mkdir(parents=True)
            (old / "records-node-a-1.000001.jsonl.gz").write_bytes(bytes(1_000_000))
        fill(volume).rename(old / "records-node-a-1.000002.jsonl.gz")
        settings = {"BI100_PROFILE_DIR": volume / "probe", "TMPDIR": tmp_path}
        with Server("0.32", tmp_path, faults=True, **settings) as server:
            server.directory = volume / "probe"
            server.ready().complete()
            _, records = server.new_records(lambda: server.complete(tokens=30))
            assert len(records) == 30
            assert probe_json("summary", server.directory)["lost"] == []

            # The old launches give way first.
            until(lambda: fill(volume) and not any(volume.glob("probe/202601*/*")), 60, "pruning")
            since_s, filler = time.time(), fill(volume)
            streams_during(server, lambda: freeze(server.pid_of("worker", 0)))
            time.sleep(2)
            summary = probe_json("summary", server.directory)
            (lost,) = summary["lost"]
            assert (lost["reason"], lost["rows"]["records"] >= 150) == ("disk_full", True)
            assert summary["healthy"] is not True and "lost" in summary["verdict"]
            gate = probe_command(
                "stalls", server.directory, "--since", since_s, "--allow", "none=0"
            )
            assert gate.returncode == 2

            os.unlink(filler)
            _, records = server.new_records(lambda: server.complete(tokens=30))
            assert len(records) == 30

            fill(volume)
            with server.fault(rank=0, do="oom"):
                server.start_request(timeout_s=5)
                server.process.wait(90)
        verdict = probe_json("explain", server.folder)
        assert (verdict["cause"], verdict["rank"]) == ("host_out_of_memory", 0)
        assert list(tmp_path.glob(layout.BUNDLES)) == []
