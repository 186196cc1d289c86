"""The recorded server's settings, and what a change of its flags does to its scheduler's limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from vllm_probe.analysis.simulate.scheduler import Limits
from vllm_probe.causes.finding import Setting
from vllm_probe.causes.flags import Flags, option
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.releases import release_of
from vllm_probe.formats.scheduler import Engine

# New values, by the flags' names in `Flags`.
Changes = Mapping[str, Setting]

CACHE_FLAGS = (
    "num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization", "cache_dtype",
)  # fmt: skip
MODELLED_FLAGS = (
    "max_num_batched_tokens", "max_num_scheduled_tokens", "max_num_seqs", "max_num_active_seqs",
    "long_prefill_token_threshold", "enable_chunked_prefill", *CACHE_FLAGS,
)  # fmt: skip
# What the model lacks: a flag of launch.json, its values that are fine, and its name for people.
_UNMODELLED = (
    ("speculative.method", (), "speculative decoding"),
    ("pipeline_parallel_size", (1,), "pipeline parallelism"),
    ("data_parallel_size", (1,), "data parallelism"),
    ("lora.max_loras", (), "LoRA adapters"),
    ("kv_transfer.kv_connector", (), "a KV connector"),
    ("runner_type", ("generate",), "a model that generates no tokens"),
    ("is_encoder_decoder", (False,), "an encoder-decoder model"),
    ("is_attention_free", (False,), "a model without attention"),
    ("policy", ("fcfs",), "priority scheduling"),
    ("watermark", (0,), "a watermark of free KV blocks"),
    ("cache_aware_admission_window", (0,), "cache-aware admission"),
    ("long_prefill_token_threshold_adaptive", (False,), "an adaptive prefill threshold"),
)
# Only damaged input has more.
_MAX_BLOCK_TOKENS, _MAX_STEPS_AT_ONCE = 65_536, 16
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}


class CannotReplayError(Exception):
    """The message says why, as a clause that can follow "because"."""


@dataclass(frozen=True)
class Server:
    launch: Launch
    engine: Engine

    @cached_property
    def flags(self) -> Flags:
        return Flags.of_launch(self.launch, self.engine)

    @property
    def caches_prefixes(self) -> bool:
        return self.launch.flags.get("enable_prefix_caching") is not False

    def check(self) -> None:
        """Raise CannotReplayError if its scheduler does something that the model does not."""
        flags, engine = self.launch.flags, self.engine
        used = [name for flag, fine, name in _UNMODELLED if flags.get(flag) not in (None, *fine)]
        used += ["a model whose layers keep different amounts of context"] * (
            (engine.kv_groups or 1) > 1
        )
        if used:
            raise CannotReplayError(f"the replay does not model {' or '.join(used)}")
        sizes = engine.max_num_seqs, engine.max_num_batched_tokens, engine.kv_blocks - 1
        if min(sizes) < 1 or not 0 < engine.kv_block_tokens <= _MAX_BLOCK_TOKENS:
            raise CannotReplayError("the engine's saved limits are not valid")

    def limits(self, changes: Changes) -> Limits:
        """Raises CannotReplayError for flags that vLLM would refuse, or whose effect is unknown."""
        if lacking := [option(name) for name in changes if not self.flags.has(name)]:
            raise CannotReplayError(f"vLLM {self.flags.vllm_version} has no {lacking[0]}")
        now, saved = self.flags, self.launch.flags
        new = Flags.of({name: getattr(now, name) for name in MODELLED_FLAGS}, changes)
        budget = new.max_num_batched_tokens or self.engine.max_num_batched_tokens
        seqs = new.max_num_seqs or self.engine.max_num_seqs
        blocks, longest = self._blocks(changes), _count(saved, "max_model_len", 0)
        chunked, at_once = new.enable_chunked_prefill is not False, 1
        if saved.get("async_scheduling"):
            at_once = min(_count(saved, "async_scheduling_depth", 2), _MAX_STEPS_AT_ONCE)
        for is_refused, what in (
            (budget < seqs, f"a --max-num-batched-tokens below its --max-num-seqs of {seqs}"),
            (budget < longest and not chunked, "so small a budget without chunked prefill"),
            (
                blocks < 2 or blocks * self.engine.kv_block_tokens < longest,
                f"a KV cache that cannot hold its --max-model-len of {longest:,} tokens",
            ),
        ):
            if changes and is_refused:
                raise CannotReplayError(f"vLLM would not start with {what}")
        return Limits(
            min(budget, new.max_num_scheduled_tokens or budget),
            min(seqs, new.max_num_active_seqs or seqs),
            blocks,
            self.engine.kv_block_tokens,
            (new.long_prefill_token_threshold or 0) * chunked,
            chunked,
            steps_at_once=at_once,
            whole_prompt_must_fit=bool(saved.get("scheduler_reserve_full_isl")),
            threshold_spares_lone_prompt=release_of(now.vllm_version) >= (0, 32),
        )

    def _blocks(self, changes: Changes) -> int:
        """The first of CACHE_FLAGS that is given decides, and the dtype scales all but that one."""
        now, engine = self.flags, self.engine
        given = {name: changes[name] for name in CACHE_FLAGS if name in changes}
        if any(value is False for value in given.values()):
            raise CannotReplayError("the KV cache's size without that flag is not known")
        if blocks := given.get("num_gpu_blocks_override"):
            return int(blocks)
        if given and now.num_gpu_blocks_override:
            raise CannotReplayError("--num-gpu-blocks-override sets this KV cache's size")
        times, size = 1.0, engine.kv_bytes or now.kv_cache_memory_bytes
        if dtype := given.get("cache_dtype"):
            times = self._dtype_bytes(now.cache_dtype) / self._dtype_bytes(dtype)
        if wanted := given.get("kv_cache_memory_bytes"):
            if not size:
                raise CannotReplayError("this launch did not save its KV cache's size in bytes")
            times *= float(wanted) / size
        elif share := given.get("gpu_memory_utilization"):
            if now.kv_cache_memory_bytes or not now.on_gpu:
                raise CannotReplayError("--gpu-memory-utilization does not size this KV cache")
            if not (size and self.launch.gpu_bytes):
                raise CannotReplayError("this launch did not save the size of its GPU's memory")
            added = float(share) - (now.gpu_memory_utilization or 1)
            times *= 1 + added * self.launch.gpu_bytes / size
        return int(times * engine.kv_blocks)

    def _dtype_bytes(self, dtype: object) -> int:
        name = self.launch.flags.get("dtype") if dtype in (None, "auto") else dtype
        if str(name) not in _BYTES:
            raise CannotReplayError(f"the size of a KV cache in {name} is not known")
        return _BYTES[str(name)]


def _count(flags: Mapping[str, object], name: str, default: int) -> int:
    value = flags.get(name)
    return value if isinstance(value, int) and value > 0 else default
