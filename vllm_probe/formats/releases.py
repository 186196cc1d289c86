"""vLLM's release numbers, and which releases have which flag."""

import re
from dataclasses import dataclass

Release = tuple[int, ...]
_UNRELEASED: Release = (10**6,)
# Another program's flags are written in backticks.
_NAME = re.compile(r"`[^`]*`|(--[a-z][a-z-]+|VLLM_[A-Z0-9_]+)")


def release_of(version: str | None) -> Release:
    """A version that says nothing, as a build from source may have, is taken for the newest."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", version or "")
    release = tuple(int(part or 0) for part in match.groups()) if match else (0,)
    return release if release >= (0, 2) else _UNRELEASED


@dataclass(frozen=True)
class Releases:
    """From the first release that has something, up to the first that no longer does."""

    since: str | None = None
    gone_in: str | None = None

    def __contains__(self, release: Release) -> bool:
        begun = self.since is None or release >= release_of(self.since)
        return begun and (self.gone_in is None or release < release_of(self.gone_in))


# Every flag and variable of vLLM's that advice names. The first group is there from 0.4 on.
FLAGS: dict[str, Releases] = {
    **dict.fromkeys(
        """--api-key --chat-template --disable-custom-all-reduce --dtype --enable-chunked-prefill
        --enable-prefix-caching --max-cpu-loras --enable-lora --tokenizer-mode
        --enforce-eager --gpu-memory-utilization --host --kv-cache-dtype --lora-modules
        --max-lora-rank --max-loras --max-model-len --max-num-batched-tokens --max-num-seqs
        --num-gpu-blocks-override --pipeline-parallel-size --port --quantization --revision
        --served-model-name --tensor-parallel-size --tokenizer --trust-remote-code VLLM_API_KEY
        VLLM_CACHE_ROOT VLLM_CPU_KVCACHE_SPACE VLLM_HOST_IP VLLM_PORT""".split(),  # noqa: SIM905
        Releases(),
    ),
    "-cc.max_decode_cudagraph_capture_requests": Releases("0.34"),
    "-cc.max_prefill_cudagraph_capture_tokens": Releases("0.34"),
    "-cc.mode": Releases("0.12"),
    "--api-server-count": Releases("0.9.1"),
    "--async-scheduling": Releases("0.10"),
    "--attention-backend": Releases("0.13"),
    "--cpu-offload-gb": Releases("0.5.3"),
    "--cuda-graph-sizes": Releases("0.9", "0.11.1"),
    "--data-parallel-address": Releases("0.10.2"),
    "--decode-context-parallel-size": Releases("0.10.2"),
    "--disable-hybrid-kv-cache-manager": Releases("0.10.2"),
    "--distributed-executor-backend": Releases("0.6.3"),
    "--enable-auto-tool-choice": Releases("0.6"),
    "--enable-expert-parallel": Releases("0.8"),
    "--enable-flashinfer-autotune": Releases("0.16"),
    "--enable-sleep-mode": Releases("0.8.5"),
    "--generation-config": Releases("0.8"),
    "--guided-decoding-backend": Releases("0.6.3", "0.11"),
    "--headless": Releases("0.9"),
    "--kv-cache-memory-bytes": Releases("0.10.2"),
    "--kv-offloading-size": Releases("0.11.1"),
    "--kv-transfer-config": Releases("0.8.5"),
    "--language-model-only": Releases("0.17"),
    "--limit-mm-per-prompt": Releases("0.5.5"),
    "--linear-backend": Releases("0.22"),
    "--long-prefill-token-threshold": Releases("0.8"),
    "--max-cudagraph-capture-size": Releases("0.11.1"),
    "--max-num-active-seqs": Releases("0.32"),
    "--max-num-scheduled-tokens": Releases("0.32"),
    "--mm-processor-cache-gb": Releases("0.10.1"),
    "--model-impl": Releases("0.7.2"),
    "--moe-backend": Releases("0.17"),
    "--reasoning-parser": Releases("0.8.5"),
    "--renderer-num-workers": Releases("0.19.1"),
    "--scheduling-policy": Releases("0.9.2"),
    "--speculative-config": Releases("0.8.2"),
    "--speculative-model": Releases("0.6.3", "0.8.2"),
    "--structured-outputs-config": Releases("0.11"),
    "--swap-space": Releases(gone_in="0.18"),
    "--tool-call-parser": Releases("0.6"),
    "VLLM_ALLREDUCE_USE_SYMM_MEM": Releases("0.10.2"),
    "VLLM_ATTENTION_BACKEND": Releases(gone_in="0.13"),
    "VLLM_ENGINE_ITERATION_TIMEOUT_S": Releases(gone_in="0.10"),
    "VLLM_ENGINE_READY_TIMEOUT_S": Releases("0.14"),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": Releases("0.10"),
    "VLLM_NVFP4_GEMM_BACKEND": Releases("0.15.1", "0.22"),
    "VLLM_ROCM_USE_AITER": Releases("0.8.5"),
    "VLLM_USE_DEEP_GEMM": Releases("0.8.5"),
    "VLLM_USE_FLASHINFER_MOE_FP4": Releases("0.10.2", "0.20"),
    "VLLM_USE_FLASHINFER_MOE_FP8": Releases("0.10.2", "0.20"),
    "VLLM_USE_FLASHINFER_SAMPLER": Releases("0.6"),
    "VLLM_USE_V1": Releases("0.6.4", "0.11.1"),
    "VLLM_USE_V2_MODEL_RUNNER": Releases("0.12", "0.33"),
    "VLLM_WORKER_MULTIPROC_METHOD": Releases("0.4.3"),
    "VLLM_WSL2_ENABLE_PIN_MEMORY": Releases("0.26"),
}


def names_in(sentence: str) -> list[str]:
    """The flags and variables of vLLM's that a sentence of advice names."""
    return [name for name in _NAME.findall(sentence) if name]


def release_has(version: str | None, name: str) -> bool:
    return name not in FLAGS or release_of(version) in FLAGS[name]
