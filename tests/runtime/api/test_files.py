import json

import pytest

from s1rt import S1rtError
from s1rt.runtime.api.files import parse_file_json, read_questions, read_requests, with_model, with_presets

QUESTIONS = {"café": {"type": "noul", "instructions": "Is it open?"}}
REQUEST = {"model": "m", "state": "a\u2028b", "questions": QUESTIONS}
LINE = json.dumps(REQUEST, ensure_ascii=False)


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "file.json").write_bytes(text.encode(encoding))
        return tmp_path / "file.json"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("text", "names"),
    [
        (json.dumps(REQUEST, indent=2), ["request 1"]),
        (f"[{LINE},\r\n{LINE}]", ["request 1", "request 2"]),
        (f"\r\n{LINE}\r\n\r\n{LINE}\r\n", ["line 2", "line 4"]),
    ],
)
def test_requests_are_named_by_their_place(saved, text, names, encoding):
    assert read_requests(saved(text, encoding)) == dict.fromkeys(names, REQUEST)


def test_a_labelled_line_of_a_batch_is_a_request(saved):
    line = {"ID": 7, "state": "Hi", "questions": QUESTIONS, "expected": {"café": True}}
    [request] = read_requests(saved(json.dumps(line))).values()
    assert with_model(request, "mine") == {"model": "mine", "state": "Hi", "questions": QUESTIONS}
    assert with_model(REQUEST, "mine") == REQUEST


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("[]", "empty array"),
        (f"{LINE}\n{{", "Line 2 of"),
        ("[1]", "request 1 is not a JSON object"),
    ],
)
def test_a_bad_request_is_located(saved, text, message):
    with pytest.raises(S1rtError, match=message):
        read_requests(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', "no comma may follow"),
        ('{\n// why\n"a": 1}', "line 2, column 1: JSON has no comments"),
        ("{'a': 1}", "at column 2: strings need straight double quotes"),
        ('{"a": \u201cb\u201d}', "straight double quotes"),
        ('{"a": 1} {"a": 2}', "more follows"),
        ("```json\n{}\n```", "Markdown code fence"),
        (" ", "it is empty"),
        ('{"a": "b', "Unterminated string"),
        ('{"a": 1, "a": 2}', "the key 'a' twice"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("1" * 5000, "too many digits", id="digits"),
    ],
)
def test_faulty_json_is_explained(text, message):
    with pytest.raises(S1rtError, match=message):
        parse_file_json(text, "It")


@pytest.mark.parametrize("value", [QUESTIONS, REQUEST, {"questions": QUESTIONS}])
def test_questions_stand_alone_or_in_a_request(saved, value):
    assert read_questions(saved(json.dumps(value), "utf-16")) == QUESTIONS


def test_a_preset_joins_the_questions_and_replaces_none():
    assert with_presets(QUESTIONS, ["pii", "pii"]) == {**QUESTIONS, "pii": {"preset": "pii"}}
    with pytest.raises(S1rtError, match="named 'café' already"):
        with_presets(QUESTIONS, ["café"])


def test_a_question_may_be_named_questions(saved):
    questions = {"questions": QUESTIONS["café"]}
    assert read_questions(saved(json.dumps(questions))) == questions


@pytest.mark.parametrize("value", [{}, [QUESTIONS], QUESTIONS["café"]])
def test_other_shapes_of_questions_are_refused_with_an_example(saved, value):
    with pytest.raises(S1rtError, match="from name to question, such as"):
        read_questions(saved(json.dumps(value)))
