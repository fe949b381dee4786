"""Fits the toy's temperatures and its PII threshold."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from examples.toy.questions import PII_LABELS, QUESTIONS
from examples.toy.training import Example
from s1rt.runtime.families.vela.answers import SpanScorer
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import MarkedSpan
from s1rt.scoring.arrays import Floats
from s1rt.scoring.probabilities import sigmoid
from s1rt.scoring.vela.spans import decode_spans

_THRESHOLDS = sorted((step / 20 for step in range(1, 20)), key=lambda threshold: abs(threshold - 0.5))
"""Of thresholds that score the same, the first is taken."""


def calibration_file(choice: float = 1.0, span: float = 1.0, threshold: float = 0.5) -> Json:
    """Build `calibration.json` from two temperatures and the PII threshold."""
    return {
        "temperature": {"choice": choice, "span": span},
        "thresholds": {"span:*": threshold},
        "pii_types": list(PII_LABELS),
        "pii_length_rule": {"anchors": [{"n_tokens": 32, "threshold": threshold}]},
        "pii_schema": {"text": QUESTIONS["pii"]["instructions"], "labels": PII_LABELS},
    }


def fit_calibration(examples: Sequence[Example], logits: Sequence[Sequence[Floats]]) -> Json:
    """Fit the temperatures for the lowest log loss, and then the threshold for the best F1 of exact spans."""
    teams, injections, words = zip(*logits, strict=True)
    choices = [  # without the abstain entry, which has no share in an answer's probabilities
        (np.array(teams, np.float64)[:, :-1], np.array([e.team[:-1] for e in examples])),
        (np.array(injections, np.float64)[:, :-1], np.array([e.injection[:-1] for e in examples])),
    ]
    choice = _best_temperature(lambda t: -sum((log_softmax(x / t, 1) * right).sum() for x, right in choices))
    margins = np.concatenate(words, dtype=np.float64) * (2 * np.concatenate([e.words for e in examples]) - 1)
    span = _best_temperature(lambda t: np.logaddexp(0, -margins / t).sum())
    threshold = max(_THRESHOLDS, key=lambda threshold: span_f1(examples, words, span, threshold))
    return calibration_file(choice, span, threshold)


def span_f1(
    examples: Sequence[Example], logits: Sequence[Floats], temperature: float, threshold: float
) -> float:
    matches = total = 0
    for example, values in zip(examples, logits, strict=True):
        scorer = example.plan.layout.scorers[-1]
        assert isinstance(scorer, SpanScorer)
        words, labels = scorer.words, list(scorer.question.entries)
        probabilities = sigmoid(values.astype(np.float64) / temperature)
        decoded = decode_spans(words.text, words.ranges, words.units, probabilities, threshold)
        found = {MarkedSpan(span.start, span.end, labels[span.label]) for span in decoded}
        matches += len(found.intersection(example.ticket.spans))
        total += len(found) + len(example.ticket.spans)
    return 2 * matches / total


def _best_temperature(loss: Callable[[float], float]) -> float:
    return round(float(minimize_scalar(loss, bounds=(0.05, 20), method="bounded").x), 3)
