"""Finds the labels of each row, in its `expected` or in its columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from s1rt.evaluate.label_values import UNKNOWN, LabelError, LabelledQuestion, expected_of, json_or_text
from s1rt.runtime.api.files import EXPECTED
from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.batch.columns import listed
from s1rt.runtime.batch.rows import InputRows, Row
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json
from s1rt.scoring.outcomes import Expected


@dataclass(frozen=True)
class Label:
    kind: str
    expected: Expected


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
    _kinds: dict[str, str] = field(default_factory=dict)

    def questions(self, row: Row) -> Json:
        """Return the questions that a row asks, as far as they can be read."""
        asked = self.rows.questions or (row.request.get("questions") if isinstance(row.request, dict) else {})
        return asked if isinstance(asked, dict) else {}

    def values(self, row: Row) -> Json:
        """Collect a row's labels by question, unchecked. An empty cell or a null is no label."""
        asked, given = self.questions(row), json_or_text(row.expected, "{")
        if not isinstance(given, dict):
            if len(asked) != 1 and not _is_blank(given):
                raise self._error(row, f'"{EXPECTED}" must be an object from question to answer.')
            given = dict.fromkeys(asked, given)
        if asked and (strays := [name for name in given if name not in asked]):
            fault = f"{quoted(strays[0])} has a label, but is not asked. The questions: {listed(asked)}."
            raise self._error(row, fault)
        cells = {
            name: next((row.cells[column] for column in columns if column in row.cells), None)
            for name, columns in self.columns.items()
        }
        return {name: value for name, value in (*cells.items(), *given.items()) if not _is_blank(value)}

    def labels(self, row: Row, decided: Mapping[str, LabelledQuestion]) -> dict[str, Label]:
        """Check a row's labels: against the questions as they were `decided`, or else as they are asked."""
        asked, labels = self.questions(row), {}
        for name, value in self.values(row).items():
            question = decided.get(name) or LabelledQuestion.asked(asked.get(name))
            known = self._kinds.get(name, UNKNOWN)
            if UNKNOWN not in (known, question.kind) and known != question.kind:
                fault = f"{quoted(name)} is a {question.kind} here, but a {known} in earlier rows."
                raise self._error(row, f"{fault} Give each a name of its own.")
            self._kinds[name] = question.kind if known == UNKNOWN else known
            if question.kind == UNKNOWN:  # so that a refused row still misses its label
                question = LabelledQuestion(known)
            try:
                labels[name] = Label(self._kinds[name], expected_of(value, question))
            except LabelError as error:
                raise self._error(row, f"the label of {quoted(name)} {error}.") from error
        return labels

    def kind(self, name: str) -> str:
        """Return the kind of a labelled question, from the rows so far. Only its options may vary."""
        return self._kinds[name]

    def wanted(self) -> Iterator[Row]:
        """Yield the rows that have a label, or cannot be read and so may have had one."""
        return (row for row in self.rows if _is_wanted(row, self.values(row)))

    def _error(self, row: Row, fault: str) -> S1rtError:
        return S1rtError(f"{self.name}, line {row.line}: {fault}")


@dataclass(frozen=True)
class LabelCounts:
    """What a first reading of the input shows, before any model is loaded."""

    rows: int
    wanted: int
    """The rows that `LabelledRows.wanted` yields."""
    labelled: dict[str, int]
    """The rows with a label, by question."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, input: LabelledRows, *, needs_labels: bool) -> "LabelCounts":
        """Count the rows and check their labels, so that a bad one is found in seconds."""
        rows = wanted = 0
        labelled: Counter[str] = Counter()
        blank: Counter[str] = Counter()
        for row in input.rows:
            labels = input.labels(row, {})
            rows += 1
            wanted += _is_wanted(row, labels)
            labelled.update(labels.keys())
            blank.update(name for name in input.questions(row) if name not in labels)
        if not rows:
            raise S1rtError(f"{input.name} has a header, but no rows.")
        if needs_labels and not labelled:
            raise S1rtError(
                f'{input.name} has no labels. Give each line "{EXPECTED}": {{QUESTION: ANSWER}}, or a table '
                "a column that is named after each question, or by --label."
            )
        notes = [
            f"{quoted(name)} has no label in {blank[name]:,} of its rows, which are not scored."
            + ' Write [] where the right answer is "none".' * (input.kind(name) in ("set", "span", UNKNOWN))
            for name in labelled
            if name in blank
        ]
        if labelled and (bare := [name for name in blank if name not in labelled]):
            notes.append(f"No row has a label for {listed(bare)}.")
        return cls(rows, wanted, labelled, tuple(notes))


def _is_wanted(row: Row, labels: Collection[str]) -> bool:
    return bool(labels) or isinstance(row.request, str)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
