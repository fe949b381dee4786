import pytest

from tests.support.vela_cases import assert_same

EXPECTED = {"p": [0.5, 0.25], "start": 1}


@pytest.mark.parametrize(
    "actual",
    [
        {"p": [0.5, float("nan")], "start": 1},
        {"p": [0.5], "start": 1},
        {"p": [0.5, 0.26], "start": 1},
        {"p": [0.5, 0.25], "start": 2},
        {"p": [0.5, 0.25], "start": True},
        {"start": 1, "p": [0.5, 0.25]},
    ],
)
def test_the_comparison_with_recordings_can_fail(actual):
    assert_same({"p": [0.5001, 0.25], "start": 1}, EXPECTED, 1e-3)
    with pytest.raises(AssertionError):
        assert_same(actual, EXPECTED, 1e-3)
