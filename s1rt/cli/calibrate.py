"""The `calibrate` command."""

from typing import Annotated

from typer import Option

from s1rt.cli import evaluation, options, row_options
from s1rt.cli.console import row_progress


def calibrate(
    bundle: options.BundleSource,
    labelled: evaluation.Labelled,
    output: options.Output,
    recall: Annotated[
        float | None,
        Option(min=0, max=1, help="Fit thresholds for this recall, or fail.", show_default="for the best F1"),
    ] = None,
    holdout: Annotated[
        float, Option(min=0.05, max=0.95, help="The share of rows that only judges the result.")
    ] = 0.3,
    questions: row_options.Questions = None,
    preset: row_options.Presets = None,
    label: evaluation.Labels = None,
    text: row_options.Text = None,
    id: row_options.Id = None,
    encoding: row_options.Encoding = None,
    sheet: row_options.Sheet = None,
    map_label: evaluation.MapLabel = None,
    skip_unknown: evaluation.SkipUnknown = False,
    backend: options.Backend = "auto",
    precision: options.PrecisionOption = None,
    device: options.Device = 0,
    threads: options.Threads = None,
    verbose: options.Verbose = False,
    overflow: options.OverflowOption = None,
    report: evaluation.Report = None,
    as_json: options.AsJson = False,
) -> None:
    """Fit temperatures and thresholds to your labels, in a new bundle. Exits with 1 if it writes none."""
    evaluation.prepare(report, bundle, output)
    from s1rt.engines.reports.calibration import calibration_report
    from s1rt.evaluate.calibrate import calibrate
    from s1rt.runtime.batch.model_choice import ModelChoice

    choice = ModelChoice(
        bundle, backend, options.family_options(overflow=overflow), device, precision, threads
    )
    with (
        evaluation.labelled_rows(
            labelled, questions, preset, label, text, id, encoding, sheet, map_label, skip_unknown
        ) as rows,
        row_progress("Calibrating") as progress,
    ):
        found = calibrate(choice, rows, output, recall, holdout, progress)
    evaluation.show(calibration_report(found), report, as_json)
