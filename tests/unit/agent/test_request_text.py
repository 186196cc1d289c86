"""A request's text in an exception reaches nothing that the probe writes or shows."""

import io
import json
import linecache
import threading
from unittest.mock import patch

import pytest

from tests.serving.planted.planted_faults import refuse
from tests.unit.analysis.workload import command
from tests.unit.crash.launches import Folder, forward, state
from vllm_probe.crash.bundle import assemble
from vllm_probe.crash.serving import error_bundle
from vllm_probe.crash.verdict import previous_failure

REQUEST = "Marker one\n\n    Marker two", "Markerstop", {"Markerschema": 1}, "Marker@example.com"


def caught(call, *args):
    with pytest.raises(Exception) as raised:
        call(*args)
    return raised.value


def all_that_is_shown(folder, tmp_path):
    command("report", folder, "-o", tmp_path / "page.html")
    return [
        previous_failure(folder.parent / "99990101T000000Z-0123abcd"),
        command("explain", folder).stdout,
        (tmp_path / "page.html").read_text(),
    ]


def test_a_workers_error(start, termination_log, caplog, tmp_path):
    worker = start()
    caught(worker.step, refuse, *REQUEST)
    worker.agent.features.layers.fail(caught(refuse, *REQUEST))
    worker.save()
    files = [path.read_text(errors="replace") for path in worker.folder.iterdir()]
    shown = all_that_is_shown(worker.folder, tmp_path)
    assert "'layers' failed with ValueError" in caplog.text
    for text in (termination_log.read_text(), caplog.text, *shown):
        assert "ValueError: cannot serve" in text
    assert "Marker" not in "".join([termination_log.read_text(), caplog.text, *files, *shown])
    assert "in refuse: {}[stop]" in " ".join(shown[1].split())


def test_a_bundle_of_release_0_1_is_shown_without_it(tmp_path):
    folder = Folder(tmp_path / "out")
    serving = {"event": "error", "process": state(1).process.model_dump()}
    path = folder.write(assemble(caught(refuse, *REQUEST), serving=serving), 0)
    assert "Marker two" in path.read_text()
    shown = all_that_is_shown(folder.path, tmp_path)
    assert "Marker" not in "".join(shown)
    assert "in refuse: {}[stop]" in " ".join(shown[1].split())


def test_the_cause_outlives_the_words_that_showed_it(tmp_path):
    folder = Folder(tmp_path)
    error = ValueError("LoRA rank 64 is greater than max_lora_rank 16, in Marker")
    path = folder.write(error_bundle(folder.origin, state(0, in_flight=forward()), error), 0)
    verdict = json.loads(command("explain", folder.path, "--json").stdout)
    assert (verdict["evidence"], "Marker" in path.read_text()) == ("ValueError: <redacted>", False)
    assert "--max-lora-rank 64" in verdict["advice"][0]


def test_an_error_during_start_up_stays_whole(tmp_path):
    starting, text = state(0), "Model architectures ['MadeUpForCausalLM'] are not supported"
    starting.process.startup_phase = "load_model"
    bundle = error_bundle(Folder(tmp_path).origin, starting, ValueError(text))
    assert bundle["error"]["message"] == text


def test_a_features_fault_reads_no_file_on_the_thread_that_met_it(start):
    worker, opened, thread = start(), [], threading.get_ident()
    error = caught(refuse, *REQUEST)
    linecache.clearcache()
    with patch("tokenize.open", lambda path: opened.append(threading.get_ident()) or io.StringIO()):
        worker.agent.features.layers.fail(error)
    assert worker.metric("errors_total", "layers") == 1
    assert thread not in opened
