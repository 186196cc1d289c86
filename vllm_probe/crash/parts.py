"""The parts of vLLM, as a traceback shows them, and how to do without each.

Advice is in the notation of causes/cause.py. Of parts that match one frame, the first comes first.
"""

from dataclasses import dataclass

from vllm_probe.crash.causes.advice import EAGER, NO_PEER_TO_PEER, OTHER_ATTENTION, TEXT_ONLY


@dataclass(frozen=True)
class Part:
    # The words that follow "vLLM was".
    doing: str
    # Regular expressions for one of its frames, and for a message that is about it.
    frame: str
    words: str = ""
    advice: tuple[str, ...] = ()


_NO_SAMPLER = "{nvidia}Set VLLM_USE_FLASHINFER_SAMPLER=0."
_NO_ASYNC = "If --async-scheduling is on, turn it off with `--no-async-scheduling`."
_NO_PREFIXES = (
    "Turn off --enable-prefix-caching, in most releases with `--no-enable-prefix-caching`."
)
_AS_ON_CARD = "Install the versions of vLLM and transformers that the model's card asks for."
_OTHER_CHECKPOINT = (
    "Try the publisher's own checkpoint: this one may be in a layout that this vLLM does not read."
)

# What a server can run without, or with something else in its place.
FEATURES = [
    Part(
        "running code from its compile cache",
        r"torch_compile_cache/|torchinductor_| in load_compiled_function$",
        advice=(
            "Delete ~/.cache/vllm/torch_compile_cache: it may have been compiled with other "
            "packages or settings.",
        ),
    ),
    Part(
        "decoding speculatively",
        r"spec_decode/|rejection_sampler|config/speculative|(_mtp|eagle\d?|/medusa|dflash)\w*\.py",
        r"speculat|spec.decod|\bdraft|\beagle|\bmtp\b",
        (
            "Turn off speculative decoding: leave out --speculative-config.",
            "Turn off speculative decoding: leave out --speculative-model.",
        ),
    ),
    Part(
        "applying LoRA adapters",
        r"vllm/lora/",
        r"(?<![a-z_])lora",
        ("Leave out --enable-lora, and merge the adapter into the model instead.",),
    ),
    Part(
        "moving KV blocks through a connector",
        r"distributed/kv_transfer/|/(lmcache|nixl|mooncake)/",
        r"kv.?(connector|transfer)|lmcache|nixl|mooncake",
        ("Leave out --kv-transfer-config, or install the connector's release for this vLLM.",),
    ),
    Part(
        "offloading KV blocks to the host",
        r"kv_offload/",
        advice=("Leave out --kv-offloading-size.",),
    ),
    Part(
        "offloading weights to the host",
        r"/offloader/",
        r"cpu.(weight )?offload",
        ("Leave out --cpu-offload-gb, and use a smaller model or more GPUs instead.",),
    ),
    Part(
        "constraining output to a schema",
        r"structured_output|guided_decoding|/(xgrammar|llguidance|outlines\w*|lmformatenforcer)/",
        r"structured.output|grammar|guided.decod",
        (
            "Only requests for structured output (response_format, a forced tool) get here: hold "
            "those back, or choose another backend in --structured-outputs-config.",
            "For requests with structured output, choose another --guided-decoding-backend.",
        ),
    ),
    Part(
        "parsing tool calls or reasoning",
        r"tool_parsers/|vllm/reasoning/",
        r"(tool|reasoning).?(call.)?parser",
        ("Use the --tool-call-parser and --reasoning-parser of the model's card, or neither.",),
    ),
    Part(
        "running AMD's AITER kernels",
        r"/aiter/|_aiter_|/aiter_",
        r"\baiter",
        ("Set VLLM_ROCM_USE_AITER=0.",),
    ),
    Part(
        "running DeepGEMM's kernels",
        r"deep_gemm",
        r"deep.?gemm",
        ("Set VLLM_USE_DEEP_GEMM=0.",),
    ),
    Part(
        "tuning FlashInfer's kernels",
        r"flashinfer/autotuner| in flashinfer_autotune$",
        advice=("Turn off --enable-flashinfer-autotune, with `--no-enable-flashinfer-autotune`.",),
    ),
    Part(
        "sampling with FlashInfer",
        r"flashinfer/sampling| in flashinfer_sample$",
        advice=(_NO_SAMPLER,),
    ),
    Part(
        "processing images, audio or video",
        r"vllm/multimodal/|/(image|video)_processing|/processing_|mm_encoder|vit_attn|/(siglip|clip)"
        r"| in (embed_multimodal|get_multimodal_embeddings|_process_(image|video|audio)_input)$",
        r"multi.?modal|\bvision|\bvisual\b|image.?processor",
        TEXT_ONLY,
    ),
    Part(
        "moving or balancing experts between GPUs",
        r"distributed/eplb/|all2all|/(deep_ep|pplx_kernels)/",
        r"expert.parallel|\beplb|deep.?ep\b|all2all",
        ("Leave out --enable-expert-parallel and the options that need it.",),
    ),
    Part(
        "running a mixture of experts",
        r"fused_moe",
        r"moe.backend|fused.?moe",
        (
            "{moe_backend:set}Leave out --moe-backend{moe_backend:now}, so that vLLM chooses.",
            "{moe_backend:unset}Try --moe-backend triton, or marlin for 4 bits.",
            "{nvidia}Try VLLM_USE_FLASHINFER_MOE_FP8=0 and VLLM_USE_FLASHINFER_MOE_FP4=0.",
        ),
    ),
    Part(
        "multiplying with FlashInfer's kernels",
        r"flashinfer/gemm",
        advice=(
            "{linear_backend:unset}Try another --linear-backend, such as cutlass or marlin.",
            "For NVFP4 weights, set VLLM_NVFP4_GEMM_BACKEND to cutlass or marlin.",
        ),
    ),
    Part(
        "handling quantized weights",
        r"/quantization/|kernels/linear/|/(bitsandbytes|compressed_tensors|gguf|torchao)",
        r"quantiz|marlin|scaled.?mm|nvfp4|mxfp4|\b(awq|gptq)",
        (
            "{linear_backend:set}Leave out --linear-backend{linear_backend:now}.",
            "Try a checkpoint of the model in another quantization, or in none.",
        ),
    ),
    Part(
        "running attention",
        r"attention/(backends|ops)/|flash_attn|flashinfer/(decode|prefill|mla)|/xformers/|flashmla",
        r"flash.?att|attention backend|paged.?attention|xformers|\bFA[234]\b|kv.cache.dtype",
        (
            *OTHER_ATTENTION,
            "{kv_cache_dtype:set}Leave out --kv-cache-dtype{kv_cache_dtype:now}.",
        ),
    ),
    Part(
        "using its own all-reduce",
        r"custom_all_reduce|flashinfer_all_reduce|quick_all_reduce",
        r"custom.all.?reduce",
        ("Pass --disable-custom-all-reduce.",),
    ),
    Part(
        "reducing through symmetric memory",
        r"symm_mem|symmetric_memory",
        r"symm(etric)?.?mem",
        ("Set VLLM_ALLREDUCE_USE_SYMM_MEM=0.",),
    ),
    Part(
        "reusing cached prefixes",
        r"prefix_caching_block| in (find_longest_cache_hit|cache_full_blocks|get_computed_blocks)$",
        r"prefix.cach|disabling sliding window",
        (_NO_PREFIXES,),
    ),
    Part(
        "scheduling a step ahead",
        r"async_scheduler",
        r"async.schedul",
        (_NO_ASYNC,),
    ),
    Part(
        "putting the model to sleep or waking it",
        r"device_allocator/| in (sleep|wake_up)$",
        r"sleep mode|cumem",
        ("Leave out --enable-sleep-mode.",),
    ),
    Part(
        "running the model's own code",
        r"transformers_modules/",
        advice=(
            "Install the transformers that the model's card asks for. If vLLM supports the model "
            "itself, leave out --trust-remote-code.",
        ),
    ),
    Part(
        "loading the tokenizer",
        r"tokenization_|/mistral_common/|vllm/tokenizers/| in get_tokenizer$",
        advice=(
            "Check the model's tokenizer files, or pass the base model as --tokenizer. Mistral's "
            "own files need --tokenizer-mode mistral.",
        ),
    ),
    Part(
        "running the model through torch.compile or a CUDA graph",
        r"/compilation/|torch/(_dynamo|_inductor|_subclasses|fx)/|cudagraph| in capture_\w+$",
        r"cuda.?graph|torch\.compile",
        (EAGER,),
    ),
    Part(
        "working with Ray",
        r"packages/ray/(?!util/tracing|_private/(function_manager|workers))|python/ray/",
        advice=("On one node, do without Ray: pass --distributed-executor-backend mp.",),
    ),
]

