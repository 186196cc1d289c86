"""`vllm-probe capture` against a whole agent and torch's real profiler, on a plain torch model."""

import errno
import gc
import gzip
import json
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from tests.rig import decode_step
from tests.transformer import Transformer
from tests.unit.analysis.workload import command, serve, summary, write_launch
from vllm_probe.adapters.capture import _profiler_is_on, _wrap_profile
from vllm_probe.agent import capture, capture_files
from vllm_probe.analysis import capture as asking
from vllm_probe.formats import layout
from vllm_probe.formats.capture import CaptureRequest
from vllm_probe.timing import profiler
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.structure import find_targets

TOKENS = torch.arange(3)


def annotations_of(network):
    return LayerWrappers(find_targets(network), lambda s: profiler.Annotation(s.name, pytest.fail))


@pytest.fixture
def worker(start, monkeypatch):
    monkeypatch.setattr(asking, "_REST_S", 0)
    worker = start(free_running=True)
    worker.network = Transformer(layers=2, hidden=128)
    worker.captures = worker.recorder.captures
    worker.annotations = annotations_of(worker.network)
    worker.captures.host.annotations = weakref.ref(worker.annotations)
    worker.save()
    return worker


def captured(worker, *options, status=0, each_step=bool):
    """The worker serves on this thread while the command runs on another."""
    expected = worker.network(TOKENS)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(command, "capture", worker.folder, "--json", *options, status=status)
        while not asked.done():
            assert torch.equal(worker.step(worker.network, TOKENS), expected)
            each_step()
            time.sleep(0.005)
    assert not (worker.folder / layout.CAPTURE_REQUEST).exists()
    assert not worker.captures.tracing
    return asked.result().stderr if status else json.loads(asked.result().stdout)


def test_it_traces_that_many_steps_and_then_leaves_nothing_on(worker):
    attributes = [set(vars(module)) for module in worker.network.modules()]
    for steps in (3, 5):
        result = captured(worker, "--steps", steps)
        assert result["phases"]["decode"]["count"] == steps
    mlp = next(row for row in result["regions"] if row["region"] == "layer.mlp")
    assert {kernel["name"]: kernel["calls"] for kernel in mlp["kernels"]}["aten::linear"] == 4
    assert Path(result["traces"][0]["file"]).parent == worker.folder
    assert profiler.other_profiler() is None
    assert [set(vars(module)) for module in worker.network.modules()] == attributes
    worker.save()
    assert "capture` paused and slowed" in " ".join(summary(worker.folder)["notes"])


def test_a_busy_worker_that_cannot_be_woken_finds_the_request(worker):
    with patch("vllm_probe.agent.peers.tell_to_look_for_capture"):
        assert captured(worker, "--steps", 2)["phases"]["decode"]["count"] == 2


def test_it_ends_at_its_time_limit(worker, monkeypatch):
    monkeypatch.setattr(capture, "MAX_SECONDS", 0)
    result = captured(worker, "--steps", 50)
    assert result["phases"]["decode"]["count"] == 1
    assert result["capture"]["ended_by"] == "time"
    assert "1 step and not 50" in " ".join(result["notes"])


def saved_trace(result):
    return json.loads(gzip.decompress(Path(result["traces"][0]["file"]).read_bytes()))


def test_it_ends_at_its_budget_of_events_and_says_so(worker, monkeypatch):
    monkeypatch.setattr(capture, "MAX_EVENTS", 10_000)
    small = captured(worker, "--steps", 50)
    assert small["capture"]["ended_by"] == "events"
    assert "budget" in " ".join(small["notes"])
    events = [event for event in saved_trace(small)["traceEvents"] if event["ph"] == "X"]
    assert small["capture"]["events"] == len(events)
    worker.network = Transformer(layers=12, hidden=128)
    worker.annotations = annotations_of(worker.network)
    worker.captures.host.annotations = weakref.ref(worker.annotations)
    large = captured(worker, "--steps", 50)
    assert 1 < large["traces"][0]["steps"] < small["traces"][0]["steps"] < 50


