"""Vela's bodies, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.api.request import Content
from s1rt.runtime.api.response import ChoiceAnswer, Coverage, NoulAnswer, Probability, ScoreAnswer, Usage
from s1rt.runtime.families.schemas import Name
from s1rt.runtime.families.vela.noul_windows import DEFAULT_WINDOW, SMALLEST_WINDOW
from s1rt.runtime.families.vela.refusals import MAX_QUESTIONS
from s1rt.runtime.families.vela.request import Head
from s1rt.runtime.families.vela.system_one_request import MAX_ENTRIES, MAX_LEVELS
from s1rt.runtime.requests.refusals import Overflow

Labels: TypeAlias = Annotated[dict[str, Content], Meta(min_length=1, max_length=MAX_ENTRIES)]


class _Question(Struct, tag_field="type", kw_only=True, forbid_unknown_fields=True):
    instructions: Content = None
    over: Annotated[str | list[str] | None, Meta(description="The fields or parts asked about.")] = None
    require_full_input: Annotated[bool, Meta(description="Refuse, with 413, rather than cut text.")] = False
    overflow: Annotated[Overflow, Meta(description="For text that does not fit. `window` is for nouls.")] = (
        "error"
    )


class NoulQuestion(_Question, tag="noul"):
    """Yes or no."""

    criteria: dict[Literal["true", "false"], Content] | None = None
    x_window_tokens: Annotated[int, Meta(ge=SMALLEST_WINDOW)] = DEFAULT_WINDOW


class ChoiceQuestion(_Question, tag="choice"):
    """One of several options, given as names with descriptions or null."""

    criteria: Annotated[dict[str, Content], Meta(min_length=2, max_length=MAX_ENTRIES)]


class ScoreQuestion(_Question, tag="score"):
    """A place on ordered levels. Give `criteria`, or a `preset`, which also implies the `type`."""

    criteria: Annotated[list[Content], Meta(min_length=2, max_length=MAX_LEVELS)] | None = None
    preset: Literal["relevance"] | None = None


class SetQuestion(_Question, tag="set"):
    """Any number of labels. Each is also answered as a noul, under `id.label`."""

    criteria: Labels
    threshold: Probability | None = None


class SpanQuestion(_Question, tag="span"):
    """Labelled stretches of the text. Give `criteria`, or a `preset` and perhaps a list of its labels."""

    criteria: Labels | list[str] | None = None
    preset: Literal["pii", "halu"] | None = None
    threshold: Probability | None = None
    head: Head | None = None


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    model: Name = None
    state: Annotated[
        str | dict[str, object] | list[object],
        Meta(description="A string is text, and is never parsed."),
    ]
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
    input: Annotated[str | None, Meta(description="The named text that the offsets count in.")] = None


class SpanInputs(Struct):
    """The state's keys in which spans were looked for, and the others."""

    part: str
    read: list[str]
    left: list[str]
    parsed: bool


class Selection(Struct):
    selected: list[str]
    probabilities: dict[str, Probability]
    input_coverage: Coverage = None


class Response(Struct, forbid_unknown_fields=True):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage
    spans: dict[str, list[Span]] = {}
    span_heads: dict[str, Head] = {}
    sets: dict[str, Selection] = {}
    thresholds: dict[str, Probability] = {}
    x_truncated: Annotated[dict[str, int], Meta(description="Tokens cut to fit the window, by part.")] = {}
    x_span_inputs: dict[str, SpanInputs] = {}
    x_windows: Annotated[dict[str, int], Meta(description="The windows that each noul read.")] = {}
