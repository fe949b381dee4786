"""Checks a Cua-S1 request, in the order and with the statuses of the reference workers."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.cua.config import PUBLISHED_NAME, CuaConfig
from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.files.text import Json
from s1rt.runtime.requests.json_checks import MAX_DEPTH, json_object, parse_unique_keys, quoted
from s1rt.runtime.requests.texts import unmarked

MAX_OPTIONS = 26
_BODY_KEYS = ("model", "state", "questions")

MAX_TEXT_QUESTIONS = 64

# These bind in multimodal mode only.
MAX_IMAGE_QUESTIONS = 8
_MAX_NAME_CHARACTERS = 256
_MAX_QUESTION_CHARACTERS = 16_384
_VISION_MARKERS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")


@dataclass(frozen=True)
class Question:
    name: str
    goal: str
    option_keys: tuple[str, ...]
    labels: tuple[str, ...]
    """Escaped, as the prompt shows them."""
    require_full_input: bool = False
    """Cua-S1 never cuts text, so this only makes the answer say so."""


@dataclass(frozen=True)
class Request:
    state: str | Screenshot
    questions: tuple[Question, ...]


def parse_body(raw: bytes, max_bytes: int) -> Json:
    _check_size(len(raw), max_bytes)
    try:
        return json_object(parse_unique_keys(raw.decode(), _repeated_key))
    except RecursionError as cause:
        raise RequestError(400, f"Objects and arrays may be nested at most {MAX_DEPTH} deep.") from cause
    except ValueError as cause:
        raise RequestError(
            400, f"The body is not JSON in UTF-8 without a byte order mark: {cause}."
        ) from cause


def read_request(body: object, config: CuaConfig, legacy: bool = False) -> Request:
    fields = json_object(body)
    # The library holds a value to the limit that its most compact JSON would meet over HTTP.
    _check_size(
        len(json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()), config.max_body_bytes
    )
    if fields.get("model") not in (config.name, PUBLISHED_NAME):
        raise RequestError(422, f"model must be {quoted(config.name)}.")
    if config.mode != "text":
        return _multimodal_request(fields, config)
    request = _text_request(fields)
    if not legacy:
        _refuse_unknown(fields, _BODY_KEYS, "The request")
        for name, question in fields["questions"].items():
            _check_keys(question, f"Question {quoted(name)}")
    return request


def _check_keys(question: Json, where: str) -> None:
    _refuse_unknown(question, ("type", "instructions", "criteria", "require_full_input", "overflow"), where)
    if question.get("overflow") not in (None, "error", "truncate"):
        raise RequestError(422, f"{where}: Cua-S1 refuses all text that does not fit. Leave overflow out.")


def _text_request(fields: Json) -> Request:
    if not (given := unmarked(fields.get("state"))):
        raise RequestError(422, "state must be a string, an object or an array, and not empty.")
    state = _text_of(given, "state")
    questions = _questions(fields, MAX_TEXT_QUESTIONS, excess_status=413)
    return Request(state, tuple(_question(name, value) for name, value in questions.items()))


def _multimodal_request(fields: Json, config: CuaConfig) -> Request:
    _refuse_unknown(fields, _BODY_KEYS, "The request")
    state = unmarked(fields.get("state"))
    if not isinstance(state, dict) or state.keys() != {"image"}:
        raise RequestError(
            422, 'This model reads screenshots: state must be {"image": DATA_URL} and no more.'
        )
    screenshot = Screenshot.from_url(state["image"])
    screenshot.check_limits(config)
    questions = _questions(fields, MAX_IMAGE_QUESTIONS, excess_status=422)
    return Request(screenshot, tuple(_multimodal_question(name, value) for name, value in questions.items()))


def _questions(fields: Json, limit: int, excess_status: int) -> Json:
    questions = fields.get("questions")
    if not isinstance(questions, dict) or not questions:
        raise RequestError(422, "questions must be an object from name to question, with at least one.")
    if len(questions) > limit:
        raise RequestError(
            excess_status, f"The request has {len(questions)} questions; the limit is {limit}. Split it."
        )
    return questions


def _question(name: str, fields: object) -> Question:
    where = f"Question {quoted(name)}"
    if not isinstance(fields, dict):
        raise RequestError(422, f"{where} must be an object with type, instructions and criteria.")
    if fields.get("type") != "choice":
        raise RequestError(422, f'{where}: type must be "choice", the only kind that Cua-S1 answers.')
    if "instructions" not in fields:
        raise RequestError(422, f"{where} has no instructions. Give null for a question without a goal.")
    goal = (
        "" if fields["instructions"] is None else _text_of(fields["instructions"], f"{where}: instructions")
    )
    criteria = fields.get("criteria")
    if not isinstance(criteria, dict) or not 1 <= len(criteria) <= MAX_OPTIONS:
        raise RequestError(422, f"{where}: criteria must be an object of 1 to {MAX_OPTIONS} options.")
    labels = (
        key if value is None else _text_of(value, f"{where}: option {quoted(key)}")
        for key, value in criteria.items()
    )
    escaped = tuple(json.dumps(label, ensure_ascii=False)[1:-1] for label in labels)
    if not isinstance(require_full_input := fields.get("require_full_input"), bool | None):
        raise RequestError(422, f"{where}: require_full_input must be true or false.")
    return Question(name, goal, tuple(criteria), escaped, bool(require_full_input))


def _multimodal_question(name: str, fields: Json) -> Question:
    question, where = _question(name, fields), f"Question {quoted(name)}"
    _check_keys(fields, where)
    if not all(1 <= len(each) <= _MAX_NAME_CHARACTERS for each in (name, *question.option_keys)):
        raise RequestError(
            422, f"{where}: its name and option keys must have 1 to {_MAX_NAME_CHARACTERS} characters."
        )
    texts = (question.goal, *question.labels)
    if (length := sum(map(len, texts))) > _MAX_QUESTION_CHARACTERS:
        raise RequestError(
            422,
            f"{where} has {length} characters of goal and labels; the limit is {_MAX_QUESTION_CHARACTERS}.",
        )
    for marker in _VISION_MARKERS:
        if any(marker in text for text in texts):
            raise RequestError(422, f"{where} spells {marker}, which is reserved for the image. Remove it.")
    return question


def _text_of(value: object, what: str) -> str:
    if isinstance(value, str):
        return str.__str__(value)  # an enum member's value, where an f-string would give its name
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False)
    raise RequestError(422, f"{what} must be a string, an object or an array.")


def _refuse_unknown(fields: Json, known: Collection[str], where: str) -> None:
    for name in fields:
        if name not in known:
            raise RequestError(
                422, f"{where} has the unknown field {quoted(name)}. Give only {', '.join(known)}."
            )


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(413, f"The body has {size} bytes; the limit is {limit}.")


def _repeated_key(key: str) -> RequestError:
    return RequestError(400, f"An object repeats the key {key}.")
