"""Finds a model's regions from its shape: no list of models, and no import of vLLM.

A decoder layer is a member of a ModuleList that holds an attention or state-space kernel. Its
children are named by what they contain.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_probe.formats.names import (
    ATTENTION,
    ATTENTION_KERNEL,
    BLOCKS,
    EMBED,
    FINAL_NORM,
    LINEAR_ATTENTION,
    MLP,
    MOE,
)

# The newer attention classes hold their own projections, and run the kernel in one of these.
_KERNEL_METHODS = ("_attention", "_run_attention", "_sparse_indexer_and_attn", "_run_qsa")
# Attention layers that differ in one of these do different amounts of work.
_VARIANT_ATTRIBUTES = ("sliding_window", "window_size", "attention_chunk_size", "compress_ratio")


@dataclass(frozen=True)
class Target:
    """A method to time, whose calls are one region."""

    owner: Any
    method: str
    name: str
    layer: int | None = None
    # Inside a compiled module, where a wrapper would be traced or skipped.
    compiled: bool = False
    # What sets this layer's work apart from that of others with the same regions.
    variant: str = ""


def is_instance_of(module: Any, *class_names: str) -> bool:
    return any(cls.__name__ in class_names for cls in type(module).__mro__)


def _is_kernel_layer(module: Any) -> bool:
    return is_instance_of(module, "Attention", "MLAAttention") and hasattr(module, "impl")


def _is_attention(module: Any) -> bool:
    # Caches and state-space layers derive from AttentionLayerBase too.
    return _is_kernel_layer(module) or (
        is_instance_of(module, "AttentionLayerBase")
        and not _is_linear_attention(module)
        and any(cls.__name__.endswith("Attention") for cls in type(module).__mro__)
    )


def _is_linear_attention(module: Any) -> bool:
    return is_instance_of(module, "MambaBase") or "DeltaNet" in type(module).__name__


def is_experts(module: Any) -> bool:
    return is_instance_of(module, "FusedMoE", "MoERunner", "MoERunnerInterface")


def _is_norm(module: Any) -> bool:
    return any("Norm" in cls.__name__ for cls in type(module).__mro__)


def is_linear(module: Any) -> bool:
    return is_instance_of(module, "Linear", "LinearBase", "BaseLinearLayerWithLoRA")


def _is_embedding(module: Any) -> bool:
    embeds = is_instance_of(
        module, "Embedding", "VocabParallelEmbedding", "VocabParallelEmbeddingWithLoRA"
    )
    return embeds and not is_instance_of(module, "ParallelLMHead")


def _is_layer(module: Any) -> bool:
    return any(_is_attention(m) or _is_linear_attention(m) for m in module.modules())


def is_compiled(module: Any) -> bool:
    by_vllm = not getattr(module, "do_not_compile", True)
    by_torch = getattr(module, "_compiled_call_impl", None) is not None
    return by_vllm or by_torch or is_instance_of(module, "OptimizedModule")


def find_targets(module: Any, compiled: bool = False) -> Iterator[Target]:
    compiled = compiled or is_compiled(module)
    children = list(module.children())
    stacks = [c for c in children if is_instance_of(c, "ModuleList") and any(map(_is_layer, c))]
    if not stacks:
        for child in children:
            yield from find_targets(child, compiled)
        return
    for stack in stacks:
        for index, layer in enumerate(stack):
            yield from _layer_targets(layer, index, compiled or is_compiled(layer))
    for child in children:
        if _is_embedding(child):
            yield Target(child, "forward", EMBED, None, compiled)
    norms = [c for c in children[children.index(stacks[-1]) :] if _is_norm(c)]
    if norms:
        yield Target(norms[-1], "forward", FINAL_NORM, None, compiled)


def _layer_targets(layer: Any, index: int, compiled: bool) -> Iterator[Target]:
    norms = [(name, child) for name, child in layer.named_children() if _is_norm(child)]
    for position, (attribute, norm) in enumerate(norms):
        if name := _norm_name(attribute, position, len(norms)):
            yield Target(norm, "forward", name, index, compiled)
    for child in layer.children():
        if name := _block_name(child):
            yield Target(child, "forward", name, index, compiled, _variant(child))
    for module in layer.modules():
        if _is_kernel_layer(module):
            # Without use_direct_call the kernel is behind a custom op, which Dynamo leaves shut.
            traced = compiled and getattr(module, "use_direct_call", True)
            if hasattr(module, "forward_impl"):
                yield Target(module, "forward_impl", ATTENTION_KERNEL, index, traced)
            else:
                yield Target(module.impl, "forward", ATTENTION_KERNEL, index, traced)
        elif _is_attention(module):
            methods = [name for name in _KERNEL_METHODS if hasattr(module, name)]
            yield from (Target(module, m, ATTENTION_KERNEL, index, compiled) for m in methods[:1])


def _variant(block: Any) -> str:
    """Such as a sliding window's length, which makes gpt-oss's layers take turns at being quick."""
    return repr(
        [
            [type(module).__name__, *(getattr(module, name, None) for name in _VARIANT_ATTRIBUTES)]
            for module in filter(_is_attention, block.modules())
        ]
    )


def has_projections_outside_blocks(model: Any, targets: list[Target]) -> bool:
    """Whether a layer does more between its blocks than norms. LoRA adds to a block's last call."""
    blocks = {target.owner for target in targets if target.name in BLOCKS}
    inside = {module for block in blocks for module in block.modules()}
    layers = [module for module in model.modules() if blocks.intersection(module.children())]
    return any(
        is_linear(module) and (module not in inside or hasattr(module, "base_layer"))
        for layer in layers
        for module in layer.modules()
    )


def _norm_name(attribute: str, position: int, norms: int) -> str | None:
    if attribute.startswith(("input_", "pre_att")):
        return "layer.input_norm"
    if attribute.startswith("post_att"):
        return "layer.post_attn_norm"
    # With other names, only a plain pair can be told apart.
    if norms == 2 and not attribute.startswith("post_"):
        return ("layer.input_norm", "layer.post_attn_norm")[position]
    return None


def _block_name(block: Any) -> str | None:
    inside = list(block.modules())
    if any(map(_is_attention, inside)):
        return ATTENTION
    if any(map(_is_linear_attention, inside)):
        return LINEAR_ATTENTION
    if any(map(is_experts, inside)):
        return MOE
    # A LoRA layer wraps one linear layer in another; an MLP has two side by side.
    if not is_linear(block) and sum(map(is_linear, block.children())) >= 2:
        return MLP
    return None
