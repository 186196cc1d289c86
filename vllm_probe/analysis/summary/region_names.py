"""What each region is, in an operator's words."""

_NAMES = {
    "step.execute": "preparing the batch",
    "step.sample": "sampling",
    "model.forward": "the model",
    "model.embed": "the embedding",
    "model.final_norm": "the final norm",
    "model.logits": "the output head",
    "layer.input_norm": "the norms before attention",
    "layer.post_attn_norm": "the norms after attention",
    "layer.norms": "the norms",
    "layer.full_attn": "the attention layers",
    "layer.gdn": "the linear-attention layers",
    "layer.mlp": "the feed-forward (MLP) layers",
    "layer.moe": "the mixture-of-experts (MoE) layers",
    "full_attn.attention": "the attention kernel",
    "tp.all_reduce": "the all-reduce between ranks",
    "comm.other": "other transfers between ranks",
    "spec.draft": "drafting tokens",
    "model.encoder": "encoding images, video or audio",
    "lora.read": "reading LoRA adapters",
    "lora.copy": "copying LoRA adapters into their slots",
    "kv.transfer": "loading and saving remote KV cache",
    "unclassified": "what fits no region",
}


def region_name(region: str) -> str:
    """Such as "the output head (`model.logits`)". A hand-placed timer has only its own name."""
    words = _NAMES.get(region)
    return f"{words} (`{region}`)" if words else f"`{region}`"


def region_words(region: str) -> str:
    return _NAMES.get(region, region)


def is_known_region(region: str) -> bool:
    return region in _NAMES