# What every server does. These name an error's place where no feature does.
CORE = [
    Part(
        "turning tokens into text",
        r"detokenizer|output_processor",
        advice=("Install the tokenizers and transformers that this vLLM was released with.",),
    ),
    Part("sampling", r"/sample/|layers/sampler", advice=(_NO_SAMPLER, _NO_ASYNC)),
    Part(
        "scheduling requests",
        r"/core/sched|kv_cache_manager|block_pool|block_manager",
        advice=(_NO_ASYNC, _NO_PREFIXES),
    ),
    Part(
        "laying out the KV cache",
        r"kv_cache_(utils|planning|config)| in initialize_kv_cache",
        advice=(_NO_PREFIXES,),
    ),
    Part(
        "reading the checkpoint",
        r"model_loader/(?!utils|base)| in (load_weights|\w*_loader)$",
        advice=(_OTHER_CHECKPOINT,),
    ),
    Part(
        "preparing a step's inputs",
        r" in (_?prepare_(model_)?inputs?|_update_states)$",
        advice=(_NO_ASYNC, _NO_PREFIXES),
    ),
    Part(
        "communicating between ranks",
        r"(vllm|torch)/distributed/(?!\w+/shm_broadcast)",
        advice=(NO_PEER_TO_PEER,),
    ),
    Part("building the model", r" in _?initialize_model$", advice=(_AS_ON_CARD, _OTHER_CHECKPOINT)),
    Part(
        "running the model",
        r"models/.* in forward$| in (execute_model|_dummy_run|profile_run)$",
        advice=(EAGER,),
    ),
    Part(
        "reading the model's config",
        r"transformers_utils/config|/configuration_| in _get_and_verify_\w+$",
        advice=(_AS_ON_CARD,),
    ),
    Part(
        "checking its settings",
        r"vllm/config|arg_utils",
        advice=("Change or leave out the option that the message is about.",),
    ),
]

# Features that a server has only if it asks: each one's setting in a log or a bundle, and its flag.
OPTIONS = {
    "speculative_config": "--speculative-config",
    "speculative.method": "--speculative-config",
    "kv_transfer_config": "--kv-transfer-config",
    "kv_transfer.kv_connector": "--kv-transfer-config",
    "enable_lora": "--enable-lora",
    "lora.max_loras": "--enable-lora",
    "kv_cache_dtype": "--kv-cache-dtype",
    "cache_dtype": "--kv-cache-dtype",
    "attention_backend": "--attention-backend",
    "moe_backend": "--moe-backend",
    "linear_backend": "--linear-backend",
    "enable_expert_parallel": "--enable-expert-parallel",
    "enable_sleep_mode": "--enable-sleep-mode",
    "cpu_offload_gb": "--cpu-offload-gb",
    "kv_offloading_size": "--kv-offloading-size",
}
