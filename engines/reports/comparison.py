"""The report of `s1rt compare`."""

from s1rt.engines.reports.document import Cell, Document, Table
from s1rt.engines.reports.evaluation import (
    Quotes,
    Section,
    bundle_name,
    count,
    document_of,
    estimated,
    paired_table,
    run_notes,
    speed_table,
)
from s1rt.engines.reports.text import counted
from s1rt.evaluate.results import Comparison, Paired, QuestionChanges, number

_EFFECTS = {
    "broken": "Broken rows",
    "fixed": "Fixed rows",
    "still wrong": "Rows that are still wrong",
    None: "The largest changes",
}


def comparison_report(found: Comparison) -> Document:
    runs, questions = {"Old": found.old, "New": found.new}, found.questions.items()
    share = "" if found.changed_fraction is None else f" ({found.changed_fraction:.2%})"
    notes = [*run_notes(found.old, "The old model"), *run_notes(found.new, "The new model"), *found.notes]
    if (found.old.digest, found.old.backend) == (found.new.digest, found.new.backend):
        notes.append("Both sides are the same model, in the same precision and on the same backend.")
    if found.refused_by_both:
        notes.append(
            f"Both refused {counted(found.refused_by_both, 'row')}, where there is no decision to compare."
        )
    moved = ("Question", "Decisions", "Changed", "Share", "Mean move", "Largest move")
    judged = (
        "Question",
        "Fixed",
        "Broken",
        "Old accuracy",
        "New accuracy",
        "Difference",
        "F1 difference",
        "Verdict",
    )
    return document_of(
        command="compare",
        headline="Compared",
        passed=True,
        subject=f"{bundle_name(found.old)} to {bundle_name(found.new)}",
        verdict=f"{found.changed:,} of {counted(found.decisions, 'decision')} changed{share}, "
        f"in {found.changed_rows:,} of {counted(found.rows, 'row')} of {found.input}; "
        f"{found.refused:,} refused.",
        tables=[
            Table("Changes", moved, [_moved(name, q) for name, q in questions]),
            Table(
                "Against the labels",
                judged,
                [_judged(name, q.labelled) for name, q in questions if q.labelled],
            ),
            speed_table(runs),
        ],
        sections=[_section(name, q) for name, q in questions if q.changed or q.labelled],
        limits=found.limits,
        notes=notes,
        runs=runs,
        result=found,
    )


def _moved(name: str, q: QuestionChanges) -> list[Cell]:
    moves = map(number, (q.movement.mean, q.movement.largest) if q.movement else (None, None))
    share = estimated(q.metrics["changed_fraction"])
    return [Cell(name, q.kind), count(q.rows), count(q.changed), share, *map(Cell, moves)]


def _judged(name: str, pair: Paired) -> list[Cell]:
    return [
        Cell(name),
        count(pair.fixed),
        count(pair.broken),
        *(Cell(number(side["accuracy"].value)) for side in (pair.old, pair.new)),
        *(estimated(pair.difference[metric], "+") for metric in ("accuracy", "f1")),
        Cell(
            pair.verdict,
            tone="passed" if pair.verdict == "better" else "failed" if pair.verdict == "worse" else "",
        ),
    ]


def _section(name: str, q: QuestionChanges) -> Section:
    transitions = [[Cell(each.old), Cell(each.new), count(each.rows)] for each in q.transitions]
    spans = [
        [Cell(label), count(q.spans_lost.get(label, 0)), count(q.spans_gained.get(label, 0))]
        for label in q.spans_lost | q.spans_gained
    ]
    tables = [
        Table("The most frequent changes", ("Old", "New", "Rows"), transitions),
        Table("Spans", ("Label", "Lost", "Gained"), spans),
        *(
            [paired_table(f"On {counted(q.labelled.rows, 'labelled row')}", q.labelled, ("Old", "New"))]
            if q.labelled
            else []
        ),
    ]
    moves = (
        f" In 95% of them, no probability moved by more than {number(q.movement.p95)}." if q.movement else ""
    )
    return Section(
        name,
        f"A {q.kind} question: {q.changed:,} changed, of {counted(q.rows, 'decision')}.{moves}",
        tables=[table for table in tables if table.rows],
        quotes=[
            Quotes(
                title,
                [each for each in q.changes if each.effect == effect],
                ("old", "new"),
                ("lost", "gained"),
            )
            for effect, title in _EFFECTS.items()
        ],
    )
