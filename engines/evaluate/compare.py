"""Finds what two models decide differently on the same rows. One is in memory at a time."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from s1rt.engines.evaluate.deciding import Answer, Progress, Spool, outcome_of, run_rows
from s1rt.engines.evaluate.examples import KEPT, Examples, described, example, named
from s1rt.engines.evaluate.intervals import wilson
from s1rt.engines.evaluate.labels import Kinds, LabelledRows, Question, Survey
from s1rt.engines.evaluate.ledger import Ledger, paired
from s1rt.engines.evaluate.limits import limit_on
from s1rt.engines.evaluate.results import Comparison, Limit, Movement, QuestionChanges, Run, Transition
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.loading import open_planner
from s1rt.scoring.differences import Difference, difference
from s1rt.scoring.outcomes import Expected, Outcome
from s1rt.scoring.tallies import tally


@dataclass(frozen=True, eq=False)
class _Said:
    """What one model said of one question."""

    question: Question
    outcome: Outcome


_Spooled = Spool[dict[str, _Said]]


def compare(
    old: ModelChoice,
    new: ModelChoice,
    input: LabelledRows,
    progress: Callable[[str], AbstractContextManager[Progress]],
    max_changed: float | None = None,
    max_accuracy_loss: float | None = None,
) -> Comparison:
    """Run each model on every row, and compare. `progress` is entered for each side, with its name."""
    for choice in (old, new):
        open_planner(Bundle.open(choice.bundle), **choice.options)
    survey = Survey.of(input, needs_labels=max_accuracy_loss is not None)

    def record(side: str, choice: ModelChoice, spool: _Spooled) -> Run:
        with progress(side) as show:
            return run_rows(choice, input.rows, survey.rows, lambda answer: spool.add(_said(answer)), show)

    changes = _Changes(input)
    with _Spooled() as before, _Spooled() as after:
        new_run = record("New", new, after)  # first, as it is the one more likely to fail
        old_run = record("Old", old, before)
        for row, was, now in zip(input.rows, before, after, strict=True):
            changes.add(row, was, now)

    questions = {name: card.changes(changes.kinds[name]) for name, card in changes.cards.items()}
    decisions, changed = sum(q.rows for q in questions.values()), sum(q.changed for q in questions.values())
    comparison = Comparison(
        input=input.name,
        rows=survey.rows,
        changed_rows=changes.changed_rows,
        refused_by_both=changes.refused_by_both,
        decisions=decisions,
        changed=changed,
        changed_fraction=changed / decisions if decisions else None,
        old=old_run,
        new=new_run,
        questions=questions,
        notes=survey.notes,
    )
    return replace(comparison, limits=tuple(_limits(comparison, max_changed, max_accuracy_loss)))


def _said(answer: Answer) -> dict[str, _Said]:
    return {name: _Said(Question.decided(d), outcome_of(d)) for name, d in answer.decisions().items()}


def _limits(found: Comparison, max_changed: float | None, max_loss: float | None) -> Iterator[Limit]:
    if max_changed is not None:
        yield limit_on("changed_fraction", "maximum", max_changed, found.changed_fraction)
    for name, question in found.questions.items():
        if max_loss is not None and (pair := question.labelled):
            yield limit_on(
                f"{name}.accuracy_loss", "maximum", max_loss, (pair.broken - pair.fixed) / pair.rows
            )


class _Card:
    """Collects the changes of one question."""

    def __init__(self) -> None:
        self._rows = self._changed = 0
        self._movements = array("d")
        self._transitions: Counter[tuple[str, str]] = Counter()
        self._lost: Counter[str] = Counter()
        self._gained: Counter[str] = Counter()
        self._examples = Examples()
        self._old, self._new = Ledger(), Ledger()

    def add(self, row: Row, question: Question, old: Outcome | None, new: Outcome | None) -> bool:
        """Say whether a decision changed. It did if one side refused the row."""
        found = difference(old, new) if old and new else Difference(changed=True, movement=None)
        self._rows += 1
        if found.movement is not None:
            self._movements.append(found.movement)
        if found.changed:
            self._changed += 1
            self._lost.update(span.label for span in found.lost)
            self._gained.update(span.label for span in found.gained)
            if not (found.lost or found.gained):
                self._transitions[named(old), named(new)] += 1
            self._examples.offer(
                found.movement or 0.0,
                row,
                lambda: example(row, question.text, described(old), described(new), found.lost, found.gained),
            )
        return found.changed

    def score(self, kind: str, expected: Expected, old: Outcome | None, new: Outcome | None) -> None:
        self._old.add(tally(kind, expected, old))
        self._new.add(tally(kind, expected, new))

    def changes(self, kind: str) -> QuestionChanges:
        moved = np.asarray(self._movements)
        return QuestionChanges(
            kind=kind,
            rows=self._rows,
            changed=self._changed,
            metrics={"changed_fraction": wilson(self._changed / max(self._rows, 1), self._rows)},
            movement=Movement(float(moved.mean()), *np.quantile(moved, [0.95, 1]).tolist())
            if moved.size
            else None,
            transitions=tuple(Transition(*pair, rows) for pair, rows in self._transitions.most_common(KEPT)),
            spans_lost=dict(self._lost.most_common()),
            spans_gained=dict(self._gained.most_common()),
            labelled=paired(kind, self._old, self._new) if len(self._old) else None,
            changes=self._examples.heaviest(),
        )


class _Changes:
    """Collects the changes of all questions."""

    def __init__(self, input: LabelledRows) -> None:
        self._input = input
        self.cards: dict[str, _Card] = defaultdict(_Card)
        self.kinds = Kinds()
        self.changed_rows = self.refused_by_both = 0

    def add(self, row: Row, was: dict[str, _Said], now: dict[str, _Said]) -> None:
        input, labels, said, changed = self._input, self._input.values(row), now | was, False
        for name in dict.fromkeys([*said, *labels]):
            question = said[name].question if name in said else input.question(row, name, None)
            kind = self.kinds.settle(input, row, name, question.kind)
            old, new = (side[name].outcome if name in side else None for side in (was, now))
            if name in said:
                changed |= self.cards[name].add(row, question, old, new)
            if name in labels:
                self.cards[name].score(kind, input.expected(row, name, labels[name], question), old, new)
        self.changed_rows += changed
        self.refused_by_both += not said
