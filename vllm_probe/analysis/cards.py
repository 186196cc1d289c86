"""Each card's peak memory bandwidth and dense tensor compute, from its maker's data sheet."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_FP8_METHODS = ("fp8", "fbgemm_fp8", "ptpc_fp8")


class Card(NamedTuple):
    gb_per_sec: float
    tflops_16_bit: float | None = None
    tflops_fp8: float | None = None

    def tflops(self, flags: Mapping[str, object]) -> float | None:
        """None where vLLM's flags do not say in which precision the multiplies run."""
        if method := flags.get("quantization"):
            return self.tflops_fp8 if method in _FP8_METHODS else None
        return self.tflops_16_bit if flags.get("dtype") in ("bfloat16", "float16") else None


# By the whole name, without its maker. A laptop's chip or a MIG instance has other limits, and a
# longer name, so it is unknown.
_CARDS = {
    r"V100 SXM2 \d+GB": Card(900, 125),
    r"V100 PCIE \d+GB": Card(900, 112),
    r"T4": Card(320, 65),
    r"A10": Card(600, 125),
    r"A10G": Card(600, 70),
    r"A30": Card(933, 165),
    r"A40": Card(696, 149.7),
    r"A[18]00 (SXM4|PCIE) 40GB": Card(1555, 312),
    r"A[18]00 80GB PCIE": Card(1935, 312),
    r"A[18]00 SXM4 80GB": Card(2039, 312),
    r"L4": Card(300, 121, 242),
    r"L20": Card(864, 119.5, 239),
    r"L40": Card(864, 181, 362),
    r"L40S": Card(864, 362, 733),
    r"H100 80GB HBM3|H800": Card(3350, 989, 1979),
    r"H[18]00 PCIE": Card(2000, 756, 1513),
    r"H100 NVL": Card(3900, 835, 1671),
    r"GH200 (120|480)GB": Card(4000, 989, 1979),
    r"GH200 144G HBM3E": Card(4900, 989, 1979),
    r"H200": Card(4800, 989, 1979),
    r"H200 NVL": Card(4800, 835, 1671),
    r"H20": Card(4000, 148, 296),
    r"H20 3E": Card(4800, 148, 296),
    r"B200|B300 SXM6 AC": Card(7700, 2250, 4500),
    r"GB[23]00": Card(8000, 2500, 5000),
    r"RTX A6000": Card(768, 155),
    r"RTX 6000 ADA GENERATION": Card(960, 364, 728),
    r"RTX PRO 6000 BLACKWELL WORKSTATION EDITION": Card(1792, 503.8, 1007.6),
    r"RTX PRO 6000 BLACKWELL MAX Q WORKSTATION EDITION": Card(1792, 438.9, 877.9),
    # Its data sheet has no dense figure.
    r"RTX PRO 6000 BLACKWELL SERVER EDITION": Card(1597),
    # With 32-bit accumulation, which is what inference uses.
    r"RTX 3090": Card(936, 71),
    r"RTX 4090": Card(1008, 165, 330),
    r"RTX 5090": Card(1792, 209.5, 419),
    r"MI300X( VF| OAM)?": Card(5300, 1307, 2615),
    r"MI325(X|X VF| OAM)": Card(6000, 1307, 2615),
    r"MI350(X| OAM)": Card(8000, 2300, 4600),
    r"MI355(X| OAM)": Card(8000, 2500, 5000),
}
_MAKER = re.compile(r"\b(NVIDIA|TESLA|GEFORCE|AMD|INSTINCT)\b")


def card_named(name: str | None) -> Card | None:
    model = " ".join(_MAKER.sub("", (name or "").upper()).replace("-", " ").split())
    return next((card for names, card in _CARDS.items() if re.fullmatch(names, model)), None)
