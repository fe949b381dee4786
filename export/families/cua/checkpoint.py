"""Reads Cua-S1: a Qwen3.5 model with a LoRA adapter, or with the adapter merged in."""

import logging
from dataclasses import dataclass, field, replace

import msgspec
import torch

from s1rt.export.backbones.qwen35.letters import letters_graph
from s1rt.export.backbones.qwen35.lora import OUTPUT_MATRIX, Adapter, read_adapter_config
from s1rt.export.backbones.qwen35.parts import Qwen35, backbone_graphs, tokenizer_file
from s1rt.export.backbones.qwen35.saved_model import LANGUAGE, TEXT_NAMINGS, VISION, QwenModel
from s1rt.export.backbones.qwen35.vision import VisionConfig, VisionTower
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.graphs import UnboundGraph, weights_digest
from s1rt.export.checkpoint.locate import Location
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.cua.config import read_cua_config
from s1rt.export.families.cua.published import name_and_version, published_modality
from s1rt.runtime.errors import BundleError, CheckpointError
from s1rt.runtime.families.cua.config import CONFIG, Modality
from s1rt.runtime.families.cua.planner import VISION_GRAPH
from s1rt.runtime.families.cua.prompt import IMAGE_PAD, LETTERS, PromptTokenizer
from s1rt.runtime.files.text import as_utf8, read_settings
from s1rt.runtime.images.processor import PROCESSOR_FILES
from s1rt.runtime.tokenizer import TOKENIZER, TOKENIZER_SETTINGS

_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class _AddedTokens:
    added_tokens_decoder: dict[int, object] = field(default_factory=dict)


def recognises(location: Location, options: CheckpointOptions) -> bool:
    adapter = options.adapter
    return adapter is not None and published_modality(adapter, read_adapter_config(adapter)) is not None


def read(location: Location, options: CheckpointOptions) -> ExportableModel:
    qwen = QwenModel.open(location)
    config = qwen.config
    location.fetch(TOKENIZER, TOKENIZER_SETTINGS)
    files = {TOKENIZER: tokenizer_file(location, config)}
    files[TOKENIZER_SETTINGS] = as_utf8(location.folder / TOKENIZER_SETTINGS, CheckpointError)
    placeholder, *letter_ids = _special_ids(qwen)

    backbone, tower = backbone_graphs(config, LANGUAGE), _vision_tower(qwen)
    adapter = qwen.check([*tower, *backbone], options.adapter)
    modality = options.modality or _modality(qwen, adapter)
    if modality == "multimodal":
        location.fetch(*PROCESSOR_FILES)
    cua = read_cua_config(location.folder, modality, options.max_pixels)

    parts = backbone if modality == "text" else [*tower, *backbone]
    weights = qwen.weights(parts, adapter)
    graphs = (*(part.bind(weights) for part in parts), letters_graph(weights[OUTPUT_MATRIX], letter_ids))
    name, version = name_and_version(location, adapter, modality, weights_digest(graphs))
    files[CONFIG] = msgspec.json.format(
        msgspec.json.encode(replace(cua, name=name, version=version)), indent=1
    )

    def reference() -> Reference:
        from s1rt.export.families.cua.reference import CuaReference

        return CuaReference(qwen, weights, adapter, letter_ids)

    limits = {"image_tokens": cua.max_image_tokens} if cua.vision else {}
    return ExportableModel(Qwen35(config, cua.max_tokens, placeholder), graphs, limits, files, reference)


def _modality(qwen: QwenModel, adapter: Adapter | None) -> Modality:
    """Infer the modality: screenshots, if the class that the model was trained as has a vision tower."""
    if qwen.vision_fields is None or (adapter and adapter.naming in TEXT_NAMINGS):
        return "text"
    if not (adapter and any(name.startswith(VISION) for name in adapter.updates)):
        _log.warning("Assuming that the model reads screenshots. If it reads text, give --modality text.")
    return "multimodal"


def _vision_tower(qwen: QwenModel) -> list[UnboundGraph]:
    if qwen.vision_fields is None:
        return []
    try:
        config = msgspec.convert(qwen.vision_fields, VisionConfig)
        if config.out_hidden_size != qwen.config.hidden_size:
            raise msgspec.ValidationError("out_hidden_size must be the text model's hidden_size")
    except msgspec.ValidationError as cause:
        raise CheckpointError(
            f"{qwen.location.folder / 'config.json'} describes a vision tower that s1rt cannot run: "
            f"{cause}. Check that setting."
        ) from cause
    with torch.device("meta"):
        return [UnboundGraph(VISION_GRAPH, "encoder", VisionTower(config), _vision_tensor)]


def _special_ids(qwen: QwenModel) -> list[int]:
    """Return the ids of the image placeholder and the letters.

    It also holds the tokenizer to the config, since a GPU would read a missing embedding in silence.
    """
    folder, vocabulary = qwen.location.folder, qwen.config.vocab_size
    settings, remedy = folder / "tokenizer_config.json", "Take all the files from the same checkpoint."
    highest = max(read_settings(settings, _AddedTokens).added_tokens_decoder, default=0)
    if highest >= vocabulary:
        raise CheckpointError(
            f"{settings} has token id {highest}, but the model has {vocabulary} embeddings. {remedy}"
        )
    try:
        ids = list(map(PromptTokenizer(folder).id_of, (IMAGE_PAD, *LETTERS)))
    except BundleError as error:
        raise CheckpointError(str(error)) from error
    if qwen.image_token_id not in (None, ids[0]):
        raise CheckpointError(
            f"{folder / 'config.json'} has the image_token_id {qwen.image_token_id}, "
            f"but the tokenizer's {IMAGE_PAD} is {ids[0]}. {remedy}"
        )
    return ids


def _vision_tensor(name: str) -> str:
    return VISION + name.replace("projection.", "patch_embed.proj.")
