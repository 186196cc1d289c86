"""Against stand-ins for two GPUs; tests/gpu has the real ones."""

import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest

from vllm_probe.crash.devices import gpu_state


class Cuda:
    """The process has memory on its second device only."""

    def __init__(self):
        self.contexts = set()
        self.driver_call = lambda: None

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def device_count(self):
        return 2

    def memory_reserved(self, index):
        return 30 * index

    def memory_allocated(self, index):
        return 20 * index

    def get_device_properties(self, index):
        return SimpleNamespace(name="H100", major=9, minor=0, total_memory=80, uuid=f"u{1 - index}")

    def set_device(self, index):
        self.contexts.add(index)

    def mem_get_info(self, index):
        self.contexts.add(index)
        self.driver_call()
        return 45, 80


@pytest.fixture
def cuda(monkeypatch):
    def handle(index):
        if index == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    def no_ecc(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda index: f"GPU-u{index}",
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetCudaComputeCapability": lambda _: (9, 0),
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80, free=44),
        "nvmlDeviceGetTotalEccErrors": no_ecc,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: 0x41,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    fake = Cuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=fake))
    return fake


def test_only_the_own_device_is_asked_through_torch(cuda):
    state = gpu_state()
    own, other, lost = state["devices"]
    assert cuda.contexts == {1}
    assert (own["own"], own["allocated_bytes"], own["free_memory_bytes"]) == (True, 20, 45)
    assert (other["allocated_bytes"], other["free_memory_bytes"]) == (None, 44)
    assert other["throttle_reasons"] == ["hw_thermal"]
    assert "lost" in lost["problem"]
    assert (state["device_count"], state["driver_version"]) == (3, "580.1")


def test_a_survivor_does_not_use_torch(cuda):
    state = gpu_state(use_torch=False, own_uuid="GPU-u1")
    assert cuda.contexts == set()
    assert [device.get("own") for device in state["devices"]] == [None, True, None]


def test_a_call_that_blocks_costs_only_its_own_answer(cuda):
    release = threading.Event()
    cuda.driver_call = release.wait
    state = gpu_state(deadline_seconds=0.5)
    release.set()
    assert state["problems"] == ["torch: no answer in 0.5 s"]
    assert (state["devices"][0]["reserved_bytes"], state["devices"][0]["free_memory_bytes"]) == (
        30,
        44,
    )
