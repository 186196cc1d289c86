"""What advice may say about one server: the facts that its error and its settings give."""

import math
import re
from collections.abc import Iterable, Mapping
from string import Formatter
from typing import Any

from vllm_probe.formats.releases import names_in, release_has, release_of

# vLLM's settings under launch.json's names. Where they are known, also `version`, `on_cpu`,
# `vendor`, and `weights_gib` for what the weights took on one GPU.
Settings = Mapping[str, Any]

# NVIDIA is taken for the vendor where nothing shows another.
_VENDORS = {
    "rocm": r"\b(?:HIP|RCCL)\]? ?(?:error|out of|GPUs)|\[HIP\]|HSA_STATUS|hipError|HIPBLAS_"
    r"|/opt/rocm|libtorch_hip|[+.]rocm\d|platform rocm|\[aiter\]|(?:fault|Exception) by GPU node",
    "ascend": r"\bNPU (?:out of|function|error)|torch_npu|vllm.ascend|plugin ascend|call acl api",
    "xpu": r"XPU out of|oneCCL|UR_RESULT|\+xpu|platform xpu",
}
_MONITORS = {"nvidia": "nvidia-smi", "rocm": "amd-smi", "ascend": "npu-smi", "xpu": "xpu-smi"}
_SIZE = r"([\d.]{1,12} (?:[KMG]iB|bytes))"
_MEMORY = {
    "total": re.compile(rf"total capac\w+ of {_SIZE}"),
    "free": re.compile(rf"of which {_SIZE} is free"),
    "allocated": re.compile(rf"{_SIZE} is allocated by PyTorch"),
    "reserved": re.compile(rf"{_SIZE} is reserved by PyTorch"),
}
_UNITS_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
# Above this share of a GPU, the weights leave too little for a KV cache and a step.
_FULL_SHARE = 0.85
# CUDA, NCCL and graphs keep a few GiB outside PyTorch. This much more is not theirs.
_FOREIGN_SHARE, _FOREIGN_GIB = 0.25, 6
_NOT_SET = (None, False, "", "False", "auto")


def vendor_in(text: str) -> str | None:
    return next((name for name, rule in _VENDORS.items() if re.search(rule, text)), None)


def memory_facts(text: str, settings: Settings) -> dict[str, str]:
    """What fills the GPU, from the figures in torch's out-of-memory error."""
    gib = {name: _gib(found[1]) for name, rule in _MEMORY.items() if (found := rule.search(text))}
    if not (total := gib.pop("total", 0)):
        return {}
    facts = {"card_gib": f"{total:.1f}"}
    if _FULL_SHARE * total <= (weights := settings.get("weights_gib", 0)) <= total:
        facts["filling_weights_gib"] = f"{weights:.1f}"
    foreign = total - sum(gib.values())
    if len(gib) == len(_MEMORY) - 1 and foreign >= max(_FOREIGN_SHARE * total, _FOREIGN_GIB):
        facts["foreign_gib"] = f"{foreign:.1f}"
    return facts


def worded(
    sentences: Iterable[str], facts: Mapping[str, str], settings: Settings, error: str
) -> list[str]:
    """The sentences that hold for this server, filled in. causes/cause.py has the notation."""
    vendor = settings.get("vendor") or "nvidia"
    known = {**facts, **_worked_out(facts), "monitor": _MONITORS[vendor]}
    if settings.get("on_cpu"):
        known["cpu"] = ""
    else:
        known |= {"gpu": "", vendor: "", **_cache_size_facts(settings)}
    if "nvidia" not in known:
        known["not_nvidia"] = ""
    # The error itself shows that the server has what it names.
    return [
        filled
        for sentence in sentences
        if all(release_has(settings.get("version"), n) or n in error for n in names_in(sentence))
        and (filled := _filled(sentence, known, settings))
    ]


def is_set(settings: Settings, name: str) -> bool:
    return settings.get(name) not in _NOT_SET


def _gib(size: str) -> float:
    number, unit = size.split()
    return float(number) * _UNITS_GIB[unit] if re.fullmatch(r"\d+(\.\d+)?", number) else 0


def _worked_out(facts: Mapping[str, str]) -> dict[str, str]:
    more = {} if "cache_tokens" in facts else {"no_cache_tokens": ""}
    if heads := int(facts.get("heads", "0")[:4]):
        more["divisors"] = ", ".join(str(n) for n in range(1, 17) if heads % n == 0)
    try:
        # A little under what is free, since starting takes some too.
        share = math.floor(100 * float(facts["free_gib"]) / float(facts["total_gib"]) - 2) / 100
    except (KeyError, ValueError, ArithmeticError):
        return more
    return more | ({"fitting_utilization": f"{share:.2f}"} if share >= 0.1 else {})


def _cache_size_facts(settings: Settings) -> dict[str, str]:
    """Which changes to the size of a GPU's KV cache are open to this server."""
    for name in ("num_gpu_blocks_override", "kv_cache_memory_bytes"):
        if size := settings.get(name):
            return {"cache_size_flag": f"--{name.replace('_', '-')} (now {size})"}
    release = release_of(settings.get("version"))
    # Where vLLM measures the free memory, it takes all of it unless the flag is set, so that 0.95
    # would shrink the cache. None if neither the settings nor the release tell.
    by_release = None if release == release_of(None) else release >= (0, 34)
    measures = settings.get("enable_extensible_kv_cache", by_release)
    given = re.fullmatch(r"0?\.\d+|1(\.0*)?", str(settings.get("gpu_memory_utilization")))
    if not given:
        facts = {"below_default": "0.95" if measures else "0.85"}
        return (
            facts if measures else facts | {"may_be_set" if measures is None else "can_raise": ""}
        )
    share = float(given[0])
    facts = {"lower_utilization": f"{share - 0.05:.2f}"} if share > 0.1 else {}
    if share < (1 if measures else 0.95):
        facts["can_leave_out" if measures else "can_raise"] = ""
    return facts


def _filled(sentence: str, facts: Mapping[str, str], settings: Settings) -> str | None:
    parts: list[str] = []
    for text, name, style, _ in Formatter().parse(sentence):
        parts.append(text)
        if name is None:
            continue
        if style == "now":
            value = settings.get(name)
            parts.append("" if value is None else f" (now {value})")
        elif style:
            if is_set(settings, name) != (style == "set"):
                return None
        elif name in facts:
            parts.append(facts[name])
        else:
            return None
    return "".join(parts)
