"""What the runtime knows about a Cua-S1 model, and the limits on its requests."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.text import Json, convert_settings, read_settings
from s1rt.scoring.arrays import Ints

CONFIG = "cua.json"

PUBLISHED_NAME = "cua-s1-4b-0.2"
"""Clients send this name, so every Cua-S1 model answers to it as well as to its own."""
PUBLISHED_VERSION = "cua-ai/cua-s1-4b-0.2@16818868b0cc7813808aae4e87b417657046ab79"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

Modality = Literal["text", "multimodal"]

DEFAULT_MAX_PIXELS = 1024 * 1024
HIGHEST_MAX_PIXELS = 1 << 25  # an 8K screen
MAX_ASPECT = 200

_TEXT_TOKENS, _MULTIMODAL_TOKENS = 16_384, 4096
_TEXT_BODY_BYTES = 4 << 20

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Spread = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Vision:
    """How an image becomes the patches that the vision tower reads."""

    patch_size: _Size
    merge_size: _Size
    """An image token is a square of this many patches a side."""
    frames: _Size
    """The tower was made for video, so each patch holds the image this many times."""
    table_side: _Size
    """The side of the square table of position embeddings."""
    min_area: _Size
    max_area: _Size
    mean: tuple[float, float, float]
    std: tuple[_Spread, _Spread, _Spread]

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch_size**2

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    def token_grid(self, width: ArrayLike, height: ArrayLike) -> Ints:
        """[2, ...]: the rows and columns of image tokens that images of these sizes are resized to."""
        sides = np.array(np.broadcast_arrays(height, width), np.float64)
        area, step = sides[0] * sides[1], self.token_side
        nearest = np.rint(sides / step)
        enlarged = np.ceil(sides * np.sqrt(self.min_area / area) / step)
        shrunk = np.maximum(np.floor(sides / np.sqrt(area / self.max_area) / step), 1)
        rounded_area = nearest[0] * nearest[1] * step**2
        outside = [rounded_area > self.max_area, rounded_area < self.min_area]
        return np.asarray(np.select(outside, [shrunk, enlarged], nearest), np.int32)


@dataclass(frozen=True)
class CuaConfig:
    mode: Modality
    max_pixels: _Size
    max_tokens: _Size
    """The longest prompt, image tokens included."""
    max_image_tokens: int
    """The most tokens that an accepted image has; 0 in text mode."""
    vision: Vision | None
    """None in text mode."""
    name: str = PUBLISHED_NAME
    version: str = PUBLISHED_VERSION
    """What responses give as their `model`, before the modality."""

    @classmethod
    def from_checkpoint(cls, base_folder: Path, mode: Modality, max_pixels: int | None = None) -> "CuaConfig":
        base = base_folder / "config.json"
        config = read_settings(base, _Base)
        window = (config.text_config or config).max_position_embeddings
        if mode == "text":
            if max_pixels is not None:
                raise CheckpointError("A text model reads no images. Leave out --max-pixels.")
            return cls(mode, DEFAULT_MAX_PIXELS, min(_TEXT_TOKENS, window), 0, None)

        max_pixels = DEFAULT_MAX_PIXELS if max_pixels is None else max_pixels
        if not 1 <= max_pixels <= HIGHEST_MAX_PIXELS:
            raise CheckpointError(
                f"--max-pixels must lie between 1 and {HIGHEST_MAX_PIXELS}, not {max_pixels}. "
                "It is width times height, such as 2073600 for 1920x1080."
            )
        vision = read_vision(base, processor_file(base_folder))
        image_tokens, default_tokens = (
            int(vision.token_grid(*largest_image(vision, pixels)).prod())
            for pixels in (max_pixels, DEFAULT_MAX_PIXELS)
        )
        if image_tokens >= window:
            raise CheckpointError(
                f"An image of {max_pixels} pixels takes up to {image_tokens} tokens, "
                f"but the model's window is {window}. Lower --max-pixels."
            )
        # A larger image must not take the room that the text has by default.
        max_tokens = min(_MULTIMODAL_TOKENS + max(image_tokens - default_tokens, 0), window)
        return cls(mode, max_pixels, max_tokens, image_tokens, vision)

    @property
    def max_side(self) -> int:
        return _max_side(self.max_pixels)

    @property
    def max_image_bytes(self) -> int:
        return 4 * max(self.max_pixels, DEFAULT_MAX_PIXELS)

    @property
    def max_body_bytes(self) -> int:
        return _TEXT_BODY_BYTES if self.mode == "text" else 2 * self.max_image_bytes


def largest_image(vision: Vision, max_pixels: int) -> tuple[int, int]:
    """The width and height of an accepted image with the most tokens.

    Rounding, enlarging and shrinking make the count uneven in the size, so every landscape size is tried.
    """
    best = (0, 0, 0)
    for height in range(1, math.isqrt(max_pixels) + 1):
        widths = np.arange(height, min(_max_side(max_pixels), max_pixels // height, MAX_ASPECT * height) + 1)
        tokens = vision.token_grid(widths, height).prod(axis=0)
        best = max(best, (int(tokens.max()), int(widths[tokens.argmax()]), height))
    return best[1:]


def _max_side(max_pixels: int) -> int:
    """2048 by default. It grows so that a 4:1 image can always have all the pixels."""
    return math.isqrt(4 * max(max_pixels, DEFAULT_MAX_PIXELS))


@dataclass(frozen=True)
class _Text:
    max_position_embeddings: _Size = 32_768


@dataclass(frozen=True)
class _Tower:
    patch_size: _Size
    spatial_merge_size: _Size
    temporal_patch_size: _Size
    num_position_embeddings: _Size
    in_channels: int = 3


@dataclass(frozen=True)
class _Base(_Text):
    text_config: _Text | None = None
    vision_config: _Tower | None = None


@dataclass(frozen=True)
class _Areas:
    shortest_edge: _Size | None = None
    longest_edge: _Size | None = None


@dataclass(frozen=True)
class _Processor:
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    image_mean: tuple[float, float, float]
    image_std: tuple[_Spread, _Spread, _Spread]
    size: _Areas | None = None
    min_pixels: _Size | None = None
    max_pixels: _Size | None = None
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
