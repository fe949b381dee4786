import numpy as np
import pytest

from s1rt.scoring.outcomes import Difference, MarkedSpan, Outcome, difference


def test_options_are_matched_by_name_and_not_by_place():
    old = Outcome(("a", "b"), np.array([0.75, 0.25]), ("a",))
    assert difference(old, Outcome(("b", "a"), np.array([0.25, 0.75]), ("a",))) == Difference(False, 0)
    assert difference(old, Outcome(("b", "a"), np.array([0.75, 0.25]), ("b",))) == Difference(True, 0.5)
    assert difference(old, Outcome(("c",), np.array([1.0]), ("c",))) == Difference(True, None)


def test_words_are_matched_by_place_since_tokenizers_and_windows_differ():
    ann, oslo, city = MarkedSpan(0, 3, "P"), MarkedSpan(7, 11, "P"), MarkedSpan(7, 11, "C")
    words = np.array([[0, 3], [4, 6], [7, 11]], np.int32)
    old = Outcome(("P",), np.array([[0.9], [0.0], [0.8]]), spans=(ann, oslo), words=words)
    new = Outcome(("C", "P"), np.array([[0, 0.9], [1, 0.2]]), spans=(ann, city), words=words[[0, 2]])
    assert difference(old, new) == Difference(True, pytest.approx(0.6), lost=(oslo,), gained=(city,))
    assert difference(old, old) == Difference(False, 0)
