"""The report of `s1rt eval`."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from scipy.special import logit

from s1rt.engines.reports.document import Cell, Document, Table
from s1rt.engines.reports.evaluation import (
    Axis,
    Plot,
    Quotes,
    Section,
    bundle_name,
    count,
    document_of,
    estimated,
    run_notes,
    title_of,
)
from s1rt.engines.reports.text import counted
from s1rt.evaluate.results import Evaluation, QuestionScores, number
from s1rt.scoring.metrics import LOSSES, OVERLAP_SHARES, SHARES

_MOST_LABELS = 30


def evaluation_report(found: Evaluation) -> Document:
    run = found.run
    return document_of(
        command="eval",
        headline="Evaluated",
        passed=True,
        subject=bundle_name(run),
        verdict=f"{counted(found.rows, 'row')} of {found.input}: {found.refused:,} refused, "
        f"{found.truncated:,} truncated, {found.unlabelled:,} unlabelled.",
        tables=[
            _overview(found, "Answers", ("accuracy", *SHARES)),
            _overview(found, "Spans, by overlap", OVERLAP_SHARES),
            _overview(found, "Probabilities", ("roc_auc", *LOSSES)),
        ],
        sections=[_section(name, scores) for name, scores in found.questions.items()],
        limits=found.limits,
        notes=[*run_notes(run), *found.notes],
        runs={"Model": run},
        result=found,
    )


def _overview(found: Evaluation, title: str, wanted: tuple[str, ...]) -> Table:
    questions = {name: q for name, q in found.questions.items() if q.metrics.keys() & set(wanted)}
    names = [name for name in wanted if any(name in q.metrics for q in questions.values())]
    rows = [
        [Cell(name, q.kind), count(q.rows), *(estimated(q.metrics.get(metric)) for metric in names)]
        for name, q in questions.items()
    ]
    return Table(title, ("Question", "Rows", *map(title_of, names)), rows)


def _section(name: str, scores: QuestionScores) -> Section:
    names = (*SHARES, "overlap_f1") if scores.kind == "span" else SHARES
    rows = [
        [Cell(label), count(own.expected), count(own.answered), *(estimated(own.metrics[n]) for n in names)]
        for label, own in list(scores.labels.items())[:_MOST_LABELS]
    ]
    title = "By label" if len(rows) == len(scores.labels) else "The most frequent labels"
    table = Table(title, ("Label", "Expected", "Answered", *map(title_of, names)), rows)
    return Section(
        name,
        f"A {scores.kind} question, on {counted(scores.rows, 'row')}: "
        f"{scores.refused:,} refused, {scores.truncated:,} truncated.",
        tables=[table] if rows and scores.kind != "noul" else [],
        plots=[_reliability(scores), _sweep(scores)],
        confusion=scores.confusion,
        quotes=[Quotes("The worst mistakes", scores.mistakes, ("expected", "answered"), ("missed", "extra"))],
    )


def _reliability(scores: QuestionScores) -> Plot:
    subjects = {"noul": "yes", "set": "each option", "span": "each word\u2019s best label"}
    points = [(each.probability, each.frequency) for each in scores.reliability]
    return Plot(
        "Reliability",
        f"probability of {subjects.get(scores.kind, 'the best option')}",
        {"share that came true": points},
        [each.count for each in scores.reliability],
    )


def _sweep(scores: QuestionScores) -> Plot:
    lines = {
        title_of(name): [(p.threshold, y) for p in scores.sweep if (y := getattr(p, name)) is not None]
        for name in SHARES
    }
    abstains = scores.kind in ("choice", "score")
    return Plot(
        "Threshold sweep",
        "answering only above this probability" if abstains else "threshold",
        lines,
        x=Axis((0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999), logit),
        in_use=scores.thresholds,
        table=_sweep_table(scores),
    )


def _sweep_table(scores: QuestionScores) -> Table:
    """Tabulate the threshold in use, and then the sweep, with one row for thresholds that score the same."""

    def row(low: float, high: float, note: str, values: Iterable[float | None]) -> list[Cell]:
        thresholds = " to ".join(dict.fromkeys(map(number, (low, high))))
        return [Cell(thresholds, note), *(Cell(number(value)) for value in values)]

    rows = []
    if scores.thresholds:
        rows.append(row(*scores.thresholds, "in use", (scores.metrics[name].value for name in SHARES)))
    best = max(point.f1 or 0 for point in scores.sweep)
    for values, group in groupby(scores.sweep, attrgetter(*SHARES)):
        same = list(group)
        note = "best F1" if best and same[0].f1 == best else ""
        rows.append(row(same[0].threshold, same[-1].threshold, note, values))
    return Table("By threshold", ("Threshold", *map(title_of, SHARES)), rows)
