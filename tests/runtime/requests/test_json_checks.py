import pytest

from s1rt.runtime.requests.json_checks import MAX_DEPTH, json_fault


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_json_values_have_no_fault():
    assert json_fault({"a": [1, 2.5, True, None, "\U0001f600", (10**400,)], "\u00e9": {}}) is None
    assert json_fault(nested(MAX_DEPTH)) is None


@pytest.mark.parametrize(
    ("value", "path", "cause"),
    [
        ({"a": [0, float("nan")]}, ("a", 1), "finite"),
        ([float("-inf")], (0,), "finite"),
        ({"a": "x\ud800"}, ("a",), "surrogate"),
        ({"a": {"\udc00": 1}}, ("a",), "surrogate"),
        ({1: 2}, (), "not int"),
        ({"a": b"x"}, ("a",), "bytes"),
        ([10**5000], (0,), "digits"),
        (nested(MAX_DEPTH + 1), (0,) * MAX_DEPTH, "nested"),
    ],
    ids=range(8),
)
def test_a_fault_names_its_place_and_its_cause(value, path, cause):
    fault = json_fault(value)
    assert fault.path == path
    assert cause in fault.message


def test_a_list_that_holds_itself_is_too_deep():
    value = []
    value.append(value)
    assert "nested" in json_fault(value).message


def test_shared_lists_cannot_make_the_walk_endless():
    value = [None] * 10_000
    for _ in range(40):
        value = [value, value]
    assert "values" in json_fault(value).message
