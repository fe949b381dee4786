"""Compares two responses, or two decisions, and says which changes rounding can explain."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from s1rt.engines.verify.compare import Pair, differences
from s1rt.engines.verify.results import Change
from s1rt.runtime.bundle.migrations import as_frozen
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, OptionDecision, SpanDecision
from s1rt.scoring.arrays import Array
from s1rt.scoring.outcomes import Outcome, difference
from s1rt.scoring.probabilities import SHARP_TEMPERATURE
from s1rt.store.frozen.gates import SUMMED_PROBABILITIES, ChangeMargins, Gate, PrecisionGates

_SLOPE = 0.25
"""The most that a probability moves with its log-odds."""


@dataclass(frozen=True, eq=False)
class Judged:
    """A question's frozen and computed decisions, in the form in which a gate can say something of them."""

    place: str
    before: Decision
    after: Decision
    scores: Pair
    margins: ChangeMargins | None
    """None if the outcome may not change."""
    sharp: bool = False


def judged(
    before: Decision, after: Decision, gates: PrecisionGates, heads: Collection[str], factor: float
) -> Judged:
    """Choose what to compare, and the gate. `factor` is what the `gates` have been tightened by.

    At a sharp temperature, a gate on probabilities sees no error or a huge one. Such a decision is judged on
    its log-odds, under the gate of the `heads`, and on its outcome at a temperature of 1.
    """
    place, gate, lead = f"{before.kind} questions", gates.answers.get(before.kind), gates.margin
    if isinstance(before, OptionDecision) and isinstance(after, OptionDecision):
        old, new = before.scaling, after.scaling
        own = [gates.tensors[head].worst for head in heads if head in gates.tensors]
        if old and new and own and old.temperature <= SHARP_TEMPERATURE and before.threshold is None:
            gate = Gate(max(own)).narrowed(factor / _SLOPE)
            odds = ((each.logits - each.logits[..., :1]).ravel() for each in (old, new))
            return Judged(
                f"{place}' logits",
                replace(before, probabilities=old.probabilities(1)),
                replace(after, probabilities=new.probabilities(1)),
                Pair(next(odds), next(odds), gate),
                None if lead is None else ChangeMargins(2 * _SLOPE * gate.worst, lead),
                sharp=True,
            )
        if gate and (narrow := gate.narrowed(factor)) != gate:
            place, gate = f"{place}, narrowed", narrow
    margins = None if lead is None or gate is None else ChangeMargins(gate.worst, lead)
    return Judged(place, before, after, Pair(before.scores, after.scores, gate), margins)


def response_differences(expected: Json | None, actual: Json, tolerance: float) -> Iterator[str]:
    """Compare all but the model's name: the same weights may be compiled from folders with other names."""
    renamed = expected and expected | {"model": actual.get("model")}
    return differences(renamed, as_frozen(expected, actual), tolerance)


def answer_differences(
    expected: Json, actual: Json, question: str, questions: Collection[str], tolerance: float
) -> Iterator[str]:
    """Compare all that two responses say about one of their `questions`."""

    def owner(key: str) -> str | None:  # a set question answers as QUESTION.LABEL
        return max((each for each in questions if f"{key}.".startswith(f"{each}.")), key=len, default=None)

    def part(response: Json) -> Json:
        tables = {
            name: table for name, table in response.items() if isinstance(table, dict) and name != "usage"
        }
        own = {
            name: {k: v for k, v in table.items() if owner(k) == question} for name, table in tables.items()
        }
        return {name: table for name, table in own.items() if table}

    return differences(part(expected), part(as_frozen(expected, actual)), tolerance)


def tolerance_of(decision: Decision, allowed_change: ChangeMargins) -> float:
    """Return how far the numbers in a question's answer may move, if its scores stay within their gate."""
    if isinstance(decision, SpanDecision):
        return (
            allowed_change.score / 2
        )  # a word's logit moves by at most twice the gate, and the sigmoid's slope is 1/4
    return allowed_change.score * min(2 * len(decision.names), SUMMED_PROBABILITIES)


def change_of(
    target: str, case: str, before: Decision, after: Decision, allowed_change: ChangeMargins | None
) -> Change | None:
    """Describe how a question's outcome changed, if it did. With no `allowed_change`, none may."""
    old, new = _outcome(before), _outcome(after)
    found = difference(old, new)
    if isinstance(before, SpanDecision):
        assert isinstance(after, SpanDecision)
        lost, gained = found.lost, found.gained
        if not found.changed and before.threshold == after.threshold:
            return None
        allowed = allowed_change is not None and _only_close_words_changed(
            before, after, allowed_change.score
        )
        description = f"Of {len(before.spans)} spans, {len(lost)} lost; {len(gained)} gained."
        if before.threshold != after.threshold:
            description += f" The threshold moved from {before.threshold:.3g} to {after.threshold:.3g}."
        return Change(target, case, before.question, allowed, description, before.text, lost, gained)

    if not found.changed:
        return None
    # If all probabilities lie within the gate, only those that close to a threshold can have crossed it.
    allowed = allowed_change is not None and bool(
        np.abs(after.scores - before.scores).max() <= allowed_change.score
    )
    description = f"{', '.join(old.picked) or 'Nothing'} became {', '.join(new.picked) or 'nothing'}."
    if before.threshold is None:
        second, first = np.sort(before.probabilities)[-2:]
        allowed = allowed and allowed_change is not None and bool(first - second < allowed_change.lead)
        description += f" It had led by {first - second:.3f}."
    return Change(target, case, before.question, allowed, description)


def _only_close_words_changed(before: SpanDecision, after: SpanDecision, limit: float) -> bool:
    """Say whether each word whose label changed was within `limit` of the threshold that decided it.

    If the threshold itself moved, some word must have changed at the probe that chooses it, and been close.
    """
    if before.threshold != after.threshold:
        if before.probe_threshold is None:
            return False
        margins = _margins(before, after, before.probe_threshold)
        if not margins.size or (margins > limit).any():
            return False
    return bool((_margins(before, after, after.threshold) <= limit).all())


def _margins(before: SpanDecision, after: SpanDecision, threshold: float) -> Array:
    """Find the words that change their label at a threshold, and how far a logit had to move for that.

    A word takes its best label, or none if the threshold beats them all.
    """
    clipped = np.clip(threshold, 1e-300, 1 - 1e-16)
    none = np.full((len(before.logits), 1), np.log(clipped / (1 - clipped)))
    was, now = (np.hstack([none, decision.logits]) for decision in (before, after))
    old, new, words = was.argmax(1), now.argmax(1), np.arange(len(was))
    moving = np.where((old == 0) | (new == 0), 1, 2)  # two labels can each move by the gate
    margins: Array = ((was[words, old] - was[words, new]) / moving)[old != new]
    return margins


def _outcome(decision: Decision) -> Outcome:
    """Take a span question's spans alone, and all of them, even those that its response leaves out."""
    if isinstance(decision, OptionDecision):
        return decision.outcome
    return Outcome((), np.empty(0), spans=decision.spans)
