"""Reads an encoder as transformers saves it: its config's switches, and its tensors under our names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from s1rt.export.backbones.encoder.model import EncoderConfig
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tensors import (
    Computed,
    SelectedRows,
    Shape,
    Stored,
    Weight,
    require_exactly,
)
from s1rt.export.checkpoint.tokenizer import first_line
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json, read_settings

Names = Mapping[str, str]
"""The checkpoint's name for each of our modules. `#` is a layer's number, and `a|b` stacks two modules.

A key `layers.N.MODULE` holds for that layer alone."""


def _bert(model: str, suffix: str = "") -> dict[str, str]:
    layer = f"{model}.encoder.layer.#"
    return {
        "words": f"{model}.embeddings.word_embeddings",
        "tables.positions": f"{model}.embeddings.position_embeddings",
        "tables.token_types": f"{model}.embeddings.token_type_embeddings",
        "embedding_norm": f"{model}.embeddings.LayerNorm",
        "qkv": "|".join(f"{layer}.attention.self.{name}{suffix}" for name in ("query", "key", "value")),
        "out": f"{layer}.attention.output.dense",
        "attention_norm": f"{layer}.attention.output.LayerNorm",
        "up": f"{layer}.intermediate.dense",
        "down": f"{layer}.output.dense",
        "mlp_norm": f"{layer}.output.LayerNorm",
    }


NAMES: Mapping[str, Names] = {
    "bert": _bert("bert"),
    "roberta": _bert("roberta"),
    "xlm-roberta": _bert("roberta"),
    "deberta-v2": _bert("deberta", "_proj")
    | {"conv": "deberta.encoder.conv.conv", "conv_norm": "deberta.encoder.conv.LayerNorm"},
    "distilbert": _bert("distilbert")
    | {
        "qkv": "|".join(f"distilbert.transformer.layer.#.attention.{name}_lin" for name in "qkv"),
        "out": "distilbert.transformer.layer.#.attention.out_lin",
        "attention_norm": "distilbert.transformer.layer.#.sa_layer_norm",
        "up": "distilbert.transformer.layer.#.ffn.lin1",
        "down": "distilbert.transformer.layer.#.ffn.lin2",
        "mlp_norm": "distilbert.transformer.layer.#.output_layer_norm",
    },
    "modernbert": {
        "words": "model.embeddings.tok_embeddings",
        "embedding_norm": "model.embeddings.norm",
        "attention_norm": "model.layers.#.attn_norm",
        "qkv": "model.layers.#.attn.Wqkv",
        "out": "model.layers.#.attn.Wo",
        "mlp_norm": "model.layers.#.mlp_norm",
        "up": "model.layers.#.mlp.Wi",
        "down": "model.layers.#.mlp.Wo",
        "norm": "model.final_norm",
    },
}
"""By model type."""

_UNUSED = re.compile(
    r".*\.(pooler\.dense\..*|embeddings\.(position_ids|token_type_ids|position_embeddings\..*))"
)
"""What a checkpoint may hold although its own model does not use it."""
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


def stock_config(location: Location) -> Any:
    """Read config.json with transformers, which knows each setting's default and its older spellings."""
    from transformers import AutoConfig

    path = location.file("config.json")
    fields = read_settings(path, Json)
    try:
        return AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise many kinds
        raise CheckpointError(f"{path} is not valid: {first_line(error)}. Check that setting.") from error


