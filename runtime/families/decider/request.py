"""Checks Decider's requests. It takes every form that the publisher's package takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import msgspec

from s1rt.runtime.families.decider.config import (
    MAX_ID_CHARACTERS,
    MAX_INDEXED,
    MAX_LEVELS,
    MAX_OPTIONS,
    MAX_QUESTIONS,
    Kind,
)
from s1rt.runtime.files.text import Json
from s1rt.runtime.requests.refusals import (
    Location,
    Overflow,
    invalid,
    question_overflow,
    refuse_unknown_keys,
    require_json,
    requires_full_input,
    too_long,
)
from s1rt.runtime.requests.texts import unmarked

NO_YES = ("no", "yes")

_NOUL_WITHOUT_INSTRUCTIONS = "Which answer fits the context?"
_QUESTION_KEYS = (
    "type",
    "instructions",
    "question",
    "criteria",
    "options",
    "isolated",
    "overflow",
    "require_full_input",
)
_LONG_ARRAY = 8
"""From this length on, each element is shown with its index, so that the model need not count."""


@dataclass(frozen=True)
class Question:
    id: str
    kind: Kind
    text: str
    names: tuple[str, ...]
    """What the answer calls the options: for a score, the descriptions of its levels."""
    options: tuple[str, ...]
    """As the model reads them."""
    may_isolate: bool = True
    require_full_input: bool = False
    overflow: Overflow | None = None


@dataclass(frozen=True)
class Request:
    state: str
    questions: tuple[Question, ...]
    independent: bool
    """Whether each question has a prompt of its own. Otherwise it sees those before it."""
    state_key: str = "state"
    """What errors call the state."""


def read_body(body: object, independent: bool, legacy: bool = False) -> Request:
    """Read a System One body. Like the publisher's server, it takes any model name."""
    if not isinstance(body, dict):
        raise invalid((), "the request body must be a JSON object")
    require_json(body)
    for key in ("state", "questions"):
        if key not in body:
            raise invalid((key,), "Field required", "missing")
    if not isinstance(body.get("model"), str | None):
        raise invalid(("model",), "model must be a string", "string_type")
    if body.get("assets"):
        raise invalid(("assets",), "s1rt does not implement images for Decider; send text alone")
    if not legacy:
        refuse_unknown_keys(body, ("model", "state", "questions", "independent", "assets"), ())
    given = body["questions"]
    if not isinstance(given, dict) or not given:
        raise invalid(("questions",), "questions must be a non-empty object of named questions")
    limit_questions(len(given))
    if sum(map(len, given)) > MAX_ID_CHARACTERS:
        raise too_long(
            ("questions",), f"the ids may have {MAX_ID_CHARACTERS:,} characters in all; shorten them"
        )
    questions = tuple(_read_question(_text_of(name), fields, legacy) for name, fields in given.items())
    state = _state_text(unmarked(body["state"]))
    return Request(state, questions, _independent(body.get("independent", independent)))


def read_plain(context: object, questions: object) -> Request:
    """Read the arguments of `decide`, whose questions are all choices and share one prompt."""
    require_json({"context": context, "questions": questions})
    if not isinstance(context, str):
        raise invalid(("context",), "context must be a string")
    if not isinstance(questions, list | tuple):
        raise invalid(("questions",), "questions must be a list")
    limit_questions(len(questions))
    read = tuple(_read_plain_question(number, fields) for number, fields in enumerate(questions))
    return Request(_text_of(context), read, independent=False, state_key="context")


def limit_questions(count: int) -> None:
    if count > MAX_QUESTIONS:
        message = f"a request may have {MAX_QUESTIONS:,} questions and isolated levels, not {count:,}"
        raise too_long(("questions",), f"{message}; send several")


