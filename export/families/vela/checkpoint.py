"""Reads a Vela 2.0 decoder checkpoint."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from s1rt.export.backbones.qwen35.config import BackboneConfig, backbone_config
from s1rt.export.backbones.qwen35.lora import read_adapter
from s1rt.export.backbones.qwen35.parts import Qwen35, backbone_graphs, tokenizer_file
from s1rt.export.backbones.reference import Reference
from s1rt.export.checkpoint.graphs import UnboundGraph
from s1rt.export.checkpoint.locate import Location
from s1rt.export.checkpoint.tensors import (
    Shape,
    Stored,
    Weight,
    indexed_names,
    listing,
    model_tensors,
    require_exactly,
    require_names,
    tensors_in,
)
from s1rt.export.families.contract import CheckpointOptions, ExportableModel
from s1rt.export.families.vela.heads import SPAN_HEADS, CandidateHead, SpanHead
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.vela.config import CALIBRATION, CONFIG, read_calibration, read_config
from s1rt.runtime.families.vela.readouts import AXIS_LIMITS
from s1rt.runtime.files.text import Json, as_utf8, read_settings
from s1rt.runtime.tokenizer import TOKENIZER

BACKBONE = "backbone."

_BROAD_FILE = "broad_head.safetensors"
_NAMINGS = ({"": ""}, {"": BACKBONE})
"""An adapter was trained on the whole model, or on its backbone alone."""


@dataclass(frozen=True)
class _Config:
    backbone_config: Json


def read(location: Location, options: CheckpointOptions) -> ExportableModel:
    if options.max_pixels is not None or options.modality:
        raise CheckpointError("--max-pixels and --modality are for Cua-S1, not for Vela. Leave them out.")
    folder = location.folder
    location.fetch(CONFIG, CALIBRATION, TOKENIZER)
    vela, fields = read_config(folder), read_settings(folder / CONFIG, _Config).backbone_config
    config = backbone_config(fields, folder / CONFIG)
    read_calibration(folder)
    files = {name: as_utf8(folder / name, CheckpointError) for name in (CONFIG, CALIBRATION)}
    files[TOKENIZER] = tokenizer_file(location, config)

    with torch.device("meta"):
        candidate = CandidateHead(config.hidden_size, vela.head_dim)
    parts = [
        *backbone_graphs(config, BACKBONE),
        UnboundGraph(
            "candidate", "head", candidate, lambda name: name if name == "set_bias" else f"head.{name}"
        ),
        _span_head("span_router", config, vela.span_head.d, vela.span_head.slots),
    ]
    if names := indexed_names(location):
        require_names(names, _shapes(parts, config), location.name)
    broad = _broad_tensors(location)
    if broad is not None:
        sizes = (_rows(broad, name, folder) for name in ("K.weight", "slot.weight"))
        parts.append(_span_head("span_broad", config, *sizes))
    shapes, tables = _shapes(parts, config), [name for part in parts for name in part.tables()]
    adapter = read_adapter(options.adapter, shapes, _NAMINGS, tables) if options.adapter else None

    stored = model_tensors(location)
    if broad and (repeated := broad.keys() & stored.keys()):
        raise CheckpointError(
            f"{folder / _BROAD_FILE} repeats the model's {listing(repeated)}. Download it again."
        )
    stored |= broad or {}
    require_exactly(stored, shapes, location.name)
    tensors: Mapping[str, Weight] = adapter.apply(stored) if adapter else stored
    if options.adapter:
        renamed = {"model_name": f"{vela.model_name}+{options.adapter.label}"}
        files[CONFIG] = json.dumps(read_settings(folder / CONFIG, Json) | renamed, indent=1).encode()

    def reference() -> Reference:
        from s1rt.export.families.vela.reference import VelaReference

        return VelaReference(fields, tensors, BACKBONE, adapter.config if adapter else None)

    graphs = tuple(part.bind(tensors) for part in parts)
    return ExportableModel(Qwen35(config, vela.max_length), graphs, AXIS_LIMITS, files, reference)


def _span_head(graph: str, config: BackboneConfig, size: int, slots: int) -> UnboundGraph:
    with torch.device("meta"):
        return UnboundGraph(
            graph, "head", SpanHead(config.hidden_size, size, slots), SPAN_HEADS[graph].__add__
        )


def _shapes(parts: Sequence[UnboundGraph], config: BackboneConfig) -> dict[str, Shape]:
    shapes = {name: shape for part in parts for name, shape in part.shapes().items()}
    for prefix in (SPAN_HEADS[part.name] for part in parts if part.name in SPAN_HEADS):
        # Checkpoints store this output layer, but the published model never applies it.
        shapes |= {f"{prefix}o.weight": (1, config.hidden_size), f"{prefix}o.bias": (1,)}
    return shapes


def _broad_tensors(location: Location) -> dict[str, Stored] | None:
    path = location.file(_BROAD_FILE)
    return tensors_in(path) if path.exists() or path.is_symlink() else None


def _rows(broad: dict[str, Stored], name: str, folder: Path) -> int:
    """No config gives the broad head's sizes."""
    name = SPAN_HEADS["span_broad"] + name
    if name not in broad or len(broad[name].shape) != 2 or not broad[name].shape[0]:
        raise CheckpointError(f"{name} is missing or misshapen in {folder / _BROAD_FILE}. Download it again.")
    return broad[name].shape[0]
