import json

import pytest

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.decider.config import DeciderOptions
from s1rt.runtime.families.decider.model import _with_text_keys
from s1rt.runtime.families.decider.request import read_body

QUESTIONS = {"q": {"type": "noul", "instructions": "Late?"}}


def read(state, questions=QUESTIONS):
    return read_body(
        {"state": _with_text_keys(state), "questions": _with_text_keys(questions)}, DeciderOptions()
    )


def test_keys_that_are_not_text_are_written_as_the_package_writes_them():
    state = {2024: [{True: 1, None: 2}], 0.5: (*range(8), {1: 2})}
    request = read(state, {7: {"type": "noul", "instructions": {1: "Late?"}, "criteria": {True: {2: "x"}}}})
    (question,) = request.wordings
    assert request.state == json.dumps(state)
    assert (question.question.id, question.text, question.options) == (
        "7",
        '{"1": "Late?"}',
        ("no", 'yes: {"2": "x"}'),
    )


def test_a_state_that_holds_itself_or_would_lose_a_key_is_refused():
    loop = []
    loop.append(loop)
    for state in (loop, {1: "a", "1": "b"}):
        with pytest.raises(RequestError):
            read(state)
