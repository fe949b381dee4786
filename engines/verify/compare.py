"""Compares two tensors, or two JSON values.

Polygraphy applies the gates to tensors. Version 0.53 passes missing outputs, empty arrays, other dtypes and a
run with no iterations, so those are refused first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from polygraphy.comparator import Comparator, RunResults, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from s1rt.engines.verify.results import Check, ComparedArrays, Finding, Measure, Subject
from s1rt.engines.verify.targets import INT8
from s1rt.scoring.arrays import Array
from s1rt.store.frozen.gates import NEARLY_ALL, Gate, bulk_of, error_scale

_KEPT_VALUES = 1 << 17
"""Polygraphy gets this many values of each output: those furthest off, which decide the verdict.

All of them would fill gigabytes in a report, and Polygraphy sorts them for statistics even when silent.
"""

_TOKEN_MEAN = 0.5
"""A zeroed token's mean error is about 0.63, which no outlier's allowance may cover."""


@dataclass(frozen=True, eq=False)
class Pair:
    expected: Array
    actual: Array | None
    """None if nothing was computed."""
    gate: Gate | None = None
    """The case's own, in place of the common one."""


@dataclass(frozen=True, eq=False)
class _Limited:
    """The values of one case that one limit applies to."""

    case: str
    expected: Array
    actual: Array
    measure: Measure

    @classmethod
    def of(
        cls, case: str, expected: Array, actual: Array, limit: float, drift: float | None = None
    ) -> "_Limited":
        return cls(case, expected, actual, Measure(float(np.abs(actual - expected).max()), limit, drift))


def compare(
    target: str, subject: Subject, place: str, pairs: Mapping[str, Pair], gate: Gate, cached: bool = False
) -> tuple[Check, list[ComparedArrays]]:
    """Compare each case's pair under its gate. Returns the check, and the arrays that Polygraphy was given.

    Errors in states are divided by `error_scale`. All others are absolute.
    """
    faults = [f"In {case}, {fault}." for case, pair in pairs.items() if (fault := _fault(pair))]
    if faults or not pairs:
        detail = faults[0] if faults else "No case has anything to compare."
        return Check(target, subject, place, False, detail, cached=cached), [
            ComparedArrays.failing(target, place)
        ]

    largest, nearly_all, bulks, means, tokens = [], [], [], [], []
    for case, pair in pairs.items():
        own, (expected, actual) = pair.gate or gate, _scaled(pair, subject)
        limit = own.largest(len(expected))
        has_bulk = own.has_bulk(len(expected))
        # INT8 rounds every value alike, so the mean error of its states is steady even in a few rows.
        on_mean = own.mean if has_bulk or (target, subject) == (INT8.name, "states") else None
        if subject == "states" and on_mean is not None:
            limit *= 2  # a single value varies more than a logit does, and the mean is gated too
        largest.append(_Limited.of(case, expected, actual, limit, own.reference_drift))
        if on_mean is None:
            continue
        errors = _errors(expected, actual)
        means.append(_Limited.of(case, np.zeros(1), errors.mean(dtype=float).reshape(1), on_mean))
        if has_bulk:
            most, bulk = bulk_of(errors, NEARLY_ALL), bulk_of(errors)
            nearly_all.append(_Limited.of(case, expected[most], actual[most], own.worst))
            bulks.append(_Limited.of(case, expected[bulk], actual[bulk], own.bulk or own.worst))
            if subject == "states":
                by_token = errors.mean(axis=1)
                tokens.append(
                    _Limited.of(case, np.zeros_like(by_token), by_token, max(_TOKEN_MEAN, own.worst / 2))
                )

    statistics = (
        (largest, place, "the error reaches"),
        (nearly_all, f"{place} nearly all", "the error, without the worst row in each hundred, reaches"),
        (bulks, f"{place} bulk", "the error, without the worst row in each twenty, reaches"),
        (means, f"{place} mean error", "the mean error is"),
        (tokens, f"{place} token mean error", "one token's mean error is"),
    )
    outputs = [arrays for cases, name, _ in statistics for arrays in _by_limit(target, name, cases)]
    detail = next(filter(None, (_excess(words, cases) for cases, _, words in statistics)), "")
    worst, _, of_bulk, mean, _ = (_reported(cases) for cases, _, _ in statistics)
    passed = _polygraphy_passes(outputs) and not detail
    return Check(target, subject, place, passed, detail, worst, mean, cached, of_bulk), outputs


