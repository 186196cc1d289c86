"""The wordings are libraries' own, shortened. Their kinds are model-labelled."""

import traceback

import pytest
import torch

from vllm_probe.crash import classify_crash

WORDINGS = {
    "oom": [
        "HIP out of memory. Tried to allocate 20.00 MiB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4398046511104 bytes",
        "unable to mmap 18329065000 bytes from file </m/a.bin>: Cannot allocate memory (12)",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "Triton Error [CUDA]: out of memory",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "NCCL WARN Failed to CUDA calloc 6291456 bytes",
        "Available memory on node 0 (1.2/8.0 GiB) on startup is less than desired",
        "Memory cgroup out of memory: Killed process 4121 (python3)",
        "Reason: OOMKilled",
        "RESOURCE_EXHAUSTED: Error allocating device buffer",
        "Unable to allocate 3.2 GiB for an array with shape (9, 9)",
    ],
    "kv_cache": [
        "To serve at least one request with the model's max seq len (100000), (4.26 GiB KV cache "
        "is needed, which is larger than the available KV cache memory (4.25 GiB).",
        "Out of memory! No free blocks are available.",
        "Cannot auto-fit max_model_len: not enough GPU memory available to serve even a token.",
        "max_num_seqs (256) exceeds available Mamba cache blocks (90).",
    ],
    "nan": [
        "Loss is inf, stopping training",
        "loss=nan",
        "Loss became infinite or NaN at iteration=0!",
        "Function 'NormBackward1' returned nan values in its 0th output.",
        "The total norm of order 2.0 for gradients from `parameters` is non-finite",
        "router weight contains inf/NaN",
        "TensorCompare.cu:110: Assertion `probability tensor contains either `inf`, `nan`` failed.",
    ],
    "cuda": [
        "Triton Error [CUDA]: device kernel image is invalid",
        "CUDA error: the launch timed out and was terminated",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "Memory access fault by GPU node-1 (Agent handle: 0x5893) on address 0x7fbe.",
        "HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation resulted in a hardware exception.",
        "No CUDA GPUs are available",
        "Error 802: system not yet initialized",
        "NVRM: Xid (PCI:0000:3b:00): 31, Ch 00000008, MMU Fault",
        "Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:455 'invalid argument'",
        "ncclUnhandledCudaError: Last error:\nCuda failure 'an illegal memory access was met'",
    ],
    "hardware": [
        "CUDA error: uncorrectable NVLink error detected during the execution",
        "NVRM: Xid (PCI:0001:6c:00): 119, Timeout after 45s of waiting for RPC response from GSP!",
        "Unable to determine the device handle for GPU0000:0B:00.0: Unknown Error",
        "NVMLError_GpuIsLost: GPU is lost",
        "HW Exception by GPU node-1 (Agent handle: 0x5b52) reason :GPU Hang",
    ],
    "nccl": [
        "NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "Gloo connectFullMesh failed with [../gloo/transport/tcp/pair.cc:144] no error",
        "[/pytorch/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:133] Timed out waiting",
        "DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//1//cuda//0",
        "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
        "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress",
    ],
    "timeout": [
        "Engine iteration timed out. This should never happen!",
        "RayChannelTimeoutError: System error: Timed out waiting for object available to read.",
        "MQEngineDeadError: Engine loop is not running. Inspect the stacktrace to find the "
        "original error: TimeoutError('No heartbeat received from MQLLMEngine').",
    ],
    "hang": ["Deadlock detected in the scheduler", "The forward of step 3 had not finished after"],
    "worker_died": [
        "Worker VllmWorkerProcess pid 412 died, exit code: -11",
        "Background loop has errored already.",
        "Engine core initialization failed. Failed core proc(s): {'EngineCore_0': -9}",
        "The node has been marked dead. This can happen when a \t(1) raylet crashes (OOM, etc.) \n"
        "\t(2) raylet timed out",
        "Raylet is terminated. Possible reasons include: (1) the OOM killer, (2) SIGBUS",
        "A process in the process pool was terminated abruptly",
    ],
    "shm": [
        "unable to write to file </torch_1394_2747491098>: No space left on device (28)",
        "Insufficient space in /dev/shm for the ring: 160 MiB required, 64 MiB free.",
        "Worker proc VllmWorker-0 died unexpectedly (exit code: -7), shutting down executor.",
        "*** SIGBUS received at time=1695144916 on cpu 2 ***",
    ],
    "compile": [
        "BackendCompilerFailed: backend='inductor' raised:\nImportError: cannot import name 'x'",
        "PassManager::run failed",
        "Command '['/usr/bin/gcc', '/tmp/a/main.c', '-O3']' returned non-zero exit status 1.",
        "fatal error: Python.h: No such file or directory",
        "Ninja build failed. Ninja output:",
        "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'",
    ],
    "dataloader": [
        "DataLoader worker (pid(s) 12) exited unexpectedly",
        "DataLoader timed out after 5 seconds",
        "Caught KeyError in DataLoader worker process 0.",
    ],
    "other": [
        "",
        "The tenant's finance report is in the room, with a banana",
        "Bloom is not supported",
        "No such file or directory: '/data/nccl/oom/nan.json'",
        "No such file or directory: '/dev/shm/model/config.json'",
        "Repository acme/nan-7b-timeout not found",
        "Bad block size. If you run out of memory, try a smaller one.",
        "Unknown backend. Please check for an NCCL error above.",
        "__init__() got an unexpected keyword argument 'timeout'",
        "ImportError: libnccl.so.2: cannot open shared object file",
        "ValueError: NCCL only supports CUDA and ROCm backends.",
        "This model's maximum context length is 4096 tokens.",
        "Unsupported kv_cache_dtype: fp4",
        "No space left on device",
        'File "/a/dataloader.py", line 3, in f\n    raise_if_nan(timeout)\nKeyError: 3',
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, ts in WORDINGS.items() for t in ts])
def test_wording(kind, text):
    assert classify_crash(text) == kind
    assert classify_crash(RuntimeError(text)) == kind


def test_the_type_counts():
    class Late(TimeoutError):
        pass

    assert classify_crash(MemoryError()) == "oom"
    assert classify_crash(torch.OutOfMemoryError("no")) == "oom"
    assert classify_crash(Late()) == "timeout"


def test_real_errors_from_torch():
    with pytest.raises(RuntimeError) as oom:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as nan:
        torch.multinomial(torch.tensor([float("nan"), 1.0]), 1)
    with pytest.raises(RuntimeError) as shapes:
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert [classify_crash(e.value) for e in (oom, nan, shapes)] == ["oom", "nan", "other"]


def test_the_innermost_cause_wins_in_a_chain_and_in_its_text():
    with pytest.raises(RuntimeError) as caught:
        try:
            raise TimeoutError("RPC call timed out")
        except TimeoutError as error:
            raise RuntimeError("CUDA error: unknown error") from error
    assert classify_crash(caught.value) == "timeout"
    assert classify_crash("".join(traceback.format_exception(caught.value))) == "timeout"


def test_a_suppressed_context_and_a_cycle():
    outer, inner = RuntimeError("NCCL error"), MemoryError()
    outer.__context__, inner.__context__ = inner, outer
    assert classify_crash(outer) == "oom"
    outer.__suppress_context__ = True
    assert classify_crash(outer) == "nccl"


@pytest.mark.parametrize("before", [0, 500_000, 1_000_000])
def test_anywhere_in_a_long_message(before):
    text = "x" * before + " CUDA out of memory. " + "y" * (1_000_000 - before)
    assert classify_crash(text) == "oom"
