"""What the kernels of a step with no annotation show about its phase.

Few of them show whether a step with a prefill also decodes, so such a step is `prefill` either way.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

from vllm_probe.analysis.read.torch_trace import Kernel
from vllm_probe.analysis.traces.rules import Kind

# The V2 model runner runs the second in every step, and the first just before it if the batch has a
# prefill. A drafter has a kernel of the first name too.
_RUNNER_PREFILL, _RUNNER_STEP = "prepare_prefill_inputs", "combine_sampled_and_draft_tokens"

# Most attention kernels serve both phases: FlashAttention's, FlashInfer's `BatchPrefill`, and
# Triton's 2D one. MLA's decode kernels take prefills too.
# These run only for a prefill: TensorRT-LLM's, Triton's, torch's on a CPU, Mamba's and DeltaNet's.
_PREFILL = re.compile(
    r"^fmhaSm\w+Context$|^_fwd_kernel(_alibi)?$|^aten::scaled_dot_product"
    r"|causal_conv1d_fwd|chunk_(scan|gated_delta)"
)
# These run for the decoding requests, and a prefill beside them needs another kernel.
_DECODE = re.compile(
    r"^fmhaSm(?!\w*HQk)\w+ForGen$|^kernel_mha|BatchDecodeWith|paged_attention_(v[12]|ll4mi|2d)"
    r"|causal_conv1d_update"
)
# Triton's 3D kernel, where it has a name of its own, runs only if every request has one token.
_ALL_DECODE = "unified_attention_3d"


def speculates(kernels: Sequence[Kernel]) -> bool:
    return any("rejection" in name for name in {kernel.name for kernel in kernels})


def phase_of(kernels: Sequence[Kernel], kinds: Sequence[Kind], has_drafts: bool) -> str:
    """`prefill`, `decode` or `unknown`. Draft tokens may run in a prefill's attention kernel."""
    for index, kernel in enumerate(kernels):
        if _RUNNER_STEP in kernel.name:
            before = takewhile(lambda at: kinds[at] is not Kind.MULTIPLY, reversed(range(index)))
            prefills = any(_RUNNER_PREFILL in kernels[at].name for at in before)
            return "prefill" if prefills else "decode"
    pairs = list(zip(kernels, kinds, strict=True))
    attention = {kernel.name for kernel, kind in pairs if kind is Kind.ATTENTION}
    linear = {kernel.name for kernel, kind in pairs if kind is Kind.LINEAR_ATTENTION}
    if any(map(_PREFILL.search, attention | linear)):
        return "unknown" if has_drafts else "prefill"
    decodes = (
        any(kernel.in_graph and kind is Kind.ATTENTION for kernel, kind in pairs)
        or any(_ALL_DECODE in name for name in attention)
        or (attention and all(map(_DECODE.search, attention)))
        # A state-space layer has one convolution for each phase.
        or any(map(_DECODE.search, linear))
    )
    return "decode" if decodes else "unknown"
