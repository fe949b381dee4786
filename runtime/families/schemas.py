"""The bodies of the plain System One API, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.files.text import Json

Name: TypeAlias = Annotated[str, Meta(description="The served name, or jev-latest.")]
Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Content: TypeAlias = Annotated[object, Meta(description="Text, or JSON that the model reads as text.")]
Coverage: TypeAlias = Annotated[
    Literal["complete"] | None, Meta(description="Present if the question had `require_full_input`.")
]


class _Question(Struct, tag_field="type", kw_only=True):
    instructions: Content = None
    require_full_input: Annotated[bool, Meta(description="Refuse, with 413, rather than cut text.")] = False


class NoulQuestion(_Question, tag="noul"):
    """Yes or no."""

    criteria: dict[Literal["true", "false"], Content] | None = None


class ChoiceQuestion(_Question, tag="choice"):
    """One of several options, given as names with descriptions or null."""

    criteria: dict[str, Content]


class ScoreQuestion(_Question, tag="score"):
    """A place on ordered levels."""

    criteria: list[Content]


class Request(Struct):
    model: Name
    state: str | dict[str, object] | list[object]
    questions: Annotated[dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion], Meta(min_length=1)]


class _Answer(Struct, tag_field="type", kw_only=True):
    input_coverage: Coverage = None


class NoulAnswer(_Answer, tag="noul"):
    noul: Probability


class ChoiceAnswer(_Answer, tag="choice"):
    choice: str
    confidence: Probability
    probabilities: dict[str, Probability]


class ScoreAnswer(_Answer, tag="score"):
    score: Annotated[float, Meta(description="The expected index of the level.")]
    confidence: Probability
    legend: dict[str, Content]
    probabilities: dict[str, Probability]


class Usage(Struct):
    input_tokens: int
    output_tokens: int


class Response(Struct):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage


class Error(Struct):
    detail: str


def example(model: str) -> Json:
    team = {"billing": "charges and refunds", "shipping": "parcels"}
    return {
        "model": model,
        "state": "My card was charged twice.",
        "questions": {
            "team": {"type": "choice", "instructions": "Who should handle this?", "criteria": team}
        },
    }
