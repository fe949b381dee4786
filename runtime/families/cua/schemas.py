"""Cua-S1's bodies, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.api.response import Coverage, Probability, Usage
from s1rt.runtime.families.cua.request import MAX_IMAGE_QUESTIONS, MAX_OPTIONS, MAX_TEXT_QUESTIONS
from s1rt.runtime.families.schemas import Name

Content: TypeAlias = str | dict[str, object] | list[object]


class Question(Struct):
    """`instructions` is the goal. An option whose label is null is shown as its key."""

    type: Literal["choice"]
    instructions: Content | None
    criteria: Annotated[dict[str, Content | None], Meta(min_length=1, max_length=MAX_OPTIONS)]
    require_full_input: bool = False


class TextRequest(Struct, kw_only=True):
    model: Name = None
    state: Content
    questions: Annotated[dict[str, Question], Meta(min_length=1, max_length=MAX_TEXT_QUESTIONS)]


class Screenshot(Struct, forbid_unknown_fields=True):
    image: Annotated[str, Meta(pattern="^data:image/(png|jpeg);base64,")]


class ImageRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    model: Name = None
    state: Screenshot
    questions: Annotated[dict[str, Question], Meta(min_length=1, max_length=MAX_IMAGE_QUESTIONS)]


class Answer(Struct, forbid_unknown_fields=True):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, Probability]
    confidence: Probability
    input_coverage: Coverage = None


class Response(Struct, forbid_unknown_fields=True):
    model: str
    answers: dict[str, Answer]
    usage: Usage
