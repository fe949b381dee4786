"""The geometry of the page's charts. Positions are percentages of a width, so text keeps its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from s1rt.engines.build.gpus import CARDS, Card
from s1rt.engines.build.memory import RESERVE_BYTES
from s1rt.engines.verify.results import Check, Measure
from s1rt.runtime.bundle.manifest import Build
from s1rt.store.frozen.gates import ROTARY

_MOST_TICKS = 4
_NEGLIGIBLE = 1e-3
"""Errors below this share of the smallest gate count as 0, or they would squeeze the rest together."""
_ZERO, _LEFT, _RIGHT = 4.0, 18.0, 96.0


@dataclass(frozen=True)
class LogAxis:
    """From 10**low to 10**high. What is less, such as 0, stands apart on its left."""

    low: int
    high: int
    has_zero: bool

    @classmethod
    def around(cls, measures: Sequence[Measure]) -> "LogAxis":
        values = [value for measure in measures for value in (measure.error, measure.limit)]
        floor = _NEGLIGIBLE * min((measure.limit for measure in measures), default=0)
        exponents = [math.floor(math.log10(value)) for value in values if value > floor] or [0]
        high = max(exponents) + 1
        low = min(*exponents, high - 2)
        return cls(low, high, has_zero=any(_is_below(value, low) for value in values))

    @property
    def ticks(self) -> list[tuple[int, float]]:
        """Exponents, and their positions."""
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        return [(exponent, self._at(exponent)) for exponent in range(self.high, self.low - 1, -step)]

    def position(self, value: float) -> float:
        return _ZERO if _is_below(value, self.low) else self._at(math.log10(value))

    def _at(self, exponent: float) -> float:
        left = _LEFT if self.has_zero else _ZERO
        return round(left + (_RIGHT - left) * (exponent - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class DriftChart:
    stages: tuple[Check, ...]
    axis: LogAxis

    def feeds_next(self, row: int) -> bool:
        """Whether errors carry over from this row to the next. The rotary table is a side input."""
        return self.stages[row].place != ROTARY


def drift_chart(checks: Sequence[Check]) -> DriftChart | None:
    """Of one target's checks. A stage with nothing to measure, such as one that gave NaN, keeps its row."""
    stages = [check for check in checks if check.subject == "states"]
    stages.sort(key=lambda stage: stage.place != ROTARY)
    measures = [measure for stage in stages for measure in (stage.worst, stage.mean) if measure]
    return DriftChart(tuple(stages), LogAxis.around(measures)) if stages else None


@dataclass(frozen=True)
class MemoryChart:
    card: Card
    parts: dict[str, int]
    """Bytes by use, in the order that they are stacked."""


def memory_chart(build: Build | None) -> MemoryChart | None:
    if build is None or build.gpu not in CARDS:
        return None
    weights = sum(engine.weight_bytes for engine in build.engines.values())
    activations = max(profile.activation_bytes for profile in build.profiles)
    parts = {
        "weights": weights,
        "activations": activations,
        "buffers": build.device_bytes - weights - activations,
        "reserve": RESERVE_BYTES,
    }
    return MemoryChart(CARDS[build.gpu], parts)


def _is_below(value: float, exponent: int) -> bool:
    return value == 0 or math.log10(value) < exponent
