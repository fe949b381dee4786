"""Compares tensors with Polygraphy, after refusing all that Polygraphy 0.53 would let pass unseen.

On its own it passes missing outputs, empty arrays, other dtypes, and a run with no iterations.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from polygraphy.comparator import Comparator, CompareFunc, RunResults
from polygraphy.logger import G_LOGGER

from s1rt.engines.verification.results import Check, Measure, Subject
from s1rt.runtime.gates import Gate, magnitudes
from s1rt.scoring.arrays import Array

_KEPT_VALUES = 1 << 17
"""Of each output, this many are kept for the report's Polygraphy files: those furthest off."""


@dataclass(frozen=True)
class Limits:
    worst: float
    mean: float | None = None
    drift: float | None = None

    @classmethod
    def of(cls, gate: Gate, exact: bool) -> "Limits":
        return cls(gate.fp32) if exact else cls(gate.bf16, gate.bf16_mean, gate.drift)


@dataclass(frozen=True, eq=False)
class Pair:
    expected: Array
    actual: Array | None
    """None if nothing was computed."""


@dataclass(frozen=True, eq=False)
class Output:
    """One Polygraphy output: flat arrays, and the absolute tolerance on their largest difference."""

    name: str
    expected: Array
    actual: Array
    limit: float

    def worst_part(self) -> "Output":
        if len(self.actual) <= _KEPT_VALUES:
            return self
        kept = np.sort(np.argpartition(np.abs(self.actual - self.expected), -_KEPT_VALUES)[-_KEPT_VALUES:])
        return Output(self.name, self.expected[kept], self.actual[kept], self.limit)


def compare(
    target: str, subject: Subject, place: str, pairs: Mapping[str, Pair], limits: Limits, cached: bool = False
) -> tuple[Check, list[Output]]:
    """`pairs` are by case. Errors in states are relative to `magnitudes`; all others are absolute."""
    expected: dict[str, Array] = {}
    actual: dict[str, Array] = {}
    for case, pair in pairs.items():
        if fault := _fault(pair):
            return Check(target, subject, place, False, f"In {case}, {fault}.", cached=cached), []
        assert pair.actual is not None
        scale = magnitudes(pair.expected) if subject == "states" else 1
        with np.errstate(over="ignore"):
            scaled = pair.actual / scale
        expected[case], actual[case] = (pair.expected / scale).ravel(), np.nan_to_num(scaled).ravel()
    if not pairs:
        return Check(target, subject, place, False, "No case has anything to compare.", cached=cached), []

    errors = {case: np.abs(actual[case] - expected[case]) for case in pairs}
    largest = {case: float(error.max()) for case, error in errors.items()}
    outputs = [
        Output(place, np.concatenate([*expected.values()]), np.concatenate([*actual.values()]), limits.worst)
    ]
    worst, mean = Measure(max(largest.values()), limits.worst, limits.drift), None
    if limits.mean is not None:
        means = np.array([error.mean(dtype=np.float64) for error in errors.values()])
        outputs.append(Output(f"{place} mean error", np.zeros_like(means), means, limits.mean))
        mean = Measure(float(means.max()), limits.mean)

    passed, detail = _polygraphy_passes(outputs), ""
    if not passed and mean and worst.error <= worst.limit:
        case = list(pairs)[means.argmax()]
        detail = f"In {case}, the mean error is {mean.error:.3g}; the gate is {mean.limit:.3g}."
    elif not passed:
        case = max(largest, key=largest.__getitem__)
        detail = f"In {case}, the error reaches {worst.error:.3g}; the gate is {worst.limit:.3g}."
    return Check(target, subject, place, passed, detail, worst, mean, cached), [
        o.worst_part() for o in outputs
    ]


def run_results(runner: str, arrays: Mapping[str, Array]) -> RunResults:
    results = RunResults()
    results.add([dict(arrays)], runner_name=runner)
    return results


def _fault(pair: Pair) -> str | None:
    if pair.actual is None:
        return "nothing was computed"
    if pair.actual.shape != pair.expected.shape:
        return f"the shape is {list(pair.actual.shape)}, not {list(pair.expected.shape)}"
    if pair.actual.dtype != pair.expected.dtype:
        return f"the type is {pair.actual.dtype}, not {pair.expected.dtype}"
    if not pair.expected.size:
        return "there are no values"
    for side, values in (("frozen", pair.expected), ("computed", pair.actual)):
        if not np.isfinite(values).all():
            return f"the {side} values hold NaN or an infinity"
    return None


def _polygraphy_passes(outputs: list[Output]) -> bool:
    both = [
        run_results("computed", {output.name: output.actual for output in outputs}),
        run_results("frozen", {output.name: output.expected for output in outputs}),
    ]
    judge = CompareFunc.simple(atol={o.name: o.limit for o in outputs}, rtol=0.0, check_error_stat="max")
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        (accuracy,) = Comparator.compare_accuracy(both, compare_func=judge)
    ((verdicts,),) = accuracy.values()  # one pair of runners, one iteration
    return all(bool(verdicts[output.name]) for output in outputs)
