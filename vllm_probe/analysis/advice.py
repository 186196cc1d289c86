"""When each cause of slow tokens is worth a finding, and what to try against it.

Every report takes its advice from here. `flags` are vLLM's settings under launch.json's names; a
setting that is not among them is named without its present value.
"""

import math
from collections.abc import Mapping
from typing import Any

Flags = Mapping[str, Any]

# A cause is a finding from this share of the time that requests spent in the engine, if that is
# also MIN_COST_S in all. The keys are the findings' kinds.
DELAY_SHARES = {
    "prefill_interference": 0.05,
    "preemption": 0.05,
    "queueing": 0.1,
    "host_contention": 0.15,
    "gap": 0.05,
    "slow_forward": 0.05,
    "stalls": 0.05,
}
MIN_COST_S = 0.5
# It is also one, whatever its share, if it once kept a stream from its next token for this long.
FREEZE_S = 1.0

# The verdict, by the first finding's kind.
HEADLINES = {
    "stuck": "The server is stuck: it gives no tokens.",
    "crash": "The server failed or hung.",
    "restarted": "The server failed, and was started again.",
    "not_recording": "The probe is not recording some workers, so these figures leave them out.",
    "unlike_runs": "This input mixes runs that are not alike, so its figures describe none.",
    "prefill_interference": "New prompts hold up other requests' tokens.",
    "preemption": "The KV cache is too small for this load, so requests wait or freeze.",
    "queueing": "Requests wait in the queue before they start.",
    "host_contention": "Tokens are slow because the server waits for a CPU.",
    "gap": "The engine paused while requests were running.",
    "slow_forward": "Some forwards take far longer than others of their size.",
    "stalls": "The API server is held up, and with it every stream.",
    "all_reduce": "The links between the GPUs failed their check.",
    "late_rank": "One rank is slower than its peers.",
    "gpu": "A GPU is throttled, slow or faulty.",
    "trend": "The same work has become slower than it was.",
    "bound": "The GPU waits for the host, which limits the speed of decoding.",
}

_MIN_CHUNK_TOKENS = 64
_MAX_MEMORY_UTILIZATION = 0.95
# With more of the KV cache in use, further requests would only be preempted.
_ROOMY_KV_USAGE = 0.9


def is_finding(kind: str, cost_s: float, request_s: float, longest_s: float = 0) -> bool:
    """Whether a cause that cost `cost_s` of the requests' `request_s` is worth a finding."""
    return cost_s >= max(MIN_COST_S, DELAY_SHARES[kind] * request_s) or longest_s >= FREEZE_S


def prefill_interference(flags: Flags, prefill_tokens: float | None = None) -> str:
    """`prefill_tokens` is the size of the prefill that held other requests up."""
    budget, seqs = _number(flags, "max_num_batched_tokens"), _number(flags, "max_num_seqs")
    tokens = prefill_tokens or budget
    price = "The price: a long prompt's first token comes later, and more steps carry a prefill."
    if not tokens:
        return f"Lower --max-num-batched-tokens, to cut long prompts into shorter steps. {price}"
    in_force = min(budget or math.inf, _number(flags, "long_prefill_token_threshold") or math.inf)
    if min(in_force, tokens) <= _MIN_CHUNK_TOKENS:
        return (
            f"The prefills are already short, so a lower {_flag(flags, 'max_num_batched_tokens')} "
            "would gain little. Add a replica, so that each computes fewer prompts. The price: "
            "more hardware."
        )
    chunk = max(_MIN_CHUNK_TOKENS, 2 ** int(math.log2(max(tokens / 4, 1))))
    if flags.get("mamba_cache_mode") == "align":
        chunk = max(chunk, int(_number(flags, "block_size") or 0))
    # vLLM refuses a budget below --max-num-seqs. Drafts and images need room in it too.
    fits = seqs is not None and chunk >= seqs and (budget is None or chunk < budget)
    shared = flags.get("is_multimodal_model") or "speculative.method" in flags
    name = "max_num_batched_tokens" if fits and not shared else "long_prefill_token_threshold"
    # A launch's flags have all of its release's settings, and vLLM 0.6.3 has no such threshold.
    if "model" in flags and name not in flags:
        name, chunk = "max_num_batched_tokens", max(chunk, int(seqs or 0))
    change = _try(flags, name, chunk)
    if flags.get("enable_chunked_prefill") is False:
        change += " with --enable-chunked-prefill (now off)"
    return (
        f"{change}, which cuts long prompts into shorter steps and so shortens the longest wait "
        f"between tokens. {price}"
    )


