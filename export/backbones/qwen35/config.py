"""The dimensions of a Qwen3.5 text backbone. Settings that we do not implement fail to parse."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json

_LARGEST = 1 << 20
"""Four times the largest dimension of any published model, which is its vocabulary."""

Size = Annotated[int, msgspec.Meta(gt=0, le=_LARGEST)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
LayerType = Literal["linear_attention", "full_attention"]


@dataclass(frozen=True)
class Rope:
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]
    mrope_section: tuple[_Count, _Count, _Count] = (11, 11, 10)
    mrope_interleaved: bool = True
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"
    """The older spelling, which transformers still obeys."""


@dataclass(frozen=True)
class BackboneConfig:
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    layer_types: tuple[LayerType, ...]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=_LARGEST)]
    rms_norm_eps: Positive
    rope_parameters: Rope
    model_type: Literal["qwen3_5_text"] = "qwen3_5_text"
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    attn_output_gate: bool = True

    def __post_init__(self) -> None:
        rules = {
            "layer_types must name num_hidden_layers layers": len(self.layer_types) == self.num_hidden_layers,
            "num_key_value_heads must divide num_attention_heads": (
                self.num_attention_heads % self.num_key_value_heads == 0
            ),
            "linear_num_key_heads must divide linear_num_value_heads": (
                self.linear_num_value_heads % self.linear_num_key_heads == 0
            ),
            "an even number of channels must be rotated": self.rotary_size > 0 and self.rotary_size % 2 == 0,
            "attention_bias must be false": not self.attention_bias,
            "attn_output_gate must be true": self.attn_output_gate,
            "mrope_interleaved must be true": self.rope_parameters.mrope_interleaved,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError("; ".join(broken))  # msgspec adds the place in the file

    @property
    def rotary_size(self) -> int:
        return int(self.head_dim * self.rope_parameters.partial_rotary_factor)

    def stages(self) -> dict[str, range]:
        """The layers of each stage, by its graph's name.

        A stage ends with each full-attention layer, since TensorRT-RTX 1.7 cannot build a staged engine
        in which a Scan follows an Attention node.
        """
        stops = {i + 1 for i, kind in enumerate(self.layer_types) if kind == "full_attention"}
        edges = sorted({0, *stops, self.num_hidden_layers})
        return {f"stage{i}": range(edges[i], edges[i + 1]) for i in range(len(edges) - 1)}

    def cut_to(self, layers: range) -> "BackboneConfig":
        return replace(
            self, num_hidden_layers=len(layers), layer_types=self.layer_types[layers.start : layers.stop]
        )


@dataclass(frozen=True)
class _OlderSpellings:
    """Other ways to write a setting, which transformers still obeys."""

    num_hidden_layers: Size
    full_attention_interval: Size = 4
    layer_types: object = None
    rope_parameters: Json | None = None
    rope_scaling: Json | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive = 0.25


def backbone_config(fields: Json, path: Path) -> BackboneConfig:
    """Read the settings of a text backbone, as transformers would from the file at `path`."""
    try:
        older = msgspec.convert(fields, _OlderSpellings)
        numbers = range(1, older.num_hidden_layers + 1)
        layer_types = older.layer_types or [
            "linear_attention" if n % older.full_attention_interval else "full_attention" for n in numbers
        ]
        rope = dict(older.rope_scaling or older.rope_parameters or {})
        rope.setdefault("rope_theta", older.rope_theta)
        rope.setdefault("partial_rotary_factor", older.partial_rotary_factor)
        return msgspec.convert(
            {"rms_norm_eps": 1e-6, **fields, "layer_types": layer_types, "rope_parameters": rope},
            BackboneConfig,
        )
    except msgspec.ValidationError as cause:
        raise CheckpointError(
            f"{path} describes a backbone that s1rt cannot run: {cause}. Check that setting."
        ) from cause
