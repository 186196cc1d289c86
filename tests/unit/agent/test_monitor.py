"""A node's monitor, among real processes that have no vLLM."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.serving.server import ROOT, until
from vllm_probe.agent.launch import LAUNCH_VARIABLE, new_launch_name
from vllm_probe.agent.segment import SEGMENT_BYTES
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import liveness


class Process(subprocess.Popen):
    def start(self, expression):
        self.stdin.write(expression + "\n")
        self.stdin.flush()

    def result(self):
        return json.loads(self.stdout.readline())

    def run(self, expression):
        self.start(expression)
        return self.result()


class Node:
    def __init__(self, shm, directory):
        self.shm, self.processes = shm, []
        self.folder = directory / new_launch_name()

    def add(self, *roles, hang_seconds=60):
        """A role is `api_server`, or a worker's rank."""
        for role in roles:
            arguments = map(str, (self.shm, self.folder.parent, role, hang_seconds))
            process = Process(
                [sys.executable, "-m", "tests.unit.agent.member", *arguments],
                cwd=ROOT,
                env=os.environ | {LAUNCH_VARIABLE: f"{self.folder.name}:0"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.processes.append(process)
            process.run("None")
        return self.processes[-len(roles) :]

    def bundles(self):
        return [json.loads(path.read_text()) for path in self.folder.glob(layout.BUNDLES)]

    def heartbeat_pid(self):
        path = self.folder / layout.HEARTBEAT
        return path.exists() and json.loads(path.read_text())["pid"]


@pytest.fixture
def node(shm, tmp_path):
    node = Node(shm, tmp_path)
    yield node
    for process in node.processes:
        process.kill()
        process.communicate()


def test_the_oldest_process_is_the_monitor_and_a_peer_takes_over_and_reports_its_death(node):
    front, *ranks = node.add("api_server", 0, 1)
    until(lambda: node.heartbeat_pid() == front.pid, 10, "heartbeat")
    assert [each.run("agent.monitor.leading") for each in node.processes] == [True, False, False]
    front.kill()
    until(lambda: node.heartbeat_pid() == ranks[0].pid, 10, "takeover")
    assert liveness(node.folder) == "running"
    (bundle,) = until(node.bundles, 10, "bundle")
    assert (bundle["event"], bundle["process"]["pid"]) == ("death", front.pid)
    assert [rank.run("agent.monitor.leading") for rank in ranks] == [True, False]
    assert len(node.bundles()) == 1


def test_a_rank_that_only_lost_its_dead_peer_leaves_no_second_bundle(node):
    _, survivor, victim = node.add("api_server", 0, 1)
    victim.kill()
    victim.wait()
    survivor.run("agent.failures.error(RuntimeError('[gloo/pair.cc] Connection closed by peer'))")
    (bundle,) = until(node.bundles, 10, "bundle")
    assert (bundle["event"], bundle["process"]["tp_rank"]) == ("death", 1)


def test_emptying_shared_memory_is_no_death_and_the_monitor_goes_on(node):
    front, _ = node.add("api_server", 0)
    assert front.run("len(agent.peers.members())") == 2
    shutil.rmtree(front.run("str(agent.peers.folder)"))
    front.run("agent.announce() or time.sleep(3)")
    assert "errors_total" not in front.run("str(agent.counters.samples())")
    assert (front.run("agent.peers.dead()"), node.bundles()) == ([], [])


def test_a_killed_ranks_bundle_has_its_forward_in_flight_and_those_before(node):
    _, rank = node.add("api_server", 0)
    rank.run("[worker.step(bool) for _ in range(3)] and worker.save()")
    rank.start("worker.step(os.kill, os.getpid(), 9)")
    (bundle,) = until(node.bundles, 10, "bundle")
    assert (bundle["error"]["kind"], bundle["in_flight"]["step"]) == ("worker_died", 3)
    assert len(bundle["metrics_tail"]) == 3


def test_a_forked_child_does_not_keep_its_parent_alive_or_use_its_agent(node):
    _, rank = node.add("api_server", 0)
    # The child ends when the test closes the input that it shares with its parent.
    child = "(print(json.dumps(vllm_probe.agent.agent.current_agent()), flush=True), os.read(0, 1))"
    assert rank.run(f"os.wait() if os.fork() else ({child}, os._exit(0))") is None
    rank.kill()
    (bundle,) = until(node.bundles, 10, "bundle")
    assert bundle["process"]["pid"] == rank.pid


def test_a_rank_that_keeps_the_gil_from_its_first_step_gets_a_bundle_with_its_stack(node):
    _, waiting, stuck = node.add("api_server", 0, 1, hang_seconds=1)
    stuck.start("worker.step(keep_the_gil, 600)")
    (bundle,) = until(node.bundles, 20, "bundle")
    stacks = {entry["pid"]: entry for entry in bundle["stacks"]}
    assert (bundle["error"]["kind"], bundle["process"]["pid"]) == ("hang", stuck.pid)
    assert (stacks[stuck.pid]["holds_gil"], stacks[waiting.pid]["holds_gil"]) == (True, False)
    assert "in keep_the_gil" in "\n".join(stacks[stuck.pid]["lines"])


def test_if_the_monitor_is_the_stuck_rank_a_waiting_rank_reports(node):
    stuck, waiting = node.add(0, 1, hang_seconds=1)
    stuck.start("worker.step(keep_the_gil, 600)")
    waiting.start("worker.step(time.sleep, 600)")
    (bundle,) = until(node.bundles, 20, "bundle")
    assert (bundle["error"]["kind"], bundle["process"]["pid"]) == ("hang", stuck.pid)


def test_a_rank_that_waits_for_one_that_has_just_failed_gets_no_bundle_of_its_own(node):
    front, waiting, failing = node.add("api_server", 0, 1, hang_seconds=1)
    failing.run("agent.failures.error(RuntimeError('uncorrectable ECC error encountered'))")
    waiting.start("worker.step(time.sleep, 600)")
    until(lambda: "hangs_total" in front.run("str(agent.counters.samples())"), 20, "hang")
    assert [bundle["error"]["kind"] for bundle in node.bundles()] == ["hardware"]


def test_a_node_that_is_suspended_in_a_forward_for_longer_than_the_limit_is_not_hung(node):
    _, rank = node.add("api_server", 0, hang_seconds=2)
    # Counted in sleeps, so that it goes on for a while after the node resumes.
    rank.start("worker.step(lambda: [time.sleep(0.1) for _ in range(6)])")
    time.sleep(0.2)
    for number, seconds in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
        for process in node.processes:
            process.send_signal(number)
        time.sleep(seconds)
    rank.result()
    until(lambda: not rank.run("agent.peers.own.segment.ring.busy"), 10, "sleep")
    assert (node.bundles(), rank.run("len(worker.records())")) == ([], 1)


def test_a_stop_gets_every_ranks_last_records_saved(node):
    front, rank = node.add("api_server", 0)
    rank.run("setattr(vllm_probe.agent.exporter, 'BATCH_EVERY_S', 600) or worker.step(bool)")
    front.run("agent.orderly_stop({}).__enter__()")
    rank.kill()
    (records,) = node.folder.glob("records-*")
    assert len(records.read_text().splitlines()) == 1
    time.sleep(3)
    assert node.bundles() == []


def test_with_room_in_shared_memory_for_one_process_the_others_metrics_come_from_files(node, shm):
    size = f"size={SEGMENT_BYTES * 3 // 2}"
    if subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", shm]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        front, rank = node.add("api_server", 0)
        assert [each.run("agent.peers.shared") for each in (front, rank)] == [True, False]
        rank.run("worker.step(bool)")
        scrape = "vllm_probe.agent.metrics.exposition.StateCollector(agent.readings, print).text()"
        tokens = re.compile(r'^vllm_probe_tokens_total{.*"decode".*} 8(\.0)?$', re.MULTILINE)
        until(lambda: tokens.search(front.run(f"{scrape}.decode()")), 20, "worker's metric")
    finally:
        subprocess.run(["umount", "--lazy", shm], check=True)