def test_the_events_are_freed_without_a_collection_and_that_counts_as_a_pause(worker):
    results, free = [], profiler.Session.free

    def slow_free(session):
        results.append(weakref.ref(session._profile.profiler.kineto_results))
        free(session)
        time.sleep(1)

    gc.disable()
    try:
        with patch.object(profiler.Session, "free", slow_free):
            result = captured(worker, "--steps", 1)
        assert [each() for each in results] == [None]
    finally:
        gc.enable()
    assert result["capture"]["paused_ms"] >= 1000


def test_a_lone_rank_drops_its_first_step_too(worker):
    result = captured(worker, "--steps", 2)
    steps = saved_trace(result)["vllm_probe"]["steps"]
    assert [step["warm_up"] for step in steps] == [True, False, False]
    assert (result["traces"][0]["steps"], result["capture"]["ended_by"]) == (2, "steps")


def test_a_traced_step_neither_reads_the_allocator_nor_estimates_its_work(worker):
    recorder, while_tracing = worker.recorder, []
    recorder.steps.detail_every = 0

    def note(*_):
        while_tracing.append(bool(worker.captures.tracing))
        return {"step_flops": 7}

    recorder._read_allocator = recorder.estimate_work = note
    steps = saved_trace(captured(worker, "--steps", 3))["vllm_probe"]["steps"]
    assert [step["work"] for step in steps] == [{"step_flops": 7}] * 4
    assert not any(while_tracing)


def test_the_layers_are_not_wrapped_for_a_graphs_replay(worker):
    worker.recorder.steps.detail_every = 0
    mlp, wrapped = worker.network.layers[0].mlp, {}

    def look(graph):
        if worker.captures.tracing:
            wrapped[graph] = "forward" in vars(mlp)

    def step_in_each_mode():
        steps = worker.recorder.steps
        for graph in ("full", "piecewise"):
            with patch.object(worker, "model", lambda call, args, **_: call(*args)):
                worker.step(steps.run_model, graph, None, look, (graph,), {})

    captured(worker, each_step=step_in_each_mode)
    assert wrapped == {"full": False, "piecewise": True}


def test_the_layers_are_named_where_the_models_call_is_not_seen(worker):
    worker.recorder.steps.model_callers.clear()
    assert "layer.mlp" in {e["name"] for e in saved_trace(captured(worker))["traceEvents"]}


@pytest.mark.parametrize("name", ['a "b"', "C:\\models\\n", "modèle-模型-🦙", "a\nb\t\0\x1b"])
def test_any_name_of_a_model_survives(worker, name):
    worker.agent.identity.process.model_name = name
    trace = saved_trace(captured(worker, "--steps", 1))
    assert trace["vllm_probe"]["process"]["model_name"] == name


@pytest.mark.parametrize("gpu", ["GPU-1", None])
def test_the_first_capture_on_a_gpu_says_beforehand_that_the_tracer_stays(worker, gpu):
    worker.agent.identity.process.gpu_uuid = gpu
    worker.agent.announce()
    worker.save()
    # An idle server traces nothing, so this was said before, and is said again.
    for _ in range(2):
        refused = command("capture", worker.folder, "--wait", 1, status=2)
        assert ("until the server restarts" in refused.stderr) == bool(gpu)
    captured(worker, "--steps", 1)
    assert "restarts" not in command("capture", worker.folder, "--wait", 1, status=2).stderr


def test_with_no_steps_before_it_the_change_of_speed_is_not_told(worker):
    result = captured(worker, "--steps", 1)
    assert result["capture"]["speed"] == {"forward": None, "host": None}
    assert "too few similar steps" in " ".join(result["notes"])


@pytest.mark.parametrize("why", ["the engine goes idle", "vLLM's profiler starts"])
def test_it_ends_early(worker, why):
    last = decode_step(0)
    last.finished_req_ids = {"request-0"}
    end = _wrap_profile(worker.captures, bool)
    if why == "the engine goes idle":
        end = partial(worker.execute_model, last, bool, ())
    assert captured(worker, each_step=end)["phases"]["decode"]["count"] == 1


def test_another_profiler_is_left_alone(worker):
    with torch.profiler.profile() as theirs:
        assert "torch's profiler is on" in captured(worker, status=2)
    assert any(event.name == "aten::linear" for event in theirs.events())


