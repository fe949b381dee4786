"""Redacts and screens a text of any length. Both read all of it, or raise."""

import re
from collections.abc import Callable
from typing import cast

from s1rt.runtime.api.redaction import CanonicalText, Redaction
from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.request import text_of
from s1rt.runtime.api.types import Response, Span
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.steps import Steps
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Planner
from s1rt.scoring.values import Found

_LONGEST_PIECE = 2**17
"""Characters. A longer text, or one that a request cannot hold, is read in overlapping halves."""
_SHORTEST_PIECE = 64
_MOST_OVERLAP = 2048
"""On each side of the middle."""
_SPACE = re.compile(r"\s")


def redact(
    planner: Planner, text: str, name: str, question: Json, placeholder: str | Callable[[Span], str]
) -> Steps[Redaction]:
    """Replace every value that a question finds any part of."""
    if not isinstance(placeholder, str) and not callable(placeholder):
        raise invalid(("placeholder",), "placeholder must be a string, or a function of the span")
    canonical = CanonicalText(_checked(text))
    found = [
        Found(origin + span["start"], origin + span["end"], span["label"], span["probability"])
        for origin, response in (
            yield from _ask_of_all(planner, canonical.text, canonical.parts, name, question)
        )
        for span in response["spans"][name]
    ]
    if callable(placeholder):
        return canonical.redacted(found, placeholder)
    return canonical.redacted(found, lambda span: placeholder.replace("{label}", span["label"]))


def screen(planner: Planner, text: str, question: Json) -> Steps[float]:
    """Return the highest probability of yes that a noul gives in any window of the text; 0 if it is blank."""
    text = _checked(text)
    responses = yield from _ask_of_all(planner, text, [(0, len(text))], "screen", question)
    return max((response["answers"]["screen"]["noul"] for _, response in responses), default=0.0)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise invalid(("text",), "text must be a string")
    return text_of(text)


def _ask_of_all(
    planner: Planner, text: str, parts: list[tuple[int, int]], name: str, question: Json
) -> Steps[list[tuple[int, Response]]]:
    """Answer a question on pieces that cover these ranges of a text. Returns where each piece starts."""
    body = {"model": planner.name, "questions": {name: question | {"require_full_input": True}}}
    if not text.strip():
        planner.plan(body | {"state": "a"})  # so that a bad question fails on every text
    responses, pending = [], [*parts]
    while pending:
        start, end = pending.pop()
        if end - start > _LONGEST_PIECE:
            pending += _halves(text, start, end)
            continue
        if not (piece := text[start:end]).strip():
            continue
        try:
            plan = planner.plan(body | {"state": piece})
        except RequestError as error:
            if error.status != 413 or len(piece) <= _SHORTEST_PIECE:
                raise
            pending += _halves(text, start, end)
        else:
            responses.append((start, cast(Response, plan.respond((yield plan.trees)))))
    return responses


def _halves(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Split a range in two that overlap, and end between words where they can. The later one is first."""
    middle, overlap = (start + end) // 2, min((end - start) // 8, _MOST_OVERLAP)

    def between_words(position: int) -> int:
        space = _SPACE.search(text, position, position + overlap // 2)
        return space.start() if space else position

    return [(between_words(middle - overlap), end), (start, between_words(middle + overlap))]
