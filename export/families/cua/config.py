"""Works out a Cua-S1 model's limits from its base checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.cua.config import (
    DEFAULT_MAX_PIXELS,
    HIGHEST_MAX_PIXELS,
    CuaConfig,
    Modality,
    largest_image,
)
from s1rt.runtime.files.text import read_settings
from s1rt.runtime.images.processor import processor_file, read_vision
from s1rt.runtime.images.vision import Size

_TEXT_TOKENS, _MULTIMODAL_TOKENS = 16_384, 4096


@dataclass(frozen=True)
class _Text:
    max_position_embeddings: Size = 32_768


@dataclass(frozen=True)
class _Base(_Text):
    text_config: _Text | None = None


def read_cua_config(base_folder: Path, mode: Modality, max_pixels: int | None = None) -> CuaConfig:
    """Read a base's context length and image processor, and derive the limits on requests from them."""
    base = base_folder / "config.json"
    config = read_settings(base, _Base)
    context = (config.text_config or config).max_position_embeddings
    if mode == "text":
        if max_pixels is not None:
            raise CheckpointError("A text model reads no images. Leave out --max-pixels.")
        return CuaConfig(mode, DEFAULT_MAX_PIXELS, min(_TEXT_TOKENS, context), 0, None)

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
    if image_tokens >= context:
        raise CheckpointError(
            f"An image of {max_pixels} pixels takes up to {image_tokens} tokens, "
            f"but the model's context length is {context}. Lower --max-pixels."
        )
    # A larger image must not take the room that the text has by default.
    max_tokens = min(_MULTIMODAL_TOKENS + max(image_tokens - default_tokens, 0), context)
    return CuaConfig(mode, max_pixels, max_tokens, image_tokens, vision)
