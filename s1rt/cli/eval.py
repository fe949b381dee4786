"""The `eval` command."""

from typing import Annotated

from typer import Option

from s1rt.cli import evaluation, options, row_options
from s1rt.cli.console import row_progress

_LIMIT = "[QUESTION.[LABEL.]]METRIC=X"


def eval(
    bundle: options.BundleSource,
    labelled: evaluation.Labelled,
    minimums: Annotated[
        list[str] | None, Option("--min", metavar=_LIMIT, help="Fail below this, as in accuracy=0.9.")
    ] = None,
    maximums: Annotated[
        list[str] | None,
        Option("--max", metavar=_LIMIT, help="Fail above this. For refused, the default is 0."),
    ] = None,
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
    """Score a model against your labels. Exits with 1 if a limit is missed, or a row refused."""
    evaluation.prepare(report, bundle)
    from s1rt.engines.reports.scores import evaluation_report
    from s1rt.evaluate.evaluate import evaluate
    from s1rt.evaluate.limits import Rule
    from s1rt.runtime.batch.model_choice import ModelChoice

    rules = [Rule.parse(rule, "minimum") for rule in minimums or ()]
    rules += [Rule.parse(rule, "maximum") for rule in maximums or ()]
    choice = ModelChoice(
        bundle, backend, options.family_options(overflow=overflow), device, precision, threads
    )
    with (
        evaluation.labelled_rows(
            labelled, questions, preset, label, text, id, encoding, sheet, map_label, skip_unknown
        ) as rows,
        row_progress("Evaluating") as progress,
    ):
        found = evaluate(choice, rows, rules, progress)
    evaluation.show(evaluation_report(found), report, as_json)
