"""Turns the logits of Decider's labels into its answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from s1rt.scoring.arrays import Doubles
from s1rt.scoring.probabilities import confidence_near_mode, confidence_over_chance, softmax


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


def noul_answer(probabilities: Doubles) -> dict[str, Any]:
    return {"type": "noul", "noul": float(probabilities[1])}


def choice_answer(names: Sequence[str], probabilities: Doubles) -> dict[str, Any]:
    return {
        "type": "choice",
        "choice": names[int(probabilities.argmax())],
        "confidence": confidence_over_chance(probabilities),
        **_peakedness(probabilities),
        "probabilities": dict(zip(names, probabilities.tolist(), strict=True)),
    }


def score_answer(legend: Sequence[str], probabilities: Doubles, fits: Doubles | None) -> dict[str, Any]:
    """Isolated levels have `fits`."""
    levels = np.arange(len(legend))
    answer = {
        "type": "score",
        "score": float(probabilities @ levels),
        "confidence": confidence_near_mode(probabilities),
        **_peakedness(probabilities),
        "legend": _by_level(legend),
        "probabilities": _by_level(probabilities.tolist()),
    }
    if fits is None:
        return answer
    return answer | {"level_fit": _by_level(fits.tolist()), "fit_mass": float(fits.sum())}


def rounded(answer: Mapping[str, Any]) -> dict[str, Any]:
    """Round an answer as its publisher does: a score to two decimals, and all other numbers to four."""

    def to_decimals(value: object, decimals: int) -> object:
        if isinstance(value, dict):
            return {key: to_decimals(item, decimals) for key, item in value.items()}
        return round(value, decimals) if isinstance(value, float) else value

    return {key: to_decimals(value, 2 if key == "score" else 4) for key, value in answer.items()}


def _peakedness(probabilities: Doubles) -> dict[str, float]:
    possible = probabilities[probabilities > 0]
    entropy = -float((possible * np.log(possible)).sum())
    return {
        "x_p_max": float(probabilities.max()),
        "certainty": _clipped(1 - entropy / math.log(len(probabilities))),
    }


def _by_level(values: Sequence[object]) -> dict[str, object]:
    return {str(level): value for level, value in enumerate(values)}


def _clipped(value: float) -> float:
    return min(1.0, max(0.0, float(value)))
