"""What is left of each kind of failure."""

from vllm_probe.crash.causes.advice import EAGER, MORE_HOST_MEMORY, NO_PEER_TO_PEER
from vllm_probe.crash.causes.cause import Causes
from vllm_probe.crash.stages import BEFORE_SERVING

CAUSES = Causes()
CAUSES.add(
    "slow_startup",
    "The engine took longer to start than the API server waits for.",
    r"""timed out waiting for engines? ?(core|to send)|VLLM_ENGINE_READY_TIMEOUT_S""",
    "If it was still downloading, loading or compiling, raise VLLM_ENGINE_READY_TIMEOUT_S.",
    "Download the model beforehand to a local disk, and check that every node's engine was "
    "started.",
)
CAUSES.add(
    "ray_step_timeout",
    "A step took longer than Ray waits for one.",
    r"""RayChannelTimeoutError""",
    "If steps are only slow, raise RAY_CGRAPH_get_timeout. Otherwise a worker is stuck: look at "
    "the other nodes' logs, and at the network between them.",
)
CAUSES.add(
    "step_timeout",
    "A worker did not finish its step in time: it hung, or it was very slow.",
    r"""RPC call to \w+ timed out|engine iteration timed out|no heartbeat received""",
    NO_PEER_TO_PEER,
    "If it was only a long compile or prefill, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.",
    "If it was only a long prefill, raise VLLM_ENGINE_ITERATION_TIMEOUT_S.",
    "With BI100_PROFILE=1, the next hang leaves every rank's stack.",
)
CAUSES.add_kind(
    "timeout",
    "A wait ran out, because something else was stuck or slow.",
    "With BI100_PROFILE=1, a stuck forward leaves every rank's stack after "
    "BI100_PROFILE_HANG_SECONDS.",
    "If it was only a long compile or download, raise the time limit that ran out.",
    kind="timeout",
)
CAUSES.add_kind(
    "hang",
    "The engine hung: it had requests, and gave no tokens.",
    "Find where each worker is stuck: in the crash bundle if there is one, or else with `py-spy "
    "dump --pid PID`. Then restart the server.",
    NO_PEER_TO_PEER,
    kind="hang",
)
CAUSES.add_kind(
    "non_finite_output",
    "The model's output is NaN or infinite.",
    "With float16 try --dtype bfloat16; otherwise suspect the quantization, the KV cache's dtype "
    "or the attention backend.",
    "BI100_PROFILE_NAN_CHECK=1 with --enforce-eager names the first module that goes wrong.",
    kind="nan",
)
CAUSES.add_kind(
    "faulty_gpu",
    "A GPU or one of its links is faulty.",
    "Take the node out of service, and read the driver's lines in dmesg.",
    "{nvidia}Look up any Xid there, and check `nvidia-smi -q -d ECC` and `dcgmi diag -r 2`.",
    "{rocm}Check `amd-smi metric --ecc`. A GPU hang can also be a kernel's fault: if other nodes "
    "have it too, try VLLM_ROCM_USE_AITER=0 and --enforce-eager.",
    kind="hardware",
)
CAUSES.add(
    "graph_capture_failed",
    "A CUDA graph could not be captured.",
    r"""stream is capturing|during (cuda graph |stream )?capture""",
    "--enforce-eager captures none, and decodes more slowly. Upgrade vLLM, or report it with the "
    "model and the flags.",
)
CAUSES.add_kind(
    "gpu_unusable",
    "The GPU's runtime failed before any model was loaded.",
    "Check that `{monitor}` works in the same place, and that it lists every device in "
    "CUDA_VISIBLE_DEVICES or this vendor's variable for that.",
    kind="cuda",
    stages=("workers",),
    vague=True,
)
CAUSES.add_kind(
    "kernel_fault",
    "A GPU kernel or the GPU's runtime failed.",
    EAGER,
    "{rocm}Try another --attention-backend{attention_backend:now}, such as TRITON_ATTN, and "
    "VLLM_ROCM_USE_AITER=0.",
    "{nvidia}The error may come from an earlier kernel than the one that reported it: run again "
    "with CUDA_LAUNCH_BLOCKING=1 and no CUDA graphs to find which.",
    "{rocm}The error may come from an earlier kernel than the one that reported it: run again "
    "with AMD_SERIALIZE_KERNEL=3 and no CUDA graphs to find which.",
    "A newer vLLM may have the fix. If it always hits the same GPU, read the driver's lines in "
    "that node's dmesg.",
    kind="cuda",
    vague=True,
)
CAUSES.add_kind(
    "killed",
    "The process was killed from outside, most often because the host's memory ran out.",
    "Look for oom-kill in dmesg, or in `kubectl describe pod` for OOMKilled, an eviction or a "
    "failed liveness probe.",
    MORE_HOST_MEMORY,
    kind="worker_died",
    signals=(9,),
)
CAUSES.add_kind(
    "native_crash",
    "Native code crashed.",
    "Check that vLLM, torch and the kernel libraries were built for each other, and report the "
    "stack.",
    kind="worker_died",
    signals=(11,),
)
CAUSES.add_kind(
    "aborted",
    "Native code gave up.",
    "It usually says why: read the server log just before.",
    kind="worker_died",
    signals=(6,),
)
CAUSES.add_kind(
    "process_died",
    "A process ended without saying why.",
    "Look for what ended it: dmesg on the node, `kubectl describe pod`, and the last lines of its "
    "own log.",
    kind="worker_died",
)
CAUSES.add_kind(
    "dataloader",
    "A DataLoader's worker failed.",
    "Set num_workers=0 to see the loader's own error, and check the host's memory.",
    kind="dataloader",
)
CAUSES.add(
    "kernel_not_for_this_gpu",
    "vLLM chose a kernel that is not made for this GPU.",
    r"""\b(only|requires?|unsupported|not supported on) .{0,40}\b(sm.?\d\d|compute capability|gfx\d)
    \b(sm.?\d\d|gfx\d)\w* .{0,30}(not |un)supported|unsupported (cuda |device )?arch(itecture)?\b
    only supported on (hopper|blackwell|ampere)""",
    "Upgrade vLLM, which may choose better for this GPU. Otherwise choose another kernel backend "
    "or quantization, or use a GPU of the kind that the message names.",
    vague=True,
)
CAUSES.add(
    "mixed_dtypes",
    "An operation was given a dtype that it does not take.",
    r"""expected scalar type \w+ but found|(must|to) have the same dtype
    not implemented for '(Half|BFloat16|Float8)""",
    "Try another --dtype{dtype:now}: bfloat16, or half on a GPU that lacks it.",
    vague=True,
)
CAUSES.add(
    "unknown_value",
    "A setting has a value that this vLLM does not know.",
    r"""(valid|available|supported) (options|values|choices)( are)?: (?P<choices>[^.]{1,200})
    (must be|expected) one of:? (?P<choices>[^.]{1,200})""",
    "Give it one of those that the message lists: {choices}.",
    "If the value comes from the model's config, upgrade vLLM.",
    stages=BEFORE_SERVING,
)
CAUSES.add(
    "invalid_setting",
    "vLLM refused one of its settings.",
    r"""validation errors? for (?P<section>\w+Config)""",
    "Change the setting of {section} that the message names. Its flag has the same name, with "
    "dashes.",
    vague=True,
)
