"""Qwen3.5's vision tower."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s1rt.export.backbones.qwen35.config import Size
from s1rt.export.tracing import ops
from s1rt.export.tracing.ops import Projection, Traceable, floats, ints

_EPSILON = 1e-6
_THETA = 10_000.0
_CORNERS = 4


@dataclass(frozen=True)
class _VisionRope:
    rope_theta: float = _THETA


@dataclass(frozen=True)
class VisionConfig:
    depth: Size
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    out_hidden_size: Size
    num_position_embeddings: Size
    patch_size: Size
    spatial_merge_size: Size
    temporal_patch_size: Size
    in_channels: Size = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: tuple[()] = ()
    rope_parameters: _VisionRope = _VisionRope()

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of 4 times num_heads")


class VisionTower(Traceable):
    """From the patches of each image token to its feature."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config)
        half_head = config.hidden_size // config.num_heads // 2
        self.frequencies = ops.frequencies(config.rope_parameters.rope_theta, half_head)
        kernel = (config.temporal_patch_size, config.patch_size, config.patch_size)
        self.projection = nn.Conv3d(config.in_channels, config.hidden_size, kernel)
        self.pos_embed = nn.Embedding(config.num_position_embeddings, config.hidden_size)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.depth))
        self.merger = _Merger(config)
        self.per_token, self.values = config.spatial_merge_size**2, self.projection.weight[0].numel()
        self.inputs = (
            floats("pixels", "image_tokens", self.per_token, self.values),
            ints("table_rows", "image_tokens", self.per_token, _CORNERS),  # the position table, resampled
            floats("table_weights", "image_tokens", self.per_token, _CORNERS),
            ints("grid_positions", "image_tokens", self.per_token, 2),
            ints("valid", "image_tokens"),
        )
        self.outputs = (floats("output", "image_tokens", config.out_hidden_size),)

    def forward(
        self, pixels: Tensor, table_rows: Tensor, table_weights: Tensor, grid_positions: Tensor, valid: Tensor
    ) -> Tensor:
        x = ops.project(pixels.view(-1, self.values), self.projection.weight.view(-1, self.values))
        corners = ops.look_up(table_rows.view(-1, _CORNERS), self.pos_embed.weight)
        assert self.projection.bias is not None
        x = x + self.projection.bias + (corners * table_weights.view(-1, _CORNERS, 1)).sum(1)

        angles = grid_positions.view(-1, 2, 1).float() * torch.tensor(self.frequencies)
        angles = angles.view(-1, 2 * len(self.frequencies))  # the row's, then the column's
        cos, sin = angles.cos(), angles.sin()
        valid_patches = torch.stack([valid] * self.per_token, 1).view(-1)
        for block in self.blocks:
            x = block(x, cos, sin, valid_patches)
        return self.merger.forward(x)


class _Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.heads = (config.num_heads, hidden // config.num_heads)
        self.norm1, self.norm2 = nn.LayerNorm(hidden, _EPSILON), nn.LayerNorm(hidden, _EPSILON)
        self.attn = nn.ModuleDict(
            {"qkv": Projection(hidden, 3 * hidden, bias=True), "proj": Projection(hidden, hidden, bias=True)}
        )
        self.mlp = nn.ModuleDict(
            {
                "linear_fc1": Projection(hidden, config.intermediate_size, bias=True),
                "linear_fc2": Projection(config.intermediate_size, hidden, bias=True),
            }
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, valid: Tensor) -> Tensor:
        heads, size = self.heads
        query, key, value = self.attn["qkv"](self.norm1(x)).view(-1, 3 * heads, size).split(heads, 1)
        attended = ops.full_attention(ops.rotate(query, cos, sin), ops.rotate(key, cos, sin), value, valid)
        x = x + self.attn["proj"](attended.reshape(-1, heads * size))
        widened = F.gelu(self.mlp["linear_fc1"](self.norm2(x)), approximate="tanh")
        output: Tensor = x + self.mlp["linear_fc2"](widened)
        return output


class _Merger(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        joined = config.hidden_size * config.spatial_merge_size**2
        self.norm = nn.LayerNorm(config.hidden_size, _EPSILON)
        self.linear_fc1 = Projection(joined, joined, bias=True)
        self.linear_fc2 = Projection(joined, config.out_hidden_size, bias=True)

    def forward(self, patches: Tensor) -> Tensor:
        tokens = self.norm(patches).view(-1, self.linear_fc1.in_features)
        return self.linear_fc2.forward(F.gelu(self.linear_fc1(tokens)))  # exact here, unlike in the blocks
