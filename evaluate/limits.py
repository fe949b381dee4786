"""Minimums and maximums on the metrics of an evaluation or a comparison."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from s1rt.evaluate.results import Evaluation, Limit, Metrics
from s1rt.runtime.batch.columns import listed
from s1rt.runtime.errors import S1rtError
from s1rt.scoring.metrics import LOSSES, OVERLAP_SHARES, SHARES

Bound: TypeAlias = Literal["minimum", "maximum"]

COUNTS = ("rows", "refused", "truncated")
METRICS = ("accuracy", *SHARES, *OVERLAP_SHARES, "roc_auc", *LOSSES, *COUNTS)


def limit_on(name: str, bound: Bound, limit: float, value: float | None) -> Limit:
    passed = value is not None and (value >= limit if bound == "minimum" else value <= limit)
    return Limit(name, bound, limit, value, passed)


@dataclass(frozen=True)
class Rule:
    """A limit as the user set it: `[QUESTION.[LABEL.]]METRIC=NUMBER`."""

    place: str
    """The question, perhaps with a label. Either may hold dots. Empty for every question."""
    metric: str
    bound: Bound
    limit: float

    @classmethod
    def parse(cls, text: str, bound: Bound) -> "Rule":
        name, _, number = text.rpartition("=")
        place, _, metric = name.strip().rpartition(".")
        limit = _float_or_nan(number)
        if not name or not 0 <= limit < math.inf:
            raise S1rtError(f"A {bound} is written as accuracy=0.9 or QUESTION.f1=0.85, not {text!r}.")
        if metric not in METRICS:
            raise S1rtError(f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
        if limit > 1 and metric not in (*COUNTS, "log_loss", "brier", "level_error"):
            raise S1rtError(f"{metric} runs from 0 to 1, so {text!r} cannot be a {bound}.")
        return cls(place, metric, bound, limit)

    @classmethod
    def parse_changes(cls, text: str) -> "Rule":
        """Read `[QUESTION=]FRACTION`. With no question, it limits the share of all decisions that change."""
        question, equals, number = text.rpartition("=")
        limit = _float_or_nan(number)
        if (equals and not question) or not 0 <= limit <= 1:
            raise S1rtError(
                f"--max-changed takes a fraction from 0 to 1, as 0.02 or QUESTION=0.01, not {text!r}."
            )
        return cls(question, "changed_fraction", "maximum", limit)

    def applied(self, place: str, value: float | None) -> Limit:
        return limit_on(f"{place}.{self.metric}" if place else self.metric, self.bound, self.limit, value)

    def require_question(self, questions: Collection[str]) -> None:
        if self.place and not any(f"{self.place}.".startswith(f"{name}.") for name in questions):
            raise S1rtError(
                f"A {self.bound} is set for {self.place!r}, but no such question has labels. "
                f"Those that do: {listed(questions)}."
            )


def check_limits(rules: Sequence[Rule], evaluation: Evaluation) -> tuple[Limit, ...]:
    """Hold the values to the rules. A rule that finds no value fails, and so do refusals that none allows."""
    allowed = any((rule.place, rule.metric, rule.bound) == ("", "refused", "maximum") for rule in rules)
    if evaluation.refused and not allowed:
        rules = [*rules, Rule("", "refused", "maximum", 0)]
    return tuple(
        rule.applied(place, value)
        for rule in rules
        for place, value in list(_values(rule, evaluation)) or [(rule.place, None)]
    )


def _values(rule: Rule, evaluation: Evaluation) -> Iterator[tuple[str, float | None]]:
    if rule.metric in COUNTS:
        owner = evaluation.questions.get(rule.place) if rule.place else evaluation
        yield rule.place, getattr(owner, rule.metric, None)
        return
    for place, metrics in _places(evaluation, with_labels=bool(rule.place)).items():
        if rule.place in ("", place) and rule.metric in metrics:
            yield place, metrics[rule.metric].value


def _places(evaluation: Evaluation, with_labels: bool) -> Mapping[str, Metrics]:
    questions = evaluation.questions.items()
    labels = {f"{name}.{label}": own.metrics for name, q in questions for label, own in q.labels.items()}
    return (labels if with_labels else {}) | {name: scores.metrics for name, scores in questions}


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
