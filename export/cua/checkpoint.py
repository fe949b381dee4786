"""Reads a Qwen3.5 base model together with one of Cua-S1's adapters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch

from s1rt.export.config import BackboneConfig
from s1rt.export.cua.adapter import LANGUAGE, VISION, read_adapter
from s1rt.export.cua.modules import Letters, VisionConfig, VisionTower
from s1rt.export.source import Contents, Extras, Part, backbone_parts, describe, tokenizer_file
from s1rt.export.tensors import Rows, Weight, model_tensors, require_exactly
from s1rt.runtime.cua.config import CONFIG, CuaConfig
from s1rt.runtime.cua.plan import LETTERS_GRAPH, VISION_GRAPH
from s1rt.runtime.cua.prompt import IMAGE_PAD, LETTERS
from s1rt.runtime.cua.tokens import PromptTokenizer
from s1rt.runtime.documents import Json, as_utf8, read_json
from s1rt.runtime.errors import BundleError, CheckpointError

if TYPE_CHECKING:
    from s1rt.export.reference import Reference

_DRAFT_MODEL = "mtp."
"""Multi-token prediction, which only generation uses."""


@dataclass(frozen=True)
class _Config:
    text_config: BackboneConfig
    vision_config: VisionConfig
    image_token_id: int
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.vision_config.out_hidden_size != self.text_config.hidden_size:
            raise ValueError("the vision tower's out_hidden_size must be the text model's hidden_size")


@dataclass(frozen=True)
class _AddedTokens:
    added_tokens_decoder: dict[int, object] = field(default_factory=dict)


def read(folder: Path, extras: Extras) -> Contents:
    if extras.adapter is None:
        raise CheckpointError(
            f"{folder} is a Qwen3.5 base model. Give Cua-S1's text or multimodal adapter with --adapter."
        )
    base = read_json(folder / "config.json", _Config, CheckpointError)
    config = base.text_config
    files = {"tokenizer.json": tokenizer_file(folder / "tokenizer.json", config)}
    files["tokenizer_config.json"] = as_utf8(folder / "tokenizer_config.json", CheckpointError)
    letter_ids = _letter_ids(folder, base)

    output_matrix = f"{LANGUAGE}embed_tokens.weight" if base.tie_word_embeddings else "lm_head.weight"
    with torch.device("meta"):
        vision = Part(VISION_GRAPH, "encoder", VisionTower(base.vision_config), _vision_tensor)
        letters = Part(
            LETTERS_GRAPH, "head", Letters(config.hidden_size, len(LETTERS)), lambda _: LETTERS_GRAPH
        )
    backbone = backbone_parts(config, LANGUAGE)
    expected = {name: shape for part in (vision, *backbone) for name, shape in part.shapes().items()}
    stored = {
        name: tensor for name, tensor in model_tensors(folder).items() if not name.startswith(_DRAFT_MODEL)
    }
    require_exactly(stored, expected | {output_matrix: (config.vocab_size, config.hidden_size)}, str(folder))

    adapter = read_adapter(extras.adapter.folder, stored)
    cua = CuaConfig.from_checkpoint(folder, adapter.mode, extras.max_pixels)
    files[CONFIG] = msgspec.json.format(msgspec.json.encode(cua), indent=1)
    unmerged: dict[str, Weight] = {**stored, LETTERS_GRAPH: Rows(stored[output_matrix], letter_ids)}

    def reference() -> "Reference":
        from s1rt.export.cua.reference import CuaReference

        return CuaReference(read_json(folder / "config.json", Json), unmerged, adapter)

    parts = [vision, *backbone, letters] if cua.vision else [*backbone, letters]
    return Contents(
        config,
        describe(config, cua.max_tokens, base.image_token_id),
        tuple(part.bind({**unmerged, **adapter.merged}) for part in parts),
        {"image_tokens": cua.max_image_tokens} if cua.vision else {},
        files,
        reference,
    )


def _letter_ids(folder: Path, base: _Config) -> tuple[int, ...]:
    """Also holds the tokenizer to the config, since a GPU would read a missing embedding in silence."""
    settings, remedy = folder / "tokenizer_config.json", "Take all the files from the same checkpoint."
    highest = max(read_json(settings, _AddedTokens, CheckpointError).added_tokens_decoder, default=0)
    if highest >= base.text_config.vocab_size:
        raise CheckpointError(
            f"{settings} has token id {highest}, but the model has {base.text_config.vocab_size} embeddings. "
            + remedy
        )
    try:
        placeholder, *letters = map(PromptTokenizer(folder).id_of, (IMAGE_PAD, *LETTERS))
    except BundleError as error:
        raise CheckpointError(str(error)) from error
    if placeholder != base.image_token_id:
        raise CheckpointError(
            f"{folder / 'config.json'} has the image_token_id {base.image_token_id}, "
            f"but the tokenizer's {IMAGE_PAD} is {placeholder}. {remedy}"
        )
    return tuple(letters)


def _vision_tensor(name: str) -> str:
    return VISION + name.replace("projection.", "patch_embed.proj.")
