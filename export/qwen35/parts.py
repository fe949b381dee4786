"""Cuts Qwen3.5's text backbone into graphs."""

from collections.abc import Callable

import torch
from tokenizers import Tokenizer

from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.qwen35.config import BackboneConfig
from s1rt.export.qwen35.model import Input, Stage
from s1rt.runtime.bundle.manifest import Backbone
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import as_utf8
from s1rt.runtime.files.tokenizer import read_tokenizer


def backbone_graphs(config: BackboneConfig, prefix: str) -> list[UnboundGraph]:
    """The input graph and the stages, for a checkpoint whose backbone's tensors start with `prefix`."""

    def renumbered(first: int) -> Callable[[str], str]:
        return lambda name: prefix + shift_layer(name, first)

    with torch.device("meta"):
        parts = [UnboundGraph("input", "input", Input(config), renumbered(0))]
        for name, layers in config.stages().items():
            stage = Stage(
                config.cut_to(layers), first=layers.start == 0, last=layers.stop == config.num_hidden_layers
            )
            parts.append(UnboundGraph(name, "stage", stage, renumbered(layers.start)))
    return parts


def shift_layer(name: str, layers: int) -> str:
    """Add `layers` to the number of the layer in a parameter's name, if it has one."""
    if not name.startswith("layers."):
        return name
    _, index, rest = name.split(".", 2)
    return f"layers.{int(index) + layers}.{rest}"


def backbone_record(config: BackboneConfig, max_tokens: int, image_token_id: int | None = None) -> Backbone:
    stages = (part for part in backbone_graphs(config, "") if part.role == "stage")
    matrices = sum(p.numel() for stage in stages for p in stage.module.parameters() if p.ndim == 2)
    return Backbone(
        config.hidden_size,
        config.vocab_size,
        max_tokens,
        config.linear_conv_kernel_dim,
        matrices,
        image_token_id,
    )


def tokenizer_file(location: Location, config: BackboneConfig) -> bytes:
    path = location.file("tokenizer.json")
    if not path.exists():
        raise CheckpointError(
            f"{path} is missing. Save the tokenizer beside the model, with its own save_pretrained."
        )
    require_embeddings(read_tokenizer(path, CheckpointError), config, str(path))
    return as_utf8(path, CheckpointError)


def require_embeddings(tokenizer: Tokenizer, config: BackboneConfig, source: str) -> None:
    """Fail if a token has no embedding, since a GPU would read past the table in silence."""
    highest = max(tokenizer.get_vocab().values(), default=0)
    if highest >= config.vocab_size:
        raise CheckpointError(
            f"{source} has token id {highest}, but the model has {config.vocab_size} embeddings. "
            "Take the tokenizer from the same checkpoint."
        )
