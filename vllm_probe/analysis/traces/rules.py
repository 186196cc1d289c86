"""The one table of what a kernel's name says about it. position.py decides the rest."""

import re
from enum import IntEnum, auto
from functools import lru_cache


class Kind(IntEnum):
    ATTENTION = auto()
    # Linear attention, or a state-space layer.
    LINEAR_ATTENTION = auto()
    # Rotary embedding, and writing to the KV cache.
    AROUND_ATTENTION = auto()
    MULTIPLY = auto()
    ACTIVATION = auto()
    EXPERTS = auto()
    NORM = auto()
    ALL_REDUCE = auto()
    # RCCL gives every collective one name.
    ANY_COLLECTIVE = auto()
    OTHER_COLLECTIVE = auto()
    # On a CPU, the wait for a collective that was only begun.
    COLLECTIVE_WAIT = auto()
    COPY_ON_DEVICE = auto()
    COPY_TO_HOST = auto()
    LOOKUP = auto()
    TOKEN_CHOICE = auto()
    # A fill, a cast, a quantization and their like, which serve whatever is beside them.
    HELPER = auto()
    UNKNOWN = auto()


# The first match decides, whatever the case. Names hold template arguments, which mislead: so a
# library's own rules come before the general words.
RULES: list[tuple[Kind, str]] = [
    (Kind.COPY_ON_DEVICE, r"^Memcpy (DtoD|PtoP)|^memcpy\d|rocclr_copyBuffer"),
    (Kind.COPY_TO_HOST, r"^Memcpy DtoH"),
    (Kind.HELPER, r"^Mem(cpy|set)|rocclr_"),
    # Inductor names a kernel after the operators next to it too, such as `addmm` or `moe_forward`.
    (Kind.MULTIPLY, r"^triton_tem_|^triton_(red|per)_fused_(b|add)?mm(_t|_view|_unsqueeze)*_\d+$"),
    (Kind.NORM, r"^triton_(red|per)_fused_\d+$|^triton_(red|per|poi)_.*(rsqrt|(rms|layer)_norm)"),
    (Kind.ACTIVATION, r"^triton_(red|per|poi)_.*(silu|gelu|relu)"),
    (Kind.LOOKUP, r"^triton_poi_fused.*_embedding"),
    (Kind.HELPER, r"^triton_((red|per|poi|for|spl|unk)_|_*\d|_*$)"),
    # cuBLAS and hipBLASLt. The first rule's kernels finish a multiply that was split.
    (Kind.HELPER, r"splitK_?reduce|PostGSU|gemm\w*_reduce_kernel|dot_kernel|reduce_1Block"),
    (Kind.MULTIPLY, r"^nvjet|^(Custom_)?Cijk_"),
    # NCCL, vLLM's custom all-reduce, symmetric memory, FlashInfer's fusion and ROCm's quick reduce.
    (Kind.ALL_REDUCE, r"all_?reduce|cross_device_reduce_[12]stage|quickreduce"),
    (Kind.ALL_REDUCE, r"reduce_scatter_cross_device_store"),
    (Kind.COLLECTIVE_WAIT, r"^_c10d_functional::wait_tensor"),
    (Kind.ANY_COLLECTIVE, r"[nr]ccl(Dev)?_?(Kernel_?)?Generic|msccl"),
    (Kind.OTHER_COLLECTIVE, r"nccl|all_?gather|reduce_?scatter|^c10d::"),
    # torch's own kernels, and on a CPU its operators.
    (Kind.TOKEN_CHOICE, r"ArgMaxOps|^aten::argmax"),
    (Kind.NORM, r"at::native.*(layer_norm|rms_?norm|rsqrt|MeanOps)|^aten::(rsqrt|mean|pow)$"),
    (Kind.ACTIVATION, r"at::native.*(silu|gelu)"),
    (Kind.LOOKUP, r"indexSelect|vectorized_gather_kernel|^aten::embedding"),
    (
        Kind.HELPER,
        r"^(void )?(at::native|at_cuda_detail|cub|rocprim|hipcub|thrust)::|^_ZN2at6native",
    ),
    # Preparing attention's inputs, before the model runs.
    (Kind.HELPER, r"prepare_varlen|mla_(decoding_)?(sched_)?meta|(page|kv)_indices|slot_mapping"),
    (Kind.HELPER, r"scheduler_metadata|future_token|clamp_position|attn_res_"),
    (
        Kind.HELPER,
        r"block_table|(pre|post)(process|copy)_mamba|zero_kv_blocks|_prepare_(?!megamoe)",
    ),
    # Routing and experts: vLLM's, TensorRT-LLM's, triton_kernels', DeepGEMM's and DeepEP's.
    (Kind.EXPERTS, r"moe|expert|rout(ing|er)|topk_?(gating|softmax|forward|with_k2)|grouped_?topk"),
    (Kind.EXPERTS, r"group_idx_and_topk|matmul_ogs|_finalize_matmul|_reduce_grouped|bitmatrix"),
    (Kind.EXPERTS, r"group(ed)?_\w*gemm|GroupProblemShape|GemmType\)[1-9]|^bmm_\w+_(Fp32|tokFp32)"),
    (Kind.EXPERTS, r"(expand|shuffle)InputRows|do(Gated)?ActivationKernel|computeStridesTma"),
    (Kind.EXPERTS, r"deep_ep|pplx|_ep_(scatter|gather)|batched_triton_kernel|quant_deep_gemm"),
    # Gated DeltaNet, KDA, Mamba and lightning attention.
    (Kind.LINEAR_ATTENTION, r"delta_rule|gdn_|kda_|causal_conv1d|post_conv|l2norm_fwd|solve_tril"),
    (Kind.LINEAR_ATTENTION, r"chunk_(fwd|scan|state|cumsum|gla|local|scaled)|recompute_w_u"),
    (Kind.LINEAR_ATTENTION, r"merge_16x16|selective_(scan|state)|state_passing|mamba_mixer"),
    (Kind.LINEAR_ATTENTION, r"linear_att|^_fwd_(diag|none_diag|kv_)"),
    # FlashAttention, FlashInfer, TensorRT-LLM, FlashMLA, vLLM's own and its Triton kernels.
    (Kind.ATTENTION, r"flash_?(attn|fwd)|fmha|(Prefill|Decode)With|MergeStates|BatchMLA"),
    (Kind.ATTENTION, r"core_attn|sparse_attn"),
    (Kind.ATTENTION, r"(paged|unified|mla)_attention|^kernel_mha|reduce_segments|^_fwd_\w*kernel"),
    (Kind.AROUND_ATTENTION, r"(?-i:(?<![Pp])rope|Rope|RoPE)|rotary|qk_?norm|concat_?mla|_ds_mla"),
    (Kind.AROUND_ATTENTION, r"_and_cache|kv_?cache(?!DataType)|gather\w*_cache"),
    (Kind.AROUND_ATTENTION, r"MLA\w*Concat|CacheKernel|convert_fp8|KVInsert"),
    (Kind.ATTENTION, r"attention|attn|(?<![a-z])mla|mqa_logits|topKPerRow|sdpa|aiter\S*\d?pa_"),
    (Kind.NORM, r"rms_?norm|layer_?norm|_rms_"),
    # CUTLASS (FP8, INT8, NVFP4), DeepGEMM, Marlin and Machete (AWQ, GPTQ), and ROCm's skinny ones.
    (Kind.MULTIPLY, r"gemm(?!a[_\d])|gemv|matmul|marlin(?!.*repack)|machete|xmma|wvSplitK"),
    (Kind.MULTIPLY, r"(?<![a-z])(add|b|badd)?b?mm(?![a-z])|::linear$|_linear(_kernel|_cpu|$)"),
    (Kind.ACTIVATION, r"_and_mul|silu|gelu|swiglu|relu|activation_kernel"),
    (Kind.TOKEN_CHOICE, r"gumbel|rejection|Sampling(From|Kernel)|argmax"),
    (Kind.LOOKUP, r"embedding"),
    (Kind.HELPER, r"quant|cvt_\w*fp4|reconstruct_|scale|swizzle|transpose|elementwise|copy|fill"),
    (
        Kind.HELPER,
        r"softmax|top_?[kp]|min_p|penalt|logprob|logit|temperature|sampl|bitmask|bincount",
    ),
    (Kind.HELPER, r"post_update|apply_write|idx_mapping|_ranks_kernel|draft|eagle|lora|^aten::"),
]
_PATTERNS = [(kind, re.compile(pattern, re.IGNORECASE)) for kind, pattern in RULES]
# No real name needs more, and some patterns take time with the square of the length.
_MATCHED_CHARACTERS = 2000


@lru_cache(maxsize=65_536)
def kind_of(name: str, operator: str = "") -> Kind:
    """By the kernel's name, or failing that by the name of the operator that launched it."""
    start = name[:_MATCHED_CHARACTERS]
    found = (kind for kind, pattern in _PATTERNS if pattern.search(start))
    return next(found, None) or (kind_of(operator) if operator else Kind.UNKNOWN)
