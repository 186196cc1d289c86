"""`top`, on the probe's real metrics of a simulated engine, and on a local HTTP server."""

import math
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.rig import ProbedWorker
from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.workload import RUN, command
from vllm_probe.agent.metrics.exposition import StateCollector
from vllm_probe.analysis.render.top import screen
from vllm_probe.analysis.top import Server, Snapshot, history
from vllm_probe.causes import CAUSES
from vllm_probe.formats.scheduler import Engine
from vllm_probe.timing.clocks import HostClock

HEADLINES = {kind: cause.headline for kind, cause in CAUSES.items()}


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(sys.modules["vllm_probe.cli.top"], "_ONCE_S", 0)


@pytest.fixture
def worker(tmp_path):
    with ProbedWorker(HostClock(), tmp_path) as worker:
        yield worker


def serve(worker, **knobs):
    """Feed a simulated engine's steps to the probe. Returns that engine, and the metrics text."""
    simulation = planted.Simulation(RUN, 0, random.Random(0), **knobs)
    simulation.serve()
    engine = Engine(
        run=RUN, host="a", pid=1, dp_rank=0, id_key="00", max_num_seqs=simulation.max_num_seqs,
        max_num_batched_tokens=8192, kv_blocks=9, kv_block_tokens=16,
    )  # fmt: skip
    exporter = worker.agent.start_engine(engine, str)
    worker.step(bool)
    for row in simulation.rows:
        exporter.keep_step(row, 0)
        worker.agent.peers.own.segment.forward_us.put(row.step, 8000)
    worker.save()
    worker.metric("requests")
    return simulation, StateCollector(worker.agent.readings, pytest.fail).text()


@pytest.fixture
def url():
    """Gives the address of a server that answers with a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    def answering(body):
        server.body = body
        return f"127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield answering
        server.shutdown()


def view(*snapshots, name="a"):
    server = Server(name, iter(snapshots).__next__)
    engines = [server.engines() for _ in snapshots][-1]
    return [text for text, _ in screen(engines, 80)]


@pytest.mark.parametrize(
    ("knobs", "headline", "advised"),
    [
        ({}, "Healthy: nothing holds tokens up for long.", ""),
        (planted.LONG_PROMPTS, HEADLINES["prefill_interference"], "(now 8192)"),
        (planted.FEW_BLOCKS, HEADLINES["preemption"], "--kv-cache-dtype"),
        (planted.FEW_SEQS, HEADLINES["queueing"], "--max-num-seqs 32 (now 2)"),
        (planted.GAP, HEADLINES["gap"], "no forward ran"),
        # One freeze, which is under the share that makes a cause a finding.
        ({"requests": 600, "pause": ("gap", 10.0, 1.5)}, HEADLINES["gap"], "no forward ran"),
    ],
)
def test_the_present_finding_is_at_the_top_in_80_columns(worker, knobs, headline, advised):
    _, text = serve(worker, **knobs)
    lines = view(Snapshot(text, 0), name="/very/long/path/" * 9)
    assert lines[0] == headline
    assert advised in " ".join(lines)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("blocks", "share", "advised"),
    [
        ("20", "0.9", "Leave out --num-gpu-blocks-override (now 20)"),
        ("None", "0.5", "Leave out --gpu-memory-utilization (now 0.5)"),
        ("None", "None", "Try --kv-cache-dtype fp8 (now auto)"),
    ],
)
def test_without_a_folder_the_caches_flags_come_from_vllms_metrics(worker, blocks, share, advised):
    _, text = serve(worker, **planted.FEW_BLOCKS)
    labels = f'num_gpu_blocks_override="{blocks}",gpu_memory_utilization="{share}"'
    text += f'vllm:cache_config_info{{cache_dtype="auto",{labels}}} 1.0\n'.encode()
    assert advised in " ".join(view(Snapshot(text, 0)))


def test_a_folder_and_a_url_give_the_same_counts(worker, url, tmp_path, monkeypatch):
    # However long the two readings take, they count as one, so the period is the whole launch.
    monkeypatch.setattr(history, "_SAME_MOMENT_S", math.inf)
    simulation, text = serve(worker, **planted.FEW_BLOCKS)
    preemptions = str(sum(row.preemptions for row in simulation.rows))
    lines = command("top", tmp_path, url(text)).stdout.splitlines()
    rows = [line.split() for line in lines if line.endswith(" all")]
    assert [row[-2] for row in rows] == [preemptions] * 2
    assert rows[0][1:] == rows[1][1:]


def test_a_finding_ends_when_its_period_has_passed(worker):
    simulation, text = serve(worker, **planted.FEW_SEQS)
    empty = b'vllm_probe_request_seconds_total{dp_rank="0"} 0\n'
    busy = view(Snapshot(empty, 0), Snapshot(text, 20))
    tokens = sum(request.output_tokens for request in simulation.all_requests)
    assert busy[0] == HEADLINES["queueing"]
    assert f" {tokens / 20:.0f} " in next(line for line in busy if line.endswith(" 20 s"))
    assert view(Snapshot(empty, 0), Snapshot(text, 20), Snapshot(text, 55))[0].startswith("Idle")


def test_an_engine_with_no_step_is_stuck(url):
    text = command("top", url(b'vllm_probe_no_step_seconds{dp_rank="0"} 24\n')).stdout
    assert text.startswith(
        "The server is stuck: it gives no tokens.\nNo step has finished for 24 s"
    )


def test_a_server_that_is_not_recording_is_not_called_healthy():
    text = b'vllm_probe_request_seconds_total{dp_rank="0"} 9\n'
    assert view(Snapshot(text, 0))[0].startswith("Healthy")
    lines = view(Snapshot(text + b'vllm_probe_not_recording{reason="no_records"} 1\n', 0))
    assert lines[0].startswith("No problem shows, but")
    assert "is not recording everything" in " ".join(lines)


def test_a_server_without_the_probe_is_not_called_healthy(url):
    text = command("top", url(b"vllm:num_requests_running 7\nvllm:num_requests_waiting 0\n")).stdout
    assert text.startswith("No problem shows, but")
    assert "BI100_PROFILE=1" in text
    assert " 7 " in text


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/nothing", b"", "HTTP status 404"),
        ("", b"<html>", "no metrics of vLLM"),
        ("", b"vllm_probe_requests{state= \x1b[2J\n", "not Prometheus's text format"),
    ],
)
def test_a_server_that_cannot_be_read_says_why_and_hides_its_password(url, path, body, reason):
    text = command("top", f"http://user:hunter2@{url(body)}{path}", status=2).stdout
    assert reason in " ".join(text.split())
    assert "hunter2" not in text


def test_a_file_or_a_missing_path_is_refused(tmp_path):
    assert "does not exist" in command("top", tmp_path / "missing", status=2).stderr
    assert "is a file" in command("top", __file__, status=2).stderr


def test_a_server_whose_ledger_failed_is_not_called_healthy(worker):
    worker.agent.features.ledger.fail(RuntimeError("planted"))
    _, text = serve(worker, **planted.FEW_SEQS)
    assert view(Snapshot(text, 0))[0].startswith("No problem shows, but")
