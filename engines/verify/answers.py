"""Finds where two answers differ in more than their numbers."""

from collections.abc import Iterator

import numpy as np

from s1rt.engines.verify.results import Change
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, OptionDecision, SpanDecision


def response_differences(expected: Json | None, actual: Json, tolerance: float) -> Iterator[str]:
    """Compare all but the model's name: the same weights may be compiled from folders with other names."""
    return differences(expected and expected | {"model": actual.get("model")}, actual, tolerance)


def differences(expected: object, actual: object, tolerance: float, path: str = "response") -> Iterator[str]:
    """Keys, their order, lengths, types and all values must be equal, but for floats within `tolerance`."""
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
    target: str, case: str, before: Decision, after: Decision, slack: float | None, margin: float
) -> Change | None:
    """`slack` is the BF16 gate of the question's kind. With None, no change is allowed."""
    if isinstance(before, SpanDecision):
        assert isinstance(after, SpanDecision)
        lost = tuple(span for span in before.spans if span not in after.spans)
        gained = tuple(span for span in after.spans if span not in before.spans)
        if not lost and not gained:
            return None
        allowed = slack is not None and _only_close_words_changed(before, after, slack)
        description = f"Of {len(before.spans)} spans, {len(lost)} lost; {len(gained)} gained."
        return Change(target, case, before.question, allowed, description, before.text, lost, gained)

    assert isinstance(after, OptionDecision)
    if (was := _picked(before)) == (now := _picked(after)):
        return None
    # If all probabilities lie within the gate, only those that close to a threshold can have crossed it.
    allowed = slack is not None and bool(np.abs(after.scores - before.scores).max() <= slack)
    description = f"{', '.join(was) or 'Nothing'} became {', '.join(now) or 'nothing'}."
    if before.threshold is None:
        second, first = np.sort(before.probabilities)[-2:]
        allowed = allowed and bool(first - second < margin)
        description += f" It had led by {first - second:.3f}."
    return Change(target, case, before.question, allowed, description)


def _only_close_words_changed(before: SpanDecision, after: SpanDecision, slack: float) -> bool:
    """A word takes its best label, or none if the threshold beats them all. The two must have been close."""
    threshold = np.clip(before.threshold, 1e-300, 1 - 1e-16)
    none = np.full((len(before.logits), 1), np.log(threshold / (1 - threshold)))
    was, now = (np.hstack([none, decision.logits]) for decision in (before, after))
    old, new, words = was.argmax(1), now.argmax(1), np.arange(len(was))
    moving = np.where((old == 0) | (new == 0), 1, 2)  # two labels can each move by the gate
    return bool((was[words, old] - was[words, new] <= moving * slack).all())


def _picked(decision: OptionDecision) -> list[str]:
    if decision.threshold is None:
        return [decision.names[int(decision.probabilities.argmax())]]
    return [
        name for name, p in zip(decision.names, decision.probabilities, strict=True) if p > decision.threshold
    ]