def compare_or_fail(
    target: str,
    subject: Subject,
    place: str,
    pairs: Mapping[str, Pair],
    gate: Gate | None,
    cached: bool = False,
) -> Iterator[Finding]:
    """Yield what `compare` finds, or a failure if there is no gate."""
    if gate is None:
        yield Check.from_faults(target, "structure", place, ["No gate was frozen for it."])
        return
    check, arrays = compare(target, subject, place, pairs, gate, cached)
    yield from arrays
    yield check


def grouped(labelled: Iterable[tuple[str, str, Pair]]) -> Iterator[tuple[str, dict[str, Pair]]]:
    """Group (key, label, pair) by key, in order of first appearance."""
    groups = defaultdict(list)
    for key, label, pair in labelled:
        groups[key].append((label, pair))
    return ((key, dict(group)) for key, group in groups.items())


def run_results(runner: str, arrays: Mapping[str, Array]) -> RunResults:
    results = RunResults()
    results.add([dict(arrays)], runner_name=runner)
    return results


def differences(expected: object, actual: object, tolerance: float, path: str = "response") -> Iterator[str]:
    """Find differences in keys, their order, lengths, types and values. Floats may differ by `tolerance`."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if list(expected) != list(actual):
            yield f"{path} has the keys {list(actual)}, not {list(expected)}"
            return
        for key, value in expected.items():
            yield from differences(value, actual[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{path} has {len(actual)} items, not {len(expected)}"
            return
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float):
        if not abs(expected - actual) <= tolerance:  # which NaN fails
            yield f"{path} is {actual:.7g}, not {expected:.7g}"
    elif type(expected) is not type(actual) or expected != actual:
        yield f"{path} is {actual!r}, not {expected!r}"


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
    scale = error_scale(pair.expected) if subject == "states" else 1
    with np.errstate(over="ignore"):
        return pair.expected / scale, np.nan_to_num(pair.actual / scale)


def _errors(expected: Array, actual: Array) -> Array:
    errors: Array = np.abs(actual - expected)
    return errors


def _by_limit(target: str, name: str, cases: Sequence[_Limited]) -> Iterator[ComparedArrays]:
    """Join the cases that have the same limit, since Polygraphy takes one for each output."""
    for number, limit in enumerate(sorted({case.measure.limit for case in cases})):
        own = [case for case in cases if case.measure.limit == limit]
        expected = np.concatenate([case.expected.ravel() for case in own])
        actual = np.concatenate([case.actual.ravel() for case in own])
        yield _worst_part(
            ComparedArrays(target, f"{name} {number + 1}" if number else name, expected, actual, limit)
        )


def _reported(cases: Sequence[_Limited]) -> Measure | None:
    """Choose the largest error that fails, or if none does, the largest of all."""
    return max((case.measure for case in cases), key=lambda m: (m.error > m.limit, m.error), default=None)


def _worst_part(arrays: ComparedArrays) -> ComparedArrays:
    if len(arrays.actual) <= _KEPT_VALUES:
        return arrays
    kept = np.sort(np.argpartition(_errors(arrays.expected, arrays.actual), -_KEPT_VALUES)[-_KEPT_VALUES:])
    return replace(arrays, expected=arrays.expected[kept], actual=arrays.actual[kept])


def _excess(words: str, cases: Sequence[_Limited]) -> str:
    failed = (case for case in cases if case.measure.error > case.measure.limit)
    if (worst := max(failed, key=lambda case: case.measure.error, default=None)) is None:
        return ""
    return f"In {worst.case}, {words} {worst.measure.error:.3g}; the gate is {worst.measure.limit:.3g}."


def _polygraphy_passes(outputs: list[ComparedArrays]) -> bool:
    both = [
        run_results("computed", {output.name: output.actual for output in outputs}),
        run_results("frozen", {output.name: output.expected for output in outputs}),
    ]
    within = SimpleCompareFunc(atol={o.name: o.limit for o in outputs}, rtol=0.0, check_error_stat="max")
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        (accuracy,) = Comparator.compare_accuracy(both, compare_func=within)
    ((verdicts,),) = accuracy.values()  # one pair of runners, one iteration
    return all(bool(verdicts[output.name]) for output in outputs)