def _state_text(state: object) -> str:
    indexed = 0

    def with_indices(value: object) -> object:
        nonlocal indexed
        if isinstance(value, dict):
            return {key: with_indices(item) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        items = map(with_indices, value)
        if len(value) < _LONG_ARRAY:
            return list(items)
        if (indexed := indexed + len(value)) > MAX_INDEXED:
            raise too_long(("state",), f"its long arrays may have {MAX_INDEXED:,} elements in all; send less")
        return [
            {"_index": index, **(item if isinstance(item, dict) else {"value": item})}
            for index, item in enumerate(items)
        ]

    return _text_of(with_indices(state))


def _read_question(name: str, fields: object, legacy: bool) -> Question:
    where = ("questions", name)
    if not isinstance(fields, dict):
        raise invalid(where, "a question must be an object with type, instructions and criteria")
    if "preset" in fields and not fields.keys() & {"type", "criteria", "options"}:
        raise invalid((*where, "preset"), "Decider has no presets; give type, instructions and criteria")
    criteria, at = fields.get("criteria", fields.get("options")), (*where, "criteria")
    instructions = fields.get("instructions", fields.get("question", ""))
    kind: Kind
    match fields.get("type", "choice"):
        case "choice":
            described = _choices(criteria, at)
            kind, names, options = "choice", tuple(map(_text_of, described)), _described(described)
        case "score":
            kind, names = "score", _levels(criteria, at)
            options = tuple(f"{index}: {level}" for index, level in enumerate(names))
        case "noul" | "bool":
            kind, names, options = "noul", NO_YES, _described(_outcomes(criteria, at))
            if instructions in (None, ""):
                instructions = "" if options == NO_YES else _NOUL_WITHOUT_INSTRUCTIONS
        case _:
            raise invalid((*where, "type"), "type must be 'choice', 'noul' or 'score'", "literal_error")
    if not (text := _text_of(instructions)):
        wanted = "instructions, or criteria that describe true or false" if kind == "noul" else "instructions"
        raise invalid((*where, "instructions"), f"a {kind} question needs {wanted}", "missing")
    if fields.get("overflow") == "window":
        raise invalid((*where, "overflow"), "Decider does not read a state in windows; leave overflow out")
    isolated, whole = fields.get("isolated", True), requires_full_input(fields, where)
    if not legacy:
        refuse_unknown_keys(fields, _QUESTION_KEYS, where)
        if not isinstance(isolated, bool | None):
            raise invalid((*where, "isolated"), "isolated must be true or false", "bool_type")
    overflow = None if legacy else question_overflow(fields, where)
    return Question(name, kind, text, names, options, bool(isolated), whole, overflow)


def _read_plain_question(number: int, fields: object) -> Question:
    match fields:
        case {"question": str(text), "options": [*given]} if all(isinstance(each, str) for each in given):
            refuse_unknown_keys(cast(Json, fields), ("question", "options"), ("questions", number))
            if 2 <= len(given) <= MAX_OPTIONS:
                options = tuple(map(_text_of, given))
                return Question(f"question {number + 1}", "choice", _text_of(text), options, options)
    message = f'a question must have a "question", and 2 to {MAX_OPTIONS} strings as its "options"'
    raise invalid(("questions", number), message)


def _choices(criteria: object, where: Location) -> Json:
    if isinstance(criteria, list | tuple):
        criteria = dict.fromkeys(map(str, criteria))
    if not isinstance(criteria, dict) or not 2 <= len(criteria) <= MAX_OPTIONS:
        raise invalid(
            where, f"choice criteria must be an object or a list of 2 to {MAX_OPTIONS} distinct options"
        )
    return criteria


def _levels(criteria: object, where: Location) -> tuple[str, ...]:
    if isinstance(criteria, dict):
        try:
            criteria = [criteria[key] for key in sorted(criteria, key=float)]
        except ValueError as error:
            raise invalid(where, "the keys of score criteria must be numbers; or give a list") from error
    if not isinstance(criteria, list | tuple) or not 2 <= len(criteria) <= MAX_LEVELS:
        raise invalid(where, f"score criteria must be a list of 2 to {MAX_LEVELS} levels")
    return tuple(map(_text_of, criteria))


def _outcomes(criteria: object, where: Location) -> Json:
    if not isinstance(criteria, dict | None):
        raise invalid(where, "noul criteria must be an object that describes true, false or both")
    return {"no": (criteria or {}).get("false"), "yes": (criteria or {}).get("true")}


def _described(options: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(
        _text_of(name) if description in (None, "") else f"{_text_of(name)}: {_text_of(description)}"
        for name, description in options.items()
    )


def _independent(value: object) -> bool:
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(("independent",), "independent must be true or false", "bool_type") from error


def _text_of(value: object) -> str:
    """Write a string as it is, and an enum member as its value. Anything else is written as JSON."""
    return str.__str__(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
