"""The bodies of the plain System One API, as the OpenAPI page shows them."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from s1rt.runtime.api.request import Content
from s1rt.runtime.api.response import ChoiceAnswer, NoulAnswer, ScoreAnswer, Usage
from s1rt.runtime.files.text import Json

Name: TypeAlias = Annotated[
    str | None, Meta(description="The served name, or jev-latest. Needed only if several are served.")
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


class Request(Struct, kw_only=True):
    model: Name = None
    state: str | dict[str, object] | list[object]
    questions: Annotated[dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion], Meta(min_length=1)]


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
