"""The questions that a model was trained on, in the wording that its calibration gives."""

from collections.abc import Mapping
from dataclasses import dataclass

from s1rt.runtime.families.vela.request import Task
from s1rt.scoring.vela.calibration import Calibration, ScoreSchema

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
