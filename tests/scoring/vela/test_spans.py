import numpy as np

from s1rt.scoring.vela.spans import ScoredSpan, clip_spans, decode_spans
from s1rt.scoring.vela.words import split_words, units_of
from tests.support.vela_cases import FIXTURES, assert_same, read


def decode(text, probabilities, threshold=0.5):
    words = split_words(text)
    table = np.array(probabilities, np.float64).reshape(len(words), -1 if len(words) else 1)
    return decode_spans(text, words, units_of(text, words), table, threshold)


def texts(text, probabilities, threshold=0.5):
    return [(text[span.start : span.end], span.label) for span in decode(text, probabilities, threshold)]


def test_spans_equal_every_vector():
    vectors = read(FIXTURES / "vectors" / "words_and_decode.json")["vectors"]
    assert sum(len(vector["spans"]) for vector in vectors) > 1000
    for vector in vectors:
        spans = decode(vector["text"], vector["probabilities"], vector["threshold"])
        assert_same([span._asdict() | {"label": "ABC"[span.label]} for span in spans], vector["spans"], 1e-7)


def test_an_unlabelled_word_separates_two_spans():
    assert texts("Alice met Bob", [0.9, 0.1, 0.9]) == [("Alice", 0), ("Bob", 0)]


def test_offsets_count_code_points():
    assert decode("\U0001f600\u00e9 Bob", [0, 0, 1]) == [ScoredSpan(3, 6, 0, 1.0)]


def test_a_probability_must_pass_the_threshold_in_float32():
    assert texts("a b", [0.3 + 1e-12, 0.3 + 1e-6], 0.3) == [("b", 0)]


def test_labels_that_saturate_in_float32_tie_and_the_first_wins():
    assert texts("a", [[1 - 1e-10, 1 - 1e-12]]) == [("a", 0)]


def test_a_unit_votes_and_fills_and_its_mean_may_fall_below_the_threshold():
    probabilities = [[0.875, 0], [0, 0], [0, 0.625], [0, 0], [0, 0.625]]
    assert decode("1.2.3", probabilities) == [ScoredSpan(0, 5, 1, 0.25)]


def test_clipping_trims_again_and_drops_what_lies_outside():
    spans = [ScoredSpan(0, 3, 0, 0.9), ScoredSpan(4, 15, 1, 0.8), ScoredSpan(16, 20, 0, 0.7)]
    assert clip_spans("one two (three) four", spans, 7, 15) == [ScoredSpan(9, 14, 1, 0.8)]
