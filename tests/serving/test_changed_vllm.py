"""A copy of a real vLLM, edited as a later release or a vendor might. It must always serve."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.serving.server import (
    Server,
    probe_command,
    probe_json,
    until,
    vllm_environment,
    vllm_home,
)

pytestmark = pytest.mark.extended


@contextmanager
def edited(*edits):
    """Yields a PYTHONPATH. An edit is a glob in the package, a text, and its replacement."""
    home = vllm_home("0.32")
    # Beside the original, so that the copy can be hard links.
    with tempfile.TemporaryDirectory(dir=home.parent) as folder:
        subprocess.run(["cp", "-al", *home.glob("lib/*/site-packages/vllm"), folder], check=True)
        for pattern, old, new in edits:
            texts = {path: path.read_text() for path in Path(folder, "vllm").glob(pattern)}
            assert any(old in text for text in texts.values())
            for path in (path for path, text in texts.items() if old in text):
                path.unlink()
                path.write_text(texts[path].replace(old, new))
        yield folder


def said_by(server, reason):
    """The probe's warnings, and what `summary` prints, once a request has been served."""
    assert server.ready().complete()["usage"]["completion_tokens"] == 8
    until(lambda: server.metric("vllm_probe_not_recording", reason=reason), 10, "metric")
    server.stop()
    lines = [
        line for line in server.log.split("\n") if "WARNING" in line and "vllm-probe: " in line
    ]
    done = probe_command("summary", server.directory, "--details")
    assert server.bundles() == []
    warnings = [line.partition("vllm-probe: ")[2] for line in lines]
    return warnings, " ".join((done.stdout + done.stderr).split())


def doctor(path, folder):
    environment = vllm_environment("0.32", PYTHONPATH=path)
    command = ["vllm-probe", "doctor"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, " ".join(done.stdout.split())


def test_a_renamed_step_method_loses_the_records(tmp_path):
    said = "This vLLM has no Worker.execute_model, so nothing is recorded."
    with edited(("v1/**/*.py", "execute_model", "run_batch")) as path:
        with Server("0.32", tmp_path, "dense", "-tp", 2, PYTHONPATH=path) as server:
            warnings, summary = said_by(server, "vllm_changed")
        status, report = doctor(path, tmp_path)
    assert warnings == [f"{said} vLLM serves as usual."]
    assert said in summary
    assert status == 1
    assert f"problem A record of each forward: {said}" in report
    assert "Requests and the scheduler: works here." in report


def test_a_renamed_scheduler_method_loses_only_the_requests(tmp_path):
    said = "This vLLM has no Scheduler._free_request, so requests, the queue and the KV cache are"
    with (
        edited(("v1/core/**/*.py", "_free_request", "_release_request")) as path,
        Server("0.32", tmp_path, PYTHONPATH=path) as server,
    ):
        warnings, summary = said_by(server, "vllm_changed")
    assert warnings == [f"{said} not recorded. vLLM serves as usual."]
    assert said in summary
    assert probe_json("summary", server.directory)["records"] == 8


def test_steps_that_go_round_the_wrapped_method_are_noticed(tmp_path):
    call = "self.worker.execute_model(scheduler_output)"
    around = "type(self.worker).execute_model(self.worker, scheduler_output)"
    with (
        edited(("v1/worker/worker_base.py", call, around)) as path,
        Server("0.32", tmp_path, PYTHONPATH=path) as server,
    ):
        (warning,), summary = said_by(server, "no_records")
    assert warning.startswith("Requests are being served, but no record has come from")
    assert warning.removesuffix(" vLLM serves as usual.") in summary


def test_an_engine_that_loads_no_plugins_is_noticed(tmp_path):
    in_a_child = "if plugins_loaded or __import__('multiprocessing').parent_process():"
    with (
        edited(("plugins/__init__.py", "if plugins_loaded:", in_a_child)) as path,
        Server("0.32", tmp_path, PYTHONPATH=path) as server,
    ):
        (warning,), summary = said_by(server, "worker_not_attached")
    assert warning.startswith("Nothing is recorded: the server is ready, but")
    assert "the server is ready, but" in summary


def test_an_unsupported_release_says_so_and_serves(tmp_path):
    said = "vLLM 0.9.2 is not supported. The probe needs 0.6.3, and every release from 0.10.2 on."
    with edited(("_version.py", "0.32.0", "0.9.2")) as path:
        with Server("0.32", tmp_path, PYTHONPATH=path) as server:
            warnings, summary = said_by(server, "unsupported_vllm")
        status, report = doctor(path, tmp_path)
    assert warnings == [f"Nothing is recorded: {said} vLLM serves as usual."]
    assert (status, said in report, said in summary) == (1, True, True)
    assert probe_json("explain", server.directory)["status"] == "stopped"
