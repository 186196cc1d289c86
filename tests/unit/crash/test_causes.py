"""One wording for each cause. The wordings are shortened, or made up in a library's manner."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from vllm_probe.crash import causes
from vllm_probe.crash.causes import CAUSES
from vllm_probe.crash.classify import classify_crash
from vllm_probe.crash.diagnosis import diagnose_error

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CARD = "GPU 0 has a total capacity of 24.00 GiB of which 512.00 MiB is free."
TENSORS = "9.00 GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
# A cause, a wording, and any of the kind, stage, signal, frame and weights that it needs.
WORDINGS = f"""
no_chat_template | you must provide a chat template if the tokenizer has none | kind=refused
request_too_long | This model's maximum context length is 512 tokens. | kind=refused
tools_not_enabled | "auto" tool choice requires --enable-auto-tool-choice | kind=refused
too_many_media_items | At most 1 image(s) may be provided in one request. | kind=refused
fastapi_too_new | '_IncludedRouter' object has no attribute 'path' | kind=refused
wrong_api_key | HTTP 401 | kind=refused
unknown_model_or_route | HTTP 404 | kind=refused
refused | HTTP 400 | kind=refused
waits_for_lock | [aiter] waiting for baton release at /tmp/build/lock_a | kind=unfinished
waits_for_build | flashinfer.jit: Loading JIT ops: sampling | kind=unfinished
waits_for_download | model-1.safetensors:  40% | kind=unfinished
waits_for_worker | No available shared memory broadcast block found in 60 s | kind=unfinished
waits_for_all_reduce | vLLM is using nccl==2.27.3 | kind=unfinished stage=workers
waits_for_peers | world_size=16 rank=0 local_rank=0 | kind=unfinished stage=workers
stopped_in_startup | stopped | kind=unfinished
ends_in_startup | vLLM is using nccl==2.27.3 | kind=unfinished stage=weights
time_limit | =>> PBS: job killed: walltime 3620 exceeded limit 3600
evicted | The node was low on resource: ephemeral-storage.
health_check_kill | Container vllm failed liveness probe, will be restarted
unknown_option | TypeError: EngineArgs.__init__() got an unexpected keyword argument 'a'
bad_option | vllm serve: error: argument --dtype: invalid choice: 'fp16'
not_installed | bash: vllm: command not found
not_installed | timeout: failed to run command 'vllm': No such file or directory
wrong_cpu_architecture | exec /usr/bin/python3: exec format error
wrong_cpu_architecture | A worker died | signal=4
windows | ModuleNotFoundError: No module named 'resource'
python_too_old | TypeError: 'type' object is not subscriptable
python_too_old | TypeError: type 'a.B' is not subscriptable
user_has_no_name | KeyError: 'getpwuid(): uid not found: 1000'
no_pinned_memory | RuntimeError: UVA is not available
source_shadows_package | AttributeError: module 'vllm' has no attribute 'LLM'
no_gpu | ImportError: libcuda.so.1: cannot open shared object file
cpu_only_torch | AssertionError: Torch not compiled with CUDA enabled
wrong_cuda_build | ImportError: libcudart.so.12: cannot open shared object file
other_cuda_libraries | ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1
built_for_another_torch | RuntimeError: operator torchvision::nms does not exist
kernels_not_loaded | AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'
old_system_libraries | ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found
missing_system_library | ImportError: libGL.so.1: cannot open shared object file
driver_mismatch | RuntimeError: Error 803: system has unsupported display driver
driver_too_old | RuntimeError: The NVIDIA driver on your system is too old (found version 11080).
driver_too_old_for_triton | RuntimeError: Triton Error [CUDA]: device kernel image is invalid
ptxas_too_old | ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'
gpu_not_in_build | RuntimeError: HIP error: invalid device function
gpu_too_old_for_triton | LLVM ERROR: Unsupported conversion from f16 to f16
fabric_manager | RuntimeError: Error 802: system not yet initialized
gpu_unusable | RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable
cuda_before_fork | RuntimeError: Cannot re-initialize CUDA in forked subprocess.
no_main_guard | RuntimeError: An attempt has been made to start a new process before the current
daemon_parent | AssertionError: daemonic processes are not allowed to have children
rendezvous_port_taken | DistNetworkError: port: 29500, message: address already in use
port_taken | ERROR: [Errno 98] error while attempting to bind: address already in use
port_variable | ValueError: VLLM_PORT 'tcp://10.0.0.1:80' appears to be a URI.
address_not_local | OSError: [Errno 99] Cannot assign requested address | frame=setup_server
socket_path_too_long | OSError: AF_UNIX path too long
shared_memory_too_small | Bus error (core dumped)
disk_full | OSError: [Errno 122] Disk quota exceeded
not_writable | PermissionError: [Errno 13] Permission denied: '/.cache'
process_limit | RuntimeError: can't start new thread
gated_model | GatedRepoError: 401 Client Error.
hub_token_invalid | HTTPError: Invalid user token.
hub_rate_limit | HfHubHTTPError: 429 Client Error: Too Many Requests
hub_server_error | HfHubHTTPError: 502 Server Error: Bad Gateway
hub_server_error | HTTPStatusError: Server error '504 Gateway' | frame=huggingface_hub/a.py
hub_refused | HTTPError: 403 Client Error | frame=huggingface_hub/a.py
hub_file_missing | HTTPError: 404 Client Error | frame=modelscope/a.py
hub_certificate | SSLError: [SSL: CERTIFICATE_VERIFY_FAILED] self-signed certificate
tokenizer_data_download | HarmonyError: error downloading or loading vocab file
hub_offline | OfflineModeIsEnabled: Cannot reach it
hub_unreachable | OSError: We couldn't connect to 'https://hub.example' to load the files
hub_unreachable | ConnectError: [Errno -3] Failure in name resolution | frame=huggingface_hub/a.py
gguf_unsupported | ValueError: GGUF model with architecture example is not supported yet.
remote_code | ValueError: The repository a/b contains custom code which must be executed
revision_not_found | OSError: v9 is not a valid git identifier
model_not_found | HFValidationError: Repo id must be in the form 'a' or 'a/b': '/m/a/b'.
damaged_model_files | SafetensorError: Error while deserializing header: HeaderTooLarge
damaged_model_files | MemoryError | frame=in_parse_safetensors_file_metadata
no_weights | RuntimeError: Cannot find any model weights with `/models/a`
transformers_too_old | ValueError: Tokenizer class ExampleTokenizer does not exist
model_import_failed | ValueError: Model architectures ['A'] failed to be inspected.
architecture_unsupported | ValueError: ExampleForCausalLM has no vLLM implementation
max_model_len_too_long | is greater than the derived max_model_len (n_positions=1024 or none)
heads_not_divisible | attention heads (28) must be divisible by tensor parallel size (8).
weights_not_divisible | ValueError: The input size is not aligned with the quantized weight shape.
ray_lacks_gpus | ValueError: Current node has no GPU available.
too_few_gpus | RuntimeError: CUDA error: invalid device ordinal
bfloat16_unsupported | ValueError: Bfloat16 is only supported on GPUs with compute capability 8.0
float16_unsupported | ValueError: The model type 'gemma3' does not support float16.
dtype_against_quantization | not for quantization method awq. Supported dtypes: [torch.float16]
fp8_unsupported | ValueError("type fp8e4nv not supported in this architecture.")
quantization_unsupported | ValueError: Unknown quantization method: example.
quantization_mismatch | ValueError: Cannot find the config file for awq
batch_smaller_than_context | max_num_batched_tokens (512) is smaller than max_model_len (4096).
lora_rank | ValueError: LoRA rank 64 is greater than max_lora_rank 16.
lora_not_loaded | ValueError: No adapter found for /adapters/a
lora_shape | RuntimeError: No suitable kernel. h_in=8 h_out=1000
wrong_task | ValueError: This model does not support the 'embed' task.
attention_backend | ValueError: Head size 72 is not supported by PagedAttention.
hybrid_cache_off | ValueError: Hybrid KV cache manager is disabled but it is needed
v1_unsupported | NotImplementedError: VLLM_USE_V1=1 is not supported with this GPU.
pipeline_unsupported | NotImplementedError: Pipeline parallelism is not supported for this model.
mamba_blocks | ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (90).
kv_cache_too_small | max seq len (8192) is larger than what can be stored in KV cache (4000).
kv_cache_exhausted | ValueError: Out of memory! No free blocks are available. | stage=serving
no_room_for_kv_cache | ValueError: No available memory for the cache blocks.
gpu_in_use | ValueError: Free memory on device (10.0/80.0 GiB) on startup is less than desired
gpu_in_use | {OOM} | stage=workers
host_memory_in_use | ValueError: Available memory on node 0 (9.0/24.0 GiB) on startup is less
host_memory_in_use | ValueError: Available memory on node 0 is less than requested memory for kv
gpu_shared_at_startup | AssertionError: Error in memory profiling.
out_of_memory_on_mig | RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED
gpu_unusable | RuntimeError: CUDA error: invalid argument | stage=workers
out_of_memory_on_mig | RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED | stage=weights
swap_space | ValueError: Too large swap space. 16.00 GiB out of the 15.00 GiB
host_out_of_memory | slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch.
host_out_of_memory | Rank 0 was killed | kind=oom signal=9
wake_up_failed | {OOM} | frame=a_in_wake_up
weights_fill_the_gpu | {OOM} {CARD} | stage=compile weights_gib=22
gpu_in_use | {OOM} {CARD} {TENSORS} | stage=weights
out_of_memory_in_compile | InductorError: {OOM}
weights_do_not_fit | {OOM} | stage=weights
out_of_memory_in_sampler | RuntimeError: CUDA out of memory occurred when warming up sampler
out_of_memory_in_graphs | {OOM} | stage=graphs
out_of_memory_for_kv_cache | {OOM} | stage=kv_cache
out_of_memory_in_warm_up | {OOM} | stage=compile
out_of_memory | {OOM} | stage=serving
no_cuda_toolkit | /bin/sh: 1: /usr/local/cuda/bin/nvcc: not found
no_c_compiler | RuntimeError: Failed to find C compiler.
kernel_build_failed | RuntimeError: Ninja build failed.
kernel_too_large | OutOfResources: out of resource: shared memory, Required: 98304
compile_cache_damaged | OSError: [Errno 116] Stale file handle | frame=triton/runtime/cache.py
compile_failed | torch._dynamo.exc.Unsupported: call_function
missing_package | ModuleNotFoundError: No module named 'librosa'
config_against_versions | AttributeError: 'ExampleConfig' object has no attribute 'num_layers'
package_versions | ImportError: cannot import name 'Example' from 'transformers'
package_versions | TypeError: f() got an unexpected keyword argument 'a' | stage=weights
media_weights_missing | were not initialized from checkpoint: {{'visual.a', 'visual.b'}}
weights_mismatch | weights were not initialized from checkpoint: {{'visual.a', 'lm_head.weight'}}
weights_mismatch | ValueError: There is no module or parameter named 'visual' in Example
weights_mismatch | KeyError: 'layers.0.mlp.w1.weight' | frame=load_weights
tokenizer_not_loaded | OSError: Can't load tokenizer for '/models/a'.
damaged_json | JSONDecodeError: Expecting value | frame=json/decoder.py
ray_unreachable | ConnectionError: Could not find any running Ray instance.
node_addresses | RuntimeError: Every node should have a unique IP address.
nodes_disagree | RuntimeError: Configuration mismatch detected for engine 1.
no_front_end | RuntimeError: Did not receive response from front-end process
ranks_share_a_gpu | ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 1
locked_memory_limit | NCCL WARN Call to ibv_reg_mr failed with error Cannot pin
peer_to_peer | Failed: Cuda error csrc/custom_all_reduce.cuh:340 'invalid argument'
nodes_cannot_connect | RuntimeError: Gloo connectFullMesh failed | stage=workers
collective_timeout | [Rank 1] Watchdog caught collective operation timeout
nccl_setup | RuntimeError: NCCL error: unhandled system error | stage=workers
collective_failed | RuntimeError: NCCL error: unhandled system error | stage=serving
slow_startup | TimeoutError: Timed out waiting for engines to send initial message
ray_step_timeout | ray.exceptions.RayChannelTimeoutError: System error
step_timeout | TimeoutError: RPC call to execute_model timed out.
timeout | TimeoutError
hang | The forward of step 5 had not finished after 60 s
non_finite_output | RuntimeError: probability tensor contains either `inf`, `nan` or element < 0
faulty_gpu | RuntimeError: CUDA error: uncorrectable ECC error encountered
graph_capture_failed | CUDA error: operation not permitted when stream is capturing
kernel_fault | RuntimeError: CUDA error: an illegal memory access was encountered
killed | A worker died | signal=9
native_crash | A worker died | signal=11
aborted | A worker died | signal=6
process_died | A worker died
dataloader | RuntimeError: DataLoader worker (pid 7) exited
kernel_not_for_this_gpu | RuntimeError: This kernel requires SM90 or later
mixed_dtypes | RuntimeError: expected scalar type Half but found Float
unknown_value | ValueError: No such mode: c. Valid options are: a, b
invalid_setting | ValidationError: 1 validation error for CacheConfig
"""
CASES = [[*line.split(" | "), ""][:3] for line in WORDINGS.strip().splitlines()]


def diagnosed(text, conditions=""):
    given = dict(pair.split("=") for pair in conditions.split())
    return diagnose_error(
        [text],
        given.get("kind") or classify_crash(text),
        stage=given.get("stage"),
        signal=int(given["signal"]) if "signal" in given else None,
        frames=[given.get("frame", "").replace("a_in", " in").replace("in_", "in ")],
        settings={"weights_gib": float(given.get("weights_gib", 0))},
    )


def advice(text, conditions="", **settings):
    return " ".join(diagnosed(text, conditions).advice(settings))


@pytest.mark.parametrize(("name", "text", "conditions"), CASES, ids=[case[0] for case in CASES])
def test_a_wording_gives_its_cause_and_whole_advice(name, text, conditions):
    assert diagnosed(text, conditions).cause.name == name
    assert not re.search(r"[{}?]", diagnosed(text, conditions).meaning())
    for settings in ({}, {"on_cpu": True}, {"vendor": "rocm"}, {"vendor": "xpu"}):
        worded = advice(text, conditions, **settings)
        assert bool(worded) == (name != "refused")
        assert not re.search(r"[{}]|None", worded)


def test_every_entry_has_a_wording():
    assert {diagnosed(*case[1:]).cause for case in CASES} == set(CAUSES)


def test_an_unknown_error_has_no_cause():
    assert diagnosed("TypeError: argument 'id': must be an integer") is None
    assert diagnosed("IndexError: list index out of range") is None
    assert diagnosed("TypeError: f() got an unexpected keyword argument", "stage=serving") is None


def test_advice_uses_the_numbers_in_the_error_and_the_servers_settings():
    free = "Free memory on device (41.5/80.0 GiB) on startup is less than desired"
    assert "--gpu-memory-utilization 0.49." in advice(free)
    assert "utilization" not in advice(free.replace("41.5", "3.0"))
    cache = "9 GiB KV cache is needed. The estimated maximum model length is 3184."
    assert advice(cache).startswith("Use --max-model-len 3184, or less.")
    assert "--max-num-seqs (now 256)" in advice(OOM, "stage=serving", max_num_seqs=256)
    assert "--max-num" not in advice(OOM, "stage=weights")


@pytest.mark.parametrize(
    ("version", "has", "lacks"),
    [
        ("0.6.3.post1", "VLLM_ATTENTION_BACKEND", "--attention-backend"),
        ("0.32.0+cpu", "--attention-backend", "VLLM_ATTENTION_BACKEND"),
        ("0.1.dev1+gabc", "--attention-backend", "VLLM_ATTENTION_BACKEND"),
    ],
)
def test_advice_names_only_flags_that_the_version_has(version, has, lacks):
    worded = advice("ValueError: No valid attention backend found", version=version)
    assert has in worded
    assert lacks not in worded


def utilization(share):
    return {"gpu_memory_utilization": share}


@pytest.mark.parametrize(
    ("version", "settings", "more", "less"),
    [
        ("0.35.0", {}, None, "set it to 0.95"),
        ("0.35.0", utilization("0.9"), "Leave out --gpu", "utilization 0.85 (now 0.9)"),
        ("0.35.0", utilization(1.0), None, "utilization 0.95 (now 1.0)"),
        ("0.35.0", {"enable_extensible_kv_cache": False}, "Raise --gpu", "set it to 0.85"),
        ("0.35.0", {"kv_cache_memory_bytes": 9}, "Raise --kv-cache-memory", "Lower --kv-cache"),
        ("0.33.0", {}, "Raise --gpu", "set it to 0.85"),
        ("0.33.0", utilization(0.5), "Raise --gpu", "utilization 0.45 (now 0.5)"),
        ("0.33.0", utilization(0.97), None, "utilization 0.92 (now 0.97)"),
        (None, {}, "If --gpu-memory-utilization is set", "set it to 0.85"),
    ],
)
def test_memory_advice_moves_the_cache_the_right_way(version, settings, more, less):
    def about_the_cache(text):
        sentences = diagnosed(text).advice(settings | {"version": version})
        return [each for each in sentences if re.search("utilization|memory-bytes", each)]

    larger = about_the_cache("ValueError: 9 GiB KV cache is needed")
    assert [each.startswith(more) for each in larger] == [True] * bool(more)
    (smaller,) = about_the_cache(OOM)
    assert less in smaller


def test_every_file_of_causes_is_in_the_table():
    files = Path(causes.__file__).parent.glob("[a-z]*.py")
    modules = [import_module(f"{causes.__name__}.{path.stem}") for path in files]
    assert {cause for each in modules for cause in getattr(each, "CAUSES", ())} == set(CAUSES)
