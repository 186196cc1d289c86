"""Memory that ran out, on the GPU or on the host."""

from vllm_probe.crash.causes.advice import EAGER, MORE_HOST_MEMORY
from vllm_probe.crash.causes.cause import Causes
from vllm_probe.crash.stages import BEFORE_SERVING

_SMALLER_WEIGHTS = (
    "Use a quantized (FP8, AWQ, GPTQ) or smaller model, or spread it over more GPUs with "
    "--tensor-parallel-size{tensor_parallel_size:now}."
)
_SMALLER_STEPS = (
    "Lower --max-num-batched-tokens{max_num_batched_tokens:now} and "
    "--max-num-seqs{max_num_seqs:now}, so that a step needs less working memory."
)
_LESS_CACHE = (
    "Use --gpu-memory-utilization {lower_utilization}{gpu_memory_utilization:now}, which leaves "
    "more memory outside the KV cache.",
    "If --gpu-memory-utilization is set, lower it by 0.05, and otherwise set it to "
    "{below_default}. That leaves more memory outside the KV cache.",
    "Lower {cache_size_flag}, which sets the KV cache's size.",
)
_MORE_CACHE = (
    "{can_leave_out}Leave out --gpu-memory-utilization{gpu_memory_utilization:now} if nothing else "
    "uses the GPU: vLLM then gives the cache all the memory that is free.",
    "{can_raise}Raise --gpu-memory-utilization{gpu_memory_utilization:now}, to at most 0.95, if "
    "nothing else uses the GPU.",
    "{may_be_set}If --gpu-memory-utilization is set and nothing else uses the GPU, raise it.",
    "Raise {cache_size_flag}, which sets the KV cache's size.",
    "{cpu}Raise VLLM_CPU_KVCACHE_SPACE, which is the cache's size in GiB.",
)
_GPU_NOT_SHARED = "Check in `{monitor}` that no other process uses the GPU."
_OFFLOAD = "Or keep some of the weights on the host with --cpu-offload-gb, which is much slower."

