"""A report before it has a format. Its strings are plain text, and may be a user's."""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Literal

import msgspec

from s1rt.engines.reports.parts.files import FORMAT, FORMAT_VERSION
from s1rt.engines.reports.parts.text import counted, duration
from s1rt.evaluate.results import Confusion, Estimate, Example, Limit, Paired, Run
from s1rt.runtime.files.text import Json

INTERVALS = "Small figures are 95% intervals. A dash marks what is undefined on these rows."


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""
    tone: Literal["", "passed", "failed"] = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Plot:
    """Lines on axes that both run from 0 to 1."""

    title: str
    x_label: str
    lines: dict[str, list[tuple[float, float]]]
    counts: Sequence[int] = ()
    """The forecasts behind each point, if this is a reliability diagram."""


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
    quotes: Quotes | None = None


@dataclass(frozen=True)
class Document:
    command: str
    headline: str
    passed: bool
    subject: str
    verdict: str
    tables: Sequence[Table]
    """The overview, which every format shows."""
    sections: Sequence[Section]
    limits: Sequence[Limit]
    notes: Sequence[str]
    runs: dict[str, Run]
    result: object
    """What the command found, for the JSON."""

    @property
    def causes(self) -> list[str]:
        """Why each model refused its first row. A message may quote that row."""
        firsts = (refusal for run in self.runs.values() for refusal in run.refusals[:1])
        return list(dict.fromkeys(f"Line {first.line}: {first.message}" for first in firsts))

    @property
    def overview(self) -> list[Table]:
        rows = [
            [
                Cell(limit.name),
                *map(
                    Cell,
                    (
                        limit.bound,
                        f"{limit.limit:g}",
                        figure(None) if limit.value is None else f"{limit.value:g}",
                    ),
                ),
                _result(limit),
            ]
            for limit in self.limits
        ]
        limits = Table("Limits", ("Metric", "Bound", "Limit", "Value", "Result"), rows)
        return [table for table in (limits, *self.tables) if table.rows]

    @property
    def data(self) -> Json:
        header = {"format": FORMAT, "version": FORMAT_VERSION, "command": self.command, "passed": self.passed}
        return header | _flattened(self.result)


def gated(document: Document) -> Document:
    """Give a document the verdict of its limits, if it has any."""
    if not document.limits:
        return document
    missed = sum(not limit.passed for limit in document.limits)
    limits = counted(len(document.limits), "limit")
    verdict = f"{missed} of {limits} missed." if missed else f"{limits} met."
    headline = "Failed" if missed else "Passed"
    return replace(document, headline=headline, passed=not missed, verdict=f"{verdict} {document.verdict}")


def figure(value: float | None, sign: str = "") -> str:
    return "\u2013" if value is None else f"{value:{sign}.3f}"


def estimated(estimate: Estimate | None, sign: str = "") -> Cell:
    if estimate is None:
        return Cell("")
    ends = (figure(end, sign=sign) for end in estimate.interval or ())
    return Cell(figure(estimate.value, sign=sign), " to ".join(ends))


def count(value: int) -> Cell:
    return Cell(f"{value:,}")


def title_of(metric: str) -> str:
    return metric.replace("_", " ").capitalize().replace("f1", "F1").replace("Roc auc", "ROC AUC")


def paired_table(title: str, pair: Paired, sides: tuple[str, str]) -> Table:
    rows = [
        [Cell(title_of(name)), estimated(pair.old[name]), estimated(pair.new[name]), estimated(change, "+")]
        for name, change in pair.difference.items()
    ]
    return Table(title, ("Metric", *sides, "Difference"), rows)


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
            Cell(f"{run.rows_per_second:,.2f}"),
            count(run.refused),
            count(run.truncated),
        ]
        for side, run in runs.items()
    ]
    header = ("Model", "Backend", "Loading", "Answering", "Rows a second", "Refused", "Truncated")
    return Table("Speed, from one run of each", header, rows)


def _result(limit: Limit) -> Cell:
    if limit.passed:
        return Cell("met", tone="passed")
    return Cell("missed", "undefined" if limit.value is None else "", "failed")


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
