import json
from dataclasses import replace

import pytest

from s1rt.evaluate.label_values import LabelledQuestion
from s1rt.evaluate.labels import LabelCounts, LabelledRows, label_columns, renames_of
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.errors import S1rtError
from s1rt.scoring.outcomes import Expected, MarkedSpan
from tests.support.labelled import row, write_lines

CHOICE = LabelledQuestion("choice", ("billing", "Log in", "1", "true"))
NOUL, SCORE = LabelledQuestion("noul"), LabelledQuestion("score", ("low", "mid", "high"))
STARS = LabelledQuestion("score", ("1", "2", "3", "4", "5"))
SET = LabelledQuestion("set", ("a", "b", "c, d"))
SPAN = LabelledQuestion("span", ("PERSON",), "to: I am Åsa", {"": (4, 12)})
TWO_INPUTS = LabelledQuestion("span", ("PERSON",), "Ann, Bo", {"title": (0, 3), "body": (5, 7)})
ASA = {"start": 5, "end": 8, "label": "PERSON"}
QUESTIONS = {"team": {"type": "choice", "criteria": {"a": None, "b": None}}, "urgent": {"type": "noul"}}


class Rows(list):
    questions = None


def read(question, value):
    rows = Rows([replace(row(6), expected={"q": value})])
    return LabelledRows(rows, "labels.csv").labels(rows[0], {"q": question})["q"].expected


@pytest.mark.parametrize(
    ("question", "values", "picked"),
    [
        (CHOICE, ["billing", " Billing ", ["billing"], {"choices": ["billing"]}], ("billing",)),
        (CHOICE, ["log  in"], ("Log in",)),
        (CHOICE, [1, "1.0", 1.0], ("1",)),
        (CHOICE, [True, "TRUE"], ("true",)),
        (NOUL, [True, "TRUE", "Yes ", "y", 1, "1", "1.0"], ("yes",)),
        (NOUL, [False, "False", "NO", 0, "0", 0.0], ("no",)),
        (SCORE, [2, "2", 2.0, "2,0", "2E+00", "High"], ("2",)),
        (STARS, [3, "3", 3.0, [{"rating": 3}]], ("2",)),
        (
            SET,
            [
                ["a", "b", "a"],
                '["a", "b"]',
                "a; b",
                "A,b",
                "a|b",
                "['a', 'b']",
                "['a' 'b']",
                "a#b",
                '{"choices": ["a", "b"]}',
            ],
            ("a", "b"),
        ),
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
        [ASA | {"start": 4}],
        str([ASA]),
        f"[{ASA}\n {ASA}]",
        [[5, 8, "PERSON"]],
        [{"start": 5, "end": 8, "text": "Åsa", "labels": ["PERSON"]}],
        [{"id": 1, "start_offset": 5, "end_offset": 8, "label": "PERSON"}],
    )
    assert {read(SPAN, value) for value in values} == {Expected(spans=(MarkedSpan(9, 12, "PERSON"),))}
    named = read(TWO_INPUTS, [{"input": "body", "start": 0, "end": 2, "label": "PERSON"}])
    assert named.spans == (MarkedSpan(5, 7, "PERSON"),)


@pytest.mark.parametrize(
    ("question", "value", "cause"),
    [
        (CHOICE, ["billing", "1"], "must name one option"),
        (SPAN, "Åsa", "must be a list"),
        (SPAN, [ASA | {"start": -1}], "must be a list"),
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


@pytest.mark.parametrize(
    ("question", "value"),
    [
        (LabelledQuestion("choice", ("ab", "AB")), "Ab"),
        (NOUL, "maybe"),
        (NOUL, 0.5),
        (SCORE, 3),
        (SCORE, -1),
        (SCORE, True),
        (STARS, 0),
        (SET, "a; e"),
        (SPAN, [ASA | {"label": "CITY"}]),
    ],
)
def test_a_label_that_names_no_option_is_an_error(question, value):
    with pytest.raises(S1rtError, match=r'name no option\. "q" has ".*" \(1\), first on line 7'):
        read(question, value)


@pytest.mark.parametrize(("start", "end"), [(4, 19), (5, 19), (6, 19), (5, 20)])
def test_a_phone_number_keeps_its_bracket_however_it_was_marked(start, end):
    phone = LabelledQuestion("span", ("PHONE",), "Call (202) 555-0147 now", {"": (0, 23)})
    assert read(phone, [[start, end, "PHONE"]]).spans == (MarkedSpan(5, 19, "PHONE"),)


def table(path, text, questions=QUESTIONS, chosen=(), **options):
    path.write_text(text)
    columns = label_columns(questions, chosen)
    rows = InputRows.open(path, questions, labels=[name for own in columns.values() for name in own])
    return LabelledRows(rows, path.name, columns, **options)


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
        ({"expected": {"team": "c"}}, "first on line 2"),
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


def test_unknown_labels_are_listed_at_once_and_can_be_mapped_or_skipped(tmp_path, s1rt_log):
    def counts(**options):
        text = "text,team,urgent\nx,a,no\nx,Ay,spam\nx,ay,\nx,c,\nx,c,\n"
        return LabelCounts.of(table(tmp_path / "t.csv", text, **options), needs_labels=True).labelled

    with pytest.raises(S1rtError, match=r'"c" \(2\), "Ay" \(1\), "ay" \(1\), first on line 3.*"spam" \(1\)'):
        counts()
    assert counts(renames=renames_of(["AY=a", "c=b", "spam=yes"])) == {"team": 5, "urgent": 2}
    assert counts(renames=renames_of(["ay=a"]), skip_unknown=True) == {"team": 3, "urgent": 1}
    assert s1rt_log.text.count('"c" (2)') == 1


def task(*results):
    annotations = [{"result": [{"from_name": "label", "value": value} for value in own]} for own in results]
    return json.dumps([{"id": 1, "data": {"text": "I am Åsa Ek"}, "annotations": annotations}])


NAME = {"start": 5, "end": 11, "labels": ["PERSON"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("studio.json", task([NAME], [NAME])),
        ("doccano.jsonl", '{"text": "I am Åsa Ek", "entities": [[5, 11, "PERSON"]], "relations": []}'),
        ("iob2.conll", "-DOCSTART- O\n\nI\tO\nam\tO\nÅsa\tB-PERSON\nEk\tI-PERSON\n\n"),
        ("iob1.conll", "I PRP O\r\nam VBP O\r\nÅsa NNP I-PERSON\r\nEk NNP I-PERSON"),
    ],
)
def test_the_exports_of_labelling_tools_are_read_as_they_are(tmp_path, name, content):
    input = table(tmp_path / name, content, {"names": {"type": "span", "criteria": {"PERSON": None}}})
    found = [(each.state, input.labels(each, {})["names"].expected.spans) for each in input.rows]
    assert found == [("I am Åsa Ek", (MarkedSpan(5, 11, "PERSON"),))]


def test_annotations_that_differ_make_a_bad_row(tmp_path):
    (only,) = table(tmp_path / "t.json", task([NAME], [])).rows
    assert "annotations differ" in only.request


def test_repeated_columns_all_give_labels(tmp_path):
    input = table(tmp_path / "t.csv", "text,tags,tags\nx,a,b\n", {"tags": {"type": "set"}})
    assert [input.labels(each, {})["tags"].expected.picked for each in input.rows] == [("a", "b")]