def test_nsight_is_left_alone(worker, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    assert "Nsight" in captured(worker, status=2)


def test_rocprofv3_is_left_alone_but_torchs_own_tracer_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("ROCP_TOOL_LIBRARIES", "/opt/venv/torch/lib/libtorch_cpu.so")
    assert profiler.other_profiler() is None
    monkeypatch.setenv("ROCP_TOOL_LIBRARIES", "/opt/rocm/lib/librocprofiler-sdk-tool.so")
    assert profiler.other_profiler() == "rocprofv3"


@pytest.mark.parametrize("session", [True, False])
def test_protons_session_for_graphs_counts_as_on_between_profiles(session):
    worker = Mock(profiler=SimpleNamespace(_active=False, has_cuda_graph_session=session))
    assert _profiler_is_on(weakref.ref(worker)) == session


@pytest.mark.parametrize("method", ["__init__", "export"])
@pytest.mark.parametrize(
    ("error", "said"),
    [
        (KeyError("a stop string"), "KeyError: <redacted>"),
        (OSError(errno.ENOSPC, "a stop string"), "OSError: [Errno 28] <redacted>"),
    ],
)
def test_an_answer_gives_an_errors_type_and_not_its_text(worker, method, error, said):
    with patch.object(profiler.Session, method, side_effect=error):
        assert f"failed with {said}" in captured(worker, status=2)
    (answer,) = worker.folder.glob(layout.CAPTURE_ANSWERS)
    assert "stop string" not in answer.read_text()


def test_a_profiler_that_fails_harms_nothing_else(worker):
    with patch.object(profiler, "Session", side_effect=RuntimeError):
        assert "RuntimeError" in captured(worker, status=2)
    worker.step(bool)
    assert worker.records()[-1]["metadata"]["step"] == worker.recorder.steps.next_step - 1
    assert worker.metric("errors_total", "capture") == 1


def test_a_trace_that_is_too_large_is_not_kept(worker, monkeypatch):
    monkeypatch.setattr(capture_files, "_MAX_TRACE_BYTES", 1000)
    assert "fewer --steps" in captured(worker, status=2)
    assert not list(worker.folder.glob("*.trace.json.gz"))


def test_an_idle_server_is_refused_and_does_not_trace_later(worker):
    assert "idle" in command("capture", worker.folder, "--wait", 1, status=2).stderr
    worker.step(bool)
    assert not worker.captures.tracing


@pytest.mark.parametrize(
    "request_text",
    [
        '{"id": "../../escape", "steps": 1, "expires_unix_us": 9000000000000000}',
        '{"id": "a", "steps": 5000, "expires_unix_us": 9000000000000000}',
        '{"id": "a", "steps": 1, "expires_unix_us": 1}',
        "not JSON",
    ],
)
def test_a_bad_or_stale_request_is_ignored(worker, request_text):
    (worker.folder / layout.CAPTURE_REQUEST).write_text(request_text)
    worker.captures.look()
    worker.save()
    worker.step(bool)
    assert not worker.captures.tracing
    assert not list(worker.folder.glob(layout.CAPTURE_ANSWERS))


def test_one_capture_at_a_time(worker):
    request = CaptureRequest(id="a", steps=1, expires_unix_us=9 * 10**15)
    (worker.folder / layout.CAPTURE_REQUEST).write_text(request.model_dump_json())
    assert "Another capture" in command("capture", worker.folder, status=2).stderr
    assert (worker.folder / layout.CAPTURE_REQUEST).exists()


def test_the_first_ranks_proposal_holds(tmp_path):
    proposals = [(0, 40), (0, 43), (1, 7)]
    agreed = [capture_files.agree_on_first_step(tmp_path, "a", *each) for each in proposals]
    assert agreed == [40, 40, 7]


def test_it_needs_a_running_server_and_few_steps(tmp_path):
    folder = write_launch(tmp_path, serve(3))
    (folder / layout.STOPPING).touch()
    assert "No server is running" in command("capture", tmp_path, status=2).stderr
    assert "from 1 to 50" in command("capture", tmp_path, "--steps", 51, status=2).stderr
