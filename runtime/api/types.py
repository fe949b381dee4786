"""The System One wire format. These types check requests, make the OpenAPI page, and serve type checkers.

At run time, requests and responses are plain dicts.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Never, NotRequired, Protocol, TypeAlias, TypedDict

from msgspec import Meta

from s1rt.runtime.files.text import Json

TEXT_KEY = "x_text"
SMALLEST_WINDOW = 16

Kind: TypeAlias = Literal["noul", "choice", "score", "span", "set"]
Overflow: TypeAlias = Literal["error", "truncate", "window"]
"""What happens to a text that does not fit the model. Only a noul can be put to windows of it."""
Head: TypeAlias = Literal["router", "broad"]
Content: TypeAlias = Annotated[object, Meta(description="Text, or JSON that the model reads as text.")]
Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]


def _field(must_be: str, meaning: str) -> Meta:
    """Describe a question's field, for the OpenAPI page and for the refusal of a wrong value."""
    return Meta(description=f"{meaning} It must be {must_be}.", extra={"must_be": must_be})


_FLAG = "true or false"


class Question(TypedDict, total=False):
    """A question needs a `type` or a `preset`. Which other keys it takes depends on that and on the model."""

    type: Kind
    preset: Annotated[str | None, Meta(description="One of the model's own questions.")]
    instructions: Content
    criteria: Annotated[
        Mapping[str, object] | Sequence[object] | None,
        _field("an object or a list", "Names with their descriptions or null, or a score's levels."),
    ]
    over: Annotated[
        str | Sequence[str] | None, _field("a state key, a part name or a list of them", "What to read.")
    ]
    threshold: Annotated[Probability | None, _field("a number in [0, 1]", "For a set, spans or a noul.")]
    overflow: Annotated[
        Overflow | None, _field("one of ['error', 'truncate', 'window']", "For text that does not fit.")
    ]
    require_full_input: Annotated[bool | None, _field(_FLAG, "Never cut, whatever `overflow` is.")]
    x_window_tokens: Annotated[
        Annotated[int, Meta(ge=SMALLEST_WINDOW)] | None,
        _field(f"a whole number from {SMALLEST_WINDOW}", "The size of a window."),
    ]
    head: Annotated[Head | None, _field("one of ['router', 'broad']", "Vela: the head that finds spans.")]
    isolated: Annotated[bool | None, _field(_FLAG, "Decider: judge each level of a score apart.")]
    x_hypothesis: Annotated[str | None, _field("a string", "NLI: a template, with {} for the option.")]
    x_split_words: Annotated[bool | None, _field(_FLAG, "Taggers: end words at punctuation too.")]
    labels: Annotated[
        Mapping[str, str] | None, _field("an object of strings", "Laya: a noul's words for false and true.")
    ]
    option_order: Annotated[
        Sequence[int], _field("a list of whole numbers", "Laya: the option in each place.")
    ]


if TYPE_CHECKING:

    class _AnyDict(Protocol):
        def __reversed__(self) -> object: ...

    class _SdkQuestion(Protocol):
        def model_dump(self) -> dict[str, Any]: ...

    # A dict that was built elsewhere, whatever its type. It does not excuse a misspelt literal: mypy checks
    # one against the mapping, whose values no literal can fit.
    Untyped: TypeAlias = Mapping[str, Never] | _AnyDict
    Questions: TypeAlias = Mapping[str, Question | _SdkQuestion | Untyped]
else:
    Untyped = Mapping[str, object]
    Questions = Mapping[str, Question]


class Request(TypedDict):
    model: NotRequired[
        Annotated[
            str | None, Meta(description="The served name, or jev-latest. Needed if several are served.")
        ]
    ]
    state: Annotated[object, Meta(description="A text, which is never parsed, or JSON that holds texts.")]
    questions: Questions
    independent: NotRequired[Annotated[bool, Meta(description="Decider: false asks all in one prompt.")]]


_Coverage: TypeAlias = Annotated[Literal["complete"], Meta(description="If `require_full_input` was set.")]


