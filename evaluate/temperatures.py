"""Finds the temperature that gives labelled decisions the least log loss, in f64."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.optimize import minimize_scalar

from s1rt.evaluate.deciding import outcome_of, reported_words
from s1rt.evaluate.intervals import Z
from s1rt.evaluate.results import Fit
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.scoring.arrays import Doubles
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.tallies import INDEPENDENT, log_losses, truth_of

FEWEST_ANSWERS, FEWEST_MISTAKES = 30, 3
"""With no mistake, log loss only falls as the model grows surer, and there is no best temperature."""

_COLDEST, _HOTTEST = 0.02, 50
_STEP = 1e-3


@dataclass(frozen=True)
class _Form:
    """What decisions must share to be stacked."""

    link: Callable[[Doubles], Doubles]
    logits: tuple[int, ...]
    truth: tuple[int, ...]
    independent: bool


@dataclass
class TemperatureData:
    """The logits and labels of the decisions that one temperature governs."""

    current: float
    questions: dict[str, None] = field(default_factory=dict)
    answers: int = 0
    mistakes: int = 0
    _stacks: dict[_Form, tuple["array[float]", "array[int]"]] = field(default_factory=dict)

    def add(self, decision: Decision, expected: Expected) -> None:
        assert decision.scaling
        outcome, logits = outcome_of(decision), decision.scaling.logits
        if isinstance(decision, SpanDecision) and decision.decoder:
            logits = logits[reported_words(decision.decoder)]
        if not (truth := truth_of(expected, outcome)).size:
            return
        form = _Form(decision.scaling.link, logits.shape, truth.shape, decision.kind in INDEPENDENT)
        kept_logits, kept_truth = self._stacks.setdefault(form, (array("d"), array("b")))
        kept_logits.extend(logits.ravel().tolist())
        kept_truth.extend(truth.ravel().tolist())
        self.questions[decision.question] = None
        self.answers += 1
        if form.independent:
            self.mistakes += bool(((outcome.probabilities > 0.5) != truth).any())
        else:
            self.mistakes += outcome.picked != expected.picked

    def fit(self) -> Fit:
        declined = Fit(tuple(self.questions), self.answers, self.current, None, "declined")
        if self.answers < FEWEST_ANSWERS:
            return replace(
                declined, reason=f"Too few answers: {self.answers}, and it takes {FEWEST_ANSWERS}."
            )
        if self.mistakes < FEWEST_MISTAKES:
            reason = (
                f"Too few mistakes to show how sure to be: {self.mistakes}, and it takes {FEWEST_MISTAKES}."
            )
            return replace(declined, reason=reason)

        # A grid comes first, since the loss is flat where probabilities round to 0 or 1.
        grid = np.linspace(math.log(_COLDEST), math.log(_HOTTEST), 25)
        best = int(np.argmin([self._losses(point).sum() for point in grid]))
        if best in (0, len(grid) - 1):
            cause = (
                "The answers fit the labels no better than a guess" if best else "The logits are too small"
            )
            reason = f"{cause}, so no temperature from {_COLDEST} to {_HOTTEST} is best."
            return replace(declined, reason=reason)
        bounds = grid[best - 1], grid[best + 1]
        found = float(minimize_scalar(lambda point: self._losses(point).sum(), bounds=bounds).x)
        return replace(
            declined, new=float(f"{math.exp(found):.4g}"), status="fitted", interval=self._interval(found)
        )

    def _interval(self, best: float) -> tuple[float, float] | None:
        """Apply the sandwich estimator, which does not take the words of one answer for independent."""
        below, at, above = (self._losses(best + step) for step in (-_STEP, 0, _STEP))
        curvature = (below - 2 * at + above).sum() / _STEP**2
        if curvature <= 0:
            return None
        reach = min(
            Z * np.linalg.norm((above - below) / (2 * _STEP)) / curvature, math.log(_HOTTEST / _COLDEST)
        )
        return math.exp(best - reach), math.exp(best + reach)

    def _losses(self, log_temperature: float) -> Doubles:
        """Compute each decision's log loss."""
        losses = []
        for form, (logits, truth) in self._stacks.items():
            probabilities = form.link(
                np.asarray(logits).reshape(-1, *form.logits) / math.exp(log_temperature)
            )
            terms = log_losses(probabilities, np.asarray(truth).reshape(-1, *form.truth), form.independent)
            losses.append(terms.reshape(len(terms), -1).sum(axis=1))
        return np.concatenate(losses)
