"""Decider's bodies, as the OpenAPI page shows them."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from s1rt.runtime.api import response
from s1rt.runtime.api.request import Content
from s1rt.runtime.api.response import Probability, Usage
from s1rt.runtime.families.decider.config import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS


class _Question(Struct, tag_field="type", kw_only=True):
    instructions: Content = None
    require_full_input: Annotated[bool, Meta(description="Refuse the request rather than cut its state.")] = (
        False
    )


class NoulQuestion(_Question, tag="noul"):
    """Yes or no. It needs instructions or criteria."""

    criteria: dict[Literal["true", "false"], Content] | None = None


class ChoiceQuestion(_Question, tag="choice"):
    """One of several options, given as names with descriptions or null."""

    criteria: Annotated[dict[str, Content], Meta(min_length=2, max_length=MAX_OPTIONS)]


class ScoreQuestion(_Question, tag="score"):
    """A place on ordered levels."""

    criteria: Annotated[list[Content], Meta(min_length=2, max_length=MAX_LEVELS)]
    isolated: Annotated[bool, Meta(description="False shows the model all levels at once.")] = True


class Request(Struct):
    state: Content
    questions: Annotated[
        dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion], Meta(min_length=1, max_length=MAX_QUESTIONS)
    ]
    model: str | None = None
    independent: Annotated[bool, Meta(description="False puts all questions into one prompt.")] = True


class ChoiceAnswer(response.ChoiceAnswer, tag="choice"):
    x_p_max: Probability
    certainty: Probability


class ScoreAnswer(response.ScoreAnswer, tag="score"):
    x_p_max: Probability
    certainty: Probability
    level_fit: Annotated[dict[str, Probability], Meta(description="Of each isolated level.")] | UnsetType = (
        UNSET
    )
    fit_mass: (
        Annotated[float, Meta(description="Their sum: near 1 if exactly one level fits.")] | UnsetType
    ) = UNSET


class Response(Struct):
    model: str
    answers: dict[str, response.NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage
    x_truncated: (
        Annotated[dict[str, int], Meta(description="The tokens that were cut from the state.")] | UnsetType
    ) = UNSET
