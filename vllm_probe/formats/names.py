"""The names that records give to phases, graph modes and regions.

The timing core imports this, so it needs nothing but the standard library.
"""

# `all_reduce_check` is watched like a forward, but makes no record.
PHASES = ("prefill", "decode", "mixed", "startup", "dummy", "unknown", "all_reduce_check")
SERVING_PHASES = PHASES[:3]
GRAPH_MODES = (None, "none", "piecewise", "full")

EXECUTE = "step.execute"
SAMPLE = "step.sample"
MODEL = "model.forward"
ALWAYS_TIMED = (EXECUTE, SAMPLE, MODEL)

# These are timed in every step that has them.
ENCODER, LORA_READ, LORA_COPY, KV_TRANSFER = FEATURE_REGIONS = (
    "model.encoder",
    "lora.read",
    "lora.copy",
    "kv.transfer",
)
LOGITS, DRAFT = "model.logits", "spec.draft"

ATTENTION_KERNEL = "full_attn.attention"
ALL_REDUCE = "tp.all_reduce"
ATTENTION, LINEAR_ATTENTION, MLP, MOE = BLOCKS = (
    "layer.full_attn",
    "layer.gdn",
    "layer.mlp",
    "layer.moe",
)
# Both norms of a layer, where they cannot be told apart.
NORMS = "layer.norms"
EMBED, FINAL_NORM = "model.embed", "model.final_norm"
