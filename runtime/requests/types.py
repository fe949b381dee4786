"""System One requests and responses for type checkers. At run time they are plain dicts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Never, NotRequired, Protocol, TypeAlias, TypedDict


class Question(TypedDict, total=False):
    """A question. It needs a `type` or a `preset`; which other keys it takes depends on that."""

    type: Literal["noul", "choice", "score", "set", "span"]
    preset: str
    instructions: object
    criteria: Mapping[str, object] | Sequence[object] | None
    over: str | Sequence[str] | None
    threshold: float | None
    head: Literal["router", "broad"] | None
    require_full_input: bool
    overflow: Literal["error", "truncate", "window"]
    x_window_tokens: int
    x_hypothesis: str
    x_split_words: bool


class _AnyDict(Protocol):
    def __reversed__(self) -> object: ...


class _SdkQuestion(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Untyped: TypeAlias = Mapping[str, Never] | _AnyDict
"""A dict that was built elsewhere, whatever its type.

It does not excuse a misspelt literal: mypy checks one against the mapping, whose values no literal can fit.
"""

Questions: TypeAlias = Mapping[str, Question | _SdkQuestion | Untyped]


class Request(TypedDict):
    model: str
    state: object
    questions: Questions


class Answer(TypedDict):
    """An answer. Its `type` says which of the other keys it has."""

    type: Literal["noul", "choice", "score"]
    noul: NotRequired[float]
    choice: NotRequired[str]
    score: NotRequired[float]
    confidence: NotRequired[float]
    probabilities: NotRequired[dict[str, float]]
    legend: NotRequired[dict[str, Any]]
    input_coverage: NotRequired[Literal["complete"]]


class Span(TypedDict):
    """A labelled stretch of text. `start` and `end` count code points, in the named `input` if any."""

    label: str
    start: int
    end: int
    text: str
    probability: float
    input: NotRequired[str]


class Selection(TypedDict):
    selected: list[str]
    probabilities: dict[str, float]
    input_coverage: NotRequired[Literal["complete"]]


class SpanInputs(TypedDict):
    part: str
    read: list[str]
    left: list[str]
    parsed: bool


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int


class Response(TypedDict):
    model: str
    answers: dict[str, Answer]
    usage: Usage
    spans: NotRequired[dict[str, list[Span]]]
    span_heads: NotRequired[dict[str, str]]
    sets: NotRequired[dict[str, Selection]]
    thresholds: NotRequired[dict[str, float]]
    x_truncated: NotRequired[dict[str, int]]
    x_span_inputs: NotRequired[dict[str, SpanInputs]]
    x_windows: NotRequired[dict[str, int]]
