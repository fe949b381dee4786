"""Reads a LoRA adapter strictly, and merges it in FP32."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from torch import Tensor

from s1rt.export.config import Positive, Size
from s1rt.export.tensors import Shape, Stored, Weight, listing, require_exactly, tensors_in
from s1rt.runtime.cua.config import Modality
from s1rt.runtime.digests import digest_of
from s1rt.runtime.documents import read_json
from s1rt.runtime.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
LANGUAGE, VISION = "model.language_model.", "model.visual."

_PEFT = "base_model.model."
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "lora_dropout", "megatron_core"),
    *("peft_version", "qalora_group_size", "revision", "task_type"),
}
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal"),  # the others rewrite the base weights
}


@dataclass(frozen=True)
class LoraConfig:
    r: Size
    lora_alpha: Positive
    target_modules: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    peft_type: Literal["LORA"]


@dataclass(eq=False)
class Merged(Weight):
    """base + scale * up @ down. Rounding comes after, once, and only for the engines."""

    base: Weight
    down: Stored
    up: Stored
    scale: float

    def __post_init__(self) -> None:
        self.shape, self.is_bf16 = self.base.shape, False

    @cached_property
    def digest(self) -> str:
        return digest_of(self.base.digest, self.down.digest, self.up.digest, self.scale)

    def slabs(self) -> Iterator[Tensor]:
        down, up, start = self.down.read(), self.up.read(), 0
        for slab in self.base.slabs():
            yield slab.float().addmm(up[start : start + len(slab)], down, alpha=self.scale)
            start += len(slab)


@dataclass(frozen=True)
class Adapter:
    mode: Modality
    config: LoraConfig
    merged: Mapping[str, Merged]
    """By the name of the base tensor that each replaces."""


def read_adapter(folder: Path, base: Mapping[str, Stored]) -> Adapter:
    config = _read_config(folder)
    tensors = tensors_in(folder / "adapter_model.safetensors")
    # The text adapter was trained on the language model alone, whose modules have shorter names.
    mode: Modality = (
        "multimodal"
        if any(name.startswith((_PEFT + LANGUAGE, _PEFT + VISION)) for name in tensors)
        else "text"
    )
    within = (
        (f"{LANGUAGE}layers.", f"{VISION}blocks.", f"{VISION}merger.")
        if mode == "multimodal"
        else f"{LANGUAGE}layers."
    )
    matrices = [name for name, tensor in base.items() if name.startswith(within) and len(tensor.shape) == 2]
    targets = {t: [name for name in matrices if name.endswith(f".{t}.weight")] for t in config.target_modules}
    if absent := [target for target, names in targets.items() if not names]:
        raise CheckpointError(
            f"{folder / ADAPTER_CONFIG} targets {listing(absent)}, but the "
            f"tensors beside it are for a {mode} model, which has no such matrices. "
            "Take both files from one adapter."
        )

    def pair(name: str) -> tuple[str, str]:
        module = (name if mode == "multimodal" else name.replace(LANGUAGE, "model.")).removesuffix("weight")
        return f"{_PEFT}{module}lora_A.weight", f"{_PEFT}{module}lora_B.weight"

    adapted = [name for names in targets.values() for name in names]
    expected: dict[str, Shape] = {}
    for name in adapted:
        (down, up), (outputs, inputs) = pair(name), base[name].shape
        expected |= {down: (config.r, inputs), up: (outputs, config.r)}
    require_exactly(tensors, expected, f"the adapter {folder}")
    scale = config.lora_alpha / config.r
    merged = {
        name: Merged(base[name], tensors[pair(name)[0]], tensors[pair(name)[1]], scale) for name in adapted
    }
    return Adapter(mode, config, merged)


def _read_config(folder: Path) -> LoraConfig:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        choices = sorted(found.parent.name for found in folder.glob(f"*/{ADAPTER_CONFIG}"))
        hint = (
            f"Name one of its subfolders: {', '.join(choices)}."
            if choices
            else "Name the adapter's own subfolder."
        )
        raise CheckpointError(f"{folder} has no {ADAPTER_CONFIG}. {hint}")
    # Any option that is switched on and that we do not know may change the arithmetic.
    refused = [
        f"{name}={reprlib.repr(value)}"
        for name, value in read_json(path, dict[str, object], CheckpointError).items()
        if name not in {*_WITHOUT_EFFECT, *LoraConfig.__dataclass_fields__}
        and not (value is False or value in (None, [], {}, *_HARMLESS_VALUES.get(name, ())))
    ]
    if refused:
        raise CheckpointError(
            f"{path} sets {', '.join(refused)}, which s1rt does not implement. Use a plain LoRA adapter."
        )
    return read_json(path, LoraConfig, CheckpointError)
