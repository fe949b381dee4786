import numpy as np

from s1rt.scoring.vela.windows import UNSCORED, merge_windows, plan_windows
from tests.support.vela_cases import FIXTURES, read


def test_windows_equal_every_vector():
    vectors = read(FIXTURES / "vectors" / "windows.json")["vectors"]
    assert len(vectors) > 40
    for vector in vectors:
        windows = plan_windows(np.array(vector["first_tokens"], np.int32), vector["n_tokens"])
        assert [list(window) for window in windows] == vector["windows"]


def test_a_target_without_words_is_one_window():
    assert plan_windows(np.zeros(0, np.int32), 5000) == [(0, 5000)]


def test_a_word_gets_the_mean_of_the_windows_that_scored_it():
    windows = [(slice(0, 2), np.float32([[1], [2]])), (slice(1, 3), np.float32([[5], [7]]))]
    assert merge_windows(windows, 4, 1).tolist() == [[1], [3.5], [7], [UNSCORED]]
