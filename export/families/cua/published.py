"""Recognises the published Cua-S1 4B 0.2, by the digests that its makers pin, and names every other model."""

import re

from s1rt.export.backbones.qwen35.lora import ADAPTER_WEIGHTS, Adapter, LoraConfig
from s1rt.export.checkpoint.locate import Location
from s1rt.runtime.families.cua.config import PUBLISHED_NAME, PUBLISHED_VERSION
from s1rt.runtime.files.text import valid_unicode

ADAPTER_DIGESTS = {
    "9b59c5aed96171a50b26526613766bbf44347a5c7af70f81efe6bcc6e9dbfb0e": "text",
    "38ecd5a9191a436c1739db29104517f0aff4c70d0736d9cd810d3d49cfd652ea": "multimodal",
}
BASE_DIGESTS = {
    "model.safetensors-00001-of-00002.safetensors": (
        "26a93f066e1916adb13453dae5a0c707c0fbc71299ed98779571a907b8e74c61"
    ),
    "model.safetensors-00002-of-00002.safetensors": (
        "cb544bd9bfae93dc59b0f22b292f5933573854a7f9b97835c67060d7d910e188"
    ),
}
_SCALE = 2.0


def published_modality(adapter: Location, config: LoraConfig) -> str | None:
    """Say which of the published adapters this is, if it is one."""
    if config.alpha_pattern or config.rank_and_scale("")[1] != _SCALE:
        return None
    if not adapter.file(ADAPTER_WEIGHTS).is_file():
        return None
    return ADAPTER_DIGESTS.get(adapter.sha256([ADAPTER_WEIGHTS])[ADAPTER_WEIGHTS])


def name_and_version(base: Location, adapter: Adapter | None, modality: str, digest: str) -> tuple[str, str]:
    """Name a model after its adapter or, with none, its checkpoint. `digest` is that of its weights."""
    if (
        adapter
        and published_modality(adapter.location, adapter.config) == modality
        and _is_published_base(base)
    ):
        return PUBLISHED_NAME, PUBLISHED_VERSION
    source = adapter.location if adapter else base
    name = re.sub(r"/(text|multimodal)$", "", source.label)
    if name in ("text", "multimodal"):  # a subfolder, as in the published layout
        name = valid_unicode(source.folder.resolve().parent.name)
    if name.rpartition("/")[2] in ("", PUBLISHED_NAME):
        name = f"cua-s1-{digest[:8]}"
    return name, f"{name}@{digest[:12]}"


def _is_published_base(base: Location) -> bool:
    return all((base.folder / shard).is_file() for shard in BASE_DIGESTS) and (
        base.sha256(BASE_DIGESTS) == BASE_DIGESTS
    )
