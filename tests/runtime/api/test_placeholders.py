"""Numbered placeholders, given the characters that a model marks."""

import asyncio
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import s1rt
from s1rt.runtime.api.placeholders import NumberedPlaceholders, with_repeats
from s1rt.runtime.api.redaction import CanonicalText
from s1rt.scoring.values import Found

PARTS = [
    "Nora",
    "Zo\u00eb",
    "Zoe\u0308",
    "O'Neill",
    "7",
    "[X_1]",
    "[X_2]",
    "[X_",
    "X_3]",
    "[",
    "]",
    " ",
    " ",
    "\n",
    '"',
    "\\",
    ", ",
]
PROSE = st.lists(st.sampled_from(PARTS), max_size=10).map("".join)
VALUES = st.recursive(
    PROSE | st.integers(5, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PROSE, inner, max_size=2),
    max_leaves=5,
)
DUMPED = st.builds(json.dumps, VALUES, ensure_ascii=st.booleans())
TEXTS = (
    PROSE
    | DUMPED
    | st.builds("{} {}".format, DUMPED, PROSE)
    | st.builds(lambda *each: json.dumps(each), DUMPED, PROSE)
)
MARKED = st.sampled_from(["Nora", "Zo|7", "X", r"\w", r"\S+"])
EXAMPLES = settings(max_examples=200, derandomize=True, deadline=None)


def numbered(text, marked, template="[{label}]"):
    canonical, numbers = CanonicalText(text), NumberedPlaceholders(template, [text])
    found = [Found(*each.span(), "X", 1.0) for each in re.finditer(marked, canonical.text)]
    removals = canonical.removals(*with_repeats([canonical], [found]))
    return s1rt.Redaction(canonical.replaced(removals, numbers), [], [], numbers)


@EXAMPLES
@given(TEXTS, MARKED)
def test_restoring_a_redaction_gives_the_text_back(text, marked):
    result = numbered(text, marked)
    assert result.restore(result.text) == text


@EXAMPLES
@given(PROSE.filter(lambda text: '"' not in text), MARKED, st.integers(1, 7))
def test_a_stream_is_restored_wherever_it_is_cut(text, marked, size):
    result = numbered(text, marked)
    chunks = [result.text[start : start + size] for start in range(0, len(result.text), size)]
    assert "".join(result.restore(iter(chunks))) == text


def test_a_stream_waits_only_for_what_may_be_a_placeholder():
    result, chunks = numbered("Nora", "Nora"), ["Hi [X", None, "_1], a [note", "] [X_9] [X"]

    async def restored():
        async def stream():
            for chunk in chunks:
                yield chunk

        return [piece async for piece in result.restore(stream())]

    assert (
        list(result.restore(chunks)) == asyncio.run(restored()) == ["Hi ", "Nora, a [note", "] [X_9] ", "[X"]
    )


def test_a_value_keeps_its_number_also_where_the_model_missed_it_but_not_inside_a_word():
    result = numbered("Nora met Amir. [X_2] Nora, Norah, Amir.", "^Nora|(?<=met )Amir")
    assert result.text == "[X_1] met [X_3]. [X_2] [X_1], Norah, [X_3]."
    assert result.values == {"[X_1]": "Nora", "[X_3]": "Amir"} and "Amir" not in repr(result)


def test_a_value_that_the_model_missed_goes_also_right_after_an_escape():
    assert numbered(r"nora wrote\nnora", "^nora").text == "[X_1] wrote\\[X_2]"


def test_a_value_is_restored_as_its_place_in_the_reply_needs():
    result = numbered(json.dumps({"name": 'Zoë "Z" Li', "phone": 2025550143}), "Zoë.*Li|202")
    assert result.text == '{"name": "[X_1]", "phone": "[X_2]"}'
    assert result.restore("Call [X_1] on [X_2].") == 'Call Zoë "Z" Li on 2025550143.'
    call = {"content": None, "arguments": '{"to": "dear [X_1]"}', "input": {"to": ["[X_1]", 3]}}
    restored = result.restore([call])[0]
    assert json.loads(restored["arguments"]) == {"to": 'dear Zoë "Z" Li'} and restored["input"] == {
        "to": ['Zoë "Z" Li', 3]
    }


@pytest.mark.parametrize("template", ["***", "{label}", "<{label}1>", '"{label}"', str])
def test_a_placeholder_that_could_not_be_found_again_is_refused(template):
    with pytest.raises(s1rt.RequestError, match="between other characters"):
        numbered("Nora", "Nora", template)


def test_plain_placeholders_cannot_be_restored():
    with pytest.raises(s1rt.S1rtError, match="numbered=True"):
        s1rt.Redaction("[X]", []).restore("[X]")
