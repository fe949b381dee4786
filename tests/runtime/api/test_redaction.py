"""What a placeholder replaces, given the characters that a model marks."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt import Redaction
from s1rt.runtime.api.redaction import CanonicalText
from s1rt.scoring.values import Found, whole_words


def redacted(text, marked, placeholder="#"):
    canonical = CanonicalText(text)
    found = [Found(*each.span(), "X", 1.0) for each in re.finditer(marked, canonical.text, re.DOTALL)]
    assert found or marked == ".+"
    removals = canonical.removals(found)
    return Redaction(canonical.replaced(removals, lambda _: placeholder), [each.span for each in removals])


@pytest.mark.parametrize(
    ("value", "marked"),
    [
        ("Jose\u0301phine", "Jos\u00e9"),
        ("Mu\u0308ller", "M"),
        ("Li\u00adnd\u200bqvist", "Lind"),
        ("O\u2019Neill's", "Neill"),
        ("Anne-Marie", "Marie"),
        ("jörg.müller@example.com", "jörg"),
        ("sean.o'neill+tag@example.com", "example"),
        ("nora.lind@münchen.example", "nora"),
        ("nora@xn--mnchen-3ya.example", "nora"),
        ("张伟@例子.广告", "伟"),
        ("192.0.2.6", "192"),
        ("12/05/1990", "1990"),
        ("(202) 555-0147", r"202\) 555"),
    ],
)
def test_a_value_goes_whole(value, marked):
    result = redacted(f"Ask '{value}', then.", marked)
    assert result.text == "Ask '#', then." and [span["text"] for span in result.spans] == [value]
    assert value not in repr(result)


@pytest.mark.parametrize(
    ("text", "marked", "expected"),
    [
        (r"{'by': 'Regards,\nNora\nOslo'}", r"\bNora", r"{'by': 'Regards,\n#\nOslo'}"),
        (r'{"by": "Jos\u00e9 M\u00fcller wrote', "José Müller", '{"by": "# wrote'),
        ("q=Jos%C3%A9%20Lind and", "José Lind", "q=# and"),
        (r"C:\nora\x", "ora", r"C:\#\x"),
    ],
)
def test_escapes_outside_valid_json_hide_nothing(text, marked, expected):
    assert redacted(text, marked).text == expected


def test_text_without_spaces_keeps_its_other_words():
    assert redacted("我是张伟的朋友。", "张伟").text == "我是#的朋友。"
    assert redacted("请写信到nora@example.com谢谢", "nora").text == "请写信到#谢谢"


def test_lines_and_cells_stay():
    assert redacted("on 555-0147\r\n\r\n 555-0148\t555-0149\n", "5.*9").text == "on #\r\n\r\n #\t#\n"


@pytest.mark.parametrize(
    ("value", "marked", "expected"),
    [
        ({"m": "I am Zoë Lind."}, "Zoë Lind", {"m": 'I am "#".'}),
        ({"m": 'to\nnora@example.com" 🙂'}, "nora", {"m": 'to\n"#"" 🙂'}),
        ({"tel": 2025550147, "n": 1}, "555", {"tel": '"#"', "n": 1}),
        (["Nora", True, "Lind"], "Nora.*Lind", ['"#"', True, '"#"']),
        ({"args": json.dumps({"to": "Zoë\n"})}, "Zoë", {"args": json.dumps({"to": '"#"\n'})}),
        ("Zoë\ud83d", "Zo", '"#"\ud83d'),
    ],
)
def test_json_differs_only_in_the_values(value, marked, expected):
    assert json.loads(redacted(json.dumps(value), marked, '"#"').text) == expected


def test_the_model_reads_jsons_sentences_as_prose_and_its_single_words_beside_their_keys():
    canonical = CanonicalText(json.dumps({"a": "I am\nZoë.", "name": "Rose", "b": ["Call me."]}))
    parts = [canonical.text[start:end] for start, end in canonical.parts]
    assert parts == ["I am\nZoë.\n\nCall me.", '{"a": "", "name": "Rose", "b": [""]}']


def test_json_is_found_in_a_log_but_a_path_has_no_escapes():
    assert redacted('INFO {"to": "a\\nZo\\u00eb"}\nINFO {"', "Zoë").text == 'INFO {"to": "a\\n#"}\nINFO {"'
    assert redacted(r'"C:\nora" is it', "nora").text == r'"C:\#" is it'


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3) | inner.map(json.dumps)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(JSON, max_size=3), st.booleans(), st.integers(0, 60), st.integers(1, 30))
def test_json_stays_json_wherever_a_span_lies(value, ascii, start, length):
    canonical = CanonicalText(json.dumps(value, ensure_ascii=ascii))
    start %= len(canonical.text)
    span = Found(start, min(start + length, len(canonical.text)), "X", 1.0)
    assert len(json.loads(canonical.replaced(canonical.removals([span]), lambda _: '\\"\n'))) == len(value)


def test_a_responses_spans_take_whole_words_and_addresses_but_no_possessive():
    text = "Mu\u0308ller's is jörg.m@example.com"
    spans = whole_words(text, [Found(0, 2, "P", 0.9), Found(13, 17, "P", 0.6), Found(20, 22, "E", 0.8)])
    assert [(text[span.start : span.end], span.label) for span in spans] == [
        ("Mu\u0308ller", "P"),
        ("jörg.m@example.com", "E"),
    ]
