"""Probabilities from logits, and the figures that answers derive from them. All in float64."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from s1rt.scoring.arrays import Doubles

SHARP_TEMPERATURE = 0.2
"""At this or less, most probabilities round to 0 or 1, and the few others jump with any rounding."""

_MAX_EXPONENT = 709.0  # above this, exp overflows


def softmax(logits: Doubles) -> Doubles:
    """Compute the softmax along the last axis."""
    weights: Doubles = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def sigmoid(logits: Doubles) -> Doubles:
    odds_against: Doubles = np.exp(np.minimum(-logits, _MAX_EXPONENT))
    return 1 / (1 + odds_against)


def rescaled(probability: float, factor: float) -> float:
    """Return the probability whose logit is `factor` times this one's."""
    if not 0 < probability < 1 or factor == 1:
        return probability
    return float(sigmoid(np.array(factor * math.log(probability / (1 - probability)))))


def expectation(values: Iterable[float], probabilities: Sequence[float]) -> float:
    return math.fsum(value * p for value, p in zip(values, probabilities, strict=True))


def choice_confidence(probabilities: Sequence[float]) -> float:
    """Return the lead of the best of two or more options."""
    first, second = heapq.nlargest(2, probabilities)
    return first - second


def score_confidence(probabilities: Sequence[float]) -> float:
    """Return 1 when one of two or more levels is certain, down to 0 at the variance of a guess."""
    levels = range(len(probabilities))
    mean = expectation(levels, probabilities)
    variance = expectation(((level - mean) ** 2 for level in levels), probabilities)
    return max(0.0, 1 - variance / ((len(levels) ** 2 - 1) / 12))


def confidence_over_chance(probabilities: Doubles) -> float:
    """Return 0 when two or more options are equally likely, up to 1 when one is certain."""
    count = len(probabilities)
    return max(0.0, min(1.0, float((count * probabilities.max() - 1) / (count - 1))))


def confidence_near_mode(probabilities: Doubles) -> float:
    """Return 1 when one level is certain, falling with the mean distance from the likeliest one."""
    levels = np.arange(len(probabilities))
    distance = probabilities @ np.abs(levels - probabilities.argmax())
    return max(0.0, float(1 - distance / np.abs(levels - levels.mean()).mean()))


@dataclass(frozen=True)
class HighestYes:
    """A noul's link: from [windows, labels] logits to no and yes, by one label's best window."""

    label: int

    def __call__(self, logits: Doubles) -> Doubles:
        yes = softmax(logits)[..., self.label].max(axis=-1)
        return np.stack([1 - yes, yes], axis=-1)


def certainty(probabilities: Doubles) -> float:
    """Return 1 less the entropy, as a share of the most that these options could have."""
    if len(probabilities) == 1:
        return 1.0
    possible = probabilities[probabilities > 0]
    return max(0.0, min(1.0, 1 + float(possible @ np.log(possible)) / math.log(len(probabilities))))
