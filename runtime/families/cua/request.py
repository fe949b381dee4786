"""What Cua-S1 takes of a request, with the statuses of its reference workers."""

import json
from dataclasses import dataclass
from functools import partial

from s1rt.runtime.api.json_checks import json_fault
from s1rt.runtime.api.refusals import invalid, too_long
from s1rt.runtime.api.request import Dialect, ParsedQuestion, read_request, text_of
from s1rt.runtime.api.types import Overflow, unmarked
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.cua.config import PUBLISHED_NAME, CuaConfig
from s1rt.runtime.families.cua.screenshot import Screenshot

MAX_OPTIONS = 26

_TEXT = Dialect({"choice": ("instructions", "criteria")}, max_questions=64, needs_model=True)
_IMAGE = Dialect(_TEXT.fields, needs_model=True)

# These bind in multimodal mode only.
_MAX_IMAGE_QUESTIONS = 8
_MAX_NAME_CHARACTERS = 256
_MAX_QUESTION_CHARACTERS = 16_384
_VISION_MARKERS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")


@dataclass(frozen=True)
class Choice:
    question: ParsedQuestion
    goal: str
    option_keys: tuple[str, ...]
    labels: tuple[str, ...]
    """Escaped, as the prompt shows them."""


def read_choices(
    body: object, config: CuaConfig, overflow: Overflow = "error", legacy: bool = False
) -> tuple[str | Screenshot, list[Choice]]:
    """Return a request's screen, and the choices to make on it."""
    if not isinstance(body, dict):
        raise RequestError(400, "The body must be a JSON object.")
    if fault := json_fault(body):
        raise RequestError(400, str(invalid(fault.path, fault.message)))
    # The library holds a value to the limit that its most compact JSON would meet over HTTP.
    size = len(json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())
    if size > config.max_body_bytes:
        raise too_long((), f"it has {size} bytes; the limit is {config.max_body_bytes}")
    if body.get("model") not in (config.name, PUBLISHED_NAME):
        raise invalid(("model",), f"model must be {config.name!r}")
    if config.mode == "text":
        text = read_request(body, _TEXT, _text_state, overflow, legacy)
        return text.state, list(map(_choice, text.questions))
    image = read_request(body, _IMAGE, partial(_screenshot, config), overflow)
    if len(image.questions) > _MAX_IMAGE_QUESTIONS:
        raise invalid(
            ("questions",), f"a screenshot may have {_MAX_IMAGE_QUESTIONS} questions; split the request"
        )
    return image.state, list(map(_image_choice, image.questions))


def _text_state(state: object) -> str:
    if not (given := unmarked(state)) or not _is_content(given):
        raise invalid(("state",), "state must be a string, an object or an array, and not empty")
    return text_of(given)


def _screenshot(config: CuaConfig, state: object) -> Screenshot:
    if not isinstance(given := unmarked(state), dict) or given.keys() != {"image"}:
        raise invalid(
            ("state",), 'this model reads screenshots: state must be {"image": DATA_URL} and no more'
        )
    screenshot = Screenshot.from_url(given["image"])
    screenshot.check_limits(config)
    return screenshot


def _choice(question: ParsedQuestion) -> Choice:
    goal = question.fields.get("instructions", False)
    if not (goal is None or _is_content(goal)):
        raise question.invalid("instructions", "give a string, an object, an array, or null for no goal")
    options = question.options(1, MAX_OPTIONS)
    labels = [key if label is None else label for key, label in options.items()]
    if not all(map(_is_content, labels)):
        raise question.invalid("criteria", "a label must be a string, an object, an array or null")
    escaped = tuple(json.dumps(text_of(label), ensure_ascii=False)[1:-1] for label in labels)
    return Choice(question, "" if goal is None else text_of(goal), tuple(options), escaped)


def _image_choice(question: ParsedQuestion) -> Choice:
    choice, where = _choice(question), question.location
    if not all(1 <= len(each) <= _MAX_NAME_CHARACTERS for each in (question.id, *choice.option_keys)):
        raise invalid(where, f"its name and option keys must have 1 to {_MAX_NAME_CHARACTERS} characters")
    texts = (choice.goal, *choice.labels)
    if (length := sum(map(len, texts))) > _MAX_QUESTION_CHARACTERS:
        raise invalid(
            where, f"it has {length} characters of goal and labels; the limit is {_MAX_QUESTION_CHARACTERS}"
        )
    for marker in _VISION_MARKERS:
        if any(marker in text for text in texts):
            raise invalid(where, f"it spells {marker}, which is reserved for the image; remove it")
    return choice


def _is_content(value: object) -> bool:
    return isinstance(value, str | dict | list | tuple)