def preemption(flags: Flags, running: float | None = None, demand: float | None = None) -> str:
    """`running` is how many requests the full cache held, and `demand` how many wanted to run."""
    text = _more_kv_cache(flags, demand / running if running and demand else 2)
    seqs = _number(flags, "max_num_seqs")
    if running and (seqs is None or running < seqs):
        fewer = _try(flags, "max_num_seqs", max(1, int(running)))
        text += (
            f" Or {fewer[0].lower()}{fewer[1:]}, so that requests wait before their first token "
            "and not in mid-answer."
        )
    return text


def queueing(
    flags: Flags,
    limit: str | None,
    demand: float | None = None,
    kv_usage: float | None = None,
    running: float | None = None,
) -> str:
    """`limit` is one of QUEUE_LIMITS. The rest is the state while requests waited for it.

    `demand` is the requests running and waiting together.
    """
    if limit == "max_num_seqs":
        return _more_seqs(flags, demand, kv_usage)
    if limit == "kv_cache":
        return _more_kv_cache(flags, demand / running if running and demand else 2)
    if limit == "token_budget":
        budget = _number(flags, "max_num_batched_tokens")
        return (
            f"{_try(flags, 'max_num_batched_tokens', budget and 2 * int(budget))}, so that short "
            "prompts need not wait behind long ones for their first token. The price: longer "
            "waits between tokens. If prompts arrive faster than they are computed, add a replica."
        )
    return (
        "Look at what else a request can wait for: a structured output's grammar, a LoRA slot "
        f"({_flag(flags, 'lora.max_loras')}), a remote KV cache or the encoder."
    )


def host_contention(throttled: bool = False) -> str:
    """`throttled` says that the cgroup's CPU limit, and not other work, took the CPU away."""
    if throttled:
        return (
            "Raise or remove the container's CPU limit (resources.limits.cpu, or docker's --cpus) "
            "to shorten the time between tokens. vLLM needs a core for each worker, one for the "
            "engine and one for the API server. The price: fewer cores for other containers."
        )
    return (
        "Move other work off this host, or give vLLM cores of its own (taskset, docker's "
        "--cpuset-cpus, or a higher resources.requests.cpu), to shorten the time between tokens. "
        "No vLLM flag helps. The price: fewer cores for that work."
    )


def gap(suspended: bool = False) -> str:
    """`suspended` says that a whole process was seen not to run."""
    if suspended:
        return (
            "Find what stopped the process: SIGSTOP, a debugger or profiler, `docker pause`, or a "
            "move of the virtual machine. No vLLM flag helps."
        )
    return (
        "Run `vllm-probe stalls` for garbage collections and stacks from that moment, and look "
        "for swapping or a blocked log pipe on the host. No vLLM flag helps."
    )


def api_server(suspended: bool = False) -> str:
    """`suspended` says that its process was seen not to run."""
    if suspended:
        return gap(suspended=True)
    return (
        "Run `vllm-probe stalls` for what held its event loop, and move that work to a thread. If "
        "that shows nothing, give the API server more CPU."
    )


def slow_forward(cause: str | None = None) -> str:
    """`cause` is that of the worst such forward, as in `summary --json`."""
    if cause == "compile":
        return (
            "Send requests of this size before the server takes traffic, and keep VLLM_CACHE_ROOT "
            "and TRITON_CACHE_DIR on a volume that outlives it. The price: a longer first start."
        )
    if cause == "gc":
        return (
            "Run `vllm-probe stalls` for the collections, and look for a plugin or logits "
            "processor that keeps many Python objects alive. No vLLM flag helps."
        )
    return "Run `vllm-probe stalls` for the stacks that were taken during these forwards."