CAUSES = Causes()
CAUSES.add(
    "mamba_blocks",
    "The cache has fewer state blocks than there may be requests.",
    r"""exceeds available mamba cache blocks \((?P<blocks>\d+)""",
    "Use --max-num-seqs {blocks}, or less.",
    *_MORE_CACHE,
)
CAUSES.add(
    "kv_cache_too_small",
    "The KV cache cannot hold one request of the full context length.",
    r"""estimated maximum model length is (?P<cache_tokens>\d+)
    stored in kv cache \((?P<cache_tokens>\d+)|kv.?cache is needed|stored in (the )?kv.?cache""",
    "Use --max-model-len {cache_tokens}, or less.",
    "{no_cache_tokens}Lower --max-model-len{max_model_len:now}.",
    *_MORE_CACHE,
    "{gpu}For the full length, try --kv-cache-dtype fp8, or more GPUs.",
)
CAUSES.add_kind(
    "kv_cache_exhausted",
    "The KV cache ran out of blocks while serving.",
    "Lower --max-num-seqs{max_num_seqs:now} or --max-model-len{max_model_len:now}.",
    *_MORE_CACHE,
    kind="kv_cache",
    stages=("serving",),
)
CAUSES.add_kind(
    "no_room_for_kv_cache",
    "The weights and a step's working memory leave no room for the KV cache.",
    *_MORE_CACHE,
    "Lower --max-model-len{max_model_len:now}, --max-num-batched-tokens"
    "{max_num_batched_tokens:now} and --max-num-seqs{max_num_seqs:now}.",
    "{gpu}" + _SMALLER_WEIGHTS,
    kind="kv_cache",
)
CAUSES.add(
    "gpu_in_use",
    "Less of the GPU's memory is free than vLLM was told to take.",
    r"""free memory on device \S{0,12} ?\((?P<free_gib>[\d.]+)/(?P<total_gib>[\d.]+)""",
    "Stop the other processes that `{monitor}` shows, which are often an earlier vLLM's.",
    "To share the GPU, use --gpu-memory-utilization {fitting_utilization}.",
)
CAUSES.add(
    "host_memory_in_use",
    "Less of the host's memory is free than vLLM was told to take.",
    r"""memory on node \d+ \((?P<free_gib>[\d.]+)/(?P<total_gib>[\d.]+) gib\) on startup""",
    "Use --gpu-memory-utilization {fitting_utilization}, which on a CPU is a share of the host's "
    "memory, or stop other processes.",
)
CAUSES.add(
    "host_memory_in_use",
    "Less of the host's memory is free than the KV cache was told to take.",
    r"""available memory on node .{0,120}(kv|less than requested)""",
    "Lower VLLM_CPU_KVCACHE_SPACE, which is the cache's size in GiB, to less than what is free.",
)
CAUSES.add(
    "gpu_shared_at_startup",
    "Another process changed its use of the GPU while vLLM measured its own.",
    r"""error in memory profiling""",
    "Start servers that share a GPU one after the other, or give each its own GPU.",
)
CAUSES.add(
    "out_of_memory_on_mig",
    "torch failed as it asked NVML about memory. On a MIG slice, that is how it runs out of it.",
    r"""NVML_SUCCESS == r INTERNAL ASSERT FAILED""",
    *_LESS_CACHE,
    _SMALLER_WEIGHTS,
    stages=("compile", "kv_cache", "graphs", "http", "serving"),
)
# Before those stages, the size of the cache does not matter yet.
CAUSES.also(CAUSES[-1].patterns, advice=(_SMALLER_WEIGHTS,), stages=())
CAUSES.add(
    "swap_space",
    "The swap space is more than the host's memory.",
    r"""too large swap space""",
    "Lower the swap space, which is in GiB for each GPU.",
    "Its flag is --swap-space, and it is 4 by default.",
)
CAUSES.add(
    "host_out_of_memory",
    "The host's memory ran out, and not the GPU's.",
    r"""cpuallocator|oom.?kill|out of memory: killed process|low on memory|bad_alloc|TERM_MEMLIMIT
    cannot allocate memory|\bMemoryError|memory cgroup|exceeded .{0,20}memory limit|unable to mmap
    out.of.memory handler""",
    MORE_HOST_MEMORY,
    "{cpu}Lower VLLM_CPU_KVCACHE_SPACE or --max-num-batched-tokens{max_num_batched_tokens:now}.",
    "{gpu}Lower --cpu-offload-gb if it is set. If it was compiling kernels, set MAX_JOBS=4.",
    "With images or video, lower --mm-processor-cache-gb.",
)
CAUSES.also("", kind="oom", signals=(9,))
CAUSES.add_kind(
    "wake_up_failed",
    "The model could not be woken: the GPU's memory that it gave up in its sleep is not free.",
    "Stop the other process that took it, which `{monitor}` shows, or put that one to sleep before "
    "this one wakes. Then restart this server.",
    "If both must be awake at once, lower --gpu-memory-utilization{gpu_memory_utilization:now}.",
    kind="oom",
    frame=r" in wake_up$",
)
CAUSES.add_kind(
    "weights_fill_the_gpu",
    "The weights take {filling_weights_gib} GiB of the GPU's {card_gib}, which leaves too little "
    "to run them.",
    _SMALLER_WEIGHTS,
    _OFFLOAD,
    kind="oom",
    fact="filling_weights_gib",
    stages=BEFORE_SERVING,
)
CAUSES.add_kind(
    "gpu_in_use",
    "The GPU's memory ran out, and {foreign_gib} GiB of its {card_gib} are not this process's "
    "tensors.",
    "Stop the other processes that `{monitor}` shows, or choose free GPUs with "
    "CUDA_VISIBLE_DEVICES.",
    *_LESS_CACHE,
    _SMALLER_WEIGHTS,
    kind="oom",
    fact="foreign_gib",
)
CAUSES.add_kind(
    "weights_do_not_fit",
    "The model's weights do not fit in the GPU's free memory.",
    _SMALLER_WEIGHTS,
    _GPU_NOT_SHARED,
    _OFFLOAD,
    kind="oom",
    stages=("weights",),
)
CAUSES.add_kind(
    "gpu_in_use",
    "The GPU's memory was full before the weights were loaded.",
    "Stop the other processes that `{monitor}` shows, or choose free GPUs with "
    "CUDA_VISIBLE_DEVICES.",
    kind="oom",
    stages=("workers",),
)
CAUSES.add(
    "out_of_memory_in_sampler",
    "The GPU's memory ran out in a trial of sampling for the largest batch.",
    r"""when warming up (sampler|pooler)""",
    "Lower --max-num-seqs{max_num_seqs:now}.",
    *_LESS_CACHE,
)
CAUSES.add(
    "out_of_memory_in_compile",
    "The GPU's memory ran out while torch.compile tried out its kernels.",
    r"""InductorError|autotuning code block""",
    EAGER,
    _SMALLER_WEIGHTS,
    _SMALLER_STEPS,
    kind="oom",
)
CAUSES.add_kind(
    "out_of_memory_in_graphs",
    "The GPU's memory ran out while CUDA graphs were captured.",
    *_LESS_CACHE,
    "Lower --max-num-seqs{max_num_seqs:now}, so that fewer graphs are captured. --enforce-eager "
    "captures none, and decodes more slowly.",
    kind="oom",
    stages=("graphs",),
)
CAUSES.add_kind(
    "out_of_memory_for_kv_cache",
    "The GPU's memory ran out while the KV cache was allocated.",
    *_LESS_CACHE,
    _GPU_NOT_SHARED,
    kind="oom",
    stages=("kv_cache",),
)
CAUSES.add_kind(
    "out_of_memory_in_warm_up",
    "The weights loaded, but the GPU's memory ran out in a trial of the largest batch.",
    _SMALLER_STEPS,
    "Lower --max-model-len{max_model_len:now}. With images or video, lower --limit-mm-per-prompt.",
    _SMALLER_WEIGHTS,
    kind="oom",
    stages=("compile",),
)
CAUSES.add_kind(
    "out_of_memory",
    "The GPU's memory ran out.",
    *_LESS_CACHE,
    _SMALLER_STEPS,
    _GPU_NOT_SHARED,
    kind="oom",
)
