"""What a classifier reads, and what it refuses. The logits are made up, so no model runs."""

import numpy as np
import pytest

from s1rt import RequestError
from s1rt.runtime.api.request import windows
from s1rt.runtime.families.classifier.request import MAX_CHARACTERS
from tests.support.encoders import CONTEXT, TAGS, planner_of

LABELS = {"preset": "labels"}
LONG = "the card " * CONTEXT
CHOICE = {"type": "choice", "criteria": ["a", "b"]}


def plan_of(model, question, state="the card", **options):
    return planner_of(model, **options).plan({"state": state, "questions": {"q": question}})


def read(plan):
    return [tree.prefix.tolist() for tree in plan.trees]


def tagged(state, **question):
    """Answer as a tagger that takes each "Nora" for the start of a name, and each "Lind" for its rest."""
    plan, ids = plan_of("bert-tagger", LABELS | question, state), planner_of("bert-tagger").tokenizer.ids
    tags = {ids("Nora")[0]: TAGS.index("B-PER"), ids("Lind")[0]: TAGS.index("I-PER")}
    words = [tree.prefix[tree.blocks[0].readout.rows] for tree in plan.trees]
    assert all(len(tree.prefix) <= CONTEXT for tree in plan.trees)
    return plan.respond([9 * np.eye(len(TAGS))[[tags.get(id, 0) for id in each]] for each in words])


