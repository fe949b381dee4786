"""Reads a row's expected answers, as JSON gives them or as people type them into a table."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from s1rt.runtime.batch.columns import listed
from s1rt.runtime.batch.rows import InputRows, Row
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Decision, SpanDecision
from s1rt.runtime.requests.files import EXPECTED, folded
from s1rt.runtime.requests.json_checks import quoted
from s1rt.scoring.outcomes import Expected, MarkedSpan
from s1rt.scoring.tallies import YES

UNKNOWN = "unknown"
"""The kind of a question that no model answered, and whose request does not say."""

_KINDS = ("choice", "noul", "score", "set", "span")
_NO = "no"
_NOULS = dict.fromkeys(("true", "yes", "t", "y", "1"), YES) | dict.fromkeys(
    ("false", "no", "f", "n", "0"), _NO
)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0*)?")
_SPAN_FORM = 'a list of {"start": 0, "end": 4, "label": NAME}, or [] for none'


class _LabelError(ValueError):
    """Says what is wrong with a label, but not where it stands."""


@dataclass(frozen=True)
class Question:
    """What a label must fit. The request tells some of it, and a decision all."""

    kind: str
    names: tuple[str, ...] = ()
    """Empty if they are not known."""
    text: str | None = None
    inputs: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def asked(cls, question: object) -> "Question":
        if not isinstance(question, dict) or question.get("type") not in _KINDS:
            return cls(UNKNOWN)
        criteria = question.get("criteria")
        return cls(question["type"], tuple(map(_text, criteria)) if isinstance(criteria, dict | list) else ())

    @classmethod
    def decided(cls, decision: Decision) -> "Question":
        if not isinstance(decision, SpanDecision):
            return cls(decision.kind, decision.names)
        assert decision.decoder
        return cls(decision.kind, decision.decoder.names, decision.text, decision.decoder.inputs)


def label_columns(questions: Collection[str], chosen: Sequence[str] = ()) -> dict[str, tuple[str, ...]]:
    """Name the columns that may hold each question's labels. `chosen` are the user's own, as ID=COLUMN."""
    sole = ("label",) if len(questions) == 1 else ()
    columns = {name: (f"{EXPECTED}.{name}", f"{EXPECTED}_{name}", name, *sole) for name in questions}
    for choice in chosen:
        name, equals, column = choice.partition("=")
        if sole and not equals:
            (name,), column = questions, choice
        if name not in questions or not column:
            known = listed(questions) or "none, without --questions"
            raise S1rtError(f"--label takes QUESTION=COLUMN, not {choice!r}. The questions: {known}.")
        columns[name] = (column,)
    return columns


@dataclass(frozen=True)
class LabelledRows:
    rows: InputRows
    name: str
    """The input, as the user gave it."""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """From `label_columns`. Of those that a row has, the first counts."""

    def questions(self, row: Row) -> Json:
        """Return the questions that a row asks, as far as they can be read."""
        asked = self.rows.questions or (row.request.get("questions") if isinstance(row.request, dict) else {})
        return asked if isinstance(asked, dict) else {}

    def values(self, row: Row) -> Json:
        """Collect a row's labels by question, unchecked. An empty cell or a null is no label."""
        asked, given = self.questions(row), _json_or_text(row.expected, "{")
        if not isinstance(given, dict):
            if len(asked) != 1 and not _is_blank(given):
                raise self.error(row, f'"{EXPECTED}" must be an object from question to answer.')
            given = dict.fromkeys(asked, given)
        if asked and (strays := [name for name in given if name not in asked]):
            fault = f"{quoted(strays[0])} has a label, but is not asked. The questions: {listed(asked)}."
            raise self.error(row, fault)
        cells = {
            name: next((row.cells[column] for column in columns if column in row.cells), None)
            for name, columns in self.columns.items()
        }
        return {name: value for name, value in (*cells.items(), *given.items()) if not _is_blank(value)}

    def expected(self, row: Row, name: str, value: object, question: Question) -> Expected:
        """Check one label against its question."""
        try:
            return _expected(value, question)
        except _LabelError as error:
            raise self.error(row, f"the label of {quoted(name)} {error}.") from error

    def question(self, row: Row, name: str, decision: Decision | None) -> Question:
        """Describe a question by its decision or, if the row was refused, by its request."""
        return Question.decided(decision) if decision else Question.asked(self.questions(row).get(name))

    def wanted(self) -> Iterator[Row]:
        """Yield the rows that have a label, or cannot be read and so may have had one."""
        return (row for row in self.rows if _is_wanted(row, self.values(row)))

    def error(self, row: Row, fault: str) -> S1rtError:
        return S1rtError(f"{self.name}, line {row.line}: {fault}")


class Kinds(dict[str, str]):
    """The kind of each question. Rows may differ in its options, but not in its kind."""

    def settle(self, input: LabelledRows, row: Row, name: str, kind: str) -> str:
        """Note a question's kind in one row, and return the kind as far as it is known."""
        known = self.get(name, UNKNOWN)
        if UNKNOWN not in (kind, known) and kind != known:
            fault = f"{quoted(name)} is a {kind} here, but a {known} in earlier rows. Give each its own name."
            raise input.error(row, fault)
        self[name] = kind if known == UNKNOWN else known
        return self[name]


