"""Says which regions a configuration can time, and what would show more."""

from dataclasses import dataclass

from vllm_probe.adapters import table, vendor
from vllm_probe.formats.launch import Visibility
from vllm_probe.formats.names import (
    ALWAYS_TIMED,
    ATTENTION,
    ATTENTION_KERNEL,
    EMBED,
    FINAL_NORM,
    MLP,
    NORMS,
    SAMPLE,
)
from vllm_probe.formats.releases import FLAGS
from vllm_probe.settings import Settings


@dataclass(frozen=True)
class Configuration:
    compiled: bool
    # `none`, `piecewise` or `full`.
    graphs: str
    graph_timing: bool
    # What the model has, and the part of it that has wrappers.
    regions: set[str]
    timed: set[str]
    # Why some regions of a compiled model cannot be timed.
    obstacle: str | None = None
    # Whether sampling is a call of its own, and so a region.
    sampling_half: bool = True


def visibility(configuration: Configuration, settings: Settings) -> Visibility:
    graphs = configuration.graphs != "none"
    mode = "compiled" if configuration.compiled else "uncompiled" if graphs else "eager"
    if graphs:
        mode += f", {configuration.graphs} CUDA graphs"
    hidden = configuration.regions - configuration.timed
    advice = []
    if not settings.auto:
        advice.append("BI100_PROFILE_AUTO=0: only hand-placed timers make records.")
    elif not settings.detail_every:
        advice.append("BI100_PROFILE_DETAIL_EVERY=128 would time the layers on one forward in 128.")
    else:
        advice += _mode_advice(configuration)
        if any(not settings.keeps(name) for name in hidden):
            advice.append("BI100_PROFILE_FILTER leaves some regions out.")
    always = [name for name in ALWAYS_TIMED if name != SAMPLE or configuration.sampling_half]
    return Visibility(
        mode=mode,
        visible=[*(always if settings.auto else ()), *sorted(configuration.timed)],
        hidden=sorted(hidden),
        advice=advice,
    )


def _mode_advice(configuration: Configuration) -> list[str]:
    advice = []
    if configuration.obstacle:
        cure = "--enforce-eager would time its layers, at the cost of its fused kernels and graphs."
        if vendor.release() in FLAGS["-cc.mode"]:
            keeps = " and keep the graphs" if configuration.graphs != "none" else ""
            cure = f"-cc.mode=none would time its layers{keeps}, at the cost of its fused kernels."
        advice.append(
            f"Some of this compiled model cannot be timed: {configuration.obstacle}. "
            f"`vllm-probe capture` shows its kernels. {cure}"
        )
    if configuration.graphs != "none" and not configuration.graph_timing:
        left = "no layer" if configuration.graphs == "full" else "only the attention kernel"
        advice.append(
            f"Decode steps replay a CUDA graph, where {left} is timed. So may prefills, of up to "
            "8,192 tokens on a B200. `vllm-probe capture` shows their layers and all-reduce waits "
            "with no restart; BI100_PROFILE_GRAPHS=1 times the layers all the time, at a cost "
            "that has not been measured on a GPU."
        )
    if not any(name.startswith("layer.") for name in configuration.regions):
        advice.append("No decoder layers were recognised in this model.")
    return advice


def typical_modes(settings: Settings, *, cuda: bool, compiles: bool) -> dict[str, Visibility]:
    """For a dense decoder on one rank, by vLLM's flags."""
    blocks = {EMBED, ATTENTION, ATTENTION_KERNEL, MLP, FINAL_NORM, "model.logits"}

    def seen(compiled: bool, graphs: bool) -> Visibility:
        norms = {NORMS} if compiled else {"layer.input_norm", "layer.post_attn_norm"}
        regions = blocks | norms
        timed = set(filter(settings.keeps, regions))
        timed = timed if settings.auto and settings.detail_every else set()
        configuration = Configuration(
            compiled=compiled,
            graphs="full" if graphs else "none",
            graph_timing=graphs and settings.graphs,
            regions=regions,
            timed=timed,
            sampling_half=vendor.release() in table.SAMPLE_STEP.releases,
        )
        return visibility(configuration, settings)

    return {"default flags": seen(compiles, cuda), "--enforce-eager": seen(False, False)}
