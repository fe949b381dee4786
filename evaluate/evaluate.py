"""Scores a model against labelled rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from s1rt.evaluate.deciding import DecidedRow, Progress, run_rows
from s1rt.evaluate.label_values import questions_of
from s1rt.evaluate.labels import LabelCounts, LabelledRows
from s1rt.evaluate.limits import Rule, check_limits
from s1rt.evaluate.results import Evaluation
from s1rt.evaluate.scorecard import Scorecard
from s1rt.runtime.batch.model_choice import ModelChoice


def evaluate(
    choice: ModelChoice, input: LabelledRows, rules: Sequence[Rule], progress: Progress
) -> Evaluation:
    counts = LabelCounts.of(input, needs_labels=True)
    for rule in rules:
        rule.require_question(counts.labelled)
    cards: dict[str, Scorecard] = defaultdict(Scorecard)

    def score(answer: DecidedRow) -> None:
        row, decisions = answer.row, answer.decisions()
        for name, label in input.labels(row, questions_of(decisions)).items():
            cards[name].add(row, label.kind, label.expected, decisions.get(name), answer.truncated)

    run = run_rows(choice, input.wanted(), counts.wanted, score, progress)
    evaluation = Evaluation(
        input=input.name,
        rows=counts.rows,
        unlabelled=counts.rows - counts.wanted,
        refused=run.refused,
        truncated=run.truncated,
        run=run,
        questions={name: card.scores(input.kind(name)) for name, card in cards.items()},
        notes=counts.notes,
    )
    return replace(evaluation, limits=check_limits(rules, evaluation))