@dataclass(frozen=True)
class SavedEncoder:
    location: Location
    stock: Any
    """transformers' config."""
    config: EncoderConfig

    @classmethod
    def open(cls, location: Location, stock: Any, max_tokens: int) -> "SavedEncoder":
        """Translate a config. `max_tokens` may shorten the context that it allows."""
        try:
            context = min(max_tokens, stock.max_position_embeddings - _first_position(stock))
            return cls(
                location, stock, msgspec.convert(_switches(stock) | {"max_tokens": context}, EncoderConfig)
            )
        except msgspec.ValidationError as cause:
            raise CheckpointError(
                f"{location.folder / 'config.json'} describes an encoder that s1rt cannot run: {cause}. "
                "Check that setting."
            ) from cause

    def weights(
        self, graphs: Sequence[UnboundGraph], heads: Names, tensors: Mapping[str, Stored]
    ) -> dict[str, Weight]:
        """Check that these graphs take all of the tensors, and return them under the graphs' names."""
        names = {**NAMES[self.stock.model_type], **heads}
        shapes = {name: shape for graph in graphs for name, shape in graph.shapes().items()}
        sources = {name: self._sources(name, shape, names) for name, shape in shapes.items()}
        expected = {stored: shape for own in sources.values() for stored, shape in own.items()}
        tensors = {_renamed(name): tensor for name, tensor in tensors.items()}
        tensors = {name: t for name, t in tensors.items() if name in expected or not _UNUSED.fullmatch(name)}
        require_exactly(tensors, expected, self.location.name)
        return {
            name: self._weight(name, shapes[name], {stored: tensors[stored] for stored in own})
            for name, own in sources.items()
        }

    def _sources(self, name: str, shape: Shape, names: Names) -> dict[str, Shape]:
        """List the stored tensors that one of our parameters is made of, with their shapes."""
        found = re.fullmatch(r"(?:layers\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", name)
        assert found
        layer, module, kind = found.groups("")
        if module == "position_table":
            return self._relative_sources(layer)
        if module == "tables.positions":
            shape = self.stock.max_position_embeddings, shape[1]
        elif module == "conv" and kind == "weight":
            shape = shape[0], shape[0], shape[1] // shape[0]
        parts = (names.get(f"layers.{layer}.{module}") or names[module]).replace("#", layer).split("|")
        if module == "tables.token_types":
            shape = self.stock.type_vocab_size, shape[1]
        return {f"{part}.{kind}": (shape[0] // len(parts), *shape[1:]) for part in parts}

    def _weight(self, name: str, shape: Shape, parts: Mapping[str, Weight]) -> Weight:
        first, *others = parts.values()
        if name == "tables.positions.weight":
            return SelectedRows(first, tuple(range(_first_position(self.stock), first.shape[0]))[: shape[0]])
        if name == "tables.token_types.weight" and any(layer.added_types for layer in self.config.layers):
            # The types are for that layer, and not for this table.
            return SelectedRows(first, (0,) * shape[0])
        if name.endswith("position_table"):
            settings = _relative_span(self.stock), self.stock.pos_att_type, self.stock.layer_norm_eps
            return Computed(parts, shape, partial(self._position_table, name.split(".")[1]), settings)
        if first.shape == shape:
            return first
        scale = _query_scale(self.stock) if others else 1.0
        return Computed(parts, shape, partial(_stacked, scale), scale)

    def _relative_sources(self, layer: str) -> dict[str, Shape]:
        width, (span, _) = self.config.hidden_size, _relative_span(self.stock)
        shapes: dict[str, Shape] = {"deberta.encoder.rel_embeddings.weight": (2 * span, width)}
        if "layer_norm" in getattr(self.stock, "norm_rel_ebd", "").lower():
            shapes |= {f"deberta.encoder.LayerNorm.{kind}": (width,) for kind in ("weight", "bias")}
        for module in filter(None, self._position_projections(layer)):
            shapes |= {f"{module}.weight": (width, width), f"{module}.bias": (width,)}
        return shapes

    def _position_projections(self, layer: str) -> list[str | None]:
        """Name what makes keys of the relative embeddings, and what makes queries, if the model uses them."""
        prefix = f"deberta.encoder.layer.{layer}.attention.self."
        prefix += "" if getattr(self.stock, "share_att_key", False) else "pos_"
        terms = {"c2p": "key_proj", "p2c": "query_proj"}
        return [prefix + name if term in self.stock.pos_att_type else None for term, name in terms.items()]

    def _position_table(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Compute DeBERTa's position keys and queries for each offset. transformers does so on every call."""
        from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

        config, (span, furthest) = self.config, _relative_span(self.stock)
        rows = tensors["deberta.encoder.rel_embeddings.weight"]
        if (scale := tensors.get("deberta.encoder.LayerNorm.weight")) is not None:
            rows = F.layer_norm(
                rows, scale.shape, scale, tensors["deberta.encoder.LayerNorm.bias"], config.norm_eps
            )
        offsets = torch.arange(1 - config.max_tokens, config.max_tokens + 1)
        buckets = make_log_bucket_position(offsets, span, furthest).long() if furthest else offsets
        # Its embeddings go by the query's position less the key's, and the queries hold the first scale.
        sides = zip(self._position_projections(layer), (-1, 1), (1, _query_scale(self.stock)), strict=True)
        table = torch.zeros(2, len(offsets), config.hidden_size, dtype=rows.dtype)
        for side, (module, sign, factor) in enumerate(sides):
            if module:
                projected = F.linear(rows, tensors[f"{module}.weight"], tensors[f"{module}.bias"])
                table[side] = factor * projected[(span + sign * buckets).clamp(0, 2 * span - 1)]
        return table.view(2, len(offsets), config.heads, -1).transpose(1, 2)


def _switches(stock: Any) -> Json:
    """Give the fields of `EncoderConfig`, but for the context length."""
    kind, count = stock.model_type, stock.num_hidden_layers
    required = {"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"}
    fields = {"vocab_size": stock.vocab_size, "hidden_size": stock.hidden_size, "layers": [{}] * count}
    fields |= {"heads": stock.num_attention_heads, "token_types": getattr(stock, "type_vocab_size", 0)}
    if kind == "distilbert":
        fields |= {"intermediate_size": stock.hidden_dim, "activation": stock.activation, "norm_eps": 1e-12}
    elif kind == "modernbert":
        required, fields = {}, fields | _modernbert_switches(stock)
    else:
        fields |= {"intermediate_size": stock.intermediate_size, "activation": stock.hidden_act}
        fields |= {"norm_eps": stock.layer_norm_eps}
    if kind == "deberta-v2":
        width, head_size = stock.hidden_size, stock.hidden_size // max(stock.num_attention_heads, 1)
        required = {"embedding_size": width, "attention_head_size": head_size, "conv_groups": 1}
        fields |= {
            "learned_positions": stock.position_biased_input,
            "relative_positions": bool(stock.relative_attention and stock.pos_att_type),
            "layers": [
                {"conv_width": 0 if n else getattr(stock, "conv_kernel_size", 0)} for n in range(count)
            ],
            "conv_activation": getattr(stock, "conv_act", "tanh"),
        }
    for name, value in required.items():
        if getattr(stock, name, value) != value:
            raise msgspec.ValidationError(f"{name} is {getattr(stock, name)!r}, not {value!r}")
    return fields


def _modernbert_switches(stock: Any) -> Json:
    ropes = [stock.rope_parameters[kind] for kind in stock.layer_types]
    if any(rope["rope_type"] != "default" for rope in ropes):
        raise msgspec.ValidationError("rope_type must be 'default'")
    if stock.sliding_window < 1:
        raise msgspec.ValidationError("local_attention must be at least 2")
    windows = (stock.sliding_window * (kind == "sliding_attention") for kind in stock.layer_types)
    return {
        "layers": [
            {"window": window, "rope_theta": rope["rope_theta"], "input_normed": n == 0}
            for n, (window, rope) in enumerate(zip(windows, ropes, strict=True))
        ],
        "activation": stock.hidden_activation,
        "token_types": 0,
        "learned_positions": False,
        "pre_norm": True,
        "final_norm": True,
        "gated_mlp": True,
    } | {
        name: getattr(stock, name)
        for name in ("intermediate_size", "norm_eps", "attention_bias", "mlp_bias", "norm_bias")
    }


def _first_position(stock: Any) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    return int(stock.pad_token_id) + 1 if stock.model_type.endswith("roberta") else 0


def _relative_span(stock: Any) -> tuple[int, int]:
    """Return DeBERTa's relative embeddings on each side, and the offset that buckets reach; 0 with none."""
    furthest = (
        stock.max_relative_positions if stock.max_relative_positions > 0 else stock.max_position_embeddings
    )
    buckets = getattr(stock, "position_buckets", -1)
    return (buckets, furthest) if buckets > 0 else (furthest, 0)


def _query_scale(stock: Any) -> float:
    """DeBERTa scales its scores down by how many terms they have. We put that into the weights."""
    terms = {"c2p", "p2c"}.intersection(getattr(stock, "pos_att_type", None) or ())
    return float((1 + len(terms)) ** -0.5)


def _stacked(first_scale: float, tensors: Mapping[str, Tensor]) -> Tensor:
    first, *others = tensors.values()
    return torch.cat([first * first_scale, *others])


def _renamed(name: str) -> str:
    module, _, kind = name.rpartition(".")
    return f"{module}.{_OLD_SUFFIXES.get(kind, kind)}"
