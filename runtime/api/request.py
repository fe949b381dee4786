"""The one reader of System One requests. Its order of checks and its wording are those that clients know."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast, get_type_hints

import msgspec

from s1rt.runtime.api.refusals import EXTRA, Location, invalid, refuse_unknown_keys, require_json, too_long
from s1rt.runtime.api.types import Kind, Overflow, Question
from s1rt.runtime.errors import RequestError
from s1rt.runtime.files.text import Json

S = TypeVar("S")

MAX_OPTIONS = 255
MAX_LEVELS = 10
DEFAULT_WINDOW = 512
"""Tokens. Much longer windows would let padding drown what a question looks for."""
NO_YES = ("no", "yes")

_COMMON_FIELDS = ("type", "preset", "overflow", "require_full_input")
_NO_EFFECT = "this would have no effect on this model's answer; correct it, or leave it out"


@dataclass(frozen=True)
class Dialect:
    """The part of System One that a model takes."""

    fields: Mapping[Kind, tuple[str, ...]]
    """The kinds of question that it answers, each with the fields that it reads beside the common ones."""
    presets: Mapping[str, Question] = field(default_factory=dict)
    presets_only: bool = False
    max_questions: int = 512
    body_fields: tuple[str, ...] = ()
    """Beside `model`, `state` and `questions`."""
    needs_model: bool = False
    terse: bool = False
    """Whether two refusals say as little as those of Vela's published server, whose clients know them."""
    normalise: Callable[[Json, Location], Json] = lambda question, location: question
    """Rewrites the other spellings of a question that the model's publisher takes."""


@dataclass(frozen=True)
class ParsedQuestion:
    id: str
    kind: Kind
    fields: Question
    """With the defaults of its preset. Each has the type that `Question` gives it."""
    may_cut: bool
    """Whether it may be answered from the start of a text that does not fit."""
    window: int | None
    """The most tokens to read at a time, if it is a noul that reads in windows."""

    @property
    def location(self) -> Location:
        return "questions", self.id

    @property
    def overflow_remedy(self) -> str:
        """What to advise if the text does not fit."""
        way = '"window" reads all of it' if self.kind == "noul" else '"truncate" reads only its start'
        return f"set overflow: {way}"

    def invalid(self, key: str, message: str) -> RequestError:
        return invalid((*self.location, key), message)

    def options(self, fewest: int, most: int = MAX_OPTIONS) -> dict[str, object]:
        """Return the names of a choice, a set or spans, each with its description or None."""
        criteria = self.fields.get("criteria")
        if not isinstance(criteria, dict) or not fewest <= len(criteria) <= most:
            message = f"{self.kind} criteria must be an object with {fewest} to {most} entries"
            raise self.invalid("criteria", message)
        return criteria

    def levels(self, most: int = MAX_LEVELS) -> Sequence[object]:
        """Return the levels of a score, lowest first."""
        criteria = self.fields.get("criteria")
        if not isinstance(criteria, list | tuple) or not 2 <= len(criteria) <= most:
            raise self.invalid("criteria", f"score criteria must be a list of 2 to {most} levels")
        return criteria

    def outcomes(self) -> tuple[object, object]:
        """Return what a noul's false and true mean, or None for either."""
        criteria = self.fields.get("criteria")
        if not isinstance(criteria, dict | None) or (criteria or {}).keys() - {"true", "false"}:
            raise self.invalid("criteria", "noul criteria is an object with optional true / false")
        return (criteria or {}).get("false"), (criteria or {}).get("true")


@dataclass(frozen=True)
class ParsedRequest(Generic[S]):
    state: S
    questions: tuple[ParsedQuestion, ...]
    body: Json


def read_request(
    body: object,
    dialect: Dialect,
    read_state: Callable[[object], S],
    overflow: Overflow = "error",
    legacy: bool = False,
) -> ParsedRequest[S]:
    """Check a body, or raise a `RequestError` that says where it is wrong.

    `overflow` is for questions that give none. With `legacy`, unknown keys are ignored.
    """
    if not isinstance(body, dict):
        raise invalid((), "the request body must be a JSON object")
    require_json(body)
    for key in ("state", "model", "questions"):
        if key not in body and (key != "model" or dialect.needs_model):
            raise invalid((key,), "Field required", "missing")
    if not legacy:
        refuse_unknown_keys(body, ("state", "model", "questions", *dialect.body_fields), ())
    model = body.get("model")
    if (model is not None or dialect.needs_model) and (not isinstance(model, str) or is_blank(model)):
        raise invalid(("model",), "model must not be empty or whitespace")
    state, given = read_state(body["state"]), body["questions"]
    if not isinstance(given, dict) or not given:
        raise invalid(("questions",), "questions must be a non-empty object of named questions")
    limit_questions(len(given), dialect.max_questions)
    questions = (_read_question(text_of(id), each, dialect, overflow, legacy) for id, each in given.items())
    return ParsedRequest(state, tuple(questions), body)


