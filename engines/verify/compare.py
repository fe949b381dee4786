"""Compares two tensors, two responses or two decisions.

Polygraphy applies the gates to tensors. Version 0.53 passes missing outputs, empty arrays, other dtypes and a
run with no iterations, so those are refused first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from polygraphy.comparator import Comparator, RunResults, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from s1rt.engines.verify.results import Change, Check, ComparedArrays, Measure, Subject
from s1rt.export.frozen.gates import Gate, Leeway, error_scale
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, OptionDecision, SpanDecision
from s1rt.scoring.arrays import Array

_KEPT_VALUES = 1 << 17
"""Polygraphy gets this many values of each output: those furthest off, which decide the verdict.

All of them would fill gigabytes in a report, and Polygraphy sorts them for statistics even when silent.
"""

_ROWS_FOR_MEAN = 32
"""The tokens, or words, that a case needs for their mean error to be steady."""
_OUTLIER_ONE_IN = 100


@dataclass(frozen=True, eq=False)
class Pair:
    expected: Array
    actual: Array | None
    """None if nothing was computed."""


def compare(
    target: str, subject: Subject, place: str, pairs: Mapping[str, Pair], gate: Gate, cached: bool = False
) -> tuple[Check, list[ComparedArrays]]:
    """Compare each case's pair under one gate. Returns the check, and the arrays that Polygraphy was given.

    Errors in states are divided by `error_scale`. All others are absolute.
    """
    faults = [f"In {case}, {fault}." for case, pair in pairs.items() if (fault := _fault(pair))]
    if faults or not pairs:
        detail = faults[0] if faults else "No case has anything to compare."
        mismatch = ComparedArrays(
            target, place, np.zeros(1), np.full(1, np.nan), 0.0
        )  # so that a repeat fails too
        return Check(target, subject, place, False, detail, cached=cached), [mismatch]

    sides = {case: _scaled(pair, subject) for case, pair in pairs.items()}
    means = {}
    if gate.mean is not None:
        means = {
            case: _errors(*both).mean(dtype=float)
            for case, both in sides.items()
            if len(both[0]) >= _ROWS_FOR_MEAN
        }
        sides = {case: _without_outliers(*both) for case, both in sides.items()}
    largest = {case: float(_errors(*both).max()) for case, both in sides.items()}
    expected, actual = (
        np.concatenate([x.ravel() for x in side]) for side in zip(*sides.values(), strict=True)
    )
    outputs = [_worst_part(ComparedArrays(target, place, expected, actual, gate.worst))]
    worst, mean = Measure(max(largest.values()), gate.worst, gate.reference_drift), None
    detail = _excess("the error reaches", largest, gate.worst)
    if means and gate.mean is not None:
        outputs.append(
            ComparedArrays(
                target, f"{place} mean error", np.zeros(len(means)), np.array([*means.values()]), gate.mean
            )
        )
        mean = Measure(float(max(means.values())), gate.mean)
        detail = detail or _excess("the mean error is", means, gate.mean)
    check = Check(
        target, subject, place, _polygraphy_passes(outputs) and not detail, detail, worst, mean, cached
    )
    return check, outputs


def run_results(runner: str, arrays: Mapping[str, Array]) -> RunResults:
    results = RunResults()
    results.add([dict(arrays)], runner_name=runner)
    return results


def response_differences(expected: Json | None, actual: Json, tolerance: float) -> Iterator[str]:
    """Compare all but the model's name: the same weights may be compiled from folders with other names."""
    return differences(expected and expected | {"model": actual.get("model")}, actual, tolerance)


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


def change_of(
    target: str, case: str, before: Decision, after: Decision, leeway: Leeway | None
) -> Change | None:
    """Describe how a question's outcome changed, if it did. With no `leeway`, no change is allowed."""
    if isinstance(before, SpanDecision):
        assert isinstance(after, SpanDecision)
        lost = tuple(span for span in before.spans if span not in after.spans)
        gained = tuple(span for span in after.spans if span not in before.spans)
        if not lost and not gained:
            return None
        allowed = leeway is not None and _only_close_words_changed(before, after, leeway.score)
        description = f"Of {len(before.spans)} spans, {len(lost)} lost; {len(gained)} gained."
        return Change(target, case, before.question, allowed, description, before.text, lost, gained)

    assert isinstance(after, OptionDecision)
    if (was := _picked(before)) == (now := _picked(after)):
        return None
    # If all probabilities lie within the gate, only those that close to a threshold can have crossed it.
    allowed = leeway is not None and bool(np.abs(after.scores - before.scores).max() <= leeway.score)
    description = f"{', '.join(was) or 'Nothing'} became {', '.join(now) or 'nothing'}."
    if before.threshold is None:
        second, first = np.sort(before.probabilities)[-2:]
        allowed = allowed and leeway is not None and bool(first - second < leeway.lead)
        description += f" It had led by {first - second:.3f}."
    return Change(target, case, before.question, allowed, description)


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


def _without_outliers(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Drop the worst row in each hundred, which then counts only in the mean.

    A few tokens amplify rounding a hundredfold, and differently in every implementation.
    """
    outliers = -(-len(expected) // _OUTLIER_ONE_IN) if len(expected) >= _ROWS_FOR_MEAN else 0
    kept = np.sort(
        _errors(expected, actual).reshape(len(expected), -1).max(axis=1).argsort()[: len(expected) - outliers]
    )
    return expected[kept], actual[kept]


def _worst_part(arrays: ComparedArrays) -> ComparedArrays:
    if len(arrays.actual) <= _KEPT_VALUES:
        return arrays
    kept = np.sort(np.argpartition(_errors(arrays.expected, arrays.actual), -_KEPT_VALUES)[-_KEPT_VALUES:])
    return replace(arrays, expected=arrays.expected[kept], actual=arrays.actual[kept])


def _excess(what: str, errors: Mapping[str, float], limit: float) -> str:
    case = max(errors, key=errors.__getitem__)
    return f"In {case}, {what} {errors[case]:.3g}; the gate is {limit:.3g}." if errors[case] > limit else ""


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


def _only_close_words_changed(before: SpanDecision, after: SpanDecision, limit: float) -> bool:
    """Say whether each word whose label changed was within `limit` of that change.

    A word takes its best label, or none if the threshold beats them all.
    """
    threshold = np.clip(before.threshold, 1e-300, 1 - 1e-16)
    none = np.full((len(before.logits), 1), np.log(threshold / (1 - threshold)))
    was, now = (np.hstack([none, decision.logits]) for decision in (before, after))
    old, new, words = was.argmax(1), now.argmax(1), np.arange(len(was))
    moving = np.where((old == 0) | (new == 0), 1, 2)  # two labels can each move by the gate
    return bool((was[words, old] - was[words, new] <= moving * limit).all())


def _picked(decision: OptionDecision) -> list[str]:
    if decision.threshold is None:
        return [decision.names[int(decision.probabilities.argmax())]]
    return [
        name for name, p in zip(decision.names, decision.probabilities, strict=True) if p > decision.threshold
    ]
