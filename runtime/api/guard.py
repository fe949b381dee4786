"""Redacts and screens a text of any length. Both read all of it, or raise."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

from s1rt.runtime.api.request import text_of
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.steps import Steps
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Planner
from s1rt.runtime.requests.refusals import invalid
from s1rt.runtime.requests.texts import as_text
from s1rt.runtime.requests.types import Response, Span

_LONGEST_PIECE = 2**17
"""Characters. A longer text, or one that a request cannot hold, is read in overlapping halves."""
_SHORTEST_PIECE = 64
_MOST_OVERLAP = 2048
"""On each side of the middle."""
_SPACE = re.compile(r"\s")


@dataclass(frozen=True)
class Redaction:
    text: str
    """The text, with a placeholder for each span."""
    spans: list[Span] = field(repr=False)
    """What was replaced, in order and apart. Their offsets count in the original text."""


def redact(
    planner: Planner, text: str, name: str, question: Json, placeholder: str | Callable[[Span], str]
) -> Steps[Redaction]:
    """Replace the spans that a question finds."""
    if not isinstance(placeholder, str) and not callable(placeholder):
        raise invalid(("placeholder",), "placeholder must be a string, or a function of the span")
    found: list[Span] = []
    for origin, response in (yield from _ask_of_all(planner, text, name, question)):
        for span in response["spans"][name]:
            found.append({**span, "start": origin + span["start"], "end": origin + span["end"]})
    spans, pieces, end = _merged(text, found), list[str](), 0
    for span in spans:
        shown = placeholder(span) if callable(placeholder) else placeholder.replace("{label}", span["label"])
        pieces += text[end : span["start"]], shown
        end = span["end"]
    return Redaction("".join([*pieces, text[end:]]), spans)


def screen(planner: Planner, text: str, question: Json) -> Steps[float]:
    """Return the highest probability of yes that a noul gives in any window of the text."""
    responses = yield from _ask_of_all(planner, text, "screen", question)
    if not responses:
        raise invalid(("text",), "text must not be empty or whitespace")
    return max(response["answers"]["screen"]["noul"] for _, response in responses)


def _ask_of_all(planner: Planner, text: str, name: str, question: Json) -> Steps[list[tuple[int, Response]]]:
    """Answer a question on pieces that cover all but the blank text. Returns where each piece starts."""
    if not isinstance(text, str):
        raise invalid(("text",), "text must be a string")
    text, questions = text_of(text), {name: question | {"require_full_input": True}}
    responses, pending = [], [(0, len(text))]
    while pending:
        start, end = pending.pop()
        if end - start > _LONGEST_PIECE:
            pending += _halves(text, start, end)
            continue
        if not (piece := text[start:end]).strip():
            continue
        try:
            plan = planner.plan({"model": planner.name, "state": as_text(piece), "questions": questions})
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


def _merged(text: str, spans: Iterable[Span]) -> list[Span]:
    """Join spans that overlap into one, which has the label and probability of the most probable."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span["start"]):
        if merged and span["start"] < merged[-1]["end"]:
            last = merged.pop()
            surest = max(last, span, key=lambda each: each["probability"])
            span = {**surest, "start": last["start"], "end": max(last["end"], span["end"])}
        merged.append(span)
    return [{**span, "text": text[span["start"] : span["end"]]} for span in merged]
