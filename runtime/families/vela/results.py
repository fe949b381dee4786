"""What Vela's methods return, for type checkers. At run time these are plain dicts."""

from typing import Any, TypedDict

from s1rt.runtime.requests.types import Span


class Entities(TypedDict):
    entities: dict[str, list[Any]]
    """Texts, or with either flag objects of `text`, `start`, `end` and `confidence`."""


class Hallucinations(TypedDict):
    hallucinated: bool
    spans: list[Span]
    threshold: float


class Relevance(TypedDict):
    score: float
    label: str
    probabilities: dict[str, float]


class Score(TypedDict):
    id: str
    type: str
    answer: str
    probabilities: dict[str, float]
    expected_index: float
    score: float
