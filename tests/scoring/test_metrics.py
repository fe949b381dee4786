"""Every expected value here is worked out on paper, or by scikit-learn."""

from math import isnan, log

import numpy as np
import pytest
from sklearn import metrics as sklearn

from s1rt.scoring.metrics import Totals, as_columns, column_count, metrics
from s1rt.scoring.outcomes import Expected, MarkedSpan, Outcome
from s1rt.scoring.tallies import tally
from tests.support.labelled import decided

WORDS = np.array([[0, 4], [5, 9], [10, 12], [13, 17]], np.int32)  # Nora Lind in Oslo
NORA, LIND, NAME = MarkedSpan(0, 4, "P"), MarkedSpan(5, 9, "P"), MarkedSpan(0, 9, "P")
OSLO = MarkedSpan(13, 17, "C")


def measured(kind, *rows):
    labels = {}
    sparse = [as_columns(tally(kind, expected, outcome), labels) for expected, outcome in rows]
    totals = np.zeros(column_count(len(labels)))
    for columns, values in sparse:
        totals[columns] += values
    return {
        name: None if isnan(value) else float(value) for name, value in metrics(kind, Totals(totals)).items()
    }


def noul(expected, yes):
    return Expected((expected,)), decided("noul", ("no", "yes"), [1 - yes, yes]).outcome


def spans(expected, answered, probabilities=0.5):
    outcome = Outcome(("P", "C"), np.broadcast_to(probabilities, (4, 2)), spans=answered, words=WORDS)
    return Expected(spans=expected), outcome


def test_a_noul_is_about_its_yes():
    rows = noul("yes", 0.95), noul("yes", 0.35), noul("no", 0.65), noul("no", 0.35), noul("no", 0.75)
    assert measured("noul", *rows) == pytest.approx(
        {
            "accuracy": 2 / 5,
            "precision": 1 / 3,
            "recall": 1 / 2,
            "f1": 2 / 5,
            "log_loss": -log(0.95 * 0.35 * 0.35 * 0.65 * 0.25) / 5,
            "brier": (0.05**2 + 0.65**2 + 0.65**2 + 0.35**2 + 0.75**2) / 5,
            "calibration_error": (0.05 + 0.3 + 0.65 + 0.75) / 5,
        }
    )


def test_with_no_positives_what_is_undefined_is_not_zero():
    quiet, alarmed = measured("noul", noul("no", 0.1)), measured("noul", noul("no", 0.9))
    assert [quiet[name] for name in ("accuracy", "precision", "recall", "f1")] == [1, None, None, None]
    assert [alarmed[name] for name in ("accuracy", "precision", "recall", "f1")] == [0, 0, None, 0]


def test_one_class_is_averaged_over_that_class_alone():
    found = measured("choice", *[(Expected(("a",)), decided("choice", "abc", [1, 0, 0]).outcome)] * 3)
    assert found == dict.fromkeys(found, 1) | {"log_loss": 0, "brier": 0, "calibration_error": 0}


def test_a_choice_equals_scikit_learn():
    random = np.random.default_rng(0)
    probabilities, truth = random.dirichlet([2, 1, 1, 0.01], 80), random.integers(4, size=80)
    rows = [
        (Expected(("abcd"[t],)), decided("choice", "abcd", p).outcome)
        for t, p in zip(truth, probabilities, strict=True)
    ]
    picked = probabilities.argmax(axis=1)
    shares = sklearn.precision_recall_fscore_support(truth, picked, average="macro", zero_division=0)
    expected = dict(zip(("precision", "recall", "f1"), shares, strict=False)) | {
        "accuracy": sklearn.accuracy_score(truth, picked),
        "log_loss": sklearn.log_loss(truth, probabilities),
        "brier": 4 * sklearn.mean_squared_error(np.eye(4)[truth], probabilities),
    }
    found = measured("choice", *rows)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_options_may_differ_from_row_to_row():
    found = measured(
        "choice",
        (Expected(("b",)), decided("choice", "ab", [0.25, 0.75]).outcome),
        (Expected(("b",)), decided("choice", "bcd", [0.25, 0.5, 0.25]).outcome),
    )
    assert (found["precision"], found["recall"]) == (1 / 2, 1 / 4)  # b has 1 and 1/2; c has 0 and 0
    assert found["log_loss"] == pytest.approx(-log(0.75 * 0.25) / 2)


