"""The report of `s1rt calibrate`."""

from s1rt.engines.reports.document import Cell, Document, Table
from s1rt.engines.reports.evaluation import (
    Section,
    bundle_name,
    count,
    document_of,
    estimated,
    paired_table,
    run_notes,
    title_of,
)
from s1rt.engines.reports.text import counted
from s1rt.evaluate.results import CalibrationResult, Estimate, Fit, Paired, number

_SHOWN = ("log_loss", "calibration_error", "precision", "recall", "f1")
_ADVICE = (
    "The bundle does not hold it: compare a noul's answer with it, or give it to a set or span question. "
)


def calibration_report(found: CalibrationResult) -> Document:
    fits = {f"{name} temperature": fit for name, fit in found.temperatures.items()}
    fits |= {f"{name} threshold": fit for name, fit in found.thresholds.items()}
    notes = [
        f"The {name} is {fit.status}. {_ADVICE * (fit.status == 'advised')}{fit.reason}"
        for name, fit in fits.items()
        if fit.status != "fitted"
    ]
    notes += [
        f"The {name} falls short of the recall on the held-out rows."
        for name, fit in fits.items()
        if fit.misses_target
    ]
    missed = "" if found.missed_recall is None else f"The recall of {found.missed_recall:g} was not reached. "
    if missed and not found.thresholds:
        notes.append("No labelled question has a threshold to fit. Leave --recall out.")
    held_out = found.held_out if found.output else {}
    notes += [
        f"On the held-out rows, the {title} of {name} has become worse."
        for name, pair in held_out.items()
        for metric, title, worse in (("log_loss", "log loss", 1), ("f1", "F1", -1))
        if (interval := pair.difference[metric].interval) and all(end * worse > 0 for end in interval)
    ]
    rows = (
        f"{counted(found.fitting_rows, 'row')} of {found.input}, with {found.held_out_rows:,} more held out"
    )
    return document_of(
        command="calibrate",
        headline="Calibrated" if found.output else "Declined",
        passed=found.output is not None,
        subject=bundle_name(found.run),
        verdict=f"Wrote {found.output}, fitted on {rows}."
        if found.output
        else f"{missed}Wrote nothing. It had {rows}.",
        tables=[
            Table(
                "Settings",
                ("Setting", "Answers", "Before", "After", "Result"),
                [*map(_row, fits, fits.values())],
            ),
            Table(
                "On the held-out rows, before and after",
                ("Question", *map(title_of, _SHOWN)),
                [
                    [Cell(name), *(_step(pair, metric) for metric in _SHOWN)]
                    for name, pair in held_out.items()
                ],
            ),
        ],
        sections=[
            Section(
                name,
                f"On {counted(pair.rows, 'held-out row')}.",
                [paired_table("Metrics", pair, ("Before", "After"))],
            )
            for name, pair in held_out.items()
        ],
        limits=(),
        notes=[*notes, *run_notes(found.run), *found.notes],
        runs={"Source": found.run},
        result=found,
    )


def _row(name: str, fit: Fit) -> list[Cell]:
    before = Cell("varies" if fit.old is None else number(fit.old))
    return [Cell(name), count(fit.rows), before, estimated(Estimate(fit.new, fit.interval)), Cell(fit.status)]


def _step(pair: Paired, metric: str) -> Cell:
    return Cell(f"{number(pair.old[metric].value)} to {number(pair.new[metric].value)}")
