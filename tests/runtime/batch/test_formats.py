import csv
import io
import json
from unittest.mock import MagicMock

import pytest

from s1rt.runtime.batch.formats import CsvFormat, Layout
from s1rt.runtime.batch.run import _questions_of


def csv_of(carried, questions, separator=","):
    return CsvFormat(Layout(carried, questions), separator)


def table(format, *results):
    records = (format.record(json.dumps(result).encode()) for result in results)
    text = (format.header + b"".join(records)).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=format.separator))


def test_each_kind_of_answer_has_its_cell():
    span = {"label": "PERSON", "start": 0, "end": 3, "text": "Åsa"}
    answered = {
        "row": 1,
        "id": "007",
        "columns": {"note": 'a "b"\nc'},
        "answers": {
            "team": {
                "type": "choice",
                "choice": "billing",
                "confidence": 0.5,
                "probabilities": {"billing": 0.7, "login": 0.3},
            },
            "mood": {"type": "score", "score": 1.5, "confidence": 0.25},
            "late": {"type": "noul", "noul": 0.75, "choice": "no"},
            "pii": {"type": "noul", "noul": 0.9},
        },
        "sets": {"tags": {"selected": ["a", "b"]}},
        "spans": {"pii": [span]},
        "x_truncated": {"user": 3},
    }
    refused = {"row": 2, "id": 8, "error": {"status": 400, "message": "No text.", "line": 3}}
    format = csv_of(
        ["note"],
        {
            "team": ["probability", "confidence"],
            "mood": ["confidence"],
            "late": ["choice"],
            "tags": [],
            "pii": [],
        },
    )
    header, first, second = table(format, answered, refused)
    assert dict(zip(header, first, strict=True)) == {
        "row": "1",
        "id": "007",
        "note": 'a "b"\nc',
        "team": "billing",
        "team.probability": "0.7",
        "team.confidence": "0.5",
        "mood": "1.5",
        "mood.confidence": "0.25",
        "late": "0.75",
        "late.choice": "no",
        "tags": '["a","b"]',
        "pii": '[{"label":"PERSON","start":0,"end":3,"text":"Åsa"}]',
        "truncated": "true",
        "error": "",
        "error.line": "",
    }
    assert second == ["2", "8", *[""] * 11, "No text.", "3"]


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"])
def test_no_cell_is_a_formula(text):
    result = {"row": 1, "id": text, "columns": {"kept": text}, "error": {"message": text, "line": 1}}
    result["answers"] = {text: {"type": "choice", "choice": text}}
    header, row = table(csv_of(["kept", f"{text}0"], {text: []}), result)
    assert header[3:5] == [f"'{text}0", f"'{text}"]
    assert [row[place] for place in (1, 2, 4, 6)] == [f"'{text}"] * 4


@pytest.mark.parametrize("text", ["-5", "-0.5", "a=b", "'quoted'"])
def test_harmless_cells_stay_as_they_are(text):
    assert table(csv_of([], {}), {"row": 1, "id": text})[1][1] == text


def test_no_two_columns_share_a_name():
    [header] = table(csv_of(["Team", "row"], {"team": [], "error": []}))
    assert header[:6] == ["row", "id", "input.Team", "input.row", "team", "answer.error"]


@pytest.mark.parametrize(("parsed", "shown"), [(True, "true"), (False, "false")])
def test_text_that_parsing_a_string_hid_counts_as_truncated(parsed, shown):
    result = {"row": 1, "id": 1, "x_span_inputs": {"pii": {"left": ["user"], "parsed": parsed}}}
    assert table(csv_of([], {}), result)[1][2] == shown


def test_choices_and_scores_have_a_confidence_even_without_a_type():
    questions = {"a": {"preset": "relevance"}, "b": {"criteria": ["x", "y"]}, "c": {"preset": "pii"}}
    rows = MagicMock(questions=questions)
    assert _questions_of(rows, planner=None, legacy=False) == {
        "a": ["probability", "confidence"],
        "b": ["probability", "confidence"],
        "c": [],
    }


def test_semicolons_go_with_a_decimal_comma():
    result = {"row": 1, "id": "0.5", "answers": {"late": {"type": "noul", "noul": 0.75}}}
    assert table(csv_of([], {"late": []}, ";"), result)[1][:3] == ["1", "0.5", "0,75"]