def test_a_score_has_the_error_of_its_expected_level():
    found = measured("score", (Expected(("2",)), decided("score", "012", [0.25, 0.25, 0.5]).outcome))
    assert (found["accuracy"], found["level_error"]) == (1, 0.75)


def test_a_set_is_right_only_as_a_whole_but_counts_each_option():
    found = measured(
        "set",
        (Expected(("a", "b")), decided("set", "abc", [0.75, 0.25, 0.75]).outcome),
        (Expected(()), decided("set", "abc", [0.25, 0.25, 0.25]).outcome),
    )
    assert [found[name] for name in ("accuracy", "precision", "recall")] == [1 / 2] * 3
    assert found["brier"] == (4 * 0.25**2 + 2 * 0.75**2) / 6


def test_a_refused_row_is_wrong_and_missed_but_has_no_loss():
    found = measured("noul", noul("yes", 0.5 + 2**-9), (Expected(("yes",)), None), (Expected(("no",)), None))
    assert [found[name] for name in ("accuracy", "precision", "recall")] == [1 / 3, 1, 1 / 2]
    assert found["log_loss"] == -log(0.5 + 2**-9)
    assert measured("span", (Expected(), None)) == dict.fromkeys(measured("span", spans((), ()))) | {
        "accuracy": 0
    }


def test_a_certain_mistake_has_a_finite_loss():
    assert measured("noul", noul("no", 1.0))["log_loss"] == sklearn.log_loss([0], [1.0], labels=[0, 1])


@pytest.mark.parametrize(
    ("expected", "answered", "exact", "overlap"),
    [
        ((NAME, OSLO), (NAME, OSLO), (1, 1), (1, 1)),
        ((NAME, OSLO), (NORA,), (0, 0), (1, 1 / 2)),
        ((NAME,), (NORA, LIND), (0, 0), (1 / 2, 1)),
        ((NORA, LIND), (NAME,), (0, 0), (1, 1 / 2)),
        ((NAME, NORA), (NORA, LIND), (1 / 2, 1 / 2), (1, 1)),
        ((OSLO,), (MarkedSpan(13, 17, "P"),), (0, 0), (0, 0)),
        ((NORA,), (MarkedSpan(4, 9, "P"),), (0, 0), (0, 0)),
        ((), (OSLO,), (0, None), (0, None)),
        ((OSLO,), (), (None, 0), (None, 0)),
        ((), (), (None, None), (None, None)),
    ],
)
def test_spans_match_exactly_or_by_overlap_and_one_to_one(expected, answered, exact, overlap):
    found = measured("span", spans(expected, answered))
    assert (found["precision"], found["recall"]) == exact
    assert (found["overlap_precision"], found["overlap_recall"]) == overlap
    assert found["accuracy"] == (expected == answered)


def test_a_span_questions_losses_are_over_words_and_labels():
    probabilities = np.array([[0.75, 0], [0.25, 0], [0, 0], [0, 0.75]])
    found = measured("span", spans((MarkedSpan(2, 6, "P"),), (), probabilities))  # it touches two words
    assert found["log_loss"] == pytest.approx(-log(0.75 * 0.25 * 0.25) / 8)
    assert found["calibration_error"] == pytest.approx((0.5 + 0.75) / 4)


def test_a_text_with_no_words_has_no_losses():
    found = measured("span", (Expected(), Outcome(("P",), np.zeros((0, 1)), words=WORDS[:0])))
    assert found == dict.fromkeys(found) | {"accuracy": 1}
