"""Packages that are missing, or whose versions do not fit together."""

from vllm_probe.crash.causes.advice import FRESH_INSTALL, TEXT_ONLY
from vllm_probe.crash.causes.cause import Causes
from vllm_probe.crash.stages import BEFORE_SERVING

_ENCODER_WEIGHT = (
    r"'(model\.|thinker\.)?(visual|vision|audio|multi_modal|embed_[av]|mlp1)[\w.]{1,200}'"
)

CAUSES = Causes()
CAUSES.add(
    "missing_package",
    "A Python package that the server needs is not installed.",
    r"""no module named '?(?P<package>\w+)
    no package metadata was found for (?P<package>[\w-]+)
    please install (?P<package>[\w\[\]>=.-]+\w\]?)
    requires the (?P<package>\w+) library but
    requires the following packages that were not found in your environment: (?P<package>\w+)""",
    "Install the package that provides {package} in vLLM's environment. If it is installed, its "
    "version does not fit this vLLM: `pip check` shows that.",
)
CAUSES.add(
    "config_against_versions",
    "The model's config is not what this vLLM and this transformers expect.",
    r"""Config' object has no attribute|'dict' object has no attribute 'model_type'
    ^KeyError: '(type|factor|rope_type|rope_theta)'|unknown rope scaling type
    rope_(scaling|parameters)\W.{0,40}(should|must) have|unrecognized keys in .rope
    found conflicts between 'rope_type|text_config extracted from the model config does not""",
    "Install the versions of vLLM and transformers that the model's card asks for. Usually that "
    "means upgrading both together, since each vLLM needs the transformers that it was released "
    "with.",
    "If the model was saved by another major version of transformers, or is an old download, get "
    "its config and tokenizer files again from the base model.",
)
CAUSES.add(
    "package_versions",
    "The installed packages' versions do not fit together.",
    r"""cannot import name|is already used by a transformers config|numpy\.dtype size changed
    has no attribute '?all_special_tokens_extended|numpy\.core\.multiarray failed
    _ARRAY_API not found
    module '(torch|triton|transformers|numpy|flashinfer|pynvml|ray|vllm)[\w.]*' has no attribute
    type object '\w+' has no attribute|'\w*(Tokenizer|Processor)\w*' object has no attribute
    is required for a normal functioning|could not import module '\w+'|needs numpy
    compiled using numpy 1|protobuf .{0,20}(gencode|runtime)|descriptors cannot be created
    version \(\S+\) does not match""",
    "Put back the versions that this vLLM was released with: `pip check` lists those that differ, "
    "and transformers is the usual one. Or upgrade vLLM to match them. A hardware plugin must be "
    "the release made for this vLLM.",
    *FRESH_INSTALL,
)
CAUSES.also(
    r"""got an unexpected keyword argument|missing \d+ required positional argument
    positional arguments? but \d+ (was|were) given|incompatible (constructor|function) arguments""",
    stages=BEFORE_SERVING,
)
CAUSES.add(
    "media_weights_missing",
    "The checkpoint has no weights for the model's image or audio encoder.",
    # Every name in the list, which may be cut short, is an encoder's.
    rf"""from checkpoint: [{{\[]({_ENCODER_WEIGHT}(, )?){{1,200}}([}}\]]|'?[\w.]*$)""",
    *TEXT_ONLY,
    "For images or audio, use a checkpoint that has the encoder, such as the base model's.",
)
CAUSES.add(
    "weights_mismatch",
    "The checkpoint's weights do not match the model that vLLM built from its config.",
    r"""no module or parameter named|weights were not initialized from checkpoint
    attempted to load weight .{0,100} into parameter""",
    "{moe_backend:set}If those are experts' weights, leave out --moe-backend{moe_backend:now}.",
    "Upgrade vLLM: the checkpoint may be newer, or quantized in a way that this version does not "
    "know. If you made or merged it, check that its config.json belongs to its weights.",
)
CAUSES.also(
    r"""^KeyError|^AssertionError|size of tensor a|exceeds dimension size
    is invalid for input of size""",
    frame=r"load_weights|weight_loader|load_\w+_weight",
)
CAUSES.add(
    "tokenizer_not_loaded",
    "The model's tokenizer could not be loaded.",
    r"""can't load tokenizer for|couldn't instantiate the backend tokenizer
    failed to load the tokenizer
    can't load (image processor|feature extractor|video processor) for""",
    "Check that the model's folder has its tokenizer and processor files, or pass the base model "
    "as --tokenizer. Some need the sentencepiece or tiktoken package.",
)
CAUSES.add(
    "damaged_json",
    "A JSON file that the server reads as it starts is not valid.",
    r"""JSONDecodeError""",
    "Check the model's .json files with `python -m json.tool`, above all any that was edited, and "
    "download a damaged one again.",
    stages=("arguments", "download", "workers", "weights"),
    frame=r"json/decoder",
)
