"""Finding and downloading the model."""

from vllm_probe.crash.causes.cause import Causes

_HUB = "huggingface_hub|modelscope"

CAUSES = Causes()
CAUSES.add(
    "gated_model",
    "The model is gated, and the server has no token that gives access to it.",
    r"""gated repo|GatedRepoError|access to model \S+ is restricted|awaiting a review from the repo
    enable access to public gated""",
    "Accept the licence on the model's Hugging Face page, and set HF_TOKEN to a token of that "
    "account. With Docker, pass it with `-e HF_TOKEN`.",
)
CAUSES.add(
    "hub_token_invalid",
    "Hugging Face refused the token.",
    r"""invalid (user token|credentials in authorization)|access token .{0,80}is expired""",
    "Set HF_TOKEN to a valid token, or unset it for a public model.",
)
CAUSES.add(
    "hub_rate_limit",
    "Hugging Face is limiting this address's requests.",
    r"""429 (client error|too many requests)|HfHubHTTPError: .{0,20}\b429\b""",
    "Set HF_TOKEN, or download the model once and start with HF_HUB_OFFLINE=1.",
)
CAUSES.add(
    "hub_server_error",
    "The model hub, or a proxy before it, answered with an error of its own.",
    r"""(5\d\d server error|server error '5\d\d).{0,100}(huggingface|hf\.co|hf-mirror|modelscope)
    HfHubHTTPError: .{0,20}\b5\d\d\b""",
    "Start it again in a few minutes. If the model is in the local cache, set HF_HUB_OFFLINE=1, "
    "and the hub is not asked at all.",
)
CAUSES.also(r"5\d\d server error|server error '5\d\d", frame=_HUB)
CAUSES.add(
    "hub_certificate",
    "The download's TLS certificate is not trusted, as behind a company's proxy.",
    r"""CERTIFICATE_VERIFY_FAILED""",
    "Point SSL_CERT_FILE and REQUESTS_CA_BUNDLE at the proxy's CA certificate, or download the "
    "model elsewhere and serve it from a local folder.",
)
CAUSES.add(
    "tokenizer_data_download",
    "gpt-oss downloads its vocabulary apart from the model, and has no sound copy.",
    r"""error downloading or loading vocab file|invalid tiktoken vocab file""",
    "Download o200k_base.tiktoken and cl100k_base.tiktoken, and set TIKTOKEN_ENCODINGS_BASE to "
    "their folder.",
)
CAUSES.add(
    "hub_offline",
    "Offline mode is on, and the model is not in the local cache.",
    r"""OfflineModeIsEnabled|offline mode is enabled|outgoing traffic has been disabled""",
    "Unset HF_HUB_OFFLINE for the first start, or point HF_HOME at a cache that has the model, or "
    "give a local folder in place of its name.",
)
CAUSES.add(
    "hub_unreachable",
    "The model is not cached, and Hugging Face could not be reached.",
    r"""couldn't connect to 'https?://|LocalEntryNotFoundError
    an error happened while trying to locate
    host='[\w.-]{0,60}(huggingface|hf-mirror|hf\.co|modelscope)|CAS service error
    hf_transfer
    IncompleteRead|consistency check failed""",
    "Check the server's network, DNS and proxy (HTTPS_PROXY), or set HF_ENDPOINT to a mirror. Or "
    "download the model elsewhere, and give its local folder. If you meant a local folder, check "
    "its path.",
)
CAUSES.also(
    r"""connect(ion)?.?(error|timeout|refused)|name resolution|name or service not known
    timed out""",
    frame="huggingface_hub",
)
CAUSES.add(
    "gguf_unsupported",
    "This GGUF model cannot be loaded.",
    r"""gguf model with architecture|unknown gguf model_type|failed to map gguf
    \.gguf' is not a valid json""",
    "Serve the model's safetensors release, such as an AWQ or FP8 one. For GGUF, upgrade vLLM and "
    "transformers, and pass the base model as --tokenizer.",
)
CAUSES.add(
    "remote_code",
    "The model has code of its own, which the server is not allowed to run.",
    r"""contains custom code|requires you to execute the \w+ file
    is a custom (model|tokenizer) not yet
    pass the argument .trust_remote_code""",
    "If you trust its publisher, pass --trust-remote-code.",
)
CAUSES.add(
    "revision_not_found",
    "The model has no such revision.",
    r"""RevisionNotFoundError|is not a valid git identifier|invalid rev id""",
    "Correct --revision, or leave it out.",
)
CAUSES.add(
    "model_not_found",
    "There is no model at that path or under that name.",
    r"""repo id must (be in the form|use alphanumeric)|can't load the configuration of
    RepositoryNotFoundError|is not a local folder and is not a valid|invalid repository id or local
    does not appear to have a file named config\.json|no supported config format found
    could not detect config format|incorrect path_or_model_id|unrecognized model in """,
    "For a folder, check that the path exists where the server runs, which in a container takes a "
    "mount, and that config.json lies directly in it.",
    "For a name on Hugging Face, check its spelling, and set HF_TOKEN if it is private.",
)
CAUSES.add(
    "hub_refused",
    "The model hub refused the request.",
    r"""\b40[13] (client error|forbidden|unauthorized)""",
    "Set HF_TOKEN to a token that may read this model, and check the model's name. Behind a proxy "
    "or a mirror, check HTTPS_PROXY and HF_ENDPOINT.",
    frame=_HUB,
)
CAUSES.add(
    "hub_file_missing",
    "The model hub does not have the model, or one of its files.",
    r"""\b404 (client error|not found)""",
    "Check the model's name and --revision, and that its repository has the file in the message.",
    frame=_HUB,
)
CAUSES.add(
    "damaged_model_files",
    "A file of the model is cut short or damaged.",
    r"""error while deserializing header|HeaderTooLarge|MetadataIncomplete|InvalidHeader
    PytorchStreamReader failed|invalid load key|is not a valid json file
    weight files referenced in index but missing
    no such file or directory: "?'?\S{1,300}\.safetensors""",
    "Download the model again (`hf download --force-download`). After a git clone, run `git lfs "
    "pull`: the files may be only pointers.",
)
# The text of a git-lfs pointer reads as a header of many terabytes.
CAUSES.also(r"^MemoryError|^OverflowError|DecodeError", frame=r"in \w*safetensors")
CAUSES.add(
    "no_weights",
    "The model's folder has no weights that vLLM can read.",
    r"""cannot find any model weights""",
    "Check that the download finished, and that the folder has .safetensors or .bin files. A LoRA "
    "adapter needs its base model.",
)
