import math

import numpy as np
import pytest

from s1rt.scoring.decider import (
    OptionCurve,
    Temperatures,
    level_probabilities,
    rounded,
)
from s1rt.scoring.probabilities import certainty, confidence_near_mode, confidence_over_chance


def test_a_named_temperature_comes_before_the_curve_and_the_curve_before_the_default():
    assert [Temperatures(2, {"noul": 3}).of(kind, 2) for kind in ("choice", "noul")] == [2, 3]
    curved = Temperatures(2, {"choice of 3 options": 7}, OptionCurve(3, -1, min=0.5))
    assert [curved.of("choice", n) for n in (2, 3, 255)] == [3 - math.log(2), 7, 0.5]


def test_levels_share_out_their_fits_even_if_all_underflow():
    fits = np.array([[0.2, 0.6], [0.1, 0.1]])
    logits = np.log(np.stack([1 - fits, fits], -1))
    assert level_probabilities(logits) == pytest.approx(np.array([[0.25, 0.75], [0.5, 0.5]]))
    assert level_probabilities(np.array([[2000, 0], [2000, math.log(3)]])) == pytest.approx([0.25, 0.75])


def test_the_confidences_are_those_of_the_system_one_clients():
    probabilities = np.array([0.5, 0.3, 0.2])
    assert confidence_over_chance(probabilities) == pytest.approx(0.25)
    assert confidence_near_mode(probabilities) == 0
    assert confidence_near_mode(np.array([0.1, 0.8, 0.1])) == pytest.approx(0.7)
    assert confidence_over_chance(np.array([0.0, 1.0])) == certainty(np.array([0.0, 1.0])) == 1


def test_an_option_that_is_called_score_keeps_four_decimals():
    answer = {"score": 1 / 3, "probabilities": {"score": 1 / 3}}
    assert rounded(answer) == {"score": 0.33, "probabilities": {"score": 0.3333}}
