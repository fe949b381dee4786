"""Reads the settings of Qwen3.5's image processor from a checkpoint. It needs no torch."""

import math
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json, convert_settings, read_settings
from s1rt.runtime.images.vision import Deviation, Size, Vision

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class _Tower:
    patch_size: Size
    spatial_merge_size: Size
    temporal_patch_size: Size
    num_position_embeddings: Size
    in_channels: int = 3


@dataclass(frozen=True)
class _Base:
    vision_config: _Tower | None = None


@dataclass(frozen=True)
class _Areas:
    shortest_edge: Size | None = None
    longest_edge: Size | None = None


@dataclass(frozen=True)
class _Processor:
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    image_mean: tuple[float, float, float]
    image_std: tuple[Deviation, Deviation, Deviation]
    size: _Areas | None = None
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    """The older spelling of `size`, which wins where both are given."""


_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "image_processor_type": (
        "Qwen2VLImageProcessorFast",
        "Qwen2VLImageProcessor",
        "Qwen2VLImageProcessorPil",
    ),
    "do_convert_rgb": (True,),
    "do_resize": (True,),
    "resample": (3,),  # bicubic
    "do_rescale": (True,),
    "rescale_factor": (1 / 255,),
    "do_normalize": (True,),
    "do_center_crop": (False, None),
    "do_pad": (False, None),
}


@dataclass(frozen=True)
class _Nested:
    image_processor: Json | None = None


def processor_file(folder: Path) -> Path:
    """Find the image processor's settings. As in transformers 5, those in processor_config.json win."""
    nested, own = (folder / name for name in PROCESSOR_FILES)
    if nested.exists() and read_settings(nested, _Nested).image_processor:
        return nested
    if not own.exists():
        raise CheckpointError(
            f"{own} is missing, and no {nested.name} describes the image processor. "
            "Save the base model's processor there or, if the model reads text, give --modality text."
        )
    return own


def read_vision(base: Path, path: Path) -> Vision:
    """Read how images are prepared, from a base's config.json and its processor's settings at `path`."""
    tower = read_settings(base, _Base).vision_config
    if tower is None:
        raise CheckpointError(f"{base} has no vision_config. Use a base that reads images.")
    table_side = math.isqrt(tower.num_position_embeddings)
    if tower.in_channels != 3 or table_side**2 != tower.num_position_embeddings:
        raise CheckpointError(
            f"{base}: s1rt needs 3 in_channels and a square num_position_embeddings, "
            f"not {tower.in_channels} and {tower.num_position_embeddings}."
        )
    fields = read_settings(path, _Nested).image_processor or read_settings(path, Json)
    for name, value in fields.items():
        if name in _IMPLEMENTED and value not in _IMPLEMENTED[name]:
            raise CheckpointError(
                f"{path} sets {name} to {value!r}; s1rt implements only {_IMPLEMENTED[name][0]!r}. "
                "Take the file from the base model."
            )
    processor = convert_settings(fields, _Processor, path)
    areas = processor.size or _Areas()
    min_area, max_area = (
        processor.min_pixels or areas.shortest_edge,
        processor.max_pixels or areas.longest_edge,
    )
    if not (min_area and max_area):
        raise CheckpointError(f"{path} has no size with both edges. Take it from the base model.")
    sizes = (tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size)
    if (cut := (processor.patch_size, processor.merge_size, processor.temporal_patch_size)) != sizes:
        raise CheckpointError(
            f"{path} has the patch, merge and temporal sizes {cut}, but {base.name} has {sizes}. "
            "Take both files from the same checkpoint."
        )
    return Vision(
        *sizes,
        table_side=table_side,
        min_area=min_area,
        max_area=max_area,
        mean=processor.image_mean,
        std=processor.image_std,
    )
