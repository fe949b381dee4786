import json
import random

import pytest

from s1rt.runtime.api import json_checks
from s1rt.runtime.api.json_checks import (
    MAX_DEPTH,
    holds_too_many_values,
    json_fault,
    parse_json,
)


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


@pytest.mark.parametrize(
    ("first", "second"),
    [("1", "2"), ("1", "true"), ("1", "1.0"), ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}'), ("null", '"x"')],
)
def test_a_key_repeated_with_another_value_is_a_fault(first, second):
    for values in ((first, second), (first, second, first)):
        text = '[{"k": ' + ', "k": '.join(values) + "}]"
        assert json_fault(parse_json(text)).path == (0, "k")
    assert parse_json(f'{{"k": {first}, "k": {first}}}') == {"k": json.loads(first)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_values_are_counted_outside_strings_wherever_the_slices_end(encoding, monkeypatch):
    chance = random.Random(0)
    for size in range(1, 60):
        monkeypatch.setattr(json_checks, "_SCANNED_BYTES", size)
        texts = ["".join(chance.choices('"\\,[]{}a\u2222\u225c', k=chance.randrange(9))) for _ in range(20)]
        raw = json.dumps([{text: [text]} for text in texts], ensure_ascii=False).encode(encoding)
        assert holds_too_many_values(raw[:1], raw[1:], limit=59) and not holds_too_many_values(raw, limit=60)
