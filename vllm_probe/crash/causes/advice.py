"""Advice that causes in several files give."""

FRESH_INSTALL = (
    "{nvidia}Install vLLM in a new, empty environment and let it choose torch (`uv pip install "
    "vllm --torch-backend=auto`), or use the vllm/vllm-openai image.",
    "{not_nvidia}Install vLLM's build for this hardware in a new, empty environment, or use its "
    "image for this hardware. The default build is for NVIDIA's GPUs.",
)
INTERFACE = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that the nodes share (see "
    "`ip addr`), and VLLM_HOST_IP to each node's address on it. On one node, use lo and 127.0.0.1."
)
NO_PEER_TO_PEER = (
    "With several GPUs, try NCCL_P2P_DISABLE=1 with --disable-custom-all-reduce. If that helps, "
    "ACS or the IOMMU blocks copies between the GPUs. `vllm-probe nccl-check` tests the links."
)
MORE_HOST_MEMORY = (
    "Raise the memory limit of the container or job (Docker's `--memory`, a pod's limits, Slurm's "
    "`--mem`), or free memory on the host."
)
EAGER = (
    "{enforce_eager:unset}Try --enforce-eager, which skips torch.compile and CUDA graphs, and "
    "decodes more slowly."
)
OTHER_ATTENTION = (
    "{attention_backend:set}Leave out --attention-backend{attention_backend:now}, so that vLLM "
    "chooses.",
    "{attention_backend:unset}Try another --attention-backend, such as TRITON_ATTN.",
    "Unset VLLM_ATTENTION_BACKEND so that vLLM chooses, or set it to another backend.",
)
TEXT_ONLY = (
    "If you send only text, pass --language-model-only.",
    "Set --limit-mm-per-prompt to 0 for each kind of media that you do not send.",
)
EVERY_NODE = "Check that vLLM has been started on every node, and that no firewall is between them."
