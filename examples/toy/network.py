"""Vela as a differentiable function of a batch of trees.

The parameters and the heads are s1rt's own. Its backbone only traces, and that of transformers would compute
each prefix once for every question, so the layers are computed here.
"""

import re

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from examples.toy.batches import Batch
from s1rt.export.backbones.qwen35.config import BackboneConfig
from s1rt.export.backbones.qwen35.model import Attention, DeltaNet, Layer, RmsNorm
from s1rt.export.families.vela.heads import CandidateHead, SpanHead
from s1rt.export.tracing.ops import frequencies, rotate
from s1rt.runtime.families.vela.config import VelaConfig


class SharedEmbedding(nn.Module):
    """An embedding that is the sum of one for a token's spelling in lower case and one for its shape.

    So "Refund" learns from "refund", and a rare name from other capitalised words.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        super().__init__()
        tokens = [tokenizer.decode([index]) for index in range(tokenizer.get_vocab_size())]
        self.spelling_of = _numbered([token.lower() for token in tokens])
        self.shape_of = _numbered([_shape(token) for token in tokens])
        self.spellings = nn.Parameter(0.1 * torch.randn(int(self.spelling_of.max()) + 1, size))
        self.shapes = nn.Parameter(0.1 * torch.randn(int(self.shape_of.max()) + 1, size))

    def forward(self, ids: Tensor) -> Tensor:
        spellings = F.embedding(self.spelling_of[ids], self.spellings)
        return spellings + F.embedding(self.shape_of[ids], self.shapes)


class Network(nn.Module):
    def __init__(self, config: BackboneConfig, vela: VelaConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden_size
        self.embedding = SharedEmbedding(tokenizer, hidden)
        self.layers = nn.ModuleList(Layer(config, kind, first=False) for kind in config.layer_types)
        self.norm = RmsNorm(hidden, config.rms_norm_eps)
        self.candidate = CandidateHead(hidden, vela.head_dim)
        self.span_router = SpanHead(hidden, vela.span_head.d, vela.span_head.slots)
        self._initialise()

    def forward(self, batch: Batch) -> list[Tensor]:
        """Compute each block's padded logits, as [trees, entries] or [trees, words x labels]."""
        theta, size = self.config.rope_parameters.rope_theta, self.config.rotary_size
        angles = batch.positions.view(-1, 1) * torch.tensor(frequencies(theta, size))
        x = self.embedding(batch.ids)
        for layer in self.layers:
            assert isinstance(layer, Layer)
            h = layer.input_layernorm(x)
            if layer.kind == "full_attention":
                x = x + _attention(layer.self_attn, h, batch.sees, angles)
            else:
                x = x + _delta_net(layer.linear_attn, h, batch)
            h, mlp = layer.post_attention_layernorm(x), layer.mlp
            gated = F.silu(F.linear(h, mlp.gate_proj.weight)) * F.linear(h, mlp.up_proj.weight)
            x = x + F.linear(gated, mlp.down_proj.weight)
        hidden = self.norm(x)
        return [torch.vmap(self._head, (None, 0, 0))(name, hidden, inputs) for name, inputs in batch.heads]

    def _head(self, name: str, hidden: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.get_submodule(name)(hidden, **inputs)
        return logits

    @torch.no_grad()
    def _initialise(self) -> None:
        self.candidate.set_bias.zero_()
        self.span_router.slot.weight.zero_()
        for name, module in self.named_modules():
            if isinstance(module, RmsNorm):
                module.weight.zero_()
            elif isinstance(module, DeltaNet):  # the heads remember from a few tokens to a whole ticket
                module.A_log.zero_()
                module.dt_bias.copy_(torch.linspace(-5, -0.5, len(module.dt_bias)))
            elif isinstance(module, nn.Linear) and name.endswith(("out_proj", "o_proj", "down_proj")):
                module.weight.mul_(0.3)


def _delta_net(net: DeltaNet, h: Tensor, batch: Batch) -> Tensor:
    """Compute the gated delta rule in its chunked form, with a whole tree as the one chunk."""
    config, (trees, tokens, _) = net.config, h.shape
    projected = F.pad(F.linear(h, net.in_proj_qkv.weight).flatten(0, 1), (0, 0, 1, 0))
    windows = projected.index_select(0, batch.earlier.flatten()).view(*batch.earlier.shape, -1)
    mixed = F.silu((windows * net.conv1d.weight[:, 0].T.contiguous()).sum(2))

    key_heads, size = config.linear_num_key_heads, config.linear_key_head_dim
    query, key, value = mixed.tensor_split([key_heads * size, 2 * key_heads * size], -1)
    query, key = (_unit(x.reshape(trees, tokens, key_heads, 1, size)).movedim(1, 3) for x in (query, key))
    # From here on: [trees, key heads, value heads for each, tokens, ...]
    value = value.reshape(trees, tokens, key_heads, -1, config.linear_value_head_dim).movedim(1, 3)
    log_decay, beta = net.decay_and_beta(h)
    sees = batch.sees.float()
    total, beta = (x.mT.reshape(trees, key_heads, -1, tokens, 1) for x in (sees @ log_decay, beta))
    sees = sees[:, None, None]
    decay = ((total - total.mT) * sees).exp()
    interference = (key @ key.mT * sees) * decay * beta
    written = torch.linalg.solve_triangular(interference, beta * value, upper=False, unitriangular=True)
    output = ((query * size**-0.5 @ key.mT * sees) * decay @ written).movedim(3, 1)
    gate = F.silu(F.linear(h, net.in_proj_z.weight))
    return F.linear(net.norm(output).flatten(2) * gate, net.out_proj.weight)


def _attention(net: Attention, h: Tensor, sees: Tensor, angles: Tensor) -> Tensor:
    rows, cos, sin = h.flatten(0, 1), angles.cos(), angles.sin()
    query, gate = F.linear(rows, net.q_proj.weight).view(len(rows), net.heads, -1).chunk(2, -1)
    key = F.linear(rows, net.k_proj.weight).view(len(rows), net.key_heads, -1)
    value = F.linear(rows, net.v_proj.weight).view(len(rows), net.key_heads, -1)
    query, key = rotate(net.q_norm(query), cos, sin), rotate(net.k_norm(key), cos, sin)
    query, key, value, gate = (
        x.view(*h.shape[:2], -1, net.size).transpose(1, 2) for x in (query, key, value, gate)
    )
    output = F.scaled_dot_product_attention(query, key, value, sees[:, None], enable_gqa=True)
    return F.linear((output * gate.sigmoid()).transpose(1, 2).flatten(2), net.o_proj.weight)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _shape(token: str) -> str:
    """Reduce " Nora" to " Aa", and "42" to "00"."""
    for pattern, mark in (("[a-z]+", "a"), ("[A-Z]{2,}", "AA"), ("[A-Z]", "A"), ("[0-9]", "0")):
        token = re.sub(pattern, mark, token)
    return token


def _numbered(keys: list[str]) -> Tensor:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return torch.tensor([numbers[key] for key in keys])
