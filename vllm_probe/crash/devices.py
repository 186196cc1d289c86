"""The GPUs' state at a failure, when any call to the driver may raise or never return."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

try:
    import pynvml
except ImportError:
    pynvml = None

_KEYS = (
    "index",
    "name",
    "compute_capability",
    "total_memory_bytes",
    "free_memory_bytes",
    "allocated_bytes",
    "reserved_bytes",
)
# NVML's bits for the reasons that slow a busy GPU.
_THROTTLES = {
    0x04: "power_cap",
    0x08: "hw_slowdown",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "power_brake",
}


def gpu_state(
    *, use_torch: bool = True, own_uuid: str | None = None, deadline_seconds: float = 1.5
) -> dict[str, Any]:
    """Every GPU through NVML, and only this process's own through torch.

    Asking torch about another GPU would make a context on it, and take memory from its owner.
    """
    # The readers fill these as they go, so what was read before a call blocked is kept.
    machine: dict[str, Any] = {"devices": []}
    own: dict[str, Any] = {}
    readers: dict[str, Callable[[], None]] = {}
    if pynvml is not None:
        readers["NVML"] = lambda: _read_nvml(machine)
    if use_torch:
        with suppress(Exception):
            cuda = sys.modules["torch"].cuda
            if cuda.is_initialized():
                # The current device belongs to the thread, so it has to be read on this one.
                current = cuda.current_device()
                readers["torch"] = lambda: _read_torch(cuda, current, own)
    problems = _run(readers, deadline_seconds)

    own = dict(own)
    count = own.pop("device_count", 0)
    devices = [dict.fromkeys(_KEYS) | device for device in list(machine["devices"])]
    uuid = _bare(own.get("uuid") or own_uuid)
    mine = next((d for d in devices if uuid and _bare(d.get("uuid")) == uuid), None)
    if mine is None and own:
        # A MIG slice, a ROCm card or an old torch has no UUID that NVML lists.
        mine = dict.fromkeys(_KEYS) | {"index": own["torch_index"], "uuid": own.get("uuid")}
        devices.insert(0, mine)
    if mine is not None:
        mine.update({key: value for key, value in own.items() if key != "uuid"}, own=True)
    return {
        "available": bool(devices),
        "device_count": len(machine["devices"]) or count,
        "devices": devices,
        "driver_version": machine.get("driver_version"),
        "problems": problems,
    }


def _bare(uuid: str | None) -> str:
    return (uuid or "").removeprefix("GPU-")


def _run(readers: dict[str, Callable[[], None]], deadline_seconds: float) -> list[str]:
    outcomes: dict[str, str | None] = dict.fromkeys(readers, f"no answer in {deadline_seconds} s")

    def read(name: str) -> None:
        try:
            readers[name]()
            outcomes[name] = None
        except Exception as error:
            outcomes[name] = str(error).partition("\n")[0][:200]

    end = time.monotonic() + deadline_seconds
    threads = []
    for name in readers:
        thread = threading.Thread(target=read, args=(name,), name="vllm-probe-gpu", daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError as error:
            outcomes[name] = str(error)
    for thread in threads:
        thread.join(max(0.0, end - time.monotonic()))
    return [f"{name}: {problem}" for name, problem in outcomes.items() if problem is not None]


def _read_torch(cuda: Any, current: int, own: dict[str, Any]) -> None:
    # The allocator's figures are kept on the host. A helper thread's current device may be just
    # the default, so the device that holds memory is the process's own.
    count = cuda.device_count()
    index = next((i for i in (current, *range(count)) if cuda.memory_reserved(i)), None)
    if index is None:
        return
    own.update(
        torch_index=index,
        device_count=count,
        allocated_bytes=cuda.memory_allocated(index),
        reserved_bytes=cuda.memory_reserved(index),
    )
    properties = cuda.get_device_properties(index)
    own.update(
        name=properties.name,
        compute_capability=f"{properties.major}.{properties.minor}",
        total_memory_bytes=properties.total_memory,
        uuid=str(getattr(properties, "uuid", "")) or None,
    )
    cuda.set_device(index)
    own["free_memory_bytes"] = cuda.mem_get_info(index)[0]


def _read_nvml(machine: dict[str, Any]) -> None:
    pynvml.nvmlInit()
    try:
        machine["driver_version"] = pynvml.nvmlSystemGetDriverVersion()
        for index in range(pynvml.nvmlDeviceGetCount()):
            device: dict[str, Any] = {"index": index}
            machine["devices"].append(device)
            try:
                _read_card(pynvml.nvmlDeviceGetHandleByIndex(index), device)
            except pynvml.NVMLError as error:
                # A GPU that has fallen off the bus must not hide the others.
                device["problem"] = str(error)
    finally:
        pynvml.nvmlShutdown()


def _read_card(handle: Any, device: dict[str, Any]) -> None:
    device["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
    device["name"] = pynvml.nvmlDeviceGetName(handle)
    # Not every card reports these.
    with suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        device["compute_capability"] = f"{major}.{minor}"
    with suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        device.update(total_memory_bytes=memory.total, free_memory_bytes=memory.free)
    with suppress(pynvml.NVMLError):
        for key, kind in (
            ("ecc_corrected", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ("ecc_uncorrected", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ):
            device[key] = pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, pynvml.NVML_VOLATILE_ECC)
    with suppress(pynvml.NVMLError):
        bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        device["throttle_reasons"] = [name for bit, name in _THROTTLES.items() if bits & bit]
