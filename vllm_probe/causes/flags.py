"""The settings of a server that advice depends on."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import msgspec

from vllm_probe.causes.finding import Change, Setting
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.releases import release_has
from vllm_probe.formats.scheduler import Engine
from vllm_probe.formats.slo import Slo, parse_slo

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
_OWN = ("slo", "group_header")
_OPTIONS = {"cache_dtype": "--kv-cache-dtype", "policy": "--scheduling-policy"}


class Flags(msgspec.Struct, omit_defaults=True):
    """The names are those of launch.json, with `_` for a dot. None is what is not known or set."""

    vllm_version: str | None = None
    gpu_name: str | None = None
    worker_cls: str | None = None
    max_num_seqs: _Size | None = None
    max_model_len: _Size | None = None
    max_num_active_seqs: _Size | None = None
    max_num_batched_tokens: _Size | None = None
    max_num_scheduled_tokens: _Size | None = None
    long_prefill_token_threshold: _Size | None = None
    enable_chunked_prefill: bool | None = None
    is_multimodal_model: bool | None = None
    speculative_method: str | None = None
    enforce_eager: bool | None = None
    num_gpu_blocks_override: _Size | None = None
    kv_cache_memory_bytes: _Size | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    cache_dtype: str | None = None
    mamba_cache_mode: str | None = None
    # The scheduler's, since a worker may enlarge the block that the command line asked for.
    kv_block_tokens: _Size | None = None
    tensor_parallel_size: _Size | None = None
    pipeline_parallel_size: _Size | None = None
    decode_context_parallel_size: _Size | None = None
    # 1 for a model with latent attention (MLA).
    model_kv_heads: _Size | None = None
    lora_max_loras: _Size | None = None
    lora_max_cpu_loras: _Size | None = None
    enable_prefix_caching: bool | None = None
    kv_offloading_size: float | None = None
    kv_transfer_kv_connector: str | None = None
    speculative_num_speculative_tokens: _Size | None = None
    policy: str | None = None
    runner_type: str | None = None
    # The options that the model's generation config turns on.
    sampling_defaults: tuple[str, ...] = ()
    # The CPUs that the worker's cgroup may use, and the threads in its torch's pool.
    cpu_limit: Annotated[float, msgspec.Meta(gt=0, lt=1e6)] | None = None
    torch_threads: _Size | None = None
    sees: tuple[str, ...] = ()
    renderer_num_workers: _Size | None = None
    api_server_count: _Size | None = None
    # BI100_PROFILE_SLO and BI100_PROFILE_GROUP_HEADER.
    slo: str | None = None
    group_header: str | None = None

    @classmethod
    def of(cls, *tables: Mapping[str, object]) -> "Flags":
        """Later tables win. A value may be text, as in a metric's label; a bad one is left out."""
        flags = cls()
        given = {
            k.replace(".", "_"): v for t in tables for k, v in t.items() if v not in (None, "None")
        }
        for field in msgspec.structs.fields(cls):
            with suppress(KeyError, msgspec.ValidationError):
                value = msgspec.convert(given[field.name], field.type, strict=False)
                setattr(flags, field.name, value)
        return flags

    @classmethod
    def of_launch(cls, launch: Launch | None, engine: Engine | None = None) -> "Flags":
        tables: list[Mapping[str, object]] = []
        if launch:
            facts = {"vllm_version": launch.versions.get("vllm", ""), "gpu_name": launch.gpu_name}
            own = {name: launch.settings.get(f"BI100_PROFILE_{name.upper()}") for name in _OWN}
            tables += [launch.flags, launch.observed, facts, own]
        return cls.of(*tables, engine.model_dump() if engine else {})

    @property
    def on_gpu(self) -> bool:
        return "cpu" not in (self.worker_cls or "").lower()

    @property
    def is_pooling(self) -> bool:
        return self.runner_type == "pooling"

    @property
    def targets(self) -> Slo | None:
        with suppress(ValueError):
            return parse_slo(self.slo or "")
        return None

    def has(self, name: str) -> bool:
        """Whether this server's release has the flag."""
        return release_has(self.vllm_version, option(name))

    def change(self, name: str, value: Setting | None, price: str) -> Change:
        return Change(option(name), getattr(self, name), value, price)


def option(name: str) -> str:
    return _OPTIONS.get(name) or "--" + name.replace("_", "-")


# Each field's name, by its flag.
NAMES = {option(name): name for name in Flags.__struct_fields__}
