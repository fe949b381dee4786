"""The operators that stay single nodes while tracing, so that each target can lower them in its own way.

They alone know how tokens are packed, and they alone may leave FP32. `lowering.Lowering` defines them.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from s1rt.runtime.bundle.manifest import Mixer, TensorSpec

DOMAIN = "s1rt"


class Traceable(nn.Module):
    """A module that becomes one graph. `settings` must determine all but the values of its parameters."""

    inputs: tuple[TensorSpec, ...]
    """In the order of `forward`'s arguments."""
    outputs: tuple[TensorSpec, ...]

    def __init__(self, *settings: object) -> None:
        super().__init__()
        self.settings = settings


def floats(name: str, *shape: int | str) -> TensorSpec:
    return TensorSpec(name, "float32", shape)


def bfloats(name: str, *shape: int | str) -> TensorSpec:
    """A tensor that crosses between engines in BF16. It is traced, and runs in the twins, as FP32."""
    return TensorSpec(name, "bfloat16", shape)


def ints(name: str, *shape: int | str) -> TensorSpec:
    return TensorSpec(name, "int32", shape)


class Projection(nn.Linear):
    """One of the large matrix products, which engines compute in BF16. A plain `nn.Linear` stays FP32."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, input: Tensor) -> Tensor:
        product = project(input, self.weight)
        return product if self.bias is None else product + self.bias


def project(rows: Tensor, weight: Tensor) -> Tensor:
    return _node("project", (rows, weight), (rows.shape[0], weight.shape[0]))


def gated_mlp(rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _node("gated_mlp", (rows, gate, up, down), (rows.shape[0], down.shape[0]))


def look_up(indices: Tensor, table: Tensor) -> Tensor:
    return _node("look_up", (indices, table), (*indices.shape, table.shape[1]))


def delta_rule(qkv: Tensor, taps: Tensor, log_decay: Tensor, beta: Tensor, mixer: Mixer) -> Tensor:
    shape = qkv.shape[0], mixer.heads, mixer.value_size
    return _node("delta_rule", (qkv, taps, log_decay, beta), shape, _delta_sizes(mixer))


def delta_mixer(
    rows: Tensor,
    weight: Tensor,
    taps: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    z: Tensor,
    norm: Tensor,
    epsilon: float,
    mixer: Mixer,
) -> Tensor:
    settings = {"keep_fp32": int(mixer.fp32_input), "epsilon": epsilon, **_delta_sizes(mixer)}
    return _node("delta_mixer", (rows, weight, taps, log_decay, beta, z, norm), z.shape, settings)


def _delta_sizes(mixer: Mixer) -> dict[str, int]:
    names = "key_heads", "key_size", "value_size", "conv_width"
    return {"value_heads": mixer.heads, **{name: getattr(mixer, name) for name in names}}


def tree_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    sizes = {"heads": query.shape[1], "key_heads": key.shape[1], "size": query.shape[2]}
    return _node("tree_attention", (query, key, value), query.shape, sizes)


def full_attention(query: Tensor, key: Tensor, value: Tensor, valid: Tensor) -> Tensor:
    sizes = {"heads": query.shape[1], "size": query.shape[2]}
    return _node("full_attention", (query, key, value, valid), query.shape, sizes)


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, position_table: Tensor | None, window: int
) -> Tensor:
    length = 0 if position_table is None else position_table.shape[2] // 2
    sizes = {"heads": query.shape[1], "size": query.shape[2], "window": window, "length": length}
    return _node("segment_attention", (query, key, value, position_table), query.shape, sizes)


def kept(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def frequencies(theta: float, channels: int) -> list[float]:
    """Exactly as in training: at position 16,000, the last bit of a frequency moves its angle by 0.001.

    Call it outside `forward`, or the tracer would fold it with arithmetic of its own.
    """
    return (
        1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)
    ).tolist()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channel j with channel j + n, for n angles. heads: [rows, heads, size]; cos: [rows, n]."""
    n = cos.shape[-1]
    cos, sin = cos[:, None], sin[:, None]
    first, second = heads[..., :n], heads[..., n : 2 * n]
    untouched = [heads[..., 2 * n :]] if 2 * n < heads.shape[-1] else []
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *untouched], -1)


def _node(
    name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], sizes: Mapping[str, float] | None = None
) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}",
        cast(Sequence[Tensor], inputs),
        dict(sizes or {}),
        dtype=torch.float32,
        shape=shape,
        version=1,
    )
