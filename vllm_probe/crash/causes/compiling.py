"""Kernels or models that could not be compiled."""

from vllm_probe.crash.causes.advice import EAGER
from vllm_probe.crash.causes.cause import Causes

_NO_FLASHINFER = (
    "{nvidia}To do without FlashInfer's kernels, set VLLM_USE_FLASHINFER_SAMPLER=0, and choose "
    "another attention backend if FlashInfer is the one in use."
)

CAUSES = Causes()
CAUSES.add(
    "no_cuda_toolkit",
    "A kernel must be compiled here, and the CUDA toolkit is missing.",
    r"""could not find nvcc|nvcc: (command )?not found|(directory|denied): '\S{0,200}nvcc'
    CUDA_HOME (environment variable )?is not set|nvcc: no such file
    (cuda\w*|cublas\w*|curand\w*|nvrtc)\.h: no such file|cannot find -l(cudart|nvrtc)""",
    "Install the CUDA toolkit in the version of `torch.version.cuda`, and set CUDA_HOME to it. Or "
    "use the vllm/vllm-openai image.",
    _NO_FLASHINFER,
    vague=True,
)
CAUSES.add(
    "no_c_compiler",
    "Triton or Inductor must compile C code here, and a tool for that is missing.",
    r"""failed to find c compiler|no working c\+\+ compiler|InvalidCxxCompiler
    python\.h: no such file
    (directory|denied): '\S{0,100}(gcc|g\+\+|cc|ninja)'|ninja is required
    cannot find -lcuda\b
    libcuda\.so cannot found|\b(gcc|cc|clang)'.{0,1500}non-zero exit""",
    "Install a compiler, Python's headers and ninja: `apt install build-essential python3-dev "
    "ninja-build`, or set CC and CXX to ones that you have. If -lcuda is not found, add the folder "
    "of libcuda.so to LIBRARY_PATH.",
    "{cpu}--enforce-eager skips compiling, and is slower.",
)
CAUSES.add(
    "kernel_build_failed",
    "A kernel failed to build from its source.",
    r"""ninja build failed|ninja: build stopped|error building extension
    'ninja'.{0,400}non-zero exit|no supported cuda architectures""",
    "{nvidia}Check that `nvcc --version` matches `torch.version.cuda` and knows this GPU, and "
    "delete ~/.cache/flashinfer.",
    "{rocm}Check that `hipcc --version` matches `torch.version.hip` and knows this GPU, or set "
    "VLLM_ROCM_USE_AITER=0.",
    "If a compiler was killed, set MAX_JOBS=4.",
    _NO_FLASHINFER,
)
CAUSES.add(
    "kernel_too_large",
    "A Triton kernel needs more shared memory than this GPU has.",
    r"""out of resource: shared memory""",
    "Upgrade vLLM, which may have a configuration for this GPU. Otherwise avoid that kernel: use "
    "another attention backend or quantization, and --dtype half in place of float32.",
)
CAUSES.add(
    "compile_cache_damaged",
    "A file in the compile cache is damaged, or another process changed it.",
    r"""FileNotFoundError|JSONDecodeError|UnpicklingError|EOFError|stale file handle|checksum
    file too short|bytes object is corrupted""",
    "Delete ~/.cache/vllm/torch_compile_cache and ~/.triton. If servers share a home directory, "
    "give each its own VLLM_CACHE_ROOT and TRITON_CACHE_DIR on a local disk.",
    frame=r"triton/(runtime|compiler)|_inductor/|vllm/compilation/",
)
CAUSES.add_kind(
    "compile_failed",
    "torch.compile or Triton could not compile the model.",
    EAGER,
    "Delete ~/.cache/vllm/torch_compile_cache and ~/.triton, and check that torch and Triton are "
    "the versions that this vLLM installs.",
    kind="compile",
    vague=True,
)
