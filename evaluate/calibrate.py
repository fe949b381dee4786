"""Fits a model's temperatures and thresholds on some labelled rows, and judges them on the others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from s1rt.evaluate.deciding import DecidedRow, Progress, TemporaryList, outcome_of, planned, run_rows
from s1rt.evaluate.label_values import questions_of
from s1rt.evaluate.labels import LabelCounts, LabelledRows
from s1rt.evaluate.ledger import Ledger, paired
from s1rt.evaluate.results import CalibrationResult, Fit, Paired
from s1rt.evaluate.temperatures import TemperatureData
from s1rt.evaluate.thresholds import ThresholdData, threshold_of
from s1rt.runtime.batch.model_choice import ModelChoice
from s1rt.runtime.batch.rows import Row
from s1rt.runtime.bundle.bundle import Bundle, model_digest
from s1rt.runtime.bundle.manifest import FORMAT
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.plan import Decision, Planner
from s1rt.scoring.arrays import Floats
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.tallies import tally
from s1rt.store.outputs import refuse_foreign
from s1rt.store.recalibration import model_files, planner_of, with_settings, write_recalibrated

_FEWEST_HELD_OUT = 10


@dataclass(frozen=True, eq=False)
class _Scored:
    """A row with its logits, which no setting changes. So the model runs once, however often it is scored."""

    row: Row
    logits: Sequence[Floats] | None
    """None if it was refused."""
    held_out: bool

    def decisions(self, planner: Planner) -> dict[str, Decision]:
        return (
            {} if self.logits is None else replace(planned(self.row, planner), logits=self.logits).decisions()
        )


def calibrate(
    choice: ModelChoice,
    input: LabelledRows,
    output: Path,
    recall: float | None,
    holdout: float,
    progress: Progress,
) -> CalibrationResult:
    """Write a bundle with the settings that the rows support, unless there are none or `recall` is missed."""
    bundle = Bundle.open(choice.bundle)
    if output.resolve().is_relative_to(bundle.folder.resolve()):
        raise BundleError(f"{output} is, or lies inside, the bundle itself. Write the new one elsewhere.")
    refuse_foreign(output, FORMAT)
    files = model_files(bundle)

    def planner_with(settings: FittedSettings) -> Planner:
        return planner_of(bundle, with_settings(bundle, files, settings), **choice.options)

    before, counts = planner_with(FittedSettings()), LabelCounts.of(input, needs_labels=True)
    data: dict[str, TemperatureData] = {}
    with TemporaryList[_Scored]() as rows:

        def keep(answer: DecidedRow) -> None:
            scored = _Scored(
                answer.row, answer.logits if answer.plan else None, _is_held_out(answer.row, holdout)
            )
            rows.add(scored)
            for decision, expected in _labelled(input, answer.row, answer.decisions()):
                if scaling := decision.scaling:
                    own = data.setdefault(scaling.setting, TemperatureData(scaling.temperature))
                    if not scored.held_out:
                        own.add(decision, expected)

        run = run_rows(choice, input.wanted(), counts.wanted, keep, progress)
        held_out = sum(each.held_out and each.logits is not None for each in rows)
        temperatures = _if_testable({name: own.fit() for name, own in data.items()}, held_out)
        settings = FittedSettings(_fitted(temperatures))
        sweeps = _sweeps(input, rows, planner_with(settings))
        thresholds = _if_testable({name: own.fit(recall) for name, own in sweeps.items()}, held_out)
        lengths = {
            name: sweeps[name].covered_lengths() for name in _fitted(thresholds) if sweeps[name].lengths
        }
        settings = replace(settings, thresholds=_fitted(thresholds), lengths=lengths)
        judged = _judge(input, rows, before, planner_with(settings))

    met = thresholds and not any(fit.misses_target or fit.status == "declined" for fit in thresholds.values())
    missed = None if met else recall
    written = (
        write_recalibrated(bundle, settings, output)
        if settings != FittedSettings() and missed is None
        else None
    )
    return CalibrationResult(
        input=input.name,
        output=str(output) if written else None,
        missed_recall=missed,
        digest=model_digest(written.manifest, Precision(run.precision)) if written else None,
        fitting_rows=run.rows - run.refused - held_out,
        held_out_rows=held_out,
        run=run,
        temperatures=temperatures,
        thresholds=thresholds,
        held_out=judged,
        notes=counts.notes,
    )


def _is_held_out(row: Row, share: float) -> bool:
    """Decide by the row's state, so that its order does not matter, and its duplicates go with it."""
    return int(digest_of(row.state)[:8], 16) < share * 16**8


def _labelled(
    input: LabelledRows, row: Row, decisions: Mapping[str, Decision]
) -> list[tuple[Decision, Expected]]:
    labels = input.labels(row, questions_of(decisions))
    return [(decision, labels[name].expected) for name, decision in decisions.items() if name in labels]


def _sweeps(input: LabelledRows, rows: Iterable[_Scored], planner: Planner) -> dict[str, ThresholdData]:
    data: dict[str, ThresholdData] = {}
    for scored in rows:
        for decision, expected in _labelled(input, scored.row, scored.decisions(planner)):
            if threshold_of(decision) is not None:
                name = decision.threshold_setting or f"caller:{decision.question}"
                if name not in data:
                    data[name] = ThresholdData(stored=decision.threshold_setting is not None)
                data[name].add(decision, expected, scored.held_out)
    return data


def _if_testable(fits: dict[str, Fit], held_out: int) -> dict[str, Fit]:
    if held_out >= _FEWEST_HELD_OUT:
        return fits
    reason = f"Too few rows are held out to test it on: {held_out}, and it takes {_FEWEST_HELD_OUT}."
    return {
        name: fit
        if fit.status == "declined"
        else Fit(fit.questions, fit.rows, fit.old, None, "declined", reason)
        for name, fit in fits.items()
    }


def _fitted(fits: Mapping[str, Fit]) -> dict[str, float]:
    return {name: fit.new for name, fit in fits.items() if fit.status == "fitted" and fit.new is not None}


def _judge(input: LabelledRows, rows: Iterable[_Scored], *planners: Planner) -> dict[str, Paired]:
    """Score the held-out rows with the planners of before and after."""
    ledgers: dict[str, tuple[Ledger, Ledger]] = defaultdict(lambda: (Ledger(), Ledger()))
    for scored in (each for each in rows if each.held_out):
        sides = [scored.decisions(planner) for planner in planners]
        for name, label in input.labels(scored.row, questions_of(sides[0])).items():
            for ledger, side in zip(ledgers[name], sides, strict=True):
                ledger.add(tally(label.kind, label.expected, outcome_of(side[name]) if side else None))
    return {name: paired(input.kind(name), *pair) for name, pair in ledgers.items()}
