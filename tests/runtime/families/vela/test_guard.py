"""`redact` and `screen`, on logits that the tests choose."""

import re
from itertools import pairwise
from types import SimpleNamespace
from unicodedata import normalize

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from s1rt.runtime.api import guard
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.model import VelaModel
from tests.support.texts import ANY_TEXT
from tests.support.vela_cases import blocks_of, logit_shape, planner_for, random_logits

(SEVEN,) = planner_for().prompt.text.encode("7")


def model_with(run=random_logits, **overrides):
    return VelaModel(planner_for(overrides), SimpleNamespace(run=run))


def one_label(trees):
    """Every word has the first label, so spans are as long as they can be."""
    return [np.full(logit_shape(block), 5, np.float32) for block in blocks_of(trees)]


def sure_of_nothing(trees):
    return [np.full(logit_shape(block), -200, np.float32) for block in blocks_of(trees)]


def finds_sevens(trees):
    """Marks the words that start with a 7."""
    rows = [np.r_[tree.prefix, block.ids][block.readout.words] for tree in trees for block in tree.blocks]
    return [
        each * np.where(ids == SEVEN, 1, -1)[:, None]
        for ids, each in zip(rows, one_label(trees), strict=True)
    ]


def yes_to_five_sevens(trees):
    found = [bytes([1] * 5) in (tree.prefix == SEVEN).tobytes() for tree in trees for _ in tree.blocks]
    return [np.float32([0, 9 if each else -9, 0]) for each in found]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(ANY_TEXT, st.sampled_from([random_logits, one_label, sure_of_nothing]), st.sampled_from([None, 0]))
@example('{"user": "I am Nora Lind", "answer": "ok"}', random_logits, 0)
@example("http://a.b 我是 Nora, 가\u11a8 Jose\u0301", one_label, 0)
def test_each_span_slices_its_text_and_at_threshold_0_no_word_survives(text, run, threshold):
    result = model_with(run).redact(text, threshold, placeholder=lambda span: "\ue000" * len(span["text"]))
    assert all(text[span["start"] : span["end"]] == span["text"] != "" for span in result.spans)
    assert all(a["end"] <= b["start"] for a, b in pairwise(result.spans))
    hidden = {index for span in result.spans for index in range(span["start"], span["end"])}
    assert result.text == "".join("\ue000" if index in hidden else each for index, each in enumerate(text))
    assert threshold is None or not re.search(r"\w", re.sub(r"\\(u....|.)", "", result.text))


def test_the_default_is_the_pii_question_that_the_model_was_trained_on():
    text, model = "I am Nora Lind of Bergen, on +1-202-555-0143 since May.", model_with()
    found = model.extract_entities(
        text, list(model.planner.calibration.pii_schema.labels), include_spans=True
    )
    expected = sorted(
        (e["start"], e["end"], label) for label, each in found["entities"].items() for e in each
    )
    result = model.redact(text)
    assert [(span["start"], span["end"], span["label"]) for span in result.spans] == expected != []
    assert all(f"[{label}]" in result.text for *_, label in expected)


@pytest.mark.parametrize("labels", [["PERSON"], ["drug"], {"drug": "a medicine"}])
def test_labels_may_be_chosen(labels):
    result = model_with(finds_sevens).redact("Take 7 of them.", labels=labels, placeholder="<{label}> {0}")
    assert result.text == f"Take <{next(iter(labels))}> {{0}} of them."


@pytest.mark.parametrize(("overrides", "piece"), [({}, 2**17), ({}, 700), ({"max_length": 300}, 2**17)])
def test_a_long_text_is_read_whole_and_spans_from_overlapping_pieces_are_joined(
    overrides, piece, monkeypatch
):
    monkeypatch.setattr(guard, "_LONGEST_PIECE", piece)
    line = "Call 7123 or, later in the day, the other desk.\n"
    text = line * 100 + "7 " * 900 + line * 100
    result = model_with(finds_sevens, **overrides).redact(text, labels=["PERSON"], placeholder="#")
    assert result.text == line.replace("7123", "#") * 100 + "# " + line.replace("7123", "#") * 100


def test_a_text_beyond_the_limits_of_a_request_is_read_whole():
    text = " " * 5_000_000 + "7 and 7"
    spans = model_with(finds_sevens).redact(text, labels=["PERSON"]).spans
    assert [span["start"] for span in spans] == [5_000_000, 5_000_006]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: model_with().redact(b"Nora"), "text must be a string"),
        (lambda: model_with().redact("Nora \ud800"), "lone surrogate"),
        (lambda: model_with().redact("Nora", 2), "threshold must be"),
        (lambda: model_with().redact("Nora", labels=[]), "list of names"),
        (lambda: model_with().redact("Nora", placeholder=None), "placeholder must be"),
        (lambda: model_with(max_length=128).redact("Nora " * 500), "do not fit"),
        (lambda: model_with(calibration_without=["pii_schema"]).redact("Nora"), "give labels"),
        (lambda: model_with().screen("", " "), "must not be empty"),
        (lambda: model_with().screen("Nora", "Is it?", window=3), "from 16"),
    ],
)
def test_what_cannot_be_read_raises(call, cause):
    with pytest.raises(RequestError, match=cause):
        call()


@pytest.mark.parametrize("max_length", [300, 16384])
def test_no_padding_hides_a_passage_from_screen(max_length):
    model = model_with(yes_to_five_sevens, max_length=max_length)
    padding = "1" * 70
    assert model.screen(padding, "Is it?", window=16) < 0.01
    for place in range(len(padding) + 1):
        assert model.screen(f"{padding[:place]}77777{padding[place:]}", "Is it?", window=16) > 0.99
    assert model.screen("1 " * 10_000 + "77777", "Is it?") > 0.99


def test_a_blank_text_is_harmless():
    assert model_with().screen("", "Is it?") == model_with().screen(" \n", "Is it?") == 0


LETTERS = st.text("aZ7\u00e9\u00fc\u1ec7\u212b\ud55c\u0915\u093f", min_size=1, max_size=4)
WORDS = st.lists(
    st.tuples(LETTERS, st.sampled_from("'\u2019-.@\u00ad\u200b\u200d"), LETTERS).map("".join) | LETTERS
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(WORDS, st.sampled_from([random_logits, finds_sevens]))
def test_canonically_equivalent_texts_are_redacted_alike_and_no_word_in_part(words, run):
    def redacted(form):
        return model_with(run).redact(normalize(form, " ".join(words)), 0.9, placeholder="#")

    composed, decomposed = redacted("NFC"), redacted("NFD")
    assert normalize("NFC", decomposed.text) == composed.text
    assert set(composed.text.split()) <= {"#", *(normalize("NFC", word) for word in words)}