@pytest.mark.parametrize(
    ("model", "question", "cause"),
    [
        ("distilbert", {"type": "noul", "instructions": "Is it rude?"}, "fixed labels"),
        ("distilbert", {"preset": "rude"}, "INJECTION"),
        ("distilbert", LABELS | {"type": "set"}, "is a choice question"),
        ("distilbert", LABELS | {"instructions": "Be strict."}, "no effect"),
        ("distilbert", LABELS | {"criteria": ["billing"]}, "no effect"),
        ("distilbert", LABELS | {"threshold": 0.2}, "no effect"),
        ("distilbert", LABELS | {"overflow": "window"}, "overflow must be"),
        ("distilbert", LABELS | {"overflow": "cut"}, "overflow"),
        ("distilbert", LABELS | {"treshold": 0.2}, "treshold"),
        ("distilbert", LABELS | {"over": "body"}, "keys of the state"),
        ("distilbert", {}, "preset must be one of"),
        ("bert-tagger", LABELS | {"criteria": ["EMAIL"]}, "PER, LOC"),
        ("bert-tagger", LABELS | {"criteria": {"PER": "only surnames"}}, "undescribed"),
        ("bert-nli", LABELS, "this model has none"),
        ("bert-nli", {"type": "span", "criteria": ["PER"]}, "type must be one of"),
        ("bert-nli", {"type": "noul"}, "statement"),
        ("bert-nli", {"type": "choice", "criteria": ["a"]}, "2 to 255"),
        ("bert-nli", {"type": "choice", "criteria": ["a", "a"]}, "distinct"),
        ("bert-nli", {"type": "score", "criteria": ["low", "low"]}, "of its own"),
        ("bert-nli", CHOICE | {"x_hypothesis": "It is {0}."}, "once"),
    ],
)
def test_what_the_model_would_not_read_is_refused(model, question, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        plan_of(model, question)
    assert refusal.value.status == 422


@pytest.mark.parametrize(
    ("model", "question", "remedy"),
    [
        ("distilbert", LABELS, "truncate"),
        ("distilbert", {"preset": "INJECTION"}, "window"),
        ("distilbert", LABELS | {"require_full_input": True}, "Shorten"),
        ("bert-nli", CHOICE, "truncate"),
    ],
)
def test_a_text_that_does_not_fit_is_refused_with_its_size_and_the_remedy(model, question, remedy):
    with pytest.raises(RequestError, match=rf"has 600 tokens.*room for 2\d\d.*{remedy}") as refusal:
        plan_of(model, question, LONG)
    assert refusal.value.status == 413


def test_the_last_token_that_fits_is_read():
    assert len(*read(plan_of("distilbert", LABELS, "a " * (CONTEXT - 2)))) == CONTEXT
    with pytest.raises(RequestError):
        plan_of("distilbert", LABELS, "a " * (CONTEXT - 1))


def test_a_cut_is_reported_whether_the_question_or_the_model_allowed_it():
    by_question = plan_of("distilbert", LABELS | {"overflow": "truncate"}, LONG)
    for plan in (by_question, plan_of("distilbert", LABELS, LONG, overflow="truncate")):
        assert plan.respond([np.zeros(3)])["x_truncated"] == {"q": 600 - (CONTEXT - 2)}


def test_a_noul_in_windows_gives_the_highest():
    plan = plan_of("distilbert", {"preset": "INJECTION", "overflow": "window"}, LONG)
    logits = [np.log([1, 1, 2 if n else 8]) for n in range(len(plan.trees))]
    response = plan.respond(logits)
    assert response["answers"]["q"]["noul"] == pytest.approx(0.8) and response["x_windows"] == {"q": 3}


@pytest.mark.parametrize("length", [0, 15, 16, 17, 28, 29, 100])
def test_any_quarter_of_a_window_lies_whole_in_one(length):
    ranges = windows(length, 16)
    assert all(len(each) == min(length, 16) for each in ranges)
    assert all(any(at in each and at + 3 in each for each in ranges) for at in range(length - 3))


@pytest.mark.parametrize("window", [None, 16, 17])
def test_every_name_in_a_long_text_is_found_once_and_whole(window):
    text = "".join(f"{'the ' * (n % 7)}Nora Lind, " for n in range(200))
    spans = tagged(text, x_window_tokens=window)["spans"]["q"]
    assert [text[span["start"] : span["end"]] for span in spans] == ["Nora Lind"] * 200


def test_spans_in_an_object_name_their_value_and_do_not_join_across_values():
    spans = tagged({"Nora": "the Nora", "cc": ["Lind"]})["spans"]["q"]
    assert [(span["input"], span["start"], span["end"]) for span in spans] == [("Nora", 4, 8), ("cc.0", 0, 4)]


@pytest.mark.parametrize("text", ["", " \n"])
def test_a_blank_text_has_no_entities(text):
    assert tagged(text)["spans"] == {"q": []}


def test_a_string_is_never_parsed_and_an_object_is_read_with_its_keys():
    ids = planner_of("distilbert").tokenizer.ids
    for state, over, text in [('{"a": "b"}', None, '{"a": "b"}'), ({"a": "b", "c": 1}, None, "a: b c: 1")]:
        assert read(plan_of("distilbert", LABELS | {"over": over}, state)) == [[0, *ids(text), 2]]
    assert read(plan_of("distilbert", LABELS | {"over": "c"}, {"a": "b", "c": 1})) == [[0, *ids("1"), 2]]


def test_questions_about_one_text_share_its_pass():
    questions = {"a": LABELS, "b": {"preset": "billing"}}
    assert len(planner_of("distilbert").plan({"state": "the card", "questions": questions}).trees) == 1


def test_an_option_stays_text_in_its_hypothesis():
    question = {"type": "choice", "criteria": {"{}{0}": None, "b": "It is late."}, "x_hypothesis": "{a} {}"}
    ids = planner_of("bert-nli").tokenizer.ids
    expected = [[0, *ids("the card"), 2, *ids(each), 2] for each in ("{a} {}{0}", "It is late.")]
    assert read(plan_of("bert-nli", question)) == expected


def test_a_requests_work_is_limited():
    many = {"type": "set", "criteria": list(map(str, range(255)))}
    for state, questions in [("a" * (MAX_CHARACTERS + 1), 1), ("a " * 250, 20)]:
        with pytest.raises(RequestError, match="Send") as refusal:
            planner_of("bert-nli").plan(
                {"state": state, "questions": dict.fromkeys(map(str, range(questions)), many)}
            )
        assert refusal.value.status == 413


@pytest.mark.parametrize("model", ["roberta-tagger", "deberta-v2"])
def test_words_end_at_spaces_or_if_asked_at_punctuation_too(model):
    text = "Nora,(Zoe\u0308)\nLind"

    def words(at_punctuation):
        return [text[a:b] for a, b in planner_of(model).tokenizer.words(text, at_punctuation).ranges]

    assert {"Nora", "Lind"} <= set(words(True)) and "Nora" not in words(False)
