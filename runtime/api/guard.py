"""Redacts and screens a text or a conversation of any length. Both read all of it, or raise."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from s1rt.runtime.api.messages import MessageText, checked_messages, put_text, texts_in
from s1rt.runtime.api.placeholders import NumberedPlaceholders, with_repeats
from s1rt.runtime.api.redaction import CanonicalText, Removal, legible
from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.request import text_of
from s1rt.runtime.api.results import Redaction, Screening
from s1rt.runtime.api.types import Span
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.steps import Steps
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import (
    Decision,
    OptionDecision,
    Plan,
    Planner,
    SpanDecision,
    WindowPlanner,
    require_finite,
)
from s1rt.scoring.values import Found

_LONGEST_PIECE = 2**17
"""Characters. A longer text, or one that a request cannot hold, is read in overlapping halves."""
_SHORTEST_PIECE = 64
_MOST_OVERLAP = 2048
"""On each side of the middle."""
_SPACE = re.compile(r"\s")
_TOKENS_AT_ONCE = 2**13
"""Pieces are run together until they have this many, so that short messages share passes."""

TextOrMessages: TypeAlias = str | Sequence[object]


@dataclass(frozen=True)
class _Piece:
    """A range of one of the texts."""

    owner: int
    start: int
    end: int


def redact(
    planner: Planner,
    given: TextOrMessages,
    name: str,
    question: Json,
    placeholder: str | Callable[[Span], str],
    numbered: bool,
) -> Steps[Redaction]:
    """Replace every value that a question finds any part of."""
    if not isinstance(placeholder, str) and not callable(placeholder):
        raise invalid(("placeholder",), "placeholder must be a string, or a function of the span")
    messages, places = _read(given)
    numbers = NumberedPlaceholders(placeholder, [place.text for place in places]) if numbered else None
    texts, found = [CanonicalText(place.text) for place in places], [list[Found[str]]() for _ in places]

    def collect(piece: _Piece, decision: Decision) -> None:
        assert isinstance(decision, SpanDecision)
        found[piece.owner] += (
            each._replace(start=piece.start + each.start, end=piece.start + each.end)
            for each in decision.reported
        )

    def plain(removal: Removal) -> str:
        return (
            placeholder(removal.span)
            if callable(placeholder)
            else placeholder.replace("{label}", removal.span["label"])
        )

    pieces = [_Piece(owner, *part) for owner, text in enumerate(texts) for part in text.parts]
    yield from _ask_of_all(planner, [text.text for text in texts], pieces, name, question, collect)
    redacted, spans = [], list[Span]()
    for place, text, own in zip(
        places, texts, with_repeats(texts, found) if numbered else found, strict=True
    ):
        removals = [each for each in text.removals(own) if not (place.is_call and each.is_field_name)]
        for span in (removal.span for removal in removals if place.path):
            span["message"], span["path"] = int(place.path[0]), [*place.path]
        spans += (removal.span for removal in removals)
        redacted.append(text.replaced(removals, numbers or plain))
        if messages and removals:
            put_text(messages, place, redacted[-1])
    return Redaction("\n".join(redacted), spans, messages, numbers)


def screen(planner: Planner, given: TextOrMessages, question: Json) -> Steps[Screening]:
    """Find the window of any text in which a noul says yes the most. With no text, the probability is 0."""
    _, places = _read(given)
    answers: list[tuple[float, _Piece, range | None]] = []

    def collect(piece: _Piece, decision: Decision) -> None:
        assert isinstance(decision, OptionDecision)
        answers.append((float(decision.probabilities[1]), piece, decision.window))

    readings = [legible(place.text) for place in places]
    texts = [text for text, _ in readings]
    pieces = [_Piece(owner, 0, len(text)) for owner, text in enumerate(texts)]
    yield from _ask_of_all(planner, texts, pieces, "screen", question, collect)
    if not answers:
        return Screening(0)
    probability, piece, window = max(answers, key=lambda answer: answer[0])
    start, end = 0, piece.end - piece.start
    if window and isinstance(planner, WindowPlanner):
        start, end = planner.characters(texts[piece.owner][piece.start : piece.end], window)
    result = Screening(probability)
    if len(origins := readings[piece.owner][1][piece.start + start : piece.start + end]):
        result.start, result.end = int(origins[0, 0]), int(origins[-1, 1])
    result.path = places[piece.owner].path
    return result


def _read(given: object) -> tuple[list[Json], list[MessageText]]:
    """Return a copy of the conversation, which for a string is empty, and the texts."""
    if isinstance(given, str):
        return [], [MessageText((), text_of(given))]
    if not isinstance(given, list | tuple):
        raise invalid(("text",), "text must be a string, or a list of chat messages")
    messages = checked_messages(given)
    return messages, list(texts_in(messages, ("messages",)))


def _ask_of_all(
    planner: Planner,
    texts: Sequence[str],
    pieces: list[_Piece],
    name: str,
    question: Json,
    collect: Callable[[_Piece, Decision], None],
) -> Steps[None]:
    """Put one question to all of these ranges of the texts, and hand over each decision."""
    body = {"model": planner.name, "questions": {name: question | {"require_full_input": True}}}
    if not any(map(str.strip, texts)):
        planner.plan(body | {"state": "a"})  # so that a bad question fails on every text
    for group in _grouped(_planned(planner, texts, pieces, body)):
        logits = iter((yield [tree for _, plan in group for tree in plan.trees]))
        for piece, plan in group:
            require_finite(own := list(islice(logits, sum(len(tree.blocks) for tree in plan.trees))))
            collect(piece, *plan.decisions(own))


def _planned(
    planner: Planner, texts: Sequence[str], pieces: list[_Piece], body: Json
) -> Iterator[tuple[_Piece, Plan]]:
    """Plan each piece that is not blank, or its halves if it is too long."""
    pending = pieces[::-1]
    while pending:
        piece = pending.pop()
        text, size = texts[piece.owner], piece.end - piece.start
        if size <= _LONGEST_PIECE:
            if not (state := text[piece.start : piece.end]).strip():
                continue
            try:
                plan = planner.plan(body | {"state": state})
            except RequestError as error:
                if error.status != 413 or size <= _SHORTEST_PIECE:
                    raise
            else:
                yield piece, plan
                continue
        pending += (_Piece(piece.owner, *half) for half in _halves(text, piece.start, piece.end))


def _grouped(planned: Iterator[tuple[_Piece, Plan]]) -> Iterator[list[tuple[_Piece, Plan]]]:
    group, tokens = [], 0
    for piece, plan in planned:
        group.append((piece, plan))
        if (tokens := tokens + sum(len(tree.prefix) for tree in plan.trees)) >= _TOKENS_AT_ONCE:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _halves(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Split a range in two that overlap, and end between words where they can. The later one is first."""
    middle, overlap = (start + end) // 2, min((end - start) // 8, _MOST_OVERLAP)

    def between_words(position: int) -> int:
        space = _SPACE.search(text, position, position + overlap // 2)
        return space.start() if space else position

    return [(between_words(middle - overlap), end), (start, between_words(middle + overlap))]