class Answer(TypedDict):
    """An answer. Its `type` says which of the other keys it has. `x_p_max` to `fit_mass` are Decider's."""

    type: Literal["noul", "choice", "score"]
    noul: NotRequired[Probability]
    choice: NotRequired[Annotated[str, Meta(description="For a noul with a threshold, yes or no.")]]
    score: NotRequired[Annotated[float, Meta(description="The expected index of the level.")]]
    confidence: NotRequired[Probability]
    legend: NotRequired[dict[str, Any]]
    probabilities: NotRequired[dict[str, Probability]]
    input_coverage: NotRequired[_Coverage]
    x_p_max: NotRequired[Probability]
    certainty: NotRequired[Probability]
    level_fit: NotRequired[Annotated[dict[str, Probability], Meta(description="Of each isolated level.")]]
    fit_mass: NotRequired[Annotated[float, Meta(description="Their sum: near 1 if exactly one level fits.")]]
    answer_confidence: NotRequired[Annotated[Probability, Meta(description="Laya: the highest probability.")]]
    action: NotRequired[Annotated[dict[str, Probability], Meta(description="Laya: its `act_probability`.")]]


class Span(TypedDict):
    """A labelled stretch of text. `start` and `end` count code points, in the named `input` if any."""

    label: str
    start: int
    end: int
    text: str
    probability: Probability
    input: NotRequired[str]
    message: NotRequired[Annotated[int, Meta(description="From `redact`: the index of its message.")]]
    path: NotRequired[
        Annotated[list[str | int], Meta(description="The keys and indices that lead to its text.")]
    ]


class Selection(TypedDict):
    selected: list[str]
    probabilities: dict[str, Probability]
    input_coverage: NotRequired[_Coverage]


class SpanInputs(TypedDict):
    """The state's keys in which spans were looked for, and the others."""

    part: str
    read: list[str]
    left: list[str]
    parsed: bool


class Usage(TypedDict):
    """All but the first two are Laya's."""

    input_tokens: int
    output_tokens: int
    state_tokens: NotRequired[int]
    state_tokens_dropped: NotRequired[int]
    truncated: NotRequired[bool]
    truncated_questions: NotRequired[list[str]]
    options: NotRequired[
        Annotated[dict[str, dict[str, int | None]], Meta(description="If cuts made some equal.")]
    ]


class Response(TypedDict):
    """A set answers as a noul for each ID.LABEL, and spans as one noul, for the likeliest word."""

    model: str
    answers: dict[str, Answer]
    usage: Usage
    spans: NotRequired[dict[str, list[Span]]]
    span_heads: NotRequired[dict[str, Head]]
    sets: NotRequired[dict[str, Selection]]
    thresholds: NotRequired[dict[str, Probability]]
    x_truncated: NotRequired[Annotated[dict[str, int], Meta(description="The tokens that were cut.")]]
    x_span_inputs: NotRequired[dict[str, SpanInputs]]
    x_windows: NotRequired[Annotated[dict[str, int], Meta(description="The windows that each noul read.")]]


class Fault(TypedDict):
    loc: list[str | int]
    msg: str
    type: str


class Error(TypedDict):
    """`detail` lists the faults of a request that got 413 or 422.

    Otherwise, and for Cua-S1, it is a message.
    """

    detail: list[Fault] | str


def as_text(text: str | Mapping[str, object]) -> Json:
    """Make a state of one text, or of several named ones, that is read as it is written.

    A span question then reads every named text, and each span gives its text's name as `input`.
    """
    return {TEXT_KEY: dict(text) if isinstance(text, Mapping) else text}


def is_text(state: object) -> bool:
    """Tell whether `as_text` made this state."""
    return isinstance(state, dict) and state.keys() == {TEXT_KEY}


def unmarked(state: object) -> object:
    """Return what `as_text` was given, or any other state as it is."""
    return state[TEXT_KEY] if isinstance(state, dict) and is_text(state) else state
