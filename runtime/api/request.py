"""A System One request. These types check it, and describe it in OpenAPI."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from s1rt.runtime.requests.json_checks import quoted
from s1rt.runtime.requests.refusals import Location, Overflow, invalid, require_json, too_long
from s1rt.runtime.requests.texts import is_text, unmarked

T = TypeVar("T")

MAX_QUESTIONS = 512
MAX_OPTIONS = 255
MAX_CHARACTERS = 2**20
"""Of a state. A tokenizer takes hundreds of bytes for each token."""
MAX_NAME = 256
"""Characters in a question's id or the name of a text, which a response repeats."""
SMALLEST_WINDOW = 16

Kind: TypeAlias = Literal["noul", "choice", "score", "set", "span"]
Content: TypeAlias = Annotated[object, Meta(description="Text, or JSON that the model reads as text.")]


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    """A question has a `type`, or names one of the model's own as its `preset`."""

    type: Kind | None = None
    preset: str | None = None
    instructions: Content = None
    criteria: Annotated[
        dict[str, Content] | list[Content] | None,
        Meta(description="Names with their descriptions or null, a list of names, or a score's levels."),
    ] = None
    over: Annotated[str | list[str] | None, Meta(description="The keys of the state to read.")] = None
    threshold: Annotated[float, Meta(ge=0, le=1, description="For a set or spans.")] | None = None
    overflow: Overflow | None = None
    require_full_input: Annotated[bool | None, Meta(description="Never cut, whatever `overflow` is.")] = None
    x_window_tokens: Annotated[int, Meta(ge=SMALLEST_WINDOW)] | None = None
    x_hypothesis: Annotated[str | None, Meta(description="An NLI template, with {} for the option.")] = None
    x_split_words: Annotated[bool, Meta(description="End a tagger's words at punctuation too.")] = False

    def options(self, location: Location) -> dict[str, object]:
        """Return the options of a choice, a set or spans: each name with its description, or None."""
        criteria = self.criteria or {}
        if isinstance(criteria, list):
            if not all(isinstance(name, str) for name in criteria) or len(set(criteria)) < len(criteria):
                raise invalid((*location, "criteria"), "a list of options must hold distinct names")
            criteria = dict.fromkeys(map(text_of, criteria))
        if not all(name.strip() for name in criteria):
            raise invalid((*location, "criteria"), "an option's name must not be blank")
        return {text_of(name): description for name, description in criteria.items()}


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    state: Annotated[
        str | dict[str, object] | list[object], Meta(description="A string is text, and is never parsed.")
    ]
    questions: Annotated[dict[str, Question], Meta(min_length=1, max_length=MAX_QUESTIONS)]
    model: Annotated[str | None, Meta(description="The served name, or jev-latest.")] = None

    def texts(self, over: str | Sequence[str] | None, location: Location) -> dict[str, str]:
        """Return the state's texts by name: a string has the name "", and each value of JSON its path."""
        state = unmarked(self.state)
        if over is not None:
            keys = [over] if isinstance(over, str) else over
            if not (isinstance(state, dict) and keys and state.keys() >= set(keys)):
                raise invalid((*location, "over"), "over must name keys of the state")
            state = {key: state[key] for key in keys}
        texts, size = {}, 0
        for name, text in _leaves(state, ()):
            if name in texts:
                raise invalid(("state",), f"two values have the path {quoted(name)}; rename one's key")
            texts[name], size = text, size + len(name) + len(text)
            if size > MAX_CHARACTERS:
                raise too_long(
                    ("state",), f"The state has over {MAX_CHARACTERS:,} characters. Send it in parts."
                )
        return texts

    def text(self, over: str | Sequence[str] | None, location: Location) -> str:
        """Join the state's texts, a line each. Their names are read too, unless the caller chose them."""
        texts = self.texts(over, location)
        if over is not None or is_text(self.state) or isinstance(self.state, str):
            return "\n".join(texts.values())
        return "\n".join(f"{name}: {text}" for name, text in texts.items())


def read_request(body: object) -> Request:
    """Check a body, or raise a `RequestError` that says where it is wrong."""
    require_json(body)
    try:
        request = msgspec.convert(body, Request)
    except msgspec.ValidationError as error:
        # msgspec does not say under which key of a dict the fault lies.
        questions = body.get("questions") if isinstance(body, dict) else None
        for name, question in questions.items() if isinstance(questions, dict) else ():
            _converted(question, Question, ("questions", name))
        raise _refusal(error, ()) from error
    for name, question in request.questions.items():
        if not name.strip() or len(name) > MAX_NAME:
            raise invalid(("questions", name), f"a question's id must have 1 to {MAX_NAME} characters")
        if question.type is None and question.preset is None:
            raise invalid(("questions", name), "a question needs a type or a preset")
        if len(question.criteria or ()) > MAX_OPTIONS:
            raise invalid(("questions", name, "criteria"), f"there may be at most {MAX_OPTIONS} options")
    return request


def text_of(value: object) -> str:
    """Return a string as a plain one, even if it is an enum's member, and anything else as JSON."""
    return str.__str__(value) if isinstance(value, str) else msgspec.json.encode(value).decode()


def windows(length: int, size: int) -> list[range]:
    """Cover `length` tokens with windows that overlap by a quarter, so that no such passage is always cut."""
    last = max(0, length - size)
    return [range(start, min(start + size, length)) for start in (*range(0, last, size - size // 4), last)]


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if len(name := ".".join(path)) > MAX_NAME:
        raise invalid(("state",), f"the path of a value may have {MAX_NAME} characters; shorten its keys")
    if isinstance(value, dict | list | tuple) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, text_of(key)))
    else:
        yield name, text_of(value)


def _converted(value: object, kind: type[T], location: Location) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _refusal(error, location) from error


def _refusal(error: msgspec.ValidationError, location: Location) -> Exception:
    message, _, path = str(error).partition(" - at `$.")
    return invalid((*location, *filter(None, [path.rstrip("`")])), message)
