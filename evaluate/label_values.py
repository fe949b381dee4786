"""Reads one label, as JSON gives it or as people type it into a table."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from s1rt.runtime.api.files import folded
from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.batch.columns import listed
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.scoring.outcomes import Expected, MarkedSpan
from s1rt.scoring.tallies import YES

UNKNOWN = "unknown"
"""The kind of a question that no model answered, and whose request does not say."""

_KINDS = ("choice", "noul", "score", "set", "span")
_NO = "no"
_NOULS = dict.fromkeys(("true", "yes", "t", "y", "1"), YES) | dict.fromkeys(
    ("false", "no", "f", "n", "0"), _NO
)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0*)?(?:[eE]\+?0+)?")
_SPAN_FORM = 'a list of {"start": 0, "end": 4, "label": NAME}, or [] for none'


class LabelError(ValueError):
    """Says what is wrong with a label, but not where it stands."""


@dataclass(frozen=True)
class LabelledQuestion:
    """What a label must fit. The request tells some of it, and a decision all."""

    kind: str
    names: tuple[str, ...] = ()
    """Empty if they are not known."""
    text: str | None = None
    inputs: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def asked(cls, question: object) -> "LabelledQuestion":
        if not isinstance(question, dict) or question.get("type") not in _KINDS:
            return cls(UNKNOWN)
        criteria = question.get("criteria")
        if question["type"] == "score" and isinstance(criteria, dict):
            keys = list(criteria)
            with contextlib.suppress(ValueError):  # levels that are named by numbers go in their order
                keys = sorted(keys, key=float)
            criteria = [criteria[key] for key in keys]
        return cls(question["type"], tuple(map(_text, criteria)) if isinstance(criteria, dict | list) else ())

    @classmethod
    def decided(cls, decision: Decision) -> "LabelledQuestion":
        if not isinstance(decision, SpanDecision):
            return cls(decision.kind, decision.names)
        assert decision.decoder
        return cls(decision.kind, decision.decoder.names, decision.text, decision.decoder.inputs)


def questions_of(decisions: Mapping[str, Decision]) -> dict[str, LabelledQuestion]:
    return {name: LabelledQuestion.decided(decision) for name, decision in decisions.items()}


def expected_of(value: object, question: LabelledQuestion) -> Expected:
    """Check a label against its question, or raise `LabelError`."""
    if question.kind == "choice":
        return Expected((_name(value, question.names),))
    if question.kind == "noul":
        if (answer := _NOULS.get(folded(_without_decimals(value)))) is None:
            raise LabelError(f"must be true or false (or yes or no, 1 or 0), not {_shown(value)}")
        return Expected((answer,))
    if question.kind == "score":
        return Expected((str(_level(value, question.names)),))
    items = json_or_text(value, "[")
    if question.kind == "set":
        return Expected(tuple(dict.fromkeys(_name(item, question.names) for item in _split(items, question))))
    if isinstance(items, list) and (question.kind == "span" or all(isinstance(i, dict) for i in items)):
        return Expected(spans=tuple(dict.fromkeys(_span(item, question) for item in items)))
    if question.kind == "span":
        raise LabelError(f"must be {_SPAN_FORM}")
    return Expected()


def _name(value: object, names: Sequence[str]) -> str:
    """Find the option that a value names, whatever its case and spaces if that leaves no doubt."""
    text = _text(value)
    if text in names or not names:
        return text
    for spelling in (text, _without_decimals(value)):
        if len(close := [name for name in names if folded(name) == folded(spelling)]) == 1:
            return close[0]
    raise LabelError(f"names no option: {_shown(value)} is not one of {listed(names)}")


def _level(value: object, levels: Sequence[str]) -> int:
    """Read a level's index, or find it by the level's text."""
    if (index := _whole_number(value)) is None:
        name = _name(value, levels)
        return levels.index(name) if levels else 0
    if levels and index >= len(levels):
        raise LabelError(f"names no level: they count from 0 to {len(levels) - 1}, not to {index}")
    return index


def _split(value: object, question: LabelledQuestion) -> Sequence[object]:
    """List the names in a set's label. A cell may part them with semicolons, bars or commas."""
    if isinstance(value, list):
        return value
    text = _text(value)
    if folded(text) in map(folded, question.names):
        return [text]
    separator = next((mark for mark in ";|\n" if mark in text), ",")
    return [part.strip(" '\"") for part in text.strip("[] ").split(separator) if part.strip()]


def _span(item: object, question: LabelledQuestion) -> MarkedSpan:
    """Check a span, and move it from its input to its place in the decision's text."""
    fields = item if isinstance(item, dict) else {}
    start, end = _whole_number(fields.get("start")), _whole_number(fields.get("end"))
    if start is None or end is None or "label" not in fields:
        raise LabelError(f"must be {_SPAN_FORM}")
    label = _name(fields["label"], question.names)
    if end <= start:
        raise LabelError(f"has a span from {start} to {end}; its end must lie after its start")
    if question.text is None:
        return MarkedSpan(start, end, label)
    inputs = question.inputs
    name = fields.get("input", next(iter(inputs)) if len(inputs) == 1 else None)
    if (place := inputs.get("") or inputs.get(_text(name))) is None:
        raise LabelError(f'must give each span its "input", one of {listed(inputs)}')
    origin, limit = place
    if origin + end > limit:
        raise LabelError(f"has a span that ends at {end}, in a text of {limit - origin} characters")
    found = question.text[origin + start : origin + end]
    if fields.get("text", found) != found:
        raise LabelError(
            f"has the span {_shown(fields['text'])}, but from {start} to {end} the text reads "
            f"{_shown(found)}. Offsets count code points, and the end is not included"
        )
    return MarkedSpan(origin + start, origin + end, label)


def json_or_text(value: object, opening: str) -> object:
    """Parse a cell that holds a JSON array or object. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(opening):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _whole_number(value: object) -> int | None:
    """Read 1, "1", or the 1.0 that a spreadsheet or a data frame makes of it."""
    number = _WHOLE_NUMBER.fullmatch(_text(value).strip())
    return int(number[1]) if number else None


def _without_decimals(value: object) -> str:
    return _text(value if (number := _whole_number(value)) is None else number)


def _shown(value: object) -> str:
    return quoted(_text(value))
