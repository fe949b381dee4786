import numpy as np
import pytest

from s1rt.scoring.probabilities import sigmoid
from s1rt.scoring.tags import Tags


def spans(names, words, threshold=0.5, breaks=(), labels=None):
    tags, logits = Tags.named(names), np.array([[2.0 * (name == word) for name in names] for word in words])
    labels = labels or list(tags.labels)
    scores, opens = sigmoid(tags.margins(logits, labels)), np.isin(range(len(words)), breaks)
    return [
        (run.start, run.stop, label) for run, label, _ in tags.runs(logits, labels, scores, threshold, opens)
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("O B-A I-A O I-A", [(1, 3, "A"), (4, 5, "A")]),
        ("B-A B-A I-A I-B", [(0, 1, "A"), (1, 3, "A"), (3, 4, "B")]),
        ("B-A E-A I-A S-A I-A", [(0, 2, "A"), (2, 3, "A"), (3, 4, "A"), (4, 5, "A")]),
        ("B-A L-A U-A O", [(0, 2, "A"), (2, 3, "A")]),
        ("NAME NAME O ZIP-CODE", [(0, 2, "NAME"), (3, 4, "ZIP-CODE")]),
        ("O B-A O", [(1, 2, "A")]),
    ],
)
def test_every_scheme_of_tags_gives_its_spans(words, expected):
    assert spans(sorted(set(words.split())), words.split()) == expected


def test_no_span_runs_on_into_another_text():
    assert spans(["O", "I-A"], ["I-A"] * 3, breaks=[2]) == [(0, 2, "A"), (2, 3, "A")]


def test_a_lower_threshold_takes_words_whose_best_tag_is_outside():
    assert spans(["O", "I-A"], ["O", "I-A"]) == [(1, 2, "A")]
    assert spans(["O", "I-A"], ["O", "I-A"], threshold=0.1) == [(0, 2, "A")]


def test_asking_for_one_label_does_not_give_it_anothers_words():
    assert spans(["O", "I-A", "I-B"], ["I-A", "I-B"], labels=["B"]) == [(1, 2, "B")]
