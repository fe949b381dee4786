"""Finds what two models decide differently on the same rows. One is in memory at a time."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from s1rt.evaluate.deciding import DecidedRow, Progress, TemporaryList, outcome_of, run_rows
from s1rt.evaluate.examples import KEPT, Examples, described, example, named
from s1rt.evaluate.intervals import wilson
from s1rt.evaluate.label_values import LabelledQuestion, questions_of
from s1rt.evaluate.labels import Label, LabelCounts, LabelledRows
from s1rt.evaluate.ledger import Ledger, judged_metrics, paired
from s1rt.evaluate.limits import Rule, limit_on
from s1rt.evaluate.results import Comparison, Effect, Limit, Movement, QuestionChanges, Run, Transition
from s1rt.runtime.batch.columns import listed
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json
from s1rt.runtime.loading import open_planner
from s1rt.scoring.outcomes import Difference, Outcome, difference
from s1rt.scoring.tallies import tally

_log = logging.getLogger("s1rt")


@dataclass(frozen=True, eq=False)
class _RowResult:
    """What one model said of one row, by question. All are empty if it refused, but for the labels."""

    questions: dict[str, LabelledQuestion]
    outcomes: dict[str, Outcome]
    labels: dict[str, Label]


def compare(
    old: ModelChoice,
    new: ModelChoice,
    input: LabelledRows,
    progress: Callable[[str], AbstractContextManager[Progress]],
    max_changed: Sequence[Rule] = (),
    max_accuracy_loss: float | None = None,
    max_refused: float = 0,
    old_questions: Json | None = None,
) -> Comparison:
    """Run each model on every row, and compare. `progress` is entered for each side, with its name.

    `old_questions` are put to the old model in place of those of the same names.
    """
    for choice in (old, new):
        open_planner(Bundle.open(choice.bundle), **choice.options)
    counts = LabelCounts.of(input, needs_labels=max_accuracy_loss is not None)
    _require_asked("--max-changed", {rule.place for rule in max_changed if rule.place}, input)
    _require_asked("--old-questions", set(old_questions or ()), input)

    def as_asked(row: Row, own: Json | None) -> Row:
        if not (own and isinstance(row.request, dict) and (asked := input.questions(row))):
            return row
        return replace(row, request=row.request | {"questions": {n: own.get(n, q) for n, q in asked.items()}})

    def record(
        side: str, choice: ModelChoice, answers: TemporaryList[_RowResult], own: Json | None = None
    ) -> Run:
        _log.info("%s model: %s.", side, choice.bundle)
        with progress(side) as show:
            rows = (as_asked(row, own) for row in input.rows)
            return run_rows(
                choice, rows, counts.rows, lambda each: answers.add(_row_result(input, each)), show
            )

    cards: dict[str, _QuestionTally] = defaultdict(_QuestionTally)
    changed_rows = refused = refused_by_both = 0
    with TemporaryList[_RowResult]() as before, TemporaryList[_RowResult]() as after:
        new_run = record("New", new, after)  # first, as it is the one more likely to fail
        old_run = record("Old", old, before, old_questions)
        for row, was, now in zip(input.rows, before, after, strict=True):
            changed_rows += _add_row(cards, row, was, now)
            refused += not (was.outcomes and now.outcomes)
            refused_by_both += not (was.outcomes or now.outcomes)

    questions = {name: card.changes() for name, card in cards.items()}
    decisions, changed = sum(q.rows for q in questions.values()), sum(q.changed for q in questions.values())
    comparison = Comparison(
        input=input.name,
        rows=counts.rows,
        changed_rows=changed_rows,
        refused=refused,
        refused_by_both=refused_by_both,
        decisions=decisions,
        changed=changed,
        changed_fraction=changed / decisions if decisions else None,
        old=old_run,
        new=new_run,
        questions=questions,
        notes=counts.notes,
    )
    limits = [*_limits(comparison, input, max_changed, max_accuracy_loss)]
    limits += [limit_on("refused", "maximum", max_refused, refused)] if refused or max_refused else []
    return replace(comparison, limits=tuple(limits))


def _require_asked(option: str, names: set[str], input: LabelledRows) -> None:
    asked = {name: None for row in input.rows for name in input.questions(row)} if names else {}
    if unknown := names.difference(asked):
        raise S1rtError(
            f"{option} is set for {listed(sorted(unknown))}, which no row asks. "
            f"The questions: {listed(asked) or 'none'}."
        )


def _row_result(input: LabelledRows, answer: DecidedRow) -> _RowResult:
    decisions = answer.decisions()
    questions, outcomes = questions_of(decisions), {name: outcome_of(d) for name, d in decisions.items()}
    return _RowResult(questions, outcomes, input.labels(answer.row, questions))


def _add_row(cards: Mapping[str, "_QuestionTally"], row: Row, was: _RowResult, now: _RowResult) -> bool:
    """Give each question's card its part of a row, and say whether any decision changed."""
    changed, labels = False, (was if was.outcomes else now).labels
    for name, question in (was.questions | now.questions).items():
        changed |= cards[name].add(
            row, question, was.outcomes.get(name), now.outcomes.get(name), labels.get(name)
        )
    for name, label in labels.items():
        cards[name].score(label, was.outcomes.get(name), now.outcomes.get(name))
    return changed


