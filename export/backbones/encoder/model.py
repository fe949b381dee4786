"""Every encoder, on one packed sequence of texts. The architectures differ only by the config's switches.

`saved_model.py` sets those switches, and says which tensor of a checkpoint each parameter takes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, cast

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from s1rt.export.backbones.contract import Place, TraceableMixer, matrix_weights
from s1rt.export.tracing import ops
from s1rt.export.tracing.ops import Projection, Traceable, bfloats, floats, ints, kept
from s1rt.runtime.bundle.manifest import Backbone, Mixer, TensorSpec

Size = Annotated[int, Meta(gt=0, le=1 << 20)]
Count = Annotated[int, Meta(ge=0, le=1 << 20)]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish", "tanh"]

ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": torch.tanh,
}

_STAGE_LAYERS = 3
"""ModernBERT's layers repeat in threes, so its stages share one trace."""
_POSITIONS, _TOKEN_TYPES = ints("positions", "tokens", 3), ints("token_types", "tokens")
_READ_ROWS = ints("read_rows", "reads")


@dataclass(frozen=True)
class LayerConfig:
    window: Count = 0
    """How many tokens a token sees on each side; 0 for all."""
    rope_theta: Annotated[float, Meta(ge=0)] = 0
    """0 if the layer does not rotate its queries and keys."""
    input_normed: bool = False
    """Whether a pre-norm layer takes its input as it is, as ModernBERT's first one does."""
    conv_width: Count = 0
    """Of the convolution that DeBERTa-v2 runs beside its first layer."""
    added_types: Count = 0
    """If not 0, the encoder proper ends here, and one of so many embeddings is added, by `token_types`."""
    on_top: bool = False
    """Whether it follows the encoder proper, and is shaped as Laya makes PyTorch's own layer."""


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: Size
    hidden_size: Size
    heads: Size
    intermediate_size: Size
    max_tokens: Size
    layers: Annotated[tuple[LayerConfig, ...], Meta(min_length=1)]
    activation: Activation
    norm_eps: Annotated[float, Meta(gt=0)]
    token_types: Count = 0
    learned_positions: bool = True
    relative_positions: bool = False
    pre_norm: bool = False
    gated_mlp: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    conv_activation: Activation = "tanh"
    final_norm: bool = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise ValueError("the number of heads must divide the hidden size")

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.norm_eps, bias=self.norm_bias)

    def of(self, layer: LayerConfig) -> "EncoderConfig":
        """Return the switches that hold in one layer."""
        if not layer.on_top:
            return self
        width = self.hidden_size
        sizes = self.vocab_size, width, max(1, width // 64), 4 * width, self.max_tokens
        return EncoderConfig(*sizes, self.layers, "relu", 1e-5, pre_norm=True)

    def mixer(self, layer: LayerConfig) -> Mixer:
        own = self.of(layer)
        heads, size, length = own.heads, own.hidden_size // own.heads, own.max_tokens * own.relative_positions
        suffix = "_top" * ((heads, own.relative_positions) != (self.heads, self.relative_positions))
        return Mixer(
            "segment_attention",
            heads,
            heads,
            size,
            size,
            window=layer.window,
            table_length=length,
            suffix=suffix,
        )


class Input(Traceable):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.words, self.embedding_norm = nn.Embedding(config.vocab_size, width), config.norm()
        # Each further table has the name of the index table that picks its rows.
        sizes = {"token_types": config.token_types, "positions": config.max_tokens * config.learned_positions}
        self.tables = nn.ModuleDict({name: nn.Embedding(size, width) for name, size in sizes.items() if size})
        indices = (_POSITIONS if name == "positions" else _TOKEN_TYPES for name in self.tables)
        self.inputs = (ints("token_ids", "tokens"), *indices)
        self.outputs = (floats("output", "tokens", width),)

    def forward(self, token_ids: Tensor, *indices: Tensor) -> Tensor:
        x = ops.look_up(token_ids, self.words.weight)
        for table, rows in zip(self.tables.values(), indices, strict=True):
            x = x + table(rows if rows.ndim == 1 else rows[:, 0])
        return self.embedding_norm.forward(x)


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, own: LayerConfig) -> None:
        super().__init__()
        self.mixer, config = config.mixer(own), config.of(own)
        self.config, self.own = config, own
        width, inner = config.hidden_size, config.intermediate_size
        self.frequencies = ops.frequencies(own.rope_theta, self.mixer.key_size) if own.rope_theta else None
        self.attention_norm = nn.Identity() if own.input_normed else config.norm()
        self.qkv = Projection(width, 3 * width, config.attention_bias)
        self.position_table = _position_table(self.mixer)
        self.out = Projection(width, width, config.attention_bias)
        self.mlp_norm = config.norm()
        self.up = Projection(width, 2 * inner if config.gated_mlp else inner, config.mlp_bias)
        self.down = Projection(inner, width, config.mlp_bias)
        if own.conv_width:
            self.conv, self.conv_norm = Projection(width * own.conv_width, width, bias=True), config.norm()
        if own.added_types:
            self.norm = config.norm() if config.pre_norm else nn.Identity()
            self.types = nn.Embedding(own.added_types, width)

    def forward(self, x: Tensor, tables: Mapping[str, Tensor], rows: Tensor | None) -> Tensor:
        query, key, value = self.project_in(x, tables)
        mixed = ops.segment_attention(query, key, value, self.position_table, self.own.window)
        return self.finish(x, mixed, tables, rows)

    def project_in(self, x: Tensor, tables: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each [tokens, heads, size]."""
        h = self.attention_norm(x) if self.config.pre_norm else x
        parts = self.qkv(h).split(self.config.hidden_size, -1)
        query, key, value = (part.reshape(-1, self.mixer.heads, self.mixer.key_size) for part in parts)
        if self.frequencies:
            angles = tables["positions"][:, :1].float() * torch.tensor(self.frequencies)
            cos, sin = angles.cos(), angles.sin()
            query, key = ops.rotate(query, cos, sin), ops.rotate(key, cos, sin)
        return query, key, value

    def finish(
        self, given: Tensor, mixed: Tensor, tables: Mapping[str, Tensor], rows: Tensor | None
    ) -> Tensor:
        """Add attention's output to the layer's input, and then the MLP's. With `rows`, only for those."""
        x = kept(given, rows) + self.out.forward(kept(mixed, rows).reshape(-1, self.config.hidden_size))
        if self.config.pre_norm:
            x = x + self.mlp(self.mlp_norm(x))
        else:
            x = self.attention_norm(x)
            x = self.mlp_norm(x + self.mlp(x))
        if self.own.conv_width:
            convolved = self.conv(kept(_neighbours(given, tables["positions"], self.own.conv_width), rows))
            x = self.conv_norm(x + ACTIVATIONS[self.config.conv_activation](convolved))
        if self.own.added_types:
            x = self.norm(x) + self.types(kept(tables["token_types"], rows))
        return x

    def mlp(self, h: Tensor) -> Tensor:
        inner, *gate = self.up(h).split(self.config.intermediate_size, -1)
        inner = ACTIVATIONS[self.config.activation](inner)
        return self.down.forward(inner * gate[0] if gate else inner)


class _Layers(Traceable):
    """The layers of a config, and after the last ones the final norm. Those compute only the rows read."""

    def __init__(self, config: EncoderConfig, last: bool, *settings: object) -> None:
        super().__init__(config, last, *settings)
        self.layers = nn.ModuleList(Layer(config, own) for own in config.layers)
        self.norm = config.norm() if last and config.final_norm else nn.Identity()
        self.inputs = (_READ_ROWS,) * last
        self.outputs = (floats("output", "reads" if last else "tokens", config.hidden_size),)

    def by_name(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip((spec.name for spec in self.inputs), inputs, strict=True))


class Stage(_Layers):
    def __init__(self, config: EncoderConfig, last: bool) -> None:
        super().__init__(config, last)
        placed = any(own.rope_theta or own.conv_width for own in config.layers)
        self.inputs = (floats("hidden", "tokens", config.hidden_size), *self.inputs, *[_POSITIONS] * placed)
        self.inputs += (_TOKEN_TYPES,) * any(own.added_types for own in config.layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        given = self.by_name(inputs)
        x = given["hidden"]
        for layer in self.layers:
            x = layer(x, given, given.get("read_rows") if layer is self.layers[-1] else None)
        return cast(Tensor, self.norm(x))


class Split(_Layers):
    """Finishes one layer after its attention, and takes the next up to its own."""

    def __init__(self, config: EncoderConfig, place: Place) -> None:
        super().__init__(config, place == "last", place)
        self.place = place
        before, after, width = config.layers[0], config.layers[-1], config.hidden_size
        placed = (place != "first" and before.conv_width) or (place != "last" and after.rope_theta)
        self.inputs += (_POSITIONS,) * bool(placed) + (_TOKEN_TYPES,) * bool(
            place != "first" and before.added_types
        )
        if place == "first":
            self.inputs += (floats("embedded", "tokens", width),)
        else:
            self.inputs += (floats("hidden", "tokens", width), *_by_head(config.mixer(before), "mixed"))
        if place != "last":
            self.outputs += _by_head(config.mixer(after), "query", "key", "value")

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = self.by_name(inputs)
        before, after = cast(Layer, self.layers[0]), cast(Layer, self.layers[-1])
        if self.place == "first":
            x = given["embedded"]
        else:
            x = before.finish(given["hidden"], given["mixed"], given, given.get("read_rows"))
        return (self.norm(x),) if self.place == "last" else (x, *after.project_in(x, given))


class Attention(TraceableMixer):
    stored_as = "position_table"

    def __init__(self, mixer: Mixer) -> None:
        super().__init__(mixer)
        self.mixer, self.position_table = mixer, _position_table(mixer)
        self.inputs, self.outputs = _by_head(mixer, "query", "key", "value"), _by_head(mixer, "output")

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return ops.segment_attention(query, key, value, self.position_table, self.mixer.window)


@dataclass(frozen=True)
class Encoder:
    """The `TraceableBackbone` of every encoder."""

    config: EncoderConfig

    def stages(self) -> dict[str, range]:
        layers = range(len(self.config.layers))
        return {f"stage{n}": layers[at : at + _STAGE_LAYERS] for n, at in enumerate(layers[::_STAGE_LAYERS])}

    def input(self) -> Input:
        return Input(self.config)

    def stage(self, layers: range) -> Stage:
        return Stage(self._cut_to(layers), last=layers.stop == len(self.config.layers))

    def split(self, layers: range, place: Place) -> Split:
        return Split(self._cut_to(layers), place)

    def mixer(self, layer: int) -> Attention:
        return Attention(self.config.mixer(self.config.layers[layer]))

    def record(self) -> Backbone:
        config = self.config
        sizes = config.hidden_size, config.vocab_size, config.max_tokens
        return Backbone(*sizes, conv_width=0, matrix_weights=matrix_weights(self), causal=False)

    def _cut_to(self, layers: range) -> EncoderConfig:
        return replace(self.config, layers=self.config.layers[layers.start : layers.stop])


def _position_table(mixer: Mixer) -> nn.Parameter | None:
    shape = mixer.weights.get("position_table")
    return nn.Parameter(torch.empty(shape)) if shape else None


def _by_head(mixer: Mixer, *names: str) -> tuple[TensorSpec, ...]:
    return tuple(bfloats(name, "tokens", mixer.heads, mixer.key_size) for name in names)


def _neighbours(x: Tensor, positions: Tensor, width: int) -> Tensor:
    """Put the `width` rows around each token side by side, with zeros for those outside its own text."""
    reach, places = width // 2, positions[:, :1].float()
    rows, their_places = (F.pad(each, (0, 0, reach, reach)) for each in (x, places))
    taps = [slice(tap, tap + 1 - width or None) for tap in range(width)]
    beside = [rows[tap] * (their_places[tap] == places + (tap.start - reach)).float() for tap in taps]
    return torch.stack(beside, -1).reshape(-1, x.shape[1] * width)
