"""Reads GPUs through NVML, which needs no CUDA context and is safe on any thread.

A call can block for seconds on a failing GPU, so a thread that serves must not make one.
"""

import ctypes
import os
import uuid as uuids
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml

from vllm_probe.gpu.pinning import VISIBLE_DEVICES

# NVML's bits. The other reasons (idle, clocks set by the operator) are not faults.
THROTTLE_REASONS = {
    "power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "power_brake": 0x80,
}

# The functions on the left came with drivers 535 and 565. Those on the right go in CUDA 14.
_OLDER_NAMES = {
    "nvmlDeviceGetCurrentClocksEventReasons": "nvmlDeviceGetCurrentClocksThrottleReasons",
    "nvmlDeviceGetTemperatureV": "nvmlDeviceGetTemperature",
}

# NVML's error codes, as numbers because older bindings lack some of the names.
_LOST = {
    9: "the driver is not loaded",
    15: "the GPU is lost",
    16: "the GPU needs a reset",
    28: "the GPU was not found",
}


class GpuLostError(Exception):
    """NVML can no longer reach the GPU, so earlier readings no longer describe it."""


def query(function: str, *arguments: Any) -> Any:
    """Call an NVML function by name. Return None if the bindings, driver or card lack it.

    Raises GpuLostError if the GPU cannot be reached.
    """
    if call := getattr(pynvml, function, None):
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                raise GpuLostError(_LOST[error.value]) from error
    return query(_OLDER_NAMES[function], *arguments) if function in _OLDER_NAMES else None


def _field(function: str, name: str, handle: Any) -> Any:
    return getattr(query(function, handle), name, None)


def _compute_capability(handle: Any) -> str | None:
    version = query("nvmlDeviceGetCudaComputeCapability", handle)
    return None if version is None else "{}.{}".format(*version)


def _throttle_reasons(handle: Any) -> list[str] | None:
    bits = query("nvmlDeviceGetCurrentClocksEventReasons", handle)
    return None if bits is None else [name for name, bit in THROTTLE_REASONS.items() if bits & bit]


def _power_watts(handle: Any) -> float | None:
    milliwatts = query("nvmlDeviceGetPowerUsage", handle)
    return None if milliwatts is None else milliwatts / 1000


def _ecc_errors(kind: int, handle: Any) -> Any:
    return query("nvmlDeviceGetTotalEccErrors", handle, kind, pynvml.NVML_VOLATILE_ECC)


_Readings = dict[str, Callable[[Any], Any]]

