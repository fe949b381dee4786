"""Reads a published Laya, or one that `laya-train` saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from s1rt.export.backbones.contract import unbound_graphs
from s1rt.export.backbones.encoder.model import Count, Encoder, LayerConfig, Size
from s1rt.export.backbones.encoder.saved_model import NAMES, SavedEncoder, stock_config
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import LAYA_CONFIG, Location
from s1rt.export.checkpoint.tensors import Stored, model_tensors
from s1rt.export.checkpoint.tokenizer import REMEDY, auto_tokenizer, tokenizer_without_specials
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.laya.head import Head
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.laya.config import CONFIG, HEAD, KINDS, SIZES, LayaConfig
from s1rt.runtime.files.text import Json, read_settings
from s1rt.runtime.tokenizer import TOKENIZER

_TOP_LAYER = {
    "attention_norm": "norm1",
    "qkv": "self_attn.in_proj",
    "out": "self_attn.out_proj",
    "mlp_norm": "norm2",
    "up": "linear1",
    "down": "linear2",
}


@dataclass(frozen=True)
class Settings:
    """What affects the answers in rl_agent_config.json."""

    head_layers: Count
    max_len: Size = 512
    head_max_len: Size = 192
    temperature: tuple[object, object, object] = (1, 1, 1)
    temperature_by_options: dict[str, object] = field(default_factory=dict)
    option_layout: str = "sequential"
    act_costs: dict[str, object] = field(default_factory=dict)

    def temperatures(self) -> dict[str, float]:
        return {
            f"{kind}:{size}": _clamped(self.temperature_by_options.get(f"{kind}:{size}", usual))
            for kind, usual in zip(KINDS, self.temperature, strict=True)
            for size in SIZES
        }


def read(location: Location, options: CheckpointOptions) -> ExportableModel:
    options.require_none()
    settings = read_settings(location.file(LAYA_CONFIG), Settings)
    saved = _saved_encoder(location, settings)
    folder = location.within("tokenizer")
    auto = auto_tokenizer(folder)
    special = auto.cls_token_id, auto.sep_token_id, auto.mask_token_id
    if None in special:
        raise CheckpointError(f"The tokenizer of {location.name} lacks a CLS, SEP or mask token. {REMEDY}")
    questions = location.file("questions.json")
    config = LayaConfig(
        location.label,
        settings.max_len,
        settings.head_max_len,
        *special,
        auto.mask_token,
        settings.temperatures(),
        read_settings(questions, dict[str, Json]) if questions.exists() else {},
    )
    files = {
        CONFIG: config.encode(),
        TOKENIZER: tokenizer_without_specials(folder, auto, saved.config.vocab_size),
    }

    encoder, last = Encoder(saved.config), saved.stock.num_hidden_layers - 1
    with torch.device("meta"):
        head = Head(saved.config.hidden_size, len(settings.act_costs) + 1)
    parts = [*unbound_graphs(encoder), UnboundGraph(HEAD, "head", head, str)]
    names = {"types": "type_emb"} | {name: name for name, _ in head.named_modules()}
    for number in range(settings.head_layers):
        names |= {
            f"layers.{last + 1 + number}.{ours}": f"head.layers.{number}.{its}"
            for ours, its in _TOP_LAYER.items()
        }
    tensors = model_tensors(location, lambda name: name != "temperature")  # which the package ignores too
    weights = saved.weights(parts, names, _as_in_transformers(tensors, saved.stock.model_type))

    def reference() -> Reference:
        from s1rt.export.families.laya.reference import LayaReference

        return LayaReference(saved.stock, settings.head_layers, tensors)

    return ExportableModel(encoder, tuple(part.bind(weights) for part in parts), {}, files, reference)


def _saved_encoder(location: Location, settings: Settings) -> SavedEncoder:
    """Read the encoder's config, and put the embedding of a question's kind and the head's layers on it."""
    if settings.option_layout != "sequential":
        raise CheckpointError(
            f"{location.name} has the option_layout {settings.option_layout!r}, which s1rt does not run. "
            "Train it with the sequential layout."
        )
    folder = location.within("encoder")
    if not folder.file("config.json").exists():
        raise CheckpointError(f"{location.name} has no encoder/config.json. Save its encoder's config there.")
    stock = stock_config(folder)
    if stock.model_type not in NAMES:
        raise CheckpointError(
            f"{location.name} has a {stock.model_type} encoder. s1rt runs {', '.join(NAMES)}."
        )
    saved = SavedEncoder.open(folder, stock, settings.max_len)
    if saved.config.max_tokens < settings.max_len:
        raise CheckpointError(
            f"The encoder of {location.name} reads {saved.config.max_tokens} tokens. Lower max_len to that."
        )
    *earlier, last = saved.config.layers
    layers = (
        *earlier,
        replace(last, added_types=len(KINDS)),
        *[LayerConfig(on_top=True)] * settings.head_layers,
    )
    types = len(KINDS) if saved.config.token_types else 0
    return replace(
        saved,
        location=location,
        config=replace(saved.config, layers=layers, token_types=types, final_norm=False),
    )


def _as_in_transformers(tensors: Mapping[str, Stored], model_type: str) -> dict[str, Stored]:
    """Give the encoder's tensors the prefix that they have in a classifier, and name all as modules' are."""
    prefix = NAMES[model_type]["words"].partition(".")[0]
    return {
        (
            prefix + name.removeprefix("encoder")
            if name.startswith("encoder.")
            else name.replace("in_proj_", "in_proj.")
        ): tensor
        for name, tensor in tensors.items()
    }


def _clamped(temperature: object) -> float:
    """The package keeps a temperature between 0.5 and 5, and takes 1 for what is no number."""
    try:
        value = float(str(temperature))
    except ValueError:
        return 1.0
    return min(5.0, max(0.5, value)) if math.isfinite(value) else 1.0
