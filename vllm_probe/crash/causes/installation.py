"""The command line, the installation and the driver."""

from vllm_probe.crash.causes.advice import FRESH_INSTALL
from vllm_probe.crash.causes.cause import Causes

_NEWER_DRIVER = (
    "Upgrade the NVIDIA driver: `nvidia-smi` must show a CUDA version at least that of "
    "`torch.version.cuda`. Or install a vLLM built for an older CUDA. On a data-centre GPU, "
    "NVIDIA's cuda-compat package also works."
)

CAUSES = Causes()
CAUSES.add(
    "unknown_option",
    "This vLLM does not have one of the options that it was given.",
    r"""unrecognized arguments: (?P<option>.{1,120})
    EngineArgs\.__init__\(\) got an unexpected keyword argument '(?P<option>\w+)'""",
    "Remove or correct {option}. `vllm serve --help` lists this version's options, and releases "
    "rename some.",
    "The vllm/vllm-openai image runs the server itself, so give it only the options.",
)
CAUSES.add(
    "bad_option",
    "An option on the command line has a value that vLLM does not take.",
    r"""\berror: (argument |ambiguous option|the following arguments are required)
    invalid tool call parser|reasoning parser .{1,60} not found|invalid reasoning parser
    --enable-auto-tool-choice requires|provide the model as a positional argument
    limit_mm_per_prompt.? is only supported for multimodal
    supplied chat template .{0,400}(doesn't exist|failed to be opened)""",
    "Correct it as the message says. Put a JSON value in single quotes, and see `vllm serve "
    "--help`.",
)
CAUSES.add(
    "not_installed",
    "vLLM is not installed where this command looks for it.",
    r"""\bvllm\W?: ((command )?not found|no such file)|command not found: vllm
    no module named '?vllm(\.entrypoints\S*)?'?\)?( |$)
    "vllm[^"]{0,200}": executable file not found""",
    "Activate the environment that has it, or run `pip install vllm`.",
)
CAUSES.add(
    "wrong_cpu_architecture",
    "The image or a library was built for another kind of CPU.",
    r"""exec format error|illegal instruction(?! was)|SIGILL""",
    "Use a build for this machine: x86-64 or Arm, and with only the instructions that `lscpu` "
    "lists.",
)
CAUSES.also("", signals=(4,))
CAUSES.add(
    "windows",
    "vLLM does not run on Windows itself.",
    r"""no module named '(resource|fcntl)'|uvloop does not support windows""",
    "Run it in WSL 2, or in the vllm/vllm-openai image.",
)
CAUSES.add(
    "python_too_old",
    "This Python is older than vLLM or one of its libraries needs.",
    r"""'(type|ABCMeta)' object is not subscriptable|unsupported operand type\(s\) for \|: '
    'staticmethod' object is not callable|zip\(\) takes no keyword
    type '[\w.]+' is not subscriptable""",
    "Make the environment again with Python 3.12.",
)
CAUSES.add(
    "user_has_no_name",
    "The container's user is not in /etc/passwd, and torch asks for its name.",
    r"""getpwuid\(\): uid not found|no username set in the environment""",
    "Set USER to any name, and HOME to a writable folder.",
)
CAUSES.add(
    "no_pinned_memory",
    "vLLM needs pinned host memory, which it does not use under WSL.",
    r"""UVA is not available|requires uva""",
    "On WSL 2, set VLLM_WSL2_ENABLE_PIN_MEMORY=1.",
    "Set VLLM_USE_V2_MODEL_RUNNER=0: the older runner does without it.",
    "Upgrade vLLM, or run it on Linux itself.",
    "Leave out --cpu-offload-gb if it is set.",
)
CAUSES.add(
    "source_shadows_package",
    "Python imports a folder or file called vllm in place of the installed package.",
    r"""cannot import name '\w+' from (partially initialized module )?'vllm' \((unknown|most likely)
    'vllm' is not a package|module 'vllm' has no attribute""",
    "Run it from another directory, or rename that folder or your vllm.py.",
)
CAUSES.add(
    "no_gpu",
    "No GPU is visible to vLLM.",
    r"""failed to infer device type|device string must not be empty|no (cuda|hip) gpus are available
    no nvidia driver|no cuda-capable device|NVMLError_(LibraryNotFound|DriverNotLoaded)
    lib(cuda|nvidia-ml)\.so(\.1)?: cannot open|nvml shared library not found|0 active drivers
    could not select device driver|unknown or invalid runtime name: nvidia|UnspecifiedPlatform""",
    "{nvidia}`nvidia-smi` must work in the same place. With Docker, pass `--gpus all` and install "
    "the NVIDIA Container Toolkit; in a pod, ask for nvidia.com/gpu; under Slurm, run on a GPU "
    "node. Check that CUDA_VISIBLE_DEVICES is not empty.",
    "{rocm}`rocminfo` must list the GPU in the same place. With Docker, pass `--device /dev/kfd "
    "--device /dev/dri --group-add video`. Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES.",
    "On a CPU or an AMD GPU, install vLLM's build for that: the default one needs an NVIDIA GPU.",
)
CAUSES.add(
    "cpu_only_torch",
    "This torch was not built for the kind of GPU that this vLLM was.",
    r"""not compiled with cuda|could not run 'aten::.{0,60}from the 'CUDA' backend
    libtorch_(cuda|hip)\w*\.so: cannot open""",
    *FRESH_INSTALL,
)
CAUSES.add(
    "wrong_cuda_build",
    "vLLM, or a library of its, was built for a CUDA version that is not installed.",
    r"""(?P<library>lib(cu(?!da\.)|nv(?!idia)|nccl|amdhip|hip|roc)\w*\.so[.\d]*): cannot""",
    "It needs {library}. Install the vLLM wheel for the same CUDA as your torch "
    "(`python -c 'import torch; print(torch.version.cuda)'`).",
    *FRESH_INSTALL,
)
CAUSES.add(
    "other_cuda_libraries",
    "CUDA libraries of another version are loaded in place of torch's own.",
    r"""undefined symbol: (__nvJitLink|nccl[A-Z]|cublas|cudnn|cudaGraph|cuda[A-Z])""",
    "Take other CUDA and NCCL folders out of LD_LIBRARY_PATH and LD_PRELOAD.",
    *FRESH_INSTALL,
)
CAUSES.add(
    "built_for_another_torch",
    "A compiled extension was built for another version of torch.",
    r"""(?P<library>[\w.-]{1,80}\.so): undefined symbol|undefined symbol
    operator (?P<library>torch\w+)::\w+ does not exist|compiled with different cuda
    could not load this library: \S{0,300}libtorch""",
    "Reinstall the package that has {library} for the torch that is installed, or uninstall it if "
    "it is flash-attn, which vLLM does not need.",
    *FRESH_INSTALL,
)
CAUSES.add(
    "kernels_not_loaded",
    "vLLM's compiled kernels are missing, or did not load.",
    r"""no module named '?vllm\.(_C|_moe_C|_core_C|vllm_flash_attn)
    '_OpNamespace' '_\w*C\w*' object has no
    could not run '_\w*C\w*::""",
    "Do not run it from a checkout of vLLM that has not been built. If the log has an earlier "
    "`Failed to import from vllm._C`, that line says why. A wheel for another platform lacks them "
    "too.",
    *FRESH_INSTALL,
)
CAUSES.add(
    "old_system_libraries",
    "The system's C or C++ library is older than the wheel needs.",
    r"""(GLIBC|GLIBCXX|CXXABI)_[\d.]+'? not found""",
    "Use a newer Linux or the vllm/vllm-openai image, or build vLLM here. In conda, update "
    "libstdcxx-ng.",
)
CAUSES.add(
    "missing_system_library",
    "A system library is missing.",
    r"""(?P<library>lib[\w+-]{1,60}\.so[.\d]*): cannot open shared""",
    "Install the system package that has {library}, or add its folder to LD_LIBRARY_PATH.",
)
CAUSES.add(
    "driver_mismatch",
    "The NVIDIA driver's kernel module and its libraries are of different versions.",
    r"""driver/library version mismatch|LibRmVersionMismatch|error 80[34]\b
    unsupported display driver|forward compatibility was attempted""",
    "If the driver was just upgraded, reboot the node. In a container, take /usr/local/cuda/compat "
    "out of the library path, so that the host's libcuda is used, or upgrade the host's driver.",
)
CAUSES.add(
    "driver_too_old",
    "The NVIDIA driver is older than the CUDA that this vLLM was built with.",
    r"""unsupported toolchain|driver on your system is too old|driver version is insufficient
    unsatisfied condition: cuda>=|UnsupportedPtxVersion|unsupported \.version|unsupported ptx""",
    _NEWER_DRIVER,
)
CAUSES.add(
    "driver_too_old_for_triton",
    "Triton compiled a kernel with a newer CUDA than the driver can load.",
    r"""kernel image is invalid""",
    _NEWER_DRIVER,
    "Or set TRITON_PTXAS_PATH to the ptxas of a toolkit that matches the driver, and delete "
    "~/.triton.",
)
CAUSES.add(
    "ptxas_too_old",
    "The ptxas that compiles kernels here does not know this GPU.",
    r"""is not defined for option 'gpu-name'""",
    "Set TRITON_PTXAS_PATH to the ptxas of a CUDA toolkit that knows it, such as "
    "/usr/local/cuda/bin/ptxas, or upgrade torch and Triton.",
)
CAUSES.add(
    "gpu_not_in_build",
    "This build has no kernels for this GPU.",
    r"""no kernel image is available|invalid device function|hipErrorNoBinaryForGpu
    is not compatible with the current pytorch|invalid kernel file
    unsupported gpu architecture|no compiled cutlass_\w+ for""",
    "{nvidia}For a new card, upgrade vLLM and torch to builds for its CUDA: Blackwell needs 12.8 "
    "or later. For an old one, use an older vLLM, or build it with the card in "
    "TORCH_CUDA_ARCH_LIST.",
    "{rocm}Use a build of vLLM and torch for the gfx target that `rocminfo` shows, or build them "
    "with it in PYTORCH_ROCM_ARCH. Check HSA_OVERRIDE_GFX_VERSION if it is set.",
    "Check that vLLM and torch are the builds for this kind of device.",
)
CAUSES.add(
    "gpu_too_old_for_triton",
    "A Triton kernel cannot be compiled for a GPU this old.",
    r"""layout conversion is only supported on ampere|unsupported conversion from b?f16 to b?f16
    computeCapability not supported|too old to be supported by the triton""",
    "Use an Ampere or later GPU, or an older vLLM with prefix caching and chunked prefill off, "
    "since those use this kernel.",
)
CAUSES.add(
    "fabric_manager",
    "The GPUs' NVSwitch fabric is not ready.",
    r"""system not yet initialized|error 802\b|failed to bind nvlink sharp""",
    "Start nvidia-fabricmanager on the host, in the same version as the driver, and restart vLLM.",
)
CAUSES.add(
    "gpu_unusable",
    "The GPU's runtime could not start on it.",
    r"""busy or unavailable|resources are busy|cuda unknown error|cuda driver initialization failed
    NVMLError_(Unknown|NoPermission)|failed to initialize nvml""",
    "See in `{monitor}` whether another process has the GPU in exclusive mode. If that fails too, "
    "restart the container, and then reload the driver or reboot.",
)
CAUSES.add(
    "cuda_before_fork",
    "CUDA was in use before vLLM forked its workers.",
    r"""cannot re-initialize \w+ in forked subprocess""",
    "Set VLLM_WORKER_MULTIPROC_METHOD=spawn, and put a script's code under "
    '`if __name__ == "__main__":`. Or do not touch CUDA before making the LLM.',
)
CAUSES.add(
    "no_main_guard",
    "Each worker runs the script again as it starts.",
    r"""finished its bootstrapping phase|start a new process before the current""",
    'Put the script\'s code under `if __name__ == "__main__":`.',
)
CAUSES.add(
    "daemon_parent",
    "vLLM was started from a daemon process, which may not have children.",
    r"""daemonic processes are not allowed""",
    "Start it from a process that is no daemon, and so not from a multiprocessing.Pool or a Celery "
    "prefork worker.",
)