_HEALTH: _Readings = {
    "throttle_reasons": _throttle_reasons,
    "ecc_corrected": partial(_ecc_errors, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": partial(_ecc_errors, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}
_SAMPLE: _Readings = {
    "sm_clock_mhz": lambda gpu: query("nvmlDeviceGetClockInfo", gpu, pynvml.NVML_CLOCK_SM),
    "utilization_percent": partial(_field, "nvmlDeviceGetUtilizationRates", "gpu"),
    "temperature_celsius": lambda gpu: query(
        "nvmlDeviceGetTemperatureV", gpu, pynvml.NVML_TEMPERATURE_GPU
    ),
    "power_watts": _power_watts,
    **_HEALTH,
}
_DESCRIPTION: _Readings = {
    "uuid": partial(query, "nvmlDeviceGetUUID"),
    "name": partial(query, "nvmlDeviceGetName"),
    "compute_capability": _compute_capability,
    "total_memory_bytes": partial(_field, "nvmlDeviceGetMemoryInfo", "total"),
    "free_memory_bytes": partial(_field, "nvmlDeviceGetMemoryInfo", "free"),
    **_HEALTH,
}


class GpuReader:
    """Samples one GPU.

    Making one raises pynvml.NVMLError if there is no NVML or no such GPU, and GpuLostError if the
    GPU stops answering meanwhile.
    """

    def __init__(self, uuid: str) -> None:
        # Never shut down: NVML counts its users, so vLLM's own shutdowns leave ours open.
        pynvml.nvmlInit()
        self.uuid = uuid
        self.handle = self._memory_handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        # A MIG instance has its own memory, but the clock and sensors of the whole card.
        if uuid.startswith("MIG-"):
            card = query("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", self.handle)
            self.handle = card or self.handle
        self.name: str = query("nvmlDeviceGetName", self.handle) or "unknown GPU"
        self._max_clock_mhz = query("nvmlDeviceGetMaxClockInfo", self.handle, pynvml.NVML_CLOCK_SM)
        self._has_answered = False

    def read(self) -> dict[str, Any]:
        """Return the readings of a GpuSample, with None for what the card does not report.

        Raises GpuLostError while the GPU cannot be reached. A later call may succeed.
        """
        readings = {key: read(self.handle) for key, read in _SAMPLE.items()}
        readings["used_memory_bytes"] = _field(
            "nvmlDeviceGetMemoryInfo", "used", self._memory_handle
        )
        if any(value is not None for value in readings.values()):
            self._has_answered = True
        elif self._has_answered:
            # Some drivers report a lost GPU only as an unknown error.
            raise GpuLostError("the GPU has stopped answering")
        fixed = {"uuid": self.uuid, "name": self.name, "max_sm_clock_mhz": self._max_clock_mhz}
        return fixed | readings


def describe_machine(machine: dict[str, Any]) -> None:
    """Set `driver_version` in `machine`, and add every GPU to its list `devices`.

    Each value is stored as soon as it is read, so that another thread can use what was read before
    a call blocked. Raises pynvml.NVMLError if there is no NVML.
    """
    pynvml.nvmlInit()
    try:
        machine["driver_version"] = query("nvmlSystemGetDriverVersion")
        for index in range(pynvml.nvmlDeviceGetCount()):
            device: dict[str, Any] = {"index": index}
            machine["devices"].append(device)
            _describe_gpu(index, device)
    finally:
        pynvml.nvmlShutdown()


def _describe_gpu(index: int, device: dict[str, Any]) -> None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        device["problem"] = str(error)
        return
    for key, read in _DESCRIPTION.items():
        # A GPU that needs a reset may still give its ECC counts, which can be the reason.
        try:
            if (value := read(handle)) is not None:
                device[key] = value
        except GpuLostError as error:
            device["problem"] = str(error)


def is_confidential() -> bool:
    """Whether the GPUs run in confidential-computing mode. False if NVML cannot tell."""
    with suppress(pynvml.NVMLError, GpuLostError):
        pynvml.nvmlInit()
        return bool(getattr(query("nvmlSystemGetConfComputeState"), "ccFeature", 0))
    return False


def device_uuid(torch_device: Any) -> str | None:
    """Return NVML's UUID for a torch device, or None if it is not an NVIDIA GPU.

    The UUID comes from CUDA, because CUDA and NVML number the devices differently.
    """
    import torch

    device = torch.device(torch_device)
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    listed = os.environ.get(VISIBLE_DEVICES, "").split(",")[index : index + 1]
    if listed and listed[0].strip().startswith("MIG-"):
        return listed[0].strip()
    bare = getattr(torch.cuda.get_device_properties(index), "uuid", None) or _driver_uuid(index)
    if bare is None:
        return None
    # A container that was given one MIG instance has no variable to say so.
    with suppress(pynvml.NVMLError, GpuLostError):
        pynvml.nvmlInit()
        as_instance = query("nvmlDeviceGetHandleByUUID", f"MIG-{bare}")
        if as_instance is not None and query("nvmlDeviceGetHandleByUUID", f"GPU-{bare}") is None:
            return f"MIG-{bare}"
    return f"GPU-{bare}"


def _driver_uuid(index: int) -> uuids.UUID | None:
    """Ask the CUDA driver for the UUID, which an old torch does not give."""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        failed = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid(
            raw, device
        )
    except (OSError, AttributeError):
        return None
    return None if failed else uuids.UUID(bytes=raw.raw)
