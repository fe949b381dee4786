"""Keeps the few rows that are worth showing, of any number."""

import heapq
import json
from collections.abc import Callable

from s1rt.evaluate.results import Example, number
from s1rt.runtime.batch.rows import Row
from s1rt.scoring.outcomes import Expected, MarkedSpan, Outcome

KEPT = 10
REFUSED, NOTHING = "(refused)", "(nothing)"
_CHARACTERS = 400


class Examples:
    """The heaviest that were offered. Among equals, the earlier ones stay."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Example]] = []

    def offer(self, weight: float, row: Row, make: Callable[[], Example]) -> None:
        if len(self._heap) < KEPT:
            heapq.heappush(self._heap, (weight, -row.number, make()))
        elif weight > self._heap[0][0]:
            heapq.heapreplace(self._heap, (weight, -row.number, make()))

    def heaviest(self) -> tuple[Example, ...]:
        return tuple(example for *_, example in sorted(self._heap, reverse=True))


def example(
    row: Row,
    text: str | None,
    before: str,
    after: str,
    lost: tuple[MarkedSpan, ...] = (),
    gained: tuple[MarkedSpan, ...] = (),
) -> Example:
    """Make an example. `text` is what its spans count in; with no spans, the row's state is quoted."""
    if text is None or not (lost or gained):
        state = row.state
        whole = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
        text, lost, gained = whole[:_CHARACTERS] + "…" * (len(whole) > _CHARACTERS), (), ()
    return Example(row.line, json.loads(row.id), text, before, after, lost, gained)


def named(outcome: Outcome | Expected | None) -> str:
    """Name what was picked, or count the spans."""
    if outcome is None:
        return REFUSED
    return counted_spans(len(outcome.spans)) if outcome.spans else ", ".join(outcome.picked) or NOTHING


def described(outcome: Outcome | None) -> str:
    """Name what was picked, with its probability if it is one option."""
    if outcome is None or len(outcome.picked) != 1:
        return named(outcome)
    return f"{named(outcome)} ({number(outcome.probabilities[outcome.names.index(outcome.picked[0])])})"


def counted_spans(count: int) -> str:
    return f"{count:,} span{'s' * (count != 1)}"
