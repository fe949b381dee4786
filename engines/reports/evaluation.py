"""What the reports of `eval`, `compare` and `calibrate` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass

import msgspec

from s1rt.engines.reports.document import HEADER, PAGE, Cell, Document, Table, TestCase
from s1rt.engines.reports.text import counted, duration
from s1rt.evaluate.results import Confusion, Estimate, Example, Limit, Paired, Run, number
from s1rt.runtime.files.text import Json

_INTERVALS = "Figures beside a value are 95% intervals. A dash marks what is undefined on these rows."


@dataclass(frozen=True)
class Axis:
    """Runs from its first tick to its last."""

    ticks: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)
    scale: Callable[[float], float] = float

    def position(self, value: float) -> float:
        """Place a value, from 0 to 1. One that lies beyond an end stands at that end."""
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return min(max((self.scale(value) - low) / (high - low), 0.0), 1.0)


@dataclass(frozen=True)
class Plot:
    """Lines whose heights run from 0 to 1."""

    title: str
    x_label: str
    lines: dict[str, list[tuple[float, float]]]
    counts: Sequence[int] = ()
    """The forecasts behind each point, if this is a reliability diagram."""
    x: Axis = Axis()
    in_use: tuple[float, float] | None = None
    """The range of thresholds to mark."""
    table: Table | None = None
    """The same figures, to read exactly."""


@dataclass(frozen=True)
class Quotes:
    title: str
    examples: Sequence[Example]
    sides: tuple[str, str]
    """The words for `before` and `after`."""
    spans: tuple[str, str]
    """The words for `lost` and `gained`."""


@dataclass(frozen=True)
class Section:
    """All about one question."""

    name: str
    summary: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    confusion: Confusion | None = None
    quotes: Sequence[Quotes] = ()


def document_of(
    *,
    command: str,
    headline: str,
    passed: bool,
    subject: str,
    verdict: str,
    tables: Sequence[Table],
    sections: Sequence[Section],
    limits: Sequence[Limit],
    notes: Sequence[str],
    runs: dict[str, Run],
    result: object,
) -> Document:
    """Make the document of a command's `result`. If there are limits, they decide whether it passed."""
    if limits:
        missed, counted_limits = sum(not limit.passed for limit in limits), counted(len(limits), "limit")
        verdict = (
            f"{missed} of {counted_limits} missed. {verdict}"
            if missed
            else f"{counted_limits} met. {verdict}"
        )
        headline, passed = "Failed" if missed else "Passed", not missed
    gates = Table("Limits", ("Metric", "Bound", "Limit", "Value", "Result"), list(map(_limit_row, limits)))
    firsts = (refusal for run in runs.values() for refusal in run.refusals[:1])
    date = min(run.date for run in runs.values())
    return Document(
        headline,
        passed,
        subject,
        verdict,
        date,
        sum(run.load_seconds + run.seconds for run in runs.values()),
        template="evaluation",
        details={"command": command, "sections": sections, "limits": limits, "runs": runs},
        data={**HEADER, "command": command, "passed": passed, "date": date, **_flattened(result)},
        remarks=[_INTERVALS],
        tables=[table for table in (gates, *tables) if table.rows],
        notes=notes,
        private=list(dict.fromkeys(f"Line {first.line}: {first.message}" for first in firsts)),
        lists={
            f"Rows to look at, in {PAGE}": [
                f"{quotes.title} in {section.name}: lines "
                + ", ".join(str(row.line) for row in quotes.examples)
                for section in sections
                for quotes in section.quotes
                if quotes.examples
            ]
        },
        tests=[_limit_test(command, limit) for limit in limits],
    )


def estimated(estimate: Estimate | None, sign: str = "") -> Cell:
    if estimate is None:
        return Cell("")
    return Cell(
        number(estimate.value, sign), " to ".join(number(end, sign) for end in estimate.interval or ())
    )


def count(value: int) -> Cell:
    return Cell(number(value))


def title_of(metric: str) -> str:
    return metric.replace("_", " ").capitalize().replace("f1", "F1").replace("Roc auc", "ROC AUC")


def paired_table(title: str, pair: Paired, sides: tuple[str, str]) -> Table:
    rows = [
        [Cell(title_of(name)), estimated(pair.old[name]), estimated(pair.new[name]), estimated(change, "+")]
        for name, change in pair.difference.items()
    ]
    return Table(title, ("Metric", *sides, "Difference"), rows)


def bundle_name(run: Run) -> str:
    """Name what ran. The model's name alone is the same for all its fine-tunes."""
    return f"{run.bundle} ({run.model}, {run.precision})"


def run_notes(run: Run, subject: str = "The model") -> list[str]:
    """Say which rows a model refused or cut."""
    notes = []
    if run.refusals:
        rows = f"{counted(run.refused, 'row')}, the first on line {run.refusals[0].line}"
        notes.append(f"{subject} refused, or could not read, {rows}.")
    if run.truncated:
        notes.append(
            f"{subject} cut {counted(run.truncated, 'row')} to its context length, and answered on the rest."
        )
    return notes


def speed_table(runs: dict[str, Run]) -> Table:
    rows = [
        [
            *map(
                Cell,
                (side, f"{run.backend}, {run.precision}", duration(run.load_seconds), duration(run.seconds)),
            ),
            Cell(number(round(rate) if (rate := run.rows_per_second) >= 100 else rate)),
            count(run.refused),
            count(run.truncated),
        ]
        for side, run in runs.items()
    ]
    header = ("Model", "Backend", "Loading", "Answering", "Rows a second", "Refused", "Truncated")
    return Table("Speed, from one run of each", header, rows)


def _limit_figures(limit: Limit) -> tuple[str, str]:
    """Write a limit and its value, with more digits if rounding would change the limit or hide a miss."""
    bound, value = limit.limit, limit.value
    if isinstance(value, int) and bound == int(bound):
        bound = int(bound)
    for digits in range(3, 18):
        written = number(bound, digits=digits), number(value, digits=digits)
        if float(f"{bound:.{digits}g}") == bound and (limit.passed or written[0] != written[1]):
            break
    return written


def _limit_row(limit: Limit) -> list[Cell]:
    missed = Cell("missed", "undefined" if limit.value is None else "", "failed")
    result = Cell("met", tone="passed") if limit.passed else missed
    return [*map(Cell, (limit.name, limit.bound, *_limit_figures(limit))), result]


def _limit_test(command: str, limit: Limit) -> TestCase:
    value = "undefined" if limit.value is None else _limit_figures(limit)[1]
    name = f"{limit.name}: {limit.bound} {limit.limit:g}"
    return TestCase("limits", f"s1rt.{command}", name, None if limit.passed else f"It is {value}.")


def _flattened(result: object) -> Json:
    """Convert a result to JSON, in which metrics are plain numbers, with their `intervals` beside them."""

    def convert(value: object) -> object:
        if isinstance(value, dict) and value and all(isinstance(each, Estimate) for each in value.values()):
            intervals = {name: each.interval for name, each in value.items()}
            return {name: each.value for name, each in value.items()} | {"intervals": intervals}
        if isinstance(value, dict):
            return {name: convert(each) for name, each in value.items()}
        return _flattened(value) if is_dataclass(value) else value

    fields = {name: convert(value) for name, value in vars(result).items()}
    metrics = fields.pop("metrics", {})
    assert isinstance(metrics, dict)
    converted: Json = msgspec.to_builtins(metrics | fields)
    return converted
