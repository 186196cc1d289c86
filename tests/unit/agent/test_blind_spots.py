"""What is not recorded is said once: in the log, in a metric, and by `summary`."""

import platform
from types import SimpleNamespace

import pytest

from tests.unit.analysis.workload import command
from vllm_probe.adapters import table, unrecorded
from vllm_probe.adapters.patches import Patches
from vllm_probe.agent.peers import Peers


def warnings_of(worker, caplog):
    worker.save()
    worker.agent.log.drain()
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_missing_method_is_said_once_with_what_is_lost(start, caplog):
    worker = start()
    worker.step(bool)
    worker.cuda.run()
    for _ in range(2):
        with worker.agent.features.scheduler:
            Patches().apply(table.FREE_REQUEST, bool, object())
    said = table.FREE_REQUEST.complaint
    assert warnings_of(worker, caplog) == [f"vllm-probe: {said} vLLM serves as usual."]
    assert worker.metric("not_recording", "vllm_changed") == 1
    assert f"* {said}" in " ".join(command("summary", worker.folder).stdout.split())


def test_an_empty_folder_gives_the_reason(start):
    worker = start()
    worker.agent.features.records.fail(ValueError("planted"))
    worker.save()
    for name, *options in (["summary"], ["why", "--at", "1s"], ["why", "--request", "a"]):
        text = " ".join(command(name, worker.folder, *options, status=2).stderr.split())
        assert "no longer recorded: 'records' failed with ValueError: <redacted>" in text


def test_workers_without_the_probe_are_asked_why_and_open_the_summary(start, caplog, monkeypatch):
    worker = start()
    worker.step(bool)
    worker.cuda.run()
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    ranks = [SimpleNamespace(rank=rank) for rank in range(3)]
    setattr(ranks[0], unrecorded.PROBLEM, "")
    executor = SimpleNamespace(
        parallel_config=SimpleNamespace(world_size=3), collective_rpc=lambda ask: map(ask, ranks)
    )
    unrecorded.check_workers(executor, worker.agent)
    (said,) = warnings_of(worker, caplog)
    assert f"for ranks 1, 2 on {platform.node()}, where VLLM_PLUGINS leaves out vllm_probe." in said
    assert command("summary", worker.folder).stdout.startswith("The probe is not recording some")


def test_workers_that_have_all_joined_are_not_called(start, caplog):
    worker = start()
    parallel = SimpleNamespace(world_size=1)
    unrecorded.check_workers(
        SimpleNamespace(parallel_config=parallel, collective_rpc=pytest.fail), worker.agent
    )
    assert warnings_of(worker, caplog) == []


def test_only_one_process_of_a_node_says_it():
    first, second = Peers("launch"), Peers("launch")
    asked = [(first, "a"), (second, "a"), (first, "a"), (second, "b")]
    assert [peers.is_first_to_say(text) for peers, text in asked] == [True, False, False, True]
    first.close(), second.close()
