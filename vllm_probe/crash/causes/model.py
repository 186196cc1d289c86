"""A model that does not fit this vLLM, these flags or this GPU."""

from vllm_probe.crash.causes.advice import FRESH_INSTALL, OTHER_ATTENTION
from vllm_probe.crash.causes.cause import Causes

CAUSES = Causes()
CAUSES.add(
    "transformers_too_old",
    "The installed transformers does not know this kind of model.",
    r"""does not recognize this architecture|tokenizer class \S+ does not exist
    did not match any variant of untagged enum|`rope_scaling` must be a dictionary with""",
    "Upgrade both: `pip install --upgrade vllm transformers`. A very new model may need vLLM's "
    "nightly build.",
)
CAUSES.add(
    "model_import_failed",
    "vLLM knows this architecture, but its code failed to import.",
    r"""failed to be inspected""",
    "The reason is earlier in the log, under `Error in inspecting model architecture`. Most often "
    "a package's version does not fit this vLLM.",
    *FRESH_INSTALL,
)
CAUSES.add(
    "architecture_unsupported",
    "This vLLM does not support the model's architecture.",
    r"""cannot find model module|unrecognized configuration class
    model architectures? \[.{1,200}\] (are|is) not supported|has no vllm implementation
    is not compatible with vllm|was supported in vllm until|no model architectures are specified""",
    "Upgrade vLLM to a release whose list of supported models has it, and check `architectures` in "
    "config.json.",
    "If it is a common architecture, its code failed to import: look for an earlier warning of "
    "that.",
    "Or try --model-impl transformers, with --trust-remote-code if the model has its own code.",
)
CAUSES.add(
    "max_model_len_too_long",
    "--max-model-len is more than the model was trained for.",
    r"""derived max_model_len \(\w+=(?P<model_limit>\d+)
    greater than the derived max_model_len""",
    "Use --max-model-len {model_limit}, or less.",
    "Or leave out --max-model-len{max_model_len:now}, to get that limit. A longer context needs "
    "the RoPE scaling that the model's card describes.",
)
CAUSES.add(
    "heads_not_divisible",
    "The model's attention heads cannot be split evenly over that many GPUs.",
    r"""attention heads \((?P<heads>\d+)\) must be divisible by tensor parallel""",
    "Use a --tensor-parallel-size{tensor_parallel_size:now} that divides {heads}: {divisors}.",
    "To use every GPU, split by layers instead, with --pipeline-parallel-size.",
)
CAUSES.add(
    "weights_not_divisible",
    "The model's weights cannot be split evenly over that many GPUs.",
    r"""input size is not aligned with the quantized
    not divisible by (weight quantization|min_thread)
    must be divisible by tp_size|is not divisible by tile_\w_size
    AssertionError: \d+ is not divisible by \d+|too large tensor parallel size
    tensor parallel size.{0,80}(divisible|greater than the number of experts)""",
    "Use a lower --tensor-parallel-size{tensor_parallel_size:now}, such as a smaller power of two.",
    "To use every GPU, add --pipeline-parallel-size.",
    "For a mixture of experts, --enable-expert-parallel keeps each expert whole.",
)
CAUSES.add(
    "ray_lacks_gpus",
    "The Ray cluster has fewer free GPUs than the server needs.",
    r"""placement group|no available node types can fulfill|current node has no gpu available
    ray does not allocate any gpus|not enough resources to allocate \d+ (dp|placement)""",
    "`ray status` must show as many free GPUs as --tensor-parallel-size{tensor_parallel_size:now} "
    "times --pipeline-parallel-size{pipeline_parallel_size:now}. Join the missing nodes, stop what "
    "holds their GPUs, or lower those flags.",
    "If the GPUs are there, set VLLM_HOST_IP on each node to the address that Ray shows for it.",
)
CAUSES.add(
    "too_few_gpus",
    "The server asks for more GPUs than it can see.",
    r"""world size \(\d+\) is larger than the number of available gpus \((?P<gpus>\d+)
    number of required gpus exceeds|invalid device ordinal|less than max local gpu count
    tensor parallel size \(\d+\) cannot be larger than the number of available gpus
    local rank \d+ is out of bounds|must be less than or equal to the number of visible devices
    unable to load ray.{0,80}multi-node|ray is required for multi-node""",
    "It sees {gpus}.",
    "Lower --tensor-parallel-size{tensor_parallel_size:now} and any other parallel size, or show "
    "it more GPUs: check CUDA_VISIBLE_DEVICES, and what the container or job was given.",
)
CAUSES.add(
    "bfloat16_unsupported",
    "This GPU is too old for bfloat16.",
    r"""bfloat16 is only supported on gpus|'\.?bf16' requires \.target|bf16 is only supported on""",
    "Pass --dtype half.",
)
CAUSES.add(
    "float16_unsupported",
    "This model is not stable in float16.",
    r"""does not support float16""",
    "Pass --dtype bfloat16, or on a GPU that lacks it --dtype float32.",
)
CAUSES.add(
    "dtype_against_quantization",
    "The quantization does not work with this dtype.",
    r"""for quantization method.{0,60}supported dtypes: \[(torch\.)?(?P<dtype_needed>\w+)""",
    "Pass --dtype {dtype_needed}.",
)
CAUSES.add(
    "fp8_unsupported",
    "This GPU has no FP8 arithmetic.",
    r"""fp8e4nv.{0,40}not supported|type fp8e4|fp8 kv.?cache.{0,40}not support
    not support fp8 kv""",
    "Leave out --kv-cache-dtype fp8, and use an AWQ, GPTQ or unquantized checkpoint. FP8 needs an "
    "Ada or Hopper GPU, or later.",
)
CAUSES.add(
    "quantization_unsupported",
    "This GPU or platform cannot run the model's quantization.",
    r"""quantization (method \S+|scheme) is not supported for (the )?current gpu
    quantization is currently not supported in|failed to find a kernel that can implement
    unknown quantization method|no \w+ moe backend supports|marlin does not support""",
    "{linear_backend:set}Leave out --linear-backend{linear_backend:now}, so that vLLM chooses.",
    "{moe_backend:set}Leave out --moe-backend{moe_backend:now}, so that vLLM chooses.",
    "Use another checkpoint of the model, unquantized or in a format that vLLM's quantization "
    "table lists for this hardware, or use a newer GPU. A format that is new needs a newer vLLM.",
)
CAUSES.add(
    "quantization_mismatch",
    "--quantization does not match the checkpoint.",
    r"""does not match the quantization method specified|cannot find the config file for \w+""",
    "Leave out --quantization{quantization:now}: vLLM reads it from the checkpoint, and cannot "
    "make most formats itself.",
)
CAUSES.add(
    "batch_smaller_than_context",
    "A step's token budget is too small for these settings.",
    r"""max_num_batched_tokens \(\d+\) is smaller than max_model_len \((?P<tokens_needed>\d+)
    batched_tokens \(\d+\) must be greater than or equal to max_num_seqs \((?P<tokens_needed>\d+)
    max_tokens_per_mm_item \((?P<tokens_needed>\d+)\) is larger than max_num_batched_tokens
    block_size \((?P<tokens_needed>\d+)\) must be <= max_num_batched_tokens""",
    "Raise --max-num-batched-tokens{max_num_batched_tokens:now} to {tokens_needed}, or lower the "
    "other setting that the message names.",
)
CAUSES.add(
    "lora_rank",
    "An adapter's rank is above the server's limit.",
    r"""lora rank (?P<lora_rank>\d+) is greater than max_lora_rank""",
    "Pass --max-lora-rank {lora_rank}.",
)
CAUSES.add(
    "lora_not_loaded",
    "A LoRA adapter could not be found, or does not fit the model.",
    r"""no adapter found for|expected target modules in|does not support lora
    loading lora \S+ failed""",
    "Check its path in --lora-modules, and that it was trained for this base model. If vLLM does "
    "not support its modules, merge it into the model.",
)
CAUSES.add(
    "lora_shape",
    "This vLLM's LoRA kernels do not cover the model's sizes.",
    r"""no suitable kernel\. h_in=""",
    "Upgrade vLLM to 0.5.4 or later, whose kernels take any size, or merge the adapter into the "
    "model.",
)
CAUSES.add(
    "wrong_task",
    "The model cannot do the task that it was started for.",
    r"""model does not support (the '\w+' task|`--(runner|convert))""",
    "Leave out the option that sets the task, so that vLLM chooses, or serve a model made for it.",
)
CAUSES.add(
    "attention_backend",
    "The attention backend does not support this GPU or this model.",
    r"""no valid attention backend|selected backend \S+ is not valid
    head size \d+ is not supported
    flashattention only supports|sinks are only supported in flashattention
    invalid attention backend
    no operator found for .memory_efficient_attention|does not support head.?(size|dim)
    does not support attention logits soft|please use flashinfer backend
    flashinfer requires gpus with|flash attention build does not support""",
    "{kv_cache_dtype:set}If the reasons name the cache's dtype, leave out "
    "--kv-cache-dtype{kv_cache_dtype:now}.",
    *OTHER_ATTENTION,
    "A newer vLLM supports more.",
)
CAUSES.add(
    "hybrid_cache_off",
    "The model's layers need several kinds of cache, and a setting allows only one.",
    r"""hybrid kv cache manager is disabled""",
    "Leave out --kv-transfer-config and --disable-hybrid-kv-cache-manager, or use a connector "
    "that supports hybrid models.",
)
CAUSES.add(
    "v1_unsupported",
    "A setting or the GPU is not supported by the V1 engine, which was forced on.",
    r"""VLLM_USE_V1=1 is not supported|using v[01] \w+, but envs\.VLLM_USE_V1""",
    "Unset VLLM_USE_V1, so that vLLM can fall back to its older engine.",
)
CAUSES.add(
    "pipeline_unsupported",
    "This model cannot be split by layers.",
    r"""pipeline parallelism is (not|only) supported""",
    "Use --tensor-parallel-size in place of --pipeline-parallel-size, or upgrade vLLM.",
)
