"""Vela's bodies, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.families.schemas import (
    ChoiceAnswer,
    Content,
    Name,
    NoulAnswer,
    Probability,
    ScoreAnswer,
    Usage,
)
from s1rt.runtime.families.vela.refusals import MAX_QUESTIONS
from s1rt.runtime.families.vela.request import Head
from s1rt.runtime.families.vela.system_one_request import MAX_ENTRIES, MAX_LEVELS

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
    model: Name
    state: str | dict[str, object] | list[object]
    questions: Annotated[
        dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion | SetQuestion | SpanQuestion],
        Meta(min_length=1, max_length=MAX_QUESTIONS),
    ]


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