def _limits(
    found: Comparison, input: LabelledRows, max_changed: Sequence[Rule], max_loss: float | None
) -> Iterator[Limit]:
    shares = {name: q.metrics["changed_fraction"].value for name, q in found.questions.items()}
    for rule in max_changed:
        yield rule.applied(rule.place, shares.get(rule.place) if rule.place else found.changed_fraction)
    for name, question in found.questions.items():
        if max_loss is None or not (pair := question.labelled):
            continue
        for metric in judged_metrics(input.kind(name)):
            # F1 is undefined where nothing is expected or answered, and accuracy then says it all.
            if (gain := pair.difference[metric].value) is not None:
                # The rounding keeps a loss of exactly the limit from exceeding it in the last bit.
                loss = round(0 - gain, 12) if pair.answered else None
                yield limit_on(f"{name}.{metric}_loss", "maximum", max_loss, loss)


def _effect(label: Label, old: Outcome | None, new: Outcome | None) -> Effect:
    """Judge a decision that changed, and so is right on one side at most."""
    was_right, is_right = (tally(label.kind, label.expected, side).right for side in (old, new))
    return "broken" if was_right else "fixed" if is_right else "still wrong"


class _QuestionTally:
    """Collects the changes of one question."""

    def __init__(self) -> None:
        self._rows = self._changed = 0
        self._kinds: set[str] = set()
        self._labelled_kind = ""
        self._movements = array("d")
        self._transitions: Counter[tuple[str, str]] = Counter()
        self._lost: Counter[str] = Counter()
        self._gained: Counter[str] = Counter()
        self._examples = {effect: Examples() for effect in (*get_args(Effect), None)}
        self._old, self._new = Ledger(), Ledger()

    def add(
        self,
        row: Row,
        question: LabelledQuestion,
        old: Outcome | None,
        new: Outcome | None,
        label: Label | None,
    ) -> bool:
        """Say whether a decision changed. It did if one side refused the row."""
        found = difference(old, new) if old and new else Difference(changed=True, movement=None)
        self._rows += 1
        self._kinds.add(question.kind)
        if found.movement is not None:
            self._movements.append(found.movement)
        if found.changed:
            self._changed += 1
            self._lost.update(span.label for span in found.lost)
            self._gained.update(span.label for span in found.gained)
            if not (found.lost or found.gained):
                self._transitions[named(old), named(new)] += 1
            change = example(row, question.text, described(old), described(new), found.lost, found.gained)
            if label:
                effect, expected = _effect(label, old, new), label.expected
                change = replace(
                    change, expected=named(expected), expected_spans=expected.spans, effect=effect
                )
            self._examples[change.effect].offer(found.movement or 0.0, row, lambda: change)
        return found.changed

    def score(self, label: Label, old: Outcome | None, new: Outcome | None) -> None:
        self._labelled_kind = label.kind
        self._old.add(tally(label.kind, label.expected, old))
        self._new.add(tally(label.kind, label.expected, new))

    def changes(self) -> QuestionChanges:
        moved = np.asarray(self._movements)
        return QuestionChanges(
            kind=" or ".join(sorted(self._kinds)) or self._labelled_kind,
            rows=self._rows,
            changed=self._changed,
            metrics={"changed_fraction": wilson(self._changed / max(self._rows, 1), self._rows)},
            movement=Movement(float(moved.mean()), *np.quantile(moved, [0.95, 1]).tolist())
            if moved.size
            else None,
            transitions=tuple(Transition(*pair, rows) for pair, rows in self._transitions.most_common(KEPT)),
            spans_lost=dict(self._lost.most_common()),
            spans_gained=dict(self._gained.most_common()),
            labelled=paired(self._labelled_kind, self._old, self._new) if len(self._old) else None,
            changes=tuple(each for kept in self._examples.values() for each in kept.heaviest()),
        )
