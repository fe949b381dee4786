"""What `evaluate`, `compare` and `calibrate` found. The reports are made from this alone."""

import math
from dataclasses import dataclass
from typing import Literal

from s1rt.scoring.outcomes import MarkedSpan


def number(value: float | None, sign: str = "", digits: int = 3) -> str:
    """Write a number as every report does: to three significant digits, with an exponent below 0.0001.

    A count is written in full, and a dash stands for an undefined value. A `sign` of "+" marks gains.
    """
    if value is None or math.isnan(value):
        return "\u2013"
    if isinstance(value, int) or value == 0:
        return f"{int(value):,}"
    mantissa, _, exponent = f"{value:{sign}#.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa.removesuffix(".")


@dataclass(frozen=True)
class Estimate:
    value: float | None
    """None if there was nothing to measure."""
    interval: tuple[float, float] | None = None
    """At 95%."""


Metrics = dict[str, Estimate]
Verdict = Literal["better", "worse", "unclear", "same"]
Effect = Literal["broken", "fixed", "still wrong"]
"""What a change did to a labelled row."""


@dataclass(frozen=True)
class Limit:
    """A minimum or a maximum, and whether it was met. It is not met by a value that is undefined."""

    name: str
    bound: Literal["minimum", "maximum"]
    limit: float
    value: float | None
    passed: bool


@dataclass(frozen=True)
class Refusal:
    line: int
    message: str


@dataclass(frozen=True)
class Run:
    """One model's way through the rows."""

    bundle: str
    model: str
    digest: str
    backend: str
    precision: str
    hardware: str
    rows: int
    refused: int
    truncated: int
    refusals: tuple[Refusal, ...]
    """The first few."""
    load_seconds: float
    seconds: float
    """From reading the first row to deciding the last."""
    rows_per_second: float
    date: str
    """When it began, in ISO 8601."""


@dataclass(frozen=True)
class Example:
    """A mistake or a change. `before` is what was expected, or what the old model said."""

    line: int
    id: object
    text: str
    """Whole if there are spans, which count in it. Otherwise its start."""
    before: str
    after: str
    lost: tuple[MarkedSpan, ...] = ()
    gained: tuple[MarkedSpan, ...] = ()
    expected: str | None = None
    """The label of a row that changed, if it has one."""
    expected_spans: tuple[MarkedSpan, ...] = ()
    effect: Effect | None = None


@dataclass(frozen=True)
class LabelScores:
    expected: int
    answered: int
    metrics: Metrics


@dataclass(frozen=True)
class Confusion:
    unit: str
    """What is counted: rows, options or words."""
    names: tuple[str, ...]
    counts: list[list[int]]
    """[expected, answered]."""


@dataclass(frozen=True)
class Bin:
    count: int
    probability: float
    """The mean of the forecasts in this bin."""
    frequency: float
    """The share of them that came true."""


@dataclass(frozen=True)
class SweepPoint:
    threshold: float
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass(frozen=True)
class QuestionScores:
    kind: str
    rows: int
    """Those with a label for this question, refused and truncated ones included."""
    refused: int
    truncated: int
    metrics: Metrics
    labels: dict[str, LabelScores]
    confusion: Confusion
    reliability: tuple[Bin, ...]
    sweep: tuple[SweepPoint, ...]
    thresholds: tuple[float, float] | None
    """The lowest and the highest that was in use. None if the best option is always the answer."""
    mistakes: tuple[Example, ...]
    """The worst, worst first."""


@dataclass(frozen=True)
class Evaluation:
    input: str
    rows: int
    unlabelled: int
    """The rows with no label at all, which are not run."""
    refused: int
    truncated: int
    run: Run
    questions: dict[str, QuestionScores]
    notes: tuple[str, ...]
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Paired:
    """Two models' scores on the same labelled rows."""

    rows: int
    answered: int
    """The rows that at least one of the two did not refuse."""
    fixed: int
    """The rows that only the new model has right."""
    broken: int
    verdict: Verdict
    """By the interval on the difference in accuracy; for spans and sets, in F1 too."""
    old: Metrics
    new: Metrics
    difference: Metrics
    """New minus old."""


@dataclass(frozen=True)
class Movement:
    """Over the rows, of the largest change in one of a question's probabilities."""

    mean: float
    p95: float
    largest: float


@dataclass(frozen=True)
class Transition:
    old: str
    new: str
    rows: int


@dataclass(frozen=True)
class QuestionChanges:
    kind: str
    rows: int
    changed: int
    metrics: Metrics
    """`changed_fraction`."""
    movement: Movement | None
    transitions: tuple[Transition, ...]
    """The most frequent."""
    spans_lost: dict[str, int]
    spans_gained: dict[str, int]
    labelled: Paired | None
    changes: tuple[Example, ...]
    """The broken rows that moved furthest, then such fixed ones, and then the others."""


@dataclass(frozen=True)
class Comparison:
    input: str
    rows: int
    changed_rows: int
    refused: int
    """The rows that either model refused, or that cannot be read."""
    refused_by_both: int
    """These hold no decision, so they count neither as changed nor as unchanged."""
    decisions: int
    changed: int
    changed_fraction: float | None
    old: Run
    new: Run
    questions: dict[str, QuestionChanges]
    notes: tuple[str, ...]
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Fit:
    """What became of one temperature or threshold."""

    questions: tuple[str, ...]
    rows: int
    old: float | None
    """None for a threshold that differs from row to row."""
    new: float | None
    status: Literal["fitted", "advised", "kept", "declined"]
    """A threshold is only advised if the caller applies it, or gives it in the request."""
    reason: str = ""
    interval: tuple[float, float] | None = None
    misses_target: bool = False


@dataclass(frozen=True)
class CalibrationResult:
    input: str
    output: str | None
    """None if nothing was fitted or the target was missed, and so no bundle written."""
    missed_recall: float | None
    """The target, if it was missed."""
    digest: str | None
    fitting_rows: int
    held_out_rows: int
    run: Run
    temperatures: dict[str, Fit]
    thresholds: dict[str, Fit]
    held_out: dict[str, Paired]
    """By question: before and after."""
    notes: tuple[str, ...]
