"""What the export records of a Laya, and what `s1rt calibrate` fits for it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.files.text import Json, read_json

CONFIG = "laya.json"
HEAD = "laya"
KINDS = ("choice", "score", "noul")
"""In the order of their embeddings."""
SIZES = {"2": 2, "3-5": 5, "6-10": 10, "11+": float("inf")}
"""A kind of question has a temperature for up to so many options."""


@dataclass(frozen=True)
class LayaConfig:
    name: str
    max_tokens: int
    question_tokens: int
    """The most that the instructions and the options may take together."""
    cls_id: int
    sep_id: int
    mask_id: int
    mask_text: str
    temperatures: dict[str, Annotated[float, msgspec.Meta(gt=0)]]
    """By KIND:SIZE."""
    presets: dict[str, Json]

    @classmethod
    def read(cls, folder: Path) -> "LayaConfig":
        return read_json(folder / CONFIG, cls, BundleError)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


def temperature_name(kind: str, options: int) -> str:
    return next(f"{kind}:{size}" for size, most in SIZES.items() if options <= most)


def write_settings(folder: Path, settings: FittedSettings) -> None:
    old = LayaConfig.read(folder)
    (folder / CONFIG).write_bytes(
        replace(old, temperatures=old.temperatures | settings.temperatures).encode()
    )
