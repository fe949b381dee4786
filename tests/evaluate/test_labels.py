import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from s1rt.evaluate.label_values import LabelledQuestion
from s1rt.evaluate.labels import LabelCounts, LabelledRows, label_columns
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.errors import S1rtError
from s1rt.scoring.outcomes import Expected, MarkedSpan
from tests.support.labelled import row, write_lines

CHOICE = LabelledQuestion("choice", ("billing", "Log in", "1", "true"))
NOUL, SCORE = LabelledQuestion("noul"), LabelledQuestion("score", ("low", "mid", "high"))
SET = LabelledQuestion("set", ("a", "b", "c, d"))
SPAN = LabelledQuestion("span", ("PERSON",), "to: I am Åsa", {"": (4, 12)})
TWO_INPUTS = LabelledQuestion("span", ("PERSON",), "Ann, Bo", {"title": (0, 3), "body": (5, 7)})
ASA = {"start": 5, "end": 8, "label": "PERSON"}
QUESTIONS = {"team": {"type": "choice", "criteria": {"a": None, "b": None}}, "urgent": {"type": "noul"}}


def read(question, value):
    return (
        LabelledRows(SimpleNamespace(questions=None), "labels.csv")
        .labels(replace(row(6), expected={"q": value}), {"q": question})["q"]
        .expected
    )


@pytest.mark.parametrize(
    ("question", "values", "picked"),
    [
        (CHOICE, ["billing", " Billing "], ("billing",)),
        (CHOICE, ["log  in"], ("Log in",)),
        (CHOICE, [1, "1.0", 1.0], ("1",)),
        (CHOICE, [True, "TRUE"], ("true",)),
        (NOUL, [True, "TRUE", "Yes ", "y", 1, "1", "1.0"], ("yes",)),
        (NOUL, [False, "False", "NO", 0, "0", 0.0], ("no",)),
        (SCORE, [2, "2", 2.0, "2,0", "2E+00", "High"], ("2",)),
        (SET, [["a", "b", "a"], '["a", "b"]', "a; b", "A,b", "a|b", "['a', 'b']"], ("a", "b")),
        (SET, ["c, d", "c, d;"], ("c, d",)),
        (SET, [[], "[]"], ()),
    ],
)
def test_labels_are_read_as_people_type_them(question, values, picked):
    assert {read(question, value) for value in values} == {Expected(picked)}


def test_a_span_counts_in_its_input_and_may_be_copied_from_a_response():
    values = (
        [ASA],
        json.dumps([ASA, ASA | {"start": 5.0, "end": "8"}]),
        [ASA | {"text": "Åsa", "probability": 0.9}],
    )
    assert {read(SPAN, value) for value in values} == {Expected(spans=(MarkedSpan(9, 12, "PERSON"),))}
    named = read(TWO_INPUTS, [{"input": "body", "start": 0, "end": 2, "label": "PERSON"}])
    assert named.spans == (MarkedSpan(5, 7, "PERSON"),)


@pytest.mark.parametrize(
    ("question", "value", "cause"),
    [
        (CHOICE, "biling", "names no option: \"biling\" is not one of 'billing'"),
        (CHOICE, ["billing"], "names no option"),
        (LabelledQuestion("choice", ("ab", "AB")), "Ab", "names no option"),
        (NOUL, "maybe", "true or false"),
        (NOUL, 0.5, "true or false"),
        (SCORE, 3, "from 0 to 2"),
        (SCORE, -1, "names no option"),
        (SCORE, True, "names no option"),
        (SET, "a; e", '"e" is not one of'),
        (SPAN, "Åsa", "must be a list"),
        (SPAN, [ASA | {"start": -1}], "must be a list"),
        (SPAN, [ASA | {"label": "CITY"}], "names no option"),
        (SPAN, [ASA | {"end": 5}], "after its start"),
        (SPAN, [ASA | {"end": 9}], "in a text of 8 characters"),
        (SPAN, [ASA | {"start": 4, "end": 7, "text": "Åsa"}], "count code points"),
        (replace(SPAN, inputs={"body": (4, 12)}), [ASA | {"input": "title"}], "one of 'body'"),
        (TWO_INPUTS, [ASA], '"input", one of'),
    ],
)
def test_a_bad_label_is_an_error_with_its_line(question, value, cause):
    with pytest.raises(S1rtError, match=r'labels\.csv, line 7: the label of "q"') as error:
        read(question, value)
    assert cause in str(error.value)


def table(path, text, questions=QUESTIONS, chosen=()):
    path.write_text(text)
    columns = label_columns(questions, chosen)
    rows = InputRows.open(path, questions, labels=[name for own in columns.values() for name in own])
    return LabelledRows(rows, path.name, columns)


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("text,team,urgent\nhi,a,\n", ()),
        ("text;Expected.Team;team\nhi;a;b\n", ()),
        ('text,expected\nhi,"{""team"": ""a"", ""urgent"": null}"\n', ()),
        ("text,team,gold\nhi,b,a\n", ["team=gold"]),
    ],
)
def test_labels_are_found_in_columns(tmp_path, text, chosen):
    input = table(tmp_path / "t.csv", text, chosen=chosen)
    assert [input.values(each) for each in input.rows] == [{"team": "a"}]


@pytest.mark.parametrize("column", ["label", "expected"])
def test_a_sole_question_needs_no_column_of_its_name(tmp_path, column):
    input = table(tmp_path / "t.csv", f"text,{column}\nhi,no\n", {"urgent": QUESTIONS["urgent"]})
    assert [input.values(each) for each in input.rows] == [{"urgent": "no"}]


def test_a_survey_counts_partial_labels_and_says_so(tmp_path):
    counts = LabelCounts.of(table(tmp_path / "t.csv", "text,team\nx,a\ny,\nz,b\n"), needs_labels=True)
    assert (counts.rows, counts.wanted, counts.labelled) == (3, 2, {"team": 2})
    assert counts.notes == (
        '"team" has no label in 1 of its rows, which are not scored.',
        "No row has a label for 'urgent'.",
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expected": {"teem": "a"}}, 'line 2: "teem" has a label, but is not asked'),
        ({"expected": ["a"]}, 'line 2: "expected" must be an object'),
        ({"expected": {"team": "c"}}, "line 2: the label"),
        ({"expected": {"team": True}, "questions": {"team": {"type": "noul"}}}, "a choice in earlier rows"),
    ],
)
def test_a_survey_finds_bad_labels_with_no_model(tmp_path, changes, cause):
    good = {"state": "x", "questions": QUESTIONS, "expected": {"team": "a"}}
    rows = InputRows.open(write_lines(tmp_path / "l.jsonl", [good, good | changes]))
    with pytest.raises(S1rtError, match=cause):
        LabelCounts.of(LabelledRows(rows, "l.jsonl"), needs_labels=True)


def test_levels_that_are_named_by_numbers_go_in_their_order():
    asked = LabelledQuestion.asked({"type": "score", "criteria": {"10": "high", "2": "low"}})
    assert asked.names == ("low", "high")
