"""A request's own error. The server goes on."""

from vllm_probe.crash.causes.cause import Causes

CAUSES = Causes()
CAUSES.add(
    "no_chat_template",
    "The model has no chat template, so chat requests cannot be served.",
    r"""must provide a chat template|chat.template is not set|chat template resolution""",
    "Pass one with --chat-template FILE, or serve the model's instruct version. /v1/completions "
    "needs none.",
    kind="refused",
)
CAUSES.add(
    "request_too_long",
    "The requests are longer than the server's context.",
    r"""maximum context length is|longer than the maximum model length|is too long and exceeds limit
    max_tokens must be at least 1, got -|'max_tokens' or 'max_completion_tokens' is too large""",
    "Raise --max-model-len{max_model_len:now}, or send shorter prompts and a lower max_tokens.",
    kind="refused",
)
CAUSES.add(
    "tools_not_enabled",
    "The requests use tools, which the server was not started for.",
    r"""tool choice requires|requires .{0,40}--tool-call-parser""",
    "Start it with --enable-auto-tool-choice, and the model's --tool-call-parser.",
    kind="refused",
)
CAUSES.add(
    "too_many_media_items",
    "The requests have more images or other media than the server allows.",
    r"""at most \d+ \w+\(s\) may be provided|is not a multimodal model""",
    "Raise --limit-mm-per-prompt, with a model that takes that kind of input.",
    kind="refused",
)
CAUSES.add(
    "fastapi_too_new",
    "The installed FastAPI is newer than vLLM's metrics middleware can work with.",
    r"""'_IncludedRouter' object has no attribute""",
    "Run `pip install 'fastapi<0.137'`, or upgrade vLLM.",
    kind="refused",
)
CAUSES.add(
    "wrong_api_key",
    "The requests lack the server's API key.",
    r"""^HTTP 401\b""",
    "Send `Authorization: Bearer KEY`, with the key of --api-key or VLLM_API_KEY.",
    kind="refused",
)
CAUSES.add(
    "unknown_model_or_route",
    "The requests name a model or a path that the server does not have.",
    r"""^HTTP 40[45]\b|the model .{1,200} does not exist""",
    "The request's `model` must be one that /v1/models lists; --served-model-name changes those. "
    "The client's base URL must end in /v1.",
    kind="refused",
)
CAUSES.add_kind("refused", "The log does not name a known reason.", kind="refused")