def stuck(suspended_pid: int | None = None) -> str:
    if suspended_pid is not None:
        return (
            f"Resume it with `kill -CONT {suspended_pid}` on its host, or detach the debugger "
            "that holds it. A restart also ends this, at the price of the requests in flight."
        )
    return (
        "Run `vllm-probe explain` for the stacks, once the hang has been reported, and then "
        "restart the server. The price: the requests in flight."
    )


def _more_seqs(flags: Flags, demand: float | None, kv_usage: float | None) -> str:
    seqs = _number(flags, "max_num_seqs")
    wanted = seqs and 2 ** math.ceil(math.log2(max(demand or 0, 2 * seqs)))
    if seqs and wanted and kv_usage:
        room = int(seqs * _ROOMY_KV_USAGE / kv_usage)
        if room <= seqs:
            return (
                f"Raising {_flag(flags, 'max_num_seqs')} alone would cause preemption, as the KV "
                f"cache is {kv_usage:.0%} full. {_more_kv_cache(flags, 2)}"
            )
        wanted = min(wanted, room)
    change = _try(flags, "max_num_seqs", wanted)
    if wanted and wanted > (_number(flags, "max_num_batched_tokens") or wanted):
        change += f" with {_flag(flags, 'max_num_batched_tokens', wanted)}"
    return (
        f"{change}, to shorten the wait for the first token. The price: larger batches, so a "
        "little more time between tokens, and more of the KV cache in use."
    )


def _more_kv_cache(flags: Flags, times: float) -> str:
    """The first of these settings that is given decides the cache's size."""
    times = min(max(2, math.ceil(times)), 16)
    aim = "so that more requests fit in the KV cache and wait less for it"
    if blocks := _number(flags, "num_gpu_blocks_override"):
        change = _try(flags, "num_gpu_blocks_override", times * int(blocks))
        return f"{change}, or leave that flag out, {aim}. The price: more memory."
    if size := _number(flags, "kv_cache_memory_bytes"):
        change = _try(flags, "kv_cache_memory_bytes", times * int(size))
        if "cpu" in str(flags.get("worker_cls")).lower():
            change += ", with VLLM_CPU_KVCACHE_SPACE unset"
        return f"{change}, {aim}. The price: more memory."
    # vLLM 0.35 leaves this unset, and then takes all the memory that is free.
    share = _number(flags, "gpu_memory_utilization")
    low = share is not None and share < _MAX_MEMORY_UTILIZATION
    more = _try(flags, "gpu_memory_utilization", _MAX_MEMORY_UTILIZATION)
    # From the default of 0.9 or 0.92, that adds only a few percent.
    if share and share < 0.9:
        return f"{more}, {aim}. The price: less memory to spare on the GPU."
    if flags.get("cache_dtype", "auto") in ("auto", "float16", "bfloat16"):
        text = (
            f"{_try(flags, 'cache_dtype', 'fp8')}, which halves each token's room, {aim}. The "
            "price: a little accuracy."
        )
    else:
        ranks = _number(flags, "tensor_parallel_size")
        change = _try(flags, "tensor_parallel_size", ranks and 2 * int(ranks))
        text = f"{change}, or add a replica, {aim}. The price: more GPUs."
    if low:
        spare = _flag(flags, "gpu_memory_utilization", _MAX_MEMORY_UTILIZATION)
        text += f" {spare} adds a little more, and leaves less memory to spare."
    return text


def _number(flags: Flags, name: str) -> float | None:
    value = flags.get(name)
    return value if isinstance(value, int | float) and 0 < value < 2**63 else None


def _flag(flags: Flags, name: str, value: object = None) -> str:
    """Such as `--max-num-seqs 8 (now 2)`."""
    option = "kv_cache_dtype" if name == "cache_dtype" else name.rpartition(".")[2]
    text = "--" + option.replace("_", "-") + (f" {value}" if value else "")
    return f"{text} (now {flags[name] or 'off'})" if name in flags else text


def _try(flags: Flags, name: str, value: object) -> str:
    return f"Try {_flag(flags, name, value)}" if value else f"Raise {_flag(flags, name)}"
