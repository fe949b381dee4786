"""What a family's reader makes of a checkpoint: modules to trace, their weights, and a reference."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from tokenizers import Tokenizer

from s1rt.export.backbone import Input, Stage
from s1rt.export.config import BackboneConfig
from s1rt.export.locate import Location
from s1rt.export.ops import Traceable
from s1rt.export.tensors import Shape, Weight
from s1rt.runtime.cua.config import Modality
from s1rt.runtime.digests import digest_of
from s1rt.runtime.documents import as_utf8
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.manifest import Backbone, Role

if TYPE_CHECKING:
    from s1rt.export.reference import Reference


@dataclass(frozen=True)
class Extras:
    """What the user says besides the checkpoint."""

    adapter: Location | None = None
    max_pixels: int | None = None
    modality: Modality | None = None


@dataclass(frozen=True)
class Part:
    """A module, on the meta device, and the checkpoint's name for each of its parameters."""

    name: str
    role: Role
    module: Traceable
    tensor_name: Callable[[str], str]

    def shapes(self) -> dict[str, Shape]:
        return {self.tensor_name(name): tuple(p.shape) for name, p in self.module.named_parameters()}

    def tables(self) -> list[str]:
        """The checkpoint's names for its embedding tables."""
        modules = self.module.named_modules()
        return [
            self.tensor_name(f"{name}.weight") for name, m in modules if isinstance(m, torch.nn.Embedding)
        ]

    def bind(self, tensors: Mapping[str, Weight]) -> "GraphSource":
        weights = {name: tensors[self.tensor_name(name)] for name, _ in self.module.named_parameters()}
        return GraphSource(self.name, self.role, self.module, weights)


@dataclass(frozen=True)
class GraphSource:
    name: str
    role: Role
    module: Traceable
    weights: Mapping[str, Weight]

    @property
    def digests(self) -> dict[str, str]:
        return {name: weight.digest for name, weight in self.weights.items()}


@dataclass(frozen=True)
class Contents:
    config: BackboneConfig
    backbone: Backbone
    graphs: tuple[GraphSource, ...]
    """In running order."""
    axis_limits: Mapping[str, int]
    model_files: Mapping[str, bytes]
    """What the family's planner reads."""
    reference: Callable[[], "Reference"]
    """Called only when something must be frozen, since it imports transformers."""


def backbone_parts(config: BackboneConfig, prefix: str) -> list[Part]:
    """The input graph and the stages, for a checkpoint whose backbone's tensors start with `prefix`."""

    def renumbered(first: int) -> Callable[[str], str]:
        def tensor_name(name: str) -> str:
            if not name.startswith("layers."):
                return prefix + name
            _, index, rest = name.split(".", 2)
            return f"{prefix}layers.{first + int(index)}.{rest}"

        return tensor_name

    with torch.device("meta"):
        parts = [Part("input", "input", Input(config), renumbered(0))]
        for name, layers in config.stages().items():
            stage = Stage(
                config.cut_to(layers), first=layers.start == 0, last=layers.stop == config.num_hidden_layers
            )
            parts.append(Part(name, "stage", stage, renumbered(layers.start)))
    return parts


def describe(config: BackboneConfig, max_tokens: int, image_token_id: int | None = None) -> Backbone:
    stages = (part for part in backbone_parts(config, "") if part.role == "stage")
    matrices = sum(p.numel() for stage in stages for p in stage.module.parameters() if p.ndim == 2)
    return Backbone(
        config.hidden_size,
        config.vocab_size,
        max_tokens,
        config.linear_conv_kernel_dim,
        matrices,
        image_token_id,
    )


def weights_digest(graphs: Iterable[GraphSource]) -> str:
    return digest_of({graph.name: graph.digests for graph in graphs})


def tokenizer_file(location: Location, config: BackboneConfig) -> bytes:
    path = location.file("tokenizer.json")
    if not path.exists():
        raise CheckpointError(
            f"{path} is missing. Save the tokenizer beside the model, with its own save_pretrained."
        )
    content = as_utf8(path, CheckpointError)
    try:
        highest = max(Tokenizer.from_buffer(content).get_vocab().values(), default=0)
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} is not a valid tokenizer ({error}). Download it again.") from error
    if highest >= config.vocab_size:
        raise CheckpointError(
            f"{path} has token id {highest}, but the model has {config.vocab_size} embeddings. "
            "Take the tokenizer from the same checkpoint."
        )
    return content
