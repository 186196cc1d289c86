"""The V0 engine of vLLM 0.6.3 and its forks, with the GPU or the CPU runner."""

from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters import worker as any_worker
from vllm_probe.adapters.batch import batch_fields
from vllm_probe.adapters.patches import PATCHES, Patches
from vllm_probe.adapters.steps import wrap_whole_step
from vllm_probe.agent.recorder import Recorder
from vllm_probe.timing.ring import Batch
from vllm_probe.timing.steps import Call


def _describe(arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Batch | None:
    args, kwargs = arguments
    model_input = args[0] if args else kwargs["model_input"]
    attention = model_input.attn_metadata
    if attention is None:
        return None
    prefills, prefill_tokens = attention.num_prefills, attention.num_prefill_tokens
    # Only the attention metadata reaches every rank. For a graph it is padded, with length 1.
    lengths = list(attention.seq_lens or ())
    decoding = [length - 1 for length in lengths[prefills:] if length > 1]
    # A prompt starts from nothing, unless chunked prefill or the prefix cache is on; and then
    # only the driver knows how far it has come.
    queries = getattr(model_input, "query_lens", None) or lengths
    chunks = [(new, length - new) for length, new in zip(lengths[:prefills], queries, strict=False)]
    contexts = decoding + [context for _, context in chunks]
    decodes = len(decoding) if lengths else attention.num_decode_tokens
    if lengths and sum(queries[:prefills]) == prefill_tokens:
        return Batch._make(batch_fields(prefill_tokens + decodes, contexts, chunks))
    phase = "mixed" if prefill_tokens and decodes else "prefill" if prefill_tokens else "decode"
    return Batch(phase, prefills + decodes, prefill_tokens, decodes, max(contexts, default=0))


def _wrap_steps(worker: Any, recorder: Recorder, patches: Patches) -> None:
    """On the runner: in the worker's method, other ranks wait for the driver's next broadcast."""
    wrap = partial(wrap_whole_step, recorder, _describe)
    patches.apply(table.V0_EXECUTE_STEP, wrap, worker.model_runner)


def _wrap_init_device(init_device: Call) -> Call:
    @wraps(init_device)
    def attaching_init_device(self: Any) -> Any:
        original = partial(init_device, self)
        return any_worker.init_device(self, original, _wrap_steps, table.V0_STARTUP_PHASES)

    return attaching_init_device


def _wrap_new(new: Call) -> Any:
    """A spawned worker loads plugins inside the function that then imports and builds its class,
    so the base class's constructor is the first seam left."""

    def attaching_new(cls: type, *args: Any, **kwargs: Any) -> Any:
        PATCHES.apply(table.V0_INIT_DEVICE, _wrap_init_device, cls)
        return new(cls)

    return staticmethod(attaching_new)


WRAPPERS = [(table.V0_NEW_WORKER, _wrap_new)]
