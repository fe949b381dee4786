"""Finds the labels of each row, in its `expected` or in its columns."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from s1rt.evaluate.label_values import (
    UNKNOWN,
    LabelError,
    LabelledQuestion,
    expected_of,
    option_named,
    parsed,
)
from s1rt.runtime.api.files import EXPECTED, folded
from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.batch.columns import ANY_LABEL, listed, with_repeats
from s1rt.runtime.batch.rows import InputRows, Row
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json
from s1rt.scoring.outcomes import Expected

_LISTED = 100
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Label:
    kind: str
    expected: Expected


def label_columns(questions: Collection[str], chosen: Sequence[str] = ()) -> dict[str, tuple[str, ...]]:
    """Name the columns that may hold each question's labels. `chosen` are the user's own, as ID=COLUMN."""
    sole = ANY_LABEL if len(questions) == 1 else ()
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


def renames_of(given: Sequence[str]) -> dict[str, str]:
    """Read the values of --map-label, by the old label as `folded` spells it."""
    if bad := [each for each in given if not all(each.rpartition("="))]:
        raise S1rtError(f"--map-label takes OLD=NEW, not {bad[0]!r}.")
    return {folded(old): new for old, _, new in (each.rpartition("=") for each in given)}


@dataclass(frozen=True)
class LabelledRows:
    rows: InputRows
    name: str
    """The input, as the user gave it."""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """From `label_columns`. Of those that the input has, the first counts."""
    renames: Mapping[str, str] = field(default_factory=dict)
    skip_unknown: bool = False
    _kinds: dict[str, str] = field(default_factory=dict)
    _skipping: set[str] = field(default_factory=set)
    """The questions whose unknown labels have been announced."""

    def questions(self, row: Row) -> Json:
        """Return the questions that a row asks, as far as they can be read."""
        asked = self.rows.questions or (row.request.get("questions") if isinstance(row.request, dict) else {})
        return asked if isinstance(asked, dict) else {}

    def values(self, row: Row) -> Json:
        """Collect a row's labels by question, unchecked. An empty cell or a null is no label."""
        asked, given = self.questions(row), parsed(row.expected)
        if not isinstance(given, dict):
            if len(asked) != 1 and not _is_blank(given):
                raise self._error(row, f'"{EXPECTED}" must be an object from question to answer.')
            given = dict.fromkeys(asked, given)
        if asked and (strays := [name for name in given if name not in asked]):
            fault = f"{quoted(strays[0])} has a label, but is not asked. The questions: {listed(asked)}."
            raise self._error(row, fault)
        cells = {}
        for name, columns in self._present.items():
            own = [cell for column in columns if not _is_blank(cell := row.cells.get(column))]
            cells[name] = own if len(own) > 1 else next(iter(own), None)
        return {name: value for name, value in (*cells.items(), *given.items()) if not _is_blank(value)}

    def labels(self, row: Row, decided: Mapping[str, LabelledQuestion]) -> dict[str, Label]:
        """Check a row's labels: against the questions as they were `decided`, or else as they are asked."""
        labels = self._labels(row, decided, unknown := _Unknown())
        if {name for name, _ in unknown.counts} - self._skipping:
            # The options of a preset are known only now. Those that rows spell out may differ from row to
            # row.
            presets = {
                n: LabelledQuestion(q.kind, q.names)
                for n, q in decided.items()
                if not self._asked(row, n).names
            }
            unknown = _Unknown()
            for each in self.rows:
                self._labels(each, presets, unknown)
            if not self.skip_unknown:
                raise S1rtError(
                    f"{self.name} has labels that name no option. {unknown} "
                    "Rename one with --map-label OLD=NEW, or leave them all out with --skip-unknown."
                )
            _log.warning("These labels name no option, and are left out. %s", unknown)
            self._skipping.update(name for name, _ in unknown.counts)
        return labels

    def _labels(
        self, row: Row, decided: Mapping[str, LabelledQuestion], unknown: "_Unknown"
    ) -> dict[str, Label]:
        def resolve(question: str, label: str, names: Sequence[str]) -> str | None:
            whole = label.removesuffix(".0")  # as a data frame writes a class's number
            label = self.renames.get(folded(label), self.renames.get(whole, label))
            if (name := option_named(label, names)) is None:
                unknown.add(question, label, names, row.line)
            return name

        labels = {}
        for name, value in self.values(row).items():
            asked = self._asked(row, name)
            question = replace(decided[name], keys=asked.keys) if name in decided else asked
            known = self._kinds.get(name, UNKNOWN)
            if UNKNOWN not in (known, question.kind) and known != question.kind:
                fault = f"{quoted(name)} is a {question.kind} here, but a {known} in earlier rows."
                raise self._error(row, f"{fault} Give each a name of its own.")
            self._kinds[name] = question.kind if known == UNKNOWN else known
            if question.kind == UNKNOWN:  # so that a refused row still misses its label
                question = LabelledQuestion(known)
            try:
                if expected := expected_of(value, question, partial(resolve, name)):
                    labels[name] = Label(self._kinds[name], expected)
            except LabelError as error:
                raise self._error(row, f"the label of {quoted(name)} {error}.") from error
        return labels

    def _asked(self, row: Row, name: str) -> LabelledQuestion:
        return LabelledQuestion.asked(self.questions(row).get(name))

    @cached_property
    def _present(self) -> dict[str, list[str]]:
        """Each question's column, and any further ones of that name."""
        kept = self.rows.kept if self.columns else ()
        return {
            name: with_repeats(kept, [c for c in own if c in kept][:1]) for name, own in self.columns.items()
        }

    def kind(self, name: str) -> str:
        """Return the kind of a labelled question, from the rows so far. Only its options may vary."""
        return self._kinds[name]

    def wanted(self) -> Iterator[Row]:
        """Yield the rows that have a label, or cannot be read and so may have had one."""
        return (row for row in self.rows if _is_wanted(row, self.values(row)))

    def _error(self, row: Row, fault: str) -> S1rtError:
        return S1rtError(f"{self.name}, line {row.line}: {fault}")


class _Unknown:
    """The labels that name no option, by question and label."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, str]]()
        self._first: dict[str, tuple[int, Sequence[str]]] = {}

    def add(self, question: str, label: str, names: Sequence[str], line: int) -> None:
        self.counts[question, label[:100]] += 1
        self._first.setdefault(question, (line, names))

    def __str__(self) -> str:
        sentences = []
        for question, (line, names) in self._first.items():
            own = [f"{quoted(label)} ({n:,})" for (q, label), n in self.counts.most_common() if q == question]
            more = f", and {len(own) - _LISTED:,} others" if len(own) > _LISTED else ""
            found = f"{quoted(question)} has {', '.join(own[:_LISTED])}{more}, first on line {line}"
            sentences.append(f"{found}; it takes {listed(names)}.")
        return " ".join(sentences)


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
            wanted += _is_wanted(row, input.values(row))
            labelled.update(labels.keys())
            blank.update(name for name in input.questions(row) if name not in labels)
        if needs_labels and not labelled:
            raise S1rtError(
                f'{input.name} has no labels. Give each line "{EXPECTED}": {{QUESTION: ANSWER}}, or a table '
                f"a column that is named after each question, or by --label. "
                f"Its columns: {listed(input.rows.names)}."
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