def _read_question(
    id: str, given: object, dialect: Dialect, overflow: Overflow, legacy: bool
) -> ParsedQuestion:
    location = ("questions", id)
    if not isinstance(given, dict):
        raise invalid(location[:1] if dialect.terse else location, "a question must be an object with a type")
    given = _with_preset(dialect.normalise(given, location), dialect, location)
    kind = cast(Kind, text_of(given.get("type")))
    if kind not in dialect.fields:
        raise invalid((*location, "type"), f"type must be one of {list(dialect.fields)}", "literal_error")
    known = (*_COMMON_FIELDS, *dialect.fields[kind])
    if not legacy:
        refuse_unknown_keys(given, known, location, EXTRA if dialect.terse else _NO_EFFECT)
    fields = checked_fields({key: value for key, value in given.items() if key in known}, location)
    own, size = fields.get("overflow"), fields.get("x_window_tokens")
    if own == "window" and kind not in ("noul", "span"):  # spans are always found in windows
        message = "this question's overflow must be one of ['error', 'truncate']"
        raise invalid((*location, "overflow"), message, "literal_error")
    in_windows = kind == "noul" and (own or overflow) == "window"
    if size and kind == "noul" and not in_windows:
        raise invalid((*location, "x_window_tokens"), 'x_window_tokens goes with overflow "window"')
    window = (size or DEFAULT_WINDOW) if in_windows else None
    return ParsedQuestion(id, kind, fields, may_cut(fields, overflow), window)


def _with_preset(given: Json, dialect: Dialect, location: Location) -> Json:
    name, presets = given.get("preset"), dialect.presets
    if name is None and not dialect.presets_only:
        return given
    if not isinstance(name, str) or name not in presets:
        known = f"must be one of {list(presets)}" if presets else "is not known: this model has none"
        why = "this model has fixed labels and reads no question, so " * dialect.presets_only
        raise invalid((*location, "preset"), f"{why}preset {known}", "literal_error")
    if given.get("type") not in (None, kind := presets[name]["type"]):
        raise invalid((*location, "type"), f"this preset is a {kind} question; leave type out")
    return {**presets[name], **{key: value for key, value in given.items() if value is not None}}


def checked_fields(given: Json, location: Location) -> Question:
    """Hold some fields of a question to their types."""
    # msgspec refuses a key that is an enum's member.
    fields: Json = {
        text_of(key): text_of(each) if isinstance(each, str) else each for key, each in given.items()
    }
    if isinstance(criteria := fields.get("criteria"), dict):
        fields["criteria"] = {text_of(name): description for name, description in criteria.items()}
    try:
        msgspec.convert(fields, Question)
    except msgspec.ValidationError as error:
        key = str(error).rpartition("`$.")[2].rstrip("`").partition("[")[0]
        must_be = get_type_hints(Question, include_extras=True)[key].__metadata__[-1].extra["must_be"]
        kind = "literal_error" if must_be.startswith("one of") else "value_error"
        raise invalid((*location, key), f"{key} must be {must_be}", kind) from error
    if fields.get("overflow") == "truncate" and fields.get("require_full_input"):
        raise invalid((*location, "overflow"), "require_full_input forbids truncate; leave one out")
    if fields.get("threshold") is not None:
        fields["threshold"] = float(fields["threshold"])
    return cast(Question, fields)


def may_cut(question: Question, overflow: Overflow) -> bool:
    """Tell whether a question lets text be cut, by its own `overflow` or by the model's."""
    own = question.get("overflow")
    return not question.get("require_full_input") and own != "error" and "truncate" in (own, overflow)


def limit_questions(count: int, most: int) -> None:
    if count > most:
        raise too_long(("questions",), f"a request may have {most:,} questions, not {count:,}; send several")


def refuse_taken_ids(sets: Mapping[str, Sequence[str]], request: ParsedRequest[S]) -> None:
    """Refuse a request in which ID.LABEL, under which a set answers for a label, means two things."""
    taken = {question.id for question in request.questions}
    for id, labels in sets.items():
        for view in (f"{id}.{label}" for label in labels):
            if view in taken:
                raise invalid(("questions", view), "collides with the Noul view of a set label")
            taken.add(view)


def text_of(value: object) -> str:
    """Return a string as a plain one, even if it is an enum's member, and anything else as JSON."""
    return str.__str__(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_blank(value: object) -> bool:
    return isinstance(value, str) and (not value or value.isspace())


def windows(length: int, size: int) -> list[range]:
    """Cover `length` tokens with windows that overlap by a quarter, so that no such passage is always cut."""
    last = max(0, length - size)
    return [range(start, min(start + size, length)) for start in (*range(0, last, size - size // 4), last)]
