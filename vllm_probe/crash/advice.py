"""What to try after each kind of failure."""

import re
import signal

_BY_KIND = {
    "oom": [
        "Leave more device memory free: lower --gpu-memory-utilization, --max-num-seqs or "
        "--max-num-batched-tokens, and check that no other process uses the GPU.",
        "BI100_PROFILE_MEMORY_SNAPSHOT=1 saves what held the memory next time.",
    ],
    "kv_cache": [
        "Lower --max-model-len, or give the cache more room: raise --gpu-memory-utilization "
        "(VLLM_CPU_KVCACHE_SPACE on CPU), use --kv-cache-dtype fp8, or use more GPUs.",
    ],
    "nan": [
        "With float16 try --dtype bfloat16; otherwise suspect the quantization, the KV cache's "
        "dtype or the attention backend.",
        "BI100_PROFILE_NAN_CHECK=1 with --enforce-eager names the first module that goes wrong.",
    ],
    "cuda": [
        "The error may come from an earlier kernel than the one that reported it: run again with "
        "CUDA_LAUNCH_BLOCKING=1 and --enforce-eager to find which.",
        "If it always hits the same GPU, look for Xid lines in that node's dmesg.",
    ],
    "hardware": [
        "Take the node out of service, and check dmesg for Xid lines, `nvidia-smi -q -d ECC` and "
        "`dcgmi diag -r 2`.",
    ],
    "nccl": [
        "Look at the other ranks and nodes first: a collective fails when a peer dies or is late.",
        "Test the links with `vllm-probe nccl-check`, and run again with NCCL_DEBUG=INFO.",
    ],
    "timeout": [
        "Something else was stuck or slow. With BI100_PROFILE=1, a stuck forward leaves every "
        "rank's stack after BI100_PROFILE_HANG_SECONDS.",
        "If it was only a long compile or download, raise the time limit that ran out.",
    ],
    "hang": [
        "Read the stuck rank's stack in the bundle. If every rank waits, test the links with "
        "`vllm-probe nccl-check`, and try --disable-custom-all-reduce or NCCL_P2P_DISABLE=1.",
    ],
    "worker_died": [
        "Look for what ended the process: dmesg on the node, `kubectl describe pod`, and the "
        "last lines of its own log.",
    ],
    "shm": [
        "Give /dev/shm more room: --shm-size or --ipc=host with Docker, an emptyDir with "
        "`medium: Memory` on Kubernetes. A bus error can also be a mapped file that shrank.",
    ],
    "compile": [
        "Delete vLLM's compile cache (~/.cache/vllm) and Triton's (~/.triton), and check that a C "
        "compiler and Python's headers are installed. --enforce-eager skips torch.compile.",
    ],
    "dataloader": [
        "Set num_workers=0 to see the loader's own error, and check the host's memory.",
    ],
    "other": ["Read the traceback from its innermost frame, and include it in a bug report."],
}
_HOST_MEMORY = re.compile(
    r"cpuallocator|oom.?kill|low on memory|bad_alloc|cannot allocate memory|\bMemoryError"
    r"|killed process|memory on node",
    re.IGNORECASE,
)
_BY_SIGNAL: dict[int | None, str] = {
    signal.SIGKILL: "SIGKILL comes from outside, most often from the OOM killer: check dmesg, or "
    "`kubectl describe pod` for OOMKilled, an eviction or a failed liveness probe.",
    signal.SIGSEGV: "Native code crashed. Check that vLLM, torch and the kernel libraries were "
    "built for each other, and report the stack.",
    signal.SIGABRT: "Native code gave up, and usually said why: read the server log just before.",
    signal.SIGILL: "A library was built for instructions that this CPU lacks; install a build "
    "that fits it.",
}


def advice_for(kind: str, evidence: str, exit_signal: int | None = None) -> list[str]:
    if kind == "oom" and _HOST_MEMORY.search(evidence):
        return [
            "It is the host's memory that ran out: raise the container's limit, or lower "
            "--mm-processor-cache-gb and any CPU offloading (VLLM_CPU_KVCACHE_SPACE on CPU)."
        ]
    if kind == "worker_died" and exit_signal in _BY_SIGNAL:
        return [_BY_SIGNAL[exit_signal]]
    return list(_BY_KIND.get(kind, _BY_KIND["other"]))
