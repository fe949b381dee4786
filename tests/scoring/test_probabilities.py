import numpy as np
import pytest

from s1rt.scoring.probabilities import choice_confidence, score_confidence, sigmoid, softmax


def test_extreme_logits_do_not_overflow():
    with np.errstate(over="raise", invalid="raise"):
        assert sigmoid(np.array([-1e6, 0, 1e6])) == pytest.approx([0, 0.5, 1])
        assert softmax(np.array([1e6, 1e6, -1e6])).tolist() == [0.5, 0.5, 0]


def test_choice_confidence_is_the_lead_of_the_best_option():
    assert choice_confidence([0.125, 0.625, 0.25]) == 0.375


@pytest.mark.parametrize(
    ("probabilities", "confidence"), [([0, 1, 0], 1), ([0.25] * 4, 0), ([0.5, 0, 0.5], 0)]
)
def test_score_confidence_runs_from_a_guess_to_certainty(probabilities, confidence):
    assert score_confidence(probabilities) == confidence