@dataclass(frozen=True)
class Survey:
    """What a first reading of the input shows, before any model is loaded."""

    rows: int
    wanted: int
    """The rows that `LabelledRows.wanted` yields."""
    labelled: dict[str, int]
    """The rows with a label, by question."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, input: LabelledRows, *, needs_labels: bool) -> "Survey":
        """Count the rows and check their labels, so that a bad one is found in seconds."""
        rows = wanted = 0
        labelled: dict[str, int] = {}
        blank: dict[str, int] = {}
        kinds = Kinds()
        for row in input.rows:
            asked, values = input.questions(row), input.values(row)
            rows += 1
            wanted += _is_wanted(row, values)
            for name, question in asked.items():
                if name in values or not needs_labels:
                    kinds.settle(input, row, name, Question.asked(question).kind)
            for name, value in values.items():
                input.expected(row, name, value, input.question(row, name, None))
                labelled[name] = labelled.get(name, 0) + 1
            for name in (name for name in asked if name not in values):
                blank[name] = blank.get(name, 0) + 1
        if not rows:
            raise S1rtError(f"{input.name} has a header, but no rows.")
        if needs_labels and not labelled:
            raise S1rtError(
                f'{input.name} has no labels. Give each line "{EXPECTED}": {{QUESTION: ANSWER}}, or a table '
                "a column that is named after each question, or by --label."
            )
        notes = [
            f"{quoted(name)} has no label in {blank[name]:,} of its rows, which are not scored."
            + ' Write [] where the right answer is "none".'
            * (kinds.get(name, UNKNOWN) in ("set", "span", UNKNOWN))
            for name in labelled
            if name in blank
        ]
        if labelled and (bare := [name for name in blank if name not in labelled]):
            notes.append(f"No row has a label for {listed(bare)}.")
        return cls(rows, wanted, labelled, tuple(notes))


def _is_wanted(row: Row, values: Json) -> bool:
    return bool(values) or isinstance(row.request, str)


def _expected(value: object, question: Question) -> Expected:
    if question.kind == "choice":
        return Expected((_name(value, question.names),))
    if question.kind == "noul":
        if (answer := _NOULS.get(folded(_without_decimals(value)))) is None:
            raise _LabelError(f"must be true or false (or yes or no, 1 or 0), not {_shown(value)}")
        return Expected((answer,))
    if question.kind == "score":
        return Expected((str(_level(value, question.names)),))
    items = _json_or_text(value, "[")
    if question.kind == "set":
        return Expected(tuple(dict.fromkeys(_name(item, question.names) for item in _split(items, question))))
    if isinstance(items, list) and (question.kind == "span" or all(isinstance(i, dict) for i in items)):
        return Expected(spans=tuple(dict.fromkeys(_span(item, question) for item in items)))
    if question.kind == "span":
        raise _LabelError(f"must be {_SPAN_FORM}")
    return Expected()


def _name(value: object, names: Sequence[str]) -> str:
    """Find the option that a value names, whatever its case and spaces if that leaves no doubt."""
    text = _text(value)
    if text in names or not names:
        return text
    for spelling in (text, _without_decimals(value)):
        if len(close := [name for name in names if folded(name) == folded(spelling)]) == 1:
            return close[0]
    raise _LabelError(f"names no option: {_shown(value)} is not one of {listed(names)}")


def _level(value: object, levels: Sequence[str]) -> int:
    if not (number := _WHOLE_NUMBER.fullmatch(_text(value).strip())):
        name = _name(value, levels)
        return levels.index(name) if levels else 0
    if levels and int(number[1]) >= len(levels):
        raise _LabelError(f"names no level: they count from 0 to {len(levels) - 1}, not to {number[1]}")
    return int(number[1])


def _split(value: object, question: Question) -> Sequence[object]:
    """List the names in a set's label. A cell may part them with semicolons, bars or commas."""
    if isinstance(value, list):
        return value
    text = _text(value)
    if folded(text) in map(folded, question.names):
        return [text]
    separator = next((mark for mark in ";|\n" if mark in text), ",")
    return [part.strip(" '\"") for part in text.strip("[] ").split(separator) if part.strip()]


def _span(item: object, question: Question) -> MarkedSpan:
    """Check a span, and move it from its input to its place in the decision's text."""
    if not isinstance(item, dict) or not all(type(item.get(key)) is int for key in ("start", "end")):
        raise _LabelError(f"must be {_SPAN_FORM}")
    start, end, label = item["start"], item["end"], _name(item.get("label"), question.names)
    if not 0 <= start < end:
        raise _LabelError(f"has a span from {start} to {end}; its end must lie after its start, from 0 on")
    if question.text is None:
        return MarkedSpan(start, end, label)
    inputs = question.inputs
    if len(inputs) > 1 and _text(item.get("input")) not in inputs:
        raise _LabelError(f'must give each span its "input", one of {listed(inputs)}')
    origin, limit = inputs[item["input"]] if len(inputs) > 1 else next(iter(inputs.values()))
    if origin + end > limit:
        raise _LabelError(f"has a span that ends at {end}, in a text of {limit - origin} characters")
    found = question.text[origin + start : origin + end]
    if item.get("text", found) != found:
        raise _LabelError(
            f"has the span {_shown(item['text'])}, but from {start} to {end} the text reads {_shown(found)}. "
            "Offsets count code points, and the end is not included"
        )
    return MarkedSpan(origin + start, origin + end, label)


def _json_or_text(value: object, opening: str) -> object:
    """Parse a cell that holds a JSON array or object. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(opening):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_decimals(value: object) -> str:
    """Spell a value, with 1 for the 1.0 that a spreadsheet or a data frame makes of it."""
    number = _WHOLE_NUMBER.fullmatch(_text(value).strip())
    return number[1] if number else _text(value)


def _shown(value: object) -> str:
    return quoted(_text(value))
