"""Counts what each of many thresholds would select, and chooses among them."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np

from s1rt.evaluate.deciding import outcome_of
from s1rt.evaluate.intervals import Z, wilson
from s1rt.evaluate.results import Fit, number
from s1rt.evaluate.temperatures import FEWEST_ANSWERS
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.scoring.arrays import Array, Doubles
from s1rt.scoring.metrics import shares
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.probabilities import sigmoid
from s1rt.scoring.tallies import forecasts, truth_of

_CANDIDATES = sigmoid(np.linspace(-10, 10, 201)).round(6)
_FEWEST_POSITIVES = 10
_EVEN = 0.5
"""Above this, a noul counts as a yes."""


def threshold_of(decision: Decision) -> float | None:
    """Return the threshold in use. A choice or a score has none."""
    return _EVEN if decision.threshold is None and decision.kind == "noul" else decision.threshold


def sweep(decision: Decision, expected: Expected, thresholds: Doubles) -> Array:
    """Count, as [3, thresholds], what is expected, what would be answered, and the hits.

    A choice or a score counts as answered if its best option is above the threshold.
    """
    if isinstance(decision, SpanDecision):
        return _sweep_spans(decision, expected, thresholds)
    truth = truth_of(expected, outcome_of(decision))
    probabilities, came_true = forecasts(decision.kind, decision.probabilities, truth)
    above = probabilities > thresholds[:, None]
    wanted = came_true.sum() if decision.kind in ("noul", "set") else 1
    return np.array([np.full(len(thresholds), wanted), above.sum(axis=1), (above & came_true).sum(axis=1)])


def _sweep_spans(decision: SpanDecision, expected: Expected, thresholds: Doubles) -> Array:
    assert decision.decoder
    probabilities, wanted = sigmoid(decision.logits), set(expected.spans)
    # Thresholds that mark the same words give the same spans, so one of each is decoded.
    unmarked = np.sort(probabilities.max(axis=1)).searchsorted(thresholds, "right")
    _, firsts, places = np.unique(unmarked, return_index=True, return_inverse=True)
    found = (decision.decoder.decode(probabilities, threshold) for threshold in thresholds[firsts].tolist())
    return np.array([(len(wanted), len(spans), len(wanted.intersection(spans))) for spans in found])[places].T


@dataclass
class ThresholdData:
    """What each candidate for one threshold would select, and in the last place the current one."""

    stored: bool
    """Whether the model holds the threshold. Otherwise its caller does."""
    questions: dict[str, None] = field(default_factory=dict)
    answers: int = 0
    lengths: "array[int]" = field(default_factory=lambda: array("i"))
    """The tokens of each text that it is fitted on, if the model's threshold depends on them."""
    _current: set[float] = field(default_factory=set)
    _counts: Array = field(default_factory=lambda: np.zeros((2, 3, len(_CANDIDATES) + 1), np.int64))
    """Of the rows to fit on, and of those that are held out."""

    def add(self, decision: Decision, expected: Expected, held_out: bool) -> None:
        current = threshold_of(decision)
        assert current is not None
        self._counts[int(held_out)] += sweep(decision, expected, np.append(_CANDIDATES, current))
        self.questions[decision.question] = None
        self.answers += not held_out
        if isinstance(decision, SpanDecision) and decision.tokens and not held_out:
            self.lengths.append(decision.tokens)
        if len(self._current) < 2:
            self._current.add(current)

    def covered_lengths(self) -> tuple[int, int]:
        """Return the range of `lengths`, without the few at its ends, which show little about their like."""
        shortest, longest = np.quantile(self.lengths, [0.025, 0.975], method="nearest").tolist()
        return shortest, longest

    def fit(self, recall: float | None) -> Fit:
        """Choose the threshold with the best F1 or, among those that reach `recall`, the best precision."""
        current = min(self._current) if len(self._current) == 1 else None
        declined = Fit(tuple(self.questions), self.answers, current, None, "declined")
        positives = self._counts[0, 0, 0]
        if self.answers < FEWEST_ANSWERS or positives < _FEWEST_POSITIVES:
            reason = (
                f"Too few answers or positives: {self.answers} and {positives}, "
                f"and it takes {FEWEST_ANSWERS} and {_FEWEST_POSITIVES}."
            )
            return replace(declined, reason=reason)
        found = {name: np.nan_to_num(values) for name, values in shares(*self._counts[0]).items()}
        merits = found["f1"] if recall is None else found["precision"] * (found["recall"] >= recall)
        if not merits.any():
            return replace(
                declined, reason=f"The best recall at any threshold is {number(found['recall'].max())}."
            )
        ties = np.flatnonzero(merits == merits.max())
        best = ties[len(ties) // 2]  # which has the most room on both sides
        chance = _f1_noise(self._counts[0, :, -1], self._counts[0, :, best]) if recall is None else 0
        if merits[best] - merits[-1] <= chance:
            best = -1
        # Held-out rows fall short of a target that was just met half the time, so only a clear gap counts.
        expected, _, hits = self._counts[1][:, best].tolist()
        interval = wilson(hits / max(expected, 1), expected).interval
        fit = replace(declined, misses_target=bool(recall and interval and interval[1] < recall))
        if best == -1:
            return replace(fit, status="kept", reason="No other does clearly better.")
        held_out = shares(*self._counts[1][:, [-1, best]])
        figures = ", ".join(f"{name} {number(old)} to {number(new)}" for name, (old, new) in held_out.items())
        return replace(
            fit,
            new=float(_CANDIDATES[best]),
            status="fitted" if self.stored else "advised",
            reason=f"Held out: {figures}.",
        )


def _f1_noise(old: Array, new: Array) -> float:
    """Estimate how far chance moves F1 between two thresholds, from the hits and misses between them."""
    (expected, answered, hits), (_, more_answered, more_hits) = old.tolist(), (new - old).tolist()
    f1 = 2 * hits / (expected + answered)
    variance = (2 - f1) ** 2 * abs(more_hits) + f1**2 * abs(more_answered - more_hits)
    return float(Z * variance**0.5 / (expected + answered + more_answered))
