"""Reads a Vela 2.0 decoder checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from s1rt.export.config import BackboneConfig
from s1rt.export.source import Contents, Extras, Part, backbone_parts, describe, tokenizer_file
from s1rt.export.tensors import Shape, Stored, listing, model_tensors, require_exactly, tensors_in
from s1rt.export.vela.heads import CandidateHead, SpanHead
from s1rt.runtime.documents import Json, as_utf8, read_json
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.vela.config import CALIBRATION, CONFIG, TOKENIZER, read_calibration, read_config
from s1rt.runtime.vela.readouts import AXIS_LIMITS

if TYPE_CHECKING:
    from s1rt.export.reference import Reference

BACKBONE = "backbone."
SPAN_HEADS = {"span_router": "span2.", "span_broad": "span_broad."}
"""The prefix of each span head's tensors, by its graph's name."""

_BROAD_FILE = "broad_head.safetensors"

T = TypeVar("T")


@dataclass(frozen=True)
class _Config(Generic[T]):
    backbone_config: T


def read(folder: Path, extras: Extras) -> Contents:
    if extras != Extras():
        raise CheckpointError("--adapter and --max-pixels are for Cua-S1, not for Vela. Leave them out.")
    vela = read_config(folder)
    config = read_json(folder / CONFIG, _Config[BackboneConfig], CheckpointError).backbone_config
    read_calibration(folder)  # so that an error names the user's file
    files = {name: as_utf8(folder / name, CheckpointError) for name in (CONFIG, CALIBRATION)}
    files[TOKENIZER] = tokenizer_file(folder / TOKENIZER, config)

    tensors = model_tensors(folder)
    head_sizes = {"span_router": (vela.span_head.d, vela.span_head.slots)}
    if (folder / _BROAD_FILE).exists() or (folder / _BROAD_FILE).is_symlink():
        broad = tensors_in(folder / _BROAD_FILE)
        head_sizes["span_broad"] = (_rows(broad, "K.weight", folder), _rows(broad, "slot.weight", folder))
        if repeated := broad.keys() & tensors.keys():
            raise CheckpointError(
                f"{folder / _BROAD_FILE} repeats the model's {listing(repeated)}. Download it again."
            )
        tensors |= broad

    parts = backbone_parts(config, BACKBONE)
    unused: dict[str, Shape] = {}
    with torch.device("meta"):
        candidate = CandidateHead(config.hidden_size, vela.head_dim)
        parts.append(
            Part("candidate", "head", candidate, lambda name: name if name == "set_bias" else f"head.{name}")
        )
        for graph, sizes in head_sizes.items():
            prefix = SPAN_HEADS[graph]
            parts.append(Part(graph, "head", SpanHead(config.hidden_size, *sizes), prefix.__add__))
            # Checkpoints store this output layer, but the published model never applies it.
            unused |= {f"{prefix}o.weight": (1, config.hidden_size), f"{prefix}o.bias": (1,)}
    require_exactly(tensors, unused | {n: s for part in parts for n, s in part.shapes().items()}, str(folder))

    def reference() -> "Reference":
        from s1rt.export.vela.reference import VelaReference

        return VelaReference(read_json(folder / CONFIG, _Config[Json]).backbone_config, tensors, BACKBONE)

    graphs = tuple(part.bind(tensors) for part in parts)
    return Contents(config, describe(config, vela.max_length), graphs, AXIS_LIMITS, files, reference)


def _rows(broad: dict[str, Stored], name: str, folder: Path) -> int:
    """No config gives the broad head's sizes."""
    name = SPAN_HEADS["span_broad"] + name
    if name not in broad or len(broad[name].shape) != 2 or not broad[name].shape[0]:
        raise CheckpointError(f"{name} is missing or misshapen in {folder / _BROAD_FILE}. Download it again.")
    return broad[name].shape[0]
