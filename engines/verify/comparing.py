"""Compares tensors with Polygraphy, after refusing all that Polygraphy 0.53 would let pass unseen.

On its own it passes missing outputs, empty arrays, other dtypes, and a run with no iterations.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from polygraphy.comparator import Comparator, RunResults, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from s1rt.engines.verify.results import Check, Measure, Subject
from s1rt.export.frozen.gates import Gate, magnitudes
from s1rt.scoring.arrays import Array

_KEPT_VALUES = 1 << 17
"""Polygraphy gets this many values of each output: those furthest off, which decide the verdict.

All of them would fill gigabytes in a report, and Polygraphy sorts them for statistics even when silent.
"""

_MANY = 32
"""The tokens, or words, that a case needs for their mean error to be steady."""
_OUTLIER_ONE_IN = 100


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
    faults = [f"In {case}, {fault}." for case, pair in pairs.items() if (fault := _fault(pair))]
    if faults or not pairs:
        detail = faults[0] if faults else "No case has anything to compare."
        mismatch = Output(place, np.zeros(1), np.full(1, np.nan), 0.0)  # so that a repeat fails too
        return Check(target, subject, place, False, detail, cached=cached), [mismatch]

    sides = {case: _scaled(pair, subject) for case, pair in pairs.items()}
    means = {}
    if limits.mean is not None:
        means = {
            case: _errors(*both).mean(dtype=float) for case, both in sides.items() if len(both[0]) >= _MANY
        }
        sides = {case: _without_outliers(*both) for case, both in sides.items()}
    largest = {case: float(_errors(*both).max()) for case, both in sides.items()}
    expected, actual = (
        np.concatenate([x.ravel() for x in side]) for side in zip(*sides.values(), strict=True)
    )
    outputs = [Output(place, expected, actual, limits.worst).worst_part()]
    worst, mean = Measure(max(largest.values()), limits.worst, limits.drift), None
    detail = _excess("the error reaches", largest, limits.worst)
    if means and limits.mean is not None:
        outputs.append(
            Output(f"{place} mean error", np.zeros(len(means)), np.array([*means.values()]), limits.mean)
        )
        mean = Measure(float(max(means.values())), limits.mean)
        detail = detail or _excess("the mean error is", means, limits.mean)
    check = Check(
        target, subject, place, _polygraphy_passes(outputs) and not detail, detail, worst, mean, cached
    )
    return check, outputs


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


def _scaled(pair: Pair, subject: Subject) -> tuple[Array, Array]:
    assert pair.actual is not None
    scale = magnitudes(pair.expected) if subject == "states" else 1
    with np.errstate(over="ignore"):
        return pair.expected / scale, np.nan_to_num(pair.actual / scale)


def _errors(expected: Array, actual: Array) -> Array:
    errors: Array = np.abs(actual - expected)
    return errors


def _without_outliers(expected: Array, actual: Array) -> tuple[Array, Array]:
    """A few tokens amplify rounding a hundredfold, each time differently. They count in the mean alone."""
    outliers = -(-len(expected) // _OUTLIER_ONE_IN) if len(expected) >= _MANY else 0
    kept = np.sort(
        _errors(expected, actual).reshape(len(expected), -1).max(axis=1).argsort()[: len(expected) - outliers]
    )
    return expected[kept], actual[kept]


def _excess(what: str, errors: Mapping[str, float], limit: float) -> str:
    case = max(errors, key=errors.__getitem__)
    return f"In {case}, {what} {errors[case]:.3g}; the gate is {limit:.3g}." if errors[case] > limit else ""


def _polygraphy_passes(outputs: list[Output]) -> bool:
    both = [
        run_results("computed", {output.name: output.actual for output in outputs}),
        run_results("frozen", {output.name: output.expected for output in outputs}),
    ]
    judge = SimpleCompareFunc(atol={o.name: o.limit for o in outputs}, rtol=0.0, check_error_stat="max")
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        (accuracy,) = Comparator.compare_accuracy(both, compare_func=judge)
    ((verdicts,),) = accuracy.values()  # one pair of runners, one iteration
    return all(bool(verdicts[output.name]) for output in outputs)
