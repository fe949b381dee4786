"""What the runtime knows about a Cua-S1 model, and the limits on its requests."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.files.text import Json, read_json, write_json
from s1rt.runtime.images.vision import Size, Vision

CONFIG = "cua.json"

PUBLISHED_NAME = "cua-s1-4b-0.2"
"""Clients send this name, so every Cua-S1 model answers to it as well as to its own."""
PUBLISHED_VERSION = "cua-ai/cua-s1-4b-0.2@16818868b0cc7813808aae4e87b417657046ab79"

Modality = Literal["text", "multimodal"]

DEFAULT_MAX_PIXELS = 1024 * 1024
HIGHEST_MAX_PIXELS = 1 << 25  # an 8K screen
MAX_ASPECT = 200

_TEXT_BODY_BYTES = 4 << 20


@dataclass(frozen=True)
class CuaConfig:
    mode: Modality
    max_pixels: Size
    max_tokens: Size
    """The longest prompt, image tokens included."""
    max_image_tokens: int
    """The most tokens that an accepted image has; 0 in text mode."""
    vision: Vision | None
    """None in text mode."""
    name: str = PUBLISHED_NAME
    version: str = PUBLISHED_VERSION
    """What responses give as their `model`, before the modality."""
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """The published model has none. `s1rt calibrate` fits one."""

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
    """Find the width and height of an accepted image with the most tokens.

    Rounding, enlarging and shrinking make the count uneven in the size, so every landscape size is tried.
    """
    best = (0, 0, 0)
    for height in range(1, math.isqrt(max_pixels) + 1):
        widths = np.arange(height, min(_max_side(max_pixels), max_pixels // height, MAX_ASPECT * height) + 1)
        tokens = vision.token_grid(widths, height).prod(axis=0)
        best = max(best, (int(tokens.max()), int(widths[tokens.argmax()]), height))
    return best[1:]


def _max_side(max_pixels: int) -> int:
    """Return the limit on an image's side: 2048, or more if a 4:1 image needs it to have all the pixels."""
    return math.isqrt(4 * max(max_pixels, DEFAULT_MAX_PIXELS))


def write_settings(folder: Path, settings: FittedSettings) -> None:
    config = read_json(folder / CONFIG, Json, BundleError)
    write_json(folder / CONFIG, config | {"temperature": settings.temperatures["choice"]})
