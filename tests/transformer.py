"""A Llama-shaped model laid out as vLLM's are, in torch alone."""

import torch
from torch import nn
from torch.nn import functional


class RMSNorm(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x, residual):
        residual = x + residual
        return functional.rms_norm(residual, self.weight.shape, self.weight), residual


class Kernel:
    def forward(self, query, keys):
        return functional.scaled_dot_product_attention(query, keys, keys)


class Attention(nn.Module):
    use_direct_call = False

    def __init__(self, heads, context):
        super().__init__()
        self.impl = Kernel()
        self.register_buffer("keys", torch.randn(1, heads, context, 128))

    def forward(self, query):
        heads = query.view(1, len(query), -1, 128).transpose(1, 2)
        return self.impl.forward(heads, self.keys).transpose(1, 2).reshape(query.shape)


class SelfAttention(nn.Module):
    def __init__(self, hidden, context):
        super().__init__()
        self.q_proj = nn.Linear(hidden, hidden, bias=False)
        self.attn = Attention(hidden // 128, context)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x):
        return self.o_proj(self.attn(self.q_proj(x)))


class MLP(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, hidden * 7, bias=False)
        self.down_proj = nn.Linear(hidden * 7 // 2, hidden, bias=False)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, hidden, context):
        super().__init__()
        self.self_attn = SelfAttention(hidden, context)
        self.mlp = MLP(hidden)
        self.input_layernorm = RMSNorm(hidden)
        self.post_attention_layernorm = RMSNorm(hidden)

    def forward(self, x, residual):
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x), residual)
        return self.mlp(x), residual


class Transformer(nn.Module):
    def __init__(self, layers, hidden, context=16):
        super().__init__()
        self.embed_tokens = nn.Embedding(1024, hidden)
        self.layers = nn.ModuleList(Layer(hidden, context) for _ in range(layers))
        self.norm = RMSNorm(hidden)

    def forward(self, tokens):
        x = residual = self.embed_tokens(tokens)
        for layer in self.layers:
            x, residual = layer(x, residual)
        return self.norm(x, residual)[0]
