"""Reads the files that describe a Vela 2.0 model: its config, its calibration and its tokenizer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from tokenizers import Tokenizer

from s1rt.runtime.documents import read_json, read_text
from s1rt.runtime.errors import CheckpointError
from s1rt.scoring.calibration import Calibration

CONFIG = "config.json"
CALIBRATION = "calibration.json"
TOKENIZER = "tokenizer.json"

_Size = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class SpanHeadConfig:
    d: _Size = 256
    slots: _Size = 64


@dataclass(frozen=True)
class VelaConfig:
    """`config.json` without the backbone."""

    model_type: str
    model_name: str = "vllm-sr/Vela-2.0"
    release_date: str = ""
    description: str = "Vela 2.0: SystemOne Choice / Noul / Score with span and set extensions"
    head_dim: _Size = 256
    span_head: SpanHeadConfig = field(default_factory=SpanHeadConfig)
    max_length: _Size = 16384


def read_config(folder: Path) -> VelaConfig:
    return read_json(folder / CONFIG, VelaConfig, CheckpointError)


def read_calibration(folder: Path) -> Calibration:
    path = folder / CALIBRATION
    blocks = read_json(path, dict[str, object], CheckpointError)
    try:
        # An empty or null block means the same as none.
        return msgspec.convert({key: block for key, block in blocks.items() if block}, Calibration)
    except msgspec.ValidationError as cause:
        raise CheckpointError(f"{path} is not valid: {cause}.") from cause


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / TOKENIZER
    text = read_text(path, CheckpointError)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as cause:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} is not a valid tokenizer: {cause}.") from cause
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
