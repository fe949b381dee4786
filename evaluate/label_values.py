"""Reads one label, as JSON gives it, as people type it into a table, or as a labelling tool exports it."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from s1rt.runtime.api.files import folded
from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.batch.columns import listed
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.scoring.outcomes import Expected, MarkedSpan
from s1rt.scoring.tallies import YES
from s1rt.scoring.values import trimmed

UNKNOWN = "unknown"
"""The kind of a question that no model answered, and whose request does not say."""

_KINDS = ("choice", "noul", "score", "set", "span")
_NO = "no"
_NOULS = dict.fromkeys(("true", "yes", "t", "y", "1"), YES) | dict.fromkeys(
    ("false", "no", "f", "n", "0"), _NO
)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0*)?(?:[eE]\+?0+)?")
_LAST_TOKEN = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\]}])(\s+(?=['"{\[]))?""")
"""What may end an item in Python's spelling of a list, and the space that numpy puts in place of a comma."""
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
    keys: tuple[str, ...] = ()
    """What a request calls a score's levels, if it gives them as an object."""

    @classmethod
    def asked(cls, question: object) -> "LabelledQuestion":
        if not isinstance(question, dict) or question.get("type") not in _KINDS:
            return cls(UNKNOWN)
        criteria, keys = question.get("criteria"), []
        if question["type"] == "score" and isinstance(criteria, dict):
            keys = list(criteria)
            with contextlib.suppress(ValueError):  # levels that are named by numbers go in their order
                keys = sorted(keys, key=float)
            criteria = [criteria[key] for key in keys]
        names = tuple(map(_text, criteria)) if isinstance(criteria, dict | list) else ()
        return cls(question["type"], names, keys=tuple(keys))

    @classmethod
    def decided(cls, decision: Decision) -> "LabelledQuestion":
        if not isinstance(decision, SpanDecision):
            return cls(decision.kind, decision.names)
        assert decision.decoder
        return cls(decision.kind, decision.decoder.names, decision.text, decision.decoder.inputs)


def questions_of(decisions: Mapping[str, Decision]) -> dict[str, LabelledQuestion]:
    return {name: LabelledQuestion.decided(decision) for name, decision in decisions.items()}


Resolve = Callable[[str, Sequence[str]], str | None]
"""Takes a label and the names that it may have. Returns the one that it means, or None to leave it out."""


def option_named(label: str, names: Sequence[str]) -> str | None:
    """Find the option that a label names, whatever its case and spaces if that leaves no doubt."""
    if label in names or not names:
        return label
    for spelling in (label, _without_decimals(label)):
        if len(close := [name for name in names if folded(name) == folded(spelling)]) == 1:
            return close[0]
    return None


def expected_of(value: object, question: LabelledQuestion, resolve: Resolve) -> Expected | None:
    """Check a label against its question, or raise `LabelError`. None if it is left out."""
    is_name = isinstance(value, str) and question.names and option_named(value, question.names)
    items = [value] if is_name else _items(value)
    if question.kind == "span" or (question.kind == UNKNOWN and all(map(_span_fields, items))):
        spans = [span for item in items for span in _spans(item, question, resolve)]
        return Expected(spans=tuple(dict.fromkeys(spans)))
    if question.kind == UNKNOWN:
        return Expected()
    if question.kind == "set":
        names = (resolve(name, question.names) for item in items for name in _split(item, question))
        return Expected(tuple(dict.fromkeys(name for name in names if name is not None)))
    if len(labels := dict.fromkeys(map(_text, items))) > 1:
        raise LabelError(f"must name one option, not {listed(labels)}")
    read = {"choice": _option, "noul": _yes_or_no, "score": _level}[question.kind]
    picked = read(next(iter(labels)), question, resolve) if labels else None
    return None if picked is None else Expected((picked,))


def _items(value: object) -> list[object]:
    """List what a label holds. Label Studio wraps names in `choices`, and a number of stars in `rating`."""
    value = parsed(value)
    if isinstance(value, dict) and (wrapped := value.keys() & {"choices", "rating"}):
        return _items(value[wrapped.pop()])
    if not isinstance(value, list):
        return [value]
    return [inner for item in value for inner in (_items(item) if isinstance(item, dict) else [item])]


def _option(label: str, question: LabelledQuestion, resolve: Resolve) -> str | None:
    return resolve(label, question.names)


def _yes_or_no(label: str, question: LabelledQuestion, resolve: Resolve) -> str | None:
    return _NOULS.get(resolve(label, list(_NOULS)) or "")


def _level(label: str, question: LabelledQuestion, resolve: Resolve) -> str | None:
    """Find a level's index by its name. A number is an index only if no level is named by a number."""
    levels = {name: index for names in (question.keys, question.names) for index, name in enumerate(names)}
    if all(_whole_number(name) is None for name in levels):
        levels |= {str(index): index for index in range(len(question.names))}
    name = resolve(label, list(levels))
    return None if name is None else str(levels.get(name, _whole_number(name) or 0))


def _split(item: object, question: LabelledQuestion) -> list[str]:
    """List the names in one cell of a set's label, which may part them with any usual mark."""
    if option_named(text := _text(item), question.names) and question.names:
        return [text]
    separator = next((mark for mark in ";|#\n" if mark in text), ",")
    return [part.strip() for part in text.strip("[] ").split(separator) if part.strip()]


def _span_fields(item: object) -> Json:
    """Name a span's fields, also as doccano and spaCy give them. Empty if it is no span."""
    if isinstance(item, list | tuple) and len(item) == 3:
        return dict(zip(("start", "end", "label"), item, strict=True))
    fields = {key.removesuffix("_offset"): v for key, v in item.items()} if isinstance(item, dict) else {}
    return fields if "start" in fields else {}


def _spans(item: object, question: LabelledQuestion, resolve: Resolve) -> list[MarkedSpan]:
    """Check a span, which may have several labels, and move it to its place in the decision's text."""
    fields = _span_fields(item)
    start, end = _whole_number(fields.get("start")), _whole_number(fields.get("end"))
    if start is None or end is None or (given := fields.get("label", fields.get("labels"))) is None:
        raise LabelError(f"must be {_SPAN_FORM}")
    if end <= start:
        raise LabelError(f"has a span from {start} to {end}; its end must lie after its start")
    if question.text is not None:
        inputs = question.inputs
        name = fields.get("input", next(iter(inputs)) if len(inputs) == 1 else None)
        if (place := inputs.get("") or inputs.get(_text(name))) is None:
            raise LabelError(f'must give each span its "input", one of {listed(inputs)}')
        text = question.text[slice(*place)]
        if end > len(text):
            raise LabelError(f"has a span that ends at {end}, in a text of {len(text)} characters")
        # Label Studio writes a line break in this field as a backslash and an n.
        if fields.get("text") not in (None, found := text[start:end], found.replace("\n", "\\n")):
            raise LabelError(
                f"has the span {_shown(fields['text'])}, but from {start} to {end} the text reads "
                f"{_shown(found)}. Offsets count code points, and the end is not included"
            )
        start, end = (place[0] + offset for offset in trimmed(text, start, end))
    labels = (
        resolve(_text(label), question.names) for label in (given if isinstance(given, list) else [given])
    )
    return [MarkedSpan(start, end, label) for label in labels if label is not None]


def parsed(value: object) -> object:
    """Parse a cell that holds a list or an object, as JSON, Python or numpy spell it. Else return it."""
    if isinstance(value, str) and (text := value.strip()).startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = ast.literal_eval(_LAST_TOKEN.sub(lambda found: found[1] + "," * bool(found[2]), text))
            return json.loads(json.dumps(literal))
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
