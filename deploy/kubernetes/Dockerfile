# From the repository's root:
#   docker build -f deploy/kubernetes/Dockerfile -t vllm-with-probe .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}
COPY pyproject.toml README.md /tmp/vllm-probe/
COPY vllm_probe /tmp/vllm-probe/vllm_probe
RUN python3 -m pip install --no-cache-dir /tmp/vllm-probe && rm -r /tmp/vllm-probe
