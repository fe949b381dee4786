"""Turns the logits of Decider's labels into its answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from s1rt.scoring.arrays import Doubles
from s1rt.scoring.probabilities import softmax


@dataclass(frozen=True)
class OptionCurve:
    """The temperature max(min, a + b ln n), for a question of n options."""

    a: float
    b: float
    min: float = 0.05

    def __post_init__(self) -> None:
        if not (all(map(math.isfinite, (self.a, self.b, self.min))) and self.min > 0):
            raise ValueError("a, b and min must be finite, and min above 0")

    def at(self, options: int) -> float:
        return max(self.min, self.a + self.b * math.log(options))


@dataclass(frozen=True)
class Temperatures:
    default: float = 1.0
    named: Mapping[str, float] = field(default_factory=dict)
    """By `setting`. These come before the curve, and the curve before the default."""
    curve: OptionCurve | None = None

    def setting(self, kind: str, options: int) -> str:
        """Name the temperature of a question. With a curve, each number of options has its own."""
        return f"{kind} of {options} options" if self.curve else kind

    def of(self, kind: str, options: int) -> float:
        usual = self.curve.at(options) if self.curve else self.default
        return self.named.get(self.setting(kind, options), usual)


def level_probabilities(logits: Doubles) -> Doubles:
    """Share out the fits of levels that were judged apart, from [..., levels, 2] logits of no and yes.

    It works on logarithms, so that levels which all fit very badly still give a distribution.
    """
    return softmax(-np.logaddexp(0, logits[..., 0] - logits[..., 1]))


def rounded(answer: Mapping[str, Any]) -> dict[str, Any]:
    """Round an answer as its publisher does: a score to two decimals, and all other numbers to four."""

    def to_decimals(value: object, decimals: int) -> object:
        if isinstance(value, dict):
            return {key: to_decimals(item, decimals) for key, item in value.items()}
        return round(value, decimals) if isinstance(value, float) else value

    return {key: to_decimals(value, 2 if key == "score" else 4) for key, value in answer.items()}
