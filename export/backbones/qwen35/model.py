"""The Qwen3.5 text backbone, on one packed sequence. Parameters have the names that checkpoints give them.

Between graphs, each token's row holds its hidden state followed by the cosines and sines of its position.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.backbones.qwen35.config import BackboneConfig, LayerType
from s1rt.export.tracing import ops
from s1rt.export.tracing.ops import Projection, Traceable, floats, frequencies, ints, kept
from s1rt.runtime.bundle.manifest import Mixer


def mixer_of(config: BackboneConfig, kind: LayerType, first: bool) -> Mixer:
    if kind == "full_attention":
        size = config.head_dim
        return Mixer("attention", config.num_attention_heads, config.num_key_value_heads, size, size)
    return Mixer(
        "delta_rule",
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        fp32_input=first,  # every later layer amplifies the first one's errors
    )


class Input(Traceable):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config.vocab_size, config.hidden_size, config.rotary_size, config.rope_parameters)
        self.config = config
        self.frequencies = frequencies(config.rope_parameters.rope_theta, config.rotary_size)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.inputs = (
            ints("token_ids", "tokens"),
            ints("feature_row", "tokens"),
            floats("features", "features", config.hidden_size),
            ints("positions", "tokens", 3),
        )
        self.outputs = (floats("output", "tokens", config.hidden_size + config.rotary_size),)

    def forward(self, token_ids: Tensor, feature_row: Tensor, features: Tensor, positions: Tensor) -> Tensor:
        words = ops.look_up(token_ids, self.embed_tokens.weight)
        seen = features.index_select(0, (feature_row - 1).clamp(min=0))
        hidden = torch.where(feature_row[:, None] > 0, seen, words)

        # The frequencies take turns at time, height and width, until an axis has had its section.
        rope, size = self.config.rope_parameters, self.config.rotary_size
        axes = [j % 3 if j < 3 * rope.mrope_section[j % 3] else 0 for j in range(size // 2)]
        angles = positions.index_select(1, torch.tensor(axes)).float() * torch.tensor(self.frequencies)
        return torch.cat([hidden, angles.cos(), angles.sin()], -1)


class Stage(Traceable):
    """Some layers. The last stage computes only the rows that are read, as far as it can, and norms them."""

    def __init__(self, config: BackboneConfig, first: bool, last: bool) -> None:
        super().__init__(config, first, last)
        self.widths = [config.hidden_size, config.rotary_size // 2, config.rotary_size // 2]
        self.layers = nn.ModuleList(
            Layer(config, kind, first and i == 0) for i, kind in enumerate(config.layer_types)
        )
        self.inputs = (floats("hidden", "tokens", sum(self.widths)),)
        self.outputs = (floats("output", "tokens", sum(self.widths)),)
        if last:
            self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
            self.inputs += (ints("read_rows", "reads"),)
            self.outputs = (floats("output", "reads", config.hidden_size),)

    def forward(self, hidden: Tensor, read_rows: Tensor | None = None) -> Tensor:
        x, cos, sin = torch.split(hidden, self.widths, -1)
        for layer in self.layers:
            x = layer(x, cos, sin, read_rows if layer is self.layers[-1] else None)
        return torch.cat([x, cos, sin], -1) if read_rows is None else self.norm.forward(x)


class Layer(nn.Module):
    def __init__(self, config: BackboneConfig, kind: LayerType, first: bool) -> None:
        super().__init__()
        self.kind = kind
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        if kind == "full_attention":
            self.self_attn = Attention(config)
        else:
            self.linear_attn = DeltaNet(config, first)
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor | None) -> Tensor:
        h = self.input_layernorm(x)
        mixed = (
            self.self_attn(h, cos, sin, rows) if self.kind == "full_attention" else self.linear_attn(h, rows)
        )
        return self.finish(kept(x, rows), mixed)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        """Add the mixer's projected output to the residual stream, and then the MLP's."""
        x = x + mixed
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class DeltaNet(nn.Module):
    def __init__(self, config: BackboneConfig, first: bool) -> None:
        super().__init__()
        self.config, self.first = config, first
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        self.in_proj_qkv = Projection(hidden, channels)
        self.in_proj_z = Projection(hidden, values)
        self.in_proj_a = nn.Linear(hidden, heads, bias=False)
        self.in_proj_b = nn.Linear(hidden, heads, bias=False)
        self.conv1d = nn.Conv1d(
            channels, channels, config.linear_conv_kernel_dim, groups=channels, bias=False
        )
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = nn.RMSNorm(config.linear_value_head_dim, config.rms_norm_eps)  # scales by weight alone
        self.out_proj = Projection(values, hidden)

    def forward(self, h: Tensor, rows: Tensor | None) -> Tensor:
        gated = ops.delta_mixer(
            h,
            self.in_proj_qkv.weight,
            self.conv1d.weight,
            *self.decay_and_beta(h),
            self.in_proj_z(h),
            self.norm.weight,
            self.config.rms_norm_eps,
            mixer_of(self.config, "linear_attention", self.first),
        )
        return self.out_proj.forward(kept(gated, rows))

    def decay_and_beta(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The decay's logarithm, and how strongly each token is written; both [tokens, heads]."""
        return -self.A_log.exp() * F.softplus(self.in_proj_a(h) + self.dt_bias), self.in_proj_b(h).sigmoid()

    def project_out(self, output: Tensor, z: Tensor) -> Tensor:
        """Finish the layer's mixer from the delta rule's own output, as split graphs do."""
        return self.out_proj.forward(self.norm(output).reshape(-1, self.out_proj.in_features) * F.silu(z))


class Attention(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        hidden, self.size = config.hidden_size, config.head_dim
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.q_proj = Projection(hidden, 2 * self.heads * self.size)
        self.k_proj = Projection(hidden, self.key_heads * self.size)
        self.v_proj = Projection(hidden, self.key_heads * self.size)
        self.o_proj = Projection(self.heads * self.size, hidden)
        self.q_norm = RmsNorm(self.size, config.rms_norm_eps)
        self.k_norm = RmsNorm(self.size, config.rms_norm_eps)

    def forward(self, h: Tensor, cos: Tensor, sin: Tensor, rows: Tensor | None) -> Tensor:
        query, key, value, gate = self.project_in(h, cos, sin)
        return self.project_out(
            kept(ops.tree_attention(query, key, value), rows) * kept(gate, rows).sigmoid()
        )

    def project_in(self, h: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Queries, keys, values and the output's gate; each [tokens, heads or key heads, size]."""
        query, gate = self.q_proj(h).view(-1, self.heads, 2 * self.size).split(self.size, -1)
        key = self.k_proj(h).view(-1, self.key_heads, self.size)
        value = self.v_proj(h).view(-1, self.key_heads, self.size)
        return ops.rotate(self.q_norm(query), cos, sin), ops.rotate(self.k_norm(key), cos, sin), value, gate

    def project_out(self, gated: Tensor) -> Tensor:
        return self.o_proj.forward(gated.reshape(-1, self.heads * self.size))


class Mlp(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.gate_proj = Projection(config.hidden_size, config.intermediate_size)
        self.up_proj = Projection(config.hidden_size, config.intermediate_size)
        self.down_proj = Projection(config.intermediate_size, config.hidden_size)

    def forward(self, h: Tensor) -> Tensor:
        return ops.gated_mlp(h, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


class RmsNorm(nn.RMSNorm):
    """Scales by 1 + weight."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)
