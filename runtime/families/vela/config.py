"""Reads a Vela 2.0 model's config, and its calibration, which also words the presets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from s1rt.runtime.families.vela.request import Task
from s1rt.runtime.files.text import Json, convert_settings, read_settings
from s1rt.scoring.vela.calibration import Calibration, ScoreSchema

CONFIG = "config.json"
CALIBRATION = "calibration.json"

_Size = Annotated[int, msgspec.Meta(gt=0)]
_CARD_KEYS = ("model_name", "release_date", "description")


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
    path = folder / CONFIG
    config = read_settings(path, Json)
    for key in _CARD_KEYS:  # they are only shown, so any value will do
        if (value := config.pop(key, None)) is not None:
            config[key] = str(value)
    if not config.get("span_head"):
        config.pop("span_head", None)
    return convert_settings(config, VelaConfig, path)


def read_calibration(folder: Path) -> Calibration:
    path = folder / CALIBRATION
    return convert_settings(_blocks_in_use(read_settings(path, Json)), Calibration, path)


def _blocks_in_use(calibration: Json) -> Json:
    """Leave out what no answer depends on, since the published runtime accepts any value there."""
    blocks = {key: block for key, block in calibration.items() if block}
    if "pii_length_rule" in blocks:
        blocks.pop("pii_buckets", None)
    sparse = blocks.get("pii_sparse_gate")
    if (
        isinstance(sparse, dict)
        and isinstance(most_spans := sparse.get("K", -1), int | float)
        and most_spans < 0
    ):
        del blocks["pii_sparse_gate"]
    if isinstance(thresholds := calibration.get("thresholds"), dict):
        blocks["thresholds"] = {
            key: value
            for key, value in thresholds.items()
            if key.startswith(("set:", "span:")) and key != "span:pii"  # PII has its own rules
        }
    return blocks


ENTITIES_QUESTION = "Which spans are named entities of these types?"
"""The wording for labels that are the caller's own."""


@dataclass(frozen=True)
class Preset:
    task: Task
    text: str
    entries: Mapping[str, str | None]
    over: str | tuple[str, ...] | None = None


def presets_of(calibration: Calibration) -> dict[str, Preset]:
    """Return the ready-made questions that the calibration has, by name."""
    presets = {}
    if pii := calibration.pii_schema:
        presets["pii"] = Preset("span", pii.text, pii.labels)
    if halu := calibration.halu_schema:
        presets["halu"] = Preset("span", halu.text, halu.labels, "answer")
    if relevance := calibration.relevance_schema:
        presets["relevance"] = Preset("score", relevance.text, _levels(relevance), ("user", "context"))
    return presets


def _levels(schema: ScoreSchema) -> dict[str, str]:
    if isinstance(schema.levels, dict):
        return {name: description or "" for name, description in schema.levels.items()}
    levels = ({"name": level} if isinstance(level, str) else level for level in schema.levels)
    return {level.get("name") or "": level.get("description") or "" for level in levels}
