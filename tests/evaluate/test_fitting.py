from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from s1rt.evaluate.temperatures import TemperatureData
from s1rt.evaluate.thresholds import ThresholdData
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.probabilities import sigmoid
from tests.support.labelled import decided, scaled


def temperature(rows):
    data = TemperatureData(rows[0][0].scaling.temperature)
    for decision, picked in rows:
        data.add(decision, Expected(picked))
    return data.fit()


@pytest.mark.parametrize("current", [0.05, 6])
def test_a_temperature_equals_logistic_regressions_from_any_start(current):
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, 300)
    truth = random.random(300) < sigmoid(logits / 2)
    fit = temperature(
        [(scaled("set", [x], current), ("0",) * int(y)) for x, y in zip(logits, truth, strict=True)]
    )
    slope = LogisticRegression(C=1e12, fit_intercept=False, tol=1e-8).fit(logits[:, None], truth).coef_.item()
    assert fit.new == pytest.approx(1 / slope, rel=1e-3)
    assert 1.4 < fit.interval[0] < 2 < fit.interval[1] < 2.8


def isolated(logits):
    yes = sigmoid(logits[..., 1] - logits[..., 0])
    return yes / yes.sum(axis=-1, keepdims=True)


def test_a_family_may_link_logits_to_probabilities_in_its_own_way():
    random, rows = np.random.default_rng(0), []
    for levels in (3, 4) * 400:
        decision = scaled("score", np.zeros(levels), 1)
        scaling = replace(decision.scaling, logits=random.normal(0, 3, (levels, 2)), link=isolated)
        picked = str(random.choice(levels, p=scaling.probabilities(2)))
        rows.append((replace(decision, probabilities=scaling.probabilities(1), scaling=scaling), (picked,)))
    assert temperature(rows).new == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [(20, 9, "Too few answers: 29"), (99, 2, "Too few mistakes"), (10, 30, "no better than a guess")],
)
def test_a_temperature_is_declined_where_the_data_cannot_set_it(right, wrong, reason):
    fit = temperature([(scaled("choice", [1, 0], 1), (name,)) for name in "0" * right + "1" * wrong])
    assert (fit.status, fit.new) == ("declined", None)
    assert reason in fit.reason


def threshold(groups, recall=None, stored=True):
    """Fit on groups of (probability, positives, negatives), with a contrary row held out."""
    data = ThresholdData(stored)
    for probability, positives, negatives in groups:
        for picked in [("a",)] * positives + [()] * negatives:
            data.add(decided("set", "a", [probability]), Expected(picked), held_out=False)
    for _ in range(50):
        data.add(decided("set", "a", [0.8]), Expected(), held_out=True)
    return data.fit(recall)


GROUPS = [(0.9, 12, 0), (0.7, 6, 2), (0.6, 0, 10), (0.2, 2, 20), (0.01, 0, 20)]


@pytest.mark.parametrize(("recall", "low", "high"), [(None, 0.6, 0.7), (0.6, 0.7, 0.9), (0.95, 0.01, 0.2)])
def test_a_threshold_has_the_best_f1_or_the_best_precision_at_a_recall(recall, low, high):
    fit = threshold(GROUPS, recall)
    assert low < fit.new < high
    assert (fit.status, fit.rows, fit.old) == ("fitted", 72, 0.5)


def test_a_threshold_changes_only_if_the_model_holds_it_and_the_data_ask_for_it():
    assert threshold(GROUPS, stored=False).status == "advised"
    assert threshold([(0.9, 20, 0), (0.1, 0, 20)]).status == "kept"
    assert threshold([(0.9, 20, 0), (0.6, 1, 3), (0.1, 0, 20)]).status == "kept"  # which may be chance
    assert "positives: 49 and 9" in threshold([(0.9, 9, 40)]).reason
    assert "best recall at any threshold is 0.500" in threshold([(0.9, 20, 0), (0.0, 20, 0)], 0.9).reason
