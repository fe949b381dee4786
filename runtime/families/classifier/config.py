"""What the export records of a classifier, and what `s1rt calibrate` fits for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.files.text import read_json

CONFIG = "classifier.json"
HEAD = "classifier"
LABELS = "labels"
"""The preset that is a fixed-label model's own question. Its temperature and threshold have this name too."""

Task = Literal["single_label", "multi_label", "tokens", "nli"]


@dataclass(frozen=True)
class ClassifierConfig:
    name: str
    task: Task
    labels: tuple[str, ...]
    """Those of the logits."""
    max_tokens: int
    averages: bool
    """Whether the head takes the mean of a text's tokens, rather than the first."""
    token_types: bool
    """Whether the model is told which text of a pair each token belongs to."""
    unknown_id: int | None
    temperatures: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = field(default_factory=dict)
    """1 unless named. An NLI model has one for each kind of question."""
    thresholds: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1)]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "ClassifierConfig":
        return read_json(folder / CONFIG, cls, BundleError)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


def entailment_of(labels: Sequence[str]) -> tuple[int, int] | None:
    """Find an NLI model's logits of contradiction and entailment. Of two labels, the other contradicts."""
    found = [
        next((index for index, label in enumerate(labels) if label.lower().startswith(start)), None)
        for start in ("contradict", "entail")
    ]
    against, entailment = found
    if entailment is None:
        return None
    return ((0 if entailment else len(labels) - 1) if against is None else against), entailment


def write_settings(folder: Path, settings: FittedSettings) -> None:
    old = ClassifierConfig.read(folder)
    temperatures, thresholds = old.temperatures | settings.temperatures, old.thresholds | settings.thresholds
    (folder / CONFIG).write_bytes(replace(old, temperatures=temperatures, thresholds=thresholds).encode())
