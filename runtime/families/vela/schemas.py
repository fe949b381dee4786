"""Vela's bodies, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.families.vela.refusals import MAX_QUESTIONS
from s1rt.runtime.families.vela.system_one_request import MAX_ENTRIES, MAX_LEVELS
from s1rt.runtime.files.text import Json

Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Content: TypeAlias = Annotated[object, Meta(description="Text, or JSON that the model reads as text.")]
Head: TypeAlias = Literal["router", "broad"]
Labels: TypeAlias = Annotated[dict[str, Content], Meta(min_length=1, max_length=MAX_ENTRIES)]


class _Question(Struct, tag_field="type", kw_only=True, forbid_unknown_fields=True):
    instructions: Content = None
    over: Annotated[str | list[str] | None, Meta(description="The fields or parts asked about.")] = None


class NoulQuestion(_Question, tag="noul"):
    """Yes or no."""

    criteria: dict[Literal["true", "false"], Content] | None = None


class ChoiceQuestion(_Question, tag="choice"):
    """One of several options, given as names with descriptions or null."""

    criteria: Annotated[dict[str, Content], Meta(min_length=2, max_length=MAX_ENTRIES)]


class ScoreQuestion(_Question, tag="score"):
    """A place on ordered levels."""

    criteria: Annotated[list[Content], Meta(min_length=2, max_length=MAX_LEVELS)]


class SetQuestion(_Question, tag="set"):
    """Any number of labels. Each is also answered as a noul, under `id.label`."""

    criteria: Labels
    threshold: Probability | None = None


class SpanQuestion(_Question, tag="span"):
    """Labelled stretches of the text."""

    criteria: Labels
    threshold: Probability | None = None
    head: Head | None = None


class Request(Struct):
    model: Annotated[str, Meta(description="The served name, or jev-latest.")]
    state: str | dict[str, object] | list[object]
    questions: Annotated[
        dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion | SetQuestion | SpanQuestion],
        Meta(min_length=1, max_length=MAX_QUESTIONS),
    ]


class NoulAnswer(Struct, tag_field="type", tag="noul"):
    noul: Probability


class ChoiceAnswer(Struct, tag_field="type", tag="choice"):
    choice: str
    confidence: Probability
    probabilities: dict[str, Probability]


class ScoreAnswer(Struct, tag_field="type", tag="score"):
    score: Annotated[float, Meta(description="The expected index of the level.")]
    confidence: Probability
    legend: dict[str, Content]
    probabilities: dict[str, Probability]


class Span(Struct):
    """`start` and `end` count code points."""

    label: str
    start: int
    end: int
    text: str
    probability: Probability


class Selection(Struct):
    selected: list[str]
    probabilities: dict[str, Probability]


class Usage(Struct):
    input_tokens: int
    output_tokens: int


class Response(Struct, forbid_unknown_fields=True):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage
    spans: dict[str, list[Span]] = {}
    span_heads: dict[str, Head] = {}
    sets: dict[str, Selection] = {}
    thresholds: dict[str, Probability] = {}
    x_truncated: Annotated[dict[str, int], Meta(description="Tokens cut to fit the window, by part.")] = {}


class Fault(Struct):
    loc: list[str | int]
    msg: str
    type: str


class Error(Struct):
    """`detail` is a list for the statuses 413 and 422, and a message otherwise."""

    detail: list[Fault] | str


def example(model: str) -> Json:
    team = {"billing": "charges and refunds", "shipping": "parcels"}
    return {
        "model": model,
        "state": "My card was charged twice.",
        "questions": {
            "team": {"type": "choice", "instructions": "Who should handle this?", "criteria": team}
        },
    }
