"""Reads a Qwen3.5 model as transformers saves it: text only or with its vision tower, tied or not."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from s1rt.export.backbones.qwen35.config import BackboneConfig, backbone_config
from s1rt.export.backbones.qwen35.lora import OUTPUT_MATRIX, Adapter, read_adapter
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tensors import (
    Shape,
    Weight,
    equal_values,
    indexed_names,
    model_tensors,
    require_exactly,
    require_names,
)
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json, read_settings

LANGUAGE, VISION = "model.language_model.", "model.visual."
EMBEDDINGS = f"{LANGUAGE}embed_tokens.weight"

TEXT_NAMINGS = ({"model.": LANGUAGE, "lm_head.": "lm_head."}, {"": LANGUAGE})
"""Those of Qwen3_5ForCausalLM and Qwen3_5TextModel, on which an adapter may have been trained."""
MULTIMODAL_NAMINGS = ({"": ""}, {"": "model."})
"""Those of Qwen3_5ForConditionalGeneration and Qwen3_5Model."""

_DRAFT_MODEL = "mtp."
"""Multi-token prediction, which only generation uses."""


@dataclass(frozen=True)
class _Config:
    text_config: Json | None = None
    """A text-only model has these settings at the top."""
    vision_config: Json | None = None
    image_token_id: int | None = None
    tie_word_embeddings: bool | None = None


@dataclass(frozen=True)
class QwenModel:
    location: Location
    config: BackboneConfig
    text_fields: Json
    vision_fields: Json | None
    image_token_id: int | None
    tied: bool

    @classmethod
    def open(cls, location: Location) -> "QwenModel":
        """Read the config alone."""
        path = location.file("config.json")
        top = read_settings(path, _Config)
        text = top.text_config or read_settings(path, Json)
        tied = text.get("tie_word_embeddings") if top.tie_word_embeddings is None else top.tie_word_embeddings
        return cls(
            location, backbone_config(text, path), text, top.vision_config, top.image_token_id, bool(tied)
        )

    def check(self, parts: Sequence[UnboundGraph], adapter: Location | None) -> Adapter | None:
        """Hold the index and an adapter to these graphs, before the model's weights are downloaded."""
        shapes = self._shapes(parts)
        if listed := list(filter(_used_with(shapes), indexed_names(self.location))):
            require_names(listed, self._stored_names(shapes, listed).values(), self.location.name)
        tables = [name for part in parts for name in part.tables()]
        return (
            read_adapter(adapter, shapes, (*TEXT_NAMINGS, *MULTIMODAL_NAMINGS), tables) if adapter else None
        )

    def weights(self, parts: Sequence[UnboundGraph], adapter: Adapter | None) -> dict[str, Weight]:
        """Download and check the tensors of these graphs and the output matrix, and apply an adapter.

        Whichever class saved them, they get the names that the model with a vision tower gives them.
        """
        shapes = self._shapes(parts)
        tensors = model_tensors(self.location, _used_with(shapes))
        stored_as = self._stored_names(shapes, tensors)
        require_exactly(tensors, {stored: shapes[n] for n, stored in stored_as.items()}, self.location.name)

        weights: dict[str, Weight] = {name: tensors[stored] for name, stored in stored_as.items()}
        if self.tied:
            output, embeddings = weights[OUTPUT_MATRIX], weights[EMBEDDINGS]
            if output is not embeddings and not equal_values(output, embeddings):
                raise CheckpointError(
                    f"The config of {self.location.name} ties {OUTPUT_MATRIX} to the embeddings, but they "
                    "differ. Give it tie_word_embeddings false, or remove the tensor."
                )
            weights[OUTPUT_MATRIX] = embeddings
        return adapter.apply(weights) if adapter else weights

    def _shapes(self, parts: Sequence[UnboundGraph]) -> dict[str, Shape]:
        shapes = {name: shape for part in parts for name, shape in part.shapes().items()}
        return shapes | {OUTPUT_MATRIX: (self.config.vocab_size, self.config.hidden_size)}

    def _stored_names(self, wanted: Collection[str], present: Collection[str]) -> dict[str, str]:
        prefix = LANGUAGE if any(name.startswith(LANGUAGE) for name in present) else "model."
        stored = {name: name.replace(LANGUAGE, prefix) for name in wanted}
        if self.tied and OUTPUT_MATRIX not in present:
            stored[OUTPUT_MATRIX] = stored[EMBEDDINGS]
        elif self.tied and stored[EMBEDDINGS] not in present:  # safetensors' save_model keeps this name
            stored[EMBEDDINGS] = OUTPUT_MATRIX
        return stored


def _used_with(names: Collection[str]) -> Callable[[str], bool]:
    """Return a test for the stored tensors that matter to a model with these."""
    unused = (_DRAFT_MODEL,) if any(name.startswith(VISION) for name in names) else (_DRAFT_MODEL, VISION)
    return lambda name: not name.startswith(unused)
