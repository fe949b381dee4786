"""What Decider takes of a request: every form that the publisher's package takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import msgspec

from s1rt.runtime.api.refusals import Location, invalid, refuse_unknown_keys, require_json, too_long
from s1rt.runtime.api.request import (
    MAX_OPTIONS,
    NO_YES,
    Dialect,
    ParsedQuestion,
    limit_questions,
    read_request,
    text_of,
)
from s1rt.runtime.api.types import unmarked
from s1rt.runtime.families.decider.config import MAX_ID_CHARACTERS, MAX_INDEXED, MAX_QUESTIONS, DeciderOptions
from s1rt.runtime.files.text import Json

_NOUL_WITHOUT_INSTRUCTIONS = "Which answer fits the context?"
_LONG_ARRAY = 8
"""From this length on, each element is shown with its index, so that the model need not count."""


@dataclass(frozen=True)
class Wording:
    """A question as the model reads it."""

    question: ParsedQuestion
    text: str
    names: tuple[str, ...]
    """What the answer calls the options: for a score, the descriptions of its levels."""
    options: tuple[str, ...]


@dataclass(frozen=True)
class DeciderRequest:
    state: str
    wordings: tuple[Wording, ...]
    independent: bool
    """Whether each question has a prompt of its own. Otherwise it sees those before it."""
    state_key: str = "state"
    """What errors call the state."""


def read_body(body: object, options: DeciderOptions, legacy: bool = False) -> DeciderRequest:
    """Read a System One body. Like the publisher's server, it takes any model name."""
    read = ("instructions", "criteria", "isolated")
    dialect = Dialect(
        {"choice": read, "noul": (*read, "x_window_tokens", "threshold"), "score": read},
        max_questions=MAX_QUESTIONS,
        body_fields=("independent", "assets"),
        normalise=partial(_normalised, legacy=legacy),
    )
    request = read_request(body, dialect, _state_text, options.overflow, legacy)
    if request.body.get("assets"):
        raise invalid(("assets",), "s1rt does not implement images for Decider; send text alone")
    if sum(len(question.id) for question in request.questions) > MAX_ID_CHARACTERS:
        raise too_long(
            ("questions",), f"the ids may have {MAX_ID_CHARACTERS:,} characters in all; shorten them"
        )
    try:
        independent = msgspec.convert(
            request.body.get("independent", options.independent), bool, strict=False
        )
    except msgspec.ValidationError as error:
        raise invalid(("independent",), "independent must be true or false", "bool_type") from error
    return DeciderRequest(request.state, tuple(map(_wording, request.questions)), independent)


def read_plain(context: object, questions: object, options: DeciderOptions) -> DeciderRequest:
    """Read the arguments of `decide`, whose questions are all choices and share one prompt."""
    require_json({"context": context, "questions": questions})
    if not isinstance(context, str):
        raise invalid(("context",), "context must be a string")
    if not isinstance(questions, list | tuple):
        raise invalid(("questions",), "questions must be a list")
    limit_questions(len(questions), MAX_QUESTIONS)
    read = tuple(
        _plain_wording(number, fields, options.overflow == "truncate")
        for number, fields in enumerate(questions)
    )
    return DeciderRequest(text_of(context), read, independent=False, state_key="context")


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

    return text_of(with_indices(unmarked(state)))


def _normalised(given: Json, location: Location, legacy: bool) -> Json:
    """Turn the package's other spellings into System One's."""
    question = {"type": "choice", **given}
    for alias, key in (("question", "instructions"), ("options", "criteria")):
        if alias in question:
            question.setdefault(key, question.pop(alias))
    if question["type"] == "bool":
        question["type"] = "noul"
    if legacy:
        question |= {"overflow": None, "isolated": bool(question.get("isolated", True))}
    match question["type"], question.get("criteria"):
        case "choice", [*names]:
            question["criteria"] = dict.fromkeys(map(str, names))
        case "noul", {**outcomes}:
            question["criteria"] = {key: outcomes.get(key) for key in ("false", "true")}
        case "score", {**levels}:
            try:
                question["criteria"] = [text_of(levels[key]) for key in sorted(map(str, levels), key=float)]
            except ValueError as error:
                message = "the keys of score criteria must be numbers; or give a list"
                raise invalid((*location, "criteria"), message) from error
        case "score", [*listed]:
            question["criteria"] = list(map(text_of, listed))
    return question


def _wording(question: ParsedQuestion) -> Wording:
    instructions, wanted = question.fields.get("instructions", ""), "instructions"
    if question.kind == "choice":
        described = question.options(fewest=2)
        names, options = tuple(described), _described(described)
    elif question.kind == "score":
        names = tuple(map(text_of, question.levels()))
        options = tuple(f"{index}: {level}" for index, level in enumerate(names))
    else:
        names, options = NO_YES, _described(dict(zip(NO_YES, question.outcomes(), strict=True)))
        wanted = "instructions, or criteria that describe true or false"
        if instructions in (None, ""):
            instructions = "" if options == NO_YES else _NOUL_WITHOUT_INSTRUCTIONS
    if not (text := text_of(instructions)):
        raise invalid(
            (*question.location, "instructions"), f"a {question.kind} question needs {wanted}", "missing"
        )
    return Wording(question, text, names, options)


def _plain_wording(number: int, fields: object, may_cut: bool) -> Wording:
    match fields:
        case {"question": str(text), "options": [*given]} if all(isinstance(each, str) for each in given):
            refuse_unknown_keys(cast(Json, fields), ("question", "options"), ("questions", number))
            if 2 <= len(given) <= MAX_OPTIONS:
                options = tuple(map(text_of, given))
                question = ParsedQuestion(f"question {number + 1}", "choice", {}, may_cut, None)
                return Wording(question, text_of(text), options, options)
    message = f'a question must have a "question", and 2 to {MAX_OPTIONS} strings as its "options"'
    raise invalid(("questions", number), message)


def _described(options: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(
        text_of(name) if description in (None, "") else f"{text_of(name)}: {text_of(description)}"
        for name, description in options.items()
    )
