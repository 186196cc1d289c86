"""The one table of what the probe patches in vLLM, and the fields that it reads.

A new release of vLLM is an edit here, and in formats/releases.py if its flags changed.

Every patch is applied through an entry. A server and `vllm-probe doctor` check the entries against
the installed vLLM, and scripts/check_vllm.py checks them against any wheel or source tree.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from vllm_probe.formats.releases import Release, Releases

V0 = Releases(gone_in="0.6.4")
V1 = Releases(since="0.10.2")
SUPPORTED = "0.6.3, and every release from 0.10.2 on"
NEWEST_CHECKED = "0.36"
_ALL = Releases()


def is_supported(release: Release) -> bool:
    return release in V0 or release in V1


class Place(NamedTuple):
    """Where an attribute is defined. A patch may go on a subclass or an instance of that class."""

    module: str
    attribute: str

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2]


@dataclass(frozen=True)
class Entry:
    # Where releases keep it, newest first. One of them is enough.
    places: tuple[Place, ...]
    # What it is for, as `doctor` lists it.
    feature: str
    # What goes missing without it.
    loss: str
    # Those that must have it. It is also used in any other that has it.
    releases: Releases
    # An object that lacks it is left as it is.
    optional: bool
    # It is only read, and may be set on each instance.
    is_field: bool

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def is_vital(self) -> bool:
        return self.loss == _NOTHING

    @property
    def complaint(self) -> str:
        return f"This vLLM has no {self.places[0].attribute}, so {self.loss}."


TABLE: list[Entry] = []


def _add(
    feature: str,
    loss: str,
    *places: str,
    releases: Releases = V1,
    optional: bool = False,
    fields: str = "",
) -> Entry:
    """A place is `module:attribute`. With `fields` it is their class, and each gets an entry.

    A field that releases name differently is written `new|old`.
    """
    optional = optional or releases not in (V0, V1, _ALL)
    each_field = [
        [f"{owner}.{name}" for owner in places for name in field.split("|")]
        for field in fields.split()
    ]
    for paths in each_field or [list(places)]:
        split = tuple(Place(*path.split(":")) for path in paths)
        TABLE.append(Entry(split, feature, loss, releases, optional, bool(fields)))
    return TABLE[-1]


GRAPHS = "Timing inside CUDA graphs"
ESTIMATES = "How near the card's limit"
RAY = "Ray"
# Each adds entries to one feature.
_records = partial(_add, "A record of each forward")
_batches = partial(_add, "Phases and token counts")
_layers = partial(_add, "Layers")
_compiled = partial(_add, "Layers of compiled models")
_requests = partial(_add, "Requests and the scheduler")
_metrics = partial(_add, "Metrics", releases=_ALL)
_crashes = partial(_add, "Crash bundles")
_capture = partial(_add, "Kernel captures")
_ray = partial(_add, RAY)

_NOTHING = "nothing is recorded"
_DEATHS = "a process's death is reported late, without its exit code"
_STOPS = "a normal stop may be reported as a death"
_ENGINE_ERRORS = "some of the engine's own errors get no bundle"
_PHASE = "a failure in that part of start-up is not named"
_MODEL = "some steps have no model.forward"
_NO_BATCH = "records have no phase or token counts"
_NO_LAYERS = "no layer is timed"
_NO_REQUESTS = "requests, the queue and the KV cache are not recorded"
_NO_LIMIT = "some waits in the queue are not put down to their limit"
_NO_METRICS = "there are no metrics"
_SLOW_SCRAPE = "a scrape takes longer"
_NO_GRAPHS = "BI100_PROFILE_GRAPHS does nothing"
_NO_MARKS = "a compiled model's layers are not timed"

# A V1 worker.
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
NEW_WORKER = _records(
    "the workers of Ray's compiled graph record nothing",
    "vllm.v1.worker.worker_base:WorkerBase.__init__",
)
INIT_THROUGH_WRAPPER = _records(
    "the workers of some platform plugins record nothing",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    "vllm.worker.worker_base:WorkerWrapperBase.init_device",
)
INIT_DEVICE = _records(_NOTHING, f"{_WORKER}.init_device")
EXECUTE_STEP = _records(_NOTHING, f"{_WORKER}.execute_model")
SAMPLE_STEP = _records(
    "records leave out sampling", f"{_WORKER}.sample_tokens", releases=Releases("0.11.1")
)
IDLE_STEP = _records(
    "idle DP ranks have no records", f"{_WORKER}.execute_dummy_batch", optional=True
)
WARM_UP_RUN = _records(
    "BI100_PROFILE_INCLUDE_STARTUP misses most of the warm-up",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._dummy_run",
    optional=True,
)
_BATCH = "vllm.v1.core.sched.output:SchedulerOutput"
_RUNNING = "vllm.v1.core.sched.output:CachedRequestData"
_batches(
    _NO_BATCH,
    _BATCH,
    fields="total_num_scheduled_tokens num_scheduled_tokens scheduled_new_reqs "
    "scheduled_cached_reqs scheduled_spec_decode_tokens",
)
_batches(_NO_BATCH, "vllm.v1.core.sched.output:NewRequestData", fields="req_id num_computed_tokens")
_batches(_NO_BATCH, _RUNNING, fields="req_ids num_computed_tokens")
_batches(
    "a prompt's last chunk counts as decode if it is one token",
    _RUNNING,
    fields="num_output_tokens",
    releases=Releases("0.11.1"),
)
STARTUP_PHASES = [
    _layers(_NO_LAYERS, f"{_WORKER}.load_model"),
    _crashes(_PHASE, f"{_WORKER}.determine_available_memory"),
    _crashes(_PHASE, f"{_WORKER}.initialize_cache", releases=Releases("0.10.2", "0.18")),
    _crashes(_PHASE, f"{_WORKER}.initialize_from_config"),
    _records("warm-up is recorded as serving", f"{_WORKER}.compile_or_warm_up_model"),
    _crashes(_PHASE, f"{_WORKER}.extend_kv_cache", releases=Releases("0.34")),
]
GET_OUTPUT = _crashes(
    "a device error under async scheduling is reported later",
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output",
    optional=True,
)
_crashes("a bundle lacks its requests' lengths", _BATCH, fields="scheduled_encoder_inputs")

# A V0 worker.
_V0_BASE = "vllm.worker.worker_base"
V0_NEW_WORKER = _records(_NOTHING, f"{_V0_BASE}:LocalOrDistributedWorkerBase.__new__", releases=V0)
V0_INIT_DEVICE = _records(_NOTHING, f"{_V0_BASE}:WorkerBase.init_device", releases=V0)
V0_EXECUTE_STEP = _records(
    _NOTHING, "vllm.worker.model_runner_base:ModelRunnerBase.execute_model", releases=V0
)
V0_STARTUP_PHASES = [
    _layers(_NO_LAYERS, "vllm.worker.worker:Worker.load_model", releases=V0),
    _crashes(_PHASE, f"{_V0_BASE}:WorkerBase.determine_num_available_blocks", releases=V0),
    _crashes(_PHASE, f"{_V0_BASE}:WorkerBase.initialize_cache", releases=V0),
]
_batches(
    _NO_BATCH,
    "vllm.attention.backends.abstract:AttentionMetadata",
    fields="num_prefills num_prefill_tokens num_decode_tokens",
    releases=V0,
)

# The ways in which a runner calls its model.
CALL_MODEL = _records("there is no model.forward", "torch.nn:Module.__call__", releases=_ALL)
REPLAY_FULL_GRAPH = _records(
    _MODEL,
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run_fullgraph",
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run",
    releases=Releases("0.12"),
)
REPLAY_BREAKABLE_GRAPH = _records(
    _MODEL,
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper.__call__",
    releases=Releases("0.22"),
)
RUN_MICROBATCHES = _records(
    _MODEL, "vllm.v1.worker.gpu.ubatch_utils:UBatchRunner.run", releases=Releases("0.30")
)
V0_REPLAY_GRAPH = _records(_MODEL, "vllm.worker.model_runner:CUDAGraphRunner.__call__", releases=V0)

# The code that torch.compile generates, and what runs inside the experts' operator.
_CODE_CACHE = "torch._inductor.codecache:PyCodeCache"
LOAD_GENERATED_CODE = _compiled(_NO_MARKS, f"{_CODE_CACHE}.load_by_key_path")
_compiled(_NO_MARKS, _CODE_CACHE, fields="modules")
_MOE = "vllm.model_executor.layers.fused_moe"
RUN_EXPERTS = _compiled(
    "a compiled model may have no layer.moe",
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl",
    f"{_MOE}.runner.default_moe_runner:DefaultMoERunner.forward_impl",
    f"{_MOE}.layer:FusedMoE.forward_impl",
)

# torch's CUDA graphs.
BEGIN_CAPTURE = _records(_NOTHING, "torch.cuda:CUDAGraph.capture_begin", releases=_ALL)
END_CAPTURE = _records(_NOTHING, "torch.cuda:CUDAGraph.capture_end", releases=_ALL)
REPLAY_GRAPH = _add(GRAPHS, _NO_GRAPHS, "torch.cuda:CUDAGraph.replay", releases=_ALL)
RESET_GRAPH = _add(GRAPHS, _NO_GRAPHS, "torch.cuda:CUDAGraph.reset", releases=_ALL)

# The scheduler.
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
NEW_SCHEDULER = _requests(_NO_REQUESTS, f"{_SCHEDULER}.__init__")
SCHEDULE = _requests(_NO_REQUESTS, f"{_SCHEDULER}.schedule")
BUILD_GRAMMAR = _requests(_NO_REQUESTS, f"{_SCHEDULER}.get_grammar_bitmask")
HANDLE_OUTPUT = _requests(_NO_REQUESTS, f"{_SCHEDULER}.update_from_output")
ADD_REQUEST = _requests(_NO_REQUESTS, f"{_SCHEDULER}.add_request")
FREE_REQUEST = _requests(_NO_REQUESTS, f"{_SCHEDULER}._free_request")
_requests(
    _NO_REQUESTS,
    _SCHEDULER,
    fields="get_request_counts block_size kv_cache_config kv_cache_manager "
    "max_num_scheduled_tokens cache_config parallel_config scheduler_config",
)
_CACHE = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_requests(_NO_REQUESTS, _CACHE, fields="usage")
PEEK_AT_QUEUE = _requests(_NO_LIMIT, "vllm.v1.core.sched.request_queue:RequestQueue.peek_request")
ALLOCATE_SLOTS = _requests(_NO_LIMIT, f"{_CACHE}.allocate_slots", optional=True)
CHECK_FIT = _requests(
    _NO_LIMIT, f"{_CACHE}.can_fit_full_sequence", releases=Releases("0.19.1", "0.21")
)
_requests(
    _NO_LIMIT, _SCHEDULER, fields="num_waiting_for_streaming_input", releases=Releases("0.19.1")
)
_requests(
    _NO_LIMIT,
    "vllm.config:SchedulerConfig",
    fields="max_num_active_seqs",
    releases=Releases("0.32"),
)
_requests(
    "a hybrid model's KV cache reads too small",
    "vllm.config:CacheConfig",
    fields="kv_cache_size_tokens",
    releases=Releases("0.32"),
)
SET_PAUSE = _requests(
    "a pause reads as a stuck engine", f"{_SCHEDULER}.set_pause_state", releases=Releases("0.19.1")
)
_SAMPLED = "vllm.v1.outputs:ModelRunnerOutput"
_requests(_NO_REQUESTS, _SAMPLED, fields="req_ids sampled_token_ids")
_requests(
    "unused draft slots count as drafts",
    _SAMPLED,
    _BATCH,
    fields="num_drafted_tokens_per_req|num_invalid_spec_tokens",
    releases=Releases("0.19.1"),
)
_requests(
    _NO_REQUESTS,
    "vllm.v1.request:Request",
    fields="request_id arrival_time status num_tokens num_prompt_tokens num_computed_tokens "
    "num_output_tokens get_finished_reason block_hashes",
)
_requests(
    "a preempted request's wait is not seen to end",
    _RUNNING,
    fields="resumed_req_ids|resumed_from_preemption",
    releases=Releases("0.10.2", "0.34"),
)

# The causes that need hooks of their own. Each is a feature, named for its cause.
_CAUSES: dict[str, list[Entry]] = {}
_REQUEST = "vllm.v1.request:Request"


def _cause(kind: str, loss: str, *places: str, since: str = "0.10.2", fields: str = "") -> Entry:
    feature, releases = f"The cause `{kind}`", Releases(since)
    entry = _add(feature, loss, *places, releases=releases, optional=True, fields=fields)
    _CAUSES.setdefault(kind, []).append(entry)
    return entry


def causes_seen(release: Release) -> tuple[str, ...]:
    """Those of them for which a release has some hook."""
    return tuple(kind for kind, own in _CAUSES.items() if any(release in e.releases for e in own))


_requests(_NO_REQUESTS, _SCHEDULER, fields="vllm_config connector lora_config requests")
_cause("prefix_cache", _NO_REQUESTS, _REQUEST, fields="prompt_token_ids mm_features cache_salt")
RESET_PREFIXES = _cause(
    "prefix_cache", "a reset of the cache reads as evictions", f"{_SCHEDULER}.reset_prefix_cache"
)
_cause(
    "sampling",
    "what sampling options cost is not seen",
    f"{_WORKER}.sample_tokens",
    since="0.11.1",
)
READ_SAMPLING_DEFAULTS = _cause(
    "sampling",
    "the model's own sampling options are not named",
    "vllm.config:ModelConfig.get_diff_sampling_param",
    since="0.11.1",
)
_cause("speculation", _NO_REQUESTS, _BATCH, fields="scheduled_spec_decode_tokens")
_cause("grammar", _NO_REQUESTS, _REQUEST, fields="sampling_params use_structured_output")
_NO_LOADS = "loading an adapter is not timed"
_cause("lora", _NO_REQUESTS, _REQUEST, fields="lora_request")
READ_ADAPTER = _cause(
    "lora", _NO_LOADS, "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter", since="0.19.1"
)
ACTIVATE_ADAPTER = _cause(
    "lora", _NO_LOADS, "vllm.lora.model_manager:LoRAModelManager.activate_adapter", since="0.19.1"
)
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
TRANSFER_KV = [
    _cause("kv_transfer", "a transfer inside a step is not timed", f"{_CONNECTOR}.{name}")
    for name in ("start_load_kv", "wait_for_save")
]
_cause(
    "kv_transfer",
    "fetched tokens count as hits of the prefix cache",
    _REQUEST,
    fields="prefill_stats|num_external_computed_tokens",
    since="0.19.1",
)
RUN_ENCODER = _cause(
    "encoder",
    "the encoder is not timed",
    "vllm.v1.worker.gpu.mm.encoder_runner:EncoderRunner.execute_mm_encoder",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._execute_mm_encoder",
    since="0.19.1",
)
ASK_FOR_ENCODER = _cause(
    "encoder",
    _NO_LIMIT,
    "vllm.v1.core.encoder_cache_manager:EncoderCacheManager.can_allocate",
    since="0.19.1",
)
_cause("encoder", _NO_REQUESTS, _REQUEST, fields="get_num_encoder_embeds", since="0.19.1")
_cause(
    "data_parallel",
    "a wait for a peer reads as a slow forward",
    "vllm.forward_context:DPMetadata",
    fields="num_tokens_across_dp_cpu",
    since="0.19.1",
)
_api = partial(_add, "The parts of `api_server`", "a wait in the API server is not split")
_RENDERER, _RENDERS = "vllm.renderers.base:BaseRenderer", Releases("0.19.1")
APPLY_TEMPLATE = _api("vllm.renderers.hf:HfRenderer.render_messages_async", releases=_RENDERS)
TOKENIZE = _api(f"{_RENDERER}.tokenize_prompts_async", releases=_RENDERS)
PROCESS_MEDIA = _api(f"{_RENDERER}.process_for_engine_async", releases=_RENDERS)
FETCH_MEDIA = _api(
    "vllm.multimodal.media.connector:MediaConnector.load_from_url_async", releases=_RENDERS
)
PREPARE_INPUTS = _api(
    "vllm.entrypoints.pooling.base.serving:PoolingBaseServing._preprocessing",
    releases=Releases("0.32"),
)
DETOKENIZE = _api("vllm.v1.engine.output_processor:OutputProcessor.process_outputs")

_starts = partial(_add, "Phases of start-up")
DOWNLOAD_WEIGHTS = _starts(
    "a download counts as loading the weights",
    "vllm.model_executor.model_loader.default_loader:download_weights_from_hf",
)
COMPILE = _starts(
    "compiling counts as warm-up",
    "vllm.compilation.decorators:monitor_torch_compile",
    releases=Releases("0.19.1"),
)
_starts(
    "a hit of the compile cache is not seen",
    "vllm.compilation.counter:CompilationCounter",
    fields="num_aot_compiles num_cache_entries_updated num_backend_compilations",
    releases=Releases("0.19.1"),
)
CAPTURE_GRAPHS = _starts(
    "capturing graphs counts as warm-up",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner.capture_model",
)

# The process that configures an engine.
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
CREATE_CONFIG = _metrics(f"{_NO_METRICS}, and {_STOPS}", f"{_ARGUMENTS}.create_engine_config")
PARSE_ARGUMENTS = _crashes(
    "an API key from --config is not known as a secret",
    f"{_ARGUMENTS}.from_cli_args",
    releases=_ALL,
)
SERVE_HTTP = _add(
    "Event-loop stalls",
    "event-loop stalls are not recorded",
    "uvicorn:Server.main_loop",
    releases=_ALL,
)
_NO_DELIVERIES = "latency leaves out the time for which tokens wait in the API server"
_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
TAKE_OUTPUTS = _requests(_NO_DELIVERIES, f"{_CLIENT}.get_output_async")
# The data-parallel clients override `add_request_async`, and send through this too.
SEND_REQUEST = _requests("a request's time in the API server is not seen", f"{_CLIENT}._send_input")
_requests(
    _NO_DELIVERIES, "vllm.v1.engine:EngineCoreOutputs", fields="engine_index outputs timestamp"
)
OUTPUTS_FAILED = _crashes(
    "an error that ends the API server reads as a normal stop",
    "vllm.v1.engine.output_processor:OutputProcessor.propagate_error",
)
COLLECT_METRICS = _metrics(
    _NO_METRICS, "prometheus_client.multiprocess:MultiProcessCollector.collect"
)
ENCODE_METRICS = [
    _metrics(_SLOW_SCRAPE, f"{module}:generate_latest")
    for module in ("prometheus_client", "prometheus_client.exposition")
]
ENCODE_OPENMETRICS = _metrics(
    _SLOW_SCRAPE, "prometheus_client.openmetrics.exposition:generate_latest"
)
# It copies prometheus_client's function when it is imported.
INSTRUMENTATOR_ENCODE = _metrics(
    _SLOW_SCRAPE,
    "prometheus_fastapi_instrumentator.instrumentation:generate_latest",
    releases=V1,
    optional=True,
)

# The engine and its executor.
_ANY_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_EXECUTOR = "vllm.v1.executor.multiproc_executor:MultiprocExecutor"
START_WORKERS = _crashes(_ENGINE_ERRORS, f"{_ANY_EXECUTOR}.__init__")
_records("a worker without the probe goes unnoticed", _ANY_EXECUTOR, fields="collective_rpc")
SIZE_KV_CACHE = _crashes(_ENGINE_ERRORS, "vllm.v1.engine.core:EngineCore._initialize_kv_caches")
ENGINE_DEAD = _crashes(_ENGINE_ERRORS, "vllm.v1.engine.core:EngineCoreProc._send_engine_dead")
STOP_EXECUTOR = _crashes(_DEATHS, f"{_EXECUTOR}.shutdown")
END_WORKERS = _crashes(_DEATHS, f"{_EXECUTOR}._ensure_worker_termination")
# The second module imports the first one's function by name.
STOP_PROCESSES = [
    _crashes(_STOPS, f"vllm.v1.{module}:shutdown") for module in ("utils", "engine.utils")
]

_capture("`capture` is refused", "torch.profiler:profile", releases=_ALL)
RUN_PROFILER = _capture(
    "vLLM's profiler cannot start during a capture", f"{_WORKER}.profile", optional=True
)
ESTIMATE_WORK = _add(
    ESTIMATES,
    "summary cannot say how near the card's limit the model runs",
    "vllm.v1.metrics.perf:ComponentMetrics",
    releases=Releases("0.14"),
)

# Ray's two executors, and its data-parallel backend.
_COMPILED_GRAPH = Releases("0.10.2", "0.33")
_GRAPH_MODULES = ("vllm.v1.executor.ray_executor", "vllm.executor.ray_distributed_executor")
_NO_SETTINGS = "Ray's workers may not get the probe's settings"
RUN_COMPILED_GRAPH = _ray(
    "the workers of Ray's compiled graph record nothing",
    "vllm.v1.executor.ray_utils:RayWorkerWrapper.execute_model_ray",
    "vllm.executor.ray_utils:RayWorkerWrapper.execute_model_ray",
    releases=_COMPILED_GRAPH,
)
LIST_WORKER_VARIABLES = _ray(
    _NO_SETTINGS,
    *(f"{module}:get_env_vars_to_copy" for module in _GRAPH_MODULES),
    releases=_COMPILED_GRAPH,
)
LIST_ENGINE_VARIABLES = _ray(_NO_SETTINGS, "vllm.v1.engine.utils:get_env_vars_to_copy")
STOP_COMPILED_GRAPH = _ray(
    _STOPS,
    *(f"{module}:RayDistributedExecutor.shutdown" for module in _GRAPH_MODULES),
    releases=_COMPILED_GRAPH,
)
STOP_RAY_V2 = _ray(
    _STOPS, "vllm.v1.executor.ray_executor_v2:RayExecutorV2.shutdown", releases=Releases("0.20")
)
STOP_RAY_ENGINES = _ray(
    _STOPS,
    "vllm.v1.engine.utils:CoreEngineActorManager.shutdown",
    "vllm.v1.engine.utils:CoreEngineActorManager.close",
)
_REMOTE_DEATHS = "a death on another node is reported without its rank"
_ray(
    _REMOTE_DEATHS,
    "vllm.v1.executor.ray_executor_v2:RayExecutorV2",
    fields="ray_worker_handles",
    releases=Releases("0.20"),
)
_ray(
    _REMOTE_DEATHS,
    "vllm.v1.engine.utils:CoreEngineActorManager",
    fields="local_engine_actors remote_engine_actors",
)
