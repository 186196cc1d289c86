"""What the probe does about the kind of GPU, and of torch, that it finds."""

from types import SimpleNamespace

import pynvml
import pytest

from tests.rig import ProbedWorker
from tests.simulated_cuda import SimulatedCuda
from tests.unit.analysis.workload import summary
from vllm_probe.adapters import device
from vllm_probe.timing.clocks import CudaClock


@pytest.mark.parametrize("confidential", [False, True])
def test_times_under_confidential_computing_give_no_verdict(tmp_path, monkeypatch, confidential):
    state = SimpleNamespace(ccFeature=int(confidential))
    monkeypatch.setattr(pynvml, "nvmlInit", bool)
    monkeypatch.setattr(pynvml, "nvmlSystemGetConfComputeState", lambda: state)
    monkeypatch.setattr(device, "device_uuid", lambda _: "GPU-1")
    cuda = SimulatedCuda()
    with ProbedWorker(CudaClock(cuda, 0), tmp_path) as worker:
        device.watch_device(worker.agent, SimpleNamespace(type="cuda"))
        for _ in range(3):
            worker.step(cuda.kernel, 5)
        cuda.run()
        worker.save()
        found = summary(worker.folder)
    assert found["bound"]["verdict"] == (None if confidential else "device")
    assert any("confidential" in each["text"] for each in found["findings"]) == confidential


def test_recording_goes_on_after_a_capture_that_ends_in_two_calls(tmp_path):
    cuda = SimulatedCuda()
    cuda.CUDAGraph.capture_end_pre = cuda.CUDAGraph.capture_end
    with ProbedWorker(CudaClock(cuda, 0), tmp_path) as worker:
        graph = cuda.CUDAGraph()
        graph.capture_begin()
        graph.capture_end_pre()
        worker.step(cuda.kernel, 5)
        cuda.run()
        assert len(worker.records()) == 1
