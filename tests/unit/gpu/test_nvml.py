"""The NVML reader, with stand-ins for the cards."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from vllm_probe.formats.gpu import GpuSample
from vllm_probe.gpu.nvml import GpuLostError, GpuReader, device_uuid
from vllm_probe.gpu.topology import read_links

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def card(monkeypatch):
    """Answers by query, without `nvmlDeviceGet`. The real binding's other queries are refused."""
    answers = {"Name": H100, "HandleByUUID": lambda uuid: uuid if uuid == "GPU-1" else None}

    def query(name):
        def call(*arguments):
            answer = answers.get(name)
            answer = answer(*arguments) if callable(answer) else answer
            if answer is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return call

    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            monkeypatch.setattr(pynvml, name, query(name.removeprefix("nvmlDeviceGet")))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return answers


def test_readings_fit_the_saved_sample(card):
    card.update(
        ClockInfo=1200,
        MaxClockInfo=1980,
        UtilizationRates=SimpleNamespace(gpu=0),
        # Idle and application clocks are no fault. An old driver has only this query.
        CurrentClocksThrottleReasons=0x1 | 0x2 | 0x4 | 0x40,
        Temperature=88,
        PowerUsage=699_500,
        MemoryInfo=SimpleNamespace(used=70),
        TotalEccErrors=lambda handle, kind, counter: {(0, 0): 3, (1, 0): 0}[kind, counter],
    )
    readings = GpuReader("GPU-1").read()
    assert readings == {
        "uuid": "GPU-1",
        "name": H100,
        "sm_clock_mhz": 1200,
        "max_sm_clock_mhz": 1980,
        "utilization_percent": 0,
        "throttle_reasons": ["power_cap", "hw_thermal"],
        "temperature_celsius": 88,
        "power_watts": 699.5,
        "ecc_corrected": 3,
        "ecc_uncorrected": 0,
        "used_memory_bytes": 70,
    }
    place = {"run": "r", "host": "h", "tp_rank": 0, "pp_rank": 0, "dp_rank": 0, "time_unix_us": 1}
    assert GpuSample(**place, **readings).model_extra == {}


def test_what_a_card_does_not_report_is_none(card):
    readings = GpuReader("GPU-1").read()
    assert {key for key, value in readings.items() if value is not None} == {"uuid", "name"}


def test_uuids_and_mig(card, monkeypatch):
    assert (device_uuid("cpu"), device_uuid("cuda:1")) == (None, "GPU-1")
    card.update(
        HandleByUUID=lambda uuid: uuid if uuid.startswith("MIG-") else None,
        DeviceHandleFromMigDeviceHandle="parent",
        Temperature=lambda handle, sensor: 50 if handle == "parent" else None,
        MemoryInfo=lambda handle: SimpleNamespace(used=70 if handle == "parent" else 10),
    )
    assert device_uuid("cuda:1") == "MIG-1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-aa,MIG-bb")
    assert device_uuid("cuda:1") == "MIG-bb"
    readings = GpuReader("MIG-bb").read()
    assert (readings["temperature_celsius"], readings["used_memory_bytes"]) == (50, 10)


def test_active_links_are_counted_by_where_they_end(card):
    card.update(
        NvLinkState=lambda handle, link: {0: 1, 1: 1, 35: 1, 3: 0}.get(link),
        NvLinkRemotePciInfo=SimpleNamespace(domain=0, bus=0x2A, device=0),
        NvLinkRemoteDeviceType=lambda handle, link: 2 if link == 0 else 0,
    )
    links = read_links(torch.device("cuda:1"))
    assert (links.gpu, links.switch_links, links.peer_links) == (H100, 1, {"0:2a:0": 2})
    assert read_links(torch.device("cuda:2")).gpu is None


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.mark.parametrize(
    ("newer", "older", "key", "expected"),
    [
        ("TemperatureV", "Temperature", "temperature_celsius", [4, 8]),
        (
            "CurrentClocksEventReasons",
            "CurrentClocksThrottleReasons",
            "throttle_reasons",
            [["power_cap"], ["hw_slowdown"]],
        ),
    ],
)
def test_a_renamed_function_is_tried_by_its_new_name_first(
    card, monkeypatch, newer, older, key, expected
):
    card.update({newer: 4, older: 8, "PowerUsage": 1000})
    reader = GpuReader("GPU-1")
    assert reader.read()[key] == expected[0]
    card[newer] = failing(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    assert reader.read()[key] == expected[1]
    monkeypatch.delattr(pynvml, f"nvmlDeviceGet{newer}")
    assert reader.read()[key] == expected[1]
    card[older] = failing(pynvml.NVML_ERROR_DEPRECATED)
    assert reader.read()[key] is None


def test_a_function_missing_from_the_bindings_costs_only_its_reading(card, monkeypatch):
    card.update(PowerUsage=1000, TemperatureV=50, MaxPcieLinkWidth=16)
    for name in ("Name", "MaxClockInfo", "PowerUsage", "Temperature", "NvLinkState", "PciInfo"):
        monkeypatch.delattr(pynvml, f"nvmlDeviceGet{name}")
    readings = GpuReader("GPU-1").read()
    assert (readings["power_watts"], readings["temperature_celsius"]) == (None, 50)
    assert read_links(torch.device("cuda:1")).pcie_max_width == 16


@pytest.mark.parametrize(
    "error", ["GPU_IS_LOST", "RESET_REQUIRED", "GPU_NOT_FOUND", "DRIVER_NOT_LOADED"]
)
def test_a_lost_gpu_raises_until_it_is_back(card, error):
    card.update(ClockInfo=1200, PowerUsage=failing(getattr(pynvml, f"NVML_ERROR_{error}")))
    reader = GpuReader("GPU-1")
    with pytest.raises(GpuLostError):
        reader.read()
    card["PowerUsage"] = 1000
    assert reader.read()["power_watts"] == 1


def test_an_unknown_error_is_a_loss_only_when_no_reading_is_left(card):
    card.update(ClockInfo=1200, PowerUsage=failing(pynvml.NVML_ERROR_UNKNOWN))
    reader = GpuReader("GPU-1")
    assert reader.read()["sm_clock_mhz"] == 1200
    card["ClockInfo"] = card["PowerUsage"]
    with pytest.raises(GpuLostError):
        reader.read()


def test_a_gpu_lost_while_its_links_are_read_gives_no_partial_count(card):
    lost = failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    card["NvLinkState"] = lambda handle, link: lost() if link else 1
    links = read_links(torch.device("cuda:1"))
    assert (links.gpu, links.switch_links) == (None, 0)
