"""A second vLLM plugin, which makes a real server misbehave as the file $PLANTED_FAULT says."""

import ctypes
import gc
import json
import os
import sys
import time
from functools import partial, wraps
from pathlib import Path

FAULTY_LAYER = 1


def order(rank, place):
    path = Path(os.environ["PLANTED_FAULT"])
    fault = json.loads(path.read_text()) if path.exists() else {}
    if fault.get("rank") != rank or fault.get("place", "mlp") != place:
        return None
    if fault.get("once"):
        path.unlink()
    return fault


def misbehave(fault, output):
    import torch

    match fault["do"]:
        case "sleep":
            time.sleep(fault["seconds"])
        case "hold_gil":
            ctypes.PyDLL(None).sleep(fault["seconds"])
        case "segfault":
            ctypes.string_at(0)
        case "oom":
            torch.empty(2**50, dtype=torch.uint8)
        case "device_fault":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        case "nan":
            output.fill_(float("nan"))
        case "gc":
            collect_slowly()
        case "quote":
            refuse(**fault["request"])
        case "break_probe":
            from vllm_probe.agent import records

            records.Record = None


def refuse(prompt, stop, schema, request_id):
    try:
        {}[stop]
    except KeyError as error:
        raise ValueError(f"cannot serve {request_id}: {prompt} does not fit {schema!r}") from error


def collect_slowly():
    gc.disable()
    cycles = [[] for _ in range(3_000_000)]
    for cycle in cycles:
        cycle.append(cycle)
    del cycles, cycle
    gc.collect()
    gc.enable()


def faulty(rank, place, call):
    @wraps(call)
    def planted(*args, **kwargs):
        if place != "mlp" and (fault := order(rank, place)):
            misbehave(fault, None)
        output = call(*args, **kwargs)
        if place == "mlp" and (fault := order(rank, place)):
            misbehave(fault, output)
        return output

    return planted


def plant_outside_workers():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.output_processor import OutputProcessor

    Scheduler.update_from_output = faulty(None, "engine", Scheduler.update_from_output)
    OutputProcessor.process_outputs = faulty(None, "api_server", OutputProcessor.process_outputs)


def register():
    # These imports would change which modules a process has loaded when the probe attaches.
    if os.environ.get("PLANTED_OUTSIDE_WORKERS"):
        plant_outside_workers()
    wrapper = getattr(sys.modules.get("vllm.v1.worker.worker_base"), "WorkerWrapperBase", None)
    if wrapper is None:
        return
    init_device = wrapper.init_device

    def planting_init_device(self):
        from vllm.distributed.parallel_state import GroupCoordinator

        worker = self.worker
        worker.load_model = partial(load_then_plant, worker, worker.load_model)
        worker.load_model = faulty(worker.rank, "load", worker.load_model)
        if order(worker.rank, "all_reduce"):
            GroupCoordinator.all_reduce = faulty(worker.rank, "all_reduce", None)
        init_device(self)
        if outputs := sys.modules.get("vllm.v1.worker.gpu.async_utils"):
            kind = outputs.AsyncOutput
            kind.get_output = faulty(worker.rank, "output", kind.get_output)
        # On the wrapper, so outside the step as the probe sees it.
        self.execute_model = faulty(worker.rank, "before_step", self.execute_model)

    wrapper.init_device = planting_init_device


def load_then_plant(worker, load_model, *args, **kwargs):
    load_model(*args, **kwargs)
    mlp = worker.get_model().model.layers[FAULTY_LAYER].mlp
    mlp.forward = faulty(worker.rank, "mlp", mlp.forward)


async def middleware(request, call_next):
    if request.headers.get("planted") == "sleep":
        time.sleep(0.3)  # holds the loop
    if request.headers.get("planted") == "gc":
        collect_slowly()
    return await call_next(request)
